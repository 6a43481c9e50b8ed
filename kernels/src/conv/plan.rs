//! The tables of offsets that turn a convolution into matrix products, with no copy of the images.
//!
//! Pixels fall into a few classes by which of the kernel's taps reach them: the interior, each edge and each corner,
//! and for the input gradient of a strided convolution each parity too. Within a class a tap reads at a fixed distance
//! from its pixel, so the class is one gathered matrix product, and no arithmetic is spent on padding.

use std::{cell::RefCell, collections::HashMap, hash::Hash, sync::Arc};

use super::{packed, product::Offsets};

/// Images are taken in batches of about this many output pixels, which keeps a batch in the second-level cache.
const BATCH_PIXELS: usize = 1024;

/// The shape of one episode's convolution.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Geometry {
    pub images: usize,
    pub height: usize,
    pub width: usize,
    pub inputs: usize,
    pub outputs: usize,
    pub side: usize,
    pub stride: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Each output pixel gathers from the input.
    Forward,
    /// Each input pixel gathers from the output, through the transpose of each tap.
    Backward,
}

/// How to fill a batch of target maps from a batch of source maps.
pub struct Plan {
    /// Images in a full batch.
    pub batch: usize,
    /// Floats in one source map, and in one target map.
    pub source_len: usize,
    pub target_len: usize,
    /// Channels of the source, and of the target.
    pub depth: usize,
    pub width: usize,
    pub classes: Vec<Class>,
}

pub struct Class {
    /// Image after image: where each pixel starts to gather in the source, and where it lies in the target.
    pixels: Vec<Offsets>,
    pixels_per_image: usize,
    /// For each tap and source channel: how far from that start it reads, and its row of the packed kernel.
    pub taps: Vec<Offsets>,
}

impl Class {
    /// The pixels of a batch of `images`.
    pub fn pixels(&self, images: usize) -> &[Offsets] {
        &self.pixels[..images * self.pixels_per_image]
    }
}

/// Coordinates along one axis that the same taps reach.
struct AxisClass {
    /// A tap, and its source coordinate less the lowest of them.
    taps: Vec<(usize, usize)>,
    /// A target coordinate, and the lowest source coordinate that it gathers from.
    members: Vec<(usize, usize)>,
}

impl Plan {
    /// The plan for `geometry`, kept for the next call from this thread. The kernel's rows are a `line` apart.
    pub fn cached(geometry: Geometry, direction: Direction, line: usize) -> Arc<Self> {
        thread_local! {
            static PLANS: Kept<(Geometry, Direction, usize), Plan> = RefCell::default();
        }
        PLANS.with(|plans| kept(plans, (geometry, direction, line), || Self::new(geometry, direction, line)))
    }

    fn new(g: Geometry, direction: Direction, line: usize) -> Self {
        let input = (g.height, g.width, g.inputs);
        let output = (g.height.div_ceil(g.stride), g.width.div_ceil(g.stride), g.outputs);
        let batch = (BATCH_PIXELS / (output.0 * output.1)).clamp(1, g.images);
        let ((source_height, source_width, depth), (height, width, channels)) = match direction {
            Direction::Forward => (input, output),
            Direction::Backward => (output, input),
        };
        let (source_len, target_len) = (source_height * source_width * depth, height * width * channels);

        let rows = axis_classes(g, direction, source_height, height);
        let columns = axis_classes(g, direction, source_width, width);
        let mut classes = Vec::new();
        for (row, column) in pairs(&rows, &columns) {
            let mut pixels = Vec::new();
            for image in 0..batch {
                pixels.extend(pairs(&row.members, &column.members).map(|(&(y, top), &(x, left))| {
                    let start = image * source_len + (top * source_width + left) * depth;
                    Offsets::new(start, image * target_len + (y * width + x) * channels)
                }));
            }
            let mut taps = Vec::new();
            for (&(tap_y, down), &(tap_x, right)) in pairs(&row.taps, &column.taps) {
                let (distance, tap) = ((down * source_width + right) * depth, tap_y * g.side + tap_x);
                let tap = if direction == Direction::Forward { tap } else { g.side * g.side - 1 - tap };
                taps.extend(
                    (0..depth).map(|c| Offsets::new(distance + c, tap * packed::len(depth, channels) + c * line)),
                );
            }
            classes.push(Class { pixels, pixels_per_image: row.members.len() * column.members.len(), taps });
        }
        Self { batch, source_len, target_len, depth, width: channels, classes }
    }
}

