//! The contract between a job and the coordinator that runs it.

use std::collections::{BTreeMap, HashMap};

use kshot_data::{Catalog, Pack};
use kshot_proto::{Object, v1::*};
use serde::de::DeserializeOwned;

/// A state machine that takes the outputs of tasks and gives more tasks.
///
/// What it finally gives must not depend on the order in which outputs arrive, on the workforce, or on having been
/// restored from a snapshot.
pub trait Driver: Send {
    /// Called first with no output, and then once with the output of each task given, which has passed [`Task::check`].
    fn step(&mut self, output: Option<(Tag, Output)>, workforce: Workforce) -> Result<Step, Failure>;

    /// Everything that the rest of the job depends on, or `None` while there is nothing to lose. Tasks under way are no
    /// part of it: a restored driver gives them again.
    fn snapshot(&self) -> Option<Snapshot>;

    /// Called, if at all, before the first step.
    fn restore(&mut self, snapshot: Snapshot) -> Result<(), Failure>;

    /// Steps done, and steps in all.
    fn progress(&self) -> (u64, u64);

    fn data(&self) -> &DataSummary;

    /// A held-out episode with its latest predictions, if the job has such a thing.
    fn preview(&self) -> Option<EpisodePreview> {
        None
    }

    /// The names of the files that [`Finished`] may hold.
    fn files(&self) -> &'static [&'static str];

    /// Tasks that stand for all its work on one worker, each with how many times over. It is called once the models have
    /// been described, and the driver is of no use afterwards.
    fn probes(&mut self, workforce: Workforce) -> Result<Vec<(Task, f64)>, Failure>;
}

/// The workers that can serve a job at the moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Workforce {
    pub workers: usize,
    pub threads: usize,
}

impl Workforce {
    /// With nobody there, a driver plans for one.
    pub(crate) fn workers(self) -> usize {
        self.workers.max(1)
    }

    pub(crate) fn threads_each(self) -> usize {
        (self.threads / self.workers()).max(1)
    }

    /// How many tasks of a long sequence to have under way, so that no worker waits for the next.
    pub fn window(self) -> usize {
        2 * self.workers()
    }
}

/// Ties an output to the task that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag(pub u64);

#[derive(Clone, Debug)]
pub struct Task {
    pub operation: Operation,
    /// Every object that the operation names.
    pub inputs: Vec<Object>,
    /// The job stands still until it is done.
    pub urgent: bool,
    /// How many values its output has. A description and a routine say that themselves.
    pub values: Option<usize>,
}

impl Task {
    pub(crate) fn describe(model: &ModelSpec, seed: u64) -> Self {
        let kind = Some(operation::Kind::Describe(Describe { seed }));
        let operation = Operation { model: Some(model.clone()), kind, ..Operation::default() };
        Self { operation, inputs: Vec::new(), urgent: true, values: None }
    }

