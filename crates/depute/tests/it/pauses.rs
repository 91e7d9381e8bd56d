//! Approvals, and what a journal guarantees about them.

use depute::log::{Entry, Record};
use depute::serde_json::Value;
use depute::{
    Change, Command, Failure, Journal, MemoryJournal, Query, Reason, Recording, RunId, RunInfo,
};

use crate::support::*;

async fn desk(first: Turn, pay: Tool) -> (Server, Agent) {
    let server = Server::start(move |sent| match (sent.tool_names()[0], sent.texts("tool")) {
        (_, results) if !results.is_empty() => say(results.join(", ")),
        ("agent_billing", _) => call("agent_billing", json!({"task": "t"})),
        _ => first.clone(),
    })
    .await;
    let billing =
        Agent::builder("billing", server.model()).description("Pays.").tool(pay).build().unwrap();
    let desk = Agent::builder("desk", server.model()).delegate(billing).build().unwrap();
    (server, desk)
}

fn pay(n: u32) -> Turn {
    call("pay", json!({"n": n}))
}

both_ways! {
    async fn one_pause_shows_every_waiting_call_and_each_gets_its_own_answer(way) {
        let (ledger, journal) = (Ledger::default(), MemoryJournal::new());
        let calls = pay(1).and("pay", json!({"n": 2})).and("pay", json!({"n": 3}));
        let (_server, desk) = desk(calls, ledger.tool("pay").approval()).await;
        let paused = way.paused(desk.run("Go").journal(&journal)).await;
        let [first, second, third] = &paused.waiting[..] else { panic!("{paused:?}") };
        assert!(first.agent == "desk/billing" && first.reason == Reason::Approval && ledger.entries().is_empty());

        let run = desk.resume(&journal, paused.id).result(&third.id, "by hand").deny(&second.id, "too much").approve(&first.id);
        assert_eq!(way.done(run).await.text, "pay ok, Error: the call was denied and did not run: too much, by hand");
        assert_eq!(ledger.entries(), [r#"pay{"n":1}"#]);
    }

    async fn a_rule_picks_the_calls_that_wait_and_later_ones_stay_in_order(way) {
        let ledger = Ledger::default();
        let guarded = ledger.tool("pay").approval_when(|arguments: Value| arguments["n"].as_u64().unwrap() > 100);
        let calls = pay(5).and("pay", json!({"n": 500})).and("pay", json!({"n": 6})).and("pay", json!({}));
        let (_server, desk) = desk(calls, guarded).await;
        let paused = way.paused(desk.run("Go")).await;
        assert_eq!((paused.waiting.len(), ledger.entries().len()), (2, 1), "a rule that panics asks");

        way.done(paused.resume().approve(&paused.waiting[0].id).deny(&paused.waiting[1].id, "")).await;
        assert_eq!(ledger.entries(), [r#"pay{"n":5}"#, r#"pay{"n":500}"#, r#"pay{"n":6}"#]);
    }

    async fn an_approval_is_single_use_even_with_no_journal(way) {
        let ledger = Ledger::default();
        let (server, desk) = desk(pay(1), ledger.tool("pay").approval()).await;
        let paused = way.paused(desk.run("Go")).await;
        let approve = || way.end(paused.resume().approve(&paused.waiting[0].id));

        let (one, other) = tokio::join!(approve(), approve());
        assert!(one.is_ok() != other.is_ok());
        assert_eq!(approve().await.unwrap_err().kind(), ErrorKind::Stale);
        assert_eq!(way.done(paused.resume()).await.text, "pay ok");
        assert_eq!((ledger.entries().len(), server.sent().len()), (1, 4));
    }
}

/// A journal that is slow to load, has one connection that tools may use too, and cannot store the
/// start of a tool while `is_full`.
#[derive(Clone, Default)]
struct Troubled {
    inner: MemoryJournal,
    connection: std::sync::Arc<tokio::sync::Mutex<()>>,
    is_full: bool,
}

#[depute::async_trait]
impl Journal for Troubled {
    async fn append(&self, change: Change<'_>) -> Result<(), Failure> {
        let _connection = self.connection.lock().await;
        if self.is_full
            && change.entries.iter().any(|e| matches!(e.record, Record::ToolStarted { .. }))
        {
            return Err(Failure::new(ErrorKind::Journal, "the disk is full"));
        }
        self.inner.append(change).await
    }

    fn release(&self, run: RunId, writer: u64) {
        self.inner.release(run, writer);
    }

    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        let log = self.inner.load(run).await;
        tokio::task::yield_now().await;
        log
    }

    async fn runs(&self, query: &Query) -> Result<Vec<RunInfo>, Failure> {
        self.inner.runs(query).await
    }

    async fn delete(&self, runs: &[RunId]) -> Result<usize, Failure> {
        self.inner.delete(runs).await
    }
}

#[tokio::test]
async fn of_two_writers_that_read_the_same_log_one_is_refused() {
    let (ledger, journal) = (Ledger::default(), Troubled::default());
    let (_server, desk) = desk(pay(1), ledger.tool("pay").approval()).await;
    let paused = Way::Whole.paused(desk.run("Go").journal(&journal)).await;
    let approve = || desk.resume(&journal, paused.id).approve(&paused.waiting[0].id).text();
    let (one, other) = tokio::join!(approve(), approve());
    assert_has(one.err().xor(other.err()).unwrap(), &["another writer"]);
    assert_eq!(ledger.entries().len(), 1);
}

#[tokio::test]
async fn a_tool_does_not_start_unless_its_start_is_stored() {
    let (ledger, journal) = (Ledger::default(), Troubled { is_full: true, ..Troubled::default() });
    let (_server, desk) = desk(pay(1), ledger.tool("pay")).await;
    assert_eq!(desk.run("Go").journal(&journal).await.unwrap_err().kind(), ErrorKind::Journal);
    assert!(ledger.entries().is_empty());
}

#[tokio::test]
async fn a_wrong_resume_is_an_error_that_changes_nothing() {
    let journal = MemoryJournal::new();
    let (server, desk) = desk(pay(1), Ledger::default().tool("pay").approval()).await;
    let error = desk.run("Go").journal(&journal).text().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Paused);
    let (id, call) = (error.run_id().unwrap(), error.unfinished_calls()[0].id);
    let log = journal.load(id).await.unwrap();

    let stranger = Agent::builder("desk", server.model()).build().unwrap();
    assert_has(
        stranger.resume(&journal, id).approve(&call).await.unwrap_err(),
        &["no agent `billing`"],
    );
    assert_has(
        desk.resume(&journal, id).approve(&call).deny(&call, "").await.unwrap_err(),
        &["answered twice"],
    );
    assert_has(desk.resume(&MemoryJournal::new(), id).await.unwrap_err(), &["has no run"]);
    assert_has(desk.run("Go").approve(&call).await.unwrap_err(), &["resume the paused one"]);
    assert!(matches!(desk.resume(&journal, id).await, Ok(Outcome::Paused(_))));
    assert_eq!(journal.load(id).await.unwrap(), log);
}

#[tokio::test]
async fn an_approval_is_refused_once_its_tool_has_changed() {
    let (ledger, journal) = (Ledger::default(), MemoryJournal::new());
    let schema = |n: Value| json!({"type": "object", "properties": {"n": n}});
    let program = |name: &str, flag: &str| {
        Tool::command("pay", schema(json!({"type": "integer"})), Command::new(name).args([flag]))
            .approval()
    };
    let (server, original) = desk(pay(500), program("echo", "--token=hunter2")).await;
    let paused = Way::Whole.paused(original.run("Go").journal(&journal)).await;
    let (id, call) = (paused.id, paused.waiting[0].id);
    assert!(!Recording::load(&journal, id).await.unwrap().to_json().contains("hunter2"));

    let echo = || Command::new("echo").args(["--token=hunter2"]);
    let moved = |command| Tool::command("pay", schema(json!({"type": "integer"})), command);
    let elsewhere = desk(pay(500), moved(echo().folder("/"))).await.1;
    assert_has(
        elsewhere.resume(&journal, id).approve(&call).await.unwrap_err(),
        &["would now run in /;"],
    );
    let changes = [
        (moved(echo().pass_env("LIVE")), "is now {\"LIVE\"}"),
        (ledger.tool("other"), "no longer has it"),
        (program("true", "--token=hunter2"), "and is now `true`"),
        (program("echo", "--live"), "its command, `echo`, has other arguments"),
        (Tool::external("pay", schema(json!({"type": "integer"}))), "is now run by the caller"),
        (
            ledger.tool("pay").schema(schema(json!({"type": "number"}))),
            "`n` was optional integer and is now optional number",
        ),
        (
            ledger.tool("pay").schema(schema(json!({"type": "integer", "maximum": 100}))),
            "no longer fit",
        ),
    ];
    for (tool, change) in changes {
        let refusal =
            desk(pay(500), tool).await.1.resume(&journal, id).approve(&call).await.unwrap_err();
        assert_has(refusal, &["the team has changed", "tool `pay` of agent `billing`", change]);
    }
    let billing = Agent::builder("billing", server.model())
        .description("Pays.")
        .tool(ledger.tool("pay"))
        .build()
        .unwrap();
    let rerouted = Agent::builder("desk", server.model()).handoff(&billing).build().unwrap();
    assert_has(
        rerouted.resume(&journal, id).approve(&call).await.unwrap_err(),
        &["no longer delegates"],
    );
    assert!(ledger.entries().is_empty());

    // The same tool, as another language might declare it.
    let ported = ledger
        .tool("pay")
        .schema(schema(json!({"type": ["integer", "null"], "minimum": 0})))
        .description("Pays.");
    let (_server, ported) = desk(pay(500), ported).await;
    assert_eq!(ported.resume(&journal, id).approve(&call).text().await.unwrap(), "pay ok");
}

#[tokio::test]
async fn an_approved_call_that_stands_in_line_asks_again_if_its_tool_changes() {
    let (ledger, journal, calls) =
        (Ledger::default(), MemoryJournal::new(), pay(1).and("pay", json!({"n": 2})));
    let (_server, original) = desk(calls.clone(), ledger.tool("pay").approval()).await;
    let paused = Way::Whole.paused(original.run("Go").journal(&journal)).await;
    let [first, second] = [0, 1].map(|place| paused.waiting[place].id);
    assert_eq!(Way::Whole.paused(paused.resume().approve(&second)).await.waiting.len(), 1);

    let (_server, changed) =
        desk(calls, ledger.tool("pay").schema(json!({"type": "object"}))).await;
    let again = Way::Whole.paused(changed.resume(&journal, paused.id).deny(&first, "")).await;
    assert!(again.waiting[0].id.call() == second && ledger.entries().is_empty());
}

#[tokio::test]
async fn a_refused_answer_leaves_the_session_alone() {
    let session = depute::Session::new();
    let (_server, desk) = desk(pay(1), Ledger::default().tool("pay").approval()).await;
    let paused = Way::Whole.paused(desk.run("Go").session(&session)).await;
    paused.resume().approve(&paused.waiting[0].id).await.unwrap();
    session.clear();
    assert!(
        paused.resume().approve(&paused.waiting[0].id).await.is_err()
            && session.messages().is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn tools_go_on_while_the_journal_waits_for_them() {
    let (journal, pause) = (Troubled::default(), std::time::Duration::from_secs);
    let pool = journal.connection.clone();
    let query = Tool::new("query", json!({"type": "object"}), move |_: Value, _| {
        let pool = pool.clone();
        async move {
            let _connection = pool.lock().await;
            tokio::time::sleep(pause(1)).await;
            Ok::<_, String>(())
        }
    });
    let calls = depute::Reply::call("query", ()).and_call("look", ());
    let model = depute::testing::ScriptedModel::new([calls, "Done.".into()]);
    let agent = Agent::builder("a", model)
        .tools([query, Ledger::default().tool("look")])
        .parallel(2)
        .build()
        .unwrap();
    let answer = tokio::time::timeout(pause(60), agent.run("Go").journal(&journal).text()).await;
    assert_eq!(answer.unwrap().unwrap(), "Done.");
}

#[tokio::test]
async fn a_rule_that_is_tightened_covers_calls_that_have_yet_to_start() {
    let (ledger, journal) = (Ledger::default(), MemoryJournal::new());
    let over = async |most| {
        let rule = move |arguments: Value| arguments["n"].as_u64() > Some(most);
        desk(pay(2000).and("pay", json!({"n": 900})), ledger.tool("pay").approval_when(rule)).await
    };
    let ((_one, lax), (_other, strict)) = (over(1000).await, over(10).await);
    let paused = Way::Whole.paused(lax.run("Go").journal(&journal)).await;
    let again =
        Way::Whole.paused(strict.resume(&journal, paused.id).deny(&paused.waiting[0].id, "")).await;
    assert!(again.waiting[0].arguments.as_str().contains("900") && ledger.entries().is_empty());
}

#[tokio::test]
async fn a_call_runs_again_unasked_only_if_it_was_and_is_idempotent() {
    for (was, is) in [(true, true), (true, false), (false, true)] {
        let (ledger, journal, copy) =
            (Ledger::default(), MemoryJournal::new(), MemoryJournal::new());
        let tool = |idempotent| {
            if idempotent { ledger.tool("pay").idempotent() } else { ledger.tool("pay") }
        };
        let ((_one, before), (_other, after)) =
            (desk(pay(1), tool(was)).await, desk(pay(1), tool(is)).await);
        let id = Way::Whole.done(before.run("Go").journal(&journal)).await.id;
        let mut log = journal.load(id).await.unwrap();
        log.truncate(log.iter().position(|entry| entry.record.act().is_some()).unwrap() + 1);
        Recording::new(log).unwrap().store(&copy).await.unwrap();
        after.resume(&copy, id).await.unwrap();
        assert_eq!(ledger.entries().len(), 1 + usize::from(was && is));
    }
}
