//! The kind of a few-label job and its method, and what follows from those.

use crate::{
    document::choice,
    v1::{
        active_method::Kind as Choosing, adapt_method::Kind as Adapting, semi_supervised_method::Kind as Semi,
        zero_shot_method::Kind as Projecting, *,
    },
};

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum Goal {
    Adapt(Adapt, Adapting),
    SemiSupervised(Semi),
    Active(Active, Choosing),
    ZeroShot(ZeroShot, Projecting),
}

/// What a method trains by gradient descent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trains {
    Nothing,
    /// Layers of its own, on fixed features.
    OwnLayers,
    Backbone,
}

impl Goal {
    /// With the default method where none is given.
    pub(super) fn of(message: &JobSpec) -> Self {
        let plain = Plain {};
        match message.clone() {
            JobSpec { adapt: Some(own), .. } => {
                let method = own.method.and_then(|method| method.kind);
                Self::Adapt(own, method.unwrap_or(Adapting::Coral(Coral::default())))
            }
            JobSpec { active: Some(own), .. } => {
                let method = own.method.and_then(|method| method.kind);
                Self::Active(own, method.unwrap_or(Choosing::Margin(plain)))
            }
            JobSpec { zero_shot: Some(own), .. } => {
                let method = own.method.and_then(|method| method.kind);
                Self::ZeroShot(own, method.unwrap_or(Projecting::Eszsl(plain)))
            }
            JobSpec { semi_supervised, .. } => {
                let method = semi_supervised.and_then(|own| own.method?.kind);
                Self::SemiSupervised(method.unwrap_or(Semi::Spreading(Spreading::default())))
            }
        }
    }

    pub(super) fn method(&self) -> String {
        match *self {
            Self::Adapt(_, kind) => choice(&AdaptMethod { kind: Some(kind) }),
            Self::SemiSupervised(kind) => choice(&SemiSupervisedMethod { kind: Some(kind) }),
            Self::Active(_, kind) => choice(&ActiveMethod { kind: Some(kind) }),
            Self::ZeroShot(_, kind) => choice(&ZeroShotMethod { kind: Some(kind) }),
        }
    }

    pub(super) fn transfers_layers(&self) -> bool {
        matches!(self, Self::Adapt(_, Adapting::FineTune(_) | Adapting::LayerStudy(_)))
    }

    /// Active learning trains a backbone if it is given one that `learns`.
    pub(super) fn trains(&self, learns: bool) -> Trains {
        match self {
            Self::Adapt(_, Adapting::DeepCoral(_) | Adapting::FineTune(_) | Adapting::LayerStudy(_))
            | Self::SemiSupervised(Semi::GraphEmbedding(_) | Semi::Fixmatch(_))
            | Self::Active(_, Choosing::LearnedLoss(_)) => Trains::Backbone,
            Self::Active(..) if learns => Trains::Backbone,
            Self::SemiSupervised(Semi::Autoencoder(_) | Semi::Gan(_))
            | Self::Active(_, Choosing::Discriminative(_))
            | Self::ZeroShot(_, Projecting::Embedding(_) | Projecting::Gan(_)) => Trains::OwnLayers,
            _ => Trains::Nothing,
        }
    }

    /// The method gets some of the labels of the set that it is scored on.
    pub fn takes_labels(&self) -> bool {
        !matches!(self, Self::Adapt(_, Adapting::Coral(_) | Adapting::DeepCoral(_)))
    }

    /// The neighbours of each row, if it labels the nodes of a graph and so gives no model.
    pub fn graph(&self) -> Option<u32> {
        match self {
            Self::SemiSupervised(Semi::Propagation(own) | Semi::MinCut(own) | Semi::Minimax(own)) => {
                Some(own.neighbours())
            }
            Self::SemiSupervised(Semi::Spreading(own)) => Some(own.neighbours()),
            _ => None,
        }
    }
}
