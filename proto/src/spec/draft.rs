//! Reading a job from a file and from `--set` arguments.

use std::{fs::File, io::Read, path::Path};

use prost_reflect::DynamicMessage;
use serde_json::{Value as Json, json};

use super::SpecError;
use crate::{
    document::merge,
    schema::{descriptor, from_dynamic, to_dynamic},
    v1::JobSpec,
};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// A job as its author wrote it: every key is known and has the right type, but no default is filled in.
#[derive(Clone, Debug)]
pub struct Draft(DynamicMessage);

impl Default for Draft {
    fn default() -> Self {
        Self(DynamicMessage::new(descriptor::<JobSpec>()))
    }
}

impl Draft {
    /// Reads JSON if the name ends in `.json`, and TOML otherwise.
    pub fn from_file(path: &Path) -> Result<Self, SpecError> {
        let unreadable = |cause: String| SpecError::Unreadable { path: path.to_owned(), cause };
        let mut bytes = Vec::new();
        let absolute = File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .and_then(|_| std::path::absolute(path))
            .map_err(|error| unreadable(error.to_string()))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(unreadable(format!("a job file holds at most {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if malformed {
            return Err(unreadable("it is not UTF-8 text; save it as UTF-8".to_owned()));
        }
        Self::from_text(&text, &absolute)
    }

    /// Reads `text` as the contents of the file `path`.
    pub fn from_text(text: &str, path: &Path) -> Result<Self, SpecError> {
        // TOML's type of table serves JSON too, because it refuses a key that is given twice.
        let table: Result<toml::Table, _> =
            if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
                let advice = "which no key takes; leave the key out";
                serde_json::from_str(text)
                    .map_err(|error| error.to_string().replace("expected any valid TOML value", advice))
            } else {
                toml::from_str(text).map_err(|error| error.to_string())
            };
        let mut table = table.map_err(|cause| SpecError::Unreadable { path: path.to_owned(), cause })?;
        // How a JSON file tells an editor where its schema is.
        table.remove("$schema");
        let mut draft = Self::default();
        draft.merge(&json!(table), path.parent().unwrap_or(path))?;
        Ok(draft)
    }

    /// Lays a table of keys over the draft. Relative paths start from `base`.
    pub fn merge(&mut self, table: &Json, base: &Path) -> Result<(), SpecError> {
        merge(&mut self.0, table, "", base)
    }

    /// Sets the dotted `key`.
    pub fn put(&mut self, key: &str, value: Json, base: &Path) -> Result<(), SpecError> {
        self.merge(&key.rsplit('.').fold(value, |inner, name| json!({name: inner})), base)
    }

    /// Applies `KEY=VALUE`, where the value is written as in TOML and text needs no quotes.
    pub fn set(&mut self, assignment: &str, base: &Path) -> Result<(), SpecError> {
        let Some((key, text)) = assignment.split_once('=').map(|(key, text)| (key.trim(), text.trim())) else {
            return Err(SpecError::invalid(assignment, "needs a value, as in `--set train.updates=500`"));
        };
        let mut apply = |value| self.put(key, value, base);
        match (text.parse::<toml::Value>(), text.parse::<f64>()) {
            (Ok(value @ (toml::Value::String(_) | toml::Value::Array(_) | toml::Value::Table(_))), _) => {
                apply(json!(value))
            }
            // A key that takes text keeps what was typed, as in `name=1.50`.
            (Ok(value), _) => apply(json!(text)).or_else(|_| apply(json!(value))),
            (_, Ok(number)) => apply(json!(text)).or_else(|_| apply(json!(number))),
            _ => apply(json!(text)),
        }
    }

    /// A draft that starts as `message`.
    pub fn from_message(message: &JobSpec) -> Self {
        Self(to_dynamic(message))
    }

    pub fn into_message(self) -> JobSpec {
        from_dynamic(&self.0)
    }
}
