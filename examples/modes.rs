//! The caller runs the tools itself.

use depute::testing::ScriptedModel;
use depute::{Agent, Mode, Outcome, Reply, json, tool};

/// Tell the time.
#[tool]
fn clock() -> &'static str {
    "noon"
}

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([Reply::call("clock", json!({})), "It is teatime.".into()]);
    let agent = Agent::builder("butler", model).tool(clock).build()?;

    if let Outcome::Paused(run) = agent.run("What time is it?").mode(Mode::Disable).await? {
        let answer = run.resume().result(&run.waiting[0].id, "five o'clock").text().await?;
        println!("{answer}");
    }
    Ok(())
}
