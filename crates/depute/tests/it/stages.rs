//! Staged agents and their settings.

use depute::{AgentBuilder, Closing, Model, Settings};

use crate::support::*;

fn staged(server: &Server, ledger: &Ledger) -> AgentBuilder {
    Agent::builder("a", server.model()).tool(ledger.tool("look")).staged()
}

/// Makes `rounds` calls in whichever stage may call, and then answers.
async fn looking(rounds: usize) -> Server {
    Server::start(move |sent| match sent.texts("tool").len() {
        _ if sent.body["tool_choice"] == "none" || sent.tools().is_empty() => say("The answer."),
        n if n < rounds => say(format!("Plan {n}.")).and("look", json!({"n": n})),
        _ => say("Nothing more is needed."),
    })
    .await
}

both_ways! {
    async fn alike_stages_take_n_plus_two_calls(way) {
        let (server, ledger) = (looking(3).await, Ledger::default());
        let done = way.done(staged(&server, &ledger).final_response(Settings::new().temperature(0.2)).build().unwrap().run("Go")).await;

        let sent = server.sent();
        assert_eq!((done.text.as_str(), sent.len(), ledger.entries().len()), ("The answer.", 5, 3));
        assert!(sent[..4].windows(2).all(|pair| pair[1].extends(&pair[0])));
        assert!(sent[..4].iter().all(|request| request.body.get("temperature").is_none()));
        assert_eq!((&sent[4].body["tool_choice"], sent[4].texts("tool").len()), (&json!("none"), 3));
        assert_has(sent[4].texts("user")[1], &["Nothing more is needed."]);
        assert!(done.messages.iter().all(|message| !message.text().contains("Nothing more")));
    }

    async fn different_stages_each_have_their_own_model_key_and_prefix(way) {
        let (server, ledger) = (looking(2).await, Ledger::default());
        let agent = staged(&server, &ledger)
            .planning(Settings::new().model(Model::new("planner").api_key("planning-key")).introduction("You plan.").stop(["END"]))
            .final_response(Settings::new().model("writer").knowledge_cutoff("2025-01"));
        way.done(agent.build().unwrap().run("Go")).await;

        let sent = server.sent();
        let models: Vec<_> = sent.iter().map(|request| request.body["model"].as_str().unwrap()).collect();
        assert_eq!(models, ["planner", "m", "planner", "m", "planner", "writer"]);
        assert_eq!(ledger.entries().len(), 2, "the planner's calls are only proposals");
        assert!(sent[2].extends(&sent[0]) && sent[4].extends(&sent[2]) && sent[3].extends(&sent[1]));
        assert_eq!([0, 1, 5].map(|n| sent[n].key().unwrap()), ["planning-key", "test-key", "test-key"]);
        assert_eq!((sent[0].tool_names(), &sent[0].body["stop"]), (vec!["look"], &json!(["END"])));
        assert!(sent[0].system().starts_with("You plan.") && !sent[1].raw.contains("You plan."));
        assert_has(sent[1].texts("user")[1], &["Plan 0.", r#"look with {"n":0}"#]);
        assert!(sent[5].system().starts_with("Knowledge cutoff: 2025-01"));
    }

    async fn a_key_stays_with_the_server_that_it_was_given_for(way) {
        let (server, elsewhere) = (looking(0).await, looking(0).await);
        let model = server.model().header("x-team", "header-secret");
        let agent = Agent::builder("a", model).final_response(Settings::new().model(Model::inherit().base_url(&elsewhere.url)));
        way.done(agent.build().unwrap().run("Go")).await;
        let (home, away) = (&server.sent()[0], &elsewhere.sent()[0]);
        assert!(home.key() == Some("test-key") && home.headers.contains_key("x-team"));
        assert!(away.key() != Some("test-key") && !away.headers.contains_key("x-team") && away.body["model"] == "m");
    }

    async fn the_most_specific_setting_wins_and_no_override_outlives_its_run(way) {
        let server = looking(0).await;
        let set = |names: &[&str], value: u8| names.iter().fold(Settings::new(), |all, name| all.extra(name, value));
        let agent = staged(&server, &Ledger::default()).settings(set(&["w", "x", "y", "z"], 1)).final_response(set(&["x", "y", "z"], 2)).build().unwrap();
        way.done(agent.run("Go").settings(set(&["y", "z"], 3)).final_response(set(&["z"], 4))).await;
        way.done(agent.run("Go")).await;

        let values = server.sent().into_iter().map(|sent| ["w", "x", "y", "z"].map(|name| sent.body[name].as_u64().unwrap()));
        assert_eq!(Vec::from_iter(values), [[1, 1, 3, 3], [1, 2, 3, 4], [1, 1, 1, 1], [1, 2, 2, 2]]);
    }

    async fn further_parameters_reach_the_final_response(way) {
        let server = looking(0).await;
        let given = json!({"response_format": {"type": "json_object"}, "max_tokens": 9, "top_p": 0.5, "seed": 7, "user": "u", "logit_bias": {"1": -5}});
        let settings = given.as_object().unwrap().iter().fold(Settings::new(), |all, (name, value)| all.parameter(name, value.clone()));
        way.done(staged(&server, &Ledger::default()).final_response(settings).build().unwrap().run("Go")).await;
        let sent = server.sent();
        for (name, value) in given.as_object().unwrap() {
            assert_eq!((sent[0].body.get(name), &sent[1].body[name]), (None, value));
        }
    }

    async fn the_prompt_has_one_fixed_order(way) {
        let server = looking(0).await;
        let settings = Settings::new().knowledge_cutoff("2024-10").introduction("I am Intro.");
        let agent = Agent::builder("a", server.model()).instructions("Do this.").goal("Win.").backstory("Was born.").settings(settings);
        way.done(agent.context(depute::ContextMode::Optional).build().unwrap().run(depute::Input::task("Go", "Facts."))).await;
        let expected = "I am Intro.\n\nKnowledge cutoff: 2024-10\n\nBackstory: Was born.\n\nGoal: Win.\n\nDo this.\n\nContext: Facts.";
        assert_eq!(server.sent()[0].system(), expected);
    }

    async fn only_the_answer_stage_is_told_the_date_and_time(way) {
        let server = looking(0).await;
        let agent = staged(&server, &Ledger::default()).build().unwrap();
        let today = || jiff::Timestamp::now().strftime("%Y-%m-%d").to_string();
        let before = today();
        way.done(agent.run("Go")).await;
        let sent = server.sent();
        assert!(!sent[0].system().contains("Current date") && [before, today()].iter().any(|day| sent[1].system().contains(day)));

        for text in ["08/31/2025 07:00:00 PM", "2025-08-31T19:00:00", "2025-08-31 19:00", "2025-08-31T17:00:00Z"] {
            way.done(agent.run("Go").settings(Settings::new().date_time(text, "Europe/Oslo"))).await;
            assert!(server.sent().pop().unwrap().system().ends_with("Current date and time: Sunday, 2025-08-31 19:00:00 (Europe/Oslo)"), "{text}");
        }
    }

    async fn the_closing_instruction_can_be_replaced_or_added_to(way) {
        let server = looking(0).await;
        let agent = staged(&server, &Ledger::default()).build().unwrap();
        for closing in [Closing::Overwrite("Rhyme.".into()), Closing::Append("Rhyme.".into())] {
            way.done(agent.run("Go").final_response(Settings::new().closing(closing))).await;
        }
        let has = server.sent().into_iter().map(|sent| ["Now answer the user", "Rhyme."].map(|text| sent.raw.contains(text)));
        assert_eq!(Vec::from_iter(has), [[false, false], [false, true], [false, false], [true, true]]);
    }

    async fn planning_is_skipped_only_when_asked_and_there_are_no_tools(way) {
        let cases = [(false, None, false, 2), (true, None, false, 1), (false, Some(true), false, 1), (true, Some(false), false, 2), (true, None, true, 2)];
        for (by_agent, by_run, has_tools, calls) in cases {
            let server = looking(0).await;
            let tools = has_tools.then(|| Ledger::default().tool("look"));
            let agent = Agent::builder("a", server.model()).staged().tools(tools).skip_planning_if_no_tools(by_agent).build().unwrap();
            way.done(by_run.into_iter().fold(agent.run("Go"), Run::skip_planning_if_no_tools)).await;
            assert_eq!(server.sent().len(), calls);
        }
    }

    async fn the_loop_limit_leaves_calls_unrun_and_can_be_continued(way) {
        let (server, ledger) = (looking(22).await, Ledger::default());
        let agent = staged(&server, &ledger).build().unwrap();
        let error = way.error(agent.run("Go")).await;
        assert_eq!((error.kind(), ledger.entries().len(), error.unfinished_calls().len()), (ErrorKind::TurnLimit, 20, 1));
        assert_eq!(way.done(error.resume().unwrap()).await.text, "The answer.");
        assert_eq!(ledger.entries().len(), 22);

        way.error(agent.run("Go").max_turns(1)).await;
        assert_eq!(ledger.entries().len(), 23);
    }

    async fn the_answer_stage_never_runs_a_call(way) {
        let (server, ledger) = (Server::script([say(""), call("look", json!({})), say("Fine.")]).await, Ledger::default());
        assert_eq!(way.done(staged(&server, &ledger).build().unwrap().run("Go")).await.text, "Fine.");
        assert!(ledger.entries().is_empty() && server.sent()[2].extends(&server.sent()[1]));

        let stubborn = Server::start(|sent| if sent.body["tool_choice"] == "none" { call("look", json!({})) } else { say("") }).await;
        assert_eq!(way.error(staged(&stubborn, &ledger).build().unwrap().run("Go")).await.kind(), ErrorKind::InvalidOutput);
    }
}

#[tokio::test]
async fn plans_are_events_and_never_text() {
    let server = looking(1).await;
    let (mut plans, mut said) = (Vec::new(), String::new());
    for event in events(staged(&server, &Ledger::default()).build().unwrap().run("Go")).await {
        match event {
            Event::Plan { text, .. } => plans.push(text),
            Event::TextDelta { text, .. } => said += &text,
            _ => {}
        }
    }
    assert_eq!(plans, ["Plan 0.", "Nothing more is needed."]);
    assert_eq!(said, "The answer.");
}

#[tokio::test]
async fn mistakes_in_settings_name_the_stage_and_the_fix() {
    let cases = [
        (Settings::new().parameter("temprature", 1), "did you mean `temperature`?"),
        (Settings::new().temperature(7.0), "from 0 to 2"),
        (Settings::new().extra("messages", 1), "cannot be set"),
        (Settings::new().date_time("02/30/2025 07:00:00 AM", "UTC"), "not a possible date"),
        (Settings::new().date_time("08/31/25", "UTC"), "not a possible date"),
        (Settings::new().date_time("2025-03-30T02:30:00", "Europe/Oslo"), "clocks skip it"),
        (Settings::new().date_time("2025-08-31", "Mars/Base"), "unknown time zone"),
    ];
    let server = Server::script([]).await;
    let agent = Agent::builder("a", server.model()).build().unwrap();
    for (settings, fix) in cases {
        assert_has(
            Agent::builder("a", "openai:x").planning(settings.clone()).build().unwrap_err(),
            &["agent `a`: planning", fix],
        );
        assert_has(agent.run("Go").settings(settings).await.unwrap_err(), &[fix]);
    }
    assert!(server.sent().is_empty());
}
