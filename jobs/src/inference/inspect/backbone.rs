//! What a backbone's layers make of images, and which images they answer to.

use kshot_data::Pack;
use kshot_proto::{
    document::nearest,
    v1::{Failure, Layer, Look, Sample, Sight, operation},
};
use serde_json::{Value, json};

use super::{
    Section,
    markup::{Tile, percent, sheet},
};
use crate::{
    Task,
    inference::{Workers, model::Part},
    statistics::mean,
};

/// Shown unless some are asked for, and the most that may be.
const USUAL_LAYERS: usize = 4;
const MOST_LAYERS: usize = 64;
/// Of a layer.
const MAPS: usize = 32;
const CHANNELS: usize = 8;
const INVERTED: usize = 3;
/// The images among which each channel's favourite is sought.
const CANDIDATES: usize = 64;

/// The places among `layers` of those that are `wanted`, or of a few that are evenly spread.
pub fn chosen(layers: &[Layer], wanted: &[String]) -> Result<Vec<usize>, Failure> {
    if wanted.len() > MOST_LAYERS {
        return Err(Failure::bad_input(format!("at most {MOST_LAYERS} layers can be shown")));
    }
    let (names, count) =
        (Vec::from_iter(layers.iter().map(|layer| layer.name.as_str())), layers.len().min(USUAL_LAYERS));
    let place = |name: &String| {
        names.iter().position(|own| own == name).ok_or_else(|| {
            let hint = nearest(name, &names)
                .map(|known| format!(", of which `{known}` is the most alike"))
                .unwrap_or_default();
            let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
            Failure::bad_input(format!("the model has no layer {name:?}; it has {known}{hint}"))
        })
    };
    match wanted {
        [] => Ok((0..count).map(|turn| turn * (layers.len() - 1) / (count - 1).max(1)).collect()),
        _ => wanted.iter().map(place).collect(),
    }
}

pub struct Views<'a> {
    pub part: &'a Part,
    pub pack: &'a Pack,
    pub samples: &'a [Sample],
    pub layers: Vec<usize>,
}

/// An image's values, and a figure as it was at first and at last.
struct Picture<'a>(&'a [f32], [f64; 2]);

/// The corner and the side of a square that holds all but the faint pixels of a projection, whose largest value is 1.
fn field(values: &[f32], side: usize) -> ([usize; 2], usize) {
    const FAINT: f32 = 0.1;
    const LEAST: usize = 16;
    let pixels = values.chunks(values.len() / (side * side)).enumerate();
    let seen = pixels.filter(|(_, pixel)| pixel.iter().any(|value| value.abs() > FAINT));
    let (rows, columns): (Vec<_>, Vec<_>) = seen.map(|(at, _)| (at / side, at % side)).unzip();
    let ends = [rows, columns].map(|all| [all.iter().min(), all.iter().max()].map(|end| end.copied().unwrap_or(0)));
    let width = ends.iter().map(|[first, last]| last + 1 - first).fold(LEAST, usize::max).min(side);
    (ends.map(|[first, last]| ((first + last + 1).saturating_sub(width) / 2).min(side - width)), width)
}

