//! Checkpoints: a safetensors file of buffers, and a manifest that is written last and vouches for it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::TryStreamExt;
use kshot_jobs::Snapshot;
use kshot_proto::{Object, ObjectId, v1::Failure};
use object_store::{
    ObjectStore, ObjectStoreExt, PutPayload, RetryConfig, aws::AmazonS3Builder, local::LocalFileSystem, path::Path,
    prefix::PrefixStore,
};
use safetensors::{
    Dtype, SafeTensors,
    tensor::{Metadata, TensorInfo},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Error, numerics::NumericHistory, scheduler::JobId};

const FORMAT: u32 = 1;
/// The earlier ones are there in case the latest is damaged. Each holds the best weights so far.
const KEPT: u64 = 3;
const BUFFERS: &str = "safetensors";
const MANIFEST: &str = "json";

#[derive(Clone)]
pub struct Checkpoint {
    pub snapshot: Snapshot,
    pub numerics: NumericHistory,
}

#[derive(Serialize, Deserialize)]
struct Contents {
    buffers_blake3: String,
    #[serde(flatten)]
    numerics: NumericHistory,
    state: Value,
}

#[derive(Clone)]
pub struct Checkpoints(Arc<dyn ObjectStore>);

impl Checkpoints {
    pub fn in_folder(folder: &std::path::Path) -> Result<Self, Error> {
        std::fs::create_dir_all(folder).map_err(Error::file(folder))?;
        Ok(Self(Arc::new(LocalFileSystem::new_with_prefix(folder)?.with_fsync(true))))
    }

    /// `location` is a folder or `s3://BUCKET/PREFIX`. Coordinators may share it, each under its own `name`.
    pub fn at(location: &str, name: &str) -> Result<Self, Error> {
        let (bucket, prefix) = match location.split_once("://") {
            None => return Self::in_folder(&std::path::Path::new(location).join(name)),
            Some(("s3", rest)) => rest.split_once('/').unwrap_or((rest, "")),
            Some(_) => {
                return Err(Failure::bad_input(format!(
                    "checkpoints go to a folder or to s3://BUCKET/PREFIX, not to {location}"
                ))
                .into());
            }
        };
        // A job that cannot be saved should soon stand still and say so.
        let retry = RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(15), ..RetryConfig::default() };
        let store = AmazonS3Builder::from_env().with_bucket_name(bucket).with_retry(retry).build()?;
        Ok(Self(Arc::new(PrefixStore::new(store, format!("{prefix}/{name}")))))
    }

    /// Fails unless the store takes a file.
    pub async fn probe(&self) -> Result<(), Error> {
        self.0.put(&"format".into(), FORMAT.to_string().into()).await.map(drop).map_err(Error::from)
    }

    pub async fn save(&self, job: JobId, checkpoint: Checkpoint) -> Result<(), Error> {
        let Checkpoint { snapshot: Snapshot { state, buffers }, numerics } = checkpoint;
        let buffers = encode(&buffers);
        let parts = buffers.clone();
        let hashing = tokio::task::spawn_blocking(move || {
            parts.iter().fold(&mut blake3::Hasher::new(), |hasher, part| hasher.update(part)).finalize().to_string()
        });
        let earlier = self.files(job).await?;
        let complete = || earlier.iter().filter(|(_, path)| path.extension() == Some(MANIFEST));
        let number = complete().map(|(number, _)| number + 1).max().unwrap_or(1);
        self.0.put(&file(job, number, BUFFERS), buffers).await?;
        let contents = json!(Contents { buffers_blake3: hashing.await?, numerics, state });
        let manifest = json!({"format": FORMAT, "blake3": hash(contents.to_string().as_bytes()), "contents": contents});
        self.0.put(&file(job, number, MANIFEST), manifest.to_string().into()).await?;
        for (_, path) in earlier.iter().filter(|(own, _)| own + KEPT <= number) {
            self.0.delete(path).await?;
        }
        Ok(())
    }

    /// The newest checkpoint that is intact. With none, the job starts again, and arrives at the same result.
    pub async fn latest(&self, job: JobId) -> Result<Option<Checkpoint>, Error> {
        for (number, path) in
            self.files(job).await?.into_iter().rev().filter(|(_, path)| path.extension() == Some(MANIFEST))
        {
            let manifest: Value = serde_json::from_slice(&self.read(&path).await?).unwrap_or_default();
            if let Some(found) = manifest["format"].as_u64().filter(|&found| found > FORMAT.into()) {
                let what = format!("the checkpoint {path}");
                return Err(Error::UnsupportedFormat { what, found: found as u32, supported: FORMAT });
            }
            match decode(&manifest, &self.read(&file(job, number, BUFFERS)).await?) {
                Some(checkpoint) => return Ok(Some(checkpoint)),
                None => tracing::warn!("the checkpoint {path} is damaged; going back to an earlier point"),
            }
        }
        Ok(None)
    }

    /// A missing file reads as an empty one, which is damaged.
    async fn read(&self, path: &Path) -> Result<bytes::Bytes, Error> {
        match self.0.get(path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(bytes::Bytes::new()),
            found => Ok(found?.bytes().await?),
        }
    }

    /// In the order of their checkpoints' numbers.
    async fn files(&self, job: JobId) -> Result<BTreeSet<(u64, Path)>, Error> {
        let listed: Vec<_> = self.0.list(Some(&job.0.to_string().into())).try_collect().await?;
        let number = |path: &Path| path.filename()?.split_once('.')?.0.parse().ok();
        Ok(listed.into_iter().filter_map(|meta| Some((number(&meta.location)?, meta.location))).collect())
    }
}

fn file(job: JobId, number: u64, extension: &str) -> Path {
    format!("{}/{number:08}.{extension}", job.0).into()
}

/// The parts of a safetensors file, which share the buffers' memory. Joining them would take longer than writing them.
fn encode(buffers: &BTreeMap<String, Object>) -> PutPayload {
    let mut end = 0;
    let describe = |(name, buffer): (&String, &Object)| {
        let (count, start) = (buffer.floats().len(), end);
        end += count * size_of::<f32>();
        (name.clone(), TensorInfo { dtype: Dtype::F32, shape: vec![count], data_offsets: (start, end) })
    };
    let header = Metadata::new(None, buffers.iter().map(describe).collect()).expect("the buffers follow each other");
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let start = [&(header.len() as u64).to_le_bytes(), header.as_slice()].concat();
    std::iter::once(start.into()).chain(buffers.values().map(Object::bytes)).collect()
}

fn decode(manifest: &Value, buffers: &[u8]) -> Option<Checkpoint> {
    let Contents { buffers_blake3, numerics, state } = Contents::deserialize(&manifest["contents"]).ok()?;
    if manifest["blake3"] != hash(manifest["contents"].to_string().as_bytes()) || buffers_blake3 != hash(buffers) {
        return None;
    }
    let tensors = SafeTensors::deserialize(buffers).ok()?.tensors().into_iter();
    let buffers =
        tensors.map(|(name, view)| (name, Object::from_floats(bytemuck::pod_collect_to_vec(view.data())))).collect();
    Some(Checkpoint { snapshot: Snapshot { state, buffers }, numerics })
}

fn hash(bytes: &[u8]) -> String {
    ObjectId::of(bytes).to_string()
}
