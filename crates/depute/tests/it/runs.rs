//! The plain loop, streams, limits and cancellation.

use std::time::Duration;

use depute::serde_json::{self, Value};
use depute::testing::ScriptedModel;
use depute::{Input, MemoryJournal, Message, Model, Reason, Reply, Usage};

use crate::support::*;

both_ways! {
    async fn n_rounds_take_n_plus_one_calls_that_each_extend_the_last(way) {
        let rounds = (0..3).map(|n| call("look", json!({"n": n})));
        let (server, ledger) = (Server::script(rounds.chain([say("All seen.")])).await, Ledger::default());
        let agent = Agent::builder("a", server.model()).instructions("Look.").tool(ledger.tool("look")).build().unwrap();

        let done = way.done(agent.run("Go \"now\"\n")).await;

        assert_eq!((done.text.as_str(), done.usage), ("All seen.", Usage::new(40, 12)));
        assert_eq!(done.messages.len(), 8);
        let sent = server.sent();
        assert_eq!(sent.len(), 4);
        assert!(sent.windows(2).all(|pair| pair[1].extends(&pair[0])));
        assert_eq!((sent[0].path.as_str(), sent[0].key()), ("/v1/chat/completions", Some("test-key")));
        assert_eq!(sent[0].body["stream"] == true, way == Way::Streamed);
        assert_eq!(sent[1].body["messages"], json!([
            {"role": "system", "content": "Look."},
            {"role": "user", "content": "Go \"now\"\n"},
            {"role": "assistant", "content": null, "tool_calls": [
                {"id": "call_0_0", "type": "function", "function": {"name": "look", "arguments": "{\"n\":0}"}},
            ]},
            {"role": "tool", "tool_call_id": "call_0_0", "content": "look ok"},
        ]));
    }

    async fn the_turn_limit_is_an_error_that_can_be_continued(way) {
        let turns = [say("First,").and("look", json!({"n": 1})), say("then.").and("look", json!({"n": 2})), say("Done.")];
        let (server, ledger) = (Server::script(turns).await, Ledger::default());
        let agent = Agent::builder("a", server.model()).tool(ledger.tool("look")).max_turns(2).build().unwrap();

        let error = way.error(agent.run("Go")).await;
        assert_eq!((error.kind(), error.partial_text()), (ErrorKind::TurnLimit, "First,\nthen."));
        assert_eq!(error.unfinished_calls()[0].arguments.as_str(), r#"{"n":2}"#);
        assert_eq!((server.sent().len(), ledger.entries().len(), error.usage()), (2, 1, Usage::new(20, 6)));

        assert_eq!(way.done(error.resume().unwrap()).await.text, "Done.");
        assert_eq!((server.sent().len(), ledger.entries().len()), (3, 2));
    }

    async fn a_plain_agent_has_ten_turns_even_if_every_call_is_invalid(way) {
        let server = Server::start(|_| call("missing", json!({}))).await;
        let agent = Agent::builder("a", server.model()).build().unwrap();
        assert_eq!(way.error(agent.run("Go")).await.kind(), ErrorKind::TurnLimit);
        assert_eq!(server.sent().len(), 10);
    }

    async fn a_failed_run_goes_on_without_repeating_its_tool(way) {
        let server = Server::script([call("pay", json!({})), refuse(401, "bad key test-key"), say("Paid.")]).await;
        let ledger = Ledger::default();
        let agent = Agent::builder("a", server.model()).tool(ledger.tool("pay")).build().unwrap();

        let error = way.error(agent.run("Pay")).await;
        assert_eq!((error.kind(), error.status()), (ErrorKind::Auth, Some(401)));
        assert_has(&error, &["agent `a`", "openai-chat:m", "bad key [redacted]"]);
        assert_eq!(way.done(error.resume().unwrap()).await.text, "Paid.");
        assert_eq!(ledger.entries(), ["pay"]);
    }

    async fn a_thousand_runs_at_once_each_get_their_own_answer(way) {
        let server = Server::start(|sent| match sent.texts("tool").first() {
            None => call("echo", json!({"text": sent.texts("user")[0]})),
            Some(result) => say(format!("{result} for {}", sent.texts("user")[0])),
        }).await;
        // No run passes its tool until all thousand are there.
        let all_here = std::sync::Arc::new(tokio::sync::Barrier::new(1000));
        let echo = Tool::new("echo", json!({"type": "object"}), move |arguments: Value, _| {
            let all_here = all_here.clone();
            async move {
                all_here.wait().await;
                Ok::<_, String>(arguments["text"].clone())
            }
        });
        // This keeps the crowd under the limit of open files that many systems have.
        let model = server.model().max_concurrent(50);
        let agent = Agent::builder("a", model).tool(echo).build().unwrap();
        let runs: Vec<_> = (0..1000).map(|n| tokio::spawn(way.done(agent.run(format!("user {n}"))))).collect();
        for (n, run) in runs.into_iter().enumerate() {
            assert_eq!(run.await.unwrap().text, format!("user {n} for user {n}"));
        }
    }

    async fn input_can_be_a_list_of_messages(way) {
        let server = Server::start(|_| say("Fine.")).await;
        let agent = Agent::builder("a", server.model()).instructions("Own.").build().unwrap();
        let asked = |id| json!({"id": id, "function": {"name": "f", "arguments": "{}"}});
        let list = json!([
            {"role": "system", "content": "Added."},
            {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
            {"role": "assistant", "tool_calls": [asked("x"), asked("y")]},
            {"role": "tool", "tool_call_id": "y", "content": "second"},
            {"role": "tool", "tool_call_id": "x", "content": "first"},
        ]);
        way.done(agent.run(Input::from_openai(&list).unwrap())).await;
        let sent = &server.sent()[0];
        assert_eq!((sent.system(), sent.texts("user"), sent.texts("tool")), ("Own.\n\nAdded.", vec!["Hi"], vec!["first", "second"]));
    }
}

#[tokio::test]
async fn events_are_json_in_the_documented_order() {
    let model = ScriptedModel::new([Reply::call("look", "{\n\"n\": 1}"), "It is so.".into()]);
    let agent = Agent::builder("a", model).tool(Ledger::default().tool("look")).build().unwrap();
    let lines: Vec<_> =
        events(agent.run("Go")).await.iter().map(|e| serde_json::to_string(e).unwrap()).collect();
    assert!(lines.iter().all(|line| !line.contains('\n')));
    let events: Vec<Value> = lines.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let kinds: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    let expected = "started model_call model_reply tool_call tool_started tool_result \
                    model_call text_delta text_delta text_delta model_reply done";
    assert_eq!(kinds.join(" "), expected);
    let id = format!("{}-0-0", events[0]["run"].as_str().unwrap());
    assert_eq!(
        events[3],
        json!({"type": "tool_call", "agent": "a", "frame": 0, "id": id, "name": "look", "arguments": {"n": 1}})
    );
    assert_eq!((&events[5]["content"], &events[5]["is_error"]), (&json!("look ok"), &json!(false)));
    assert_eq!((&events[11]["text"], &events[11]["run"]), (&json!("It is so."), &events[0]["run"]));
}

#[tokio::test]
async fn whole_replies_still_pass_through_text_deltas() {
    let server = Server::script([say("One piece.")]).await;
    let agent = Agent::builder("a", server.model()).build().unwrap();
    let events = events(agent.run("Go").whole_replies()).await;
    assert!(matches!(&events[2], Event::TextDelta { text, .. } if text == "One piece."));
    assert_eq!(server.sent()[0].body.get("stream"), None);
}

#[tokio::test]
async fn bad_input_is_refused_before_any_call() {
    let agent = Agent::builder("a", ScriptedModel::from_fn(|_| unreachable!())).build().unwrap();
    let unanswered = vec![
        Message::user("Hi"),
        Message::assistant(Reply::call("f", json!({}))),
        Message::user("So?"),
    ];
    let cases: [(Input, _); 4] = [
        (" \n".into(), "the prompt is empty"),
        (Vec::new().into(), "no messages"),
        (unanswered.into(), "one result for each call"),
        (vec![Message::user("Hi"), Message::assistant("Yes")].into(), "ends with the assistant"),
    ];
    for (input, fault) in cases {
        let error = agent.run(input).await.unwrap_err();
        assert_eq!((error.kind(), error.run_id()), (ErrorKind::Setup, None));
        assert_has(error, &[fault]);
    }
    let stray = json!([{"role": "tool", "tool_call_id": "x", "content": ""}]);
    assert_has(Input::from_openai(&stray).unwrap_err(), &["message 1", "must follow its call"]);
}

#[tokio::test]
async fn mistakes_in_a_model_name_the_fix() {
    let build = |model: Model| Agent::builder("a", model).build();
    assert_has(build("opnai:gpt".into()).unwrap_err(), &["agent `a`", "did you mean `openai`?"]);
    assert_has(build("gpt-4.1".into()).unwrap_err(), &["PROVIDER:NAME"]);
    assert_has(build("local".into()).unwrap_err(), &["depute_local::model()"]);
    assert_has(build(Model::new("openai:x").base_url("localhost:80")).unwrap_err(), &["http://"]);

    let server = Server::script([]).await;
    let keyless = server.model().api_key_env("DEPUTE_TEST_UNSET_KEY");
    let deep = Agent::builder("deep", keyless).description("Deep.").build().unwrap();
    let lead = Agent::builder("lead", server.model()).delegate(deep).build().unwrap();
    assert_has(lead.run("Go").await.unwrap_err(), &["agent `deep`", "set DEPUTE_TEST_UNSET_KEY"]);
    assert!(server.sent().is_empty());
    assert!(!format!("{:?} {lead:?}", server.model()).contains("test-key"));
}

/// A team whose deepest tool says when it starts and when it is dropped, and never ends.
fn stuck_team(ledger: &Ledger) -> Agent {
    struct OnDrop(Ledger);
    impl Drop for OnDrop {
        fn drop(&mut self) {
            self.0.note("dropped");
        }
    }
    let ledger = ledger.clone();
    let hang = Tool::new("hang", json!({"type": "object"}), move |_: Value, _| {
        ledger.note("started");
        let guard = OnDrop(ledger.clone());
        async move {
            let _guard = guard;
            std::future::pending::<Result<(), String>>().await
        }
    });
    let model = ScriptedModel::from_fn(|request| {
        Ok(match request.messages().last().unwrap() {
            Message::Results(results) => results[0].content.to_string().into(),
            _ => Reply::call(&*request.brief().tools[0].name, json!({"task": "Go"})),
        })
    });
    let worker = Agent::builder("worker", &model).description("Works.").tool(hang).build().unwrap();
    Agent::builder("lead", model).delegate(worker).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn dropping_a_stream_cancels_the_tree() {
    let ledger = Ledger::default();
    let reading =
        tokio::time::timeout(Duration::from_secs(1), events(stuck_team(&ledger).run("Go")));
    assert!(reading.await.is_err());
    assert_eq!(ledger.entries(), ["started", "dropped"]);
}

#[tokio::test]
async fn a_tool_does_not_start_until_the_reader_has_passed_its_call() {
    let ledger = Ledger::default();
    let mut events = stuck_team(&ledger).run("Go").stream();
    while !matches!(events.next().await, Some(Event::ToolStarted(call)) if call.name == "hang") {}
    drop(events);
    assert!(ledger.entries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_run_resumes_with_its_call_in_doubt() {
    let (ledger, journal) = (Ledger::default(), MemoryJournal::new());
    let team = stuck_team(&ledger);
    let run =
        team.run("Go").journal(&journal).cancel_on(tokio::time::sleep(Duration::from_secs(1)));
    let error = run.await.unwrap_err();
    assert_eq!((error.kind(), ledger.entries().len()), (ErrorKind::Cancelled, 2));

    let paused = Way::Whole.paused(team.resume(&journal, error.run_id().unwrap())).await;
    assert_eq!(paused.waiting[0].reason, Reason::InDoubt);
    assert_eq!(
        paused.resume().result(&paused.waiting[0].id, "It went through.").text().await.unwrap(),
        "It went through."
    );
    assert_eq!(ledger.entries(), ["started", "dropped"]);
}

#[tokio::test]
async fn a_script_that_runs_out_fails_the_run() {
    let agent = Agent::builder("a", ScriptedModel::new([""; 0])).build().unwrap();
    assert_has(agent.run("Hello").await.unwrap_err(), &["no reply left", "Hello"]);
}

#[test]
#[should_panic(expected = "never asked for")]
fn a_script_with_replies_left_over_fails_the_test() {
    drop(ScriptedModel::new(["Unused."]));
}
