//! One held-out episode with its predictions, for people to look at.

use kshot_data::{Split, picture};
use kshot_proto::v1::{EpisodePreview, PreviewClass, PreviewImage, Sample};

use super::plan::Plan;
use crate::calibration::{are_sound, likeliest, probabilities};

const MOST_WAYS: usize = 10;
const MOST_IMAGES: usize = 5;
const SIDE: u32 = 64;

/// What some weights made of the first episode of a split.
pub struct Glimpse {
    pub split: Split,
    pub update: u64,
    pub logits: Vec<f32>,
}

impl Glimpse {
    pub fn preview(&self, plan: &Plan) -> Option<EpisodePreview> {
        let (corpus, episode) = (plan.corpus.as_ref()?, plan.method.episode(self.split, 0));
        let side = plan.card.data.as_ref().and_then(|data| data.image_size);
        let shown = |sample: &Sample| {
            let png =
                side.and_then(|side| picture::png(corpus.pack.read(&[*sample]), side, sample.quarter_turns, SIDE));
            PreviewImage { png: png.unwrap_or_default().into(), ..PreviewImage::default() }
        };
        let name = |label: usize| {
            let sample = episode.support.iter().find(|sample| sample.label as usize == label)?;
            let name = &corpus.class_of(sample.image).name;
            Some(if sample.quarter_turns == 0 {
                name.clone()
            } else {
                format!("{name} ↺{}°", 90 * sample.quarter_turns)
            })
        };
        let answered = |(sample, logits): (&Sample, &[f32])| {
            let best = likeliest(logits);
            match are_sound(logits) {
                true => PreviewImage {
                    predicted: name(best),
                    right: best == sample.label as usize,
                    confidence: probabilities(logits, 1.0)[best],
                    ..shown(sample)
                },
                false => shown(sample),
            }
        };
        let class = |label: usize| {
            let own = |sample: &Sample| sample.label as usize == label;
            let queries = episode.query.iter().zip(self.logits.chunks(episode.ways as usize));
            Some(PreviewClass {
                name: name(label)?,
                support: episode.support.iter().filter(|sample| own(sample)).take(MOST_IMAGES).map(shown).collect(),
                queries: queries.filter(|(sample, _)| own(sample)).take(MOST_IMAGES).map(answered).collect(),
            })
        };
        let classes = (0..MOST_WAYS.min(episode.ways as usize)).filter_map(class).collect();
        Some(EpisodePreview { update: self.update, test: self.split == Split::Test, classes })
    }
}
