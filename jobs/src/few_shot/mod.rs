//! The job that meta-trains a model, validates it along the way and tests the best version once.
//!
//! It goes through up to four stages: workers describe each model, the backbone is pre-trained, a frozen backbone embeds
//! every image, and the method trains. Features are in no checkpoint, since the cache or the workers give them again.

mod corpus;
mod evaluation;
mod groups;
mod optimizer;
mod plan;
mod preview;
mod probes;
mod problem;
mod skips;
mod state;
mod stretch;
mod training;
mod variants;

pub use corpus::fingerprint;
pub use problem::Problem;
pub use state::State;
pub use stretch::run_stretch;
pub use training::Training;

use std::sync::Arc;

use kshot_data::{PackWriter, Spool};
use kshot_proto::{
    Object,
    spec::{FewShotSpec, SpecError},
    v1::{DataSummary, EpisodePreview, Failure, JobResult, ModelCard, Pretraining, Role, TensorSlot},
};
use serde::{Deserialize, Serialize};

use crate::{
    Driver, Finished, Output, Snapshot, Step, Tag, Task, Workforce,
    driver::Description,
    extraction::Extraction,
    model_file::{self, MODEL_FILE},
    sparsity,
};
use plan::Plan;
use state::Record;
use training::Outcome;

const PRETRAINED: &str = "pretrained";

pub struct FewShot {
    plan: Plan,
    spool: Spool,
    /// The frozen backbone, the model of pre-training and the method's model, as far as the plan has them.
    described: [Option<Description>; 3],
    /// The weights that each stage of pre-training has ended with, one after the other.
    pretrained: Option<(Object, Record)>,
    extraction: Option<(Extraction, PackWriter)>,
    /// Pre-training until that is over, and then the method's.
    training: Option<Training>,
    /// The method's, while a worker counts what dropout has pruned.
    outcome: Option<Outcome>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    pretrained: Option<Record>,
    training: Option<serde_json::Value>,
}

/// What a stage gets: the output of its task, if one has come. It takes that, unless it was over already.
type Input = Option<(Tag, Output)>;

impl FewShot {
    pub fn prepare(spec: &FewShotSpec, spool: &Spool) -> Result<Self, Failure> {
        let (plan, spool) = (Plan::new(spec, spool)?, spool.clone());
        Ok(Self {
            plan,
            spool,
            described: Default::default(),
            pretrained: None,
            extraction: None,
            training: None,
            outcome: None,
        })
    }

    /// Has each model described before anything is computed, so that one which cannot work is refused at once.
    fn describe(&mut self, input: &mut Input) -> Result<Option<Step>, Failure> {
        let Plan { frozen, pretraining, method, pretrained, seed, .. } = &mut self.plan;
        let [backbone, classifier, learner] = &mut self.described;
        let earlier = [frozen.as_ref().map(|(model, _)| model), pretraining.first().map(|problem| &problem.model)];
        for (model, description) in earlier.into_iter().zip([&mut *backbone, classifier]) {
            if let (Some(model), None) = (model, &description) {
                let Some((_, output)) = input.take() else { return Ok(Some(Step::describing(model, *seed))) };
                let description = description.insert(output.into_description());
                pretrained.iter().try_for_each(|pretrained| pretrained.fill(description))?;
            }
        }
        if learner.is_none() {
            backbone.iter().for_each(|backbone| method.take_features(backbone.width));
            let Some((_, output)) = input.take() else { return Ok(Some(Step::describing(&method.model, *seed))) };
            let learner = learner.insert(output.into_description());
            pretrained.take().iter().try_for_each(|pretrained| pretrained.fill(learner))?;
            // A baseline's classifier of the training classes has no part in its predictions.
            let learns = |slot: &TensorSlot| {
                slot.role() == Role::Trained && (slot.is_backbone() || method.train.batch.is_none())
            };
            if method.train.updates() > 0 && !learner.layout.tensors.iter().any(learns) {
                return Err(SpecError::invalid(
                    "train.updates",
                    "must be 0: on fixed features this method has nothing to learn",
                )
                .into());
            }
        }
        Ok(None)
    }

    /// The updates of the stages of pre-training that are over.
    fn pretrained_updates(&self) -> u64 {
        self.pretrained.as_ref().map_or(0, |(_, record)| record.updates)
    }

    /// The stage of pre-training that is to be done next.
    fn pretraining(&self) -> Option<usize> {
        self.plan.pretraining.iter().position(|problem| problem.first_step == self.pretrained_updates())
    }

