//! The three kernels of any convolution, for one episode.

use super::{
    Operand,
    packed::{self, STRIP},
    plan::{Direction, Geometry, Joins, Plan},
    product::{Offsets, Product},
};
use crate::{
    buffer::Scratch,
    cpu::{current_level, for_each_part, has_idle_core},
    parts::summed,
};

/// With fewer batches than this and more multiplications than that, idle cores share the work within a batch.
const FEW_BATCHES: usize = 6;
const WORTH_SHARING: usize = 1 << 24;

/// Fills `result` with the derivative with respect to `operand`, from the next operand `a` and the one after that, `b`.
pub fn partial(operand: Operand, geometry: Geometry, a: &[f32], b: &[f32], result: &mut [f32]) {
    match operand {
        Operand::Output => gather(geometry, Direction::Forward, a, b, result),
        Operand::Input => gather(geometry, Direction::Backward, b, a, result),
        Operand::Kernel => weight_gradient(geometry, a, b, result),
    }
}

/// The product whose rows are pixels and whose steps are taps.
fn gather(geometry: Geometry, direction: Direction, source: &[f32], kernel: &[f32], target: &mut [f32]) {
    let level = current_level();
    let in_place = direction == Direction::Forward && packed::is_in_place(geometry.outputs, level);
    let plan = Plan::cached(geometry, direction, if in_place { geometry.outputs } else { STRIP });
    check(geometry, &plan, source, kernel, target);
    let copy = (!in_place).then(|| packed::kernel(geometry, direction, kernel));
    let (kernel, depth) = copy.as_deref().map_or((kernel, 1), |copy| (copy, plan.depth));
    let batches = source.chunks(plan.batch * plan.source_len).zip(target.chunks_mut(plan.batch * plan.target_len));
    let products = Operand::Output.elements(geometry) * geometry.side.pow(2) * geometry.inputs;
    if batches.len() < FEW_BATCHES && products > WORTH_SHARING && has_idle_core() {
        let mut pieces = Vec::new();
        for (source, target) in batches {
            let images = source.len() / plan.source_len;
            // SAFETY: as below, and each pixel is in one class.
            unsafe {
                let whole = Product::new((source, kernel, target), &[], &[], plan.width, false).packed(depth);
                pieces.extend(plan.classes.iter().flat_map(|class| whole.pieces(class.pixels(images), &class.taps)));
            }
        }
        return for_each_part(pieces.into_iter(), |piece| piece.run(level));
    }
    for_each_part(batches, |(source, target)| {
        for class in &plan.classes {
            let pixels = class.pixels(source.len() / plan.source_len);
            // SAFETY: the plan indexes that many maps and one kernel of this geometry, which `check` found here.
            level.dispatch(unsafe {
                Product::new((source, kernel, target), pixels, &class.taps, plan.width, false).packed(depth)
            });
        }
    });
}

/// For each tap, the product whose rows are input channels and whose steps are the pixels that the tap joins.
fn weight_gradient(g: Geometry, output: &[f32], input: &[f32], kernel: &mut [f32]) {
    // Every tile of channels reads the same pixels, so they are taken a cacheful at a time.
    const PIXELS_AT_ONCE: usize = 96;
    // Each part costs a pass over a kernel of its own, so it should cover this many output pixels at least.
    const PIXELS_IN_A_PART: usize = 2048;
    const MOST_PARTS: usize = 32;

    let lens = [Operand::Input, Operand::Output, Operand::Kernel].map(|operand| operand.elements(g));
    assert_eq!([input.len(), output.len(), kernel.len()], lens);
    let (level, [input_len, output_len, _]) = (current_level(), lens.map(|len| len / g.images));
    let in_place = packed::is_in_place(g.outputs, level);
    let joins = Joins::cached(g, if in_place { g.outputs } else { STRIP });
    let images = g
        .images
        .div_ceil(MOST_PARTS)
        .max(PIXELS_IN_A_PART * g.outputs / output_len)
        .max(1)
        .next_multiple_of(joins.batch);
    let rows = Vec::from_iter((0..g.inputs).map(|channel| Offsets::new(channel, channel * g.outputs)));

    summed(input.chunks(images * input_len).zip(output.chunks(images * output_len)), kernel, |(input, output), sum| {
        let batches = input.chunks(joins.batch * input_len).zip(output.chunks(joins.batch * output_len));
        for (number, (input, output)) in batches.enumerate() {
            let (images, pixels) = (input.len() / input_len, output.len() / g.outputs);
            let mut copy = (!in_place).then(|| Scratch::new(packed::len(pixels, g.outputs)));
            copy.iter_mut().for_each(|copy| packed::rows(output, g.outputs, copy));
            let (lines, pixels) = copy.as_deref().map_or((output, 1), |copy| (copy, pixels));
            for (joined, sum) in joins.taps.iter().zip(sum.chunks_mut(g.inputs * g.outputs)) {
                let joined = &joined[..joined.len() / joins.batch * images];
                let pieces = joined.len().div_ceil(PIXELS_AT_ONCE).max(1);
                for piece in 0..pieces {
                    let (steps, adds) = (
                        &joined[piece * joined.len() / pieces..(piece + 1) * joined.len() / pieces],
                        number + piece > 0,
                    );
                    // SAFETY: the joins are of pixels of that many images, and `lines` has every output channel.
                    level.dispatch(unsafe {
                        Product::new((input, lines, sum), &rows, steps, g.outputs, adds).packed(pixels)
                    });
                }
            }
        }
    });
}

fn check(geometry: Geometry, plan: &Plan, source: &[f32], kernel: &[f32], target: &[f32]) {
    let maps = |len| geometry.images * len;
    assert_eq!(
        (source.len(), kernel.len(), target.len()),
        (maps(plan.source_len), Operand::Kernel.elements(geometry), maps(plan.target_len))
    );
}
