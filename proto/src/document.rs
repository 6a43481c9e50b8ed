//! The one mapping between messages and the tables of TOML and JSON.
//!
//! Keys are the fields' own names, and an enum value is its name in lower case without the enum's prefix.

use std::{collections::BTreeMap, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use prost::{Message, Name};
use prost_reflect::{DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, ReflectMessage, Value};
use serde_json::Value as Json;

use crate::{
    schema::{child_key, descriptor, from_dynamic, rule, to_dynamic},
    spec::SpecError,
};

/// The table of `message`. Unset optional fields are left out.
pub fn to_json<M: Message + Name>(message: &M) -> Json {
    table(&to_dynamic(message))
}

/// The name of the first table that is set in `message`, as job files spell a method.
pub fn choice<M: Message + Name>(message: &M) -> String {
    to_json(message).as_object().and_then(|kinds| kinds.keys().next().cloned()).unwrap_or_default()
}

/// An enum field of `message` as job files spell it.
pub fn word<M: Message + Name>(message: &M, field: &str) -> String {
    to_json(message)[field].as_str().unwrap_or("unknown").to_owned()
}

/// The message that [`to_json`] made `table` of.
pub fn from_json<M: Message + Name + Default>(table: &Json) -> Result<M, SpecError> {
    let mut message = DynamicMessage::new(descriptor::<M>());
    merge(&mut message, table, "", Path::new(""))?;
    Ok(from_dynamic(&message))
}

fn table(message: &DynamicMessage) -> Json {
    let fields: Vec<_> = message.descriptor().fields().collect();
    let shown =
        fields.iter().filter(|field| message.has_field(field) || !(field.supports_presence() || field.is_map()));
    shown.map(|field| (field.name(), json(field, &message.get_field(field)))).collect()
}

fn json(field: &FieldDescriptor, value: &Value) -> Json {
    match (value, field.kind()) {
        (Value::Message(message), _) => table(message),
        (Value::List(items), _) => items.iter().map(|item| json(field, item)).collect(),
        (Value::Map(_), _) => named_tables(value).map(|(name, own)| (name, table(own))).collect(),
        (&Value::EnumNumber(number), Kind::Enum(kind)) => {
            choices(&kind).find(|choice| choice.1 == number).map_or(number.into(), |choice| choice.0.into())
        }
        (Value::String(text), _) => text.as_str().into(),
        (Value::Bytes(bytes), _) => BASE64_STANDARD.encode(bytes).into(),
        (&Value::Bool(value), _) => value.into(),
        (&Value::U32(value), _) => value.into(),
        (&Value::U64(value), _) => value.into(),
        (&Value::F64(value), _) => value.into(),
        _ => unreachable!("specs, jobs and results have no field like {}", field.full_name()),
    }
}

/// Those of a map, in the order of their names.
pub(crate) fn named_tables(map: &Value) -> impl Iterator<Item = (&str, &DynamicMessage)> {
    let entries = map.as_map().into_iter().flatten();
    BTreeMap::from_iter(entries.filter_map(|(name, own)| name.as_str().zip(own.as_message()))).into_iter()
}

/// The names that users write for an enum's values, with their numbers.
pub(crate) fn choices(kind: &EnumDescriptor) -> impl Iterator<Item = (String, i32)> {
    let prefix = kind.default_value().name().trim_end_matches("UNSPECIFIED").len();
    let set = kind.values().filter(|value| value.number() != 0);
    set.map(move |value| (value.name()[prefix..].to_lowercase(), value.number()))
}

/// Lays the table `source` over `message`, whose dotted name is `key`. Relative paths start from `base`.
pub(crate) fn merge(message: &mut DynamicMessage, source: &Json, key: &str, base: &Path) -> Result<(), SpecError> {
    let descriptor = message.descriptor();
    let names = || descriptor.fields().map(|field| field.name().to_owned());
    let Json::Object(entries) = source else {
        return Err(mismatch(key, &format!("a table with keys among {}", quoted(names())), source));
    };
    for oneof in descriptor.oneofs() {
        let given: Vec<_> = oneof.fields().map(|f| f.name().to_owned()).filter(|f| entries.contains_key(f)).collect();
        if given.len() > 1 {
            return Err(SpecError::invalid(key, format!("takes only one of {}", quoted(given))));
        }
    }
    for (name, value) in entries {
        let Some(field) = descriptor.get_field_by_name(name) else {
            let hint = match nearest(name, names()) {
                Some(known) => format!("did you mean `{}`?", child_key(key, &known)),
                None if names().next().is_none() => format!("`{key}` has no options"),
                None => format!("the keys here are {}", quoted(names())),
            };
            return Err(SpecError::UnknownKey { key: child_key(key, name), hint });
        };
        merge_field(message, &field, value, &child_key(key, name), base)?;
    }
    Ok(())
}

pub(crate) fn merge_field(
    message: &mut DynamicMessage,
    field: &FieldDescriptor,
    source: &Json,
    key: &str,
    base: &Path,
) -> Result<(), SpecError> {
    let value = if field.is_list() {
        let items = source.as_array().ok_or_else(|| mismatch(key, "a list", source))?;
        Value::List(items.iter().map(|item| scalar(field, item, key, base)).collect::<Result<_, _>>()?)
    } else if let Value::Map(mut tables) = message.get_field(field).into_owned() {
        for (name, own) in source.as_object().ok_or_else(|| mismatch(key, "a table of named tables", source))? {
            let empty = || Value::default_value_for_field(&entry_of(field));
            let inner = tables.entry(MapKey::String(name.clone())).or_insert_with(empty);
            merge(inner.as_message_mut().expect("maps hold tables"), own, &child_key(key, name), base)?;
        }
        Value::Map(tables)
    } else if let Value::Message(mut inner) = message.get_field(field).into_owned() {
        merge(&mut inner, source, key, base)?;
        Value::Message(inner)
    } else {
        scalar(field, source, key, base)?
    };
    message.set_field(field, value);
    Ok(())
}

/// What each name of a map stands for.
pub(crate) fn entry_of(map: &FieldDescriptor) -> FieldDescriptor {
    map.kind().as_message().expect("a map is a list of entries").map_entry_value_field()
}

fn scalar(field: &FieldDescriptor, source: &Json, key: &str, base: &Path) -> Result<Value, SpecError> {
    // People write counts as `1e4`, and programs write them as `5.0`.
    let whole = source.as_u64().or_else(|| source.as_f64().filter(|n| *n >= 0.0 && n.fract() == 0.0).map(|n| n as u64));
    // A class folder may be called `7`.
    let text = source.as_str().map(str::to_owned).or_else(|| source.as_i64().map(|number| number.to_string()));
    let (value, expected) = match field.kind() {
        Kind::Bool => (source.as_bool().map(Value::Bool), "true or false".to_owned()),
        Kind::Double => (source.as_f64().map(Value::F64), "a finite number".to_owned()),
        Kind::Uint64 => (whole.map(Value::U64), "a whole number, 0 or more".to_owned()),
        Kind::Uint32 => {
            (whole.and_then(|n| n.try_into().ok()).map(Value::U32), format!("a whole number from 0 to {}", u32::MAX))
        }
        Kind::String if rule(field).path => {
            let path = text.filter(|text| !text.is_empty()).map(|text| absolute(base, &text));
            (path.map(Value::String), "a path".to_owned())
        }
        Kind::String => (text.map(Value::String), "text in quotes".to_owned()),
        Kind::Enum(kind) => {
            let choice = choices(&kind).find(|(name, _)| text.as_ref().is_some_and(|t| t.eq_ignore_ascii_case(name)));
            let expected = format!("one of {}", quoted(choices(&kind).map(|choice| choice.0)));
            (choice.map(|choice| Value::EnumNumber(choice.1)), expected)
        }
        Kind::Message(descriptor) => {
            let mut item = DynamicMessage::new(descriptor);
            return merge(&mut item, source, key, base).map(|()| Value::Message(item));
        }
        _ => unreachable!("specs have no field like {}", field.full_name()),
    };
    value.ok_or_else(|| mismatch(key, &expected, source))
}

fn absolute(base: &Path, path: &str) -> String {
    // No shell expands the `~` in a job file or after `--set KEY=`.
    let path = match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => base.join(path),
    };
    path.canonicalize().unwrap_or(path).to_string_lossy().into_owned()
}

fn mismatch(key: &str, expected: &str, found: &Json) -> SpecError {
    let sort = if found.is_string() { "the text " } else { "" };
    SpecError::invalid(key, format!("must be {expected}, not {sort}{found}"))
}

pub(crate) fn quoted(names: impl IntoIterator<Item = String>) -> String {
    names.into_iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

/// The candidate that `name` is most likely a misspelling of.
pub fn nearest<S: AsRef<str>>(name: &str, candidates: impl IntoIterator<Item = S>) -> Option<S> {
    let name = name.to_lowercase();
    let scored = candidates.into_iter().map(|known| {
        let lower = known.as_ref().to_lowercase();
        // `learning_rate` is far from `rate` by letters, and near by words.
        let shares_end = name.ends_with(&format!("_{lower}")) || lower.ends_with(&format!("_{name}"));
        (strsim::jaro_winkler(&name, &lower).max(if shares_end { 0.85 } else { 0.0 }), known)
    });
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}
