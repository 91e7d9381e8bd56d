//! Tools: their failures, their order, and programs as tools.

use std::sync::{Mutex, mpsc};
use std::time::Duration;

use depute::serde_json::Value;
use depute::testing::ScriptedModel;
use depute::{Command, Deps, Reply, tool};

use crate::support::*;

/// Fail in the way that is asked for.
#[tool(timeout = 1)]
async fn fail(how: String) -> Result<(), std::io::Error> {
    match how.as_str() {
        "panic" => panic!("on fire"),
        "hang" => std::future::pending().await,
        _ => Err(std::io::Error::other("disk full")),
    }
}

/// Panic on another thread.
#[tool]
fn crash() {
    panic!("thread on fire")
}

both_ways! {
    async fn every_kind_of_bad_call_goes_back_to_the_model(way) {
        let calls = call("lokk", json!({}))
            .and("look", json!({"n": "many"}))
            .and("look", json!("{\"n\": "))
            .and("look", json!([1]))
            .and("look", json!(r#"{"a:": "\\", "b": [{"n": 999, "n": 1}]}"#))
            .and("fail", json!({}))
            .and("fail", json!({"how": "error", "extra": 1}))
            .and("fail", json!({"how": "error"}))
            .and("fail", json!({"how": "panic"}))
            .and("fail", json!({"how": "hang"}))
            .and("crash", json!({}));
        let (server, ledger) = (Server::script([calls, say("Sorry.")]).await, Ledger::default());
        let hasty = fail().timeout(Duration::from_millis(20));
        let agent = Agent::builder("a", server.model()).tools([ledger.tool("look"), hasty, crash()]).build().unwrap();

        assert_eq!(way.done(agent.run("Go")).await.text, "Sorry.");

        let causes = [
            "unknown tool `lokk`; did you mean `look`?",
            "`n`: \"many\" is not of type \"integer\"",
            "not valid JSON",
            "must be a JSON object",
            "a key is given twice",
            "\"how\" is a required property",
            "'extra' was unexpected",
            "disk full",
            "panicked: on fire",
            "timed out",
            "panicked: thread on fire",
        ];
        let sent = server.sent();
        assert_eq!(sent[1].texts("tool").len(), causes.len());
        sent[1].texts("tool").iter().zip(causes).for_each(|(result, cause)| assert_has(result, &["Error: ", cause]));
        assert!(ledger.entries().is_empty());
    }

    async fn calls_run_strictly_in_order_by_default(way) {
        let (order, results) = waits(way, None).await;
        assert_eq!(order, "+30 -30 +1 -1 +10 -10");
        assert_eq!(results, ["30", "1", "10"]);
    }

    async fn parallel_calls_keep_to_their_cap_and_are_shown_in_call_order(way) {
        let (order, results) = waits(way, Some(2)).await;
        assert_eq!(order, "+30 +1 -1 +10 -10 -30");
        assert_eq!(results, ["30", "1", "10"]);
    }
}

/// Makes three calls that take so many steps, and notes when each starts and ends.
async fn waits(way: Way, parallel: Option<usize>) -> (String, Vec<String>) {
    let calls =
        call("wait", json!({"n": 30})).and("wait", json!({"n": 1})).and("wait", json!({"n": 10}));
    let (server, ledger) = (Server::script([calls, say("Done.")]).await, Ledger::default());
    let notes = ledger.clone();
    let wait = Tool::new("wait", json!({"type": "object"}), move |arguments: Value, _| {
        let (notes, steps) = (notes.clone(), arguments["n"].as_u64().unwrap());
        async move {
            notes.note(format!("+{steps}"));
            for _ in 0..steps {
                tokio::task::yield_now().await;
            }
            notes.note(format!("-{steps}"));
            Ok::<_, String>(steps)
        }
    });
    let builder = Agent::builder("a", server.model()).tool(wait);
    way.done(
        parallel.into_iter().fold(builder, |b, cap| b.parallel(cap)).build().unwrap().run("Go"),
    )
    .await;
    (
        ledger.entries().join(" "),
        server.sent()[1].texts("tool").into_iter().map(Into::into).collect(),
    )
}

#[tokio::test]
async fn a_tool_that_blocks_does_not_stall_other_runs() {
    let (release, released) = mpsc::channel();
    let (entered, mut has_entered) = tokio::sync::mpsc::unbounded_channel();
    let released = Mutex::new(released);
    let block = Tool::blocking("block", json!({"type": "object"}), move |_: Value, _| {
        entered.send(()).unwrap();
        released.lock().unwrap().recv_timeout(Duration::from_secs(20))
    });
    let model =
        ScriptedModel::new([Reply::call("block", json!({})), "Quick.".into(), "Slow.".into()]);
    let agent = Agent::builder("a", &model).tool(block).build().unwrap();

    let slow = tokio::spawn(agent.run("Block").text());
    has_entered.recv().await;
    assert_eq!(agent.run("Hurry").text().await.unwrap(), "Quick.");
    release.send("released").unwrap();
    assert_eq!(slow.await.unwrap().unwrap(), "Slow.");
    assert_eq!(model.requests()[2].messages()[2].text(), "released");
}

#[test]
fn mistakes_in_tools_are_found_by_build() {
    let fault =
        |tools: Vec<Tool>| Agent::builder("a", "openai:x").tools(tools).build().unwrap_err();
    let object = json!({"type": "object"});
    assert_has(fault(vec![fail(), fail()]), &["two of its tools are named `fail`"]);
    assert_has(fault(vec![Tool::external("a b", object)]), &["tool `a b`", "1 to 64"]);
    assert_has(
        fault(vec![Tool::external("t", json!({"type": "objet"}))]),
        &["not a valid JSON Schema"],
    );
    assert_has(fault(vec![Tool::external("t", json!({"type": "string"}))]), &["type: object"]);
    let remote = json!({"type": "object", "$ref": "http://127.0.0.1:1/schema"});
    assert_has(fault(vec![Tool::external("t", remote)]), &["not a valid JSON Schema"]);
}

#[test]
fn tools_convert_to_and_from_each_providers_format() {
    let schema = json!({"type": "object", "properties": {"x": {"type": "string"}}});
    let tool = Tool::external("t", schema.clone()).description("Does.");
    let flat = json!({"name": "t", "description": "Does.", "parameters": schema});
    assert_eq!(
        tool.to_openai(),
        json!({"type": "function", "name": "t", "description": "Does.", "parameters": schema})
    );
    assert_eq!(tool.to_openai_chat(), json!({"type": "function", "function": flat}));
    assert_eq!(
        tool.to_anthropic(),
        json!({"name": "t", "description": "Does.", "input_schema": schema})
    );
    for definition in [tool.to_openai(), tool.to_openai_chat(), tool.to_anthropic()] {
        assert_eq!(Tool::from_definition(&definition).to_openai(), tool.to_openai());
    }
}

fn shell(script: &str) -> Tool {
    Tool::command("t", json!({"type": "object"}), Command::new("sh").args(["-c", script]))
}

#[tokio::test]
async fn a_command_gets_exact_arguments_and_a_bare_environment() {
    let exact = r#"{"id": 31415926535897932384626, "text": "$(boom); 'x'"}"#;
    assert_eq!(
        shell("cat").call(exact, Deps::default()).await.content.text(),
        format!("{exact}\n")
    );

    let environment = shell("env").call((), Deps::default()).await.content.to_string();
    assert_has(&environment, &["DEPUTE_CALL_ID=", "PATH="]);
    assert!(std::env::var("CARGO_PKG_NAME").is_ok() && !environment.contains("CARGO_PKG_NAME"));
    let passing = Tool::command(
        "t",
        json!({"type": "object"}),
        Command::new("env").pass_env("CARGO_PKG_NAME"),
    );
    assert_has(passing.call((), Deps::default()).await.content, &["CARGO_PKG_NAME=depute"]);
}

#[tokio::test]
async fn a_command_that_misbehaves_is_an_error_result() {
    let cases = [
        ("echo no such order >&2; exit 3", "no such order"),
        ("kill -9 $$", "SIGKILL"),
        ("yes", "over 16 MiB"),
    ];
    for (script, cause) in cases {
        let result = shell(script).call((), Deps::default()).await;
        assert!(result.is_error);
        assert_has(result.content, &[cause]);
    }
    let unread = json!({"text": "x".repeat(1 << 20)});
    assert_eq!(shell("echo fine").call(unread, Deps::default()).await, "fine\n".into());
}

#[tokio::test]
async fn a_command_that_times_out_is_killed_with_all_that_it_started() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!("(sleep 0.5; touch {}/late) & sleep 30", folder.path().display());
    let result = shell(&script).timeout(Duration::from_millis(100)).call((), Deps::default()).await;
    assert_has(result.content, &["timed out"]);
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(!folder.path().join("late").exists());
}

#[test]
fn a_function_that_timed_out_while_it_waited_for_a_thread_never_starts() {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    let ((release, released), ledger) = (mpsc::channel::<()>(), Ledger::default());
    let notes = ledger.clone();
    let pay = Tool::blocking("pay", json!({"type": "object"}), move |_: Value, _| {
        notes.note("paid");
        Ok::<_, String>(())
    });
    runtime.block_on(async {
        tokio::task::spawn_blocking(move || released.recv());
        assert!(pay.timeout(Duration::from_millis(10)).call((), Deps::default()).await.is_error);
        drop(release);
        tokio::task::spawn_blocking(|| ()).await.unwrap();
    });
    assert!(ledger.entries().is_empty());
}
