//! What the weights alone tell: the first filters, MT-net's masks, and what dropout has pruned.

use kshot_proto::{document::to_json, v1::Failure};
use serde_json::json;

use super::{
    Section,
    markup::{Tile, percent, sheet, table},
};
use crate::{
    inference::{Workers, model::Part},
    sparsity,
    statistics::mean,
};

const MOST_FILTERS: usize = 128;

/// If the first layer is a convolution of the image.
pub fn filters(backbone: &Part) -> Option<Section> {
    let (slot, range) = backbone.layout.slots().next()?;
    let (&[side, _, 1 | 3, count], values) = (slot.shape.as_slice(), &backbone.weights.floats()[range]) else {
        return None;
    };
    let filters = Vec::from_iter(
        (0..count as usize).map(|at| Vec::from_iter(values[at..].iter().step_by(count as usize).copied())),
    );
    let lengths =
        Vec::from_iter(filters.iter().map(|own| f64::from(own.iter().map(|value| value * value).sum::<f32>().sqrt())));
    let tiles =
        filters.iter().take(MOST_FILTERS).enumerate().map(|(at, own)| Tile::new(own, side, format!("#{at}")).signed());
    Some(Section {
        key: "filters",
        title: "First-layer filters",
        guide: "Grey is a weight of 0. Each filter is scaled by its own largest weight.",
        finding: format!("{count} filters of {side} by {side} have a mean length of {:.2}", mean(&lengths)),
        figures: json!({"lengths": lengths}),
        body: sheet(slot.name.trim_start_matches("backbone."), "small", tiles),
    })
}

pub fn masks(method: &Part) -> Option<Section> {
    let (mut body, mut figures, mut all) = (String::new(), Vec::new(), Vec::new());
    for (slot, range) in method.layout.slots() {
        let Some(tensor) = slot.name.strip_prefix("mask.") else { continue };
        let layer = tensor.trim_start_matches("backbone.").rsplit_once('.')?.0;
        let odds = Vec::from_iter(
            method.weights.floats()[range].iter().map(|&logit| 1.0 / (1.0 + libm::exp(-f64::from(logit)))),
        );
        let bar = |(unit, share): (usize, &f64)| {
            format!(
                "<rect x='{unit}.1' y='{:.3}' width='0.8' height='{share:.3}'><title>#{unit}: {}</title></rect>",
                1.0 - share,
                percent(*share)
            )
        };
        let bars: String = odds.iter().enumerate().map(bar).collect();
        body += &sheet(&format!("{layer}: {} of {} units adapt", percent(mean(&odds)), odds.len()), "small", []);
        body += &format!("<svg class='bars' viewBox='0 0 {} 1' preserveAspectRatio='none'>{bars}</svg>\n", odds.len());
        figures.push(json!({"layer": layer, "adapting": mean(&odds)}));
        all.extend(odds);
    }
    (!all.is_empty()).then(|| Section {
        key: "masks",
        title: "MT-net's masks",
        guide: "A bar is the probability that its unit adapts in an episode. All began at a half.",
        finding: format!("{} of the units adapt", percent(mean(&all))),
        figures: figures.into(),
        body,
    })
}

pub fn pruned(backbone: &Part, workers: &mut dyn Workers) -> Result<Option<Section>, Failure> {
    let Some(network) = backbone.model.network.as_ref().filter(|network| network.dropout.is_some()) else {
        return Ok(None);
    };
    let output = workers.run(&mut [sparsity::task(&backbone.model, &backbone.weights)].into_iter())?.remove(0);
    let summary = sparsity::summary(output, network);
    let rows = summary
        .layers
        .iter()
        .map(|own| [own.name.clone(), own.size.to_string(), percent(own.pruned / f64::from(own.size))]);
    Ok(Some(Section {
        key: "sparsity",
        title: "Learned dropout",
        guide: "What evaluation leaves out, because its noise has drowned it.",
        finding: summary.to_string(),
        figures: to_json(&summary),
        body: table(["Layer", if summary.of_weights { "Weights" } else { "Units" }, "Pruned"], rows),
    }))
}
