//! An answer as a Rust value. The model's first try is wrong, so it is asked again.

use depute::Agent;
use depute::testing::ScriptedModel;

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Ticket {
    subject: String,
    /// From 1, which can wait, to 5.
    urgency: u8,
}

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        r#"{"subject": "Leaking tent", "urgency": "high"}"#,
        r#"{"subject": "Leaking tent", "urgency": 4}"#,
    ]);
    let agent = Agent::builder("triage", model).build()?;

    let ticket = agent.run("My tent leaks and it is raining!").output::<Ticket>().await?;
    println!("{} ({})", ticket.subject, ticket.urgency);
    Ok(())
}