    /// Runs `weights` on the images of `pack` that `kind` names.
    pub(crate) fn compute(model: &ModelSpec, weights: &Object, pack: Option<&Pack>, kind: operation::Kind) -> Self {
        let samples: Box<dyn Iterator<Item = &Sample>> = match &kind {
            operation::Kind::Embed(batch) => Box::new(batch.samples.iter()),
            operation::Kind::Look(look) => Box::new(look.samples.iter()),
            _ => Box::new(kind.episodes().flat_map(|e| e.support.iter().chain(&e.query).chain(&e.unlabelled))),
        };
        let (shards, mut inputs) =
            pack.map(|pack| pack.shards_of(samples.map(|sample| sample.image))).unwrap_or_default();
        inputs.push(weights.clone());
        let (model, urgent) =
            (Some(model.clone()), matches!(kind, operation::Kind::Gradient(_) | operation::Kind::Stretch(_)));
        let values = Some(if urgent { weights.floats().len() } else { 0 });
        let operation = Operation { model, weights: weights.id().to_wire(), shards: Some(shards), kind: Some(kind) };
        Self { operation, inputs, urgent, values }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Output {
    pub findings: Findings,
    pub values: Vec<f32>,
}

impl Output {
    /// What the task of [`Step::describing`] gave.
    pub(crate) fn into_description(self) -> Description {
        Description {
            layout: self.findings.layout.unwrap_or_default(),
            layers: self.findings.layers,
            weights: self.values,
            width: self.findings.width,
        }
    }
}

/// A model as it starts out.
pub(crate) struct Description {
    pub layout: Layout,
    pub layers: Vec<Layer>,
    pub weights: Vec<f32>,
    /// Of its features.
    pub width: u32,
}

impl Description {
    /// Copies the tensors of the backbone that it shares with another model.
    pub fn take_backbone(&mut self, layout: &Layout, weights: &[f32]) -> Result<(), Failure> {
        if weights.len() != layout.elements() {
            return Err(Failure::internal("the checkpoint's pre-trained weights are not of this job"));
        }
        let others: HashMap<_, _> = layout.slots().map(|(slot, range)| (&slot.name, &weights[range])).collect();
        for (slot, range) in self.layout.slots().filter(|(slot, _)| slot.is_backbone()) {
            others.get(&slot.name).inspect(|values| self.weights[range].copy_from_slice(values));
        }
        Ok(())
    }
}

#[derive(Default)]
pub struct Step {
    pub tasks: Vec<(Tag, Task)>,
    pub events: Vec<Event>,
    pub finished: Option<Finished>,
}

impl Step {
    /// Its one task asks a worker for the [`Description`] of `model`.
    pub(crate) fn describing(model: &ModelSpec, seed: u64) -> Self {
        Self { tasks: vec![(Tag(0), Task::describe(model, seed))], ..Self::default() }
    }

    pub(crate) fn emit(&mut self, step: u64, kind: event::Kind) {
        self.events.push(Event { step, kind: Some(kind), ..Event::default() });
    }
}

pub struct Finished {
    /// The coordinator adds the name, the version, the data and the workers.
    pub result: JobResult,
    pub files: Vec<(String, Vec<u8>)>,
}

/// A driver's state: what is small as JSON, and what is large as named buffers.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub state: serde_json::Value,
    pub buffers: BTreeMap<String, Object>,
}

impl Snapshot {
    pub(crate) fn state<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        T::deserialize(&self.state)
            .map_err(|error| Failure::internal(format!("the checkpoint is not of this job: {error}")))
    }

    pub(crate) fn buffer(&self, name: &str, len: usize) -> Result<Object, Failure> {
        let found = self.buffers.get(name).filter(|buffer| buffer.floats().len() == len);
        found.cloned().ok_or_else(|| Failure::internal(format!("the checkpoint has no `{name}` of {len} values")))
    }
}

/// What each task under way is for.
pub(crate) struct Ledger<P> {
    issued: u64,
    open: HashMap<Tag, P>,
}

impl<P> Ledger<P> {
    pub fn new() -> Self {
        Self { issued: 0, open: HashMap::new() }
    }

    pub fn issue(&mut self, step: &mut Step, purpose: P, task: Task) {
        self.issued += 1;
        self.open.insert(Tag(self.issued), purpose);
        step.tasks.push((Tag(self.issued), task));
    }

    pub fn settle(&mut self, tag: Tag) -> P {
        self.open.remove(&tag).expect("each task has one output")
    }

    pub fn open(&self) -> impl Iterator<Item = &P> {
        self.open.values()
    }
}

pub(crate) fn summarise(data: &Data, catalog: &Catalog, pack: &Pack) -> DataSummary {
    DataSummary {
        source: data.source().into(),
        synthetic: data.source() == Source::Glyphs,
        digest: pack.digest(&catalog.classes),
        images: catalog.image_count() as u64,
        ..DataSummary::default()
    }
}
