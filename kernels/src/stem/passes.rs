//! One episode's passes of the first block. The convolution's output exists only a few windows at a time, in the cache.

// Loops over the pixels of a window unroll, so the arrays become registers.
#![allow(clippy::needless_range_loop)]

use pulp::{Simd, WithSimd};

use super::{PROBE, patches::Patches};
use crate::{
    buffer::Scratch,
    conv::{Offsets, Product},
    cpu::{current_level, for_each_large_part},
    parts::summed,
    simd::{Lanes, SimdLevel, Vector},
};

/// The values of the convolution that exist at a time.
const VALUES_AT_ONCE: usize = 3072;

/// How the patches of an image are taken: window after window, a few at a time.
///
/// A window's winner is the number of its largest pixel, from 1, or 0 where ReLU is off. With no pooling only its sign
/// counts, so the block's own output serves.
pub struct Layout {
    /// The pixels in a window: 4, or 1 for no pooling.
    window: usize,
    channels: usize,
    /// From one pixel of the convolution to the next: whole registers, so that its product needs no mask.
    pitch: usize,
    /// Each patch's start in the image, and its place among those taken with it.
    patches: Vec<Offsets>,
    at_once: usize,
    /// Each value's distance in a patch, and its row of the weights.
    taps: Vec<Offsets>,
}

enum Winners<'a> {
    ToFind(&'a mut [f32]),
    Known(&'a [f32]),
}

impl Layout {
    pub fn new(patches: &Patches, side: usize) -> Self {
        let (channels, [rows, columns]) = (patches.geometry.outputs, patches.sides().map(|own| own / side));
        let (at_once, mut places) = ((VALUES_AT_ONCE / channels).next_multiple_of(12).max(48), Vec::new());
        for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
            places.extend((0..side * side).map(|at| patches.start(row * side + at / side, column * side + at % side)));
        }
        let pitch = channels.next_multiple_of(8);
        let places = places.into_iter().zip((0..at_once).cycle());
        Self {
            window: side * side,
            channels,
            pitch,
            patches: places.map(|(start, place)| Offsets::new(start, place * pitch)).collect(),
            at_once,
            taps: patches.distances().enumerate().map(|(row, distance)| Offsets::new(distance, row * pitch)).collect(),
        }
    }

    /// Of one image's output.
    fn pooled_len(&self) -> usize {
        self.patches.len() / self.window * self.channels
    }

    fn pooled_at_once(&self) -> usize {
        self.at_once / self.window * self.channels
    }

    /// The block's output from its `table`, and the winners if it pools.
    pub fn choose(&self, patches: &Patches, table: &[f32], output: &mut [f32], winners: &mut [f32]) {
        let len = patches.images_in_part() * self.pooled_len();
        let mut winners = winners.chunks_mut(len);
        let parts = patches.parts(patches.geometry.images).map(|_| Winners::ToFind(winners.next().unwrap_or_default()));
        self.forward(patches, table, output, parts);
    }

    /// What the output would be with another `table` but the same `winners`, which is linear in that table.
    pub fn gather(&self, patches: &Patches, table: &[f32], output: &mut [f32], winners: &[f32]) {
        let len = patches.images_in_part() * self.pooled_len();
        self.forward(patches, table, output, winners.chunks(len).map(Winners::Known));
    }

    fn forward<'a>(
        &self,
        patches: &Patches,
        table: &[f32],
        output: &mut [f32],
        winners: impl ExactSizeIterator<Item = Winners<'a>> + Send,
    ) {
        let (level, (probed, bias)) = (current_level(), table.split_at(self.taps.len() * self.channels));
        let mut weights = Scratch::new(self.taps.len() * self.pitch);
        weights.fill(0.0);
        for (weights, probed) in weights.chunks_mut(self.pitch).zip(probed.chunks(self.channels)) {
            weights
                .iter_mut()
                .zip(probed)
                .zip(bias)
                .for_each(|((weight, probed), bias)| *weight = (probed - bias) / PROBE);
        }
        let outputs = output.chunks_mut(patches.images_in_part() * self.pooled_len());
        let parts = patches.parts(patches.geometry.images).zip(outputs).zip(winners);
        for_each_large_part(parts, |((images, output), mut winners)| {
            let (mut values, mut done) = (Scratch::new(self.at_once * self.pitch), 0);
            for image in images.map(|number| patches.image(number)) {
                for rows in self.patches.chunks(self.at_once) {
                    // SAFETY: the patches lie in the image, and there is a row of weights for each tap.
                    level.dispatch(unsafe {
                        Product::new((image, &weights, &mut values), rows, &self.taps, self.pitch, false)
                    });
                    let own = done..done + rows.len() / self.window * self.channels;
                    let (values, output) = (&values[..rows.len() * self.pitch], &mut output[own.clone()]);
                    done = own.end;
                    match &mut winners {
                        Winners::ToFind(winners) => self.run(
                            level,
                            Choose { values, bias, output, winners: winners.get_mut(own).unwrap_or_default() },
                        ),
                        Winners::Known(winners) => {
                            self.run(level, Gather { values, bias, output, winners: &winners[own] })
                        }
                    }
                }
            }
        });
    }

    /// The transpose of [`Self::gather`]: the gradient of the `table` from that of the output.
    pub fn scatter(&self, patches: &Patches, incoming: &[f32], winners: &[f32], table: &mut [f32]) {
        let (level, mut gradients) = (current_level(), Scratch::new((self.taps.len() + 1) * self.pitch));
        summed(patches.parts(patches.geometry.images), &mut gradients, |images, gradients| {
            let (mut values, mut sums) = (Scratch::new(self.at_once * self.pitch), Scratch::new(self.channels));
            gradients.fill(0.0);
            values.fill(0.0);
            let (weights, bias) = gradients.split_at_mut(self.taps.len() * self.pitch);
            for number in images {
                let own = number * self.pooled_len()..(number + 1) * self.pooled_len();
                let [incoming, winners] = [incoming, winners].map(|all| all[own.clone()].chunks(self.pooled_at_once()));
                for ((steps, incoming), winners) in self.patches.chunks(self.at_once).zip(incoming).zip(winners) {
                    self.run(level, Scatter { values: &mut values, sums: &mut sums, incoming, winners });
                    bias.iter_mut().zip(&*sums).for_each(|(bias, sum)| *bias += sum);
                    let matrices = (patches.image(number), &*values, &mut *weights);
                    // SAFETY: as in the forward product, with its rows and steps exchanged.
                    level.dispatch(unsafe { Product::new(matrices, &self.taps, steps, self.pitch, true) });
                }
            }
        });
        let (probed, bias) = table.split_at_mut(self.taps.len() * self.channels);
        bias.copy_from_slice(&gradients[self.taps.len() * self.pitch..][..self.channels]);
        for (probed, weights) in probed.chunks_mut(self.channels).zip(gradients.chunks(self.pitch)) {
            for ((probed, weight), bias) in probed.iter_mut().zip(weights).zip(&mut *bias) {
                *probed = weight / PROBE;
                *bias -= *probed;
            }
        }
    }

    fn run(&self, level: SimdLevel, pass: impl Pass) {
        level.dispatch(Across(self, pass));
    }
}

