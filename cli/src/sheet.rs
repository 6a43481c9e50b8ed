//! Contact sheets: rows of thumbnails with a name beside each row, as one SVG file.

use std::path::Path;

use kshot_data::{Catalog, Preprocessing, picture};
use kshot_proto::v1::{Failure, Sample};

use crate::{files, text::visible};

const SIDE: usize = 64;
const PITCH: usize = SIDE + 6;
const NAME_WIDTH: usize = 260;

pub struct Thumbnail {
    pub sample: Sample,
    /// The colour of its frame, and what hovering over it says besides its name.
    pub mark: Option<(&'static str, String)>,
}

/// The images are as `preprocessing` shows them to a model. One that cannot be read leaves a gap.
pub fn write(
    path: &Path,
    rows: &[(String, Vec<Thumbnail>)],
    catalog: &Catalog,
    preprocessing: Preprocessing,
) -> Result<(), Failure> {
    if catalog.width().is_some() {
        return Err(Failure::bad_input("`--sheet` shows images, and this data is feature vectors"));
    }
    let preprocessing = Preprocessing { side: preprocessing.side.min(2 * SIDE as u32), ..preprocessing };
    let (across, mut body) = (rows.iter().map(|(_, images)| images.len()).max().unwrap_or(0), String::new());
    for (row, (name, images)) in rows.iter().enumerate() {
        let top = row * PITCH + 4;
        body += &format!("<text x='4' y='{}'>{}</text>\n", top + SIDE / 2 + 4, escaped(name));
        for (column, Thumbnail { sample, mark }) in images.iter().enumerate() {
            let place = format!("x='{}' y='{top}' width='{SIDE}' height='{SIDE}'", NAME_WIDTH + column * PITCH);
            let (colour, note) = mark.clone().unwrap_or(("#bbb", String::new()));
            let title = escaped(format!("{} {note}", catalog.image_name(sample.image as usize)).trim_end());
            let data = png(catalog, sample, preprocessing).map(|file| picture::inline(&file)).unwrap_or_default();
            body += &format!("<rect {place} fill='none' stroke='{colour}' stroke-width='4'/>");
            body += &format!("<image {place} href='{data}'><title>{title}</title></image>\n");
        }
    }
    let size = format!("width='{}' height='{}'", NAME_WIDTH + across * PITCH, rows.len() * PITCH + 4);
    let head = format!("<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='sans-serif' font-size='13'>");
    files::write(path, format!("{head}\n<rect {size} fill='white'/>\n{body}</svg>\n").as_bytes())
}

fn png(catalog: &Catalog, sample: &Sample, preprocessing: Preprocessing) -> Option<Vec<u8>> {
    let pixels = catalog.pixels(sample.image as usize, preprocessing).ok()?;
    picture::png(pixels, preprocessing.side, sample.quarter_turns, preprocessing.side)
}

fn escaped(text: &str) -> String {
    picture::escaped(&visible(text))
}
