//! Execution modes, and continuing after calls were handed back.

use depute::{Mode, Reason};

use crate::support::*;

/// A lead with a tool whose name looks like an agent's, and a sub-agent whose name does not.
async fn team(first: Turn, ledger: &Ledger) -> (Server, Agent) {
    let server = Server::start(move |sent| match (sent.system(), sent.texts("tool")) {
        ("Sub.", results) if results.is_empty() => call("inner", json!({})),
        (_, results) if results.is_empty() => first.clone(),
        (_, results) => say(results.join(", ")),
    })
    .await;
    let sub = Agent::builder("sub", server.model())
        .instructions("Sub.")
        .description("Helps.")
        .tool(ledger.tool("inner"));
    let lead = Agent::builder("lead", server.model())
        .tool(ledger.tool("agent_fake"))
        .tool(sub.build().unwrap().as_tool().alias("helper"));
    (server, lead.build().unwrap())
}

fn tool_call() -> Turn {
    call("agent_fake", json!({}))
}

fn both_calls() -> Turn {
    tool_call().and("helper", json!({"task": "t"}))
}

both_ways! {
    async fn a_mode_goes_by_kind_and_governs_the_lead_alone(way) {
        let agent_call = || call("helper", json!({"task": "t"}));
        let cases = [
            (Mode::Auto, both_calls(), 0, vec!["agent_fake", "inner"]),
            (Mode::Disable, tool_call(), 1, vec![]),
            (Mode::Disable, agent_call(), 1, vec![]),
            (Mode::AgentOnly, agent_call(), 0, vec!["inner"]),
            (Mode::AgentOnly, tool_call(), 1, vec![]),
            (Mode::AgentOnly, both_calls(), 2, vec![]),
            (Mode::ToolOnly, tool_call(), 0, vec!["agent_fake"]),
            (Mode::ToolOnly, agent_call(), 1, vec![]),
            (Mode::ToolOnly, both_calls(), 2, vec![]),
        ];
        for (mode, first, handed_back, ran) in cases {
            let ledger = Ledger::default();
            let (_server, lead) = team(first, &ledger).await;
            let waiting = match way.end(lead.run("Go").mode(mode)).await.unwrap() {
                Outcome::Paused(paused) => paused.waiting,
                Outcome::Done(_) => Vec::new(),
            };
            assert!(waiting.len() == handed_back && waiting.iter().all(|call| call.reason == Reason::Caller), "{mode:?}");
            assert_eq!(ledger.entries(), ran, "{mode:?}");
        }
    }

    async fn the_caller_continues_by_resuming_with_results(way) {
        let ledger = Ledger::default();
        let (server, lead) = team(both_calls(), &ledger).await;
        let paused = way.paused(lead.run("Go").mode(Mode::Disable)).await;
        let half = way.paused(paused.resume().result(&paused.waiting[0].id, "mine")).await;
        assert_eq!((half.waiting.len(), server.sent().len()), (1, 1));

        let done = way.done(half.resume().approve(&half.waiting[0].id)).await;
        assert_eq!((done.text.as_str(), ledger.entries()), ("mine, inner ok", vec!["inner".to_owned()]));
        assert!(server.sent().pop().unwrap().extends(&server.sent()[0]));
    }

    async fn the_caller_continues_by_passing_the_messages_with_results(way) {
        let (server, lead) = team(both_calls(), &Ledger::default()).await;
        let messages = way.paused(lead.run("Go").mode(Mode::Disable)).await.messages_with(|call| call.name.clone());
        assert_eq!(way.done(lead.run(messages).mode(Mode::Disable)).await.text, "agent_fake, helper");
        assert!(server.sent()[1].extends(&server.sent()[0]));
    }

    async fn an_invalid_call_is_never_handed_back(way) {
        let (_server, lead) = team(call("agent_fake", json!({"n": "x"})).and("agent_fake", json!({"n": 1})), &Ledger::default()).await;
        let paused = way.paused(lead.run("Go").mode(Mode::Disable)).await;
        assert_eq!(paused.waiting.iter().map(|call| call.arguments.as_str()).collect::<Vec<_>>(), [r#"{"n":1}"#]);
        assert_has(paused.messages_with(|_| "mine").pop().unwrap().text(), &["invalid arguments", "\nmine"]);
    }

    async fn a_call_is_approved_before_it_is_handed_back(way) {
        let (server, ledger) = (Server::script([call("pay", json!({}))]).await, Ledger::default());
        let agent = Agent::builder("a", server.model()).tool(ledger.tool("pay").approval()).build().unwrap();
        let first = way.paused(agent.run("Go").mode(Mode::Disable)).await;
        let second = way.paused(first.resume().approve(&first.waiting[0].id)).await;
        assert_eq!([first, second].map(|paused| paused.waiting[0].reason), [Reason::Approval, Reason::Caller]);
        assert!(ledger.entries().is_empty());
    }

    async fn an_external_tool_needs_a_result_and_not_an_approval(way) {
        let server = Server::script([call("ask", json!({})), say("Thanks.")]).await;
        let agent = Agent::builder("a", server.model()).tool(Tool::external("ask", json!({"type": "object"}))).build().unwrap();
        let paused = way.paused(agent.run("Go")).await;
        let id = paused.waiting[0].id;
        assert_has(way.error(paused.resume().approve(&id)).await, &["supply the result"]);
        way.done(paused.resume().result(&id, "blue")).await;
        assert_eq!(server.sent()[1].texts("tool"), ["blue"]);
    }
}
