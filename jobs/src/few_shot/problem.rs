//! What one stage of training works on: a model, its episodes and its settings.

use std::{collections::HashMap, ops::Range, sync::Arc};

use kshot_data::{Batches, Draw, EpisodeShape, Pack, Sampler, Split, Splits, sources::sinusoid::Sinusoids};
use kshot_proto::{
    Object,
    spec::{FewShotSpec, SpecError},
    v1::{
        Control, Episode, EpisodeBatch, Eval, Failure, Input, Method, ModelSpec, Network, Normalization, ProtoNet,
        Sample, Stretch, Train, method, operation,
    },
};

use super::{groups::Groups, optimizer::Optimizer, variants::Variant};
use crate::{Task, calibration::MOST_LOGITS};

pub struct Problem {
    pub model: ModelSpec,
    pub train: Train,
    pub eval: Eval,
    /// The steps of the job that come before this stage's first update.
    pub first_step: u64,
    /// Regression has none.
    pub pack: Option<Arc<Pack>>,
    /// If the pack holds features: each image's first row, which those of its rotations follow.
    pub rows: Option<HashMap<u32, u32>>,
    pub control: Option<Control>,
    pub variants: Vec<Variant>,
    pub groups: Groups,
    /// For each split that it uses.
    draws: [Option<Box<dyn Draw>>; 3],
}

impl Problem {
    /// The method's own stage, on `model` or on its frozen features. Regression has no `splits`.
    pub fn of_method(spec: &FewShotSpec, mut model: ModelSpec, splits: Option<&Splits>) -> Result<Self, Failure> {
        let &FewShotSpec { episodes, train, eval, seed, frozen, .. } = spec;
        let held_out = EpisodeShape {
            ways: episodes.ways(),
            shots: episodes.shots(),
            queries: episodes.queries(),
            unlabelled: episodes.unlabelled(),
            within_group: episodes.within_group(),
            dirichlet: episodes.dirichlet,
        };
        let (ways, shots, queries, unlabelled) = (train.ways(), train.shots(), train.queries(), train.unlabelled());
        let draw = |split| -> Result<Box<dyn Draw>, Failure> {
            let shape = if split == Split::Train {
                EpisodeShape { ways, shots, queries, unlabelled, ..held_out }
            } else {
                held_out
            };
            let table = if shape == held_out { "episodes" } else { "train" };
            Ok(match (splits, train.batch.filter(|_| split == Split::Train)) {
                (None, _) => Box::new(Sinusoids { seed, split, shape }),
                (Some(splits), Some(size)) => Box::new(Batches::new(splits, size, seed)?),
                (Some(splits), None) => Box::new(Sampler::new(splits, split, (table, shape), seed)?),
            })
        };
        let trains = train.updates() > 0;
        // A job that validates only at the end has nothing to choose, so it can do without validation classes.
        let validates = trains && eval.every() > 0 || splits.is_none_or(|splits| splits.count(Split::Val) > 0);
        let draws = [
            trains.then(|| draw(Split::Train)).transpose()?,
            validates.then(|| draw(Split::Val)).transpose()?,
            Some(draw(Split::Test)?),
        ];

        if let Some(splits) = splits.filter(|_| train.batch.is_some()) {
            model.train_ways = if trains { splits.count(Split::Train) } else { 0 };
        }
        if let Some(splits) = splits.filter(|_| model.enlarge.is_some_and(|enlarge| enlarge.mixup() > 0)) {
            model.training_classes = splits.count(Split::Train);
            if model.training_classes == 0 {
                return Err(SpecError::invalid(
                    "enlarge.mixup",
                    "needs training classes, and `data.split` leaves none",
                )
                .into());
            }
        }
        if frozen {
            model = model.on_features();
        }
        let on_features = model.input() == Input::Vectors && model.network.as_ref().is_some_and(Network::is_identity);
        let control = match on_features {
            _ if spec.taeml().is_some() => trains.then_some(Control::Average),
            true => (model.method != Some(Method::CENTROID)).then_some(Control::Centroid),
            false => trains.then_some(Control::Untrained),
        };
        let groups = splits.map(|splits| Groups::new(splits.classes(Split::Test))).unwrap_or_default();
        let variants = Variant::all_of(spec, &model);
        Ok(Self { model, train, eval, first_step: 0, pack: None, rows: None, control, variants, groups, draws })
    }

    /// The stages of `spec.pretrain`, which have no validation: supervised training of the backbone of `model`, or for
    /// TAEML a ProtoNet on each set.
    pub fn of_pretraining(spec: &FewShotSpec, model: &ModelSpec, splits: &Splits) -> Result<Vec<Self>, Failure> {
        let Some(train) = spec.pretrain else { return Ok(Vec::new()) };
        let mut model = model.clone().centroid();
        let Some(options) = spec.taeml() else {
            model.train_ways = splits.count(Split::Train);
            return Ok(vec![Self::of_batches(model, train, Batches::new(splits, train.batch(), spec.seed)?)]);
        };
        model.method = Some(Method { kind: Some(method::Kind::Protonet(ProtoNet::default())) });
        model.network.get_or_insert_default().members = 0;
        let (ways, shots, queries) = (options.member_ways(), spec.train.shots(), spec.train.queries());
        let shape = EpisodeShape { ways, shots, queries, ..EpisodeShape::default() };
        let member = |(splits, number): (Splits, u64)| {
            let episodes = Sampler::new(&splits, Split::Train, ("train", shape), spec.seed)?;
            Ok(Self { first_step: number * train.updates(), ..Self::of_batches(model.clone(), train, episodes) })
        };
        splits.of_each_set().take(1 + spec.more_data.len()).zip(0..).map(member).collect()
    }

