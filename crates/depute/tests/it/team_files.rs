//! Team files: what they send, and how their mistakes are shown.

use depute::{Reason, TeamFile};

use crate::support::*;

fn load(server: &Server, folder: &std::path::Path, body: &str) -> TeamFile {
    let model = format!(
        "model: {{name: 'openai-chat:m', base_url: '{}', api_key_env: CARGO_PKG_NAME}}\n",
        server.url
    );
    TeamFile::open(write(folder, "team.yaml", model + body)).unwrap()
}

const DESK: &str = r#"
agents:
  desk:
    instructions: Resolve it.
    delegates: [billing, {agent: heir, alias: second_opinion, description: Checks.}]
    handoffs: [billing]
    introduction: You are the desk.
    knowledge_cutoff: 2025-01
    backstory: Old hand.
    goal: Happy customers.
    max_turns: 5
    planning:
    final_response:
      model: writer
      temperature: 0.2
      max_tokens: 64
      stop: END
      extra_body: {top_k: 3}
      date_time_override: {date: 08/31/2025, time: "07:00:00 AM", timezone: Asia/Tokyo}
      final_instruction_mode: overwrite
      final_instruction_text: Be kind.
  billing:
    description: Handles refunds.
    context: required
    history: true
    trim_last_user: true
    task_placeholder: The refund to make.
    tools: [refund, lookup]
    skills: [refunds.md]
    parallel: 2
    output: {type: object, required: [paid]}
  heir:
    inherit: true
    skip_planning_if_no_tools: true
tools:
  refund:
    description: Refund an order.
    parameters: {type: object, properties: {order: {type: string}}, required: [order]}
    command: [sh, -c, 'cat - note.txt']
    approval: true
"#;

