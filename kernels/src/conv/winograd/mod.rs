//! The three kernels of a 3x3 convolution at stride 1, with up to a fifth of the multiplications.
//!
//! Taken to `N x N` points, an input tile, the kernel and an output tile meet in one matrix product for each point.
//! The convolution brings the output's points back to pixels, and the weight gradient brings back the kernel's.

mod matrices;
mod transform;

use std::ops::Range;

use super::{
    Operand,
    packed::{self, STRIP},
    plan::{Direction, Geometry},
    product::{Offsets, Product},
};
use crate::{
    buffer::Scratch,
    cpu::{current_level, for_each_large_part},
    parts::summed,
};
use matrices::{OfInput, OfKernel, OfOutput};
use transform::{Canvas, Points, Tiling};

/// The most tiles in a batch of a convolution, and of a weight gradient, whose sums are read and written once a batch.
const TILES_AT_ONCE: [usize; 2] = [48, 96];

/// The points along a tile's side that cost least, unless the direct kernels cost less.
///
/// Unless it `trains`, the choice is made for a fixed number of images, so that no image's bits depend on its company.
/// That number is smaller for a large kernel, whose points would cost a lone image more than its products.
pub fn best_points(g: Geometry, trains: bool) -> Option<usize> {
    // In multiplications: taking one channel of one point there or back, and the same for one weight.
    const PER_CHANNEL: usize = 10;
    const PER_WEIGHT: usize = 14;
    let (weights, reached) = (g.inputs * g.outputs, |side: usize| 3 * side - 2);
    let images = if trains { g.images } else { ((1 << 17) / weights).clamp(1, 16) };
    let direct = images * reached(g.height) * reached(g.width) * weights;
    let cost = |points: usize| {
        let tiles = images * g.height.div_ceil(points - 2) * g.width.div_ceil(points - 2);
        points * points * (tiles * (weights + PER_CHANNEL * (g.inputs + g.outputs)) + PER_WEIGHT * weights)
    };
    (4..=matrices::MOST)
        .min_by_key(|&points| cost(points))
        .filter(|&points| (g.side, g.stride) == (3, 1) && cost(points) < direct)
}

/// As [`super::direct::partial`].
pub fn partial(points: usize, operand: Operand, geometry: Geometry, a: &[f32], b: &[f32], result: &mut [f32]) {
    macro_rules! by_points {
        ($($N:literal)*) => {
            match (points, operand) {
                $(($N, Operand::Output) => convolve::<$N>(geometry, Direction::Forward, a, b, result),
                ($N, Operand::Input) => convolve::<$N>(geometry, Direction::Backward, b, a, result),
                ($N, Operand::Kernel) => weight_gradient::<$N>(geometry, a, b, result),)*
                _ => unreachable!("a tile has 4 to 8 points"),
            }
        };
    }
    by_points!(4 5 6 7 8)
}

/// The tiles of an episode, in batches whose points stay in the cache.
struct Batches<const N: usize> {
    input: Tiling,
    output: Tiling,
    tiles: usize,
    size: usize,
}

impl<const N: usize> Batches<N> {
    fn new(g: Geometry, [channels, outputs]: [usize; 2], most: usize) -> Self {
        let input = Tiling { height: g.height, width: g.width, channels, step: N - 2, margin: 1 };
        let tiles = g.images * input.tiles_an_image();
        let size = tiles.div_ceil(tiles.div_ceil(most)).next_multiple_of(6).min(tiles);
        Self { input, output: Tiling { channels: outputs, margin: 0, ..input }, tiles, size }
    }

    fn of(&self, tiles: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        tiles.clone().step_by(self.size).map(move |first| first..tiles.end.min(first + self.size))
    }

    /// Each of this many batches.
    fn parts(&self, batches: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
        let (tiles, step) = (self.tiles, batches * self.size);
        (0..tiles).step_by(step).map(move |first| first..tiles.min(first + step))
    }

    fn room(&self, tiling: Tiling) -> Room {
        Room::new(N * N, self.size, tiling.channels)
    }

    /// The offsets of each tile in the points of the input and of the output.
    fn offsets(&self) -> Vec<Offsets> {
        (0..self.size)
            .map(|tile| Offsets::new(tile * tile_pitch(self.input.channels), tile * tile_pitch(self.output.channels)))
            .collect()
    }
}

/// For the points of some tiles.
struct Room {
    values: Scratch,
    pitch: usize,
    channels: usize,
}

/// Whole registers, so that no product needs a mask, and for wide maps an odd number of cache lines.
fn tile_pitch(channels: usize) -> usize {
    if channels < 8 * STRIP { channels.next_multiple_of(8) } else { (channels.div_ceil(STRIP) | 1) * STRIP }
}

