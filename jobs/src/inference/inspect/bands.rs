//! A regression model's fits to one sinusoid as its shots grow, with its error bands if it has any.

use kshot_data::{Draw, EpisodeShape, Split, sources::sinusoid::Sinusoids};
use kshot_proto::v1::{Episode, Failure, Sample};
use serde_json::json;

use super::{
    Section,
    markup::{charts, percent, table},
};
use crate::{
    bands::{Bands, REACH},
    inference::{Workers, model::Part},
    plot::Chart,
    statistics::mean,
};

const SHOTS: [u32; 4] = [2, 5, 10, 20];
const EPISODES: u64 = 300;
const QUERIES: u32 = 100;
/// A little more than the largest amplitude.
const REACH_OF_CHART: f64 = 6.0;

/// The deviations are multiplied by the `temperature`, if validation has found one.
pub fn section(
    part: &Part,
    (seed, temperature): (u64, Option<f64>),
    workers: &mut dyn Workers,
) -> Result<Section, Failure> {
    let (temperature, mut svgs, mut rows, mut figures) =
        (temperature.unwrap_or(1.0), Vec::new(), Vec::new(), Vec::new());
    let has_bands = part.model.method.is_some_and(|method| method.is_probabilistic());
    for shots in SHOTS {
        let waves = Sinusoids {
            seed,
            split: Split::Test,
            shape: EpisodeShape { ways: 1, shots, queries: QUERIES, ..EpisodeShape::default() },
        };
        let episodes = Vec::from_iter((0..EPISODES).map(|number| waves.episode(number)));
        let answers = part.answer(None, &episodes, workers)?;
        let error = mean(&Vec::from_iter(answers.iter().map(|&(_, loss)| f64::from(loss))));
        let each = answers.iter().zip(&episodes).map(|((own, _), episode)| (own.as_slice(), episode.query.as_slice()));
        let bands = has_bands.then(|| Bands::new(each).summary(temperature)).flatten();
        let cells = bands
            .map(|own| [format!("± {:.2}", own.band()), percent(own.coverage()), format!("{:.2}", own.log_likelihood)]);
        let [band, coverage, likelihood] = cells.unwrap_or_default();
        rows.push([shots.to_string(), format!("{error:.3}"), band, coverage, likelihood]);
        let [band, coverage, likelihood] =
            bands.map(|own| [own.band, own.coverage, Some(own.log_likelihood)]).unwrap_or_default();
        figures.push(json!({"shots": shots, "squared_error": error, "band": band, "coverage": coverage, "log_likelihood": likelihood}));
        svgs.push(chart(&episodes[0], &answers[0].0, temperature));
    }
    let (figure, column) = if has_bands { ("95% band", 2) } else { ("squared error", 1) };
    let each = Vec::from_iter(rows.iter().map(|row| format!("{} with {} shots", row[column], row[0]))).join(", ");
    Ok(Section {
        key: "bands",
        title: "Fits to sinusoids",
        guide: "The charts are of one new wave, whose support points are the dots. The table is of 300 waves.",
        finding: format!("the mean {figure} is {each}"),
        figures: figures.into(),
        body: charts(svgs) + &table(["Shots", "Squared error", "95% band", "Targets in it", "Log-likelihood"], rows),
    })
}

fn chart(episode: &Episode, answers: &[f32], temperature: f64) -> String {
    let mut points = Vec::from_iter(episode.query.iter().zip(answers.chunks(answers.len() / episode.query.len())));
    points.sort_by(|a, b| a.0.input.total_cmp(&b.0.input));
    let fit = |(query, own): &(&Sample, &[f32])| {
        [
            query.input.into(),
            own[0].into(),
            own.get(1).map_or(0.0, |&deviation| f64::from(deviation) * temperature * REACH),
        ]
    };
    let wave = points.iter().map(|(query, _)| [query.input.into(), query.target.into(), 0.0]).collect();
    let dots = Vec::from_iter(episode.support.iter().map(|own| [own.input.into(), own.target.into()]));
    let (title, lines) = (format!("{} shots", dots.len()), [("fit", points.iter().map(fit).collect()), ("wave", wave)]);
    Chart { title: &title, across: "", unit: "", bounds: [-REACH_OF_CHART, REACH_OF_CHART], lines: &lines, dots: &dots }
        .svg()
}
