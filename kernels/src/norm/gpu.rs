//! Launching the kernels of `gpu.cu`.

use std::{ffi::CStr, sync::Mutex};

use tch::{Kind, Tensor};

use super::{Moments, Statistics, derivatives::Derivatives, passes::Shape};
use crate::cuda::launch::{MULTIPROCESSORS, Program, aligned};

const THREADS: usize = 256;
/// The rows of `Kept`, and the most sums that a kernel takes.
const KEPT: i64 = 5;
const SUMS: usize = 5;

pub struct Block {
    shape: Shape,
    program: Program,
    grid: [usize; 3],
    /// `[KEPT, episodes, channels]`. A `Tensor` is not `Sync`.
    kept: Mutex<Tensor>,
}

pub fn forward(
    shape: Shape,
    [z, scale, shift]: [&Tensor; 3],
    statistics: Statistics,
) -> (Block, Tensor, Option<Moments>) {
    let (episodes, options) = (z.size()[0], (Kind::Float, z.device()));
    let output = Tensor::empty(shape.output_size(episodes), options);
    let kept = Tensor::empty([KEPT, episodes, shape.channels as i64], options);
    let (program, grid) = plan(shape, episodes as usize);
    let block = Block { shape, program, grid, kept: Mutex::new(kept.shallow_clone()) };
    let (given, measured) = match statistics {
        Statistics::Given(given) => ([&given.mean, &given.variance].map(|each| each.detach().contiguous()), None),
        Statistics::OfFirst(_) => {
            ([scale, scale].map(Tensor::shallow_clone), Some(Moments { mean: kept.get(0), variance: kept.get(1) }))
        }
    };
    block.run(c"forward", &[z, scale, shift, &given[0], &given[1]], &[&output, &kept], measured.is_some());
    (block, output, measured)
}

fn plan(shape: Shape, episodes: usize) -> (Program, [usize; 3]) {
    let run = if shape.channels.is_multiple_of(4) { 4 } else { 1 };
    let cells = shape.images * shape.height.div_ceil(shape.window) * shape.width.div_ceil(shape.window);
    // Small maps take one launch, in narrow groups of channels so that there are enough blocks.
    let small = cells <= 320;
    let lanes = if small { 16 } else { 32 } / run;
    let groups = shape.channels.div_ceil(lanes * run);
    let parts =
        if small { 1 } else { (2 * MULTIPROCESSORS / (groups * episodes)).clamp(1, cells.div_ceil(THREADS / lanes)) };
    let constants = vec![
        ("HEIGHT", shape.height),
        ("WIDTH", shape.width),
        ("CHANNELS", shape.channels),
        ("WINDOW", shape.window),
        ("RECTIFIED", (shape.floor == 0.0).into()),
        ("RUN", run),
        ("LANES", lanes),
    ];
    (Program { source: include_str!("gpu.cu"), threads: THREADS, constants }, [groups, parts, episodes])
}

impl Block {
    /// A kernel that `sums` first takes a launch for each half, unless it has only one part.
    fn run(&self, kernel: &CStr, inputs: &[&Tensor], outputs: &[&Tensor], sums: bool) {
        const SUMMING: usize = 1;
        const WRITING: usize = 2;
        let (Shape { images, measured, channels, .. }, [_, parts, episodes]) = (self.shape, self.grid);
        let part_sums = Tensor::empty((episodes * parts * SUMS * channels) as i64, (Kind::Float, inputs[0].device()));
        let inputs: Vec<_> = inputs.iter().copied().map(aligned).collect();
        let tensors: Vec<_> = inputs.iter().chain(outputs.iter().copied()).chain([&part_sums]).collect();
        for &halves in if sums && parts > 1 { [SUMMING, WRITING].as_slice() } else { &[SUMMING | WRITING] } {
            // SAFETY: each caller gives its kernel's tensors in order, and they have the sizes of this shape.
            unsafe { self.program.launch(kernel, self.grid, &tensors, &[images, measured, halves]) };
        }
    }

    fn kept(&self) -> Tensor {
        self.kept.lock().expect("nothing panics while holding it").shallow_clone()
    }
}

impl Derivatives for Block {
    fn first(&self, z: &Tensor, incoming: &Tensor) -> [Tensor; 3] {
        let kept = self.kept();
        let outputs = [z, &kept.get(0), &kept.get(0)].map(fresh);
        self.run(c"backward", &[z, incoming, &kept], &outputs.each_ref(), true);
        outputs
    }

    fn second(&self, z: &Tensor, incoming: &Tensor, [u, a, b]: &[Tensor; 3]) -> [Tensor; 3] {
        let outputs = [z, a, incoming].map(fresh);
        self.run(c"second_backward", &[z, incoming, &self.kept(), u, a, b], &outputs.each_ref(), true);
        outputs
    }
}

fn fresh(like: &Tensor) -> Tensor {
    Tensor::empty(like.size(), (Kind::Float, like.device()))
}

#[test]
fn compiles_for_ampere_and_hopper() {
    for (capability, channels, window) in [(80, 7, 1), (90, 64, 2)] {
        let shape = Shape { images: 25, measured: 5, height: 21, width: 21, channels, window, floor: 0.0 };
        assert!(!plan(shape, 4).0.compile(capability).is_null());
    }
}