both_ways! {
    async fn every_key_reaches_the_wire(way) {
        let server = Server::script([
            call("agent_billing", json!({"task": "Refund", "context": "Order 17"})).and("second_opinion", json!({"task": "Check"})),
            call("refund", json!({"order": "17"})).and("lookup", json!({})),
            say("Paid."),
            say(r#"{"paid": true}"#),
            say("Checked."),
            say("Ready."),
            say("Refunded."),
        ]).await;
        let (folder, ledger) = (tempfile::tempdir().unwrap(), Ledger::default());
        write(folder.path(), "refunds.md", "---\ndescription: For refunds.\n---\nBody");
        write(folder.path(), "note.txt", "from the folder");
        let desk = load(&server, folder.path(), DESK).tool(ledger.tool("lookup")).build().unwrap();

        let paused = way.paused(desk.run("Broken")).await;
        assert_eq!((paused.waiting[0].reason, ledger.entries().len()), (Reason::Approval, 1));
        assert_eq!(way.done(paused.resume().approve(&paused.waiting[0].id)).await.text, "Refunded.");

        let sent = server.sent();
        assert!(sent.iter().all(|request| request.key() == Some("depute")));
        assert_eq!(sent[0].tool_names(), ["agent_billing", "second_opinion", "transfer_to_billing"]);
        assert_has(sent[0].system(), &["You are the desk.", "cutoff: 2025-01", "Old hand.", "Happy customers.", "Resolve it.", "Plan"]);
        assert_has(&sent[0].raw, &["The refund to make.", "Checks."]);
        assert_has(sent[1].system(), &["refunds: For refunds.", "Context: Order 17"]);
        assert_eq!((sent[1].texts("user"), sent[1].tool_names()), (vec!["Refund"], vec!["refund", "lookup", "load_skill"]));
        assert_eq!(sent[2].texts("tool"), ["{\"order\":\"17\"}\nfrom the folder", "lookup ok"]);
        for answer in [&sent[4], &sent[6]] {
            let fields = ["model", "temperature", "max_tokens", "stop", "top_k"].map(|name| answer.body[name].clone());
            assert_eq!(json!(fields), json!(["writer", 0.2, 64, "END", 3]));
            assert!(answer.system().ends_with("Be kind.\n\nCurrent date and time: Sunday, 2025-08-31 07:00:00 (Asia/Tokyo)"));
        }
    }

    async fn a_forced_model_covers_every_agent_and_keeps_each_on_its_server(way) {
        let (server, private) = (Server::script([call("b", json!({"task": "t"})), say("a")]).await, Server::script([say("b")]).await);
        let folder = tempfile::tempdir().unwrap();
        let own = format!("{{name: own, base_url: '{}', api_key_env: CARGO_PKG_VERSION}}", private.url);
        let body = format!("agents:\n  a: {{orchestrator: true, delegates: [b]}}\n  b: {{instructions: Does b., model: {own}}}");
        way.done(load(&server, folder.path(), &body).model("openai-chat:forced").build().unwrap().run("Go")).await;
        for (server, key) in [(server, "depute"), (private, env!("CARGO_PKG_VERSION"))] {
            assert_eq!((&server.sent()[0].body["model"], server.sent()[0].key()), (&json!("forced"), Some(key)));
        }
    }
}

#[test]
fn an_agent_with_no_model_takes_the_files_then_the_leads_then_the_default() {
    let model_of_b = |text: &str| {
        let lead = TeamFile::parse(text, "t.yaml")
            .unwrap()
            .default_model("openai:default")
            .build()
            .unwrap();
        lead.teammate("b").unwrap().models().next().unwrap().to_string()
    };
    assert_eq!(
        model_of_b("model: openai:top\nagents: {a: {model: 'openai:lead'}, b: }"),
        "openai:top"
    );
    assert_eq!(model_of_b("agents: {a: {model: 'openai:lead'}, b: }"), "openai:lead");
    assert_eq!(model_of_b("agents: {a: , b: }"), "openai:default");
    let partly = TeamFile::parse("agents: {a: {planning: {model: 'openai:x'}}}", "t.yaml").unwrap();
    assert_has(partly.default_model("openai:default").build().unwrap_err(), &["`a` has no model"]);
}

#[test]
fn each_mistake_is_shown_at_its_line_with_the_fix() {
    let cases = [
        (
            "agents:\n  a:\n    instrutions: x",
            "4:5: unknown key `instrutions`; did you mean `instructions`?",
        ),
        ("agent:\n  a:", "2:1: unknown key `agent`; did you mean `agents`?"),
        (
            "agents:\n  a:\n    planning: {temprature: 1}",
            "4:16: unknown key `temprature`; did you mean `temperature`?",
        ),
        ("agents:\n  a:\n    model: {nme: x}", "4:13: unknown key `nme`; did you mean `name`?"),
        (
            "agents:\n  a:\n    model: opnai:x",
            "4:12: unknown provider `opnai`; did you mean `openai`?",
        ),
        (
            "agents:\n  a:\n    context: requird",
            "4:14: unknown value `requird`; did you mean `required`?",
        ),
        (
            "agents:\n  a:\n    tools: [refnd]\ntools:\n  refund: {}",
            "4:13: unknown tool `refnd`; did you mean `refund`?",
        ),
        (
            "agents:\n  a:\n    delegates: [biling]\n  billing:",
            "4:17: unknown agent `biling`; did you mean `billing`?",
        ),
        ("agents:\n  a:\n    delegates: [b]\n  b:", "4:17: `b` has no `description`"),
        (
            "agents:\n  a: {delegates: [b]}\n  b: {delegates: [a]}",
            "4:19: delegation goes in a cycle (a -> b -> a)",
        ),
        ("agents:\n  a:\n  a:", "4:3: duplicate"),
        ("agents:\n  a:\n    temperature: 3", "4:18: `temperature` must be a number from 0 to 2"),
        ("agents:\n  a:\n    max_turns: 0", "4:16: this must be at least 1"),
        ("agents:\n  a:\n    max_turns: ten", "4:16: expected a whole number"),
        (
            "agents:\n  a:\n    date_time_override: 2025-02-30",
            "4:25: `2025-02-30` is not a possible date",
        ),
        ("agents:\n  a:\n    skills: [nowhere.md]", "4:14: skill "),
        ("agents:\n  a:\n    inherit: true", "4:14: the lead has no agent to inherit from"),
        (
            "agents:\n  a:\ntools:\n  t:\n    command: [./nowhere]",
            "6:14: cannot find the program `./nowhere`",
        ),
        (
            "agents:\n  a:\ntools:\n  t:\n    command: [echo hi]",
            "6:14: cannot find `echo hi`; no shell",
        ),
        (
            "agents:\n  a:\ntools:\n  t:\n    command: [env]\n    env: [OPENAI_API_KEY]",
            "7:11: this variable holds a provider's key",
        ),
        ("agents:\n  a:\ntools:\n  t:\n    approval:\n", "has no value"),
        (
            "agents:\n  a:\ntools:\n  t:\n    parameters: {type: objet}",
            "6:17: unknown type `objet`; did you mean `object`?",
        ),
        (
            "agents:\n  a:\ntools:\n  t:\n    parameters: {type: object, properties: {order: {}}, required: [ordr]}",
            "did you mean `order`?",
        ),
        (
            "agents:\n  a:\n    output: {type: object, requird: [n]}",
            "4:13: `output`: unknown schema keyword `requird`; did you mean `required`?",
        ),
        (
            "agents:\n  a:\n    output: {items: {description: An id, such as 17}}",
            "put quotes around text that has a comma",
        ),
        ("agents:\n  a:\n    output: {type: string, enum: [1.10]}", "is not a string"),
        ("agents:\n  a:\n    instructions: !include p.md", "put quotes around it"),
        ("agents:\n  a:\n    instructions: Rule: be nice", "put quotes around it"),
        ("agents:\n  a:\n    delegates: b", "4:16: expected a list"),
        ("agents:\n  a:\n    history: yes", "4:14: expected true or false"),
        ("agents:\n  a:\n    stop: [1.10]", "a text or a list of texts"),
        ("agents:\n  a: {planning: {}, max_turns: 101}", "from 1 to 100"),
        ("agents:\n  a:\n    model:\n      base_url:\n", "has no value"),
        ("agents:\n  a:\ntools:\n  t:\n    command:\n", "has no value"),
        ("agents:\n  a:\ntools:\n  t: {command: [env], env: [A=b]}", "names only"),
        ("agents: {}", "`agents` is empty"),
    ];
    for (body, message) in cases {
        let error = TeamFile::parse(&format!("model: openai:x\n{body}"), "t.yaml")
            .and_then(|file| file.build())
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert_has(error, &["t.yaml:", message]);
    }
}

#[test]
fn a_mistake_shows_its_line_unless_that_may_hold_a_key() {
    let error = |text| {
        TeamFile::parse(text, "t.yaml").and_then(|file| file.build()).unwrap_err().to_string()
    };
    assert!(error("agents:\n  a: {tols: []}").ends_with("\n 2 |   a: {tols: []}\n   |       ^"));
    for text in [
        "model: {api_key: sk-hush}",
        "model: {name: 'openai:x', api_key_env: sk-hush}\nagents: {a: }",
    ] {
        assert!(error(text).contains("api_key_env") && !error(text).contains("hush"));
    }
    assert_has(error("# nothing\n"), &["is empty"]);
}

#[test]
fn an_alias_bomb_is_refused() {
    let levels = (1..12).map(|n| format!("l{n}: &l{n} [{}]", format!("*l{}, ", n - 1).repeat(9)));
    let text = format!(
        "agents:\n  a:\n    extra_body: {{l0: &l0 [x], {}}}",
        levels.collect::<Vec<_>>().join(", ")
    );
    assert!(TeamFile::parse(&text, "t.yaml").is_err());
}

#[test]
fn the_schema_is_current_and_agrees_with_the_reader() {
    let stored = include_str!("../../../../docs/team.schema.json");
    assert_eq!(
        stored,
        format!("{:#}\n", TeamFile::schema()),
        "run `depute schema > docs/team.schema.json`"
    );
    let as_json =
        |yaml: &str| serde_saphyr::from_str::<depute::serde_json::Value>(yaml).unwrap().to_string();
    let schema = depute::Schema::new(TeamFile::schema());
    schema.check(&as_json(DESK)).unwrap();
    assert_has(schema.check(&as_json("agents: {a: {tols: []}}")).unwrap_err(), &["agents/a"]);
}

#[test]
fn prose_that_yaml_would_cut_at_a_hash_is_refused() {
    let build = |text: &str| {
        let file = format!("model: openai:m\nagents:\n  a:\n    instructions: {text}\n");
        depute::TeamFile::parse(&file, "team.yaml").unwrap().build()
    };
    assert_has(build("Refund order #17 only.").unwrap_err(), &["as a comment"]);
    for fine in ["'Refund order #17 only.'", "Refund it. # A comment.", "Use C# only."] {
        build(fine).unwrap();
    }
}
