//! The two kinds of TIFF that the `image` crate refuses: with a palette, and in grey with alpha.

use std::io::Cursor;

use image::{DynamicImage, GrayAlphaImage, Limits, Rgb, RgbImage, metadata::Orientation};
use tiff::{
    ColorType,
    decoder::{Decoder, DecodingResult},
    tags::{ByteOrder, Tag},
};

use super::Cause;

/// `None` for any other kind.
pub fn decode(file: &[u8]) -> Result<Option<(DynamicImage, Orientation)>, Cause> {
    let mut decoder = Decoder::new(Cursor::new(file))?;
    let (width, height) = decoder.dimensions()?;
    Limits::default().reserve(u64::from(width) * u64::from(height) * 3)?;
    let orientation = decoder.find_tag_unsigned(Tag::Orientation)?.and_then(Orientation::from_exif);
    let image = match decoder.colortype() {
        Ok(ColorType::Multiband { bit_depth: 8 | 16, num_samples: 2 }) => {
            GrayAlphaImage::from_raw(width, height, bytes(decoder.read_image()?)?).ok_or("it is cut short")?.into()
        }
        Err(_) if decoder.find_tag(Tag::ColorMap)?.is_some() => {
            let colours = decoder.get_tag_u16_vec(Tag::ColorMap)?;
            let mut decoder = Decoder::new(Cursor::new(as_grey(file, decoder.byte_order())))?;
            let ColorType::Gray(bits @ (1 | 2 | 4 | 8)) = decoder.colortype()? else { return Ok(None) };
            let (bits, indices) = (usize::from(bits), bytes(decoder.read_image()?)?);
            if colours.len() != 3 << bits {
                return Err("its palette does not fit its depth".into());
            }
            let colour = |x: u32, y: u32| {
                let bit = y as usize * (width as usize * bits).next_multiple_of(8) + x as usize * bits;
                let index = usize::from(indices[bit / 8] << (bit % 8) >> (8 - bits));
                Rgb([0, 1, 2].map(|channel| (colours[(channel << bits) + index] >> 8) as u8))
            };
            RgbImage::from_fn(width, height, colour).into()
        }
        _ => return Ok(None),
    };
    Ok(Some((image, orientation.unwrap_or(Orientation::NoTransforms))))
}

/// The decoder gives a palette's indices only if the file calls them shades of grey.
fn as_grey(file: &[u8], order: ByteOrder) -> Vec<u8> {
    // The entry `PhotometricInterpretation`, which is one short.
    let entry = |value: u8| match order {
        ByteOrder::LittleEndian => [6, 1, 3, 0, 1, 0, 0, 0, value, 0],
        ByteOrder::BigEndian => [1, 6, 0, 3, 0, 0, 0, 1, 0, value],
    };
    let mut copy = file.to_vec();
    for (at, _) in file.windows(10).enumerate().filter(|(_, bytes)| *bytes == entry(3)) {
        copy[at..at + 10].copy_from_slice(&entry(1));
    }
    copy
}

fn bytes(samples: DecodingResult) -> Result<Vec<u8>, Cause> {
    match samples {
        DecodingResult::U8(samples) => Ok(samples),
        DecodingResult::U16(samples) => Ok(samples.into_iter().map(|sample| (sample >> 8) as u8).collect()),
        _ => Err("its samples are not unsigned whole numbers".into()),
    }
}
