//! Compiling kernels for the shapes at hand, and launching them. NVRTC keeps what it compiles in the driver's disk cache.

use std::{
    collections::HashMap,
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::{Arc, LazyLock, Mutex, OnceLock},
};

use tch::{Device, Kind, Tensor};

use super::{Outcome, get_gpus};
use crate::{EPSILON, cpu::note_progress};

/// Those of a large GPU, for which work is cut. It does not follow the GPU, since cutting a sum changes its rounding.
pub const MULTIPROCESSORS: usize = 132;

unsafe extern "C" {
    fn kshot_compile(source: *const c_char, architecture: *const c_char, code: &mut *const c_char) -> Outcome;
    fn kshot_load(code: *const c_char, library: &mut *mut c_void) -> Outcome;
    fn kshot_launch(
        gpu: c_int,
        library: *mut c_void,
        name: *const c_char,
        grid: &[u32; 3],
        threads: u32,
        arguments: *const *const usize,
    ) -> Outcome;
}

/// CUDA C++, and the values of its constants.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    pub source: &'static str,
    pub threads: usize,
    pub constants: Vec<(&'static str, usize)>,
}

/// Whether these are float32 on a GPU that has TF32 tensor cores, and small enough for 32-bit offsets in an episode.
pub fn all_gpu_floats(tensors: &[&Tensor]) -> bool {
    let device = tensors[0].device();
    let fits = |tensor: &&Tensor| {
        let each = tensor.numel() / tensor.size()[0].max(1) as usize;
        tensor.kind() == Kind::Float && tensor.device() == device && (1..=MOST_VALUES).contains(&each)
    };
    matches!(device, Device::Cuda(gpu) if capability(gpu) >= 80) && tensors.iter().all(fits)
}

/// In one episode of a tensor that a kernel reads or writes.
pub const MOST_VALUES: usize = 1 << 30;

fn capability(gpu: usize) -> u32 {
    get_gpus().unwrap_or_else(|failure| panic!("{failure}"))[gpu].capability
}

/// A contiguous `tensor`, or its copy if it is a view that starts where a kernel cannot read four floats at once.
pub fn aligned(tensor: &Tensor) -> Tensor {
    if tensor.data_ptr().addr().is_multiple_of(16) { tensor.shallow_clone() } else { tensor.detach() * 1 }
}

impl Program {
    /// Queues the kernel `name`, whose parameters are pointers to `tensors` and then the `numbers` as `int`.
    ///
    /// # Safety
    /// Those are its parameters, and on this grid it stays within those tensors.
    pub unsafe fn launch(&self, name: &CStr, grid: [usize; 3], tensors: &[&Tensor], numbers: &[usize]) {
        type Library = Arc<OnceLock<usize>>;
        static LIBRARIES: LazyLock<Mutex<HashMap<(Program, u32), Library>>> = LazyLock::new(Mutex::default);
        let Device::Cuda(gpu) = tensors[0].device() else { panic!("a kernel was given a tensor that is on no GPU") };
        assert!(tensors.iter().all(|tensor| tensor.is_contiguous() && tensor.device() == Device::Cuda(gpu)));
        let capability = capability(gpu);
        let key = (self.clone(), capability);
        let place = LIBRARIES.lock().expect("nothing panics while holding it").entry(key).or_default().clone();
        let library = *place.get_or_init(|| {
            let mut library = ptr::null_mut();
            // SAFETY: the code is fresh from the compiler.
            unsafe { kshot_load(self.compile(capability), &mut library) }.or_panic();
            library.expose_provenance()
        });
        note_progress();

        // An `int` is the low half of its word.
        let pointers = tensors.iter().map(|tensor| tensor.data_ptr().addr());
        let words: Vec<_> = pointers.chain(numbers.iter().copied()).collect();
        let arguments: Vec<_> = words.iter().map(ptr::from_ref).collect();
        let (library, grid) = (ptr::with_exposed_provenance_mut(library), grid.map(|side| side as u32));
        // SAFETY: the caller vouches for the kernel, and the arguments are copied before this returns.
        unsafe { kshot_launch(gpu as c_int, library, name.as_ptr(), &grid, self.threads as u32, arguments.as_ptr()) }
            .or_panic();
    }

    /// Needs no GPU. The machine code lasts until this thread compiles again.
    pub fn compile(&self, capability: u32) -> *const c_char {
        let mut source = format!("#define EPSILON {EPSILON}\n#define THREADS {}\n", self.threads);
        source.extend(self.constants.iter().map(|(name, value)| format!("#define {name} {value}\n")));
        let source = source + include_str!("prelude.cu") + self.source;
        let [source, architecture] =
            [source, format!("-arch=sm_{capability}")].map(|text| CString::new(text).expect("sources hold no NUL"));
        let mut code = ptr::null();
        // SAFETY: both are C strings.
        unsafe { kshot_compile(source.as_ptr(), architecture.as_ptr(), &mut code) }.or_panic();
        code
    }
}
