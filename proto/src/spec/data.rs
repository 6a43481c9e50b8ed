//! The defaults and checks of a data table that depend on its source.

use super::{SpecError, refuse_keys};
use crate::{schema::child_key, v1::*};

/// The keys that every image of a job shares, whichever set it is from.
pub const SHAPE_KEYS: [&str; 4] = ["image_size", "channels", "crop", "filter"];

impl Data {
    /// Whether it is the user's own, and no named set.
    pub fn is_own(&self) -> bool {
        matches!(self.source(), Source::Folder | Source::Embeddings | Source::Unspecified)
    }

    pub fn is_digits(&self) -> bool {
        matches!(self.source(), Source::Mnist | Source::Usps)
    }

    /// Only the keys of preprocessing.
    pub fn preprocessing(&self) -> Self {
        let &Self { image_size, channels, invert, crop, filter, .. } = self;
        Self { image_size, channels, invert, crop, filter, ..Self::default() }
    }

    pub fn input(&self) -> Input {
        match self.source() {
            Source::Embeddings => Input::Vectors,
            Source::Sinusoid => Input::Points,
            _ => Input::Images,
        }
    }
}

impl Fractions {
    pub const USUAL: Self = Self { train: Some(0.6), val: Some(0.2), test: Some(0.2) };
}

/// What holds for a source whatever the job and its model.
pub fn complete_source(data: &mut Data) {
    match data.source() {
        Source::Folder | Source::Unspecified | Source::Embeddings | Source::Sinusoid => {}
        source => data.invert = data.invert.or(Some(source == Source::Omniglot)),
    }
    if data.source() == Source::Glyphs {
        data.glyphs.get_or_insert_default();
    }
}

pub fn complete_classes(data: &mut Data) {
    if data.input() == Input::Images {
        data.rotations.get_or_insert(data.source() == Source::Omniglot);
    }
}

/// For the set that training uses. A pre-trained backbone brings the defaults of preprocessing itself.
pub fn complete_training(data: &mut Data, pretrained: bool) {
    if data.input() == Input::Images && !pretrained {
        let (side, channels) = match data.source() {
            Source::Omniglot | Source::Glyphs | Source::Mnist => (28, 1),
            Source::Usps => (16, 1),
            Source::CifarFs | Source::Fc100 => (32, 3),
            _ => (84, 3),
        };
        data.image_size.get_or_insert(side);
        data.channels.get_or_insert(channels);
        data.invert.get_or_insert(false);
        data.filter.get_or_insert(Filter::Lanczos.into());
    }
    // The user's own files may come with a split.
    if data.source() == Source::Glyphs {
        data.split.get_or_insert(Split { by: Some(split::By::Fractions(Fractions::USUAL)) });
    }
}

pub fn check(data: &Data, table: &str) -> Result<(), SpecError> {
    let invalid = |name: &str, problem: String| Err(SpecError::invalid(&child_key(table, name), problem));
    let only_for = |name: &str, source: &str| {
        refuse_keys(data, table, &[name], &format!("applies only where `{table}.source` is \"{source}\""))
    };
    match (data.source(), &data.path) {
        (Source::Folder | Source::MiniImagenet | Source::Embeddings | Source::Usps, None) => {
            return invalid("path", format!("is required unless `{table}.source` names a set that kshot can fetch"));
        }
        (Source::Glyphs | Source::Sinusoid, Some(_)) => {
            let problem = format!(
                "is not read, because the set is generated; for your own images, make `{table}.source` \"folder\""
            );
            return invalid("path", problem);
        }
        _ => {}
    }
    if data.source() != Source::Glyphs {
        only_for("glyphs", "glyphs")?;
    }
    if data.source() != Source::MiniImagenet {
        only_for("lists", "mini_imagenet")?;
    }
    if !data.is_own() {
        let names = ["images", "label", "labels", "features", "domain", "class_names", "no_label"];
        refuse_keys(data, table, &names, "applies only to your own files, and not to a named set")?;
    }
    if !data.is_digits() {
        only_for("part", "mnist\" or \"usps")?;
    }
    if !data.is_own() && !data.is_digits() {
        refuse_keys(data, table, &["first"], "applies only to your own files, MNIST and USPS")?;
    }
    if data.input() != Input::Images {
        let names = [SHAPE_KEYS.as_slice(), &["invert", "rotations"]].concat();
        refuse_keys(data, table, &names, "applies only to images, and this source has none")?;
    }
    if data.input() == Input::Points {
        refuse_keys(data, table, &["split"], "divides classes, and regression has none")?;
    }
    if let Some(channels @ (0 | 2 | 4..)) = data.channels {
        return invalid("channels", format!("must be 1 (grey) or 3 (colour), not {channels}"));
    }
    if let Some(Split { by: Some(split::By::Fractions(fractions)) }) = &data.split {
        let sum = fractions.train() + fractions.val() + fractions.test();
        if (sum - 1.0).abs() > 1e-6 {
            return invalid("split.fractions", format!("must add up to 1, not {sum:.4}"));
        }
    }
    Ok(())
}
