//! A hook that caps refunds and hides card numbers, for a whole team.

use depute::testing::ScriptedModel;
use depute::{
    Agent, Arguments, Context, Hook, Reply, ToolResult, Verdict, async_trait, json, tool,
};

/// Refund an amount in cents.
#[tool]
async fn refund(cents: u64) -> String {
    format!("Refunded {cents} cents.")
}

#[derive(serde::Deserialize)]
struct Refund {
    cents: u64,
}

struct Guardrail;

#[async_trait]
impl Hook for Guardrail {
    async fn before_tool(
        &self,
        _: &Context,
        tool: &str,
        arguments: &mut Arguments,
    ) -> Verdict<ToolResult> {
        let is_small = arguments.to().is_ok_and(|refund: Refund| refund.cents <= 10_000);
        match tool == "refund" && !is_small {
            true => Verdict::Refuse("refunds over $100 need a manager".into()),
            false => Verdict::Continue,
        }
    }

    async fn after_model(&self, _: &Context, reply: &mut Reply) -> Verdict<Reply> {
        let is_card = |word: &str| word.chars().filter(char::is_ascii_digit).count() >= 13;
        let words = reply.text.split(' ').map(|word| if is_card(word) { "[card]" } else { word });
        reply.text = words.collect::<Vec<_>>().join(" ");
        Verdict::Continue
    }
}

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        Reply::call("refund", json!({"cents": 50_000})),
        "A manager must refund card 4111111111111111 for you.".into(),
    ]);
    let agent = Agent::builder("desk", model).tool(refund).hook(Guardrail).build()?;

    let run = agent
        .run("Refund my $500.")
        .on_tool_call(|call| println!("running {}", call.name))
        .on_turn(|context, reply| println!("turn {}: {} calls", context.turn(), reply.calls.len()));
    let answer = run.text().await?;

    assert_eq!(answer, "A manager must refund card [card] for you.");
    println!("{answer}");
    Ok(())
}