    /// Training alone.
    pub fn of_batches(model: ModelSpec, train: Train, batches: impl Draw + 'static) -> Self {
        Self {
            model,
            train,
            eval: Eval::default(),
            first_step: 0,
            pack: None,
            rows: None,
            control: None,
            variants: Vec::new(),
            groups: Groups::default(),
            draws: [Some(Box::new(batches)), None, None],
        }
    }

    /// Says how wide those of its frozen backbone are.
    pub fn take_features(&mut self, width: u32) {
        let variants = self.variants.iter_mut().map(|variant| &mut variant.model);
        variants.chain([&mut self.model]).for_each(|model| model.channels = width);
    }

    pub fn uses(&self, split: Split) -> bool {
        self.draws[split as usize].is_some()
    }

    pub fn is_regression(&self) -> bool {
        self.model.input() == Input::Points
    }

    pub fn episode(&self, split: Split, number: u64) -> Episode {
        self.draws[split as usize].as_ref().expect("a stage asks only for the splits that it uses").episode(number)
    }

    /// Meta-gradients of the episodes at these `positions` of the meta-batch that follows `update` updates.
    pub fn gradient(&self, weights: &Object, update: u64, positions: Range<usize>) -> Task {
        let kind = operation::Kind::Gradient(self.training_batch(update, positions));
        Task::compute(&self.model, weights, self.pack.as_deref(), kind)
    }

    /// Makes all these `updates`, starting from `weights` and `optimizer`.
    pub fn stretch(&self, weights: &Object, optimizer: &Optimizer, updates: Range<u64>) -> Task {
        let moments = Object::from_floats([optimizer.first.as_slice(), &optimizer.second].concat());
        let stretch = Stretch {
            batches: updates.map(|update| self.training_batch(update, 0..self.train.meta_batch() as usize)).collect(),
            train: Some(self.train),
            moments: moments.id().to_wire(),
            optimizer_steps: optimizer.steps,
        };
        let mut task = Task::compute(&self.model, weights, self.pack.as_deref(), operation::Kind::Stretch(stretch));
        task.inputs.push(moments);
        Task { values: Some(3 * weights.floats().len()), ..task }
    }

    fn training_batch(&self, update: u64, positions: Range<usize>) -> EpisodeBatch {
        let first = update * u64::from(self.train.meta_batch());
        let batch = self.batch(Split::Train, first + positions.start as u64..first + positions.end as u64);
        EpisodeBatch { update, augment: self.train.augment, ..batch }
    }

    /// Scores `model`, which is its own or a variant, with `weights`.
    pub fn evaluate(&self, model: &ModelSpec, weights: &Object, split: Split, numbers: Range<usize>) -> Task {
        let mut batch = self.batch(split, numbers.start as u64..numbers.end as u64);
        batch.episodes.iter_mut().filter(|_| !model.unlabelled).for_each(|episode| episode.unlabelled.clear());
        let is_certain = self.is_regression() && !model.method.is_some_and(|method| method.is_probabilistic());
        batch.logits = !is_certain && numbers.start < calibrating(&batch.episodes[0]);
        Task::compute(model, weights, self.pack.as_deref(), operation::Kind::Evaluate(batch))
    }

    /// The nearest centroid of its features, which has no weights.
    pub fn centroid(&self) -> ModelSpec {
        ModelSpec { normalization: Normalization::Inductive.into(), ..self.model.clone().centroid() }
    }

    /// The mean vector of each training class of `splits`, one after the other.
    pub fn class_means(&self, splits: &Splits) -> Vec<f32> {
        let (pack, width) = (self.pack.as_ref().expect("it has classes"), self.model.channels as usize);
        let mean = |(images, quarter_turns): (Range<u32>, u32)| {
            let mut sums = vec![0.0; width];
            for image in images.clone() {
                let row = pack.read(&[self.locate(Sample { image, quarter_turns, ..Sample::default() })]);
                sums.iter_mut()
                    .zip(row.as_chunks().0)
                    .for_each(|(sum, &own)| *sum += f64::from(f32::from_le_bytes(own)));
            }
            sums.into_iter().map(move |sum| (sum / images.len().max(1) as f64) as f32)
        };
        let classes =
            splits.turned(Split::Train).flat_map(|(class, turns)| (0..turns).map(|own| (class.images.clone(), own)));
        classes.flat_map(mean).collect()
    }

    /// Where the pack has it.
    fn locate(&self, sample: Sample) -> Sample {
        self.rows.as_ref().map_or(sample, |rows| Sample {
            image: rows[&sample.image] + sample.quarter_turns,
            quarter_turns: 0,
            ..sample
        })
    }

    fn batch(&self, split: Split, numbers: Range<u64>) -> EpisodeBatch {
        let mut episodes: Vec<_> = numbers.map(|number| self.episode(split, number)).collect();
        let samples =
            episodes.iter_mut().flat_map(|e| e.support.iter_mut().chain(&mut e.query).chain(&mut e.unlabelled));
        samples.for_each(|sample| *sample = self.locate(*sample));
        EpisodeBatch { episodes, block: self.train.block(), ..EpisodeBatch::default() }
    }
}

/// How many of the first episodes have their logits kept, if each is like this one.
pub fn calibrating(episode: &Episode) -> usize {
    MOST_LOGITS.div_ceil(episode.ways as usize * episode.query.len())
}
