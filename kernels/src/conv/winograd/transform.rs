//! Taking tiles of pixels to their points, and back.

// Loops over constants unroll, so the arrays become registers.
#![allow(clippy::needless_range_loop)]

use std::{marker::PhantomData, ops::Range};

use pulp::{Simd, WithSimd};

use super::matrices::{MOST, Matrix};
use crate::simd::{Lanes, SimdLevel, Vector, prefetch};

/// How maps are covered by tiles, which are numbered image after image.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    /// From one tile to the next.
    pub step: usize,
    /// How far the first tile starts outside the map.
    pub margin: usize,
}

/// A matrix `[tiles, channels]` for each point.
pub struct Points<'a> {
    pub values: &'a mut [f32],
    pub point_pitch: usize,
    pub tile_pitch: usize,
}

/// Maps that several threads fill, each with tiles of its own.
#[derive(Clone, Copy)]
pub struct Canvas<'a>(*mut f32, usize, PhantomData<&'a mut [f32]>);

// SAFETY: only `Tiling::gather` writes through it, whose callers keep to different pixels.
unsafe impl Sync for Canvas<'_> {}

impl<'a> Canvas<'a> {
    pub fn new(maps: &'a mut [f32]) -> Self {
        Self(maps.as_mut_ptr(), maps.len(), PhantomData)
    }
}

impl Tiling {
    pub fn tiles_an_image(self) -> usize {
        self.height.div_ceil(self.step) * self.width.div_ceil(self.step)
    }

    /// What lies outside the maps counts as 0.
    pub fn spread<M: Matrix>(self, level: SimdLevel, maps: &[f32], tiles: Range<usize>, points: &mut Points) {
        self.check::<M>(maps.len(), &tiles, points);
        let maps = maps.as_ptr().cast_mut();
        level.dispatch(Transform::<M, true> { tiling: self, maps, tiles, points, matrix: PhantomData });
    }

    /// # Safety
    /// No other thread is gathering any of these tiles, and tiles do not overlap.
    pub unsafe fn gather<M: Matrix>(self, level: SimdLevel, maps: Canvas, tiles: Range<usize>, points: &mut Points) {
        self.check::<M>(maps.1, &tiles, points);
        level.dispatch(Transform::<M, false> { tiling: self, maps: maps.0, tiles, points, matrix: PhantomData });
    }

    fn check<M: Matrix>(self, len: usize, tiles: &Range<usize>, points: &Points) {
        assert!(tiles.end.div_ceil(self.tiles_an_image()) * self.height * self.width * self.channels <= len);
        let last = (M::POINTS * M::POINTS - 1) * points.point_pitch + (tiles.len() - 1) * points.tile_pitch;
        assert!(last + self.channels <= points.values.len());
    }
}

struct Transform<'a, 'b, M, const SPREADS: bool> {
    tiling: Tiling,
    maps: *mut f32,
    tiles: Range<usize>,
    points: &'a mut Points<'b>,
    matrix: PhantomData<M>,
}

impl<M: Matrix, const SPREADS: bool> WithSimd for Transform<'_, '_, M, SPREADS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Tiling { height, width, channels, step, margin } = self.tiling;
        let (across, each, pitch) = (width.div_ceil(step), self.tiling.tiles_an_image(), self.points.point_pitch);
        // It stands for every pixel outside the maps: as zeros to read, or as a place to write.
        let is_covered = margin == 0 && height % step == 0 && width % step == 0;
        let mut outside = vec![0.0; if is_covered { 0 } else { channels }];
        let (outside, zero) = (outside.as_mut_ptr(), Vector::splat(simd, 0.0));
        let mut half = [[zero; MOST]; MOST];

        for (position, tile) in self.tiles.enumerate() {
            let (image, top, left) = (tile / each, tile % each / across * step, tile % each % across * step);
            // A tile reads too many rows at once for the processor to foresee, so each fetches its share of the next band.
            let (band, share) = ((image * height + height.min(top + M::SIDE - margin)) * width, step.min(width - left));
            if each > 1 {
                prefetch(self.maps.wrapping_add((band + left * step) * channels), step * share * channels);
            }
            let mut pixels = [[outside; MOST]; MOST];
            for down in 0..M::SIDE {
                let y = (top + down).wrapping_sub(margin);
                for right in 0..M::SIDE {
                    let x = (left + right).wrapping_sub(margin);
                    if y < height && x < width {
                        pixels[down][right] = self.maps.wrapping_add(((image * height + y) * width + x) * channels);
                    }
                }
            }
            let points = self.points.values.as_mut_ptr().wrapping_add(position * self.points.tile_pitch);
            let (from, to) = if SPREADS { (M::SIDE, M::POINTS) } else { (M::POINTS, M::SIDE) };
            Lanes::overlapping(
                simd,
                channels,
                #[inline(always)]
                |lanes, channel| {
                    let place = |of_pixel: bool, row: usize, column: usize| match of_pixel {
                        true => pixels[row][column].wrapping_add(channel),
                        false => points.wrapping_add((row * M::POINTS + column) * pitch + channel),
                    };
                    for row in 0..from {
                        let mut line = [zero; MOST];
                        for column in 0..from {
                            // SAFETY: `Tiling::check` found every pixel and every point of these tiles in its buffer.
                            line[column] = unsafe { lanes.read(place(SPREADS, row, column)) };
                        }
                        let line = if SPREADS { M::spread(line) } else { M::gather(line) };
                        for column in 0..to {
                            half[column][row] = line[column];
                        }
                    }
                    for column in 0..to {
                        let line = if SPREADS { M::spread(half[column]) } else { M::gather(half[column]) };
                        for row in 0..to {
                            // SAFETY: the same, and pixels are written only through a `Canvas`.
                            unsafe { lanes.write(place(!SPREADS, row, column), line[row]) };
                        }
                    }
                },
            );
        }
    }
}
