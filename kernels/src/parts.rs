//! Adding up what the parts of a kernel give, in an order that does not depend on the cores.

use crate::{buffer::Scratch, cpu::for_each_large_part};

/// `work` fills a buffer like `sum` for each part.
pub fn summed<P: Send>(
    parts: impl ExactSizeIterator<Item = P> + Send,
    sum: &mut [f32],
    work: impl Fn(P, &mut [f32]) + Sync,
) {
    let mut others = Scratch::new((parts.len() - 1) * sum.len());
    let mut buffers: Vec<_> = others.chunks_mut(sum.len()).collect();
    buffers.push(sum);
    for_each_large_part(parts.zip(buffers), |(part, buffer)| work(part, buffer));
    for other in others.chunks(sum.len()) {
        sum.iter_mut().zip(other).for_each(|(sum, value)| *sum += value);
    }
}
