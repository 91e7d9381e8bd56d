//! The commands that work on stored runs. python/tests/test_processes.py has the crashes and races.

use depute::json;
use depute::serde_json::{self, Value};

use crate::commands::{desk, through_billing};
use crate::server::{call, say};
use crate::{Place, Ran};

async fn depute(place: &Place, line: &str) -> Ran {
    place.feed(&Vec::from_iter(line.split(' ')), "").await
}

fn payments(place: &Place) -> usize {
    std::fs::read_to_string(place.folder.path().join("ledger")).unwrap_or_default().lines().count()
}

fn edit(place: &Place, from: &str, to: &str) {
    let team = std::fs::read_to_string(place.folder.path().join("team.yaml")).unwrap();
    assert!(team.contains(from));
    place.write("team.yaml", team.replace(from, to));
}

#[tokio::test]
async fn a_pause_prints_the_command_that_continues_it_once() {
    let (_server, place) = desk(through_billing("refund")).await;
    let paused = place.run(&["Go"]).await;
    let command = paused.err.lines().find_map(|line| line.trim().strip_prefix("depute ")).unwrap();
    assert!(paused.status == 3 && place.has(".local/share/depute/runs.db"));
    assert!(depute(&place, "runs --status paused").await.out.contains(" Go\n"));
    assert!(depute(&place, "show latest").await.out.contains("refund {} waits for approval"));

    edit(&place, "echo paid'", "echo sent'");
    depute(&place, command).await.assert_failed(2, "its command, `sh`, has other arguments");
    edit(&place, "echo sent'", "echo paid'");
    assert_eq!(depute(&place, command).await.out, "All done.\n");
    depute(&place, command).await.assert_failed(1, "answered already");
    assert_eq!(
        (depute(&place, "resume latest").await.out.as_str(), payments(&place)),
        ("All done.\n", 1)
    );
}

#[tokio::test]
async fn a_call_can_be_denied_or_given_a_result() {
    for (answer, heard) in [
        ("--deny CALL", "did not run"),
        ("--deny CALL=late", ": late"),
        ("--result CALL=a=b", "a=b"),
    ] {
        let (server, place) = desk(through_billing("refund")).await;
        let paused = &place.run(&["Go", "--json", "--db", "my.db"]).await.events("paused")[0];
        let answer = answer.replace("CALL", paused["waiting"][0]["id"].as_str().unwrap());
        let resumed = depute(
            &place.with("DEPUTE_DB", "my.db"),
            &format!("resume {} {answer} --json", paused["run"].as_str().unwrap()),
        )
        .await;
        assert_eq!(resumed.events("done")[0]["usage"]["input_tokens"], 40);
        assert!(server.sent()[2].texts("tool")[0].ends_with(heard));
    }
}

#[tokio::test]
async fn an_export_replays_with_no_key_tool_or_journal_and_a_fork_branches() {
    let (server, place) =
        desk(through_billing("look").into_iter().chain([say("Billed."), say("Other.")])).await;
    place.run(&["Go\u{1b}[2J"]).await;
    let shown = depute(&place, "show latest --full").await.out;
    assert!(
        shown.contains("   3 │ │ look {} ✓")
            && shown.contains("40 tokens in, 12 out")
            && !shown.contains('\u{1b}'),
        "{shown}"
    );
    let exported = depute(&place, "export latest").await.out;
    assert!(!exported.contains("sk-planted"));

    let elsewhere =
        Place::new(&std::fs::read_to_string(place.folder.path().join("team.yaml")).unwrap());
    elsewhere.write("run.json", exported);
    edit(&elsewhere, "[env]", "[./not-installed]");
    let replayed = depute(&elsewhere, "replay run.json --file team.yaml --json").await;
    assert_eq!((replayed.status, &replayed.events("done")[0]["text"]), (0, &json!("All done.")));
    edit(&elsewhere, "Handles refunds.", "Handles bills.");
    depute(&elsewhere, "replay run.json --file team.yaml")
        .await
        .assert_failed(1, "+tool agent_billing: Handles bills.");
    assert!(!elsewhere.has(".local"));

    assert_eq!(depute(&place, "fork latest --at 3 --result nothing").await.out, "Other.\n");
    assert_eq!((server.sent().len(), server.sent()[4].texts("tool")), (6, vec!["nothing"]));
    assert!(depute(&place, "show latest").await.out.contains("at step 3"));
    depute(&place, "fork latest --at 99").await.assert_failed(2, "no step 99");
}

#[tokio::test]
async fn sessions_and_budgets_last_across_commands() {
    let (server, place) =
        desk([say("One."), say("Two.")].into_iter().chain(through_billing("look"))).await;
    place.run(&["First", "--session", "ada"]).await;
    place.feed(&["chat", "team.yaml", "--session", "ada"], "Second\n").await;
    assert_eq!(server.sent()[1].texts("user"), ["First", "Second"]);

    edit(&place, "agents:", "budget: {model_calls: 1}\nagents:");
    place.run(&["Go"]).await.assert_failed(1, "1 model call(s) is spent");
    depute(&place, "resume latest --budget model_calls=2,seconds=60")
        .await
        .assert_failed(1, "2 model call(s)");
    depute(&place, "resume latest --budget calls=9").await.assert_failed(2, "model_calls");
    assert_eq!(depute(&place, "resume latest --budget model_calls=4").await.out, "All done.\n");

    assert_eq!(depute(&place, "delete --session ada").await.out, "Deleted 2 run(s).\n");
    depute(&place, "prune --older-than 6m").await.assert_failed(2, "minutes or months");
    assert_eq!(depute(&place, "prune --older-than 1d").await.out, "Deleted 0 run(s).\n");
    let listed: Value = serde_json::from_str(&depute(&place, "runs --json").await.out).unwrap();
    assert_eq!((&listed["status"], &listed["prompt"]), (&json!("done"), &json!("Go")));
    assert_eq!(depute(&place, "prune --older-than 0s").await.out, "Deleted 1 run(s).\n");
    depute(&place, "show latest").await.assert_failed(2, "no run `latest`");
    depute(&place, "runs --db typo.db").await.assert_failed(2, "no journal at typo.db");
}

#[tokio::test]
async fn a_rule_in_the_file_picks_the_calls_that_wait() {
    let (_server, place) = desk([
        call("agent_billing", json!({"task": "t"})),
        call("refund", json!({"cents": 5})).and("refund", json!({"cents": 500})),
    ])
    .await;
    edit(
        &place,
        "approval: true",
        "parameters: {type: object, properties: {cents: {type: integer}}}, approval_when: {properties: {cent: {minimum: 100}}}",
    );
    place.run(&["Go"]).await.assert_failed(2, "no parameter `cent`");
    edit(&place, "cent:", "cents:");
    let waiting = &place.run(&["Go", "--json"]).await.events("paused")[0]["waiting"];
    assert_eq!((&waiting[0]["arguments"], payments(&place)), (&json!({"cents": 500}), 1));
}
