//! One episode's images as the rows of a matrix, one for each place of the kernel, and the moments of those rows.

use std::{
    cell::RefCell,
    collections::VecDeque,
    ops::Range,
    sync::{Arc, OnceLock},
};

use crate::{
    conv::{Geometry, Offsets, Product},
    cpu::{current_level, for_each_large_part},
};

/// A part is whole images, with about this many patches.
const PART_PATCHES: usize = 1 << 13;
/// Sums are kept in float32 over this many patches, and in float64 beyond.
const PATCHES_AT_ONCE: usize = 128;

pub struct Patches {
    pub geometry: Geometry,
    /// The leading images that the statistics come from.
    measured: usize,
    /// The images, with a border of zeros.
    padded: Vec<f32>,
    stand_ins: OnceLock<Vec<f32>>,
}

impl Patches {
    /// Every inner step brings the same images, so this thread keeps the last few with their moments.
    pub fn of(geometry: Geometry, measured: usize, images: &[f32], kept: usize) -> Arc<Self> {
        thread_local! {
            static RECENT: RefCell<VecDeque<Arc<Patches>>> = RefCell::default();
        }
        let Geometry { height, width, inputs, .. } = geometry;
        let mut padded = vec![0.0; geometry.images * (height + 2) * (width + 2) * inputs];
        for (number, row) in images.chunks(width * inputs).enumerate() {
            let start = ((number + 2 * (number / height) + 1) * (width + 2) + 1) * inputs;
            padded[start..][..row.len()].copy_from_slice(row);
        }
        RECENT.with_borrow_mut(|recent| {
            let same = |own: &&Arc<Self>| (own.geometry, own.measured) == (geometry, measured) && own.padded == padded;
            if let Some(known) = recent.iter().find(same) {
                return known.clone();
            }
            recent.push_front(Arc::new(Self { geometry, measured, padded, stand_ins: OnceLock::new() }));
            recent.truncate(kept);
            recent[0].clone()
        })
    }

    /// The values in one.
    pub fn depth(&self) -> usize {
        9 * self.geometry.inputs
    }

    /// The height and width of the convolution's output.
    pub fn sides(&self) -> [usize; 2] {
        [self.geometry.height, self.geometry.width].map(|side| side.div_ceil(self.geometry.stride))
    }

    pub fn image(&self, number: usize) -> &[f32] {
        let len = self.padded.len() / self.geometry.images;
        &self.padded[number * len..][..len]
    }

    /// Where in its image the patch of this output pixel starts.
    pub fn start(&self, y: usize, x: usize) -> usize {
        (y * (self.geometry.width + 2) + x) * self.geometry.stride * self.geometry.inputs
    }

    /// How far from that start each of its values lies.
    pub fn distances(&self) -> impl Iterator<Item = usize> {
        let (run, row) = (3 * self.geometry.inputs, (self.geometry.width + 2) * self.geometry.inputs);
        (0..3 * run).map(move |index| index / run * row + index % run)
    }

    pub fn images_in_part(&self) -> usize {
        (PART_PATCHES / self.sides().iter().product::<usize>()).max(1)
    }

    pub fn parts(&self, images: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
        let step = self.images_in_part();
        (0..images).step_by(step).map(move |first| first..images.min(first + step))
    }

    /// `2 * depth` rows that have the mean and the covariance of the measured patches, or none if none are measured.
    pub fn stand_ins(&self) -> &[f32] {
        self.stand_ins.get_or_init(|| {
            if self.measured == 0 {
                return Vec::new();
            }
            let (mean, covariance) = self.moments();
            let reach = (self.depth() as f64).sqrt();
            let both = |root: Vec<f64>| {
                [reach, -reach]
                    .map(|by| Vec::from_iter(mean.iter().zip(&root).map(|(mean, own)| (mean + by * own) as f32)))
            };
            square_root(covariance).into_iter().flat_map(both).flatten().collect()
        })
    }

