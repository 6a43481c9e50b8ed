//! The task-adaptive ensemble of meta-learners, TAEML (Park et al. 2018).
//!
//! Each member is a frozen ProtoNet that was trained on one data set. A gate, which is the same for all, reads a member's
//! squared differences between a query and the prototypes, and weights that member's probabilities. It starts as the plain
//! average. The paper's weights are for the whole episode, which here is the transductive mode; otherwise each query has its own.

use kshot_proto::{
    spec::SpecError,
    v1::{self, ModelSpec, Role},
};
use tch::Tensor;

use super::{Encoder, class_means};
use crate::{
    Episodes,
    layers::Linear,
    methods::{Method, Phase, Prediction},
    parameters::{Declarations, Init, ParameterId, Parameters},
};

/// Bounds the differences that are in memory at a time, where no gradient keeps them.
const MOST_VALUES: usize = 1 << 22;

pub struct Taeml {
    encoder: Encoder,
    members: i64,
    /// The one that answers alone.
    alone: Option<i64>,
    reader: Linear,
    hidden: Linear,
    output: ParameterId,
}

impl Taeml {
    pub fn new(
        options: v1::Taeml,
        encoder: Encoder,
        model: &ModelSpec,
        d: &mut Declarations,
    ) -> Result<Self, SpecError> {
        let (members, hidden) = (model.members(), options.hidden());
        if members < 2 {
            return Err(SpecError::invalid(
                "backbone.pretrained",
                "must be the model of an earlier TAEML job, since it brings the members",
            ));
        }
        Ok(Self {
            members: members.into(),
            alone: model.member.map(i64::from),
            reader: Linear::new("gate.reader", encoder.backbone.width() / members, hidden, d),
            hidden: Linear::new("gate.hidden", 2 * hidden, hidden, d),
            output: d.declare("gate.output", &[1, 1, hidden], Role::Trained, Init::Constant(0.0)),
            encoder,
        })
    }

    /// Each member's log-probabilities `[episodes, queries, ways, members]`, and its score `[episodes, queries, members]`.
    fn judge(&self, p: &Parameters, query: &Tensor, prototypes: &Tensor) -> (Tensor, Tensor) {
        let differences = (query.unsqueeze(2) - prototypes.unsqueeze(1)).square().unflatten(3, [self.members, -1]);
        let answers = (-differences.sum_dim_intlist(4, false, None)).log_softmax(2, None);
        // Pooled over all classes, and over those that the member finds likely, so the gate takes any number of ways.
        let read = self.reader.forward(p, &differences.log1p()).relu();
        let likely = (&read * answers.exp().unsqueeze(4)).sum_dim_intlist(2, false, None);
        let hidden = self.hidden.forward(p, &Tensor::cat(&[read.mean_dim(2, false, None), likely], 3)).relu();
        (answers, (hidden * &p[self.output]).sum_dim_intlist(3, false, None))
    }
}

impl Method for Taeml {
    fn predict(&self, p: &Parameters, episodes: &Episodes, phase: Phase) -> Prediction {
        let (support, query, measured) = self.encoder.features(p, episodes, phase);
        let prototypes = class_means(&support, &episodes.support.members(episodes.ways)).transpose(1, 2);
        let parts = query.split((MOST_VALUES / prototypes.numel()).max(1) as i64, 1);
        let (answers, scores): (Vec<_>, Vec<_>) = parts.iter().map(|some| self.judge(p, some, &prototypes)).unzip();
        let [answers, scores] = [answers, scores].map(|parts| Tensor::cat(&parts, 1));
        if let Some(member) = self.alone {
            return Prediction::of(answers.select(3, member), episodes, measured);
        }
        let scores = if self.encoder.transductive { scores.mean_dim(1, true, None) } else { scores };
        Prediction::of((answers + scores.log_softmax(2, None).unsqueeze(2)).logsumexp(3, false), episodes, measured)
    }
}
