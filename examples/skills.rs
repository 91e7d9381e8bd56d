//! An agent reads a skill, and then one of its files, when it needs them.

use depute::testing::ScriptedModel;
use depute::{Agent, Reply, Skill, json};

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        Reply::call("load_skill", json!({"name": "refunds"})),
        Reply::call("load_skill", json!({"name": "refunds", "file": "policy.md"})),
        "Yes, within 30 days.".into(),
    ]);
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/desk/skills");

    let agent = Agent::builder("desk", model).skills(Skill::load_all(folder)?).build()?;

    let done = agent.run("Can I return a tent?").await?.done()?;
    done.messages.iter().for_each(|message| println!("{}", message.text()));
    Ok(())
}
