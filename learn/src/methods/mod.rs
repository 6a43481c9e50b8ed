//! Few-shot methods, one to a file.

mod baseline;
mod encoder;
mod enlarged;
mod gaussian;
mod gradient;
mod metric;
mod probabilistic;
mod set;

use std::sync::Arc;

use kshot_proto::{
    spec::SpecError,
    v1::{Input, ModelSpec, Normalization, method::Kind},
};
use tch::Tensor;

use crate::{
    Episodes,
    backbones::Backbone,
    parameters::{Declarations, Measured, Parameters},
};
use baseline::{Adaptation, Baseline};
use encoder::Encoder;
pub use encoder::unit;
use enlarged::Enlarged;
use gradient::{
    Classifier, anil::Anil, leo::Leo, maml::Maml, maml_plus::MamlPlus, meta_sgd::MetaSgd, mtnet::MtNet,
    reptile::Reptile,
};
use metric::{
    matching::Matching, protonet::ProtoNet, r2d2::R2d2, relation::Relation, siamese::Siamese, taeml::Taeml, tpn::Tpn,
};
use probabilistic::{bayesian_maml::BayesianMaml, platipus::Platipus, versa::Versa};
use set::{egnn::Egnn, statistician::Statistician, transformer::SetTransformer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// The loss will be differentiated with respect to the parameters.
    Train,
    Evaluate,
}

pub struct Prediction {
    /// `[episodes, queries, ways]`. The largest is the answer. In regression, the answer and then any deviation.
    pub logits: Tensor,
    /// `[episodes]`: what the outer loop minimises.
    pub loss: Tensor,
    /// In training, a value for every running statistic.
    pub measured: Measured,
}

impl Prediction {
    /// With the queries' cross-entropy or squared error as the loss.
    pub fn of(logits: Tensor, episodes: &Episodes, measured: Measured) -> Self {
        Self { loss: episodes.query.loss(&logits), logits, measured }
    }
}

pub trait Method: Send + Sync {
    fn predict(&self, parameters: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction;

    /// The number by which its loss changes as training goes on. It comes back as a tensor, so that a graph can vary it.
    fn schedule(&self, _update: u64) -> Option<f64> {
        None
    }

    /// False if [`Self::predict`] may wait for the GPU, as libtorch's solvers do.
    fn is_recordable(&self) -> bool {
        true
    }
}

/// Whether the method needs a square matrix after each layer of the backbone.
pub fn transforms_layers(model: &ModelSpec) -> bool {
    matches!(model.method.and_then(|method| method.kind), Some(Kind::Mtnet(_) | Kind::Tnet(_)))
}

pub fn build(
    model: &ModelSpec,
    backbone: Arc<dyn Backbone>,
    d: &mut Declarations,
) -> Result<Box<dyn Method>, SpecError> {
    let kind = model.method.and_then(|method| method.kind);
    let pseudo_labels = model.enlarge.is_some_and(|enlarge| enlarge.pseudo_labels() > 0);
    if model.unlabelled && !pseudo_labels && !matches!(kind, Some(Kind::Protonet(_))) {
        return Err(SpecError::invalid(
            "episodes.unlabelled",
            "must be 0, since only `method.protonet` and `enlarge.pseudo_labels` use such images",
        ));
    }
    // It may have come with a pre-trained backbone.
    let against_dropout = match kind.filter(|_| model.dropout().is_some()) {
        Some(Kind::Reptile(_)) => Some("needs the gradient of a loss, and Reptile has only that of its inner steps"),
        Some(Kind::Maml(own) | Kind::MetaSgd(own) | Kind::Mtnet(own) | Kind::Tnet(own)) if own.recompute() => {
            Some("draws anew at each step, so `recompute` could not repeat one")
        }
        _ => None,
    };
    against_dropout.map_or(Ok(()), |problem| Err(SpecError::invalid("backbone.dropout", problem)))?;
    let transductive = model.normalization() == Normalization::Transductive;
    let classifier = |d: &mut Declarations| Classifier::new(model, backbone.clone(), transductive, d);
    let encoder = || match model.input() {
        Input::Points => {
            Err(SpecError::invalid("method", "compares classes, and regression has none; use MAML, its kin or Versa"))
        }
        _ => Ok(Encoder { backbone: backbone.clone(), transductive }),
    };
    let mut baseline = |adaptation| Ok::<_, SpecError>(Baseline::new(adaptation, encoder()?, model.train_ways, d));
    let method: Box<dyn Method> = match kind {
        Some(Kind::Maml(options)) => Box::new(Maml::new(options, true, classifier(d)?, d)),
        Some(Kind::Fomaml(options)) => Box::new(Maml::new(options, false, classifier(d)?, d)),
        Some(Kind::Anil(options)) => Box::new(Anil::new(options, classifier(d)?)),
        Some(Kind::MetaSgd(options)) => Box::new(MetaSgd::new(options, classifier(d)?, d)),
        Some(Kind::Reptile(options)) => Box::new(Reptile::new(options, classifier(d)?, d)),
        Some(Kind::MamlPlus(options)) => Box::new(MamlPlus::new(options, classifier(d)?, d)),
        Some(Kind::Mtnet(options)) => Box::new(MtNet::new(options, true, classifier(d)?, d)),
        Some(Kind::Tnet(options)) => Box::new(MtNet::new(options, false, classifier(d)?, d)),
        Some(Kind::Leo(options)) => Box::new(Leo::new(options, encoder()?, d)),
        Some(Kind::Protonet(options)) => Box::new(ProtoNet { options, encoder: encoder()? }),
        Some(Kind::Matching(options)) => Box::new(Matching::new(options, encoder()?, d)),
        Some(Kind::Relation(options)) => Box::new(Relation::new(options, encoder()?, d)),
        Some(Kind::Siamese(options)) => Box::new(Siamese { options, encoder: encoder()? }),
        Some(Kind::Tpn(options)) => Box::new(Tpn::new(options, encoder()?, d)?),
        Some(Kind::R2d2(options)) => Box::new(R2d2::new(options, encoder()?, d)),
        Some(Kind::Centroid(_)) => Box::new(baseline(Adaptation::None)?),
        Some(Kind::LinearHead(options)) => Box::new(baseline(Adaptation::Head(options))?),
        Some(Kind::FineTune(options)) => Box::new(baseline(Adaptation::Everything(options))?),
        Some(Kind::SetTransformer(options)) => Box::new(SetTransformer::new(options, encoder()?, d)),
        Some(Kind::Statistician(options)) => Box::new(Statistician::new(options, encoder()?, model, d)),
        Some(Kind::Egnn(options)) => Box::new(Egnn::new(options, encoder()?, d)),
        Some(Kind::Versa(options)) => Box::new(Versa::new(options, Encoder { backbone, transductive }, model, d)),
        Some(Kind::Platipus(options)) => Box::new(Platipus::new(options, classifier(d)?, d)),
        Some(Kind::BayesianMaml(options)) => Box::new(BayesianMaml::new(options, classifier(d)?, d)),
        Some(Kind::Taeml(options)) => Box::new(Taeml::new(options, encoder()?, model, d)?),
        None => return Err(SpecError::invalid("method", "is not one that this worker knows")),
    };
    Ok(match model.enlarge {
        Some(options) => Box::new(Enlarged::new(options, method, model, d)),
        None => method,
    })
}
