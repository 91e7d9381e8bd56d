//! Grammars under which the model can write nothing but a valid call or a valid answer.

use depute::{Schema, ToolSpec};
use serde_json::{Value, json};

pub(crate) const CALL_OPENS: &str = "<tool_call>";
pub(crate) const CALL_CLOSES: &str = "</tool_call>";

/// Calls in the form that the model was trained on.
pub(crate) fn calls(tools: &[ToolSpec]) -> String {
    let choices: Vec<_> = (0..tools.len()).map(|index| format!("tool_{index}")).collect();
    let mut grammar = format!(
        "start: \"{CALL_OPENS}[\" call (\", \" call){{0,3}} \"]{CALL_CLOSES}\"\ncall: {}\n",
        choices.join(" | ")
    );
    for (rule, tool) in choices.iter().zip(tools) {
        let head = json!(format!(r#"{{"name": "{}", "arguments": "#, tool.name));
        grammar += &format!(
            "{rule}: {head} {rule}_json \"}}\"\n{rule}_json: {}\n",
            json_rule(&tool.parameters)
        );
    }
    grammar
}

pub(crate) fn answer(schema: &Schema) -> String {
    format!("start: {}\n", json_rule(schema))
}

fn json_rule(schema: &Schema) -> String {
    let mut schema = schema.value().clone();
    if let Value::Object(schema) = &mut schema {
        if schema.contains_key("properties") {
            // Left open, the model makes up fields.
            schema.entry("additionalProperties").or_insert(false.into());
        }
        // A keyword that no grammar can express is left to the validator, which every call meets.
        let style = json!({
            "lenient": true, "coerce_one_of": true,
            "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ",
        });
        schema.insert("x-guidance".into(), style);
    }
    format!("%json {schema}")
}
