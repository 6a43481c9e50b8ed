//! The layers that backbones and methods are built from.

mod attention;
mod batch_norm;
mod block;
mod dense;
mod dropout;
mod linear;
mod lstm;
mod residual;

pub use attention::Attention;
pub use batch_norm::{BatchNorm, Norm};
pub use block::{Block, BlockShape, Convolution, Halving, run_blocks};
pub use dense::Dense;
pub use dropout::Dropout;
pub use linear::Linear;
pub use lstm::Lstm;
pub use residual::Residual;
