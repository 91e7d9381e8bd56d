//! JSON Schemas for arguments and answers.

mod faults;

use std::fmt;
use std::sync::{Arc, OnceLock};

use jsonschema::{Draft, Validator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use self::faults::Explainer;
use crate::message::raw_json;

/// Parts of the keywords that drafts 7 and 2020-12 do not read alike.
const DIFFER_BY_DRAFT: [&str; 11] = [
    "\"$",
    "\"items\":[",
    "\"pattern",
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
    explainer: OnceLock<Explainer>,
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
        let (validator, explainer) = Default::default();
        Self(Arc::new(Inner { value, encoded, validator, explainer, decodes }))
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
        let compiled = self.0.validator.get_or_init(|| self.compile_as(&self.0.value));
        compiled.as_ref().map_err(Clone::clone)
    }

    /// Building with options would compile all of the validator's code again, into this crate.
    fn compile_as(&self, schema: &Value) -> Result<Validator, String> {
        let invalid = |cause| format!("not a valid JSON Schema: {cause}");
        // The first schema costs far less to compile as draft 7, and most mean the same in it.
        let built = if means_the_same_in_draft_7(self.as_str()) {
            jsonschema::draft7::new(schema)
        } else {
            // Any crate can turn the validator's fetching on, so prove that nothing needs it.
            let offline = jsonschema::options().offline();
            offline.bundle(schema).map_err(|error| invalid(error.to_string()))?;
            jsonschema::validator_for(schema)
        };
        built.map_err(|error| invalid(faults::describe(error)))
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
            let prepare = || Explainer::new(self.value(), |closed| self.compile_as(closed).ok());
            return Err(self.0.explainer.get_or_init(prepare).explain(
                validator,
                &value,
                json.len(),
            ));
        }
        self.0.decodes.map_or(Ok(()), |decodes| decodes(json).map_err(|error| error.to_string()))
    }
}

fn means_the_same_in_draft_7(schema: &str) -> bool {
    let options = jsonschema::options();
    let mut formats =
        schema.split("\"format\":\"").skip(1).filter_map(|rest| rest.split('"').next());
    // Draft 7 enforces the formats that it knows.
    !formats.any(|name| options.is_known_format(Draft::Draft7, name))
        && !DIFFER_BY_DRAFT.iter().any(|keyword| schema.contains(keyword))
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
