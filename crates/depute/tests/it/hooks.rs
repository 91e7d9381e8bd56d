//! Hooks and observers.

use depute::{
    Arguments, Context, Hook, Message, Reply, Request, ToolResult, Usage, Verdict, async_trait,
};

use crate::support::*;

/// Acts on what it finds in the text that it is shown.
struct Meddler;

#[async_trait]
impl Hook for Meddler {
    async fn before_model(&self, _: &Context, request: &mut Request) -> Verdict<Reply> {
        match &*request.messages()[0].text() {
            "forbidden" => return Verdict::Refuse("off topic".into()),
            "cached" => return Verdict::Answer("From the cache.".into()),
            "personal" => request.messages_mut()[0] = Message::user("redacted"),
            _ => {}
        }
        Verdict::Continue
    }

    async fn after_model(&self, _: &Context, reply: &mut Reply) -> Verdict<Reply> {
        reply.text = reply.text.replace("4111", "****");
        if reply.text.contains("vague") {
            return Verdict::Retry("be exact".into());
        }
        if reply.text.contains("rude") { Verdict::Refuse("rude".into()) } else { Verdict::Continue }
    }

    async fn before_tool(
        &self,
        _: &Context,
        _: &str,
        arguments: &mut Arguments,
    ) -> Verdict<ToolResult> {
        match arguments.as_str() {
            r#"{"n":1}"# => *arguments = Arguments::new(json!({"n": 100})).unwrap(),
            r#"{"n":2}"# => return Verdict::Refuse("not two".into()),
            r#"{"n":3}"# => return Verdict::Answer("three ok".into()),
            r#"{"n":4}"# => *arguments = Arguments::new(json!({"n": "invalid"})).unwrap(),
            r#"{"n":5}"# => panic!("hook on fire"),
            _ => {}
        }
        Verdict::Continue
    }

    async fn after_tool(
        &self,
        _: &Context,
        _: &str,
        arguments: &Arguments,
        result: &mut ToolResult,
    ) -> Verdict<ToolResult> {
        result.content = result.content.text().replace(" ok", " seen").into();
        if arguments.as_str() == r#"{"n":6}"# {
            Verdict::Refuse("private".into())
        } else {
            Verdict::Continue
        }
    }
}

