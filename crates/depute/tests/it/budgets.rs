//! Limits on what a whole team spends.

use std::time::Duration;

use depute::serde_json::Value;
use depute::testing::ScriptedModel;
use depute::{Budget, MemoryJournal, Message, Model, Price, Reason, Reply, Settings, Usage};

use crate::support::*;

/// A lead that gives four tasks at once to a worker, which uses its tool twice for each. That is
/// 14 model calls of 100 tokens and one cent, and 8 tool calls.
fn team(tool: Tool) -> (ScriptedModel, Agent) {
    let model = ScriptedModel::from_fn(|request| {
        let rounds = request.messages().iter().filter(|m| matches!(m, Message::Results(_))).count();
        let mut reply = match (&*request.brief().tools[0].name, rounds) {
            ("work", 0 | 1) => Reply::call("work", ()),
            ("agent_worker", 0) => (0..4)
                .fold(Reply::default(), |r, _| r.and_call("agent_worker", json!({"task": "t"}))),
            _ => "Done.".into(),
        };
        reply.usage = Usage::new(90, 10);
        Ok(reply)
    });
    let priced = Model::from(&model).price(Price::new(100.0, 100.0));
    let worker =
        Agent::builder("worker", &priced).description("Works.").tool(tool).build().unwrap();
    (model, Agent::builder("lead", priced).delegate(worker).parallel(4).build().unwrap())
}

both_ways! {
    async fn parallel_agents_stay_within_a_budget_and_go_on_under_a_larger_one(way) {
        let new = Budget::new();
        let cases = [
            (new.model_calls(3), new.model_calls(14), 3, "3 model call(s)"),
            (new.model_calls(0), new.model_calls(14), 0, "0 model call(s)"),
            (new.tokens(350), new.tokens(2000), 3, "300 tokens of a budget of 350"),
            (new.cost(0.035), new.cost(0.2), 3, "$0.0300 of a budget of $0.035"),
        ];
        for (tight, ample, calls, words) in cases {
            let (ledger, journal) = (Ledger::default(), MemoryJournal::new());
            let (model, lead) = team(ledger.tool("work"));
            let error = way.error(lead.run("Go").journal(&journal).budget(tight)).await;
            assert_eq!((error.kind(), model.requests().len()), (ErrorKind::Budget, calls), "{error}");
            assert_has(&error, &[words, "larger budget"]);

            let id = error.run_id().unwrap();
            assert_eq!(way.error(lead.resume(&journal, id)).await.kind(), ErrorKind::Budget);
            let done = way.done(lead.resume(&journal, id).budget(ample)).await;
            assert_eq!((model.requests().len(), ledger.entries().len(), done.usage.input_tokens), (14, 8, 14 * 90));
        }
    }

    async fn a_tool_over_the_budget_never_starts_and_keeps_its_approval(way) {
        let ledger = Ledger::default();
        let (_model, lead) = team(ledger.tool("work").approval());
        let paused = way.paused(lead.run("Go").budget(Budget::new().tool_calls(3).model_calls(99))).await;
        let error = way.error(paused.waiting.iter().fold(paused.resume(), |run, call| run.approve(&call.id))).await;
        assert_eq!((error.kind(), ledger.entries().len()), (ErrorKind::Budget, 3));
        way.paused(error.resume().unwrap().budget(Budget::new().tool_calls(4))).await;
        assert_eq!(ledger.entries().len(), 4);
    }
}

#[tokio::test]
async fn time_counts_work_across_resumes_and_not_waiting() {
    let hang = Tool::new("work", json!({"type": "object"}), |_: Value, _| {
        std::future::pending::<Result<(), String>>()
    });
    let ((_model, lead), limit) = (team(hang.approval()), Duration::from_millis(500));
    let paused = Way::Whole.paused(lead.run("Go").budget(Budget::new().time(limit))).await;
    tokio::time::sleep(limit).await;
    let error = paused.resume().approve(&paused.waiting[0].id).await.unwrap_err();
    assert_has(&error, &["500ms is spent"]);

    let ample = Budget::new().time(Duration::MAX);
    let smaller = Budget::new().time(limit / 2);
    assert_eq!(
        error.resume().unwrap().budget(smaller).await.unwrap_err().kind(),
        ErrorKind::Budget
    );
    let paused = Way::Whole.paused(error.resume().unwrap().budget(ample)).await;
    assert_eq!(paused.waiting[0].reason, Reason::InDoubt, "the tool had time to start");
}

