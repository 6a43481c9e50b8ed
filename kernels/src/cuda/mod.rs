//! CUDA GPUs: what they are, their streams, and graphs of recorded work.
//!
//! As tch's own plain methods do, everything here panics if the GPU or its driver fails.

mod graph;
pub(crate) mod launch;
mod unpack;

use std::{
    ffi::{CStr, c_char, c_int},
    sync::LazyLock,
};

use tch::{Cuda, Device, Kind, Tensor};

pub use graph::Graph;
pub use unpack::unpack;

/// `Properties` of `shim.cpp`.
#[repr(C)]
pub struct Properties {
    name: [u8; 256],
    pub memory_bytes: u64,
    /// 90 for compute capability 9.0.
    pub capability: u32,
}

unsafe extern "C" {
    safe fn kshot_properties(gpu: c_int, properties: &mut Properties) -> Outcome;
    safe fn kshot_new_stream(gpu: c_int, stream: &mut i64) -> Outcome;
    safe fn kshot_await_stream(gpu: c_int) -> Outcome;
    fn kshot_use_stream(gpu: c_int, stream: i64) -> Outcome;
}

/// What each function of the shim gives: null, or why it failed.
#[must_use]
#[repr(transparent)]
struct Outcome(*const c_char);

impl Outcome {
    fn into_result(self) -> Result<(), String> {
        // SAFETY: the text lasts until the shim's next failure on this thread.
        if self.0.is_null() { Ok(()) } else { Err(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned()) }
    }

    fn or_panic(self) {
        self.into_result().unwrap_or_else(|failure| panic!("{failure}"));
    }
}

impl Properties {
    pub fn name(&self) -> &str {
        CStr::from_bytes_until_nul(&self.name).ok().and_then(|name| name.to_str().ok()).unwrap_or("unnamed")
    }
}

/// The GPUs that libtorch sees, in the order of their numbers.
pub fn get_gpus() -> Result<&'static [Properties], &'static str> {
    static GPUS: LazyLock<Result<Vec<Properties>, String>> = LazyLock::new(|| {
        let describe = |gpu| {
            let mut properties = Properties { name: [0; 256], memory_bytes: 0, capability: 0 };
            kshot_properties(gpu, &mut properties).into_result().map(|()| properties)
        };
        (0..Cuda::device_count() as c_int).map(describe).collect()
    });
    GPUS.as_deref().map_err(String::as_str)
}

/// A queue of work on one GPU, which runs beside its other queues.
#[derive(Clone, Copy)]
pub struct Stream {
    gpu: usize,
    id: i64,
}

impl Stream {
    pub fn new(gpu: usize) -> Self {
        let mut id = 0;
        kshot_new_stream(gpu as c_int, &mut id).or_panic();
        Self { gpu, id }
    }

    /// From now on, this thread's work goes to this stream, and so do its backward passes.
    pub fn enter(self) {
        // SAFETY: libtorch gave that id for that GPU, and keeps its streams for ever.
        unsafe { kshot_use_stream(self.gpu as c_int, self.id) }.or_panic();
    }
}

/// Copies `bytes` to a GPU, and waits until they are there.
pub fn upload(bytes: &[u8], gpu: usize) -> Tensor {
    // SAFETY: the view is only read, and is gone before the borrow ends.
    unsafe { Tensor::from_blob(bytes.as_ptr(), &[bytes.len() as i64], &[1], Kind::Uint8, Device::Cpu) }
        .to_device(Device::Cuda(gpu))
}

/// The `tensor` on the CPU. From a GPU it comes through page-locked memory, which spares the driver a copy.
pub fn download(tensor: &Tensor) -> Tensor {
    let Device::Cuda(gpu) = tensor.device() else { return tensor.shallow_clone() };
    let arriving = tensor.to_device_(Device::Cpu, tensor.kind(), true, false);
    kshot_await_stream(gpu as c_int).or_panic();
    arriving
}