both_ways! {
    async fn observers_see_each_call_before_it_starts_and_each_turn_from_one(way) {
        let (server, ledger) = (Server::script([call("look", json!({})), say("Seen.")]).await, Ledger::default());
        let agent = Agent::builder("a", server.model()).tool(ledger.tool("look")).build().unwrap();
        let (calls, turns) = (ledger.clone(), ledger.clone());
        let run = agent.run("Go")
            .on_tool_call(move |call| calls.note(format!("{} calls {}", call.agent, call.name)))
            .on_turn(move |context, reply| turns.note(format!("turn {}: {:?}, {}", context.turn(), reply.text, reply.calls.len())));
        way.done(run).await;
        assert_eq!(ledger.entries(), ["turn 1: \"\", 1", "a calls look", "look", "turn 2: \"Seen.\", 0"]);
        assert!(server.sent()[1].extends(&server.sent()[0]));
    }

    async fn hooks_change_refuse_and_answer_model_calls(way) {
        let server = Server::script([say("Card 4111."), say("Very rude.")]).await;
        let agent = Agent::builder("a", server.model()).hook(Meddler).build().unwrap();
        assert_eq!(way.error(agent.run("forbidden")).await.kind(), ErrorKind::Blocked);
        assert_eq!(way.done(agent.run("cached")).await.text, "From the cache.");
        assert!(server.sent().is_empty());

        assert_eq!(way.done(agent.run("personal")).await.text, "Card ****.");
        assert_eq!(server.sent()[0].texts("user"), ["redacted"]);
        let error = way.error(agent.run("Go")).await;
        assert_eq!((error.kind(), error.partial_text(), error.usage()), (ErrorKind::Blocked, "", Usage::new(10, 3)));
    }

    async fn a_hook_can_have_the_model_asked_again_a_few_times(way) {
        let server = Server::script([say("vague"), say("Exact.")].into_iter().chain(vec![say("vague"); 4])).await;
        let agent = Agent::builder("a", server.model()).hook(Meddler).build().unwrap();
        let done = way.done(agent.run("Go")).await;
        assert_eq!((done.text.as_str(), done.usage.input_tokens), ("Exact.", 20));
        assert_has(server.sent()[1].texts("user")[1], &["be exact"]);
        assert_eq!((way.error(agent.run("Go")).await.kind(), server.sent().len()), (ErrorKind::InvalidOutput, 6));
    }

    async fn a_runs_hooks_change_refuse_and_answer_a_sub_agents_calls(way) {
        let calls = (1..=6).fold(say(""), |turn, n| turn.and("look", json!({"n": n})));
        let server = Server::script([call("agent_sub", json!({"task": "t"})), calls, say("sub ok"), say("Done.")]).await;
        let ledger = Ledger::default();
        let sub = Agent::builder("sub", server.model()).description("Looks.").tool(ledger.tool("look")).build().unwrap();
        way.done(Agent::builder("lead", server.model()).delegate(sub).build().unwrap().run("Go").hook(Meddler)).await;

        assert_eq!(ledger.entries(), [r#"look{"n":100}"#, r#"look{"n":6}"#]);
        let sent = server.sent();
        let expected = ["look seen", "refused: not two", "three seen", "invalid arguments", "hook on fire", "withheld: private"];
        sent[2].texts("tool").iter().zip(expected).for_each(|(result, part)| assert_has(result, &[part]));
        assert_eq!(sent[3].texts("tool"), ["sub seen"]);
    }

    async fn an_approver_sees_the_changed_arguments_and_hooks_see_a_supplied_result(way) {
        let server = Server::script([call("pay", json!({"n": 1})), say("Done.")]).await;
        let agent = Agent::builder("a", server.model()).tool(Ledger::default().tool("pay").approval()).hook(Meddler).build().unwrap();
        let paused = way.paused(agent.run("Go")).await;
        assert_eq!(paused.waiting[0].arguments.as_str(), r#"{"n":100}"#);
        way.done(paused.resume().result(&paused.waiting[0].id, "manual ok")).await;
        assert_eq!(server.sent()[1].texts("tool"), ["manual seen"]);
    }

    async fn an_agents_hooks_stay_after_a_handoff(way) {
        let server = Server::script([call("transfer_to_b", json!({})), say("Card 4111."), say("Card 4111.")]).await;
        let b = Agent::builder("b", depute::Model::inherit()).description("B.").build().unwrap();
        let a = Agent::builder("a", server.model()).hook(Meddler).handoff(b).build().unwrap();
        let session = depute::Session::new();
        for _ in 0..2 {
            let done = way.done(a.run("Go").session(&session)).await;
            assert_eq!((done.text.as_str(), done.agent.as_str()), ("Card ****.", "b"));
        }
    }
}

#[tokio::test]
async fn text_waits_for_a_guardrail_but_not_for_an_observer() {
    let server = Server::start(|_| say("Card 4111 here.")).await;
    let agent = Agent::builder("a", server.model()).build().unwrap();
    let deltas = async |run| {
        let texts = events(run).await.into_iter().filter_map(|event| match event {
            Event::TextDelta { text, .. } => Some(text),
            _ => None,
        });
        Vec::from_iter(texts)
    };
    assert_eq!(deltas(agent.run("Go").hook(Meddler)).await, ["Card **** here."]);
    assert_eq!(deltas(agent.run("Go").on_turn(|_, _| {})).await, ["Card ", "4111 ", "here."]);
}

#[tokio::test]
async fn text_that_was_cut_off_does_not_get_past_a_guardrail() {
    let cut = depute::Failure::new(ErrorKind::CutOff, "cut off").with_partial("Card 4111".into());
    let agent =
        Agent::builder("a", depute::testing::ScriptedModel::from_fn(move |_| Err(cut.clone())))
            .build()
            .unwrap();
    assert_eq!(agent.run("Go").await.unwrap_err().partial_text(), "Card 4111");
    assert_eq!(agent.run("Go").hook(Meddler).await.unwrap_err().partial_text(), "");
}
