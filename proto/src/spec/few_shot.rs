//! The defaults and checks of a few-shot job that involve more than one key.

use std::collections::BTreeMap;

use super::{SpecError, data, refuse_keys};
use crate::{
    MAX_SETS,
    v1::{backbone::Kind as BackboneKind, method::Kind as MethodKind, *},
};

/// The most images in one update, which bounds the size of a task.
const MAX_IMAGES_PER_UPDATE: u64 = 1_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct FewShotSpec {
    pub seed: u64,
    /// With a `pretrained` backbone, the keys of preprocessing that are unset are the backbone's.
    pub data: Data,
    /// Each with its name.
    pub more_data: BTreeMap<String, Data>,
    pub test_data: Option<Data>,
    pub episodes: Episodes,
    /// As far as the spec says. The inputs give the rest: a pre-trained network, a width, a count of classes.
    pub model: ModelSpec,
    pub pretrained: Option<Pretrained>,
    pub frozen: bool,
    pub pretrain: Option<Train>,
    pub train: Train,
    pub eval: Eval,
}

impl Method {
    pub const CENTROID: Self = Self { kind: Some(MethodKind::Centroid(Centroid {})) };

    /// It trains by plain supervision, on mini-batches.
    pub fn is_baseline(&self) -> bool {
        matches!(self.kind, Some(MethodKind::Centroid(_) | MethodKind::LinearHead(_) | MethodKind::FineTune(_)))
    }

    pub fn taeml(&self) -> Option<Taeml> {
        if let Some(MethodKind::Taeml(options)) = self.kind { Some(options) } else { None }
    }

    /// In regression, it gives a deviation with each answer.
    pub fn is_probabilistic(&self) -> bool {
        matches!(self.kind, Some(MethodKind::Versa(_) | MethodKind::Platipus(_) | MethodKind::BayesianMaml(_)))
    }

    /// The versions of the weights that it adapts in evaluation.
    pub fn samples(&self) -> usize {
        match self.kind {
            Some(MethodKind::Platipus(options)) => options.samples() as usize,
            Some(MethodKind::BayesianMaml(options)) => options.particles() as usize,
            _ => 1,
        }
    }

    /// Whether its predictions use any weights besides the backbone's.
    fn has_weights(&self) -> bool {
        match self.kind {
            Some(MethodKind::Protonet(_) | MethodKind::Siamese(_)) => false,
            Some(MethodKind::Matching(options)) => options.context_steps() > 0,
            _ => !self.is_baseline(),
        }
    }
}

impl ModelSpec {
    /// Its method alone, on vectors.
    pub fn on_features(self) -> Self {
        let identity =
            Network { kind: Some(network::Kind::Mlp(Mlp::IDENTITY)), members: self.members(), ..Network::default() };
        Self { network: Some(identity), image_size: 1, input: Input::Vectors.into(), ..self }
    }

    /// The nearest centroid of its features, and nothing else.
    pub fn centroid(self) -> Self {
        Self { method: Some(Method::CENTROID), train_ways: 0, unlabelled: false, enlarge: None, ..self }
    }

    pub fn members(&self) -> u32 {
        self.network.as_ref().map_or(0, |network| network.members)
    }

    pub fn dropout(&self) -> Option<Dropout> {
        self.network.as_ref()?.dropout
    }
}

impl Train {
    pub fn count_samples_per_update(&self) -> u64 {
        let per_episode = self.batch.unwrap_or(self.ways() * (self.shots() + self.queries() + self.unlabelled()));
        u64::from(self.meta_batch()) * u64::from(per_episode)
    }
}

impl Mlp {
    pub const IDENTITY: Self = Self { layers: Some(0), width: None };
}

impl BackboneKind {
    pub(super) fn complete(&mut self) {
        if let Self::Conv4(conv4) = self {
            let readout = if conv4.downsample() == Downsample::Stride { Readout::Average } else { Readout::Flatten };
            conv4.readout.get_or_insert(readout.into());
        }
    }
}

impl Backbone {
    /// A network of the job's own, or one that was trained elsewhere.
    pub(super) fn into_parts(self) -> Result<(Option<network::Kind>, Option<Pretrained>), SpecError> {
        Ok(match self.kind {
            Some(BackboneKind::Conv4(options)) => (Some(network::Kind::Conv4(options)), None),
            Some(BackboneKind::Resnet12(options)) => (Some(network::Kind::Resnet12(options)), None),
            Some(BackboneKind::Mlp(options)) => (Some(network::Kind::Mlp(options)), None),
            Some(BackboneKind::Pretrained(from)) => from.check("backbone.pretrained").map(|()| (None, Some(from)))?,
            None => (None, None),
        })
    }
}

