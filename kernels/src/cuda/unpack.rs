//! Reading samples from data that is already on a GPU.

use tch::{Kind, Tensor};

use super::launch::Program;

const THREADS: usize = 256;

/// Gives `[samples, side, side, channels]` from each sample's address and its anticlockwise quarter turns, both int64
/// `[samples]`. The stored values are `floats`, or else bytes, which become values from 0 to 1.
///
/// # Safety
/// Whenever this runs, and so at each replay, a whole sample lies at each address on the same GPU.
pub unsafe fn unpack(addresses: &Tensor, turns: &Tensor, [side, channels]: [usize; 2], floats: bool) -> Tensor {
    let count = addresses.numel();
    assert!(addresses.kind() == Kind::Int64 && turns.kind() == Kind::Int64 && turns.numel() == count);
    let samples =
        Tensor::empty([count, side, side, channels].map(|side| side as i64), (Kind::Float, addresses.device()));
    if count > 0 {
        let grid = [count, (side * side * channels).div_ceil(THREADS), 1];
        // SAFETY: the caller vouches for what it reads, and it writes one value for each thread that has one.
        unsafe { program(side, channels, floats).launch(c"unpack", grid, &[addresses, turns, &samples], &[]) };
    }
    samples
}

fn program(side: usize, channels: usize, floats: bool) -> Program {
    let constants = vec![("SIDE", side), ("CHANNELS", channels), ("FLOATS", floats.into())];
    Program { source: include_str!("unpack.cu"), threads: THREADS, constants }
}

#[test]
fn compiles_for_the_oldest_gpu_and_for_hopper() {
    for (capability, floats) in [(75, true), (90, false)] {
        assert!(!program(28, 3, floats).compile(capability).is_null());
    }
}
