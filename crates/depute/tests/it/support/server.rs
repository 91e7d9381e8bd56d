//! A model server on loopback that keeps what it is sent, and refuses what providers refuse.
#![allow(dead_code)]

#[path = "render.rs"]
mod render;

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::{HeaderMap, Response, Uri};
use depute::serde_json::{self, Value, json};
#[allow(unused_imports)]
pub(crate) use render::{End, Protocol, SEAL};

/// What the model says in one reply.
#[derive(Clone, Default)]
pub(crate) struct Turn {
    pub(crate) reasoning: String,
    pub(crate) text: String,
    pub(crate) calls: Vec<Asked>,
    pub(crate) end: End,
    pub(crate) status: Option<u16>,
}

#[derive(Clone)]
pub(crate) struct Asked {
    /// The server makes one up if there is none.
    pub(crate) id: Option<String>,
    pub(crate) name: String,
    pub(crate) arguments: String,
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
        self.calls.push(Asked { id: None, name: name.into(), arguments: text });
        self
    }

    pub(crate) fn after(self, reasoning: &str) -> Self {
        Self { reasoning: reasoning.into(), ..self }
    }

    pub(crate) fn ending(self, end: End) -> Self {
        Self { end, ..self }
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

    /// Why a provider would refuse it.
    pub(crate) fn fault(&self) -> Option<&'static str> {
        let (mut open, mut used) = (VecDeque::new(), HashSet::new());
        for message in self.body.get("input").unwrap_or(&self.body["messages"]).as_array().unwrap()
        {
            let inner = ["content", "tool_calls"].map(|key| message[key].as_array());
            if inner.iter().flatten().any(|list| list.is_empty()) {
                return Some("an empty list");
            }
            let has_results = message["content"][0]["type"] == "tool_result";
            if !open.is_empty()
                && !has_results
                && message.get("role").is_some_and(|role| role != "tool")
            {
                return Some("an unanswered call");
            }
            for part in inner.into_iter().flatten().flatten().chain([message]) {
                let function = part.get("function").unwrap_or(part);
                let id = ["call_id", "tool_call_id", "tool_use_id", "id"]
                    .iter()
                    .find_map(|key| part[key].as_str());
                let arguments =
                    function["arguments"].as_str().and_then(|text| text.parse::<Value>().ok());
                match part["type"].as_str().or(part["role"].as_str()).unwrap() {
                    "function" | "function_call" | "tool_use" => {
                        let is_name = function["name"]
                            .as_str()
                            .unwrap()
                            .chars()
                            .all(|c| c.is_alphanumeric() || "_-".contains(c));
                        if id == Some("")
                            || !used.insert(id)
                            || !is_name
                            || !arguments.as_ref().unwrap_or(&part["input"]).is_object()
                        {
                            return Some("a malformed call");
                        }
                        open.push_back(id);
                    }
                    "tool" | "function_call_output" | "tool_result"
                        if open.pop_front() != Some(id) =>
                    {
                        return Some("a stray result");
                    }
                    "text" if part["text"].as_str().unwrap().trim().is_empty() => {
                        return Some("blank text");
                    }
                    _ => {}
                }
            }
        }
        (!open.is_empty()).then_some("an unanswered call")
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
            render(
                sent.fault().map_or_else(|| policy(sent), |fault| refuse(400, fault)),
                sent,
                number,
            )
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
        self.speaking(Protocol::Chat)
    }

    pub(crate) fn speaking(&self, protocol: Protocol) -> depute::Model {
        let name = ["openai-chat:m", "openai-responses:m", "anthropic:m"][protocol as usize];
        depute::Model::new(name).base_url(&self.url).api_key("test-key")
    }
}

pub(crate) fn respond(status: u16, content_type: &str, body: impl Into<Body>) -> Response<Body> {
    Response::builder()
        .status(status)
        .header("content-type", content_type)
        .body(body.into())
        .unwrap()
}

pub(crate) fn frame(events: &[String]) -> String {
    events.iter().map(|data| format!("data: {data}\n\n")).collect()
}

/// The reply to a request, in its protocol and streamed if it asks.
pub(crate) fn render(mut turn: Turn, sent: &Sent, number: usize) -> Response<Body> {
    for (index, call) in turn.calls.iter_mut().enumerate() {
        call.id.get_or_insert(format!("call_{number}_{index}"));
    }
    let protocol = Protocol::of(&sent.path);
    match turn.status {
        Some(status) => respond(
            status,
            "application/json",
            json!({"error": {"message": turn.text}}).to_string(),
        ),
        None if sent.body["stream"] == true => {
            respond(200, "text/event-stream", frame(&protocol.events(&turn)))
        }
        None => respond(200, "application/json", protocol.whole(&turn).to_string()),
    }
}
