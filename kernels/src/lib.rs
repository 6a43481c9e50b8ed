//! The operations of a convolutional block, fused and twice differentiable, and a few on plain rows of floats.
//!
//! Tensors are channels-last with a leading episode axis, and each episode has parameters of its own. Float32 tensors
//! take the SIMD kernels on a CPU, and the CUDA kernels on a GPU from Ampere on. Every other tensor takes the same
//! operation composed from libtorch's own, which is also what the kernels are tested against.

#![allow(unsafe_code)]

mod attention;
mod autograd;
mod buffer;
mod conv;
mod cpu;
pub mod cuda;
mod entropy;
pub mod libtorch;
mod nearest;
mod norm;
mod parts;
mod rows;
mod simd;
mod stem;

pub use attention::attend;
pub use autograd::{guided, panic_message};
pub use conv::{Times, conv2d, product};
pub use cpu::{Cpu, note_progress};
pub use entropy::cross_entropy;
pub use nearest::nearest;
pub use norm::{Activation, EPSILON, Moments, Statistics, batch_norm, relu_pool};
pub use rows::Rows;
pub use simd::SimdLevel;
pub use stem::conv_block;
