//! A model server on loopback that keeps what it is sent, and refuses what providers refuse.
#![allow(dead_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::{HeaderMap, Response, Uri};
use depute::serde_json::{self, Value, json};

/// What the model says in one reply.
#[derive(Clone, Default)]
pub(crate) struct Turn {
    pub(crate) text: String,
    /// Names, and arguments as text.
    pub(crate) calls: Vec<(String, String)>,
    pub(crate) status: Option<u16>,
}

pub(crate) fn say(text: impl Into<String>) -> Turn {
    Turn { text: text.into(), ..Turn::default() }
}

pub(crate) fn call(name: &str, arguments: Value) -> Turn {
    say("").and(name, arguments)
}

pub(crate) fn refuse(status: u16, message: &str) -> Turn {
    Turn { status: Some(status), ..say(message) }
}

impl Turn {
    pub(crate) fn and(mut self, name: &str, arguments: Value) -> Self {
        let text = arguments.as_str().map_or(arguments.to_string(), Into::into);
        self.calls.push((name.into(), text));
        self
    }
}

/// A request as it arrived.
#[derive(Clone)]
pub(crate) struct Sent {
    pub(crate) raw: String,
    pub(crate) body: Value,
    pub(crate) headers: HeaderMap,
    pub(crate) path: String,
}

impl Sent {
    pub(crate) fn messages(&self) -> &[Value] {
        self.body["messages"].as_array().unwrap()
    }

    pub(crate) fn texts(&self, role: &str) -> Vec<&str> {
        let messages = self.messages().iter().filter(|message| message["role"] == role);
        messages.filter_map(|message| message["content"].as_str()).collect()
    }

    pub(crate) fn system(&self) -> &str {
        self.texts("system").first().unwrap_or(&"")
    }

    pub(crate) fn roles(&self) -> Vec<&str> {
        self.messages().iter().map(|message| message["role"].as_str().unwrap()).collect()
    }

    pub(crate) fn tools(&self) -> Vec<&Value> {
        self.body["tools"].as_array().into_iter().flatten().map(|tool| &tool["function"]).collect()
    }

    pub(crate) fn tool_names(&self) -> Vec<&str> {
        self.tools().iter().map(|tool| tool["name"].as_str().unwrap()).collect()
    }

    pub(crate) fn key(&self) -> Option<&str> {
        self.headers.get("authorization")?.to_str().unwrap().strip_prefix("Bearer ")
    }

    /// Whether this request is the earlier one with more messages, byte for byte.
    pub(crate) fn extends(&self, earlier: &Self) -> bool {
        self.raw.starts_with(earlier.raw.strip_suffix("]}").unwrap())
    }

    fn unpaired_call(&self) -> bool {
        let mut open = Vec::new();
        for message in self.messages() {
            if message["role"] == "tool" {
                if open.pop() != Some(&message["tool_call_id"]) {
                    return true;
                }
            } else if !open.is_empty() {
                return true;
            } else {
                open.extend(
                    message["tool_calls"].as_array().into_iter().flatten().rev().map(|c| &c["id"]),
                );
            }
        }
        !open.is_empty()
    }
}

pub(crate) struct Server {
    pub(crate) url: String,
    sent: Arc<Mutex<Vec<Sent>>>,
}

impl Server {
    /// Gives these replies in order.
    pub(crate) async fn script(turns: impl IntoIterator<Item = Turn>) -> Self {
        let turns = Mutex::new(VecDeque::from_iter(turns));
        Self::start(move |_| {
            turns.lock().unwrap().pop_front().unwrap_or(refuse(400, "script over"))
        })
        .await
    }

    pub(crate) async fn start(policy: impl Fn(&Sent) -> Turn + Send + Sync + 'static) -> Self {
        Self::raw(move |sent, number| {
            let turn =
                if sent.unpaired_call() { refuse(400, "unpaired call") } else { policy(sent) };
            render(&turn, sent, number)
        })
        .await
    }

    /// Answers each request, which is numbered from 0, with any response at all.
    pub(crate) async fn raw(
        respond: impl Fn(&Sent, usize) -> Response<Body> + Send + Sync + 'static,
    ) -> Self {
        let (respond, sent) = (Arc::new(respond), Arc::new(Mutex::new(Vec::new())));
        let log = sent.clone();
        let handler = move |uri: Uri, headers: HeaderMap, raw: String| async move {
            let body = serde_json::from_str(&raw).unwrap();
            let request = Sent { raw, body, headers, path: uri.to_string() };
            let number = {
                let mut log = log.lock().unwrap();
                log.push(request.clone());
                log.len() - 1
            };
            respond(&request, number)
        };
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(2048).unwrap();
        let url = format!("http://{}/v1", listener.local_addr().unwrap());
        let app =
            axum::Router::new().fallback(handler).layer(axum::extract::DefaultBodyLimit::disable());
        tokio::spawn(async { axum::serve(listener, app).await });
        Self { url, sent }
    }

    pub(crate) fn sent(&self) -> Vec<Sent> {
        self.sent.lock().unwrap().clone()
    }

    pub(crate) fn model(&self) -> depute::Model {
        depute::Model::new("openai-chat:m").base_url(&self.url).api_key("test-key")
    }
}

pub(crate) fn respond(status: u16, content_type: &str, body: impl Into<Body>) -> Response<Body> {
    Response::builder()
        .status(status)
        .header("content-type", content_type)
        .body(body.into())
        .unwrap()
}

fn render(turn: &Turn, sent: &Sent, number: usize) -> Response<Body> {
    if let Some(status) = turn.status {
        return respond(
            status,
            "application/json",
            json!({"error": {"message": turn.text}}).to_string(),
        );
    }
    let calls = turn.calls.iter().enumerate().map(|(index, (name, arguments))| {
        let function = json!({"name": name, "arguments": arguments});
        json!({"index": index, "id": format!("call_{number}_{index}"), "type": "function", "function": function})
    });
    let finish = if turn.calls.is_empty() { "stop" } else { "tool_calls" };
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 3});
    if sent.body["stream"] != true {
        let message = json!({"role": "assistant", "content": turn.text, "tool_calls": Value::from_iter(calls)});
        let body =
            json!({"choices": [{"message": message, "finish_reason": finish}], "usage": usage});
        return respond(200, "application/json", body.to_string());
    }
    let words = turn.text.split_inclusive(' ').map(|word| json!({"content": word}));
    let deltas = words.chain(calls.map(|call| json!({"tool_calls": [call]})));
    let chunks = deltas.map(|delta| json!({"choices": [{"index": 0, "delta": delta}]})).chain([
        json!({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]}),
        json!({"choices": [], "usage": usage}),
    ]);
    let events: String = chunks.map(|chunk| format!("data: {chunk}\n\n")).collect();
    respond(200, "text/event-stream", events + "data: [DONE]\n\n")
}
