//! `#[tool]` and `#[tools]`.
#![allow(unreachable_pub, reason = "`pub` is what puts a function in a set")]

use std::sync::atomic::{AtomicU32, Ordering};

use depute::{CallId, Context, Dep, Deps, tool, tools};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::*;

struct Shop(&'static str);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Speed {
    Slow,
    Fast,
}

#[derive(Serialize)]
struct Receipt {
    shop: &'static str,
    line: String,
}

/// Ship an order.
///
/// It leaves today.
#[tool]
async fn ship(
    shop: Dep<Shop>,
    id: CallId,
    context: &Context,
    /// The order number.
    order: &str,
    speed: Speed,
    #[default(2)] parcels: u8,
    r#type: Option<&str>,
) -> boxed::Result<Receipt> {
    assert_eq!(Some(id), context.call_id());
    let speed = if matches!(speed, Speed::Fast) { "fast" } else { "slow" };
    Ok(Receipt { shop: shop.0, line: format!("{order} {speed} {parcels} {:?}", r#type) })
}

mod boxed {
    pub(super) type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
}

/// From the doc comment.
#[tool(
    name = "sum",
    description = "From the macro.",
    strict,
    schema = r#"{
    "type": "object",
    "properties": {"numbers": {"type": "array", "description": "From the macro."}},
    "required": ["numbers"]
}"#
)]
fn add(numbers: &[i64]) -> i64 {
    numbers.iter().sum()
}

#[tools]
mod text {
    /// Shout.
    pub fn upper(text: &str) -> String {
        helper(text).to_uppercase()
    }

    /// Whisper.
    #[tool(approval, name = "whisper")]
    async fn lower(text: String) -> String {
        text.to_lowercase()
    }

    #[tool(skip)]
    pub fn helper(text: &str) -> &str {
        text.trim()
    }
}

#[derive(Default)]
struct Counter(AtomicU32);

#[tools]
impl Counter {
    pub fn new() -> Self {
        Self::default()
    }

    /// Count up.
    pub async fn increase(&self, by: u32) {
        self.0.fetch_add(by, Ordering::Relaxed);
    }

    /// Read the count.
    pub fn read(&self) -> u32 {
        self.0.load(Ordering::Relaxed)
    }
}

both_ways! {
    async fn a_function_gives_its_name_description_schema_and_a_json_result(way) {
        let calls = call("ship", json!({"order": "A1", "speed": "fast"}))
            .and("ship", json!({"order": "A2", "speed": "slow", "parcels": 5, "type": "box"}));
        let server = Server::script([calls, say("Sent.")]).await;
        let agent = Agent::builder("a", server.model()).tool(ship).build().unwrap();

        way.done(agent.run("Ship").dep(Shop("north"))).await;

        let sent = server.sent();
        assert_eq!(*sent[0].tools()[0], json!({
            "name": "ship",
            "description": "Ship an order.\n\nIt leaves today.",
            "parameters": {
                "type": "object",
                "properties": {
                    "order": {"type": "string", "description": "The order number."},
                    "speed": {"type": "string", "enum": ["slow", "fast"]},
                    "parcels": {"type": "integer", "format": "uint8", "minimum": 0, "maximum": 255, "default": 2},
                    "type": {"type": ["string", "null"]},
                },
                "required": ["order", "speed"],
                "additionalProperties": false,
            },
        }));
        assert_eq!(sent[1].texts("tool"), [
            r#"{"shop":"north","line":"A1 fast 2 None"}"#,
            r#"{"shop":"north","line":"A2 slow 5 Some(\"box\")"}"#,
        ]);
    }

    async fn a_schema_given_at_registration_goes_over_the_macros(way) {
        let server = Server::script([call("total", json!({"numbers": [1, 2]})), say("3")]).await;
        let given = json!({"type": "object", "properties": {"numbers": {"description": "Given."}}, "required": ["numbers"]});
        let agent = Agent::builder("a", server.model()).tool(add).tool(add().alias("total").schema(given)).build().unwrap();

        way.done(agent.run("Add")).await;

        let sent = server.sent();
        let described = |index: usize| &sent[0].tools()[index]["parameters"]["properties"]["numbers"]["description"];
        assert_eq!(sent[0].tool_names(), ["sum", "total"]);
        assert_eq!(sent[0].tools()[0]["description"], "From the macro.");
        assert_eq!((described(0), described(1)), (&json!("From the macro."), &json!("Given.")));
        assert_eq!(sent[1].texts("tool"), ["3"]);
    }

    async fn modules_and_impl_blocks_are_sets_that_can_be_filtered(way) {
        let calls = call("increase", json!({"by": 4})).and("read", json!({})).and("upper", json!({"text": " a "}));
        let server = Server::script([calls, say("Done.")]).await;
        let unguarded = text::tools().into_iter().filter(|tool| !tool.asks_approval());
        let agent = Agent::builder("a", server.model()).tools(unguarded).tools(Counter::tools(Counter::new())).build().unwrap();

        way.done(agent.run("Go")).await;

        let sent = server.sent();
        assert_eq!(sent[0].tool_names(), ["upper", "increase", "read"]);
        assert_eq!(sent[0].tool_names(), agent.tools().iter().map(Tool::name).collect::<Vec<_>>());
        assert_eq!(sent[1].texts("tool"), ["Done.", "4", "A"]);
        assert_eq!((text::tools()[1].name(), text::upper("b").as_str()), ("whisper", "B"));
    }

    async fn a_missing_dependency_is_found_before_the_first_call(way) {
        let server = Server::script([]).await;
        let deep = Agent::builder("deep", server.model()).description("Ships.").tool(ship).build().unwrap();
        let lead = Agent::builder("lead", server.model()).delegate(deep).build().unwrap();
        assert_has(way.error(lead.run("Ship").dep(7)).await, &["tool `ship`", "Shop", ".dep("]);
        assert!(server.sent().is_empty());
    }
}

#[test]
fn a_given_schema_is_held_to_the_function() {
    let fault = |tool: Tool| Agent::builder("a", "openai:x").tool(tool).build().unwrap_err();
    assert_has(fault(add().schema(json!({"type": "object"}))), &["required mismatch", "numbers"]);
    let wider = json!({"type": "object", "properties": {"numbers": {}, "extra": {}}, "required": ["numbers"]});
    assert_has(fault(add().schema(wider)), &["properties mismatch", "extra"]);
}

#[tokio::test]
async fn a_tool_can_be_called_outside_a_run() {
    let result = ship()
        .call(json!({"order": "B", "speed": "slow"}), Deps::default().with(Shop("south")))
        .await;
    assert_has(result.content, &["south", "B slow"]);
    assert!(add().call(json!({"numbers": "none"}), Deps::default()).await.is_error);
}
