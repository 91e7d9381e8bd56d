//! A sub-agent's tool waits for a person, and the run goes on from its journal.

use depute::testing::ScriptedModel;
use depute::{Agent, CallId, MemoryJournal, Outcome, Reply, json, tool};

/// Refund an order in full.
#[tool(approval)]
async fn refund(key: CallId, order: u32) -> String {
    format!("Refunded order {order} under idempotency key {key}.")
}

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        Reply::call("agent_billing", json!({"task": "Refund order 17."})),
        Reply::call("refund", json!({"order": 17})),
        "Refunded.".into(),
        "Sorry about that. Your money is on its way.".into(),
    ]);

    let billing = Agent::builder("billing", &model).description("Refunds.").tool(refund).build()?;
    let desk = Agent::builder("desk", &model).delegate(billing).build()?;

    let runs = MemoryJournal::new();
    if let Outcome::Paused(run) = desk.run("Order 17 arrived broken.").journal(&runs).await? {
        let call = &run.waiting[0];
        println!("{} wants {} {}", call.agent, call.name, call.arguments);
        println!("{}", desk.resume(&runs, run.id).approve(&call.id).text().await?);
    }
    Ok(())
}
