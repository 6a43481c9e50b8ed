//! The HTML of the page. Whatever a user has named goes through `escaped`.

use kshot_data::picture::{self, escaped};

use super::Section;

/// Square pixels of one or three channels, from 0 to 1.
pub struct Tile {
    pub values: Vec<f32>,
    pub side: u32,
    pub caption: String,
}

impl Tile {
    pub fn new(values: &[f32], side: u32, caption: impl ToString) -> Self {
        Self { values: values.to_vec(), side, caption: caption.to_string() }
    }

    /// With 0 as grey, and the largest value as black or white.
    pub fn signed(self) -> Self {
        let largest = self.values.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
        Self { values: self.values.iter().map(|value| 0.5 + value / largest / 2.0).collect(), ..self }
    }

    /// The square of `side` pixels whose corner is at `[top, left]`.
    pub fn cropped(self, [top, left]: [usize; 2], side: usize) -> Self {
        let (line, depth) = (self.values.len() / self.side as usize, self.values.len() / self.side.pow(2) as usize);
        let lines = self.values.chunks(line).skip(top).take(side);
        let values = lines.flat_map(|line| &line[left * depth..][..side * depth]).copied().collect();
        Self { values, side: side as u32, ..self }
    }

    fn html(&self) -> String {
        let pixels = self.values.iter().map(|value| (value * 255.0).round() as u8).collect();
        let (png, caption) = (picture::png(pixels, self.side, 0, 128).unwrap_or_default(), escaped(&self.caption));
        format!(
            "<figure><img src='{}' alt='{caption}'><figcaption>{caption}</figcaption></figure>",
            picture::inline(&png)
        )
    }
}

/// A row of tiles under a heading. Its `size` is "small" or "large".
pub fn sheet(heading: &str, size: &str, tiles: impl IntoIterator<Item = Tile>) -> String {
    let tiles: String = tiles.into_iter().map(|tile| tile.html()).collect();
    format!("<h3>{}</h3><div class='images sheet {size}'>{tiles}</div>\n", escaped(heading))
}

/// The first row is the header, and all columns but the first are numbers.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let line = |tag: &str, cells: [String; N]| {
        let cell = |(column, text): (usize, &String)| {
            format!("<{tag}{}>{}</{tag}>", if column > 0 { " class='number'" } else { "" }, escaped(text))
        };
        format!("<tr>{}</tr>\n", String::from_iter(cells.iter().enumerate().map(cell)))
    };
    let body: String = rows.into_iter().map(|row| line("td", row)).collect();
    format!("<div class='scroll narrow'><table>{}{body}</table></div>\n", line("th", header.map(str::to_owned)))
}

pub fn charts(svgs: impl IntoIterator<Item = String>) -> String {
    format!("<div class='charts'>{}</div>\n", String::from_iter(svgs))
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

impl Section {
    pub fn html(&self) -> String {
        let Self { key, title, guide, body, .. } = self;
        let finding = escaped(&self.finding);
        format!(
            "<section class='card' id='{key}'><h2>{title}</h2><p class='muted'>{guide}</p><p>Here, {finding}.</p>\n{body}</section>\n"
        )
    }
}
