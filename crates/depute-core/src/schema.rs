//! JSON Schemas for arguments and answers.

use std::fmt;
use std::sync::{Arc, OnceLock};

use jsonschema::{Draft, Validator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::message::raw_json;

const MOST_FAULTS: usize = 5;
/// Parts of the keywords that drafts 7 and 2020-12 do not read alike.
const DIFFER_BY_DRAFT: [&str; 10] = [
    "\"$",
    "\"items\":[",
    "prefixItems",
    "additionalItems",
    "\"dependen",
    "unevaluated",
    "Contains\"",
    "contentMediaType",
    "contentEncoding",
    "contentSchema",
];

/// A JSON Schema, encoded once and compiled when it is first needed.
#[derive(Clone)]
pub struct Schema(Arc<Inner>);

struct Inner {
    value: Value,
    encoded: Arc<RawValue>,
    validator: OnceLock<Result<Validator, String>>,
    decodes: Option<fn(&str) -> serde_json::Result<()>>,
}

impl Schema {
    /// Wraps a schema. [`Schema::compile`] says whether it is valid.
    pub fn new(value: Value) -> Self {
        Self::build(value, None)
    }

    /// A schema that accepts only what also decodes as `T`, which may have rules of its own.
    pub fn for_type<T: DeserializeOwned>(value: Value) -> Self {
        Self::build(value, Some(|text| serde_json::from_str::<T>(text).map(drop)))
    }

    fn build(value: Value, decodes: Option<fn(&str) -> serde_json::Result<()>>) -> Self {
        let encoded = raw_json(&value);
        Self(Arc::new(Inner { value, encoded, validator: OnceLock::new(), decodes }))
    }

    /// The schema as JSON.
    pub fn value(&self) -> &Value {
        &self.0.value
    }

    /// The schema as JSON text.
    pub fn as_str(&self) -> &str {
        self.0.encoded.get()
    }

    /// Compiles the schema, or says what is wrong with it. No `$ref` is ever fetched.
    pub fn compile(&self) -> Result<(), String> {
        self.validator().map(drop)
    }

    fn validator(&self) -> Result<&Validator, String> {
        let compile = || {
            let mut options = jsonschema::options().offline();
            // The first schema costs far less to compile as draft 7, and most mean the same in it.
            if !DIFFER_BY_DRAFT.iter().any(|keyword| self.as_str().contains(keyword)) {
                options = options.with_draft(Draft::Draft7).should_validate_formats(false);
            }
            let built = options.build(&self.0.value);
            built.map_err(|error| format!("not a valid JSON Schema: {}", describe(&error)))
        };
        self.0.validator.get_or_init(compile).as_ref().map_err(Clone::clone)
    }

    /// Checks JSON text, and names the first few faults.
    pub fn check(&self, json: &str) -> Result<(), String> {
        let validator = self.validator()?;
        let value = serde_json::from_str(json).map_err(|error| format!("invalid JSON: {error}"))?;
        // We would check a repeated key's last value, and a tool might read its first.
        if members_written(json) != members(&value) {
            return Err("a key is given twice".into());
        }
        if !validator.is_valid(&value) {
            let faults = validator.iter_errors(&value).take(MOST_FAULTS);
            return Err(faults.map(|fault| describe(&fault)).collect::<Vec<_>>().join("; "));
        }
        self.0.decodes.map_or(Ok(()), |decodes| decodes(json).map_err(|error| error.to_string()))
    }
}

fn members(value: &Value) -> usize {
    match value {
        Value::Object(fields) => fields.len() + fields.values().map(members).sum::<usize>(),
        Value::Array(items) => items.iter().map(members).sum(),
        _ => 0,
    }
}

/// In valid JSON, each colon outside a string is one member.
fn members_written(json: &str) -> usize {
    let (mut bytes, mut count, mut is_in_string) = (json.bytes(), 0, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b':' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

fn describe(error: &jsonschema::ValidationError<'_>) -> String {
    // A message quotes the offending value, which may be megabytes long.
    let value = error.instance().to_string();
    let message = match value.len() > 200 {
        true => error.masked_with(format!("{value:.200}...")).to_string(),
        false => error.to_string(),
    };
    match error.instance_path().to_string().trim_start_matches('/') {
        "" => format!("{message:.1000}"),
        path => format!("`{path:.200}`: {message:.1000}"),
    }
}

impl From<Value> for Schema {
    fn from(value: Value) -> Self {
        Self::new(value)
    }
}

impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Schema {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.encoded.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Schema {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::new)
    }
}
