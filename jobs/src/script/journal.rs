//! What a script has computed, by the hash of what it asked for. No entry can be stale, whatever has changed meanwhile.

use std::{collections::BTreeMap, sync::Arc};

use kshot_proto::{
    Object, ObjectId,
    document::{from_json, to_json},
    v1::{Failure, Findings, Size, Stage},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Result;
use crate::{Output, Snapshot, few_shot::Training};

/// Outputs beyond these 256 MiB are computed again after a restart.
const MOST_VALUES: usize = 1 << 26;

#[derive(Default)]
pub struct Journal {
    entries: BTreeMap<String, Entry>,
    values: usize,
    /// Those under way, and those of a checkpoint that have not been taken up again.
    trainings: BTreeMap<String, Arc<Mutex<Training>>>,
    paused: BTreeMap<String, Snapshot>,
}

struct Entry {
    findings: Findings,
    values: Object,
    /// By this run of the script.
    used: bool,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// The stages and the sizes of each. Its values are the buffer of its key.
    outputs: BTreeMap<String, (Vec<Value>, Vec<[u32; 2]>)>,
    /// The names of their buffers start with their keys.
    trainings: BTreeMap<String, Value>,
}

impl Journal {
    pub fn get(&mut self, key: ObjectId) -> Option<Output> {
        let entry = self.entries.get_mut(&key.to_string())?;
        entry.used = true;
        Some(Output { findings: entry.findings.clone(), values: entry.values.floats().to_vec() })
    }

    /// It replaces a training of that key.
    pub fn put(&mut self, key: ObjectId, Output { findings, values }: &Output) {
        self.trainings.remove(&key.to_string());
        if self.values + values.len() <= MOST_VALUES {
            self.values += values.len();
            let entry = Entry { findings: findings.clone(), values: Object::from_floats(values.clone()), used: true };
            self.entries.insert(key.to_string(), entry);
        }
    }

    /// Checkpoints will hold the training that `start` makes, from what the last one held of it.
    pub fn follow(
        &mut self,
        key: ObjectId,
        start: impl FnOnce(Option<Snapshot>) -> Result<Training>,
    ) -> Result<Arc<Mutex<Training>>> {
        let training = Arc::new(Mutex::new(start(self.paused.remove(&key.to_string()))?));
        self.trainings.insert(key.to_string(), training.clone());
        Ok(training)
    }

    pub fn forget_unused(&mut self) {
        self.entries.retain(|_, entry| entry.used);
        self.paused.clear();
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        let (mut stored, mut buffers) =
            (Stored { outputs: BTreeMap::new(), trainings: BTreeMap::new() }, BTreeMap::new());
        for (key, Entry { findings, values, .. }) in &self.entries {
            let sizes = findings.sizes.iter().map(|size| [size.rows, size.columns]).collect();
            stored.outputs.insert(key.clone(), (findings.stages.iter().map(to_json).collect(), sizes));
            buffers.insert(key.clone(), values.clone());
        }
        let running = self.trainings.iter().map(|(key, training)| (key.clone(), training.lock().state.snapshot()));
        for (key, snapshot) in running.chain(self.paused.clone()) {
            buffers.extend(snapshot.buffers.into_iter().map(|(name, buffer)| (format!("{key}/{name}"), buffer)));
            stored.trainings.insert(key, snapshot.state);
        }
        (!buffers.is_empty()).then(|| Snapshot { state: json!(stored), buffers })
    }

    pub fn restore(snapshot: Snapshot) -> Result<Self> {
        let (stored, mut journal): (Stored, _) = (snapshot.state()?, Self::default());
        for (key, (stages, sizes)) in stored.outputs {
            let stages = stages
                .iter()
                .map(from_json::<Stage>)
                .collect::<std::result::Result<_, _>>()
                .map_err(Failure::internal)?;
            let sizes = sizes.into_iter().map(|[rows, columns]| Size { rows, columns }).collect();
            let findings = Findings { stages, sizes, ..Findings::default() };
            let values = snapshot.buffer(&key, findings.routine_values().unwrap_or(0))?;
            journal.values += values.floats().len();
            journal.entries.insert(key, Entry { findings, values, used: false });
        }
        for (key, state) in stored.trainings {
            let own = |(name, buffer): (&String, &Object)| {
                Some((name.strip_prefix(&format!("{key}/"))?.to_owned(), buffer.clone()))
            };
            journal
                .paused
                .insert(key.clone(), Snapshot { state, buffers: snapshot.buffers.iter().filter_map(own).collect() });
        }
        Ok(journal)
    }
}