    fn moments(&self) -> (Vec<f64>, Vec<Vec<f64>>) {
        // Measuring from a typical value keeps a large mean from cancelling the covariance.
        let (depth, first) = (self.depth(), self.image(0));
        let origin =
            first.iter().sum::<f32>() / (self.geometry.height * self.geometry.width * self.geometry.inputs) as f32;
        let mut parts = vec![vec![0.0; (depth + 1) * depth]; self.parts(self.measured).len()];
        let level = current_level();
        for_each_large_part(self.parts(self.measured).zip(&mut parts), |(images, sums)| match self.geometry.inputs {
            1 => self.add_products::<3>(level, images, origin, sums),
            2 => self.add_products::<6>(level, images, origin, sums),
            _ => self.add_products::<9>(level, images, origin, sums),
        });
        let count = (self.measured * self.sides().iter().product::<usize>()) as f64;
        let mean = |row: usize, column: usize| parts.iter().map(|sums| sums[row * depth + column]).sum::<f64>() / count;
        let offsets = Vec::from_iter((0..depth).map(|column| mean(depth, column)));
        let row = |row: usize| {
            (0..depth).map(|column| mean(row.max(column), row.min(column)) - offsets[row] * offsets[column]).collect()
        };
        let covariance = (0..depth).map(row).collect();
        (offsets.iter().map(|offset| f64::from(origin) + offset).collect(), covariance)
    }

    /// Adds the lower triangle of the patches' products to the first rows of `sums`, and the patches to its last.
    fn add_products<const RUN: usize>(
        &self,
        level: crate::SimdLevel,
        images: Range<usize>,
        origin: f32,
        sums: &mut [f64],
    ) {
        const PITCH: usize = 32;
        const STRIP: usize = 16;
        let (depth, [height, width], down) = (3 * RUN, self.sides(), (self.geometry.width + 2) * self.geometry.inputs);
        let starts = Vec::from_iter((0..height).flat_map(|y| (0..width).map(move |x| self.start(y, x))));
        let rows = Vec::from_iter((0..=depth).map(|row| Offsets::new(row, row * PITCH)));
        let steps = Vec::from_iter((0..PATCHES_AT_ONCE).map(|patch| Offsets::new(patch * PITCH, patch * PITCH)));
        let (mut patches, mut products) = (vec![[1.0; PITCH]; PATCHES_AT_ONCE], [0.0; PITCH * PITCH]);
        for number in images {
            let image = Vec::from_iter(self.image(number).iter().map(|value| value - origin));
            for starts in starts.chunks(PATCHES_AT_ONCE) {
                for (patch, start) in patches.iter_mut().zip(starts) {
                    (0..3).for_each(|y| patch[y * RUN..][..RUN].copy_from_slice(&image[start + y * down..][..RUN]));
                }
                for column in (0..depth).step_by(STRIP) {
                    let matrices = (patches.as_flattened(), &patches.as_flattened()[column..], &mut products[column..]);
                    // SAFETY: a patch and a row of products are two strips wide, and there are that many of each.
                    level.dispatch(unsafe {
                        Product::new(matrices, &rows[column..], &steps[..starts.len()], STRIP, false)
                    });
                }
                for (sums, products) in sums.chunks_mut(depth).zip(products.chunks(PITCH)) {
                    sums.iter_mut().zip(products).for_each(|(sum, &product)| *sum += f64::from(product));
                }
            }
        }
    }
}

/// Vectors whose outer products add up to `matrix`, by Cholesky's method. It pivots, since grey images in three
/// channels make the matrix singular.
fn square_root(mut matrix: Vec<Vec<f64>>) -> Vec<Vec<f64>> {
    /// What is left below this share of the largest variance is float32's rounding.
    const FLOOR: f64 = 1e-7;
    let size = matrix.len();
    let least = FLOOR * (0..size).map(|at| matrix[at][at]).fold(0.0, f64::max);
    let mut next = || {
        let pivot = (0..size).max_by(|&a, &b| matrix[a][a].total_cmp(&matrix[b][b])).expect("it has rows");
        let variance = matrix[pivot][pivot];
        let scale = if variance <= least { 0.0 } else { variance.sqrt().recip() };
        let root = Vec::from_iter(matrix[pivot].iter().map(|value| value * scale));
        for (row, own) in matrix.iter_mut().zip(&root) {
            row.iter_mut().zip(&root).for_each(|(value, other)| *value -= own * other);
        }
        root
    };
    (0..size).map(|_| next()).collect()
}