pub fn complete(message: &mut JobSpec) {
    let input = message.data.as_ref().map_or(Input::Images, Data::input);
    let method = *message.method.get_or_insert_default();
    // A gate trains on the validation classes, which leaves none to validate it on.
    let eval = message.eval.get_or_insert_default();
    eval.every = eval.every.or(method.taeml().map(|_| 0));
    let enlarge = message.enlarge.unwrap_or_default();
    message.normalization.get_or_insert(Normalization::Inductive.into());
    let episodes = message.episodes.get_or_insert_default();
    if input == Input::Points {
        episodes.ways.get_or_insert(1);
    }

    let backbone = message.backbone.get_or_insert_default();
    let kind = backbone.kind.get_or_insert(match input {
        Input::Vectors => BackboneKind::Mlp(Mlp::IDENTITY),
        Input::Points => BackboneKind::Mlp(Mlp::default()),
        _ => BackboneKind::Conv4(Conv4::default()),
    });
    kind.complete();
    if let Some(dropout) = &mut backbone.dropout {
        // There are hundreds of times as many weights as filters.
        dropout.strength.get_or_insert(if dropout.kind() == DropoutKind::Variational { 2e-5 } else { 2e-3 });
    }
    let pretrained = matches!(kind, BackboneKind::Pretrained(_));
    let weightless = matches!(kind, BackboneKind::Mlp(Mlp { layers: Some(0), .. }));
    let frozen = *backbone.frozen.get_or_insert(match method.kind {
        Some(MethodKind::Leo(_)) => pretrained || input == Input::Images,
        Some(MethodKind::FineTune(_)) => false,
        Some(MethodKind::Taeml(_)) => true,
        _ if enlarge.mixup() > 0 => pretrained || input == Input::Images,
        _ => pretrained && enlarge.copies() == 0 && backbone.dropout.is_none(),
    });

    let train = message.train.get_or_insert_default();
    if method.is_baseline() {
        train.batch.get_or_insert(32);
    }
    if enlarge.pseudo_labels() > 0 {
        train.unlabelled.get_or_insert(0);
    }
    let trained_already = method.is_baseline() && (pretrained || message.pretrain.is_some());
    if trained_already || (frozen || weightless) && !method.has_weights() {
        train.updates.get_or_insert(0);
    }
    // One episode of vectors is too little work for a block, and with no training there is no meta-batch to spread.
    if (frozen || weightless) && train.updates == Some(0) {
        train.block.get_or_insert(32);
    }

    for data in message.data.iter_mut().chain(&mut message.test_data).chain(message.more_data.values_mut()) {
        data::complete_source(data);
        data::complete_classes(data);
    }
    message.data.iter_mut().for_each(|data| data::complete_training(data, pretrained));
}

/// A cosine lasts as long as the training that it belongs to.
pub fn complete_schedules(message: &mut JobSpec) {
    let train = message.train.iter_mut().map(|train| (train.updates(), &mut train.schedule));
    let pretrain = message.pretrain.iter_mut().map(|pretrain| (pretrain.updates(), &mut pretrain.schedule));
    for (updates, schedule) in train.chain(pretrain) {
        if let Some(Schedule { kind: Some(schedule::Kind::Cosine(cosine)) }) = schedule {
            cosine.updates.get_or_insert(updates.max(1));
        }
    }
}

impl FewShotSpec {
    pub(super) fn new(message: &JobSpec, data: Data) -> Result<Self, SpecError> {
        let (episodes, train) = (message.episodes.unwrap_or_default(), message.train.unwrap_or_default());
        let backbone = message.backbone.clone().unwrap_or_default();
        let (frozen, dropout) = (backbone.frozen(), backbone.dropout);
        let members =
            message.method.and_then(|method| method.taeml()).map_or(0, |_| 1 + message.more_data.len() as u32);
        let (network, pretrained) = backbone.into_parts()?;
        let model = ModelSpec {
            image_size: data.image_size.unwrap_or(1),
            channels: data.channels.unwrap_or(1),
            network: Some(Network { kind: network, dropout, members, ..Network::default() }),
            enlarge: message.enlarge,
            method: message.method,
            normalization: message.normalization().into(),
            train_ways: train.ways(),
            eval_ways: episodes.ways(),
            input: data.input().into(),
            unlabelled: episodes.unlabelled() + train.unlabelled() > 0,
            ..ModelSpec::default()
        };
        let pretrain = message.pretrain.map(|pretrain| {
            let Pretrain { updates, meta_batch, batch, rate, optimizer, schedule, warmup, augment } = pretrain;
            Train {
                updates,
                meta_batch,
                batch,
                rate,
                optimizer,
                schedule,
                warmup,
                augment,
                block: if message.requires_gpu() { meta_batch } else { Some(1) },
                ..Train::default()
            }
        });
        let (seed, test_data, eval) = (message.seed(), message.test_data.clone(), message.eval.unwrap_or_default());
        let more_data = message.more_data.clone();
        let spec =
            Self { seed, data, more_data, test_data, episodes, model, pretrained, frozen, pretrain, train, eval };
        spec.check_episodes(message)?;
        spec.check_training()?;
        spec.check_other_sets()?;
        spec.check_additions()?;
        Ok(spec)
    }

