//! Arithmetic on rows of floats, for the methods that take one row at a time.

use pulp::{Simd, WithSimd};

use crate::{
    cpu::current_level,
    simd::{Lanes, SimdLevel, Vector},
};

/// The instruction set of the thread that made it.
#[derive(Clone, Copy)]
pub struct Rows(SimdLevel);

impl Default for Rows {
    fn default() -> Self {
        Self(current_level())
    }
}

impl Rows {
    pub fn dot(self, a: &[f32], b: &[f32]) -> f32 {
        self.0.dispatch(Products::<false>(a, b))
    }

    /// Squared.
    pub fn distance(self, a: &[f32], b: &[f32]) -> f32 {
        self.0.dispatch(Products::<true>(a, b))
    }

    /// `to += factor * row`.
    pub fn add_scaled(self, to: &mut [f32], factor: f32, row: &[f32]) {
        self.0.dispatch(AddScaled(to, factor, row));
    }
}

/// The sum of the products, or of the squared `DIFFERENCES`.
struct Products<'a, const DIFFERENCES: bool>(&'a [f32], &'a [f32]);

impl<const DIFFERENCES: bool> WithSimd for Products<'_, DIFFERENCES> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        // Four sums side by side hide the latency of each.
        let (mut sums, step) = ([Vector::splat(simd, 0.0); 4], 4 * S::F32_LANES);
        let (a, b, whole) = (self.0.chunks_exact(step), self.1.chunks_exact(step), Lanes::up_to(simd, step));
        let (rest_a, rest_b) = (a.remainder(), b.remainder());
        for (a, b) in a.zip(b) {
            for (index, sum) in sums.iter_mut().enumerate() {
                Self::add(sum, whole.load(a, index * S::F32_LANES), whole.load(b, index * S::F32_LANES));
            }
        }
        Lanes::across(
            simd,
            rest_a.len(),
            #[inline(always)]
            |lanes, at| Self::add(&mut sums[0], lanes.load(rest_a, at), lanes.load(rest_b, at)),
        );
        (sums[0] + sums[1] + (sums[2] + sums[3])).sum()
    }
}

impl<const DIFFERENCES: bool> Products<'_, DIFFERENCES> {
    #[inline(always)]
    fn add<S: Simd>(sum: &mut Vector<S>, a: Vector<S>, b: Vector<S>) {
        *sum = if DIFFERENCES { (a - b).mul_add(a - b, *sum) } else { a.mul_add(b, *sum) };
    }
}

struct AddScaled<'a>(&'a mut [f32], f32, &'a [f32]);

impl WithSimd for AddScaled<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        self.0.iter_mut().zip(self.2).for_each(|(to, value)| *to += self.1 * value);
    }
}
