//! Applies the `rule` options of `spec.proto`: defaults, then bounds.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, ReflectMessage, Value};

use super::SpecError;
use crate::{
    document::{choices, merge_field, named_tables, quoted},
    schema::{child_key, from_dynamic, rule, to_dynamic},
    v1::{JobSpec, Rule},
};

pub fn apply(spec: &JobSpec) -> Result<JobSpec, SpecError> {
    let mut root = to_dynamic(spec);
    // A key that copies another can be filled only once that other has its default, hence two rounds.
    complete(&mut root, None, "")?;
    let defaults = root.clone();
    complete(&mut root, Some(&defaults), "")?;
    Ok(from_dynamic(&root))
}

fn complete(message: &mut DynamicMessage, root: Option<&DynamicMessage>, parent: &str) -> Result<(), SpecError> {
    let descriptor = message.descriptor();
    for oneof in descriptor.oneofs().filter(|oneof| !oneof.is_synthetic()) {
        if !oneof.fields().any(|field| message.has_field(&field)) {
            let choices = oneof.fields().map(|field| match field.kind() {
                Kind::Message(_) => format!("[{parent}.{}]", field.name()),
                _ => child_key(parent, field.name()),
            });
            return Err(SpecError::invalid(parent, format!("needs one of {}", quoted(choices))));
        }
    }
    for field in descriptor.fields() {
        let (key, rule) = (child_key(parent, field.name()), rule(&field));
        if !message.has_field(&field) {
            if !rule.default.is_empty() {
                let default = serde_json::from_str(&rule.default).expect("defaults in spec.proto are JSON");
                merge_field(message, &field, &default, &key, Path::new(""))?;
            } else if let Some(root) = root.filter(|_| !rule.same_as.is_empty()) {
                let value = look_up(if rule.same_as.contains('.') { root } else { message }, &rule.same_as);
                message.set_field(&field, value);
            } else if rule.required {
                return Err(SpecError::invalid(&key, "is required"));
            } else {
                continue;
            }
        }
        match message.get_field_mut(&field) {
            Value::Message(inner) => complete(inner, root, &key)?,
            Value::Map(tables) => {
                for (name, inner) in BTreeMap::from_iter(tables) {
                    let key = child_key(&key, name.as_str().unwrap_or_default());
                    inner.as_message_mut().map_or(Ok(()), |inner| complete(inner, root, &key))?;
                }
            }
            value => check(&field, value, &rule).map_err(|problem| SpecError::invalid(&key, problem))?,
        }
    }
    Ok(())
}

pub fn paths(message: &DynamicMessage, parent: &str) -> Vec<(String, PathBuf)> {
    let of_field = |(field, value): (FieldDescriptor, &Value)| match value {
        Value::Message(inner) => paths(inner, &child_key(parent, field.name())),
        Value::Map(_) => {
            let key = child_key(parent, field.name());
            named_tables(value).flat_map(|(name, inner)| paths(inner, &child_key(&key, name))).collect()
        }
        Value::String(path) if rule(&field).path => vec![(child_key(parent, field.name()), path.into())],
        _ => Vec::new(),
    };
    message.fields().flat_map(of_field).collect()
}

fn look_up(start: &DynamicMessage, key: &str) -> Value {
    key.split('.').fold(Value::Message(start.clone()), |table, name| {
        let value = table.as_message().and_then(|message| message.get_field_by_name(name));
        value.expect("`same_as` in spec.proto names a key").into_owned()
    })
}

fn check(field: &FieldDescriptor, value: &Value, rule: &Rule) -> Result<(), String> {
    let number = match (value, field.kind()) {
        (&Value::U32(number), _) => f64::from(number),
        (&Value::U64(number), _) => number as f64,
        (&Value::F64(number), _) => number,
        (&Value::EnumNumber(number), Kind::Enum(kind)) if choices(&kind).all(|choice| choice.1 != number) => {
            return Err(format!("must be one of {}", quoted(choices(&kind).map(|choice| choice.0))));
        }
        (Value::String(path), _) if rule.path && Path::new(path).is_relative() => {
            return Err(format!("must be an absolute path on the coordinator's machine, not {path:?}"));
        }
        _ => return Ok(()),
    };
    let broken = [
        ("at least", rule.min.filter(|&min| number < min)),
        ("at most", rule.max.filter(|&max| number > max)),
        ("above", rule.above.filter(|&above| number <= above)),
        ("below", rule.below.filter(|&below| number >= below)),
    ];
    match broken.into_iter().find_map(|(relation, bound)| Some((relation, bound?))) {
        Some((relation, bound)) => Err(format!("must be {relation} {bound}, not {number}")),
        None if number.is_finite() => Ok(()),
        None => Err(format!("must be a finite number, not {number}")),
    }
}
