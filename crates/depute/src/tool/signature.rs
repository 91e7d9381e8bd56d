//! Holding a written schema to the function behind it.

use std::collections::BTreeSet;

use serde_json::Value;

/// The parameters that a model fills, each with whether it must.
#[derive(Clone)]
pub(super) struct Signature(pub Vec<(String, bool)>);

impl Signature {
    pub(super) fn check(&self, schema: &Value, strict: bool) -> Result<(), String> {
        let names = |all: bool| {
            self.0
                .iter()
                .filter(|(_, required)| all || *required)
                .map(|(name, _)| &**name)
                .collect()
        };
        let required =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let properties =
            schema["properties"].as_object().into_iter().flatten().map(|(name, _)| &**name);
        let faults = [
            compare("required", required.collect(), names(false)).err(),
            compare("properties", properties.collect(), names(true)).err().filter(|_| strict),
        ];
        faults
            .into_iter()
            .flatten()
            .reduce(|one, other| format!("{one}; {other}"))
            .map_or(Ok(()), Err)
    }
}

fn compare(key: &str, listed: BTreeSet<&str>, needed: BTreeSet<&str>) -> Result<(), String> {
    match listed == needed {
        true => Ok(()),
        false => Err(format!("{key} mismatch: the schema has {listed:?}, the function {needed:?}")),
    }
}
