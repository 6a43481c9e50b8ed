//! Everything that the next update depends on, and its form in a checkpoint.

use std::collections::BTreeMap;

use kshot_proto::{
    Object,
    v1::{Failure, Layout, Role, TensorSlot, Train, TrainSummary},
};
use serde::{Deserialize, Serialize};

use super::{
    evaluation::{Evaluation, Score, Version},
    optimizer::Optimizer,
    skips::Skips,
};
use crate::{Snapshot, driver::Description};

pub struct State {
    pub layout: Layout,
    /// The control of the test.
    pub initial: Version,
    pub latest: Version,
    pub optimizer: Optimizer,
    /// The best of the validations that have taken effect.
    pub best: Option<Evaluation>,
    /// The latest validation, which takes effect at the next validation point.
    pub pending: Option<Evaluation>,
    /// Validations since the best.
    pub stale: u32,
    pub skips: Skips,
    pub seconds: f64,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// Each tensor's name, shape and role.
    layout: Vec<(String, Vec<u32>, String)>,
    update: u64,
    optimizer_steps: u64,
    best: Option<(u64, Option<Score>)>,
    pending: Option<(u64, Option<Score>)>,
    stale: u32,
    skips: Skips,
    seconds: f64,
}

/// How a stage of training went.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub updates: u64,
    seconds: f64,
    skips: Skips,
}

impl Record {
    /// It and then the `next`, as one.
    pub fn followed_by(self, next: Self) -> Self {
        let skips = self.skips.followed_by(next.skips, self.updates);
        Self { updates: self.updates + next.updates, seconds: self.seconds + next.seconds, skips }
    }

    pub fn summary(&self, train: &Train) -> TrainSummary {
        TrainSummary {
            updates: self.updates,
            seconds: self.seconds,
            episodes_per_second: self.updates as f64 * f64::from(train.meta_batch()) / self.seconds,
            stopped_early: self.updates < train.updates(),
            skipped_updates: self.skips.count,
            skipped: self.skips.latest(),
        }
    }
}

impl State {
    pub fn new(model: &Description) -> Self {
        let (layout, weights) = (model.layout.clone(), model.weights.clone());
        let optimizer = Optimizer::new(weights.len());
        let initial = Version { update: 0, weights: Object::from_floats(weights) };
        let latest = initial.clone();
        Self {
            layout,
            initial,
            latest,
            optimizer,
            best: None,
            pending: None,
            stale: 0,
            skips: Skips::default(),
            seconds: 0.0,
        }
    }

    pub fn record(&self) -> Record {
        Record { updates: self.latest.update, seconds: self.seconds, skips: self.skips.clone() }
    }

    /// Lets the pending validation take effect. A tie goes to the later weights, but does not renew the patience.
    pub fn settle(&mut self) {
        let Some(pending) = self.pending.take() else { return };
        let best = self.best.as_ref().and_then(Evaluation::merit);
        self.stale = if pending.merit() > best { 0 } else { self.stale + 1 };
        if pending.merit() >= best {
            self.best = Some(pending);
        }
    }

    pub fn snapshot(&self) -> Snapshot {
        let mut buffers = BTreeMap::from([
            ("initial".to_owned(), self.initial.weights.clone()),
            ("latest".to_owned(), self.latest.weights.clone()),
            ("first_moment".to_owned(), Object::from_floats(self.optimizer.first.clone())),
            ("second_moment".to_owned(), Object::from_floats(self.optimizer.second.clone())),
        ]);
        let mut store = |name: &str, evaluation: &Option<Evaluation>| {
            let Evaluation { version, score, .. } = evaluation.as_ref()?;
            buffers.insert(name.to_owned(), version.weights.clone());
            Some((version.update, *score))
        };
        let slots = self.layout.tensors.iter();
        let stored = Stored {
            layout: slots
                .map(|slot| (slot.name.clone(), slot.shape.clone(), slot.role().as_str_name().into()))
                .collect(),
            update: self.latest.update,
            optimizer_steps: self.optimizer.steps,
            best: store("best", &self.best),
            pending: store("pending", &self.pending),
            stale: self.stale,
            skips: self.skips.clone(),
            seconds: self.seconds,
        };
        Snapshot { state: serde_json::json!(stored), buffers }
    }

    /// A validation that was under way starts again, on `episodes` episodes.
    pub fn restore(snapshot: &Snapshot, episodes: usize) -> Result<Self, Failure> {
        let stored: Stored = snapshot.state()?;
        let slot = |(name, shape, role): (_, _, String)| TensorSlot {
            name,
            shape,
            role: Role::from_str_name(&role).unwrap_or_default().into(),
            published: String::new(),
        };
        let layout = Layout { tensors: stored.layout.into_iter().map(slot).collect() };
        let buffer = |name| snapshot.buffer(name, layout.elements());
        let evaluation = |name, (update, score)| {
            let mut evaluation = Evaluation::new(Version { update, weights: buffer(name)? }, episodes);
            evaluation.score = score;
            Ok::<_, Failure>(evaluation)
        };
        let (first, second) = (buffer("first_moment")?.floats().to_vec(), buffer("second_moment")?.floats().to_vec());
        Ok(Self {
            initial: Version { update: 0, weights: buffer("initial")? },
            latest: Version { update: stored.update, weights: buffer("latest")? },
            optimizer: Optimizer { steps: stored.optimizer_steps, first, second },
            best: stored.best.map(|best| evaluation("best", best)).transpose()?,
            pending: stored.pending.map(|pending| evaluation("pending", pending)).transpose()?,
            stale: stored.stale,
            skips: stored.skips,
            seconds: stored.seconds,
            layout,
        })
    }
}
