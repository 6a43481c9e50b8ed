//! What the blocks of a task share, and how one of them gets to the device that computes it.

use std::collections::{BTreeMap, HashMap};

use bytes::Bytes;
use kshot_data::PackView;
use kshot_jobs::Output;
use kshot_learn::{Episodes, Learner, Noise, Pending, Seeded};
use kshot_proto::v1::{Augment, Episode, Failure, Findings, Input, Layout, Look, ModelSpec, Operation, Shards, Sight};
use parking_lot::Mutex;
use prost::Message;
use tch::{Kind, Tensor};

use crate::{
    block::{Inputs, Name, Part, Samples},
    device::Device,
    gpu::Gpu,
};

pub struct Context {
    learner: Learner,
    model: ModelSpec,
    /// Their id, and their bytes.
    weights: (Bytes, Bytes),
    /// On a CPU. A `Tensor` is not `Sync`, so each thread takes a handle of its own.
    weights_tensor: Mutex<Option<Tensor>>,
    shards: Shards,
    pack: PackView,
    device: Device,
}

/// A block, and what to compute from it.
pub struct Work<'a> {
    pub episodes: &'a [Episode],
    pub augment: Option<Augment>,
    /// In place of the task's own.
    pub weights: Option<&'a [f32]>,
    /// In training, the updates made so far.
    pub update: Option<u64>,
    /// Tells `compute` from the other functions that are given here.
    pub name: &'static str,
    pub compute: fn(&Learner, &Tensor, &Episodes) -> Pending<Output>,
}

pub fn malformed(lacking: &str) -> Failure {
    Failure::internal(format!("a task came without {lacking}"))
}

impl Context {
    pub fn new(
        learner: Learner,
        operation: Operation,
        inputs: &HashMap<Bytes, Bytes>,
        device: &Device,
    ) -> Result<Self, Failure> {
        // tch reads as many bytes as the shape says, however few there are.
        let fit = |bytes: &&Bytes| bytes.len() == learner.layout().elements() * size_of::<f32>();
        let bytes =
            inputs.get(&operation.weights).filter(fit).ok_or_else(|| malformed("weights that fit its model"))?;
        let (model, shards) = (operation.model.unwrap_or_default(), operation.shards.unwrap_or_default());
        let pack = PackView {
            input: model.input(),
            side: model.image_size as usize,
            channels: model.channels as usize,
            images_per_shard: shards.images_per_shard,
            shards: shards.objects.iter().filter_map(|(&index, id)| Some((index, inputs.get(id)?.clone()))).collect(),
        };
        let (weights, device) = ((operation.weights, bytes.clone()), device.clone());
        Ok(Self { learner, model, weights, weights_tensor: Mutex::default(), shards, pack, device })
    }

    pub fn compute(&self, work: Work) -> Result<Output, Failure> {
        let (ways, seeded) =
            (work.episodes[0].ways, Seeded(work.episodes.iter().map(|episode| episode.noise).collect()));
        let stage = |samples: &Samples, weights| {
            let mut inputs = samples.stage(work.episodes, work.augment)?;
            let schedule = work.update.and_then(|update| self.learner.schedule(update));
            inputs.extend(schedule.map(|value| (Name::Schedule, Tensor::from(value as f32))));
            inputs.insert(Name::Weights, weights);
            Ok::<_, Failure>(inputs)
        };
        let compute = |samples: &Samples, inputs: &Inputs, noise: Box<dyn Noise>| {
            (work.compute)(&self.learner, &inputs[&Name::Weights], &samples.episodes(inputs, ways, noise))
        };

        let Some(gpus) = self.device.get_gpus() else {
            let samples = Samples { pack: &self.pack, on_gpu: None };
            return Ok(compute(&samples, &stage(&samples, self.weights_on_cpu(work.weights))?, Box::new(seeded)).read());
        };
        gpus.in_lane(|gpu, lane| {
            // Augmentation is done by the CPU.
            let on_gpu = work.augment.is_none().then(|| self.shards_on(gpu)).flatten();
            let samples = Samples { pack: &self.pack, on_gpu };
            let inputs = stage(&samples, self.weights_on(gpu, work.weights))?;
            let sizes: Vec<_> = inputs.iter().map(|(name, input)| (name, input.size())).collect();
            let shape = [self.model.encode_to_vec(), format!("{} {ways} {sizes:?}", work.name).into_bytes()].concat();
            let recorded = self.learner.is_recordable() && !gpu.too_large.lock().contains(&shape);
            let compute = |inputs: &Inputs, noise| compute(&samples, inputs, noise);
            Ok(lane.compute(recorded.then_some(shape), (&inputs, seeded), compute))
        })
    }

    /// It is little work, in shapes that do not come again, so a CPU does it.
    pub fn look(&self, look: &Look) -> Result<Output, Failure> {
        let (samples, weights) = (Samples { pack: &self.pack, on_gpu: None }, self.weights_on_cpu(None));
        if look.sight() == Sight::Sparsity {
            return Ok(Output {
                findings: Findings { sparsity: self.learner.sparsity(&weights), ..Findings::default() },
                values: Vec::new(),
            });
        }
        let inputs = samples.stage(&[Episode { query: look.samples.clone(), ..Episode::default() }], None)?;
        let values = self.learner.look(&weights, look, &inputs[&Name::Images(Part::Query)].squeeze_dim(0));
        Ok(Output { values, ..Output::default() })
    }

    pub fn layout(&self) -> &Layout {
        self.learner.layout()
    }

    pub fn weights(&self) -> &[u8] {
        &self.weights.1
    }

    #[allow(unsafe_code)]
    fn weights_on_cpu(&self, newer: Option<&[f32]>) -> Tensor {
        let (bytes, shape) = (&self.weights.1, [self.layout().elements() as i64]);
        // libtorch aligns its own tensors like this, and its rounding can depend on that.
        let take = || match bytes.as_ptr().addr().is_multiple_of(64) && !bytes.is_empty() {
            // SAFETY: nothing writes to weights, and no tensor of a block outlives the context that holds these bytes.
            true => unsafe { Tensor::from_blob(bytes.as_ptr(), &shape, &[1], Kind::Float, tch::Device::Cpu) },
            false => Tensor::from_data_size(bytes, &shape, Kind::Float),
        };
        newer.map_or_else(|| self.weights_tensor.lock().get_or_insert_with(take).shallow_clone(), Tensor::from_slice)
    }

    fn weights_on(&self, gpu: &Gpu, newer: Option<&[f32]>) -> Tensor {
        let (id, bytes) = &self.weights;
        match newer {
            // No bytes cannot be viewed as floats.
            _ if bytes.is_empty() => self.weights_on_cpu(None),
            Some(newer) => gpu.upload(bytemuck::cast_slice(newer)).view_dtype(Kind::Float),
            None => gpu.keep(gpu.weights.entry(id, 1), bytes).view_dtype(Kind::Float),
        }
    }

    /// `None` for a pack that does not fit, whose shards would each be copied again for the sake of a few samples.
    fn shards_on(&self, gpu: &Gpu) -> Option<BTreeMap<u32, Tensor>> {
        let shards = &self.pack.shards;
        let at_least = (u64::from(*shards.keys().last()?) + 1) * shards.values().map(Bytes::len).max()? as u64;
        let keep = |(&number, bytes): (&u32, &Bytes)| {
            (number, gpu.keep(gpu.data.entry(&self.shards.objects[&number], bytes.len() as u64), bytes))
        };
        (self.pack.input != Input::Points && at_least <= gpu.data.capacity).then(|| shards.iter().map(keep).collect())
    }
}