    fn check_episodes(&self, message: &JobSpec) -> Result<(), SpecError> {
        let regression = self.data.input() == Input::Points;
        for (key, ways) in [("episodes.ways", self.episodes.ways()), ("train.ways", self.train.ways())] {
            if regression != (ways == 1) {
                let bound = if regression { "1 in regression" } else { "at least 2" };
                return Err(SpecError::invalid(key, format!("must be {bound}, not {ways}")));
            }
        }
        if regression {
            let problem = "needs classes, and regression has none";
            refuse_keys(message, "", &["pretrain", "test_data", "more_data", "enlarge"], problem)?;
            refuse_keys(&self.episodes, "episodes", &["dirichlet"], problem)?;
            if self.episodes.within_group() || self.frozen {
                return Err(SpecError::invalid(
                    if self.frozen { "backbone.frozen" } else { "episodes.within_group" },
                    problem,
                ));
            }
        }
        Ok(())
    }

    fn check_training(&self) -> Result<(), SpecError> {
        let method = self.model.method.unwrap_or_default();
        if !method.is_baseline() {
            refuse_keys(
                &self.train,
                "train",
                &["batch"],
                "applies only to the baselines; this method trains on episodes",
            )?;
        }
        for (table, train) in
            [("train", &self.train)].into_iter().chain(self.pretrain.iter().map(|own| ("pretrain", own)))
        {
            let images = train.count_samples_per_update();
            if images > MAX_IMAGES_PER_UPDATE {
                let problem = format!("puts {images} images in one update, and the limit is {MAX_IMAGES_PER_UPDATE}");
                return Err(SpecError::invalid(&format!("{table}.meta_batch"), problem));
            }
            if self.data.input() != Input::Images {
                refuse_keys(train, table, &["augment"], "applies only to images, and this source has none")?;
            }
        }
        if !self.frozen {
            return Ok(());
        }
        refuse_keys(
            &self.train,
            "train",
            &["augment"],
            "cannot work with `backbone.frozen`, which embeds each image once",
        )?;
        if matches!(method.kind, Some(MethodKind::FineTune(_))) {
            return Err(SpecError::invalid(
                "backbone.frozen",
                "leaves `method.fine_tune` only the head; use `method.linear_head`",
            ));
        }
        if self.pretrained.is_none() && self.pretrain.is_none() {
            let problem = "is true, as it is by default for LEO, TAEML and `enlarge.mixup`, but the backbone's weights would be random; \
                           add a table `[pretrain]` or `[backbone.pretrained]`";
            return Err(SpecError::invalid("backbone.frozen", problem));
        }
        Ok(())
    }

    fn check_other_sets(&self) -> Result<(), SpecError> {
        let is_word = |name: &str| {
            (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        if self.more_data.len() >= MAX_SETS || !self.more_data.keys().all(|name| is_word(name)) {
            let problem =
                format!("takes fewer than {MAX_SETS} sets, with names of 1 to 64 letters, digits, `_` and `-`");
            return Err(SpecError::invalid("more_data", problem));
        }
        for (table, other) in self.other_sets() {
            if other.input() != self.data.input() {
                let problem = "must give what `data.source` gives: images, or vectors";
                return Err(SpecError::invalid(&format!("{table}.source"), problem));
            }
            refuse_keys(other, &table, &data::SHAPE_KEYS, "is the same for all images; set it in `data`")?;
            data::check(other, &table)?;
        }
        Ok(())
    }

    pub fn taeml(&self) -> Option<Taeml> {
        self.model.method?.taeml()
    }

    /// Those of `more_data` and then `test_data`, each with its key.
    pub fn other_sets(&self) -> impl Iterator<Item = (String, &Data)> {
        let more = self.more_data.iter().map(|(name, data)| (format!("more_data.{name}"), data));
        more.chain(self.test_data.iter().map(|data| ("test_data".to_owned(), data)))
    }
}
