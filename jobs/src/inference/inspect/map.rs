//! A t-SNE map of features, with a thumbnail at each place.

use std::collections::BTreeSet;

use kshot_data::{
    Catalog, Preprocessing,
    picture::{self, escaped},
};
use kshot_proto::v1::{Failure, Plain, routine::Kind};
use serde_json::json;

use super::{Section, markup::percent};
use crate::{
    inference::Workers,
    script::{Desk, Script, Table},
};

/// More thumbnails than this hide each other.
pub const MOST_POINTS: usize = 400;
const THUMBNAIL: f32 = 24.0;
/// The map's width and height.
const SIZE: [f32; 2] = [1200.0, 860.0];
const PICKED: &str = "#e60000";

pub struct Point {
    pub name: String,
    pub class: Option<String>,
    /// A vector has none.
    pub png: Option<Vec<u8>>,
    /// An active-learning job wants its label.
    pub picked: bool,
}

impl Point {
    pub fn new(catalog: &Catalog, image: u32, preprocessing: Preprocessing, class: Option<String>) -> Self {
        let small = Preprocessing { side: preprocessing.side.min(2 * THUMBNAIL as u32), ..preprocessing };
        let pixels = catalog.width().is_none().then(|| catalog.pixels(image as usize, small).ok()).flatten();
        let png = pixels.and_then(|pixels| picture::png(pixels, small.side, 0, small.side));
        Self { name: catalog.image_name(image as usize), class, png, picked: false }
    }

    fn svg(&self, [x, y]: [f32; 2], colour: &str) -> String {
        let mark = if self.picked { ", picked to be labelled" } else { "" };
        let title = escaped(&format!("{}: {}{mark}", self.name, self.class.as_deref().unwrap_or("no label")));
        let square = format!(
            "x='{:.1}' y='{:.1}' width='{THUMBNAIL}' height='{THUMBNAIL}'",
            x - THUMBNAIL / 2.0,
            y - THUMBNAIL / 2.0
        );
        let body = match &self.png {
            Some(png) => format!(
                "<rect {square} fill='none' stroke='{colour}' stroke-width='5'/><image {square} href='{}'/>",
                picture::inline(png)
            ),
            None => format!("<circle cx='{x:.1}' cy='{y:.1}' r='6' fill='{colour}'/>"),
        };
        let ring = format!(
            "<circle class='picked' cx='{x:.1}' cy='{y:.1}' r='21' fill='none' stroke='{PICKED}' stroke-width='4'/>"
        );
        format!("<g><title>{title}</title>{body}{}</g>\n", if self.picked { &ring } else { "" })
    }
}

/// `features` has a row for each of the `points`. Fewer than four make no map.
pub fn section(points: &[Point], features: Vec<f32>, workers: &mut dyn Workers) -> Result<Option<Section>, Failure> {
    if points.len() < 4 {
        return Ok(None);
    }
    if !features.iter().all(|value| value.is_finite()) {
        return Err(Failure::bad_input("the backbone gives features that are not finite"));
    }
    let width = features.len() / points.len();
    let table = Table::of_floats(features, width);
    let map = |desk: Desk| async move { desk.run(Kind::Tsne(Plain {}), &[&table]).await };
    let answer = Script::new(&workers.spool().clone(), map).run(workers)?;
    let (places, kept) = (answer.rows::<2>(0, points.len())?, f64::from(answer.matrix(1, 1, 1)?[0]));

    let ends = [0, 1]
        .map(|axis| [f32::min, f32::max].map(|end| places.iter().map(|own| own[axis]).reduce(end).unwrap_or(0.0)));
    let scaled = |place: [f32; 2]| {
        [0, 1].map(|axis| {
            THUMBNAIL
                + (SIZE[axis] - 2.0 * THUMBNAIL) * (place[axis] - ends[axis][0])
                    / (ends[axis][1] - ends[axis][0]).max(1e-30)
        })
    };
    let classes = Vec::from_iter(BTreeSet::from_iter(points.iter().filter_map(|point| point.class.as_ref())));
    // Hues at the golden angle stay apart however many there are.
    let colour = |point: &Point| match point.class.as_ref().and_then(|class| classes.binary_search(&class).ok()) {
        Some(class) => format!("hsl({:.0},70%,{}%)", (200.0 + class as f64 * 137.5) % 360.0, [45, 62][class % 2]),
        None => "#bbb".to_owned(),
    };
    // The picks come first, and are drawn last.
    let marks: String =
        points.iter().zip(places).rev().map(|(point, &place)| point.svg(scaled(place), &colour(point))).collect();
    let picks = Vec::from_iter(points.iter().filter(|point| point.picked).map(|point| &point.name));
    let marked = if picks.is_empty() {
        String::new()
    } else {
        format!(", and red rings mark the {} that are to be labelled", picks.len())
    };
    let items = match classes.len() {
        0 | 1 => "items".to_owned(),
        count => format!("items of {count} classes"),
    };
    Ok(Some(Section {
        key: "map",
        title: "Map of the features",
        guide: "t-SNE puts items near each other if their features are. A frame's colour is the class, and pointing at one gives its name. \
                The gaps between clusters mean little.",
        finding: format!("{} {items} keep {} of their ten nearest neighbours{marked}", points.len(), percent(kept)),
        figures: json!({"items": points.len(), "neighbours_kept": kept, "picks": picks}),
        body: format!("<svg viewBox='0 0 {} {}'>\n{marks}</svg>", SIZE[0], SIZE[1]),
    }))
}
