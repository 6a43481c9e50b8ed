//! Training a network within a script, by the same loop as meta-training: data-parallel, and safe against the same faults.

use std::sync::Arc;

use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use kshot_data::{Draw, Rng};
use kshot_proto::{
    Object, ObjectId,
    v1::{
        Episode, Event, Findings, Layout, ModelSpec, Plain, Sample, Size, Stage, TensorSlot, Train, Trained, event,
        stage::Kind,
    },
};
use prost::Message;

use super::{Desk, Fitted, Result, Table};
use crate::{
    Output, Step, Task,
    driver::Description,
    few_shot::{Problem, State, Training},
};

pub struct Network {
    model: ModelSpec,
    pub description: Description,
}

/// What mini-batches are drawn from. The classes that have labelled rows are equally likely.
#[derive(Clone)]
pub struct MiniBatches {
    /// It has no stages, and the rows here are its own.
    pub table: Table,
    /// Rows and their labels.
    pub labelled: Vec<(u32, u32)>,
    pub unlabelled: std::ops::Range<u32>,
    /// Equally many for each row. If there are any, half of a batch's unlabelled rows are neighbours of the others.
    pub neighbours: Arc<[u32]>,
    pub seed: u64,
}

struct Drawing {
    from: MiniBatches,
    by_class: Vec<Vec<(u32, u32)>>,
    ways: u32,
    train: Train,
}

impl MiniBatches {
    /// Every row of `table` also serves without its label.
    pub fn new(table: &Table, labelled: &[(u32, u32)], seed: u64) -> Self {
        let (unlabelled, labelled) = (0..table.count() as u32, labelled.to_vec());
        Self { table: table.clone(), labelled, unlabelled, neighbours: Arc::default(), seed }
    }

    fn digest(&self) -> Vec<u8> {
        let labelled = self.labelled.iter().flat_map(|&pair| <[u32; 2]>::from(pair));
        let parts = [labelled.collect(), self.neighbours.to_vec(), self.table.rows.to_vec()];
        let hashes = parts.map(|part: Vec<u32>| ObjectId::of(bytemuck::cast_slice(&part)));
        format!("{hashes:?} {:?} {} {}", self.unlabelled, self.seed, self.table.pack.digest(&[])).into_bytes()
    }
}

impl Draw for Drawing {
    fn episode(&self, number: u64) -> Episode {
        let (MiniBatches { table, unlabelled, neighbours, seed, .. }, by_class) = (&self.from, &self.by_class);
        let mut rng = Rng::new(*seed, "batch", number);
        let sample = |(row, label): (u32, u32)| Sample { image: table.rows[row as usize], label, ..Sample::default() };
        let labelled = |_| {
            let class = &by_class[rng.below(by_class.len())];
            sample(class[rng.below(class.len())])
        };
        let query = (0..self.train.batch()).map(labelled).collect();

        let each = neighbours.len() / table.count();
        let count = self.train.unlabelled() / if each > 0 { 2 } else { 1 };
        let mut rows = Vec::from_iter((0..count).map(|_| unlabelled.start + rng.below(unlabelled.len()) as u32));
        if each > 0 {
            rows.extend(rows.clone().into_iter().map(|row| neighbours[row as usize * each + rng.below(each)]));
        }
        let unlabelled = rows.into_iter().map(|row| sample((row, 0))).collect();
        Episode { number, ways: self.ways, query, unlabelled, noise: rng.bits(), ..Episode::default() }
    }
}

impl Desk {
    /// Several networks may be training, so their events take the script's steps. Each step since `before` shows one update.
    fn pass_on(&self, events: Vec<Event>, before: u64) {
        let mut shared = self.shared.lock();
        let done = shared.done;
        for kind in events.into_iter().filter_map(|event| event.kind) {
            match kind {
                event::Kind::Trained(_) if done == before => {}
                event::Kind::Trained(own) => {
                    shared.step.emit(done, event::Kind::Trained(Trained { pretraining: false, episodes: 0, ..own }))
                }
                other => shared.step.emit(done, other),
            }
        }
    }
}