    /// Gives whether it is over.
    fn pretrain(&mut self, input: &mut Input, workforce: Workforce, step: &mut Step) -> Result<bool, Failure> {
        while let (Some(stage), Some(classifier)) = (self.pretraining(), &self.described[1]) {
            let training = self.training.get_or_insert_with(|| Training::new(State::new(classifier)));
            let Some(outcome) = training.step(&self.plan.pretraining[stage], input.take(), workforce, step)? else {
                return Ok(false);
            };
            let (earlier, record) = self.pretrained.take().unzip();
            let weights = [earlier.as_ref().map_or(&[][..], Object::floats), outcome.model.floats()].concat();
            self.pretrained =
                Some((Object::from_floats(weights), record.unwrap_or_default().followed_by(training.state.record())));
            self.training = None;
        }
        let (Some((weights, _)), [backbone, Some(classifier), learner]) = (&self.pretrained, &mut self.described)
        else {
            return Ok(true);
        };
        // The classifier's own weights are needed no more, which marks this as done.
        if !std::mem::take(&mut classifier.weights).is_empty() {
            let members = self.plan.pretraining.len();
            for (member, weights) in
                weights.floats().chunks(weights.floats().len().div_ceil(members).max(1)).enumerate()
            {
                let mut layout = classifier.layout.clone();
                layout.tensors.iter_mut().filter(|_| members > 1).for_each(|slot| slot.name = slot.name_in(member));
                backbone.iter_mut().chain(&mut *learner).try_for_each(|model| model.take_backbone(&layout, weights))?;
            }
        }
        Ok(true)
    }

    fn start_method(&mut self) -> Training {
        let (learner, method) = (self.described[2].as_mut().expect("it has been described"), &self.plan.method);
        let means = learner.layout.slots().find(|(slot, _)| slot.is_enlargement() && slot.role() == Role::Frozen);
        if let Some(((_, range), corpus)) = means.zip(self.plan.corpus.as_ref()) {
            learner.weights[range].copy_from_slice(&method.class_means(&corpus.splits));
        }
        Training::new(State::new(learner))
    }

    /// The task that counts what learned dropout has pruned of the model, if it has such a thing.
    fn count_pruned(&self, outcome: &Outcome) -> Option<Task> {
        let (model, weights) = match self.plan.frozen.as_ref().zip(self.described[0].as_ref()) {
            Some(((model, _), backbone)) => {
                (model, model.dropout().map(|_| Object::from_floats(backbone.weights.clone()))?)
            }
            None => (&self.plan.method.model, outcome.model.clone()),
        };
        model.dropout().map(|_| sparsity::task(model, &weights))
    }

    /// Gives whether it is over.
    fn extract(&mut self, input: &mut Input, workforce: Workforce, step: &mut Step) -> Result<bool, Failure> {
        let Plan { frozen: Some((model, batches)), corpus: Some(corpus), method, .. } = &mut self.plan else {
            return Ok(true);
        };
        let (Some(backbone), None) = (&self.described[0], &method.rows) else { return Ok(true) };
        let (mut extraction, mut writer) = self.extraction.take().unwrap_or_else(|| {
            let weights = Object::from_floats(backbone.weights.clone());
            let extraction =
                Extraction::new(model.clone(), weights, backbone.width, corpus.pack.clone(), batches.clone());
            (extraction, PackWriter::new(backbone.width as usize * size_of::<f32>(), &self.spool))
        });
        let first_step = method.first_step - batches.len() as u64;
        let rows = extraction.step(input.take(), (workforce, first_step), step, |image| corpus.describe(image))?;
        writer.write(bytemuck::cast_slice(&rows))?;
        if !extraction.is_finished() {
            self.extraction = Some((extraction, writer));
            return Ok(false);
        }
        let upright = batches.iter().flatten().zip(0..).filter(|(sample, _)| sample.quarter_turns == 0);
        method.rows = Some(upright.map(|(sample, row)| (sample.image, row)).collect());
        method.pack = Some(Arc::new(writer.finish()?));
        Ok(true)
    }

