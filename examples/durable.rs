//! A run that outlives its process: a journal, a stored session, a budget, a replay and a fork.

use std::time::Duration;

use depute::testing::{ScriptedModel, assert_replays};
use depute::{
    Agent, Budget, Journal, Query, Reason, Recording, Reply, SqliteJournal, Status, StoredSession,
    json, tool,
};

/// Refund an order in full.
#[tool(approval)]
async fn refund(order: u32) -> String {
    format!("Refunded order {order}.")
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    std::env::set_current_dir(&folder)?;
    let model = ScriptedModel::new([
        Reply::call("refund", json!({"order": 17})),
        "Your money is on its way.".into(),
        "Sorry, the bank has declined.".into(),
        "It was order 17.".into(),
    ]);
    let desk = Agent::builder("desk", &model).tool(refund).build()?;

    let runs = SqliteJournal::open("runs.db")?;
    let ada = StoredSession::new(&runs, "ada");
    let budget = Budget::new().cost(0.50).time(Duration::from_secs(300));
    desk.run("Order 17 arrived broken.").stored_session(&ada).budget(budget).await?;

    // Days later, in another process.
    for run in runs.runs(&Query::new().status(Status::Paused)).await? {
        let call = &Recording::load(&runs, run.id).await?.waiting()[0];
        if call.reason == Reason::Approval {
            println!("{}", desk.resume(&runs, run.id).approve(&call.id).text().await?);
        }
    }

    let id = runs.runs(&Query::new().limit(1)).await?[0].id;
    let recording = Recording::load(&runs, id).await?;
    recording.save("refund.json")?;
    assert_replays(&desk, "refund.json").await;

    let what_if = recording.at(2).result("The bank has declined.");
    println!("{}", desk.fork(what_if).journal(&runs).text().await?);

    println!("{}", desk.run("Which order was that?").stored_session(&ada).text().await?);
    runs.prune(Duration::from_secs(30 * 24 * 3600)).await?;
    Ok(())
}