impl Views<'_> {
    pub fn sections(&self, workers: &mut dyn Workers) -> Result<Vec<Section>, Failure> {
        let (first, candidates) =
            (|count: usize| self.samples[..count.min(self.samples.len())].to_vec(), CANDIDATES.min(self.samples.len()));
        let maps = self.look(Sight::Maps, workers, |_| (first(1), Vec::new()))?;
        let peaks = self.look(Sight::Peaks, workers, |_| (first(candidates), Vec::new()))?;
        // For each layer, the channels with the highest peaks, and the image that gives each its own.
        let favourites = |peaks: &Vec<f32>| -> (Vec<Sample>, Vec<u32>) {
            let channels = peaks.len() / candidates;
            let peak = |&(image, channel): &(usize, usize)| peaks[image * channels + channel];
            let best =
                |channel| (0..candidates).map(|image| (image, channel)).max_by(|a, b| peak(a).total_cmp(&peak(b)));
            let mut all = Vec::from_iter((0..channels).filter_map(best));
            all.sort_by(|a, b| peak(b).total_cmp(&peak(a)));
            all.into_iter().take(CHANNELS).map(|(image, channel)| (self.samples[image], channel as u32)).unzip()
        };
        let favourites = Vec::from_iter(peaks.iter().map(favourites));
        let maximised = self.look(Sight::Maximise, workers, |turn| favourites[turn].clone())?;
        let inverted = self.look(Sight::Invert, workers, |_| (first(INVERTED), Vec::new()))?;
        let projected = self.look(Sight::BackProject, workers, |turn| favourites[turn].clone())?;

        let side = self.part.model.image_size;
        let tile = |prefix: String, &Picture(values, [before, after]): &Picture| {
            let digits = if before.max(after) < 10.0 { 2 } else { 1 };
            Tile::new(values, side, format!("{prefix}{before:.digits$} → {after:.digits$}"))
        };
        let channel = |turn: usize, at: usize| format!("#{}: ", favourites[turn].1[at]);
        Ok(vec![
            self.feature_maps(&maps),
            self.section(
                ["maximisation", "Activation maximisation", "mean activation"],
                "Each picture began as faint noise, and was changed to excite one channel, with some blur and a pull towards grey. \
                 Under it are the channel, and its mean activation before and after.",
                &maximised,
                |turn, at, own| vec![tile(channel(turn, at), own)],
            ),
            self.section(
                ["inversion", "Feature inversion", "relative error of the features"],
                "Beside each image is a picture that began as faint noise, and was changed until the layer makes the same of both. \
                 It shows what the layer keeps. Under it is the relative error of its features, before and after.",
                &inverted,
                |_, at, own| vec![self.image(self.samples[at]), tile(String::new(), own)],
            ),
            self.section(
                ["deconvolution", "Deconvolution", "peak"],
                "Beside the part of an image that excites a channel most is that peak, as projected back to the pixels. \
                 Under it is the peak, before and after a little of the projection is added to the image.",
                &projected,
                |turn, at, own| {
                    let (corner, side) = field(own.0, side as usize);
                    let image = Tile { caption: format!("#{}", favourites[turn].1[at]), ..self.image(favourites[turn].0[at]) };
                    [image, tile(String::new(), own).signed()].map(|tile| tile.cropped(corner, side)).into()
                },
            ),
        ])
    }

    /// The values of `sight` for each layer in turn, with the samples and the channels that `of` gives for that turn.
    fn look(
        &self,
        sight: Sight,
        workers: &mut dyn Workers,
        of: impl Fn(usize) -> (Vec<Sample>, Vec<u32>),
    ) -> Result<Vec<Vec<f32>>, Failure> {
        let task = |(turn, &layer): (usize, &usize)| {
            let ((samples, channels), Layer { side, channels: depth, .. }) = (of(turn), &self.part.layers[layer]);
            let each = match sight {
                Sight::Maps => (side * side * depth) as usize,
                Sight::Peaks => *depth as usize,
                _ => self.pixels() + 2,
            };
            let (values, layer) = (Some(samples.len() * each), layer as u32);
            let kind = operation::Kind::Look(Look { layer, samples, channels, sight: sight.into() });
            Task { values, ..Task::compute(&self.part.model, &self.part.weights, Some(self.pack), kind) }
        };
        // The deepest take longest, so they start first.
        let outputs = workers.run(&mut self.layers.iter().enumerate().rev().map(task))?;
        Ok(outputs.into_iter().rev().map(|output| output.values).collect())
    }

    fn pixels(&self) -> usize {
        (self.part.model.image_size.pow(2) * self.part.model.channels) as usize
    }

    fn layer(&self, turn: usize) -> &Layer {
        &self.part.layers[self.layers[turn]]
    }

    fn image(&self, sample: Sample) -> Tile {
        let values = Vec::from_iter(self.pack.read(&[sample]).into_iter().map(|value| f32::from(value) / 255.0));
        Tile::new(&values, self.part.model.image_size, "")
    }

    fn feature_maps(&self, maps: &[Vec<f32>]) -> Section {
        let (mut body, mut figures, mut shares) =
            (sheet("The image", "large", [self.image(self.samples[0])]), Vec::new(), Vec::new());
        for (turn, values) in maps.iter().enumerate() {
            let &Layer { ref name, side, channels } = self.layer(turn);
            let largest = values.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            let active = values.iter().filter(|&&value| value > 0.0).count() as f64 / values.len() as f64;
            let map = |channel: usize| {
                Vec::from_iter(
                    values[channel..].iter().step_by(channels as usize).map(|value| (value / largest).sqrt()),
                )
            };
            let heading =
                format!("{name}: {channels} maps of {side} by {side}, {} active, up to {largest:.2}", percent(active));
            body += &sheet(
                &heading,
                "small",
                (0..MAPS.min(channels as usize)).map(|channel| Tile::new(&map(channel), side, format!("#{channel}"))),
            );
            figures.push(json!({"layer": name, "active": active, "largest": largest}));
            shares.push(active);
        }
        Section {
            key: "feature_maps",
            title: "Feature maps",
            guide: "The first channels of each layer, for one image. White is the layer's largest value, on a scale of square roots.",
            finding: format!("{} of the values are above 0", percent(mean(&shares))),
            figures: figures.into(),
            body,
        }
    }

    /// From the pictures of each layer. `tiles` shows one, given its layer's turn and its place.
    fn section(
        &self,
        [key, title, figure]: [&'static str; 3],
        guide: &'static str,
        outputs: &[Vec<f32>],
        tiles: impl Fn(usize, usize, &Picture) -> Vec<Tile>,
    ) -> Section {
        let (mut body, mut figures, mut all) = (String::new(), Vec::new(), [Vec::new(), Vec::new()]);
        for (turn, values) in outputs.iter().enumerate() {
            let each = values.chunks(self.pixels() + 2).map(|own| own.split_at(self.pixels()));
            let pictures = Vec::from_iter(each.map(|(pixels, ends)| Picture(pixels, [ends[0].into(), ends[1].into()])));
            let ([before, after], name) =
                ([0, 1].map(|end| Vec::from_iter(pictures.iter().map(|own| own.1[end]))), &self.layer(turn).name);
            body += &sheet(name, "large", pictures.iter().enumerate().flat_map(|(at, own)| tiles(turn, at, own)));
            figures.push(json!({"layer": name, "before": before, "after": after}));
            all.iter_mut().zip([before, after]).for_each(|(all, own)| all.extend(own));
        }
        let finding = format!("the {figure} goes from {:.2} to {:.2} on average", mean(&all[0]), mean(&all[1]));
        Section { key, title, guide, finding, figures: Value::from(figures), body }
    }
}
