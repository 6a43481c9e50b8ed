//! The checks of what a few-shot job can add to its method: an ensemble, learned dropout and a larger support set.

use super::{FewShotSpec, SpecError};
use crate::v1::{method::Kind as MethodKind, *};

/// A key that does not fit the others, and why.
type Problem = Option<(&'static str, &'static str)>;

impl FewShotSpec {
    pub(super) fn check_additions(&self) -> Result<(), SpecError> {
        let problem = self.ensemble_problem().or(self.dropout_problem()).or(self.enlargement_problem());
        problem.map_or(Ok(()), |(key, problem)| Err(SpecError::invalid(key, problem)))
    }

    fn ensemble_problem(&self) -> Problem {
        let options = self.taeml()?;
        Some(match (&self.pretrained, self.pretrain) {
            _ if !self.frozen => ("backbone.frozen", "must be true for TAEML, which trains only its gate"),
            _ if self.eval.every() > 0 => {
                ("eval.every", "must be 0 for TAEML, whose gate trains on the validation classes")
            }
            _ if options.member_ways() < 2 => ("method.taeml.member_ways", "must be at least 2"),
            (Some(_), Some(_)) => {
                ("pretrain", "would train members for TAEML, which has those of `backbone.pretrained`")
            }
            (None, _) if self.more_data.is_empty() => {
                ("more_data", "is required for TAEML, which has a member for each set")
            }
            _ => return None,
        })
    }

    fn dropout_problem(&self) -> Problem {
        self.model.dropout()?;
        Some(match self.model.network.as_ref()?.is_identity() {
            true => ("backbone.dropout", "needs a backbone that has layers"),
            false if self.frozen && self.pretrain.is_none() => {
                ("backbone.dropout", "cannot be learned by a frozen backbone")
            }
            false => return None,
        })
    }

    fn enlargement_problem(&self) -> Problem {
        let (own, method) = (self.model.enlarge?, self.model.method?);
        let on_pixels = self.data.input() == Input::Images && !self.frozen;
        let on_features = self.frozen || self.model.network.as_ref()?.is_identity();
        let is_first_order = matches!(method.kind?, MethodKind::Fomaml(_) | MethodKind::Reptile(_));
        let has_unlabelled =
            self.episodes.unlabelled() > 0 || self.model.normalization() == Normalization::Transductive;
        Some(if own.copies() + own.pseudo_labels() + own.mixup() == 0 {
            ("enlarge", "needs one of `copies`, `pseudo_labels` and `mixup`")
        } else if own.copies() > 0 && !on_pixels {
            ("enlarge.copies", "warps images, so it needs those, and a backbone that is not frozen")
        } else if own.learned() && own.copies() == 0 {
            ("enlarge.learned", "needs `enlarge.copies`")
        } else if own.learned() && (method.is_baseline() || is_first_order) {
            ("enlarge.learned", "needs a method whose gradient passes through the support set")
        } else if own.mixup() > 0 && !on_features {
            ("enlarge.mixup", "blends features, so it needs a frozen backbone, or vectors and no backbone")
        } else if own.pseudo_labels() > 0 && !has_unlabelled {
            (
                "enlarge.pseudo_labels",
                "needs `episodes.unlabelled`, or for the queries `normalization = \"transductive\"`",
            )
        } else if own.pseudo_labels() > 0 && self.train.unlabelled() > 0 {
            ("train.unlabelled", "must be 0, since training takes no pseudo-labels")
        } else {
            return None;
        })
    }
}