/// For the weight gradient: the pixels that each tap joins in a batch.
pub struct Joins {
    /// Images in a full batch.
    pub batch: usize,
    /// For each tap, image after image: where an input pixel lies, and the line of its output pixel.
    pub taps: Vec<Vec<Offsets>>,
}

impl Joins {
    /// The output's pixels are a `line` apart.
    pub fn cached(geometry: Geometry, line: usize) -> Arc<Self> {
        thread_local! {
            static JOINS: Kept<(Geometry, usize), Joins> = RefCell::default();
        }
        JOINS.with(|joins| kept(joins, (geometry, line), || Self::new(geometry, line)))
    }

    fn new(g: Geometry, line: usize) -> Self {
        /// Of the output, in a batch.
        const PIXELS: usize = 256;
        let [height, width] = [g.height, g.width].map(|side| side.div_ceil(g.stride));
        let batch = g.images.div_ceil(g.images.div_ceil((PIXELS / (height * width)).max(1)));
        let along = |inputs: usize, tap: usize| {
            let input = |output: usize| (output * g.stride + tap).checked_sub(g.side / 2).filter(|&at| at < inputs);
            Vec::from_iter((0..inputs.div_ceil(g.stride)).filter_map(|output| Some((input(output)?, output))))
        };
        let of_tap = |tap: usize| {
            let (rows, columns) = (along(g.height, tap / g.side), along(g.width, tap % g.side));
            let join = |image: usize, (&(top, y), &(left, x)): (&(usize, usize), &(usize, usize))| {
                Offsets::new(
                    ((image * g.height + top) * g.width + left) * g.inputs,
                    ((image * height + y) * width + x) * line,
                )
            };
            (0..batch).flat_map(|image| pairs(&rows, &columns).map(move |pair| join(image, pair))).collect()
        };
        Self { batch, taps: (0..g.side * g.side).map(of_tap).collect() }
    }
}

type Kept<K, V> = RefCell<HashMap<K, Arc<V>>>;

fn kept<K: Hash + Eq, V>(all: &Kept<K, V>, key: K, make: impl FnOnce() -> V) -> Arc<V> {
    const MOST: usize = 128;
    let mut all = all.borrow_mut();
    if all.len() > MOST {
        all.clear();
    }
    all.entry(key).or_insert_with(|| Arc::new(make())).clone()
}

fn pairs<'a, T>(rows: &'a [T], columns: &'a [T]) -> impl Iterator<Item = (&'a T, &'a T)> {
    rows.iter().flat_map(move |row| columns.iter().map(move |column| (row, column)))
}

fn axis_classes(g: Geometry, direction: Direction, sources: usize, targets: usize) -> Vec<AxisClass> {
    let padding = g.side / 2;
    let source = |target: usize, tap: usize| {
        let source = match direction {
            Direction::Forward => (target * g.stride + tap).checked_sub(padding),
            Direction::Backward => {
                (target + padding).checked_sub(tap).filter(|at| at % g.stride == 0).map(|at| at / g.stride)
            }
        };
        source.filter(|&source| source < sources)
    };
    let mut classes: Vec<AxisClass> = Vec::new();
    for target in 0..targets {
        let reached: Vec<_> = (0..g.side).filter_map(|tap| Some((tap, source(target, tap)?))).collect();
        let lowest = reached.iter().map(|&(_, source)| source).min().unwrap_or(0);
        let taps: Vec<_> = reached.into_iter().map(|(tap, source)| (tap, source - lowest)).collect();
        match classes.iter_mut().find(|class| class.taps == taps) {
            Some(class) => class.members.push((target, lowest)),
            None => classes.push(AxisClass { taps, members: vec![(target, lowest)] }),
        }
    }
    classes
}
