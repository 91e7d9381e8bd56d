//! Sub-agents, handoffs and the orchestrator.

use depute::{AgentBuilder, Closing, ContextMode, History, Input, Message, Model, Settings, Usage};

use crate::support::*;

fn helper(name: &str, server: &Server) -> AgentBuilder {
    Agent::builder(name, server.model())
        .description(format!("About {name}."))
        .instructions(format!("Be {name}."))
}

fn task(tool: &str, task: &str) -> Turn {
    call(tool, json!({"task": task}))
}

async fn three_levels(ledger: &Ledger) -> (Server, Agent) {
    let turns = [
        task("agent_b", "for b"),
        task("agent_c", "for c"),
        call("dig", json!({})),
        say("c said"),
        say("b said"),
        say("a said"),
    ];
    let server = Server::script(turns).await;
    let c = helper("c", &server).tool(ledger.tool("dig")).build().unwrap();
    let b = helper("b", &server).delegate(c).build().unwrap();
    let a = helper("a", &server).delegate(b).build().unwrap();
    (server, a)
}

both_ways! {
    async fn sub_agents_nest_and_each_sees_only_its_task(way) {
        let (server, team) = three_levels(&Ledger::default()).await;
        let done = way.done(team.run("secret")).await;

        assert_eq!((done.text.as_str(), done.usage), ("a said", Usage::new(60, 18)));
        let sent = server.sent();
        assert_eq!((sent[2].system(), sent[2].texts("user"), sent[2].tool_names()), ("Be c.", vec!["for c"], vec!["dig"]));
        assert_eq!((sent[4].texts("tool"), sent[5].texts("tool")), (vec!["c said"], vec!["b said"]));
        assert!(sent[5].extends(&sent[0]) && sent[4].extends(&sent[1]) && !sent[4].raw.contains("secret"));
    }

    async fn names_aliases_descriptions_and_placeholders_shape_the_tool(way) {
        let server = Server::script([say("Hi.")]).await;
        let writer = helper("Copy  Writer-2", &server).task_placeholder("Describe the text.").build().unwrap();
        let renamed = writer.as_tool().alias("draft").description("Drafts.");
        way.done(helper("lead", &server).delegate(&writer).tool(renamed).build().unwrap().run("Go")).await;

        let sent = &server.sent()[0];
        assert_eq!(sent.tool_names(), ["agent_copy_writer_2", "draft"]);
        assert_eq!((&sent.tools()[0]["description"], &sent.tools()[1]["description"]), (&json!("About Copy  Writer-2."), &json!("Drafts.")));
        assert_eq!(sent.tools()[0]["parameters"]["properties"], json!({"task": {"type": "string", "description": "Describe the text."}}));
    }

    async fn context_modes_shape_the_schema_and_are_enforced(way) {
        let with = |context| json!({"task": "t", "context": context});
        let calls = call("agent_none", with("c")).and("agent_required", json!({"task": "t"})).and("agent_required", with(" "))
            .and("agent_optional", json!({"task": "t"})).and("agent_required", with("Order 17"));
        let server = Server::script([calls, say("one"), say("two"), say("Done.")]).await;
        let modes = [("none", ContextMode::None), ("optional", ContextMode::Optional), ("required", ContextMode::Required)];
        let subs = modes.map(|(name, mode)| helper(name, &server).context(mode).build().unwrap().as_tool());
        way.done(helper("lead", &server).tools(subs).build().unwrap().run("Go")).await;

        let sent = server.sent();
        let shapes = sent[0].tools().into_iter().map(|t| (t["parameters"]["properties"].get("context").is_some(), t["parameters"]["required"].clone()));
        assert_eq!(Vec::from_iter(shapes), [(false, json!(["task"])), (true, json!(["task"])), (true, json!(["task", "context"]))]);
        assert_eq!((sent[1].system(), sent[2].system()), ("Be optional.", "Be required.\n\nContext: Order 17"));
        let results = sent[3].texts("tool");
        results[..3].iter().for_each(|result| assert_has(result, &["Error", "context"]));
        assert_eq!(results[3..], ["one", "two"]);
    }

    async fn a_direct_call_takes_a_task_and_context(way) {
        let server = Server::start(|_| say("Fine.")).await;
        let analyst = helper("analyst", &server).context(ContextMode::Required).build().unwrap();
        for input in ["Assess".into(), Input::task("Assess", " "), Input::from(vec![Message::user("Assess")])] {
            assert_has(way.error(analyst.run(input)).await, &["`analyst` requires context"]);
        }
        way.done(analyst.run(Input::task("Assess", "Week 1"))).await;
        way.done(helper("manager", &server).build().unwrap().run(Input::task("Assess", "Week 1"))).await;

        let sent = server.sent();
        assert_eq!((sent[0].system(), sent[0].texts("user")), ("Be analyst.\n\nContext: Week 1", vec!["Assess"]));
        assert_eq!(sent[1].system(), "Be manager.");
    }

    async fn history_stops_before_the_turn_that_delegates(way) {
        for (history, users) in [(History::Full, vec!["first", "second", "job"]), (History::TrimLastUser, vec!["first", "job"])] {
            let server = Server::script([say("Asking.").and("agent_sub", json!({"task": "job"})), say("x"), say("y")]).await;
            let lead = helper("lead", &server).delegate(helper("sub", &server).history(history).build().unwrap()).build().unwrap();
            way.done(lead.run(vec![Message::user("first"), Message::assistant("reply"), Message::user("second")])).await;

            let sent = &server.sent()[1];
            assert_eq!((sent.texts("system"), sent.texts("user"), sent.texts("assistant")), (vec!["Be sub."], users, vec!["reply"]));
        }
    }

    async fn a_sub_agent_can_inherit_and_override_settings(way) {
        let turns = [task("agent_heir", "job"), say("plan"), say("heir's answer"), say("plan"), say("Done.")];
        let server = Server::script(turns).await;
        let heir = Agent::builder("heir", Model::inherit()).description("Inherits.").final_response(Settings::new().temperature(0.9));
        let closing = Settings::new().temperature(0.1).max_tokens(50).closing(Closing::Overwrite("Be terse.".into()));
        let lead = helper("lead", &server).final_response(closing).skip_planning_if_no_tools(true).delegate(heir.build().unwrap());
        way.done(lead.build().unwrap().run("Go").model("bigger")).await;

        let sent = server.sent();
        assert_eq!(sent.len(), 5, "the heir is staged too, and does not inherit skipping");
        let answer = &sent[2];
        assert_eq!((&answer.body["model"], &answer.body["temperature"], &answer.body["max_tokens"]), (&json!("bigger"), &json!(0.9), &json!(50)));
        assert!(answer.key() == Some("test-key") && answer.system().starts_with("Be terse."));
    }

    async fn specialists_keep_their_models_and_start_fresh(way) {
        let own = Server::script([say("four"), say("six")]).await;
        let server = Server::script([task("calculator", "2+2"), task("calculator", "3+3"), say("Done.")]).await;
        let calculator = Agent::builder("calculator", own.model()).instructions("You do sums.").build().unwrap();
        let router = Agent::builder("router", server.model()).orchestrator().delegate(calculator).build().unwrap();
        way.done(router.run("Go").model("other")).await;

        let first = &server.sent()[0];
        assert_has(first.system(), &["specialist"]);
        assert_eq!((first.tool_names(), &first.tools()[0]["description"]), (vec!["calculator"], &json!("You do sums.")));
        assert_eq!((own.sent()[1].roles(), &own.sent()[1].body["model"]), (vec!["system", "user"], &json!("m")));
    }

    async fn a_handoff_swaps_the_agent_and_can_come_back(way) {
        let both = call("transfer_to_billing", json!({})).and("transfer_to_billing", json!({}));
        let server = Server::script([both, call("transfer_to_desk", json!({})), call("transfer_to_billing", json!({})), say("Billed.")]).await;
        let billing = helper("billing", &server).handoff_to("desk", "Other matters.").build().unwrap();
        assert_has(way.error(billing.run("Go")).await, &["no agent `desk`"]);
        let done = way.done(helper("desk", &server).handoff(billing).build().unwrap().run("My bill")).await;

        assert_eq!((done.text.as_str(), done.agent.as_str()), ("Billed.", "billing"));
        let sent = server.sent();
        assert_eq!(sent.iter().map(Sent::system).collect::<Vec<_>>(), ["Be desk.", "Be billing.", "Be desk.", "Be billing."]);
        assert_eq!((sent[1].texts("user"), sent[1].tool_names()), (vec!["My bill"], vec!["transfer_to_desk"]));
        assert_has(sent[1].texts("tool")[1], &["already been handed"]);
    }

    async fn endless_handoffs_end_at_the_turn_limit(way) {
        let server = Server::start(|sent| call(sent.tool_names()[0], json!({}))).await;
        let pong = helper("pong", &server).handoff_to("ping", "Ping.").build().unwrap();
        let error = way.error(helper("ping", &server).handoff(pong).build().unwrap().run("Go")).await;
        assert_eq!((error.kind(), server.sent().len()), (ErrorKind::TurnLimit, 10));
    }

    async fn a_sub_agent_at_its_limit_reports_what_was_done_at_any_depth(way) {
        let pay = |n| call("pay", json!({"n": n}));
        let turns = [task("agent_mid", "job"), task("agent_low", "job"), pay(1), pay(2), task("agent_low", "again"), say("Sorry.")];
        let (server, ledger) = (Server::script(turns).await, Ledger::default());
        let low = helper("low", &server).tool(ledger.tool("pay")).max_turns(2).build().unwrap();
        let mid = helper("mid", &server).delegate(low).max_turns(2).build().unwrap();
        way.done(helper("lead", &server).delegate(mid).build().unwrap().run("Go")).await;
        assert_has(server.sent()[5].texts("tool")[0], &["Error", "`mid`", "limit of 2", "1 call(s)", r#"pay {"n":1}"#]);
        assert_eq!(ledger.entries().len(), 1);
    }

    async fn a_provider_failure_below_stops_the_run_where_it_stood(way) {
        let turns = [task("agent_sub", "job"), call("pay", json!({})), refuse(400, "no"), say("Paid."), say("Done.")];
        let (server, ledger) = (Server::script(turns).await, Ledger::default());
        let sub = helper("sub", &server).tool(ledger.tool("pay")).build().unwrap();
        let error = way.error(helper("lead", &server).delegate(sub).build().unwrap().run("Go")).await;
        assert_has(&error, &["agent `sub`", "HTTP 400"]);
        assert_eq!(way.done(error.resume().unwrap()).await.text, "Done.");
        assert_eq!(ledger.entries(), ["pay"]);
    }
}

#[tokio::test]
async fn events_from_every_depth_reach_the_stream() {
    let (_server, team) = three_levels(&Ledger::default()).await;
    let lines = events(team.run("Go")).await.into_iter().filter_map(|event| match event {
        Event::ToolCall(call) => Some(format!("{} calls {}", call.agent, call.name)),
        Event::TextDelta { agent, text } if text != "said" => Some(format!("{agent} says")),
        Event::ToolResult { agent, content, .. } => Some(format!("{agent} gets {content}")),
        _ => None,
    });
    let expected = [
        "a calls agent_b",
        "a/b calls agent_c",
        "a/b/c calls dig",
        "a/b/c gets dig ok",
        "a/b/c says",
        "a/b gets c said",
        "a/b says",
        "a gets b said",
        "a says",
    ];
    assert_eq!(Vec::from_iter(lines), expected);
}

#[tokio::test]
async fn delegation_that_never_bottoms_out_is_cut_at_the_depth_limit() {
    let server = Server::start(|sent| match (sent.texts("tool").last(), sent.tool_names()[0]) {
        (Some(result), _) if !result.contains("now with") => say(*result),
        (_, "agent_sub") => task("agent_sub", "again"),
        (_, handoff) => call(handoff, json!({})),
    })
    .await;
    let sub = helper("sub", &server).handoff_to("lead", "Leads.").build().unwrap();
    let answer =
        helper("lead", &server).delegate(sub).build().unwrap().run("Go").text().await.unwrap();
    assert_has(answer, &["32 levels deep"]);
}

#[test]
fn a_missing_description_or_a_clash_is_found_by_build() {
    let agent = |name| Agent::builder(name, "openai:x").description("Does.");
    let silent = Agent::builder("silent", "openai:x").build().unwrap();
    assert_has(agent("a").delegate(silent).build().unwrap_err(), &["`silent` has no description"]);

    let (one, other) = (agent("twin").build().unwrap(), agent("twin").build().unwrap());
    let middle = agent("middle").delegate(&one).build().unwrap();
    assert!(agent("a").delegate(&middle).delegate(one).build().is_ok());
    assert_has(
        agent("a").delegate(&middle).delegate(other).build().unwrap_err(),
        &["two different agents", "`twin`"],
    );
    assert_has(agent("twin").delegate(middle).build().unwrap_err(), &["two different agents"]);
    let alike = ["a b", "A-B"].map(|name| agent(name).build().unwrap().as_tool());
    assert_has(agent("a").tools(alike).build().unwrap_err(), &["named `agent_a_b`"]);
}
