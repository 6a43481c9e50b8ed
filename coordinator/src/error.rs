use std::path::{Path, PathBuf};

use kshot_proto::{spec::SpecError, v1::Failure};
use tonic::{Code, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Job(#[from] Failure),
    /// The request is sound, but not now or not from this caller.
    #[error("{1}")]
    Refused(Code, String),
    #[error("there is no job {0}")]
    NoSuchJob(u64),
    #[error("{} is in use by another kshot", .0.display())]
    Locked(PathBuf),
    #[error("{what} is of format {found}, and this release of kshot reads format {supported}")]
    UnsupportedFormat { what: String, found: u32, supported: u32 },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: std::io::Error },
    #[error("the job database failed: {0}")]
    Database(#[from] rusqlite::Error),
    #[error("the job database is damaged: {0}")]
    Damaged(#[from] prost::DecodeError),
    #[error("the checkpoint store failed: {0}")]
    Checkpoints(#[from] object_store::Error),
    #[error("the job crashed: {0}")]
    Crashed(#[from] tokio::task::JoinError),
}

impl Error {
    /// Whether a disk or a store is at fault, which may recover.
    pub(crate) fn is_of_storage(&self) -> bool {
        matches!(
            self,
            Self::File { .. } | Self::Database(_) | Self::Checkpoints(_) | Self::Job(Failure { of_storage: true, .. })
        )
    }

    pub(crate) fn file(path: &Path) -> impl Fn(std::io::Error) -> Self {
        |cause| Self::File { path: path.to_owned(), cause }
    }
}

impl From<SpecError> for Error {
    fn from(error: SpecError) -> Self {
        Self::Job(error.into())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Job(failure) => failure,
            Error::NoSuchJob(_) | Error::Refused(..) => Self::bad_input(error),
            _ => Self::internal(error),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(code, message) => Self::new(code, message),
            Error::NoSuchJob(_) => Self::not_found(error.to_string()),
            Error::Job(failure) if failure.bad_input => Self::invalid_argument(failure.message),
            _ => Self::internal(error.to_string()),
        }
    }
}
