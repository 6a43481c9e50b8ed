//! A backbone and a method, over one flat buffer of weights.

use std::{rc::Rc, sync::Arc};

use kshot_kernels::cuda::download;
use kshot_proto::{
    MAX_VALUES,
    spec::SpecError,
    v1::{EpisodeOutcome, Layer, Layout, ModelSpec, Role},
};
use tch::{Kind, Tensor};

use crate::{
    Episodes, Pending,
    backbones::{self, Backbone},
    layers::{Dropout, Norm},
    methods::{self, Method, Phase, Prediction},
    noise::Draws,
    objectives,
    parameters::{Declarations, Parameters},
};

/// It holds no weights and no state. Each method takes the flat `weights`, and computes on their device in their type.
pub struct Learner {
    pub(crate) declarations: Declarations,
    pub(crate) backbone: Arc<dyn Backbone>,
    method: Option<Box<dyn Method>>,
    /// Of the divergence of learned dropout, in the loss.
    strength: f64,
}

impl Learner {
    /// Refuses a model whose parts do not fit each other.
    pub fn new(model: &ModelSpec) -> Result<Self, SpecError> {
        let mut declarations = Declarations::default();
        let transforms = methods::transforms_layers(model);
        declarations.transforms = transforms || model.network.as_ref().is_some_and(|network| network.transforms);
        declarations.dropout = model.dropout().map(|dropout| dropout.kind());
        let backbone = backbones::build(model, &mut declarations)?;
        (declarations.transforms, declarations.dropout) = (transforms, None);
        declarations.freeze(Role::Trained, model.frozen_layers);
        declarations.freeze(Role::RunningStatistic, model.settled_layers);
        let method = match (model.method, model.objective) {
            (Some(_), _) => Some(methods::build(model, backbone.clone(), &mut declarations)?),
            (_, Some(_)) => Some(objectives::build(model, backbone.clone(), &mut declarations)?),
            _ => None,
        };
        match declarations.layout.elements() {
            0..=MAX_VALUES => {
                Ok(Self { declarations, backbone, method, strength: model.dropout().unwrap_or_default().strength() })
            }
            count => {
                Err(SpecError::invalid("backbone", format!("gives {count} weights, and the limit is {MAX_VALUES}")))
            }
        }
    }

    pub fn layout(&self) -> &Layout {
        &self.declarations.layout
    }

    /// The length of a feature vector.
    pub fn width(&self) -> u32 {
        self.backbone.width()
    }

    /// Those of the backbone.
    pub fn layers(&self) -> Vec<Layer> {
        let layers = self.backbone.layers().into_iter();
        layers.map(|(name, shape)| Layer { name, side: shape.side, channels: shape.channels }).collect()
    }

    pub fn initial_weights(&self, seed: u64) -> Vec<f32> {
        self.declarations.initial_weights(seed)
    }

    /// What [`Episodes::schedule`] is after that many updates.
    pub fn schedule(&self, update: u64) -> Option<f64> {
        self.method().schedule(update)
    }

    /// Whether its work on a GPU can be recorded as a graph.
    pub fn is_recordable(&self) -> bool {
        // libtorch compiles the special functions of dropout as it first meets them.
        self.declarations.dropouts.is_empty() && self.method.as_ref().is_none_or(|method| method.is_recordable())
    }