impl Room {
    fn new(points: usize, tiles: usize, channels: usize) -> Self {
        // An odd number of cache lines apart, the points fall into different sets.
        let pitch = ((tiles * tile_pitch(channels)).div_ceil(STRIP) | 1) * STRIP;
        Self { values: Scratch::new(points * pitch), pitch, channels }
    }

    fn points(&mut self) -> Points<'_> {
        self.points_from(0, self.channels)
    }

    /// Those from the `first` on, for tiles of no more `channels` than it was made for.
    fn points_from(&mut self, first: usize, channels: usize) -> Points<'_> {
        Points {
            values: &mut self.values[first * self.pitch..],
            point_pitch: self.pitch,
            tile_pitch: tile_pitch(channels),
        }
    }
}

/// A kernel is one tile, whose channels are all the weights of a tap.
fn kernel_tiling(channels: usize) -> Tiling {
    Tiling { height: 3, width: 3, channels, step: 3, margin: 0 }
}

fn convolve<const N: usize>(g: Geometry, direction: Direction, source: &[f32], kernel: &[f32], target: &mut [f32]) {
    let [depth, width] = if direction == Direction::Forward { [g.inputs, g.outputs] } else { [g.outputs, g.inputs] };
    let (level, batches, each) =
        (current_level(), Batches::<N>::new(g, [depth, width], TILES_AT_ONCE[0]), packed::len(depth, width));
    let mut weights = Room::new(N * N, 1, each);
    kernel_tiling(each).spread::<OfKernel<N>>(
        level,
        &packed::kernel(g, direction, kernel),
        0..1,
        &mut weights.points(),
    );
    let (rows, steps) = (batches.offsets(), Vec::from_iter((0..depth).map(|at| Offsets::new(at, at * STRIP))));

    let target = &Canvas::new(target);
    for_each_large_part(batches.parts(1), |tiles| {
        // Each point's product takes the place of the point before it, which is still in the cache.
        let mut room = Room::new(N * N + 1, batches.size, depth.max(width));
        batches.input.spread::<OfInput<N>>(level, source, tiles.clone(), &mut room.points_from(1, depth));
        for (point, b) in weights.values.chunks(weights.pitch).enumerate() {
            let (c, a) = room.values[point * room.pitch..].split_at_mut(room.pitch);
            // SAFETY: each point has a row for every tile of a batch, and a packed matrix of weights.
            level.dispatch(unsafe {
                Product::new((a, b, c), &rows[..tiles.len()], &steps, width.next_multiple_of(8), false).packed(depth)
            });
        }
        // SAFETY: each part has its own tiles, and those of the output do not overlap.
        unsafe { batches.output.gather::<OfOutput<N>>(level, *target, tiles, &mut room.points_from(0, width)) };
    });
}

fn weight_gradient<const N: usize>(g: Geometry, output: &[f32], input: &[f32], kernel: &mut [f32]) {
    // Each part brings a kernel of its own back from its points, so it should cover this many batches at least.
    const BATCHES_IN_A_PART: usize = 4;
    const MOST_PARTS: usize = 16;
    let (level, batches, each) =
        (current_level(), Batches::<N>::new(g, [g.inputs, g.outputs], TILES_AT_ONCE[1]), g.inputs * g.outputs);
    let (rows, steps) = (Vec::from_iter((0..g.inputs).map(|at| Offsets::new(at, at * g.outputs))), batches.offsets());

    let parts = batches.parts(batches.tiles.div_ceil(batches.size * MOST_PARTS).max(BATCHES_IN_A_PART));
    summed(parts, kernel, |part, kernel| {
        let (mut from, mut to, mut sums) =
            (batches.room(batches.input), batches.room(batches.output), Room::new(N * N, 1, each));
        for tiles in batches.of(part.clone()) {
            batches.input.spread::<OfInput<N>>(level, input, tiles.clone(), &mut from.points());
            batches.output.spread::<OfOutput<N>>(level, output, tiles.clone(), &mut to.points());
            let operands = from.values.chunks(from.pitch).zip(to.values.chunks(to.pitch));
            for ((a, b), c) in operands.zip(sums.values.chunks_mut(sums.pitch)) {
                let (steps, later) = (&steps[..tiles.len()], tiles.start > part.start);
                // SAFETY: each point has a row for every tile of a batch, and a matrix of sums.
                level.dispatch(unsafe { Product::new((a, b, c), &rows, steps, g.outputs, later) });
            }
        }
        // SAFETY: this part's kernel is its own.
        unsafe { kernel_tiling(each).gather::<OfKernel<N>>(level, Canvas::new(kernel), 0..1, &mut sums.points()) };
    });
}
