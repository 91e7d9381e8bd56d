//! What an approval is given for, so that it cannot be spent on something else.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::spec::{ToolKind, ToolSpec};

/// A tool as it stood when a call to it began to wait.
///
/// It leaves out descriptions and the finer points of the schema, which differ where one tool is
/// written in two languages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Terms {
    action: String,
    command: Option<String>,
    /// Each parameter's types, and whether it is required.
    parameters: BTreeMap<String, String>,
}

impl Terms {
    pub(crate) fn of(tool: &ToolSpec) -> Self {
        let action = match &tool.kind {
            ToolKind::Function => "run by the team".into(),
            ToolKind::External => "run by the caller".into(),
            ToolKind::Delegate { agent, .. } => format!("a delegation to `{agent}`"),
            ToolKind::Handoff { agent } => format!("a handoff to `{agent}`"),
        };
        let schema = tool.parameters.value();
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let parameters = schema["properties"].as_object().into_iter().flatten();
        let parameters = parameters.map(|(name, schema)| {
            let need = if required.iter().any(|r| r == name) { "required" } else { "optional" };
            (name.clone(), format!("{need} {}", types(schema)))
        });
        Self { action, command: tool.command.clone(), parameters: parameters.collect() }
    }

    /// How today's tool differs, if it does.
    pub(crate) fn change(&self, tool: &ToolSpec) -> Option<String> {
        let (old, new) = (self, Self::of(tool));
        if old.action != new.action {
            return Some(format!("it was {} and is now {}", old.action, new.action));
        }
        if let Some((old, new)) =
            old.command.as_ref().zip(new.command.as_ref()).filter(|(a, b)| a != b)
        {
            return Some(format!("its command was {old} and is now {new}"));
        }
        old.parameters.keys().chain(new.parameters.keys()).find_map(|name| {
            let [old, new] = [old, &new].map(|terms| terms.parameters.get(name));
            let [was, is] = [old, new].map(|form| form.map_or("absent", String::as_str));
            (old != new).then(|| format!("its parameter `{name}` was {was} and is now {is}"))
        })
    }
}

fn types(schema: &Value) -> String {
    let branches = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array());
    let kinds = branches.flatten().chain([schema]).map(|branch| match branch.get("$ref") {
        Some(_) => vec!["object"],
        None => match &branch["type"] {
            Value::Array(names) => names.iter().filter_map(Value::as_str).collect(),
            name => Vec::from_iter(name.as_str()),
        },
    });
    let names: BTreeSet<_> = kinds.flatten().filter(|name| *name != "null").collect();
    if names.is_empty() { "value".into() } else { Vec::from_iter(names).join(" or ") }
}
