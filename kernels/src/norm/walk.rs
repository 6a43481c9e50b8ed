//! Going through the pooling windows of some maps, and finding the winner of each.
//!
//! A walk takes a row of windows one register of channels at a time, so that a pass keeps its coefficients in registers
//! and the row stays in the first-level cache.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::passes::{Affine, Maps, Shape};
use crate::simd::{Lanes, Vector};

/// One register of channels along one row of windows of `K` pixels. Offsets count from the start of the part.
#[derive(Clone, Copy)]
pub struct Strip<'a, S: Simd, const K: usize> {
    pub lanes: Lanes<S>,
    pub shape: Shape,
    pub maps: Maps<'a>,
    pub channel: usize,
    /// Whether the statistics come from this image.
    pub measured: bool,
    /// Whether this is the image's last row of windows.
    pub last: bool,
    input: usize,
    output: usize,
    pub mean: Vector<S>,
    pub gain: Vector<S>,
    shift: Vector<S>,
    pub floor: Vector<S>,
    pub zero: Vector<S>,
}

pub struct Window<S: Simd, const K: usize> {
    pub pixels: [usize; K],
    pub output: usize,
    /// `z - mean`.
    pub centred: [Vector<S>; K],
    /// Before ReLU.
    values: [Vector<S>; K],
    pub maximum: Vector<S>,
    /// The maximum where ReLU lets it through, and elsewhere a NaN, which no value equals.
    winning: Vector<S>,
    zero: Vector<S>,
}

impl<S: Simd, const K: usize> Strip<'_, S, K> {
    const SIDE: usize = K.isqrt();

    #[inline(always)]
    pub fn windows(&self) -> Range<usize> {
        0..self.shape.width / Self::SIDE
    }

    /// Where a pixel lies, `down` from the top of this row of windows.
    #[inline(always)]
    pub fn pixel(&self, down: usize, column: usize) -> usize {
        self.input + (down * self.shape.width + column) * self.shape.channels
    }

    #[inline(always)]
    pub fn window(&self, index: usize) -> Window<S, K> {
        let zero = self.zero;
        let (mut pixels, mut centred, mut values) = ([0; K], [zero; K], [zero; K]);
        for i in 0..K {
            pixels[i] = self.pixel(i / Self::SIDE, index * Self::SIDE + i % Self::SIDE);
            centred[i] = self.lanes.load(self.maps.z, pixels[i]) - self.mean;
            values[i] = centred[i].mul_add(self.gain, self.shift);
        }
        let mut maximum = values[0];
        for i in 1..K {
            maximum = maximum.max(values[i]);
        }
        let winning = maximum.if_at_most(self.floor, Vector::splat(self.lanes.simd, f32::NAN), maximum);
        Window { pixels, output: self.output + index * self.shape.channels, centred, values, maximum, winning, zero }
    }

    #[inline(always)]
    pub fn load_u(&self, window: &Window<S, K>) -> [Vector<S>; K] {
        let mut u = [self.zero; K];
        for i in 0..K {
            u[i] = self.lanes.load(self.maps.u, window.pixels[i]);
        }
        u
    }
}

impl<S: Simd, const K: usize> Window<S, K> {
    /// The winner's entry of `from`, or zero where ReLU is off.
    #[inline(always)]
    pub fn gather(&self, from: [Vector<S>; K]) -> Vector<S> {
        let mut picked = self.zero;
        for i in (0..K).rev() {
            picked = self.values[i].if_equal(self.winning, from[i], picked);
        }
        picked
    }

    /// `value` at the winner and zero elsewhere.
    #[inline(always)]
    pub fn scatter(&self, mut value: Vector<S>) -> [Vector<S>; K] {
        let mut scattered = [self.zero; K];
        for i in 0..K {
            scattered[i] = self.values[i].if_equal(self.winning, value, self.zero);
            value = self.values[i].if_equal(self.winning, self.zero, value);
        }
        scattered
    }
}

pub trait Pass {
    /// Whether it adds to what it writes, so that no channel may come twice.
    const ADDS: bool = false;

    fn strip<S: Simd, const K: usize>(&mut self, strip: Strip<S, K>);
}

/// Takes a pass through every strip of one part.
pub struct Walk<'a, P> {
    shape: Shape,
    affine: &'a Affine,
    maps: Maps<'a>,
    images: Range<usize>,
    pass: P,
}

impl<'a, P: Pass> Walk<'a, P> {
    pub fn new(shape: Shape, affine: &'a Affine, maps: Maps<'a>, images: Range<usize>, pass: P) -> Self {
        let own = |values: &'a [f32], len: usize| values.get(images.start * len..images.end * len).unwrap_or_default();
        let (image, pooled) = (shape.image_len(), shape.pooled_len());
        let maps = Maps { z: own(maps.z, image), incoming: own(maps.incoming, pooled), u: own(maps.u, image) };
        Self { shape, affine, maps, images, pass }
    }

    #[inline(always)]
    fn walk<S: Simd, const K: usize>(self, simd: S) {
        let Self { shape, affine, maps, images, mut pass } = self;
        let side = Strip::<S, K>::SIDE;
        let (rows, columns) = (shape.height / side, shape.width / side);
        for (position, image) in images.enumerate() {
            for row in 0..rows {
                Lanes::each(
                    simd,
                    P::ADDS,
                    shape.channels,
                    #[inline(always)]
                    |lanes, channel| {
                        pass.strip(Strip::<S, K> {
                            lanes,
                            shape,
                            maps,
                            channel,
                            measured: image < shape.measured,
                            last: row + 1 == rows,
                            input: (position * shape.height + row * side) * shape.width * shape.channels + channel,
                            output: (position * rows + row) * columns * shape.channels + channel,
                            mean: lanes.load(&affine.mean, channel),
                            gain: lanes.load(&affine.gain, channel),
                            shift: lanes.load(&affine.shift, channel),
                            floor: Vector::splat(simd, shape.floor),
                            zero: Vector::splat(simd, 0.0),
                        });
                    },
                );
            }
        }
    }
}

impl<P: Pass> WithSimd for Walk<'_, P> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if self.shape.window == 2 { self.walk::<S, 4>(simd) } else { self.walk::<S, 1>(simd) }
    }
}
