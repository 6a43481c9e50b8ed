//! Tensors as slices, and their layout.

use std::{
    mem::MaybeUninit,
    ops::{Deref, DerefMut},
    slice,
};

use tch::{Device, Kind, Tensor};

/// Whether the SIMD kernels can read all of these.
pub fn all_cpu_floats(tensors: &[&Tensor]) -> bool {
    tensors.iter().all(|tensor| tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && tensor.numel() > 0)
}

/// The values of a contiguous float32 tensor on the CPU. Nothing in this crate writes to an input.
pub fn values(tensor: &Tensor) -> &[f32] {
    assert!(all_cpu_floats(&[tensor]) && tensor.is_contiguous());
    // SAFETY: by the assertion, that many floats lie there, and the borrowed tensor keeps them alive.
    unsafe { slice::from_raw_parts(tensor.data_ptr().cast(), tensor.numel()) }
}

/// A new tensor, every value of which `fill` must write before it reads it.
pub fn filled(shape: &[i64], fill: impl FnOnce(&mut [f32])) -> Tensor {
    let tensor = Tensor::empty(shape, (Kind::Float, Device::Cpu));
    assert!(tensor.numel() > 0);
    // SAFETY: the tensor is contiguous, and nothing else can reach it yet.
    fill(unsafe { slice::from_raw_parts_mut(tensor.data_ptr().cast(), tensor.numel()) });
    tensor
}

/// Floats that start at a cache line. As with [`filled`], each must be written before it is read.
pub struct Scratch(Box<[MaybeUninit<Line>]>, usize);

#[repr(C, align(64))]
struct Line([f32; 16]);

impl Scratch {
    pub fn new(len: usize) -> Self {
        Self(Box::new_uninit_slice(len.div_ceil(16)), len)
    }
}

impl Deref for Scratch {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        // SAFETY: the lines hold that many floats.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), self.1) }
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: the same.
        unsafe { slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.1) }
    }
}

/// The same values in a layout that libtorch cannot take for channels-last, as it can a contiguous view with a side of 1.
/// Its convolution's backward can fail on such a view, and its float64 pooling on a GPU can crash.
pub fn plain(tensor: Tensor) -> Tensor {
    tensor.flatten(0, -1).view(tensor.size().as_slice())
}

/// The sides of a tensor of five axes.
pub fn sides(tensor: &Tensor) -> [usize; 5] {
    let size = tensor.size();
    let sides: [i64; 5] = size.as_slice().try_into().unwrap_or_else(|_| panic!("expected five axes, got {size:?}"));
    sides.map(|side| side as usize)
}
