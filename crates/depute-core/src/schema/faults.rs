//! Saying why a value does not fit its schema, at a cost in proportion to the value.
//!
//! The validator gathers every fault of every branch of a union before it reports one. In a
//! recursive schema that multiplies with each level, so faults are sought with a rewritten schema.

use jsonschema::error::ValidationErrorKind;
use jsonschema::{ValidationError, Validator};
use serde_json::{Map, Value, json};

const MOST_FAULTS: usize = 5;
/// Only the first fault of a longer text is sought: each costs hundreds of bytes.
const MOST_BYTES_SEARCHED: usize = 16 << 10;

/// A schema of the same meaning, in which each union is a condition, and so only passes or fails.
pub(super) fn with_unions_closed(schema: &Value) -> Value {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => return schemas.iter().map(with_unions_closed).collect(),
        _ => return schema.clone(),
    };
    let (mut closed, mut unions) = (Map::new(), Map::new());
    for (word, value) in keywords {
        match (word.as_str(), value) {
            ("$ref", Value::String(target)) => closed.insert(word.clone(), moved(target).into()),
            ("anyOf" | "oneOf", Value::Array(_)) => {
                unions.insert(word.clone(), with_unions_closed(value))
            }
            _ => closed.insert(word.clone(), with_unions_closed(value)),
        };
    }
    if !unions.is_empty() {
        let own = ["if", "then", "else"].into_iter().filter_map(|word| closed.remove_entry(word));
        let own = Value::Object(own.collect());
        if let Value::Array(all) = closed.entry("allOf").or_insert(json!([])) {
            all.push(own);
        }
        closed.insert("else".into(), optional(&unions).cloned().unwrap_or(false.into()));
        closed.insert("if".into(), unions.into());
    }
    closed.into()
}

fn moved(target: &str) -> String {
    target.replace("/anyOf/", "/if/anyOf/").replace("/oneOf/", "/if/oneOf/")
}

/// The `T` of "a `T` or null", whose own faults say more than that the union failed.
fn optional(unions: &Map<String, Value>) -> Option<&Value> {
    match unions.get("anyOf")?.as_array()?.as_slice() {
        // Copying a union inside would double the schema at each level.
        [kind, null] if *null == json!({"type": "null"}) => {
            Some(kind).filter(|kind| !kind.to_string().contains("\"else\":"))
        }
        _ => None,
    }
}

/// The first few faults of a value that is known to have one.
pub(super) fn explain(explainer: Option<&Validator>, value: &Value, bytes: usize) -> String {
    let faults = explainer.map_or_else(Vec::new, |explainer| match bytes > MOST_BYTES_SEARCHED {
        true => Vec::from_iter(explainer.validate(value).err()),
        false => explainer.iter_errors(value).take(MOST_FAULTS).collect(),
    });
    match faults.is_empty() {
        true => "it does not fit the schema".into(),
        false => faults.iter().map(describe).collect::<Vec<_>>().join("; "),
    }
}

pub(super) fn describe(error: &ValidationError<'_>) -> String {
    // A message quotes the offending value, which may be megabytes long.
    let value = error.instance().to_string();
    let is_long = value.len() > 200;
    let value = if is_long { format!("{value:.200}...") } else { value };
    let message = match error.kind() {
        ValidationErrorKind::FalseSchema if error.schema_path().as_str().ends_with("/else") => {
            format!("{value} does not fit the schema's `anyOf` or `oneOf`")
        }
        _ if is_long => error.masked_with(value).to_string(),
        _ => error.to_string(),
    };
    match error.instance_path().to_string().trim_start_matches('/') {
        "" => format!("{message:.1000}"),
        path => format!("`{path:.200}`: {message:.1000}"),
    }
}
