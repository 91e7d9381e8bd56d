//! A run that a worker drives. It needs DEPUTE_DB and TEMPORAL_ADDRESS, as `scripts/servers` prints them.

use depute::testing::ScriptedModel;
use depute::{Agent, Dep, PostgresJournal, Reply, json, tool};
use depute_temporal::{Cluster, Worker};

struct Shop(&'static str);

/// Tell the opening hours.
#[tool]
async fn hours(shop: Dep<Shop>) -> &'static str {
    shop.0
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let model = ScriptedModel::new([Reply::call("hours", json!({})), "From 9 to 6.".into()]);
    let desk = Agent::builder("desk", model).tool(hours).build()?;
    let (finished, shutdown) = tokio::sync::oneshot::channel::<()>();

    let runs = PostgresJournal::connect(&std::env::var("DEPUTE_DB")?).await?;
    let cluster = Cluster::connect(&desk, &runs, None).await?;

    let worker = Worker::new(&cluster).prepare(|run, _id| run.dep(Shop("9 to 6")));
    let working = worker.work_until(async { shutdown.await.unwrap_or_default() });

    let asking = async {
        let answer = desk.run("When are you open?").on(&cluster).text().await?;
        drop(finished);
        Ok(answer)
    };
    println!("{}", tokio::try_join!(working, asking)?.1);
    Ok(())
}
