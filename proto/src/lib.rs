//! The gRPC API of kshot, and the job spec: how it is read, completed and checked.

pub mod access;
pub mod codec;
mod display;
pub mod document;
pub mod files;
pub mod json_schema;
mod layout;
mod numeric_class;
mod object;
mod schema;
pub mod spec;

pub use numeric_class::NumericClass;
pub use object::{Object, ObjectId};
pub use schema::DESCRIPTORS;

/// The types generated from `kshot/v1/*.proto`.
#[allow(clippy::large_enum_variant)]
pub mod v1 {
    tonic::include_proto!("kshot.v1");
}

/// The release that this program belongs to.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of `work.proto`. A worker joins only a coordinator of the same one.
pub const WORK_PROTOCOL: u32 = 6;

/// Where a coordinator listens, and its clients call, unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7468";

/// Large values travel in messages of this many bytes.
pub const CHUNK_BYTES: usize = 1 << 20;

/// The largest message that either program accepts.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The most float32 values in a model, or in the output of a task: 1 GiB.
pub const MAX_VALUES: usize = 1 << 28;

/// The most data sets that a job trains on, and so the most members of an ensemble.
pub const MAX_SETS: usize = 32;

/// The most rows in a set of a few-label job, whose numbers travel as float32.
pub const MAX_ROWS: usize = 1 << 24;

/// In zero-shot learning, a score is a cosine times this, without which the softmax would be nearly flat.
pub const COSINE_SCALE: f64 = 10.0;

/// The HTTP/2 flow-control window, wide enough that a model's weights travel without waiting for acknowledgements.
pub const WINDOW_BYTES: u32 = 16 << 20;

// Weights cross the wire and reach the disk as the bytes of an `[f32]`.
const _: () = assert!(cfg!(target_endian = "little"));

/// Cuts a large value into the pieces that travel, without copying it.
pub fn chunks(bytes: bytes::Bytes) -> impl Iterator<Item = bytes::Bytes> {
    (0..bytes.len()).step_by(CHUNK_BYTES).map(move |start| bytes.slice(start..bytes.len().min(start + CHUNK_BYTES)))
}

impl v1::operation::Kind {
    /// All that it computes on, in order.
    pub fn episodes(&self) -> impl Iterator<Item = &v1::Episode> {
        let batches = match self {
            Self::Gradient(batch) | Self::Evaluate(batch) => std::slice::from_ref(batch),
            Self::Stretch(stretch) => &stretch.batches,
            Self::Describe(_) | Self::Embed(_) | Self::Routine(_) | Self::Look(_) => &[],
        };
        batches.iter().flat_map(|batch| &batch.episodes)
    }
}

impl v1::EpisodeBatch {
    pub fn blocks(&self) -> usize {
        self.episodes.len().div_ceil(self.block.max(1) as usize)
    }
}

impl v1::Failure {
    /// A failure that the job's spec or input caused.
    pub fn bad_input(cause: impl ToString) -> Self {
        Self { message: cause.to_string(), bad_input: true, of_storage: false }
    }

    /// Any other failure.
    pub fn internal(cause: impl ToString) -> Self {
        Self { message: cause.to_string(), bad_input: false, of_storage: false }
    }
}
