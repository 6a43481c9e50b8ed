//! Pictures for people to look at: decoded pixels as a PNG file, and text that can stand beside them in HTML or SVG.

use std::io::Cursor;

use base64::{Engine, prelude::BASE64_STANDARD};
use image::{DynamicImage, GrayImage, ImageFormat, RgbImage};

/// `pixels` are a square of one or three channels. It is turned anticlockwise, and shrunk to a side of `most`.
pub fn png(pixels: Vec<u8>, side: u32, quarter_turns: u32, most: u32) -> Option<Vec<u8>> {
    let upright: DynamicImage = match pixels.len() as u32 / (side * side) {
        1 => GrayImage::from_raw(side, side, pixels)?.into(),
        _ => RgbImage::from_raw(side, side, pixels)?.into(),
    };
    let small = if side > most { upright.thumbnail_exact(most, most) } else { upright };
    let mut file = Cursor::new(Vec::new());
    (0..quarter_turns).fold(small, |image, _| image.rotate270()).write_to(&mut file, ImageFormat::Png).ok()?;
    Some(file.into_inner())
}

/// The address that holds the `png` itself.
pub fn inline(png: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))
}

/// It stays text between tags, and in a quoted attribute.
pub fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;").replace('\'', "&#39;")
}
