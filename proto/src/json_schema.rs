//! The JSON Schema of job files, for editors.

use std::collections::HashMap;

use prost_reflect::{FieldDescriptor, Kind, MessageDescriptor};
use serde_json::{Map, Value as Json, json};

use crate::{
    document::{choices, entry_of},
    schema::{descriptor, rule},
    v1::JobSpec,
};

/// It knows each key's type, bounds and default. Rules that span several keys are left to [`crate::spec::Spec`].
pub fn of_job_files() -> Json {
    let mut definitions = Map::new();
    let mut schema = table(&descriptor::<JobSpec>(), &mut definitions);
    schema["properties"]["$schema"] = json!({"type": "string", "description": "For editors. kshot ignores it."});
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "A kshot job".into();
    schema["definitions"] = definitions.into();
    schema
}

fn table(message: &MessageDescriptor, definitions: &mut Map<String, Json>) -> Json {
    let file = message.parent_file();
    let locations = file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location);
    let comments: HashMap<_, _> = locations.map(|own| (own.path.as_slice(), own.leading_comments())).collect();
    let describe = |schema: &mut Json, path: &[i32]| {
        if let Some(comment) = comments.get(path).filter(|comment| !comment.is_empty()) {
            schema["description"] = Vec::from_iter(comment.split_whitespace()).join(" ").into();
        }
    };

    let mut schema = json!({"type": "object", "additionalProperties": false, "properties": {}});
    describe(&mut schema, message.path());
    for field in message.fields() {
        let mut own = match (field.is_map(), field.is_list()) {
            (true, _) => json!({"type": "object", "additionalProperties": value(&entry_of(&field), definitions)}),
            (_, true) => json!({"type": "array", "items": value(&field, definitions)}),
            _ => value(&field, definitions),
        };
        describe(&mut own, field.path());
        schema["properties"][field.name()] = own;
    }
    let required = message.fields().filter(|field| rule(field).required);
    schema["required"] = required.map(|field| field.name().to_owned()).collect();
    let exactly_one = |oneof: prost_reflect::OneofDescriptor| json!({"oneOf": Vec::from_iter(oneof.fields().map(|field| json!({"required": [field.name()]})))});
    let oneofs = Vec::from_iter(message.oneofs().filter(|oneof| !oneof.is_synthetic()).map(exactly_one));
    if !oneofs.is_empty() {
        schema["allOf"] = oneofs.into();
    }
    schema
}

fn value(field: &FieldDescriptor, definitions: &mut Map<String, Json>) -> Json {
    let mut schema = match field.kind() {
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Double => json!({"type": "number"}),
        Kind::Uint32 | Kind::Uint64 => json!({"type": "integer", "minimum": 0}),
        // A class may be called `7`.
        Kind::String if field.is_list() => json!({"type": ["string", "integer"]}),
        Kind::String => json!({"type": "string"}),
        Kind::Enum(kind) => json!({"enum": Vec::from_iter(choices(&kind).map(|choice| choice.0))}),
        Kind::Message(message) => {
            if !definitions.contains_key(message.name()) {
                let own = table(&message, definitions);
                definitions.insert(message.name().to_owned(), own);
            }
            // Draft 7 ignores whatever stands beside a bare reference.
            json!({"allOf": [{"$ref": format!("#/definitions/{}", message.name())}]})
        }
        _ => unreachable!("specs have no field like {}", field.full_name()),
    };
    let rule = rule(field);
    let bounds = [
        ("minimum", rule.min),
        ("maximum", rule.max),
        ("exclusiveMinimum", rule.above),
        ("exclusiveMaximum", rule.below),
    ];
    for (name, bound) in bounds.into_iter().filter_map(|(name, bound)| Some((name, bound?))) {
        schema[name] = bound.into();
    }
    if let Ok(default) = serde_json::from_str(&rule.default) {
        schema["default"] = default;
    }
    schema
}
