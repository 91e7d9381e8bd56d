//! Reading a run from its journal, and stopping one gently.

use std::sync::Arc;

use depute::serde_json::{Value, to_value};
use depute::testing::ScriptedModel;
use depute::{Cursor, Follower, MemoryJournal, Message, Model, Reply, RunId};
use tokio::sync::Notify;

use crate::support::*;

async fn read(mut follower: Follower) -> Vec<(Cursor, Value)> {
    let mut events = Vec::new();
    while let Some((cursor, event)) = follower.next().await.unwrap() {
        events.push((cursor.to_string().parse().unwrap(), to_value(event).unwrap()));
    }
    events
}

#[tokio::test]
async fn a_follower_can_go_on_from_any_event_of_a_resumed_run() {
    let (runs, ledger) = (MemoryJournal::new(), Ledger::default());
    let mut thinking = Reply::call("pay", json!({}));
    (thinking.reasoning, thinking.text) = ("Hm.".into(), "Paying.".into());
    let model = ScriptedModel::new([thinking, "Paid.".into()]);
    let agent = Agent::builder("desk", model).tool(ledger.tool("pay").approval()).build().unwrap();
    let paused = Way::Whole.paused(agent.run("Go").journal(&runs)).await;
    paused.resume().approve(&paused.waiting[0].id).await.unwrap();

    let all = read(Follower::new(&runs, paused.id)).await;
    let kinds = Vec::from_iter(all.iter().map(|(_, event)| event["type"].as_str().unwrap()));
    assert_eq!(
        kinds.join(" "),
        "started reasoning_delta text_delta model_reply tool_call paused \
         started tool_started tool_result text_delta model_reply done"
    );
    for (place, (cursor, _)) in all.iter().enumerate() {
        let rest = read(Follower::new(&runs, paused.id).after(cursor.clone())).await;
        assert_eq!(rest, all[place + 1..]);
    }
    assert_eq!(read(Follower::new(&runs, paused.id).after(Cursor::latest())).await, []);
}

#[tokio::test]
async fn a_summarised_session_can_be_followed() {
    let (folder, session) = (tempfile::tempdir().unwrap(), depute::Session::new());
    let runs = depute::SqliteJournal::open(folder.path().join("runs.db")).unwrap();
    let pair = [Message::user("word ".repeat(200)), Message::assistant("Noted.")];
    session.set_messages(pair.iter().cycle().take(20).cloned().collect::<Vec<_>>()).unwrap();
    let model = Model::from(ScriptedModel::from_fn(|_| Ok("Short.".into()))).context_window(2000);
    let run = Agent::builder("desk", model).build().unwrap().run("Go").session(&session);
    let events = read(Follower::new(&runs, Way::Whole.done(run.journal(&runs)).await.id)).await;
    assert!(events.iter().any(|(_, event)| event["type"] == "summary"));
    assert_eq!(events[events.len() - 1].1["text"], "Short.");
}

#[tokio::test]
async fn what_a_caller_adds_holds_wherever_the_run_goes_on() {
    let (runs, weather) = (MemoryJournal::new(), json!({"name": "weather"}));
    let call = || Reply::call("weather", json!({}));
    let model = ScriptedModel::new([call(), call(), "Rain.".into()]);
    let agent = Agent::builder("desk", &model).build().unwrap();
    let input = depute::Input::from("Go").caller_tool(&weather).parameter("seed", 7);
    let first = Way::Whole.paused(agent.run(input).journal(&runs)).await;
    let second =
        Way::Whole.paused(agent.resume(&runs, first.id).result(&first.waiting[0].id, "?")).await;
    second.resume().result(&second.waiting[0].id, "Rain.").await.unwrap();
    assert!(model.requests().iter().all(|request| request.brief().parameters["seed"] == 7));
    let recording = depute::Recording::load(&runs, first.id).await.unwrap();
    assert_eq!(agent.replay(&recording).text().await.unwrap(), "Rain.");
}

#[tokio::test]
async fn an_unknown_run_and_a_wrong_cursor_are_errors() {
    let mut follower = Follower::new(&MemoryJournal::new(), RunId::from_bytes([1; 10]));
    assert_has(follower.next().await.unwrap_err(), &["no run"]);
    for text in ["", "-1", "1-0.1", "1-0.1.2.zz", "99999999999999999999999"] {
        assert!(text.parse::<Cursor>().is_err(), "{text}");
    }
}

both_ways! {
    async fn a_stop_lets_the_tool_in_hand_end_and_starts_no_other(way) {
        let (ledger, signal) = (Ledger::default(), Arc::new(Notify::new()));
        let told = signal.clone();
        let slow = Tool::new("slow", json!({"type": "object"}), move |_: Value, _| {
            told.notify_one();
            async {
                tokio::task::yield_now().await;
                Ok::<_, String>("slow ok")
            }
        });
        let calls = Reply::call("slow", json!({})).and_call("pay", json!({}));
        let model = ScriptedModel::new([calls, "Done.".into()]);
        let agent = Agent::builder("desk", &model).tool(slow).tool(ledger.tool("pay")).build().unwrap();
        let error = way.error(agent.run("Go").stop_on(signal.notified_owned())).await;
        assert_eq!((error.kind(), ledger.entries().len()), (ErrorKind::Cancelled, 0));
        assert_eq!(way.done(error.resume().unwrap()).await.text, "Done.");
        assert_eq!(model.requests()[1].messages()[2].text(), "slow ok\npay ok");
    }
}