#[tokio::test]
async fn an_unknown_price_or_count_is_not_zero() {
    let server = Server::start(|_| say("Hi.")).await;
    let (agent, dollar) =
        (Agent::builder("a", server.model()).build().unwrap(), Budget::new().cost(1.0));
    assert_has(agent.run("Go").budget(dollar).await.unwrap_err(), &["no known price"]);
    assert_has(
        agent.run("Go").budget(dollar.cost(f64::NAN)).await.unwrap_err(),
        &["`cost` must be"],
    );
    assert!(server.sent().is_empty());

    let silent = ScriptedModel::from_fn(|_| {
        let mut reply = Reply::call("look", ());
        reply.usage = Usage::new(0, 0);
        Ok(reply)
    });
    let agent = Agent::builder("a", &silent).tool(Ledger::default().tool("look")).build().unwrap();
    assert_has(agent.run("Go").budget(dollar).await.unwrap_err(), &["cost is unknown"]);
    assert_has(
        agent.run("word ".repeat(80)).budget(Budget::new().tokens(250)).await.unwrap_err(),
        &["budget of 250"],
    );
    assert_eq!(silent.requests().len(), 1 + 2);

    let stuck = agent.run("Go").budget(dollar).await.unwrap_err();
    let priced = Model::from(&silent).price(Price::new(1.0, 1.0));
    assert_eq!(
        stuck.resume().unwrap().model(priced).await.unwrap_err().kind(),
        ErrorKind::TurnLimit
    );
}

#[tokio::test]
async fn a_call_is_reserved_at_the_price_of_its_own_model() {
    let (task, cents) = ("word ".repeat(1600), Budget::new().cost(0.07));
    let counted = |mut reply: Reply| {
        reply.usage = Usage::new(2000, 1);
        Ok(reply)
    };
    let dear = ScriptedModel::from_fn(move |_| counted("Done.".into()));
    let worker = Agent::builder("worker", Model::from(&dear).price(Price::new(15.0, 15.0)))
        .description("Works.")
        .build()
        .unwrap();
    assert_eq!(
        worker.run(task.repeat(3)).budget(cents).await.unwrap_err().kind(),
        ErrorKind::Budget
    );
    assert!(dear.requests().is_empty());

    let calls = (0..20)
        .fold(Reply::default(), |reply, _| reply.and_call("agent_worker", json!({"task": task})));
    let cheap = Model::from(ScriptedModel::from_fn(move |_| counted(calls.clone())))
        .price(Price::new(0.1, 0.1));
    let lead = Agent::builder("lead", cheap).delegate(worker).parallel(20).build().unwrap();
    let spent = lead.run("Go").budget(cents).await.unwrap_err().usage().cost.unwrap();
    assert!(spent <= 0.07 && dear.requests().len() == 2, "{spent}");
}

#[tokio::test]
async fn parallel_calls_leave_room_for_each_others_longest_replies() {
    let priced = |reply: Reply, tokens| {
        let model = ScriptedModel::from_fn(move |_| {
            let mut reply = reply.clone();
            reply.usage = Usage::new(10, tokens);
            Ok(reply)
        });
        (Model::from(&model).price(Price::new(1.0, 1.0)), model)
    };
    let tasks = (0..8).fold(Reply::default(), |r, _| r.and_call("agent_w", json!({"task": "t"})));
    for budget in [Budget::new().tokens(2000), Budget::new().cost(0.002)] {
        for (settings, tokens, calls) in
            [(Settings::new(), 4000, 1), (Settings::new().max_tokens(200), 200, 8)]
        {
            let (model, asked) = priced("Done.".into(), tokens);
            let worker = Agent::builder("w", model).description("Works.").settings(settings);
            let lead = Agent::builder("lead", priced(tasks.clone(), 10).0).parallel(8).max_turns(2);
            let lead = lead.delegate(worker.build().unwrap()).build().unwrap();
            let mut events = lead.run("Go").budget(budget).stream();
            let mut at_once = 0;
            while let Some(event) = events.next().await {
                let is_first_wave = asked.requests().is_empty();
                at_once += usize::from(
                    is_first_wave
                        && matches!(event, Event::ModelCall { agent, .. } if agent != "lead"),
                );
            }
            assert_eq!((asked.requests().len(), at_once), (calls, calls));
        }
    }
}