    /// Each episode's outcome, and the sum of their meta-gradients in the layout of the weights. The slots of running
    /// statistics hold the sum of their batch statistics.
    pub fn gradient(&self, weights: &Tensor, episodes: &Episodes) -> Pending<(Vec<EpisodeOutcome>, Vec<f32>)> {
        let (trained, count) = (self.declarations.trained(), episodes.count());
        let mut parameters = Parameters::view(&self.declarations, weights, count).as_leaves(&trained);
        parameters.draws = Some(Rc::new(Draws::new(episodes.noise.clone(), count)));
        let mut prediction = self.method().predict(&parameters, episodes, Phase::Train);
        let penalised = |loss: Tensor, dropout: &Dropout| loss + dropout.divergence(&parameters) * self.strength;
        prediction.loss = self.declarations.dropouts.iter().fold(prediction.loss, penalised);
        let gradients = parameters.gradients(&trained, &prediction.loss.sum(None), false);

        let values = || trained.iter().zip(&gradients).chain(prediction.measured.iter().map(|(id, value)| (id, value)));
        let slot = |id| match self.declarations.slot(id).role() {
            Role::Frozen => parameters[id].narrow(0, 0, 1).flatten(1, -1).zeros_like(),
            _ => values().find(|(own, _)| **own == id).expect("each tensor is trained or measured").1.flatten(1, -1),
        };
        let slots: Vec<_> = self.declarations.ids().map(slot).collect();
        // A shared tensor has one row, which is a sum already. Neighbours that have a row for each episode are summed together.
        let rows = |slot: &Tensor| slot.size()[0];
        let (mut sums, mut of_each) = (Vec::new(), Vec::new());
        for run in slots.chunk_by(|a, b| rows(a) == rows(b)) {
            let summed = (rows(&run[0]) > 1).then(|| Tensor::cat(run, 1));
            match &summed {
                Some(joined) => sums.push(joined.sum_dim_intlist(0, false, None)),
                None => sums.extend(run.iter().map(|slot| slot.squeeze_dim(0))),
            }
            if rows(&run[0]) == count {
                of_each.extend(summed.map_or_else(|| run.iter().map(Tensor::shallow_clone).collect(), |all| vec![all]));
            }
        }
        sums.extend(scores(&prediction, episodes));
        let joined = Tensor::cat(&sums, 0);

        Pending::new(move || {
            let mut sum = floats(&joined);
            let mut outcomes = outcomes(&sum.split_off(sum.len() - 2 * count as usize));
            // Not `all`, whose early exit would keep the loop from being vectorised.
            if !sum.iter().fold(true, |finite, value| finite & value.is_finite()) {
                // The gradient of a shared tensor cannot say which episode is at fault.
                for finite in of_each.iter().map(|rows| floats(&rows.isfinite().all_dim(1, false))) {
                    outcomes.iter_mut().zip(finite).for_each(|(outcome, finite)| outcome.non_finite |= finite == 0.0);
                }
            }
            (outcomes, sum)
        })
    }

    /// The queries' logits `[episodes, queries, ways]` on the CPU, and each episode's outcome.
    pub fn evaluate(&self, weights: &Tensor, episodes: &Episodes) -> Pending<(Tensor, Vec<EpisodeOutcome>)> {
        let parameters = self.pruned(weights, episodes.count());
        let prediction = self.method().predict(&parameters, episodes, Phase::Evaluate);
        let (logits, scores) = (prediction.logits.detach(), Tensor::cat(&scores(&prediction, episodes), 0));
        Pending::new(move || (download(&logits), outcomes(&floats(&scores))))
    }

    /// The features of `[images, height, width, channels]`, image after image. None depends on the other images.
    pub fn embed(&self, weights: &Tensor, images: &Tensor) -> Pending<Vec<f32>> {
        let (features, _) = self.backbone.embed(&self.pruned(weights, 1), &images.unsqueeze(0), Norm::Running);
        Pending::new(move || floats(&features))
    }

    /// The parameters of evaluation.
    pub(crate) fn pruned(&self, weights: &Tensor, episodes: i64) -> Parameters {
        let all = Parameters::view(&self.declarations, weights, episodes);
        self.declarations.dropouts.iter().fold(all, |p, dropout| dropout.pruned(p))
    }

    fn method(&self) -> &dyn Method {
        self.method.as_deref().expect("a learner with no method only embeds")
    }
}

/// Each episode's loss, and each one's accuracy.
fn scores(prediction: &Prediction, episodes: &Episodes) -> [Tensor; 2] {
    [prediction.loss.detach(), episodes.query.right(&prediction.logits).mean_dim(1, false, prediction.loss.kind())]
}

fn outcomes(scores: &[f32]) -> Vec<EpisodeOutcome> {
    let (losses, accuracies) = scores.split_at(scores.len() / 2);
    let outcome = |(&loss, &accuracy): (&f32, _)| EpisodeOutcome { loss, accuracy, non_finite: !loss.is_finite() };
    losses.iter().zip(accuracies).map(outcome).collect()
}

pub(crate) fn floats(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.numel()];
    download(&tensor.to_kind(Kind::Float)).copy_data(&mut values, tensor.numel());
    values
}
