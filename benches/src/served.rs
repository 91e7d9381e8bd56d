//! Clients of `depute serve`.

use anyhow::{Result, ensure};
use depute::serde_json::Value;
use depute::{Agent, Event, Model, StreamExt, json};
use tokio::task::JoinSet;

use crate::model::prose;

/// So many clients stream at once, and each checks its answer of so many bytes.
pub(crate) async fn clients(count: usize, bytes: usize, url: &str) -> Result<Value> {
    let model = Model::new("openai-chat:clerk").base_url(url).api_key("unused").retries(0);
    let (client, expected) =
        (Agent::builder("client", model).build()?, json!({"text": prose(bytes)}));
    let runs = (0..count).map(|number| client.run(format!("Go {number}")).stream().collect());
    let mut deltas = 0;
    for events in runs.collect::<JoinSet<Vec<Event>>>().join_all().await {
        let last = events.last();
        let is_right =
            matches!(last, Some(Event::Done(done)) if done.output::<Value>()? == expected);
        ensure!(is_right, "a wrong answer: {last:?}");
        deltas += events.iter().filter(|event| matches!(event, Event::TextDelta { .. })).count();
    }
    Ok(json!({"deltas": deltas / count}))
}
