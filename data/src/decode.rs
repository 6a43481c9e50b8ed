//! From an image file's bytes to the pixels that a model sees.

use std::{cell::RefCell, io::Cursor};

use fast_image_resize::{
    FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::{U8, U8x3},
};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits, Rgb, RgbImage};
use kshot_proto::v1::{Data, Filter};

use crate::formats::{Cause, tiff};

/// What is done to every image of a data set. A model keeps it, to treat new images alike.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Preprocessing {
    pub side: u32,
    pub channels: u32,
    pub invert: bool,
    /// The share of the shorter side that a central square keeps.
    pub crop: Option<f64>,
    pub bicubic: bool,
}

impl Preprocessing {
    pub fn of(data: &Data) -> Self {
        let bicubic = data.filter() == Filter::Bicubic;
        Self { side: data.image_size(), channels: data.channels(), invert: data.invert(), crop: data.crop, bicubic }
    }

    pub fn image_bytes(self) -> usize {
        (self.side * self.side * self.channels) as usize
    }

    /// Decodes a file by its content, turns it upright, lays it on white and [fits](Self::fit) it.
    pub(crate) fn decode(self, file: &[u8]) -> Result<Vec<u8>, Cause> {
        let reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
        if reader.format() == Some(ImageFormat::Jpeg) && is_cut_short(file) {
            return Err("the JPEG ends before its picture does".into());
        }
        let rare = (reader.format() == Some(ImageFormat::Tiff)).then(|| tiff::decode(file)).transpose()?.flatten();
        let usual = || {
            let mut decoder = reader.into_decoder()?;
            // `from_decoder` allocates whatever the header asks for.
            Limits::default().reserve(decoder.total_bytes())?;
            let orientation = decoder.orientation()?;
            DynamicImage::from_decoder(decoder).map(|image| (image, orientation))
        };
        let (mut image, orientation) = rare.map_or_else(usual, Ok)?;
        image.apply_orientation(orientation);
        if image.color().has_alpha() {
            image = on_white(image).into();
        }
        self.fit(image)
    }

    pub(crate) fn fit(self, image: DynamicImage) -> Result<Vec<u8>, Cause> {
        let size = (image.width(), image.height());
        let resized = match self.channels {
            1 => self.resize::<U8>(&image.into_luma8(), size),
            _ => self.resize::<U8x3>(&image.into_rgb8(), size),
        };
        Ok(self.inverted(resized?))
    }

    /// The untyped `Resizer::resize` would compile every filter for thirteen pixel types, which takes over a minute.
    fn resize<P: PixelTrait>(self, pixels: &[u8], (width, height): (u32, u32)) -> Result<Vec<u8>, Cause> {
        thread_local! {
            static RESIZER: RefCell<Resizer> = RefCell::default();
        }
        let mut resized = vec![0; self.side as usize * self.side as usize * size_of::<P>()];
        let source = TypedImageRef::<P>::from_buffer(width, height, pixels)?;
        let mut target = TypedImage::<P>::from_buffer(self.side, self.side, &mut resized)?;
        let filter = if self.bicubic { FilterType::CatmullRom } else { FilterType::Lanczos3 };
        let mut options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        if let Some(share) = self.crop {
            let (width, height) = (f64::from(width), f64::from(height));
            let side = share * width.min(height);
            options = options.crop((width - side) / 2.0, (height - side) / 2.0, side, side);
        }
        RESIZER.with_borrow_mut(|resizer| resizer.resize_typed(&source, &mut target, &options))?;
        Ok(resized)
    }

    pub(crate) fn inverted(self, mut pixels: Vec<u8>) -> Vec<u8> {
        if self.invert {
            pixels.iter_mut().for_each(|value| *value = 255 - *value);
        }
        pixels
    }
}

/// Whether a JPEG lacks its end marker. The decoder would fill in the missing part with grey, and its strict mode also
/// refuses sound files with harmless quirks.
fn is_cut_short(jpeg: &[u8]) -> bool {
    // The leading segments are skipped by their lengths, since a thumbnail in one has an end marker of its own.
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let [0xff, 0xe0..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.array_windows().rev().any(|pair| *pair == [0xff, 0xd9])
}

/// A drawing on a transparent sheet is often black in every pixel, so dropping the alpha would erase it.
fn on_white(image: DynamicImage) -> RgbImage {
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    })
}