/// What is done with one register of channels of some windows of `K` pixels.
trait Pass {
    fn run<S: Simd, const K: usize>(&mut self, lanes: Lanes<S>, channel: usize, pitches: [usize; 2]);
}

struct Across<'a, P>(&'a Layout, P);

impl<P: Pass> WithSimd for Across<'_, P> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(&Layout { window, channels, pitch, .. }, mut pass) = self;
        Lanes::overlapping(
            simd,
            channels,
            #[inline(always)]
            |lanes, channel| match window {
                1 => pass.run::<S, 1>(lanes, channel, [channels, pitch]),
                _ => pass.run::<S, 4>(lanes, channel, [channels, pitch]),
            },
        );
    }
}

struct Choose<'a> {
    values: &'a [f32],
    bias: &'a [f32],
    output: &'a mut [f32],
    winners: &'a mut [f32],
}

impl Pass for Choose<'_> {
    #[inline(always)]
    fn run<S: Simd, const K: usize>(&mut self, lanes: Lanes<S>, channel: usize, [channels, pitch]: [usize; 2]) {
        let bias = lanes.load(self.bias, channel);
        let (zero, mut at, mut from) = (bias.filled(0.0), 0, channel);
        while at < self.output.len() {
            let (mut best, mut winner) = (lanes.load(self.values, from), zero.filled(1.0));
            for i in 1..K {
                let value = lanes.load(self.values, from + i * pitch);
                (winner, best) = (value.if_at_most(best, winner, zero.filled(i as f32 + 1.0)), best.max(value));
            }
            let best = best + bias;
            lanes.store(self.output, at + channel, best.if_at_most(zero, zero, best));
            if K > 1 {
                lanes.store(self.winners, at + channel, best.if_at_most(zero, zero, winner));
            }
            (at, from) = (at + channels, from + K * pitch);
        }
    }
}

struct Gather<'a> {
    values: &'a [f32],
    bias: &'a [f32],
    output: &'a mut [f32],
    winners: &'a [f32],
}

impl Pass for Gather<'_> {
    #[inline(always)]
    fn run<S: Simd, const K: usize>(&mut self, lanes: Lanes<S>, channel: usize, [channels, pitch]: [usize; 2]) {
        let (bias, mut at, mut from) = (lanes.load(self.bias, channel), 0, channel);
        while at < self.output.len() {
            let (winner, mut picked) = (lanes.load(self.winners, at + channel), lanes.load(self.values, from));
            for i in 1..K {
                picked =
                    winner.if_equal(bias.filled(i as f32 + 1.0), lanes.load(self.values, from + i * pitch), picked);
            }
            lanes.store(self.output, at + channel, winner.if_equal(bias.filled(0.0), bias.filled(0.0), picked + bias));
            (at, from) = (at + channels, from + K * pitch);
        }
    }
}

struct Scatter<'a> {
    values: &'a mut [f32],
    sums: &'a mut [f32],
    incoming: &'a [f32],
    winners: &'a [f32],
}

impl Pass for Scatter<'_> {
    #[inline(always)]
    fn run<S: Simd, const K: usize>(&mut self, lanes: Lanes<S>, channel: usize, [channels, pitch]: [usize; 2]) {
        let zero = Vector::splat(lanes.simd, 0.0);
        let (mut sum, mut at, mut from) = (zero, 0, channel);
        while at < self.incoming.len() {
            let (winner, incoming) = (lanes.load(self.winners, at + channel), lanes.load(self.incoming, at + channel));
            let passed = winner.if_equal(zero, zero, incoming);
            for i in 0..K {
                lanes.store(
                    self.values,
                    from + i * pitch,
                    if K == 1 { passed } else { winner.if_equal(zero.filled(i as f32 + 1.0), incoming, zero) },
                );
            }
            sum = sum + passed;
            (at, from) = (at + channels, from + K * pitch);
        }
        lanes.store(self.sums, channel, sum);
    }
}