    fn finish(&self, outcome: Outcome, pruned: Option<Output>) -> Finished {
        let state = &self.training.as_ref().expect("the method has trained").state;
        let Plan { card, protocol, provenance, pretraining, .. } = &self.plan;
        let backbone = self.described[0].as_ref().map(|backbone| (&backbone.layout, backbone.weights.as_slice()));
        let parts = Vec::from_iter(backbone.into_iter().chain([(&state.layout, outcome.model.floats())]));
        let mut card = ModelCard {
            learner: Some(self.plan.method.model.clone()),
            frozen: self.plan.frozen.as_ref().map(|(model, _)| model.clone()),
            temperature: outcome.result.calibration.map(|calibration| calibration.temperature),
            ..card.clone()
        };
        card.network.get_or_insert_default().transforms |=
            state.layout.tensors.iter().any(|slot| slot.is_backbone() && slot.is_transform());

        let train = self
            .pretrained
            .as_ref()
            .zip(pretraining.first())
            .map(|((_, record), problem)| record.summary(&problem.train));
        let result = JobResult {
            protocol: Some(*protocol),
            sparsity: pruned.zip(card.network.as_ref()).map(|(output, network)| sparsity::summary(output, network)),
            pretraining: provenance.clone().map(|provenance| Pretraining { train, ..provenance }),
            weights_sha256: model_file::sha256(
                backbone.map(|(_, weights)| weights).into_iter().chain([state.latest.weights.floats()]),
            ),
            ..outcome.result
        };
        Finished { result, files: vec![(MODEL_FILE.into(), model_file::encode(card, &parts))] }
    }
}

impl Driver for FewShot {
    fn step(&mut self, mut input: Input, workforce: Workforce) -> Result<Step, Failure> {
        if let Some(step) = self.describe(&mut input)? {
            return Ok(step);
        }
        if let Some(outcome) = self.outcome.take() {
            return Ok(Step {
                finished: Some(self.finish(outcome, input.map(|(_, output)| output))),
                ..Step::default()
            });
        }
        let mut step = Step::default();
        if self.pretrain(&mut input, workforce, &mut step)? && self.extract(&mut input, workforce, &mut step)? {
            let mut training = self.training.take().unwrap_or_else(|| self.start_method());
            let outcome = training.step(&self.plan.method, input, workforce, &mut step);
            self.training = Some(training);
            match outcome?.map(|outcome| (self.count_pruned(&outcome), outcome)) {
                Some((Some(task), outcome)) => (step.tasks, self.outcome) = (vec![(Tag(0), task)], Some(outcome)),
                Some((None, outcome)) => step.finished = Some(self.finish(outcome, None)),
                None => {}
            }
        }
        Ok(step)
    }

    fn snapshot(&self) -> Option<Snapshot> {
        let state = self.training.as_ref().map(|training| &training.state).filter(|state| state.optimizer.steps > 0);
        let (training, buffers) = state.map(State::snapshot).map(|snapshot| (snapshot.state, snapshot.buffers)).unzip();
        let (weights, pretrained) = self.pretrained.clone().unzip();
        let mut buffers = buffers.unwrap_or_default();
        buffers.extend(weights.map(|weights| (PRETRAINED.to_owned(), weights)));
        (!buffers.is_empty()).then(|| Snapshot { state: serde_json::json!(Stored { pretrained, training }), buffers })
    }

    fn restore(&mut self, snapshot: Snapshot) -> Result<(), Failure> {
        let Stored { pretrained, training } = snapshot.state()?;
        self.pretrained = snapshot.buffers.get(PRETRAINED).cloned().zip(pretrained);
        let Some(state) = training else { return Ok(()) };
        let state = State::restore(&Snapshot { state, ..snapshot }, self.plan.method.eval.episodes() as usize)?;
        let (wanted, made) = (self.plan.method.train.updates(), state.latest.update);
        if made > wanted && self.pretraining().is_none() {
            return Err(SpecError::invalid(
                "train.updates",
                format!("is {wanted}, but this run has already made {made} updates"),
            )
            .into());
        }
        self.training = Some(Training::new(state));
        Ok(())
    }

    fn progress(&self) -> (u64, u64) {
        let method = &self.plan.method;
        let done = match &self.training {
            Some(training) => {
                training.state.latest.update
                    + self.pretraining().map_or(method.first_step, |_| self.pretrained_updates())
            }
            None => {
                let extracted = self.extraction.as_ref().map_or(0, |(extraction, _)| extraction.done as u64);
                self.pretrained_updates() + extracted
            }
        };
        (done, method.first_step + method.train.updates())
    }

    fn data(&self) -> &DataSummary {
        &self.plan.data
    }

    fn preview(&self) -> Option<EpisodePreview> {
        self.training.as_ref()?.glimpse.as_ref()?.preview(&self.plan)
    }

    fn files(&self) -> &'static [&'static str] {
        &[MODEL_FILE]
    }

    fn probes(&mut self, workforce: Workforce) -> Result<Vec<(Task, f64)>, Failure> {
        self.sample_work(workforce)
    }
}
