//! A completed and checked job, of whichever kind.

use serde_json::Value as Json;

use super::{FewLabelSpec, FewShotSpec, SpecError, data, few_label, few_shot, refuse_keys, rules};
use crate::{
    document::{choice, to_json},
    schema::{child_key, to_dynamic},
    v1::*,
};

/// A job with every default filled in and every key checked.
#[derive(Clone, Debug, PartialEq)]
pub struct Spec {
    message: JobSpec,
    kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant)]
pub enum Kind {
    FewShot(FewShotSpec),
    Embed(EmbedSpec),
    FewLabel(FewLabelSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct EmbedSpec {
    /// Keys of preprocessing that are unset are the model's.
    pub data: Data,
    pub model: Pretrained,
    pub format: EmbedFormat,
}

impl Spec {
    /// Completes and checks a job. Resolving a resolved job changes nothing.
    pub fn resolve(mut message: JobSpec) -> Result<Self, SpecError> {
        let few_label = few_label::is_one(&message)?;
        for data in message.test_data.iter_mut().filter(|data| data.is_digits()) {
            data.part.get_or_insert(Part::Test.into());
        }
        if few_label || message.embed.is_some() {
            let problem = "applies only to meta-training";
            refuse_keys(&message, "", &["more_data", "enlarge"], problem)?;
            message.backbone.iter().try_for_each(|own| refuse_keys(own, "backbone", &["dropout"], problem))?;
        }
        if few_label {
            few_label::complete(&mut message)?;
        } else if message.embed.is_some() {
            refuse_training_keys(&message)?;
            message.data.iter_mut().for_each(data::complete_source);
        } else {
            refuse_keys(&message, "", &["embed_format"], "applies only to an embedding job")?;
            few_shot::complete(&mut message);
        }
        let has_block = message.train.is_some_and(|train| train.block.is_some());
        let mut message = rules::apply(&message)?;
        few_shot::complete_schedules(&mut message);
        if few_label {
            few_label::drop_episodes(&mut message);
        }
        let on_vectors = message.data.as_ref().is_some_and(|data| data.input() != Input::Images)
            || message.backbone.as_ref().is_some_and(|backbone| backbone.frozen());
        let requires_gpu = message.requires_gpu();
        match &mut message.train {
            Some(train) if !has_block && requires_gpu => train.block = train.meta_batch,
            // Several episodes of vectors take hardly longer than one.
            Some(train) if !has_block && on_vectors && !few_label => {
                train.block = Some((train.meta_batch() / 4).max(1))
            }
            _ => {}
        }

        let name = message.name();
        if name.is_empty() || name.chars().count() > 200 || name.chars().any(char::is_control) {
            return Err(SpecError::invalid("name", "must be one line of 1 to 200 characters"));
        }
        let data = message.data.clone().unwrap_or_default();
        data::check(&data, "data")?;
        let kind = match message.embed.clone() {
            Some(_) if data.input() != Input::Images => {
                return Err(SpecError::invalid("data.source", "must be a source of images in an embedding job"));
            }
            Some(model) => {
                model.check("embed").map(|()| Kind::Embed(EmbedSpec { data, model, format: message.embed_format() }))?
            }
            None if few_label => Kind::FewLabel(FewLabelSpec::new(&message, data)?),
            None => Kind::FewShot(FewShotSpec::new(&message, data)?),
        };
        Ok(Self { message, kind })
    }

    pub fn name(&self) -> &str {
        self.message.name()
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    /// What it is, in a word or two.
    pub fn kind_name(&self) -> String {
        match &self.kind {
            Kind::FewShot(_) => self.message.method.as_ref().map(choice).unwrap_or_default(),
            Kind::Embed(_) => "embed".to_owned(),
            Kind::FewLabel(spec) => format!("{} {}", few_label::table_of(&self.message), spec.method),
        }
    }

    pub fn message(&self) -> &JobSpec {
        &self.message
    }

    /// Each key that names a file or a folder, with its value.
    pub fn paths(&self) -> Vec<(String, std::path::PathBuf)> {
        rules::paths(&to_dynamic(&self.message), "")
    }

    /// The text of `job.toml`, which reads back as this spec.
    pub fn to_toml(&self) -> String {
        toml::to_string(&to_json(&self.message)).expect("TOML holds every value that the rules allow")
    }

    /// Says how this job differs from `earlier`, unless it can carry on from that job's checkpoints.
    ///
    /// The inputs may have moved, since a job knows them by their digests, and training may be longer.
    pub fn conflict_with(&self, earlier: &Self) -> Option<String> {
        let files = ["path", "lists", "images", "labels", "class_names"];
        let tables = ["data".to_owned(), "test_data".to_owned()].into_iter();
        let tables = tables.chain(self.message.more_data.keys().map(|name| child_key("more_data", name)));
        let others = [
            "adapt.target.path",
            "zero_shot.attributes.path",
            "zero_shot.words",
            "active.answers",
            "active.budget",
            "backbone.pretrained.path",
            "train.updates",
            "train.checkpoint_seconds",
            "mix_workers",
            "priority",
            "resources",
        ];
        let free = tables.flat_map(|table| files.map(|name| child_key(&table, name))).chain(others.map(str::to_owned));
        difference(&to_json(&earlier.message), &to_json(&self.message), "", &Vec::from_iter(free))
    }
}

fn difference(old: &Json, new: &Json, key: &str, free: &[String]) -> Option<String> {
    let show = |value: &Json| if value.is_null() { "unset".to_owned() } else { value.to_string() };
    match (old, new) {
        _ if old == new || free.iter().any(|own| own == key) => None,
        (Json::Object(a), Json::Object(b)) => {
            a.keys().chain(b.keys()).find_map(|name| difference(&old[name], &new[name], &child_key(key, name), free))
        }
        _ => Some(format!("`{key}` was {} and is now {}", show(old), show(new))),
    }
}

fn refuse_training_keys(message: &JobSpec) -> Result<(), SpecError> {
    let problem = "has no place in an embedding job; the model decides it";
    let tables = ["episodes", "backbone", "method", "normalization", "pretrain", "train", "eval", "test_data"];
    refuse_keys(message, "", &tables, problem)?;
    message.data.iter().try_for_each(|data| refuse_keys(data, "data", &["channels", "rotations", "split"], problem))
}

impl Data {
    /// Completes and checks a set that is read outside a job, with a model's own preprocessing.
    pub fn resolve(mut self) -> Result<Self, SpecError> {
        data::complete_source(&mut self);
        data::complete_classes(&mut self);
        let data = rules::apply(&JobSpec { name: Some("data".to_owned()), data: Some(self), ..JobSpec::default() })?
            .data
            .unwrap_or_default();
        data::check(&data, "data").map(|()| data)
    }

    /// With what a job would fill in for a backbone of its own.
    pub fn with_default_preprocessing(mut self) -> Self {
        data::complete_training(&mut self, false);
        self
    }
}

impl JobSpec {
    /// Each table that names a set, with its key.
    pub fn sets(&mut self) -> impl Iterator<Item = (String, &mut Data)> {
        let sets = [
            ("data", self.data.as_mut()),
            ("test_data", self.test_data.as_mut()),
            ("adapt.target", self.adapt.as_mut().and_then(|adapt| adapt.target.as_mut())),
            ("zero_shot.attributes", self.zero_shot.as_mut().and_then(|own| own.attributes.as_mut())),
        ];
        let more = self.more_data.iter_mut().map(|(name, data)| (child_key("more_data", name), data));
        sets.into_iter().filter_map(|(key, data)| Some((key.to_owned(), data?))).chain(more)
    }

    pub fn requires_gpu(&self) -> bool {
        self.resources.is_some_and(|resources| resources.gpu())
    }
}

impl Pretrained {
    /// A hub name becomes part of a path and of a URL.
    pub fn check(&self, table: &str) -> Result<(), SpecError> {
        match &self.from {
            Some(pretrained::From::Hub(name)) if !Self::is_hub_name(name) => {
                let problem = format!("must be a name such as \"timm/resnet18.a1_in1k\", not {name:?}");
                Err(SpecError::invalid(&child_key(table, "hub"), problem))
            }
            _ => Ok(()),
        }
    }

    pub fn is_hub_name(name: &str) -> bool {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        name.split_once('/').is_some_and(|(owner, model)| is_word(owner) && is_word(model))
    }
}
