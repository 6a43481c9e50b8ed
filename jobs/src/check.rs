//! Checking what a worker hands in, so that no driver has to.

use std::collections::HashSet;

use kshot_proto::{
    MAX_VALUES,
    v1::{Episode, Findings, Role, Stretch, TensorSlot, operation::Kind},
};

use crate::{Output, Task};

impl Task {
    /// The episodes or images that it computes on.
    pub fn size(&self) -> usize {
        match &self.operation.kind {
            Some(Kind::Embed(batch)) => batch.samples.len(),
            _ => self.episodes().count(),
        }
    }

    /// It takes one thread, where other tasks take all of a worker's.
    pub fn is_narrow(&self) -> bool {
        self.is_routine() || matches!(self.operation.kind, Some(Kind::Look(_)))
    }

    fn is_routine(&self) -> bool {
        matches!(self.operation.kind, Some(Kind::Routine(_)))
    }

    pub fn is_evaluation(&self) -> bool {
        matches!(self.operation.kind, Some(Kind::Evaluate(_)))
    }

    /// How many threads or GPUs could share its part of an update.
    pub fn blocks(&self) -> usize {
        match &self.operation.kind {
            Some(Kind::Gradient(batch)) => batch.blocks(),
            Some(Kind::Stretch(stretch)) => stretch.batches[0].blocks(),
            _ => 1,
        }
    }

    /// Gives whether every value is finite, or else what makes `output` no answer to this task.
    pub fn check(&self, Output { findings, values }: &Output) -> Result<bool, String> {
        let queries = self.episodes().filter(|_| self.is_evaluation()).map(|episode| episode.query.len()).sum();
        let wanted = match self.values {
            None if self.is_routine() => findings.routine_values().ok_or("sizes that no routine gives")?,
            None => described_values(findings)?,
            Some(values) => values,
        };
        let (norms, outcomes) = match &self.operation.kind {
            // It ends with the first update that has no norm.
            Some(Kind::Stretch(Stretch { batches, .. })) => {
                let stepped = findings.gradient_norms.len();
                if stepped > batches.len() {
                    return Err("more updates than it was given".to_owned());
                }
                (stepped, batches.iter().take(stepped + 1).map(|batch| batch.episodes.len()).sum())
            }
            _ => (0, self.episodes().count()),
        };
        let has_bands =
            self.operation.model.as_ref().and_then(|model| model.method).is_some_and(|own| own.is_probabilistic());
        let each = |episode: &Episode| episode.ways.max(1 + u32::from(has_bands)) as usize;
        let logits = self.episodes().map(|episode| episode.query.len() * each(episode)).sum();
        let counts = [
            ("logits", findings.logits.len(), if findings.logits.is_empty() { 0 } else { logits }),
            ("values", values.len(), wanted),
            ("outcomes", findings.episodes.len(), outcomes),
            ("finite norms", findings.gradient_norms.iter().filter(|norm| norm.is_finite()).count(), norms),
            ("answers", findings.right.len(), queries),
        ];
        if let Some((what, found, wanted)) = counts.into_iter().find(|(_, found, wanted)| found != wanted) {
            return Err(format!("{found} {what} in place of {wanted}"));
        }
        if findings.episodes.iter().any(|episode| {
            !(0.0..=1.0).contains(&episode.accuracy) || !(episode.loss.is_finite() || episode.non_finite)
        }) {
            return Err("an accuracy or a loss that cannot be".to_owned());
        }
        if findings.sparsity.iter().any(|layer| !(0.0..=layer.size.into()).contains(&layer.pruned)) {
            return Err("a sparsity that cannot be".to_owned());
        }
        // Not `all`, whose early exit would keep the loop from being vectorised.
        match values.iter().fold(true, |finite, value| finite & value.is_finite()) {
            false if matches!(self.operation.kind, Some(Kind::Describe(_) | Kind::Stretch(_))) => {
                Err("weights that are not finite".to_owned())
            }
            finite => Ok(finite && findings.episodes.iter().all(|episode| !episode.non_finite)),
        }
    }

    fn episodes(&self) -> impl Iterator<Item = &Episode> {
        self.operation.kind.iter().flat_map(Kind::episodes)
    }
}

fn described_values(findings: &Findings) -> Result<usize, String> {
    let mut names = HashSet::new();
    let mut size = |slot: &TensorSlot| {
        let sound = slot.role() != Role::Unspecified && slot.name.len() <= 200 && names.insert(slot.name.clone());
        slot.checked_elements().filter(|_| sound).map(|size| size as usize)
    };
    let layout = findings.layout.as_ref().filter(|_| (1..=MAX_VALUES).contains(&(findings.width as usize)));
    layout
        .and_then(|layout| layout.tensors.iter().map(&mut size).sum())
        .ok_or_else(|| "a layout that no model has".to_owned())
}
