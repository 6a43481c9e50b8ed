//! Random changes to training images, whose values run from 0 to 1 in the order row, column, channel.

use kshot_proto::v1::Augment;

use crate::Rng;

/// Jitters, flips and crops one square image.
pub fn distort(options: Augment, image: &mut [f32], channels: usize, rng: &mut Rng) {
    let side = (image.len() / channels).isqrt();
    if options.jitter() > 0.0 {
        jitter(image, channels, [(); 3].map(|()| 1.0 + rng.within(options.jitter() as f32)));
    }
    if options.flip() && rng.below(2) == 1 {
        for row in image.chunks_mut(side * channels) {
            row.reverse();
            row.chunks_mut(channels).for_each(<[f32]>::reverse);
        }
    }
    if options.crop() > 0 {
        let reach = (options.crop() as usize).min(side - 1);
        let [down, right] = [(); 2].map(|()| rng.below(2 * reach + 1) as isize - reach as isize);
        shift(image, down * (side * channels) as isize);
        image.chunks_mut(side * channels).for_each(|row| shift(row, right * channels as isize));
    }
}

/// Moves the values along, and fills in with black.
fn shift(values: &mut [f32], by: isize) {
    let (gap, kept) = (by.unsigned_abs(), values.len() - by.unsigned_abs());
    let (from, to, vacated) = if by > 0 { (0..kept, gap, 0..gap) } else { (gap..gap + kept, 0, kept..gap + kept) };
    values.copy_within(from, to);
    values[vacated].fill(0.0);
}

fn jitter(image: &mut [f32], channels: usize, [brightness, contrast, saturation]: [f32; 3]) {
    let grey = |pixel: &[f32]| match *pixel {
        [red, green, blue] => 0.299 * red + 0.587 * green + 0.114 * blue,
        _ => pixel[0],
    };
    let mean = image.chunks(channels).map(grey).sum::<f32>() / (image.len() / channels) as f32;
    for pixel in image.chunks_mut(channels) {
        let own = grey(pixel);
        for value in pixel {
            let saturated = own + saturation * (*value - own);
            *value = (brightness * (mean + contrast * (saturated - mean))).clamp(0.0, 1.0);
        }
    }
}

/// Mixup (Zhang et al. 2018): blends each of the `images` with another. Gives each one's share of each of `ways` classes.
pub fn mix(alpha: f64, images: &mut [f32], labels: &[i64], ways: usize, rng: &mut Rng) -> Vec<f32> {
    let (originals, each) = (images.to_vec(), images.len() / labels.len());
    let mut shares = vec![0.0; labels.len() * ways];
    for (index, partner) in rng.choose(labels.len(), labels.len()).into_iter().enumerate() {
        // An image stays mostly itself, so its label still says which answer is right.
        let drawn = rng.beta(alpha);
        let share = drawn.min(1.0 - drawn);
        for (value, other) in images[index * each..].iter_mut().zip(&originals[partner * each..][..each]) {
            *value += share * (other - *value);
        }
        shares[index * ways + labels[index] as usize] += 1.0 - share;
        shares[index * ways + labels[partner] as usize] += share;
    }
    shares
}
