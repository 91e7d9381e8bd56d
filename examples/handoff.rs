//! An agent gives the conversation to another, which could give it back.

use depute::testing::ScriptedModel;
use depute::{Agent, Reply, json};

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        Reply::call("transfer_to_billing", json!({})),
        "Your last invoice was paid on Monday.".into(),
    ]);

    let billing = Agent::builder("billing", &model)
        .description("Invoices and payments.")
        .handoff_to("triage", "Anything that is not about money.")
        .build()?;
    let triage = Agent::builder("triage", &model).handoff(billing).build()?;

    let done = triage.run("Have I paid?").await?.done()?;
    println!("{}: {}", done.agent, done.text);
    Ok(())
}
