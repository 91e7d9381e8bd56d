//! Holding a written schema to the function behind it.

use std::collections::BTreeSet;

use serde_json::Value;

/// The parameters that a model fills, each with whether it must.
#[derive(Clone, Copy)]
pub(super) struct Signature(pub &'static [(&'static str, bool)]);

impl Signature {
    pub(super) fn check(self, schema: &Value, strict: bool) -> Result<(), String> {
        let listed = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let needed = self.0.iter().filter(|(_, required)| *required).map(|(name, _)| *name);
        compare("required", listed.collect(), needed.collect())?;
        if !strict {
            return Ok(());
        }
        let listed =
            schema["properties"].as_object().into_iter().flatten().map(|(name, _)| &**name);
        compare("properties", listed.collect(), self.0.iter().map(|(name, _)| *name).collect())
    }
}

fn compare(key: &str, listed: BTreeSet<&str>, needed: BTreeSet<&str>) -> Result<(), String> {
    match listed == needed {
        true => Ok(()),
        false => Err(format!("{key} mismatch: the schema has {listed:?}, the function {needed:?}")),
    }
}
