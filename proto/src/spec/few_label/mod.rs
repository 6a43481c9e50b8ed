//! The jobs that learn one set of classes from few labels, and the checks that involve more than one of their keys.

mod defaults;
mod goal;

pub use defaults::{complete, drop_episodes};
pub use goal::Goal;
use goal::Trains;

use super::{SpecError, data, refuse_keys};
use crate::{
    document::{quoted, to_json},
    v1::{adapt_method::Kind as Adapting, semi_supervised_method::Kind as Semi, *},
};

const TABLES: [&str; 4] = ["adapt", "semi_supervised", "active", "zero_shot"];
/// For vectors, and on top of a frozen backbone.
const MLP: Mlp = Mlp { layers: Some(2), width: Some(256) };

#[derive(Clone, Debug, PartialEq)]
pub struct FewLabelSpec {
    pub seed: u64,
    pub goal: Goal,
    /// As job files call it.
    pub method: String,
    pub data: Data,
    pub test_data: Option<Data>,
    pub pretrained: Option<Pretrained>,
    /// The method works on the features of the `pretrained` backbone.
    pub frozen: bool,
    /// What the method trains, unless that is the pre-trained backbone.
    pub network: Option<network::Kind>,
    /// Unset where a network learns from the images themselves.
    pub features: Option<Features>,
    pub head: Head,
    pub trials: Trials,
    pub train: Train,
}

/// The table that makes `message` a few-label job.
pub fn table_of(message: &JobSpec) -> &'static str {
    let tables = to_json(message);
    TABLES.into_iter().find(|name| tables.get(name).is_some()).unwrap_or_default()
}

/// Refuses a job of two kinds, and the tables of these jobs in any other.
pub fn is_one(message: &JobSpec) -> Result<bool, SpecError> {
    let tables = to_json(message);
    match Vec::from_iter(TABLES.into_iter().chain(["embed"]).filter(|name| tables.get(name).is_some()))[..] {
        [one, other, ..] => Err(SpecError::invalid(other, format!("makes it another kind of job than `{one}` does"))),
        [] | ["embed"] => {
            let problem = format!("applies only beside one of {}", quoted(TABLES.map(str::to_owned)));
            refuse_keys(message, "", &["features", "head", "trials"], &problem).map(|()| false)
        }
        _ => Ok(true),
    }
}

impl FewLabelSpec {
    pub(super) fn new(message: &JobSpec, data: Data) -> Result<Self, SpecError> {
        for (key, set) in message.clone().sets() {
            let key = key.as_str();
            refuse_keys(set, key, &["split", "rotations"], "applies only to meta-training")?;
            data::check(set, key)?;
            if set.input() == Input::Points || key != "zero_shot.attributes" && set.input() != data.input() {
                let problem = "must give images or vectors, and the same in every set";
                return Err(SpecError::invalid(&format!("{key}.source"), problem));
            }
            if key != "data" {
                refuse_keys(set, key, &["image_size", "channels"], "is the same for all images; set it in `data`")?;
            }
        }
        let (goal, backbone) = (Goal::of(message), message.backbone.clone().unwrap_or_default());
        let (frozen, (network, pretrained)) = (backbone.frozen(), backbone.into_parts()?);
        let on_top = frozen && goal.trains(false) == Trains::Backbone;
        let spec = Self {
            seed: message.seed(),
            method: goal.method(),
            goal,
            data,
            test_data: message.test_data.clone(),
            pretrained,
            frozen,
            network: network.or(on_top.then_some(network::Kind::Mlp(MLP))),
            features: message.features,
            head: message.head.unwrap_or_default(),
            trials: message.trials.unwrap_or_default(),
            train: message.train.unwrap_or_default(),
        };
        spec.problem().map_or(Ok(spec.clone()), |(key, problem)| Err(SpecError::invalid(key, problem)))
    }

    /// Whether its classifier is a backbone that it trains.
    pub fn trains_backbone(&self) -> bool {
        self.network.is_some() || self.pretrained.is_some() && !self.frozen
    }

    /// The first key that does not fit the others, and why.
    fn problem(&self) -> Option<(&'static str, &'static str)> {
        let (Trials { shots, folds, .. }, tested) = (self.trials, self.test_data.is_some());
        let is_svm = matches!(self.head.kind, Some(head::Kind::Svm(_)));
        Some(match &self.goal {
            _ if folds == Some(1) => ("trials.folds", "must be 0, or at least 2"),
            goal if shots.is_some() && !goal.takes_labels() => {
                ("trials.shots", "has no use here, since this method takes no labels of the target")
            }
            goal if tested && goal.graph().is_some() => (
                "test_data",
                "cannot be scored by a method that labels only the rows of its graph; try `graph_embedding`",
            ),
            goal if is_svm && goal.transfers_layers() => {
                ("head", "must be `logistic`, since the network goes on to train it")
            }
            Goal::Adapt(Adapt { target, domains, .. }, method) => match (target, domains.len()) {
                (Some(_), 1..) => ("adapt.domains", "leaves no place for `adapt.target`"),
                (_, 1) => ("adapt.domains", "must name at least two"),
                (_, 2..) if tested || self.data.domain.is_some() || !self.data.is_own() => {
                    ("adapt.domains", "takes your own files, and neither `test_data` nor `data.domain`")
                }
                (None, 0) if !(self.goal.transfers_layers() || matches!(method, Adapting::LinearHead(_))) => {
                    ("adapt.target", "is required, unless `adapt.domains` is set")
                }
                (None, 0) if self.pretrained.is_none() => {
                    ("adapt.target", "is required, unless `backbone.pretrained` is what is transferred")
                }
                _ if self.features.is_some_and(|features| features.pca.is_some()) => {
                    ("features.pca", "would give each domain axes of its own")
                }
                _ => return None,
            },
            Goal::SemiSupervised(Semi::Tsvm(_)) if !is_svm => ("head", "must be `svm` for a transductive SVM"),
            Goal::SemiSupervised(Semi::CoTraining(_)) if self.features?.pca.is_some() => {
                ("features.pca", "would mix the two views")
            }
            Goal::Active(..) | Goal::ZeroShot(..) if shots.is_some() => {
                ("trials.shots", "has no use in this kind of job")
            }
            Goal::ZeroShot(own, _) if own.attributes.is_some() == own.words.is_some() => {
                ("zero_shot", "needs either `attributes` or `words`")
            }
            Goal::ZeroShot(..) if tested => ("test_data", "has no use here; the unseen classes of `data` are the test"),
            Goal::ZeroShot(..) if folds == Some(0) => {
                ("trials.folds", "must be at least 2, since calibration takes folds")
            }
            _ => return None,
        })
    }
}
