//! A conversation across runs, and a test of what the model was shown.

use depute::testing::ScriptedModel;
use depute::{Agent, Session};

#[tokio::main]
async fn main() -> Result<(), depute::Error> {
    let model = ScriptedModel::new(["Noted.", "Green."]);
    let agent = Agent::builder("friend", &model).build()?;

    let session = Session::new().window(20);
    agent.run("My tent is green.").session(&session).await?;
    let answer = agent.run("What colour is it?").session(&session).text().await?;

    assert_eq!(model.requests()[1].messages()[0].text(), "My tent is green.");
    println!("{answer}");
    Ok(())
}