impl Network {
    /// With its initial weights.
    pub async fn new(desk: &Desk, model: ModelSpec, seed: u64) -> Self {
        Self { description: desk.ask(Task::describe(&model, seed)).await.into_description(), model }
    }

    /// Completes the desk's share of the work.
    pub async fn train(mut self, desk: &Desk, train: Train, batches: MiniBatches) -> Result<Self> {
        let settings = Train { checkpoint_seconds: None, ..train }.encode_to_vec();
        let start = ObjectId::of(bytemuck::cast_slice(&self.description.weights)).to_wire().to_vec();
        let key = ObjectId::of(&[self.model.encode_to_vec(), settings, start, batches.digest()].concat());
        let known = desk.shared.lock().journal.get(key);
        self.description.weights = match known {
            Some(output) => {
                desk.advance(1.0);
                output.values
            }
            None => {
                let values = self.descend(desk, key, self.problem(train, batches)).await?.floats().to_vec();
                let sizes = vec![Size { rows: 1, columns: values.len() as u32 }];
                let output = Output { findings: Findings { sizes, ..Findings::default() }, values };
                desk.shared.lock().journal.put(key, &output);
                output.values
            }
        };
        Ok(self)
    }

    fn problem(&self, train: Train, mut from: MiniBatches) -> Problem {
        from.labelled.sort_by_key(|&(_, label)| label);
        let (pack, by_class) =
            (from.table.pack.clone(), from.labelled.chunk_by(|a, b| a.1 == b.1).map(Vec::from).collect());
        let drawing = Drawing { from, by_class, ways: self.model.train_ways, train };
        let mut problem = Problem::of_batches(self.model.clone(), train, drawing);
        problem.pack = Some(pack);
        problem
    }

    async fn descend(&self, desk: &Desk, key: ObjectId, problem: Problem) -> Result<Object> {
        let start = |paused: Option<_>| {
            paused.map_or_else(|| Ok(State::new(&self.description)), |own| State::restore(&own, 0)).map(Training::new)
        };
        let training = desk.shared.lock().journal.follow(key, start)?;
        let (mut open, mut output, mut counted) = (FuturesUnordered::new(), None, 0);
        loop {
            let mut step = Step::default();
            let outcome = training.lock().step(&problem, output, desk.workforce(), &mut step)?;
            let (made, before) = (training.lock().state.latest.update, desk.shared.lock().done);
            desk.advance((made - std::mem::replace(&mut counted, made)) as f64 / problem.train.updates().max(1) as f64);
            desk.pass_on(step.events, before);
            if let Some(outcome) = outcome {
                return Ok(outcome.model);
            }
            for (tag, task) in step.tasks {
                open.push(desk.ask(task).map(move |output| (tag, output)));
            }
            output = open.next().await;
        }
    }

    fn stage(&self, kind: Kind, wanted: impl Fn(&TensorSlot) -> bool) -> Fitted {
        let Description { layout, weights, width, .. } = &self.description;
        let slots = || layout.slots().filter(|(slot, _)| wanted(slot));
        let layout = Some(Layout { tensors: slots().map(|(slot, _)| slot.clone()).collect() });
        let weights = Object::from_floats(slots().flat_map(|(_, range)| &weights[range]).copied().collect());
        Fitted { stage: Stage { kind: Some(kind), layout, width: *width }, weights }
    }

    /// No stage, if it has no layers.
    pub fn backbone(&self) -> Vec<Fitted> {
        let alone =
            ModelSpec { objective: None, frozen_layers: 0, settled_layers: 0, train_ways: 0, ..self.model.clone() };
        let backbone = self.stage(Kind::Network(alone), TensorSlot::is_backbone);
        Vec::from_iter((!backbone.weights.floats().is_empty()).then_some(backbone))
    }

    /// The backbone, and then the layers whose names start with `part`.
    pub fn through(&self, part: &str) -> Vec<Fitted> {
        let layers = self.stage(Kind::Dense(Plain {}), |slot| slot.name.split('.').next() == Some(part));
        [self.backbone(), vec![layers]].concat()
    }
}
