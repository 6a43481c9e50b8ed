//! The SIMD passes of the fused block over one episode's maps.
//!
//! Sums are kept in float32 within a part, and in float64 across parts.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::walk::{Pass, Strip, Walk, Window};
use crate::{
    cpu::{current_level, for_each_part},
    simd::{Lanes, Vector},
};

/// A part is whole images, with about this many values.
const PART_VALUES: usize = 1 << 16;

#[derive(Clone, Copy)]
pub struct Shape {
    pub images: usize,
    /// The leading images that the statistics come from.
    pub measured: usize,
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// The side of a pooling window: 2, or 1 for no pooling.
    pub window: usize,
    /// The least output: 0 for ReLU, and minus infinity without.
    pub floor: f32,
}

/// Before ReLU, a value `z` becomes `(z - mean) * gain + shift`.
pub struct Affine {
    pub mean: Vec<f32>,
    pub gain: Vec<f32>,
    pub shift: Vec<f32>,
}

/// What a backward pass reads.
#[derive(Clone, Copy)]
pub struct Maps<'a> {
    pub z: &'a [f32],
    /// The gradient of the block's output.
    pub incoming: &'a [f32],
    /// The gradient of `dz`. Empty in a first derivative.
    pub u: &'a [f32],
}

/// The per-channel coefficients of [`Shape::combine`].
pub struct Recipe {
    pub of_scattered: Vec<f32>,
    pub of_u: Vec<f32>,
    pub of_centred: Vec<f32>,
    pub constant: Vec<f32>,
    pub gathered_constant: Vec<f32>,
}

impl Recipe {
    pub fn zeros(channels: usize) -> Self {
        let [of_scattered, of_u, of_centred, constant, gathered_constant] = [(); 5].map(|()| vec![0.0; channels]);
        Self { of_scattered, of_u, of_centred, constant, gathered_constant }
    }
}

impl Shape {
    pub fn input_len(self) -> usize {
        self.images * self.image_len()
    }

    pub fn output_len(self) -> usize {
        self.images * self.pooled_len()
    }

    pub fn output_size(self, episodes: i64) -> [i64; 5] {
        let sides = [self.images, self.height / self.window, self.width / self.window, self.channels];
        let [images, height, width, channels] = sides.map(|side| side as i64);
        [episodes, images, height, width, channels]
    }

    pub fn image_len(self) -> usize {
        self.height * self.width * self.channels
    }

    pub fn pooled_len(self) -> usize {
        (self.height / self.window) * (self.width / self.window) * self.channels
    }

    fn images_in_part(self) -> usize {
        (PART_VALUES / self.image_len()).max(1)
    }

    fn parts(self, images: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let step = self.images_in_part();
        (0..images).step_by(step).map(move |first| first..images.min(first + step))
    }

    /// Adds up `N` sums for each channel, which `pass` gives for each part as `[N, channels]`.
    fn reduce<const N: usize>(self, images: usize, pass: impl Fn(Range<usize>, &mut [f32]) + Sync) -> Vec<[f64; N]> {
        let mut partial = vec![0.0; self.parts(images).len() * N * self.channels];
        for_each_part(self.parts(images).zip(partial.chunks_mut(N * self.channels)), |(part, sums)| pass(part, sums));
        let mut totals = vec![[0.0; N]; self.channels];
        for (row, sums) in partial.chunks(self.channels).enumerate() {
            totals.iter_mut().zip(sums).for_each(|(total, &sum)| total[row % N] += f64::from(sum));
        }
        totals
    }

    /// The mean and biased variance of each channel over the measured images.
    pub fn moments(self, z: &[f32]) -> Vec<(f64, f64)> {
        // Measuring from a value of the data keeps a large mean from cancelling the variance, and makes the variance
        // of a constant channel exactly 0.
        let origin = &z[..self.channels];
        let count = (self.measured * self.height * self.width) as f64;
        let sums = self.sums_over_measured(z, z, Some(origin), origin);
        let moments = sums.into_iter().zip(origin).map(|([sum, squares], &origin)| {
            let (offset, mean_square) = (sum / count, squares / count);
            // Unlike `max`, `clamp` keeps a NaN.
            (f64::from(origin) + offset, (mean_square - offset * offset).clamp(0.0, f64::INFINITY))
        });
        moments.collect()
    }

