//! The one source of randomness.

use std::collections::HashMap;

use rand_chacha::{
    ChaCha8Rng,
    rand_core::{Rng as _, SeedableRng},
};

/// A stream of draws that is a pure function of a seed, a purpose and a number, on every platform and in every release.
///
/// The distributions are written here, because those of `rand` may change between its versions.
pub struct Rng(ChaCha8Rng);

impl Rng {
    pub fn new(seed: u64, purpose: &str, number: u64) -> Self {
        let key = blake3::Hasher::new().update(&seed.to_le_bytes()).update(purpose.as_bytes()).finalize();
        let mut stream = ChaCha8Rng::from_seed(key.into());
        stream.set_stream(number);
        Self(stream)
    }

    pub fn bits(&mut self) -> u64 {
        self.0.next_u64()
    }

    /// Uniform in `0..bound`, up to a bias of `bound / 2^64`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// Uniform in `-radius..radius`.
    pub fn within(&mut self, radius: f32) -> f32 {
        ((self.0.next_u32() >> 8) as f32 / (1 << 23) as f32 - 1.0) * radius
    }

    /// Uniform between 0 and 1, and never either of them.
    pub fn fraction(&mut self) -> f32 {
        fraction_of(self.0.next_u32())
    }

    /// The same as a [`Self::fraction`] for each of `out`, and faster.
    pub fn fill_fractions(&mut self, out: &mut [f32]) {
        self.0.fill_bytes(bytemuck::cast_slice_mut(out));
        out.iter_mut().for_each(|value| *value = fraction_of(value.to_bits()));
    }

    /// Standard normal, by Box and Muller's method.
    pub fn normal(&mut self) -> f32 {
        libm::sqrtf(-2.0 * libm::logf(self.fraction())) * libm::cosf(std::f32::consts::TAU * self.fraction())
    }

    /// Beta with both parameters `alpha`, by Jöhnk's method, which is quick while `alpha` is small.
    pub fn beta(&mut self, alpha: f64) -> f32 {
        loop {
            // Logarithms, since the powers underflow for a tiny `alpha`.
            let [x, y] = [(); 2].map(|()| libm::log(self.fraction().into()) / alpha);
            if libm::exp(x) + libm::exp(y) <= 1.0 {
                return (1.0 / (1.0 + libm::exp(y - x))) as f32;
            }
        }
    }

    /// `count` different numbers below `bound`, in random order, at a cost that does not grow with `bound`.
    pub fn choose(&mut self, count: usize, bound: usize) -> Vec<usize> {
        // A Fisher-Yates shuffle that records only the positions it has disturbed.
        let mut moved = HashMap::with_capacity(count);
        let draw = |position| {
            let picked = position + self.below(bound - position);
            let displaced = moved.get(&position).copied().unwrap_or(position);
            moved.insert(picked, displaced).unwrap_or(picked)
        };
        (0..count).map(draw).collect()
    }
}

fn fraction_of(bits: u32) -> f32 {
    ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32
}
