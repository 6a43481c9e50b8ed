//! Decoded images in content-addressed, memory-mapped shards.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use kshot_proto::{
    Object, ObjectId,
    v1::{Input, Sample, Shards},
};
use rayon::prelude::*;

use crate::{Catalog, Class, DataError, DiskCache, Preprocessing, Spool};

const SHARD_BYTES: usize = 16 << 20;
const MAX_PACK_BYTES: usize = 256 << 30;
const CACHED_BYTES: u64 = 8 << 30;

/// Images or vectors, all of one size.
pub struct Pack {
    /// The bytes of one.
    each: usize,
    images_per_shard: usize,
    shards: Vec<Object>,
}

/// Builds a pack while holding one shard in memory.
pub struct PackWriter {
    pack: Pack,
    shard_bytes: usize,
    pending: Vec<u8>,
    spool: Spool,
}

impl PackWriter {
    /// For images of `each` bytes.
    pub fn new(each: usize, spool: &Spool) -> Self {
        let pack = Pack { each, images_per_shard: (SHARD_BYTES / each).max(1), shards: Vec::new() };
        Self { shard_bytes: pack.images_per_shard * each, pack, pending: Vec::new(), spool: spool.clone() }
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<(), DataError> {
        while let Some((filling, rest)) = bytes.split_at_checked(self.shard_bytes - self.pending.len()) {
            self.pending.extend(filling);
            self.flush()?;
            bytes = rest;
        }
        self.pending.extend(bytes);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Pack, DataError> {
        self.flush().map(|()| self.pack)
    }

    fn flush(&mut self) -> Result<(), DataError> {
        if !self.pending.is_empty() {
            let file = self.spool.store(&self.pending)?;
            self.pack.shards.push(Object::lasting(&self.pending, move || file.read(false)));
            self.pending.clear();
        }
        Ok(())
    }
}

impl Pack {
    /// Rows of `width` that few tasks will read, which stay in memory.
    pub fn of_floats(values: Vec<f32>, width: usize) -> Self {
        let images_per_shard = (values.len() / width).max(1);
        Self { each: width * size_of::<f32>(), images_per_shard, shards: vec![Object::from_floats(values)] }
    }

    /// Decodes on every core, unless the cache has the pixels of unchanged files. Also gives a hash of each image.
    pub fn build(
        catalog: &Catalog,
        preprocessing: Preprocessing,
        spool: &Spool,
    ) -> Result<(Self, Vec<u64>), DataError> {
        let each = catalog.width().map_or(preprocessing.image_bytes(), |width| width as usize * size_of::<f32>());
        let count = catalog.image_count();
        if count * each > MAX_PACK_BYTES {
            let (size, limit) = ((count * each) >> 30, MAX_PACK_BYTES >> 30);
            let problem = format!("makes {count} images take {size} GiB, and the limit is {limit} GiB");
            return Err(DataError::invalid("data.image_size", problem));
        }
        let (mut writer, mut hashes) = (PackWriter::new(each, spool), vec![0; count]);
        let step = writer.pack.images_per_shard;
        let mut cache = DiskCache::new("images", CACHED_BYTES);
        for (first, hashes) in (0..).step_by(step).zip(hashes.chunks_mut(step)) {
            let key = cache_key(catalog, first..first + hashes.len(), preprocessing);
            match key.and_then(|key| cache.get(key)).filter(|pixels| pixels.len() == hashes.len() * each) {
                Some(pixels) => writer.pending = pixels,
                None => {
                    writer.pending.resize(hashes.len() * each, 0);
                    let decode = |(position, pixels): (usize, &mut [u8])| {
                        catalog.pixels(first + position, preprocessing).map(|own| pixels.copy_from_slice(&own))
                    };
                    // The first, so that the same broken file is named every time.
                    writer
                        .pending
                        .par_chunks_mut(each)
                        .enumerate()
                        .map(decode)
                        .find_first(Result::is_err)
                        .transpose()?;
                    key.inspect(|&key| cache.put(key, &writer.pending));
                }
            }
            writer.pending.par_chunks(each).zip(hashes).for_each(|(pixels, hash)| *hash = fingerprint(pixels));
            writer.flush()?;
        }
        Ok((writer.finish()?, hashes))
    }

    /// Identifies the pixels and their `classes`, wherever the files are kept.
    pub fn digest(&self, classes: &[Class]) -> String {
        let mut digest = blake3::Hasher::new();
        for Class { name, images, group, published } in classes {
            digest.update(&images.end.to_le_bytes()).update(&[published.map_or(3, |split| split as u8)]);
            for text in [name, group.as_deref().unwrap_or_default()] {
                digest.update(blake3::hash(text.as_bytes()).as_bytes());
            }
        }
        for shard in &self.shards {
            digest.update(&shard.id().to_wire());
        }
        digest.finalize().to_string()
    }

    /// The stored bytes of `samples`, unturned.
    pub fn read(&self, samples: &[Sample]) -> Vec<u8> {
        let shard = |sample: &Sample| sample.image as usize / self.images_per_shard;
        let mut bytes = Vec::new();
        for run in samples.chunk_by(|a, b| shard(a) == shard(b)) {
            let stored = self.shards[shard(&run[0])].bytes();
            run.iter().for_each(|sample| {
                bytes.extend(&stored[sample.image as usize % self.images_per_shard * self.each..][..self.each])
            });
        }
        bytes
    }

    /// The shards that hold `images`: as a task names them, and as its inputs.
    pub fn shards_of(&self, images: impl Iterator<Item = u32>) -> (Shards, Vec<Object>) {
        let mut wanted = vec![false; self.shards.len()];
        images.for_each(|image| wanted[image as usize / self.images_per_shard] = true);
        let used: BTreeMap<_, _> = (0..).zip(&self.shards).filter(|&(index, _)| wanted[index as usize]).collect();
        let objects = used.iter().map(|(&index, shard)| (index, shard.id().to_wire())).collect();
        (Shards { images_per_shard: self.images_per_shard as u32, objects }, used.into_values().cloned().collect())
    }
}

pub(crate) fn fingerprint(pixels: &[u8]) -> u64 {
    bytemuck::pod_read_unaligned(&blake3::hash(pixels).as_bytes()[..8])
}

/// What the pixels of these images depend on, unless some of them have no file.
fn cache_key(catalog: &Catalog, images: Range<usize>, preprocessing: Preprocessing) -> Option<ObjectId> {
    let stamps: Vec<_> = images.into_par_iter().map(|image| catalog.images.stamp(image)).collect::<Option<_>>()?;
    let decoder = format!("{} {preprocessing:?}", env!("BUILD_DIGEST"));
    Some(ObjectId::of(&[decoder.as_bytes(), bytemuck::cast_slice(stamps.as_flattened())].concat()))
}

/// The part of a pack that a worker has fetched for a task.
pub struct PackView {
    pub input: Input,
    pub side: usize,
    pub channels: usize,
    pub images_per_shard: u32,
    pub shards: BTreeMap<u32, Bytes>,
}

impl PackView {
    /// Appends the sample to `out`, with pixels as values from 0 to 1. `None` if it is not in these shards.
    pub fn read(&self, sample: &Sample, out: &mut Vec<f32>) -> Option<()> {
        let stored = || self.locate(sample).map(|(shard, bytes)| &self.shards[&shard][bytes]);
        match self.input {
            Input::Points => out.push(sample.input),
            Input::Vectors => {
                out.extend(stored()?.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
            }
            _ => self.turn(stored()?, sample.quarter_turns, out),
        }
        Some(())
    }

    /// The number of the sample's shard, and its bytes there. `None` if it is not in these shards.
    pub fn locate(&self, sample: &Sample) -> Option<(u32, Range<usize>)> {
        let each =
            self.side * self.side * self.channels * if self.input == Input::Vectors { size_of::<f32>() } else { 1 };
        let shard = sample.image.checked_div(self.images_per_shard)?;
        let start = (sample.image % self.images_per_shard) as usize * each;
        (start + each <= self.shards.get(&shard)?.len()).then_some((shard, start..start + each))
    }

    fn turn(&self, image: &[u8], quarter_turns: u32, out: &mut Vec<f32>) {
        let (side, channels) = (self.side, self.channels);
        let scale = |&value: &u8| f32::from(value) * (1.0 / 255.0);

        // The source pixel of the top left corner, and how it moves with each step down and each step right.
        let (row, last) = (side as isize, side as isize - 1);
        let (corner, down, right) = match quarter_turns % 4 {
            0 => return out.extend(image.iter().map(scale)),
            1 => (last, -1, row),
            2 => (last * row + last, -row, -1),
            _ => (last * row, 1, -row),
        };
        for y in 0..row {
            let sources = (0..row).map(|x| (corner + y * down + x * right) as usize);
            match channels {
                1 => out.extend(sources.map(|source| scale(&image[source]))),
                _ => out.extend(sources.flat_map(|source| image[source * channels..][..channels].iter().map(scale))),
            }
        }
    }
}