    /// For each channel, the sums of `a - a_origin` and `(a - a_origin) (b - b_origin)` over the measured images.
    pub fn sums_over_measured(self, a: &[f32], b: &[f32], a_origin: Option<&[f32]>, b_origin: &[f32]) -> Vec<[f64; 2]> {
        let level = current_level();
        self.reduce(self.measured, |images, sums| {
            let own = images.start * self.image_len()..images.end * self.image_len();
            level.dispatch(PairSums { a: &a[own.clone()], b: &b[own], a_origin, b_origin, sums });
        })
    }

    /// The forward pass.
    pub fn activate(self, affine: &Affine, z: &[f32], output: &mut [f32]) {
        let (level, maps) = (current_level(), Maps { z, incoming: &[], u: &[] });
        let parts = self.parts(self.images).zip(output.chunks_mut(self.images_in_part() * self.pooled_len()));
        for_each_part(parts, |(images, output)| {
            level.dispatch(Walk::new(self, affine, maps, images, Activate { output }))
        });
    }

    /// For each channel, the sums of `g`, `g (z - mean)` and `g u`, where `g` is the scattered incoming gradient.
    pub fn sums_at_winners(self, affine: &Affine, maps: Maps) -> Vec<[f64; 3]> {
        let level = current_level();
        self.reduce(self.images, |images, sums| {
            level.dispatch(Walk::new(self, affine, maps, images, WinnerSums { sums }))
        })
    }

    /// Writes `dz = of_scattered g + [of_u u + of_centred (z - mean) + constant]`, the bracket in measured images only.
    /// In a second derivative, also gathers `gain u + of_scattered (z - mean) + gathered_constant` from the winners.
    pub fn combine(self, affine: &Affine, recipe: &Recipe, maps: Maps, dz: &mut [f32], gathered: Option<&mut [f32]>) {
        let (level, step) = (current_level(), self.images_in_part());
        let mut gathered = gathered.unwrap_or_default().chunks_mut(step * self.pooled_len());
        let parts = self.parts(self.images).zip(dz.chunks_mut(step * self.image_len()));
        for_each_part(parts.map(|part| (part, gathered.next())), |((images, dz), gathered)| match gathered {
            Some(gathered) => {
                level.dispatch(Walk::new(self, affine, maps, images, Combine::<true> { recipe, dz, gathered }))
            }
            None => level.dispatch(Walk::new(
                self,
                affine,
                maps,
                images,
                Combine::<false> { recipe, dz, gathered: &mut [] },
            )),
        });
    }
}

struct PairSums<'a> {
    a: &'a [f32],
    b: &'a [f32],
    a_origin: Option<&'a [f32]>,
    b_origin: &'a [f32],
    sums: &'a mut [f32],
}

impl WithSimd for PairSums<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        const PIXELS_AT_ONCE: usize = 32;
        let (channels, zero) = (self.b_origin.len(), Vector::splat(simd, 0.0));
        for (a, b) in self.a.chunks(PIXELS_AT_ONCE * channels).zip(self.b.chunks(PIXELS_AT_ONCE * channels)) {
            Lanes::across(
                simd,
                channels,
                #[inline(always)]
                |lanes, channel| {
                    let a_origin = if let Some(origin) = self.a_origin { lanes.load(origin, channel) } else { zero };
                    let b_origin = lanes.load(self.b_origin, channel);
                    let (mut sum, mut products, mut at) = (zero, zero, channel);
                    while at < a.len() {
                        let value = lanes.load(a, at) - a_origin;
                        sum = sum + value;
                        products = value.mul_add(lanes.load(b, at) - b_origin, products);
                        at += channels;
                    }
                    lanes.accumulate(self.sums, channel, sum);
                    lanes.accumulate(self.sums, channels + channel, products);
                },
            );
        }
    }
}

