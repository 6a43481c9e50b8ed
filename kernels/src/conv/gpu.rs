//! Cutting a convolution into the tiles of `gpu.cu`.

use tch::{Kind, Tensor};

use super::{Operand, plan::Geometry};
use crate::cuda::launch::{MULTIPROCESSORS, Program, aligned};

/// The rows and columns of a block's tile and of each warp's, and the steps taken at a time. The fastest come first.
const TILES: [[usize; 5]; 6] = [
    [64, 64, 32, 32, 32],
    [96, 32, 32, 32, 16],
    [128, 32, 32, 32, 16],
    [64, 32, 16, 32, 32],
    [32, 64, 16, 32, 32],
    [32, 32, 16, 16, 32],
];

/// The derivative with respect to `operand`, of this `shape`, from contiguous tensors.
pub fn partial(operand: Operand, a: &Tensor, b: &Tensor, shape: [i64; 5], geometry: Geometry) -> Tensor {
    let (program, grid) = plan(operand, shape[0] as usize, geometry);
    let (copies, options) = (if operand == Operand::Kernel { grid[1] as i64 } else { 1 }, (Kind::Float, a.device()));
    let [episodes, s0, s1, s2, s3] = shape;
    let result = Tensor::empty([episodes, copies * s0, s1, s2, s3], options);
    // SAFETY: the caller has checked the operands against the geometry, by which the kernel bounds every offset.
    unsafe { program.launch(c"partial", grid, &[&aligned(a), &aligned(b), &result], &[geometry.images]) };
    if copies == 1 { result } else { result.unflatten(1, [copies, s0]).sum_dim_intlist(1, false, None) }
}

fn plan(operand: Operand, episodes: usize, g: Geometry) -> (Program, [usize; 3]) {
    let (pixels, taps) = (Operand::Output.elements(g) / g.outputs, g.side * g.side * g.inputs);
    let (rows, columns, most_parts) = match operand {
        Operand::Output => (pixels, g.outputs, 1),
        Operand::Input => (pixels, g.inputs, g.stride * g.stride),
        // A part should be worth the pass that adds it to the others.
        Operand::Kernel => (taps, g.outputs, pixels.div_ceil(128)),
    };
    let tiles = |tile: &[usize; 5]| rows.div_ceil(tile[0]) * columns.div_ceil(tile[1]);
    // The fastest tile that wastes little and leaves enough blocks. 96 rows are three taps of 32 channels.
    let suits = |tile: &&[usize; 5]| {
        4 * tiles(tile) * tile[0] * tile[1] <= 5 * rows.next_multiple_of(32) * columns.next_multiple_of(32)
            && tiles(tile) * most_parts * episodes >= 3 * MULTIPROCESSORS * tile[0].max(64) / 128
            && (tile[0] != 96 || operand == Operand::Kernel)
    };
    let tile = TILES.iter().find(suits).unwrap_or(&TILES[TILES.len() - 1]);
    let parts = match operand {
        Operand::Kernel => (4 * MULTIPROCESSORS / (tiles(tile) * episodes)).clamp(1, most_parts),
        _ => most_parts,
    };

    let &[tile_rows, tile_columns, warp_rows, warp_columns, depth] = tile;
    let constants = vec![
        ("OPERAND", operand as usize),
        ("HEIGHT", g.height),
        ("WIDTH", g.width),
        ("INPUTS", g.inputs),
        ("OUTPUTS", g.outputs),
        ("SIDE", g.side),
        ("STRIDE", g.stride),
        ("TILE_ROWS", tile_rows),
        ("TILE_COLUMNS", tile_columns),
        ("TILE_DEPTH", if operand == Operand::Output && taps <= 16 { 16 } else { depth }),
        ("WARP_ROWS", warp_rows),
        ("WARP_COLUMNS", warp_columns),
    ];
    let source = concat!(include_str!("../cuda/tensor_core.cu"), include_str!("gpu.cu"));
    let threads = 32 * (tile_rows / warp_rows) * (tile_columns / warp_columns);
    (Program { source, threads, constants }, [tiles(tile), parts, episodes])
}

#[test]
fn each_operand_compiles_for_ampere_and_hopper() {
    for (operand, capability) in [(Operand::Input, 80), (Operand::Kernel, 90), (Operand::Output, 90)] {
        let geometry = Geometry { images: 75, height: 21, width: 21, inputs: 3, outputs: 64, side: 3, stride: 2 };
        assert!(!plan(operand, 4, geometry).0.compile(capability).is_null());
    }
}
