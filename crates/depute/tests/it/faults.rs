//! Every kind of provider fault, in all three protocols.

use std::time::{Duration, Instant, SystemTime};

use axum::body::{Body, Bytes};
use axum::http::Response;
use depute::serde_json::Value;
use depute::{Arguments, Model, StreamExt};
use futures_util::stream;

use crate::support::*;

const ANSWER: &str = "The limit is 15 bar ☀️.";
const EVENTS: &str = "text/event-stream";

macro_rules! all_protocols {
    ($($tests:tt)*) => {
        for_each!(
            Protocol,
            {chat: Protocol::Chat, responses: Protocol::Responses, anthropic: Protocol::Anthropic},
            $($tests)*
        );
    };
}

struct Trial {
    ended: Result<String, Error>,
    /// The arguments of each run of the tool.
    runs: Vec<String>,
    sent: Vec<Sent>,
}

async fn trial(server: &Server, model: Model, way: Way) -> Trial {
    let ledger = Ledger::default();
    let notes = ledger.clone();
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}});
    let pay = Tool::new("pay", schema, move |arguments: Arguments, _| {
        notes.note(arguments.as_str());
        async move { if arguments.as_str().contains("-1") { Err("") } else { Ok("") } }
    });
    let agent = Agent::builder("a", model).instructions("Help.").tool(pay).build().unwrap();
    let ended = way.end(agent.run("Go")).await.map(|outcome| outcome.done().unwrap().text);
    Trial { ended, runs: ledger.entries(), sent: server.sent() }
}

/// Plays the turns, both awaited and streamed.
async fn scripted(protocol: Protocol, turns: &[Turn]) -> [Trial; 2] {
    let play = async |way| {
        let server = Server::script(turns.to_vec()).await;
        trial(&server, server.speaking(protocol), way).await
    };
    [play(Way::Whole).await, play(Way::Streamed).await]
}

/// A server whose first reply is given, and whose later ones are the answer.
async fn first(reply: impl Fn() -> Response<Body> + Send + Sync + 'static) -> Server {
    Server::raw(
        move |sent, number| if number == 0 { reply() } else { render(say(ANSWER), sent, number) },
    )
    .await
}

async fn after(
    protocol: Protocol,
    way: Way,
    reply: impl Fn() -> Response<Body> + Send + Sync + 'static,
) -> Trial {
    let server = first(reply).await;
    trial(&server, server.speaking(protocol).timeout(Duration::from_secs(2)), way).await
}

fn pay(n: i64) -> Turn {
    call("pay", json!({"n": n}))
}

fn with_header(mut response: Response<Body>, name: &'static str, value: &str) -> Response<Body> {
    response.headers_mut().insert(name, value.parse().unwrap());
    response
}

fn rejection(status: u16, code: &str) -> Response<Body> {
    respond(
        status,
        "application/json",
        json!({"error": {"code": code, "message": "No, test-key."}}).to_string(),
    )
}

fn pieces(pieces: impl futures_util::Stream<Item = Vec<u8>> + Send + 'static) -> Response<Body> {
    respond(200, EVENTS, Body::from_stream(pieces.map(Ok::<_, std::io::Error>)))
}

/// The events of a reply with a call, less those that end it.
fn unfinished(protocol: Protocol) -> Vec<String> {
    let mut events = protocol.events(&say("The limit is 1").and("pay", json!({"n": 1})));
    events.truncate(events.len() - 3);
    events
}

impl Trial {
    #[track_caller]
    fn assert_answered(&self, requests: usize, runs: &[&str]) {
        assert_eq!((self.ended.as_deref().unwrap(), self.sent.len()), (ANSWER, requests));
        assert_eq!(self.runs, runs);
    }

    #[track_caller]
    fn assert_failed(&self, kind: ErrorKind, requests: usize) -> &Error {
        let error = self.ended.as_ref().unwrap_err();
        assert_eq!(
            (error.kind(), self.sent.len(), self.runs.len()),
            (kind, requests, 0),
            "{error}"
        );
        assert!(!format!("{error:?}").contains("test-key"));
        error
    }
}

