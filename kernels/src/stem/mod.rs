//! A network's first block on a CPU, whose large maps are never stored.
//!
//! Before its activation, the block is an affine function of a patch of 9 to 27 values. Its statistics depend on the
//! patches only through their mean and covariance, so a few stand-in rows that have those give the same function. The
//! ordinary convolution and batch norm of those rows, and of one probe along each axis, yield it as a small table, with
//! all its derivatives.
//!
//! What is left is to apply the table and pick the winners. With the winners fixed that is linear, so its derivatives of
//! every order are itself and its transpose.

mod passes;
mod patches;

use std::sync::{Arc, Mutex, PoisonError};

use tch::Tensor;

use crate::{
    Activation, Moments, Statistics,
    autograd::record_linear,
    batch_norm,
    buffer::{all_cpu_floats, filled, sides, values},
    conv::Geometry,
    conv2d,
    norm::bessel,
};
use passes::Layout;
use patches::Patches;

/// A probe's length. A weight is read off as a difference from the bias, which a long probe keeps from drowning it.
const PROBE: f32 = 1024.0;
/// Smaller maps cost less than the table does.
const LEAST_PIXELS: usize = 64;

/// [`batch_norm`] of [`conv2d`], which is faster and smaller where `images` are a network's input.
pub fn conv_block(
    images: &Tensor,
    (kernel, stride): (&Tensor, usize),
    (scale, shift): (&Tensor, &Tensor),
    statistics: Statistics,
    activation: Activation,
) -> (Tensor, Option<Moments>) {
    let (geometry, episodes) = (Geometry::of(images, kernel, stride), sides(images)[0]);
    let [height, width] = [geometry.height, geometry.width].map(|side| side.div_ceil(stride));
    let is_first =
        geometry.side == 3 && geometry.inputs <= 3 && !images.requires_grad() && all_cpu_floats(&[images, kernel]);
    if !is_first || activation == Activation::None || height * width < LEAST_PIXELS || height.min(width) < 2 {
        return batch_norm(&conv2d(images, kernel, stride), scale, shift, statistics, activation);
    }

    let measured = if let Statistics::OfFirst(count) = statistics { count } else { 0 };
    assert!(measured <= geometry.images, "statistics of {measured} of {} images", geometry.images);
    let images = images.contiguous();
    let own = |images| Patches::of(geometry, measured, images, episodes);
    let patches = Vec::from_iter(values(&images).chunks(images.numel() / episodes).map(own));
    let (table, moments) = table(&patches, kernel, (scale, shift), statistics);

    let side = if activation == Activation::ReluPool { 2 } else { 1 };
    let shape = [episodes, geometry.images, height / side, width / side, geometry.outputs].map(|side| side as i64);
    let (layout, mut winners) = (Layout::new(&patches[0], side), None);
    let output = filled(&shape, |output| {
        let each = output.len() / episodes;
        let mut choose = |winners: &mut [f32]| {
            let mut winners = winners.chunks_mut(each);
            for (episode, output) in output.chunks_mut(each).enumerate() {
                let table = probed(&table, &patches, episode);
                layout.choose(&patches[episode], table, output, winners.next().unwrap_or_default());
            }
        };
        if side > 1 { winners = Some(filled(&shape, choose)) } else { choose(&mut []) }
    });
    let winners = Mutex::new(winners.unwrap_or_else(|| output.detach()));
    let correction = bessel(measured * height * width) / bessel(2 * patches[0].depth());
    Arc::new(Stem { patches, layout, winners, shape, table_shape: table.size() }).record(&table, &output);
    (output, moments.map(|Moments { mean, variance }| Moments { mean, variance: variance * correction }))
}

/// What the block makes of the stand-ins, of each probe and last of a patch of zeros, before its activation.
fn table(
    patches: &[Arc<Patches>],
    kernel: &Tensor,
    (scale, shift): (&Tensor, &Tensor),
    statistics: Statistics,
) -> (Tensor, Option<Moments>) {
    let (episodes, depth) = (patches.len() as i64, patches[0].depth());
    let stand_ins = patches[0].stand_ins().len() / depth;
    let rows = filled(&[episodes, (stand_ins + depth + 1) as i64, 1, 1, depth as i64], |rows| {
        for (rows, patches) in rows.chunks_mut((stand_ins + depth + 1) * depth).zip(patches) {
            let (measured, probes) = rows.split_at_mut(stand_ins * depth);
            measured.copy_from_slice(patches.stand_ins());
            probes.fill(0.0);
            probes.iter_mut().step_by(depth + 1).for_each(|value| *value = PROBE);
        }
    });
    let statistics = if stand_ins > 0 { Statistics::OfFirst(stand_ins) } else { statistics };
    let convolved = conv2d(&rows, &kernel.reshape([episodes, 1, 1, depth as i64, -1]), 1);
    batch_norm(&convolved, scale, shift, statistics, Activation::None)
}

/// The rows of an episode's table that follow those of the stand-ins.
fn probed<'a>(table: &'a Tensor, patches: &[Arc<Patches>], episode: usize) -> &'a [f32] {
    let (each, own) = (table.numel() / patches.len(), &patches[episode]);
    &values(table)[..(episode + 1) * each][(episode + 1) * each - (own.depth() + 1) * own.geometry.outputs..]
}

/// The linear map from a table to the block's output.
struct Stem {
    patches: Vec<Arc<Patches>>,
    layout: Layout,
    /// A `Tensor` is not `Sync`.
    winners: Mutex<Tensor>,
    shape: [i64; 5],
    table_shape: Vec<i64>,
}

impl Stem {
    fn record(self: Arc<Self>, table: &Tensor, output: &Tensor) {
        record_linear(table, output, move |incoming| self.clone().transposed(&incoming.contiguous()));
    }

    fn winners(&self) -> Tensor {
        self.winners.lock().unwrap_or_else(PoisonError::into_inner).shallow_clone()
    }

    fn of_each<'a>(&self, tensor: &'a Tensor) -> impl Iterator<Item = &'a [f32]> {
        values(tensor).chunks(tensor.numel() / self.patches.len())
    }

    fn applied(self: Arc<Self>, table: &Tensor) -> Tensor {
        let output = filled(&self.shape, |output| {
            for (episode, (output, winners)) in
                output.chunks_mut(output.len() / self.patches.len()).zip(self.of_each(&self.winners())).enumerate()
            {
                self.layout.gather(&self.patches[episode], probed(table, &self.patches, episode), output, winners);
            }
        });
        self.record(table, &output);
        output
    }

    fn transposed(self: Arc<Self>, incoming: &Tensor) -> Tensor {
        let table = filled(&self.table_shape, |table| {
            let (tables, incoming) = (table.chunks_mut(table.len() / self.patches.len()), self.of_each(incoming));
            for (((table, incoming), winners), patches) in
                tables.zip(incoming).zip(self.of_each(&self.winners())).zip(&self.patches)
            {
                let (unused, probed) =
                    table.split_at_mut(table.len() - (patches.depth() + 1) * patches.geometry.outputs);
                unused.fill(0.0);
                self.layout.scatter(patches, incoming, winners, probed);
            }
        });
        record_linear(incoming, &table, move |table| self.clone().applied(&table.contiguous()));
        table
    }
}
