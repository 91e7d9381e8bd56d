//! Typed answers.

use std::net::Ipv4Addr;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::support::*;

#[derive(Debug, PartialEq, Deserialize, JsonSchema)]
struct Host {
    address: Ipv4Addr,
    port: u16,
}

const RIGHT: &str = r#"{"address": "127.0.0.1", "port": 80}"#;
const HOST: Host = Host { address: Ipv4Addr::LOCALHOST, port: 80 };

both_ways! {
    async fn the_model_is_asked_again_until_its_answer_decodes(way) {
        let wrong = ["It is port 80.", r#"{"address": "127.0.0.1", "port": -1}"#, r#"{"address": "home", "port": 80}"#];
        let server = Server::script(wrong.map(say).into_iter().chain([say(format!("```json\n{RIGHT}\n```"))])).await;
        let agent = Agent::builder("a", server.model()).output::<Host>().build().unwrap();

        let done = way.done(agent.run("Where?")).await;

        assert_eq!((done.output::<Host>().unwrap(), done.messages.len()), (HOST, 2));
        let sent = server.sent();
        assert_has(&sent[0].raw, &["port", "65535"]);
        assert!(sent.windows(2).all(|pair| pair[1].extends(&pair[0])));
        let corrections = &sent[3].texts("user")[1..];
        corrections.iter().zip(["invalid JSON", "`port`", "IPv4"]).for_each(|(note, fault)| assert_has(note, &[fault]));
    }

    async fn an_answer_that_stays_wrong_is_an_error(way) {
        let server = Server::start(|_| say("No.")).await;
        let agent = Agent::builder("a", server.model()).build().unwrap();
        let error = way.error(agent.run("Where?").output_schema(json!({"type": "object"}))).await;
        assert_eq!((error.kind(), error.partial_text(), server.sent().len()), (ErrorKind::InvalidOutput, "No.", 4));
    }

    async fn only_the_answer_stage_is_held_to_the_schema(way) {
        let server = Server::script([say("A plan."), say("No."), say(RIGHT)]).await;
        let agent = Agent::builder("a", server.model()).staged().output::<Host>().build().unwrap();
        assert_eq!(way.done(agent.run("Where?")).await.text, RIGHT);
        assert!(!server.sent()[0].raw.contains("port") && server.sent()[2].extends(&server.sent()[1]));
    }
}

#[tokio::test]
async fn a_run_can_ask_for_a_type_that_outlasts_a_handoff() {
    let server = Server::script([call("transfer_to_b", json!({})), say("No."), say(RIGHT)]).await;
    let b = Agent::builder("b", server.model()).description("B.").build().unwrap();
    let a = Agent::builder("a", server.model()).handoff(b).build().unwrap();
    assert_eq!(a.run("Where?").output::<Host>().await.unwrap(), HOST);
}

#[tokio::test]
async fn a_wrong_answer_is_withdrawn_from_the_stream() {
    let server = Server::script([say("No."), say(RIGHT)]).await;
    let agent = Agent::builder("a", server.model()).output::<Host>().build().unwrap();
    let shown = events(agent.run("Where?")).await.into_iter().fold(
        String::new(),
        |shown, event| match event {
            Event::TextDelta { text, .. } => shown + &text,
            Event::TextReset { .. } => String::new(),
            _ => shown,
        },
    );
    assert_eq!(shown, RIGHT);
}

#[tokio::test]
async fn commentary_is_sent_back_but_is_no_part_of_a_typed_answer() {
    let message =
        |phase, text| json!({"type": "message", "phase": phase, "content": [{"text": text}]});
    let output = [message("commentary", "Let me add 40 and 2. "), message("final_answer", "42")];
    let body = json!({"status": "completed", "output": output}).to_string();
    let server = Server::raw(move |_, _| respond(200, "application/json", body.clone())).await;
    let agent = Agent::builder("a", server.speaking(Protocol::Responses)).build().unwrap();
    let session = depute::Session::new();
    for _ in 0..2 {
        assert_eq!(agent.run("Sum").session(&session).output::<u32>().await.unwrap(), 42);
    }
    assert_eq!(server.sent().len(), 2);
    assert_has(&server.sent()[1].raw, &["commentary", "Let me add 40 and 2."]);
}
