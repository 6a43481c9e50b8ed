//! Lists of names, as data sets publish their classes and splits.

use std::path::Path;

use serde_json::Value;

use super::{Cause, text::decode, tree::composed};
use crate::DataError;

/// A name on each line, or a JSON list of names or of `[group, name]`.
pub fn read(path: &Path) -> Result<Vec<String>, DataError> {
    let read = || -> Result<Vec<String>, Cause> {
        let file = super::read(path)?;
        let text = decode(&file)?;
        if !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("json")) {
            return Ok(text.split(['\n', '\r']).map(str::trim).filter(|line| !line.is_empty()).map(composed).collect());
        }
        let name =
            |entry: &Value| entry.as_array().and_then(|pair| pair.last()).unwrap_or(entry).as_str().map(composed);
        serde_json::from_str::<Vec<Value>>(&text)?
            .iter()
            .map(|entry| name(entry).ok_or_else(|| format!("{entry} is no name").into()))
            .collect()
    };
    let names = read().map_err(|cause| DataError::unreadable_for(path, cause))?;
    if names.is_empty() { Err(DataError::unreadable(path, "it holds no name")) } else { Ok(names) }
}

/// The number and the name on each of the `lines`, if all of them have both.
pub fn numbered(lines: &[String]) -> Option<Vec<(u64, String)>> {
    let parts = |line: &String| {
        line.split_once(char::is_whitespace)
            .and_then(|(number, name)| Some((number.parse().ok()?, name.trim().to_owned())))
    };
    lines.iter().map(parts).collect()
}
