//! The GPUs that a worker drives: what stays on each, and which takes the next block.

use std::{
    collections::HashSet,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::Arc,
};

use anyhow::{anyhow, ensure};
use kshot_kernels::{cuda, libtorch, panic_message};
use kshot_proto::v1::Failure;
use parking_lot::Mutex;
use tch::Tensor;

use crate::{device::means_out_of_memory, executor::Lane, lru::LruCache};

/// While one lane of a GPU computes, the other can prepare and copy its inputs, or validate beside training.
const LANES: usize = 2;
/// Data may take one part in this many of a GPU's memory.
const DATA_SHARE: u64 = 4;
/// Versions of weights: the one being trained and the one being validated.
const KEPT_WEIGHTS: u64 = 2;
/// The torch wheel has no kernels below compute capability 7.5.
const MIN_CAPABILITY: u32 = 75;

pub struct CudaDevices {
    pub model: &'static str,
    gpus: Vec<Gpu>,
}

pub struct Gpu {
    number: usize,
    pub data: LruCache<Resident>,
    pub weights: LruCache<Resident>,
    lanes: [Mutex<Lane>; LANES],
    /// Graphs hold on to their memory, so the shapes of block that have run out of it do without.
    pub too_large: Mutex<HashSet<Vec<u8>>>,
}

/// An object's bytes, once they are on the GPU.
pub type Resident = Mutex<Option<Tensor>>;

/// Returns the one model of these GPUs, each of which is a name and a compute capability.
fn check_models<'a>(gpus: &[(&'a str, u32)]) -> anyhow::Result<&'a str> {
    let (model, capability) = gpus[0];
    for &(other, _) in gpus {
        ensure!(other == model, "{model} and {other} round differently; choose one model with CUDA_VISIBLE_DEVICES");
    }
    let [actual, required] = [capability, MIN_CAPABILITY].map(|value| f64::from(value) / 10.0);
    ensure!(
        capability >= MIN_CAPABILITY,
        "{model} has compute capability {actual:.1}, and torch needs {required} or later"
    );
    Ok(model)
}

impl CudaDevices {
    /// All that libtorch sees.
    pub fn open() -> anyhow::Result<Self> {
        let found = cuda::get_gpus().map_err(anyhow::Error::msg)?;
        let model = check_models(&Vec::from_iter(found.iter().map(|gpu| (gpu.name(), gpu.capability))))?;
        libtorch::use_exact_cudnn();
        let open = |(number, properties): (usize, &cuda::Properties)| {
            // A GPU that is broken, or taken by another process, fails here and not in a job.
            let _ = cuda::upload(&[0], number);
            Gpu {
                number,
                data: LruCache::new(properties.memory_bytes / DATA_SHARE),
                weights: LruCache::new(KEPT_WEIGHTS),
                lanes: [(); LANES].map(|()| Mutex::new(Lane::new(number))),
                too_large: Mutex::default(),
            }
        };
        let gpus = catch_unwind(|| found.iter().enumerate().map(open).collect());
        Ok(Self { model, gpus: gpus.map_err(|panic| anyhow!("{}", panic_message(&*panic)))? })
    }

    pub fn count(&self) -> usize {
        self.gpus.len()
    }

    pub fn lanes(&self) -> usize {
        self.gpus.len() * LANES
    }

    /// Runs `work` in the first free lane, so that every GPU is busy before any has two blocks. At most
    /// [`Self::lanes`] threads call this.
    pub fn in_lane<T>(&self, work: impl FnOnce(&Gpu, &mut Lane) -> Result<T, Failure>) -> Result<T, Failure> {
        let mut lanes = (0..LANES).flat_map(|lane| self.gpus.iter().map(move |gpu| (gpu, &gpu.lanes[lane]))).cycle();
        let (gpu, mut lane) = lanes.find_map(|(gpu, lane)| Some((gpu, lane.try_lock()?))).expect("it is a cycle");
        lane.enter();
        catch_unwind(AssertUnwindSafe(|| work(gpu, &mut lane))).unwrap_or_else(|panic| {
            if !means_out_of_memory(panic_message(&*panic)) {
                resume_unwind(panic);
            }
            gpu.too_large.lock().extend(lane.last_shape());
            drop(lane);
            gpu.make_room();
            Err(Failure::internal(format!(
                "the GPU ({}) is out of memory; a smaller `train.block` needs less",
                self.model
            )))
        })
    }
}

impl Gpu {
    /// The object's `bytes`, which are copied to the GPU only if its place on a shelf is empty.
    pub fn keep(&self, place: Arc<Resident>, bytes: &[u8]) -> Tensor {
        place.lock().get_or_insert_with(|| self.upload(bytes)).shallow_clone()
    }

    pub fn upload(&self, bytes: &[u8]) -> Tensor {
        cuda::upload(bytes, self.number)
    }

    fn make_room(&self) {
        self.data.clear();
        self.weights.clear();
        self.lanes.iter().for_each(|lane| lane.lock().forget());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn old_or_mixed_gpus_are_refused() {
        let get_error = |gpus| check_models(gpus).unwrap_err().to_string();
        assert_eq!(check_models(&[("T4", 75), ("T4", 75)]).unwrap(), "T4");
        assert_eq!(get_error(&[("V100", 70)]), "V100 has compute capability 7.0, and torch needs 7.5 or later");
        assert!(get_error(&[("A100", 80), ("H100", 90)]).contains("CUDA_VISIBLE_DEVICES"));
    }
}
