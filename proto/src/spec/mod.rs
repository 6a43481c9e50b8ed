//! Job specs: read from text as a [`Draft`], then completed and checked once into a [`Spec`].

mod additions;
mod data;
mod draft;
mod few_label;
mod few_shot;
mod resolve;
mod rules;

use std::path::PathBuf;

use prost::{Message, Name};

pub use draft::Draft;
pub use few_label::{FewLabelSpec, Goal};
pub use few_shot::FewShotSpec;
pub use resolve::{EmbedSpec, Kind, Spec};

use crate::{document::to_json, schema::child_key, v1::Failure};

#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("unknown key `{key}`; {hint}")]
    UnknownKey { key: String, hint: String },
    #[error("`{key}` {problem}")]
    Invalid { key: String, problem: String },
}

impl SpecError {
    pub fn invalid(key: &str, problem: impl Into<String>) -> Self {
        Self::Invalid { key: key.to_owned(), problem: problem.into() }
    }
}

/// Refuses the first of `names` that is set in `table`, whose own name is `parent`.
fn refuse_keys<M: Message + Name>(table: &M, parent: &str, names: &[&str], problem: &str) -> Result<(), SpecError> {
    let table = to_json(table);
    let set = names.iter().find(|name| table.get(name).is_some());
    set.map_or(Ok(()), |name| Err(SpecError::invalid(&child_key(parent, name), problem)))
}

impl From<SpecError> for Failure {
    fn from(error: SpecError) -> Self {
        Self::bad_input(error)
    }
}
