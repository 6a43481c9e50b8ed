//! How the samples of a block become tensors, in two halves. The CPU stages what differs from block to block, and the
//! device that computes turns that into episodes, which a graph can record.

use std::collections::BTreeMap;

use kshot_data::{PackView, Rng, augment};
use kshot_kernels::cuda;
use kshot_learn::{Episodes, Labelled, Noise, Targets};
use kshot_proto::v1::{Augment, Episode, Failure, Input, Sample};
use tch::Tensor;

use crate::context::malformed;

pub type Inputs = BTreeMap<Name, Tensor>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Weights,
    Schedule,
    /// Rows of `[episodes, samples]`: the labels, and for data on a GPU the addresses and the quarter turns.
    Table(Part),
    /// Where the CPU has read the samples.
    Images(Part),
    Shares(Part),
    Values(Part),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Support,
    Query,
    Unlabelled,
}

impl Part {
    fn of(self, episode: &Episode) -> &[Sample] {
        match self {
            Self::Support => &episode.support,
            Self::Query => &episode.query,
            Self::Unlabelled => &episode.unlabelled,
        }
    }

    /// Names its stream of draws.
    fn augmentation(self) -> &'static str {
        match self {
            Self::Support => "augment support",
            Self::Query => "augment query",
            Self::Unlabelled => "augment unlabelled",
        }
    }
}

/// The samples that a block reads.
pub struct Samples<'a> {
    pub pack: &'a PackView,
    /// The same shards, if they are on the GPU.
    pub on_gpu: Option<BTreeMap<u32, Tensor>>,
}

impl Samples<'_> {
    pub fn stage(&self, block: &[Episode], augment: Option<Augment>) -> Result<Inputs, Failure> {
        let (mut inputs, unmixed) = (Inputs::new(), augment.map(|augment| Augment { mixup: None, ..augment }));
        self.stage_part(block, Part::Support, unmixed, &mut inputs)?;
        self.stage_part(block, Part::Query, augment, &mut inputs)?;
        if !block[0].unlabelled.is_empty() {
            self.stage_part(block, Part::Unlabelled, unmixed, &mut inputs)?;
        }
        Ok(inputs)
    }

    fn stage_part(
        &self,
        block: &[Episode],
        part: Part,
        augment: Option<Augment>,
        inputs: &mut Inputs,
    ) -> Result<(), Failure> {
        let (PackView { side, channels, input, .. }, lacking) = (self.pack, || malformed("one of its images"));
        let (episodes, count, ways) = (block.len(), part.of(&block[0]).len(), block[0].ways as usize);
        let samples = || block.iter().flat_map(|episode| part.of(episode));
        let mut table: Vec<_> = samples().map(|sample| i64::from(sample.label)).collect();

        if let Some(shards) = &self.on_gpu {
            let starts: BTreeMap<_, _> =
                shards.iter().map(|(&number, shard)| (number, shard.data_ptr().addr())).collect();
            for sample in samples() {
                let (shard, bytes) = self.pack.locate(sample).ok_or_else(lacking)?;
                table.push((starts[&shard] + bytes.start) as i64);
            }
            table.extend(samples().map(|sample| i64::from(sample.quarter_turns)));
            inputs.insert(Name::Table(part), tensor(&table, &[3, episodes, count]));
            return Ok(());
        }

        let each = side * side * channels;
        let (mut pixels, mut shares) = (Vec::with_capacity(episodes * count * each), Vec::new());
        for (first, episode) in (0..episodes).map(|index| index * count).zip(block) {
            part.of(episode).iter().try_for_each(|sample| self.pack.read(sample, &mut pixels)).ok_or_else(lacking)?;
            if let Some(options) = augment {
                let (images, mut rng) = (&mut pixels[first * each..], Rng::new(episode.noise, part.augmentation(), 0));
                images.chunks_mut(each).for_each(|image| augment::distort(options, image, *channels, &mut rng));
                if options.mixup() > 0.0 {
                    shares.extend(augment::mix(options.mixup(), images, &table[first..][..count], ways, &mut rng));
                }
            }
        }
        inputs.insert(Name::Table(part), tensor(&table, &[1, episodes, count]));
        inputs.insert(Name::Images(part), tensor(&pixels, &[episodes, count, *side, *side, *channels]));
        if *input == Input::Points {
            let values: Vec<_> = samples().map(|sample| sample.target).collect();
            inputs.insert(Name::Values(part), tensor(&values, &[episodes, count, 1]));
        } else if !shares.is_empty() {
            inputs.insert(Name::Shares(part), tensor(&shares, &[episodes, count, ways]));
        }
        Ok(())
    }

    /// From what [`Self::stage`] gave, once that is on the device.
    pub fn episodes(&self, inputs: &Inputs, ways: u32, noise: Box<dyn Noise>) -> Episodes {
        let part = |part| Some(self.labelled(inputs, part, inputs.get(&Name::Table(part))?));
        Episodes {
            ways: ways.into(),
            support: part(Part::Support).expect("it is always staged"),
            query: part(Part::Query).expect("it is always staged"),
            unlabelled: part(Part::Unlabelled).map(|part| part.images),
            noise: noise.into(),
            schedule: inputs.get(&Name::Schedule).map(Tensor::shallow_clone),
        }
    }

    #[allow(unsafe_code)]
    fn labelled(&self, inputs: &Inputs, part: Part, table: &Tensor) -> Labelled {
        let (staged, labels) = (|name| inputs.get(&name).map(Tensor::shallow_clone), table.get(0));
        let images = staged(Name::Images(part)).unwrap_or_else(|| {
            let (sides, floats) = ([self.pack.side, self.pack.channels], self.pack.input == Input::Vectors);
            // SAFETY: every table is staged anew before it is used, from shards that are held until its result is read.
            unsafe { cuda::unpack(&table.get(1), &table.get(2), sides, floats) }.unflatten(0, labels.size())
        });
        let targets =
            staged(Name::Values(part)).map(Targets::Values).or(staged(Name::Shares(part)).map(Targets::Shares));
        Labelled { images, labels, targets: targets.unwrap_or(Targets::Labels) }
    }
}

fn tensor<T: tch::kind::Element>(values: &[T], shape: &[usize]) -> Tensor {
    Tensor::from_slice(values).view(shape.iter().map(|&side| side as i64).collect::<Vec<_>>().as_slice())
}
