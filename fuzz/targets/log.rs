//! Any lines as a log's entries. One that loads is drawn, followed, replayed, forked and resumed.
#![no_main]

use depute::testing::ScriptedModel;
use depute::{Agent, Follower, MemoryJournal, Recording, serde_json};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let entries = text.lines().flat_map(|line| serde_json::from_str(line.trim_end_matches(',')));
    let Ok(recording) = Recording::new(entries.collect()) else { return };
    let _ = (recording.tree(), recording.waiting(), recording.to_json());
    let model = ScriptedModel::from_fn(|_| Ok("Done.".into()));
    let Ok(agent) = Agent::builder(&recording.info().agent, model).build() else { return };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let (runs, id) = (MemoryJournal::new(), recording.info().id);
        recording.store(&runs).await.unwrap();
        let mut follower = Follower::new(&runs, id);
        while let Ok(Some(_)) = follower.next().await {}
        let _ = agent.replay(&recording).await;
        let _ = agent.fork(recording.at(text.len() % 8)).await;
        let _ = agent.resume(&runs, id).await;
    });
});
