//! A lead with a sub-agent, and the events of both in one stream.

use depute::testing::ScriptedModel;
use depute::{Agent, ContextMode, Event, Reply, json};

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new([
        Reply::call("agent_writer", json!({"task": "A slogan", "context": "We sell tents."})),
        "Sleep anywhere.".into(),
        "How about: Sleep anywhere.".into(),
    ]);

    let writer = Agent::builder("writer", &model)
        .description("Writes short, polished text.")
        .context(ContextMode::Optional)
        .build()?;
    let lead = Agent::builder("lead", &model).delegate(writer).build()?;

    let mut events = lead.run("I need a slogan for my tent shop.").stream();
    while let Some(event) = events.next().await {
        match event {
            Event::ToolCall(call) => println!("{} calls {}", call.agent, call.name),
            Event::TextDelta { agent, text } => println!("{agent} says {text:?}"),
            Event::Done(done) => println!("{}", done.text),
            Event::Failed(error) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