all_protocols! {
    async fn a_clean_exchange_keeps_its_prefix_and_its_reasoning(protocol) {
        let turns = [say("Paying.").and("pay", json!({"n": 1})).and("pay", json!({"n": -1})).after("Hm."), pay(3), say(ANSWER)];
        for trial in scripted(protocol, &turns).await {
            trial.assert_answered(3, &[r#"{"n":1}"#, r#"{"n":-1}"#, r#"{"n":3}"#]);
            assert!(trial.sent.windows(2).all(|pair| pair[1].extends(&pair[0])));
            assert_has(&trial.sent[2].raw, &[SEAL, "Paying.", "call_0_1", "the tool failed"]);
        }
    }

    async fn a_reply_that_ends_badly_is_an_error_with_its_text(protocol) {
        let filtered = if protocol == Protocol::Anthropic { ErrorKind::Refused } else { ErrorKind::Filtered };
        for (end, kind) in [(End::CutOff, ErrorKind::CutOff), (End::Filtered, filtered)] {
            for trial in scripted(protocol, &[say("The limit is 1").ending(end)]).await {
                let error = trial.assert_failed(kind, 1);
                assert_eq!((error.partial_text(), error.usage().output_tokens), ("The limit is 1", 3));
            }
        }
        for turn in [say("").ending(End::Refused), pay(1).ending(End::Refused)] {
            scripted(protocol, &[turn]).await.iter().for_each(|trial| _ = trial.assert_failed(ErrorKind::Refused, 1));
        }
    }

    async fn a_call_that_was_cut_off_never_runs_even_if_it_parses(protocol) {
        for arguments in [json!({}), json!(""), json!("{\"n\": 1")] {
            let cut = pay(7).and("pay", arguments).ending(End::CutOff);
            for trial in scripted(protocol, &[cut.clone(), pay(15), say(ANSWER)]).await {
                trial.assert_answered(3, &[r#"{"n":15}"#]);
            }
            scripted(protocol, &[cut.clone(), cut]).await.iter().for_each(|t| _ = t.assert_failed(ErrorKind::CutOff, 2));
        }
    }

    async fn odd_arguments_are_read_or_refused(protocol) {
        let odd = ["", "null", r#""{\"n\": 2}""#, "{\"n\": <<>>}", "[1]", r#"{"n": "many"}"#, r#"{"n":9007199254740993}"#];
        let turn = odd.iter().fold(call("no.such tool", json!({})), |turn, text| turn.and("pay", json!(text)));
        for trial in scripted(protocol, &[turn, say(ANSWER)]).await {
            trial.assert_answered(2, &["{}", "{}", r#"{"n": 2}"#, r#"{"n":9007199254740993}"#]);
            assert_has(&trial.sent[1].raw, &["no_such_tool", "9007199254740993"]);
        }
    }

    async fn ids_that_are_empty_or_repeat_are_replaced_and_a_doubled_call_runs_once(protocol) {
        let with_ids = |ids: &[(&str, i64)]| {
            let mut turn = ids.iter().fold(say(""), |turn, (_, n)| turn.and("pay", json!({"n": n})));
            turn.calls.iter_mut().zip(ids).for_each(|(call, (id, _))| call.id = Some((*id).into()));
            turn
        };
        let turns = [with_ids(&[("", 1), ("", 1), ("x", 2), ("x", 3), ("x", 3)]), with_ids(&[("x", 4), ("c00000005", 5)]), say(ANSWER)];
        for trial in scripted(protocol, &turns).await {
            trial.assert_answered(3, &[1, 1, 2, 3, 4, 5].map(|n| format!("{{\"n\":{n}}}")).each_ref().map(String::as_str));
        }
    }

    async fn a_stream_that_breaks_is_withdrawn_and_tried_again(protocol) {
        let start = move || frame(&unfinished(protocol)).into_bytes();
        let with = move |last: String| respond(200, EVENTS, [start(), last.into_bytes()].concat());
        let dropped = move || {
            let cut = stream::once(async { tokio::time::sleep(Duration::from_millis(50)).await }).map(|()| Err(std::io::Error::other("cut")));
            respond(200, EVENTS, Body::from_stream(stream::iter([Ok(start())]).chain(cut)))
        };
        let trials = tokio::join!(
            after(protocol, Way::Streamed, move || with(String::new())),
            after(protocol, Way::Streamed, move || with(frame(&[protocol.error("Gone").to_string(), "[DONE]".into()]))),
            after(protocol, Way::Streamed, move || with("event: error\ndata: overloaded\n\n".into())),
            after(protocol, Way::Streamed, move || with("data: {\"half\": \n\n".into())),
            after(protocol, Way::Streamed, dropped),
            after(protocol, Way::Streamed, move || pieces(stream::iter([start()]).chain(stream::pending()))),
            after(protocol, Way::Streamed, || respond(200, EVENTS, "data: [DONE]\n\n")),
        );
        <[Trial; 7]>::from(trials).iter().for_each(|trial| trial.assert_answered(2, &[]));
    }

    async fn a_body_that_is_no_reply_is_tried_again(protocol) {
        let json = |body: String| move || respond(200, "application/json", body.clone());
        let trials = tokio::join!(
            after(protocol, Way::Whole, json(protocol.error("Gone").to_string())),
            after(protocol, Way::Whole, json("{}".into())),
            after(protocol, Way::Whole, json(String::new())),
            after(protocol, Way::Whole, json(protocol.whole(&pay(1)).to_string()[..60].into())),
            after(protocol, Way::Streamed, || respond(200, "text/html", "<h1>Sign in</h1>")),
            after(protocol, Way::Whole, || respond(502, "text/html", "<h1>Bad Gateway</h1>")),
        );
        <[Trial; 6]>::from(trials).iter().for_each(|trial| trial.assert_answered(2, &[]));
    }

    async fn any_framing_of_a_stream_reads_the_same(protocol) {
        let plain = frame(&protocol.events(&say(ANSWER)));
        let noise = ": alive\n\nevent: note\ndata: still working\n\ndata: {\"type\": \"future\", \"delta\": 1, \"index\": []}\n\n";
        let forms = [
            plain.replace('\n', "\r\n").replace("data: ", "data:"),
            format!("\u{feff}{}", plain.replace("\n\n", &format!("\n\n{noise}"))),
            plain.replace("data: [DONE]", "").trim_end().into(),
        ];
        for form in forms {
            let bytes = move || pieces(stream::iter(form.bytes().map(|byte| vec![byte]).collect::<Vec<_>>()));
            after(protocol, Way::Streamed, bytes).await.assert_answered(1, &[]);
        }
        let whole = protocol.whole(&say(ANSWER)).to_string();
        after(protocol, Way::Streamed, move || respond(200, "application/json", whole.clone())).await.assert_answered(1, &[]);
        after(protocol, Way::Whole, move || respond(200, EVENTS, plain.clone())).await.assert_answered(1, &[]);
    }

    async fn a_slow_stream_is_not_a_silent_one(protocol) {
        let slowly = async |event| {
            tokio::time::sleep(Duration::from_millis(300)).await;
            frame(&[event]).into_bytes()
        };
        after(protocol, Way::Streamed, move || pieces(stream::iter(protocol.events(&say(ANSWER))).then(slowly))).await.assert_answered(1, &[]);
    }

    async fn what_waiting_cannot_fix_is_not_tried_again(protocol) {
        let cases = [
            (401, "invalid_api_key", ErrorKind::Auth),
            (429, "insufficient_quota", ErrorKind::Quota),
            (402, "billing_error", ErrorKind::Quota),
            (400, "context_length_exceeded", ErrorKind::ContextOverflow),
            (404, "model_not_found", ErrorKind::BadRequest),
        ];
        for (status, code, kind) in cases {
            let urges = matches!(kind, ErrorKind::Auth | ErrorKind::Quota).to_string();
            let trial = after(protocol, Way::Whole, move || with_header(rejection(status, code), "x-should-retry", &urges)).await;
            let error = trial.assert_failed(kind, 1);
            assert_eq!(error.status(), Some(status));
            assert_has(error, &[code, "No, [redacted]."]);
        }
        after(protocol, Way::Whole, || with_header(rejection(500, ""), "x-should-retry", "false")).await.assert_failed(ErrorKind::Unavailable, 1);
        after(protocol, Way::Whole, || with_header(rejection(429, ""), "retry-after", "3600")).await.assert_failed(ErrorKind::RateLimit, 1);
    }

    async fn the_servers_delay_is_obeyed(protocol) {
        let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3));
        let wait = async |name, value: String| {
            let started = Instant::now();
            after(protocol, Way::Whole, move || with_header(rejection(429, "slow"), name, &value)).await.assert_answered(2, &[]);
            assert!(started.elapsed() >= Duration::from_millis(1500), "{name}");
        };
        tokio::join!(wait("retry-after", "1.5".into()), wait("retry-after-ms", "1500".into()), wait("retry-after", date));
    }

    async fn the_request_is_retried_and_never_the_tool(protocol) {
        for trial in scripted(protocol, &[pay(1), refuse(529, "Overloaded"), say(ANSWER)]).await {
            trial.assert_answered(3, &[r#"{"n":1}"#]);
            assert_eq!(trial.sent[1].raw, trial.sent[2].raw);
        }
        let server = Server::start(|_| refuse(503, "Down for now")).await;
        assert_has(trial(&server, server.speaking(protocol), Way::Whole).await.assert_failed(ErrorKind::Unavailable, 3), &["Down for now"]);
    }

    async fn a_redirect_is_followed_only_within_the_origin(protocol) {
        let elsewhere = Server::start(|_| say(ANSWER)).await;
        let redirect = |place: String| move || with_header(respond(307, "text/plain", ""), "location", &place);
        after(protocol, Way::Whole, redirect(elsewhere.url.clone())).await.assert_failed(ErrorKind::BadRequest, 1);
        assert!(elsewhere.sent().is_empty());
        after(protocol, Way::Whole, redirect("?moved".into())).await.assert_answered(2, &[]);
    }

    async fn a_reply_that_is_too_large_is_refused(protocol) {
        let endless = |kind| move || {
            let filler = stream::repeat(Bytes::from(vec![b'x'; 1 << 20]));
            respond(200, kind, Body::from_stream(stream::iter([Bytes::from("data: ")]).chain(filler).map(Ok::<_, std::io::Error>)))
        };
        assert_has(after(protocol, Way::Streamed, endless(EVENTS)).await.assert_failed(ErrorKind::BadReply, 1), &["32 MiB"]);
        assert_has(after(protocol, Way::Whole, endless("application/json")).await.assert_failed(ErrorKind::BadReply, 1), &["64 MiB"]);
        let flood = (0..1025).fold(say(""), |turn, n| turn.and("pay", json!({"n": n})));
        scripted(protocol, &[flood]).await.iter().for_each(|trial| _ = trial.assert_failed(ErrorKind::BadReply, 1));
    }

    async fn no_damage_to_a_reply_causes_a_panic(protocol) {
        let turn = say("Some text.").and("pay", json!({"n": 1})).after("Hm.");
        let events: Vec<Value> = protocol.events(&turn).iter().filter_map(|event| event.parse().ok()).collect();
        let server = Server::raw(move |_, number| {
            let (mut random, mut events) = (fastrand::Rng::with_seed(number as u64), events.clone());
            for _ in 0..2 {
                let place = random.usize(..events.len());
                damage(&mut events[place], &mut random);
            }
            respond(200, EVENTS, frame(&events.iter().map(Value::to_string).collect::<Vec<_>>()))
        }).await;
        let agent = Agent::builder("a", server.speaking(protocol).retries(0)).max_turns(2).build().unwrap();
        for _ in 0..200 {
            let said = agent.run("Go").text().await.unwrap_or_else(|error| error.to_string());
            assert!(!said.contains("panicked"), "{said}");
        }
    }
}

/// Replaces one value, at any depth, by one of another shape.
fn damage(value: &mut Value, random: &mut fastrand::Rng) {
    let children: Vec<_> = match &mut *value {
        Value::Object(fields) => fields.values_mut().collect(),
        Value::Array(items) => items.iter_mut().collect(),
        _ => Vec::new(),
    };
    match random.choice(children).filter(|_| random.u8(..8) > 0) {
        Some(child) => damage(child, random),
        None => {
            *value = random
                .choice([json!(null), json!(-1), json!(1e300), json!("é"), json!([[]]), json!({})])
                .unwrap()
        }
    }
}

fn chat_stream(deltas: &[&str], finish: &str) -> impl Fn() -> Response<Body> + use<> {
    let chunks = deltas.iter().map(|delta| format!(r#"{{"choices": [{{"delta": {delta}}}]}}"#));
    let events: Vec<_> =
        chunks.chain([format!(r#"{{"choices": [{finish}]}}"#), "[DONE]".into()]).collect();
    move || respond(200, EVENTS, frame(&events))
}

#[tokio::test]
async fn chat_fragments_are_joined_however_a_server_labels_them() {
    let fragment = |labels: &str, name: &str, arguments: &str| {
        format!(
            r#"{{"tool_calls": [{{{labels} "function": {}}}]}}"#,
            json!({"name": name, "arguments": arguments})
        )
    };
    let (a, b, one, two) =
        (r#""index": 0, "id": "a","#, r#""index": 1, "id": "b","#, r#"{"n":1}"#, r#"{"n":2}"#);
    let (a_at_1, b_at_0) = (r#""index": 1, "id": "a","#, r#""index": 0, "id": "b","#);
    let forms = [
        vec![fragment(a, "pay", one), fragment(b_at_0, "pay", two)],
        vec![fragment("", "pay", one), fragment("", "pay", "{\"n\""), fragment("", "", ":2}")],
        vec![
            fragment(a, "pay", "{\"n\""),
            fragment(b, "pay", "{"),
            fragment(a, "pay", ":1}"),
            fragment(b, "pay", "\"n\":2}"),
        ],
        vec![
            fragment(a, "p", ""),
            fragment(r#""index": 0,"#, "ay", one),
            fragment(b, "pay", two),
            fragment(b, "pay", two),
        ],
        vec![fragment(a, "pay", "{}"), fragment(a, "pay", one), fragment(b, "pay", two)],
        vec![
            fragment(a, "pay", "{}"),
            fragment(r#""index": 0,"#, "pay", one),
            fragment(b, "pay", two),
        ],
        vec![fragment(a, "pay", ""), fragment(a_at_1, "pay", one), fragment(b, "pay", two)],
        vec![fragment(b_at_0, "pay", ""), fragment(a, "pay", one), fragment(b, "pay", two)],
        vec![fragment(a, "pay", ""), fragment(a_at_1, "", one), fragment(b, "pay", two)],
        vec![
            fragment(a, "pay", ""),
            fragment(b_at_0, "pay", ""),
            fragment(a, "", one),
            fragment(b_at_0, "", two),
        ],
        vec![
            fragment(a, "pay", one),
            fragment(r#""index": 0,"#, "pay", one),
            fragment(b, "pay", two),
        ],
    ];
    for form in forms {
        let reply = chat_stream(
            &form.iter().map(String::as_str).collect::<Vec<_>>(),
            r#"{"finish_reason": "stop"}"#,
        );
        after(Protocol::Chat, Way::Streamed, reply).await.assert_answered(2, &[one, two]);
    }
}

#[tokio::test]
async fn chat_text_and_endings_are_read_in_their_odd_forms() {
    let play =
        |deltas: &[&str], finish| after(Protocol::Chat, Way::Streamed, chat_stream(deltas, finish));
    let parts = r#"{"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}, {"type": "text", "text": "A "}]}"#;
    let halves = play(
        &[parts, r#"{"content": "\ud83d"}"#, r#"{"content": "\ude42 \\ud83d"}"#],
        r#"{"finish_reason": "eos"}"#,
    )
    .await;
    assert_eq!(halves.ended.unwrap(), "A 🙂 \\ud83d");

    let text = [r#"{"content": "Let me see."}"#];
    play(&text, r#"{"finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}"#)
        .await
        .assert_failed(ErrorKind::CutOff, 1);
    for broken in [
        r#"{"finish_reason": "tool_calls"}"#,
        r#"{"finish_reason": "function_call"}"#,
        r#"{"finish_reason": "stop"}, {"index": 1, "finish_reason": "tool_calls"}"#,
        r#"{"finish_reason": "stop"}, {"index": 1, "delta": {"tool_calls": [{"id": "a"}]}}"#,
        r#"{"finish_reason": "error"}"#,
        r#"{"finish_reason": "UNEXPECTED_TOOL_CALL"}"#,
        r#"{"finish_reason": "cancelled"}"#,
        "{}",
    ] {
        play(&text, broken).await.assert_answered(2, &[]);
    }
    let thought = [r#"{"reasoning_content": "", "reasoning": "Hm."}"#];
    play(&thought, r#"{"finish_reason": "stop"}"#).await.assert_answered(2, &[]);

    let named = [r#"{"tool_calls": [{"index": 0, "id": "a", "function": {"name": "pay"}}]}"#];
    play(&named, "{}").await.assert_answered(2, &[]);
    let call = json!({"id": "a", "function": {"name": "pay", "arguments": r#"{"n":1}"#}});
    let repeat =
        json!({"finish_reason": "tool_calls", "message": {"tool_calls": [call]}}).to_string();
    after(Protocol::Chat, Way::Streamed, chat_stream(&named, &repeat))
        .await
        .assert_answered(2, &[r#"{"n":1}"#]);
}

#[tokio::test]
async fn a_dialect_accepts_a_server_that_gives_no_finish_reason() {
    let server = first(chat_stream(&[r#"{"content": "Yes."}"#], "{}")).await;
    let model = server.speaking(Protocol::Chat).dialect("omits_finish_reason", true);
    assert_eq!(trial(&server, model, Way::Streamed).await.ended.unwrap(), "Yes.");
}

#[tokio::test]
async fn a_call_whose_arguments_were_lost_does_not_run() {
    let start = |index: u8, block: Value| json!({"type": "content_block_start", "index": index, "content_block": block});
    let call = start(0, json!({"type": "tool_use", "id": "a", "name": "pay", "input": {}}));
    let stop = json!({"type": "content_block_stop", "index": 0});
    let text = start(1, json!({"type": "text", "text": ""}));
    let stray = json!({"type": "content_block_delta", "index": 1, "delta": {"partial_json": "{}"}});
    let end = json!({"type": "message_delta", "delta": {"stop_reason": "tool_use"}});
    let item = json!({"type": "function_call", "call_id": "a", "name": "pay", "arguments": "", "status": "in_progress"});
    let completed = json!({"type": "response.completed", "response": {"output": [item]}});
    for (protocol, events) in [
        (Protocol::Anthropic, vec![&call, &end]),
        (Protocol::Anthropic, vec![&call, &call, &stop, &end]),
        (Protocol::Anthropic, vec![&call, &stop, &text, &stray, &end]),
        (Protocol::Responses, vec![&completed]),
    ] {
        let events: Vec<_> = events.iter().map(ToString::to_string).collect();
        after(protocol, Way::Streamed, move || respond(200, EVENTS, frame(&events)))
            .await
            .assert_answered(2, &[]);
    }
}

#[tokio::test]
async fn keep_alives_do_not_hold_a_run_for_ever() {
    for beat in [": PROCESSING\n\n", "event: ping\ndata: {\"type\": \"ping\"}\n\n", "\n"] {
        let server = first(move || {
            pieces(stream::repeat(beat).then(async |beat| {
                tokio::time::sleep(Duration::from_millis(20)).await;
                beat.into()
            }))
        })
        .await;
        let model =
            server.speaking(Protocol::Anthropic).timeout(Duration::from_millis(200)).retries(0);
        trial(&server, model, Way::Streamed).await.assert_failed(ErrorKind::Timeout, 1);
    }
}

#[tokio::test]
async fn a_paused_turn_is_sent_back_and_is_not_the_answer() {
    let search =
        json!({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"q": "x"}});
    let content = json!([{"type": "text", "text": "Searching."}, search]);
    let body = json!({"content": content, "stop_reason": "pause_turn"}).to_string();
    let trial = after(Protocol::Anthropic, Way::Streamed, move || {
        respond(200, "application/json", body.clone())
    })
    .await;
    trial.assert_answered(2, &[]);
    assert_eq!(trial.sent[1].messages()[1], json!({"role": "assistant", "content": content}));
}

#[tokio::test]
async fn a_server_that_never_answers_or_is_not_there_is_an_error() {
    let mute = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let model = Model::new("openai:m")
        .base_url(format!("http://{}", mute.local_addr().unwrap()))
        .retries(0);
    let agent = Agent::builder("a", model.timeout(Duration::from_millis(200))).build().unwrap();
    assert_eq!(agent.run("Go").await.unwrap_err().kind(), ErrorKind::Timeout);
    drop(mute);
    assert_has(agent.run("Go").await.unwrap_err(), &["the connection to 127.0.0.1", "refused"]);
}