struct Activate<'a> {
    output: &'a mut [f32],
}

impl Pass for Activate<'_> {
    #[inline(always)]
    fn strip<S: Simd, const K: usize>(&mut self, strip: Strip<S, K>) {
        for index in strip.windows() {
            let Window { maximum, output, .. } = strip.window(index);
            strip.lanes.store(self.output, output, maximum.if_at_most(strip.floor, strip.floor, maximum));
        }
    }
}

struct WinnerSums<'a> {
    sums: &'a mut [f32],
}

impl Pass for WinnerSums<'_> {
    const ADDS: bool = true;

    #[inline(always)]
    fn strip<S: Simd, const K: usize>(&mut self, strip: Strip<S, K>) {
        let mut sums = [strip.zero; 3];
        for index in strip.windows() {
            let window = strip.window(index);
            let incoming = strip.lanes.load(strip.maps.incoming, window.output);
            sums[0] = sums[0] + window.gather([incoming; K]);
            sums[1] = incoming.mul_add(window.gather(window.centred), sums[1]);
            if !strip.maps.u.is_empty() {
                sums[2] = incoming.mul_add(window.gather(strip.load_u(&window)), sums[2]);
            }
        }
        for i in 0..3 {
            strip.lanes.accumulate(self.sums, i * strip.shape.channels + strip.channel, sums[i]);
        }
    }
}

struct Combine<'a, const SECOND: bool> {
    recipe: &'a Recipe,
    dz: &'a mut [f32],
    gathered: &'a mut [f32],
}

impl<const SECOND: bool> Pass for Combine<'_, SECOND> {
    #[inline(always)]
    fn strip<S: Simd, const K: usize>(&mut self, strip: Strip<S, K>) {
        let (Strip { lanes, shape, maps, channel, zero, .. }, recipe) = (strip, self.recipe);
        let of_scattered = lanes.load(&recipe.of_scattered, channel);
        let gathered_constant = lanes.load(&recipe.gathered_constant, channel);
        let mut dense = [zero; 3];
        if strip.measured {
            dense[0] = lanes.load(&recipe.of_u, channel);
            dense[1] = lanes.load(&recipe.of_centred, channel);
            dense[2] = lanes.load(&recipe.constant, channel);
        }

        for index in strip.windows() {
            let window = strip.window(index);
            let scattered = window.scatter(lanes.load(maps.incoming, window.output));
            let u = if SECOND { strip.load_u(&window) } else { [zero; K] };
            let mut candidates = [zero; K];
            for i in 0..K {
                let dz = of_scattered.mul_add(scattered[i], Self::bracket(dense, u[i], window.centred[i]));
                lanes.store(self.dz, window.pixels[i], dz);
                candidates[i] = strip.gain.mul_add(u[i], of_scattered.mul_add(window.centred[i], gathered_constant));
            }
            if SECOND {
                lanes.store(self.gathered, window.output, window.gather(candidates));
            }
        }

        // An odd last column or row is in no window, yet it counts towards the statistics.
        if K > 1 && (shape.width % 2 == 1 || shape.height % 2 == 1) {
            for down in 0..if strip.last { 2 + shape.height % 2 } else { 2 } {
                for column in if down == 2 { 0 } else { shape.width / 2 * 2 }..shape.width {
                    let at = strip.pixel(down, column);
                    let u = if SECOND { lanes.load(maps.u, at) } else { zero };
                    lanes.store(self.dz, at, Self::bracket(dense, u, lanes.load(maps.z, at) - strip.mean));
                }
            }
        }
    }
}

impl<const SECOND: bool> Combine<'_, SECOND> {
    #[inline(always)]
    fn bracket<S: Simd>([of_u, of_centred, constant]: [Vector<S>; 3], u: Vector<S>, centred: Vector<S>) -> Vector<S> {
        let first = of_centred.mul_add(centred, constant);
        if SECOND { of_u.mul_add(u, first) } else { first }
    }
}
