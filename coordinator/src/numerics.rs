//! The numeric classes that have computed a job, and the updates at which their software changed.

use std::collections::BTreeSet;

use kshot_proto::{
    NumericClass,
    v1::{JobResult, NumericChange},
};
use serde::{Deserialize, Serialize};

/// Its fields are keys of a checkpoint's manifest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NumericHistory {
    numeric_classes: BTreeSet<String>,
    /// Absent from the checkpoints of version 0.1.0.
    #[serde(default)]
    numeric_changes: Vec<Change>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Change {
    update: u64,
    previous_class: String,
    numeric_class: String,
}

impl NumericHistory {
    /// Returns `None` until a worker has delivered an output.
    pub fn get_current_class(&self) -> Option<&String> {
        self.numeric_changes.last().map(|change| &change.numeric_class).or(self.numeric_classes.first())
    }

    /// Returns the classes that can continue the job without a change of software.
    pub fn get_admitted_classes(&self) -> BTreeSet<String> {
        self.numeric_classes.iter().filter(|class| self.has_current_software(class)).cloned().collect()
    }

    /// Records an output of `class` after `update` steps. With `mix_workers`, builds may alternate from task to task, so
    /// only the first output of each class counts as a change.
    pub fn record_output(&mut self, class: String, update: u64, mix_workers: bool) {
        let is_repeated = mix_workers && self.numeric_classes.contains(&class);
        if let Some(previous_class) = self.get_current_class()
            && !is_repeated
            && !self.has_current_software(&class)
        {
            let change = Change { update, previous_class: previous_class.clone(), numeric_class: class.clone() };
            self.numeric_changes.push(change);
        }
        self.numeric_classes.insert(class);
    }

    pub fn write_into(self, result: &mut JobResult) {
        result.numeric_classes = self.numeric_classes.into_iter().collect();
        for Change { update, previous_class, numeric_class } in self.numeric_changes {
            result.numeric_changes.push(NumericChange { update, previous_class, numeric_class });
        }
    }

    fn has_current_software(&self, class: &str) -> bool {
        let software = NumericClass::parse(class).software;
        self.get_current_class().is_some_and(|current| NumericClass::parse(current).software == software)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "cpu, libtorch 2.11.0, kshot 0.1.0";
    const NEW: &str = "cpu, libtorch 2.16.0, kshot 0.2.0+ab";

    fn replay_outputs(mix_workers: bool) -> (BTreeSet<String>, Vec<u64>) {
        let mut history = NumericHistory::default();
        for (update, class) in (0..).zip([OLD, OLD, NEW, NEW, OLD, NEW]) {
            history.record_output(class.to_owned(), update, mix_workers);
        }
        (history.get_admitted_classes(), history.numeric_changes.iter().map(|change| change.update).collect())
    }

    #[test]
    fn every_change_of_software_is_recorded_and_only_the_latest_is_admitted() {
        assert_eq!(replay_outputs(false), ([NEW.to_owned()].into(), vec![2, 4, 5]));
    }

    #[test]
    fn a_job_that_mixes_workers_records_each_class_once() {
        assert_eq!(replay_outputs(true).1, [2]);
    }
}
