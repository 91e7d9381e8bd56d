//! A turn as each protocol spells it.

use depute::serde_json::{self, Value, json};

use super::Turn;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Protocol {
    Chat,
    Responses,
    Anthropic,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum End {
    #[default]
    Clean,
    CutOff,
    Filtered,
    Refused,
}

/// What a provider signs reasoning with.
pub(crate) const SEAL: &str = "c2VhbGVk";

impl Protocol {
    pub(crate) fn of(path: &str) -> Self {
        match path.split('?').next().unwrap().rsplit('/').next().unwrap() {
            "responses" => Self::Responses,
            "messages" => Self::Anthropic,
            _ => Self::Chat,
        }
    }

    pub(crate) fn whole(self, turn: &Turn) -> Value {
        match self {
            Self::Chat => {
                let mut message = json!({"role": "assistant", "content": turn.text, "tool_calls": chat_calls(turn)});
                if !turn.reasoning.is_empty() {
                    message["reasoning"] = json!(turn.reasoning);
                    message["reasoning_details"] =
                        json!([{"type": "reasoning.encrypted", "data": SEAL}]);
                }
                if turn.end == End::Refused {
                    message["refusal"] = json!("I cannot.");
                }
                let finish = match turn.end {
                    End::CutOff => "length",
                    End::Filtered => "content_filter",
                    _ if turn.calls.is_empty() => "stop",
                    _ => "tool_calls",
                };
                let usage = json!({"prompt_tokens": 10, "completion_tokens": 3});
                json!({"choices": [{"message": message, "finish_reason": finish}], "usage": usage})
            }
            Self::Responses => {
                let reason = match turn.end {
                    End::CutOff => json!({"reason": "max_output_tokens"}),
                    End::Filtered => json!({"reason": "content_filter"}),
                    _ => Value::Null,
                };
                let status = if reason.is_null() { "completed" } else { "incomplete" };
                let usage = json!({"input_tokens": 10, "output_tokens": 3});
                json!({"status": status, "incomplete_details": reason, "output": items(turn), "usage": usage})
            }
            Self::Anthropic => {
                let stop = match turn.end {
                    End::CutOff => "max_tokens",
                    End::Filtered | End::Refused => "refusal",
                    End::Clean if turn.calls.is_empty() => "end_turn",
                    End::Clean => "tool_use",
                };
                let usage = json!({"input_tokens": 10, "output_tokens": 3});
                json!({"type": "message", "content": blocks(turn), "stop_reason": stop, "usage": usage})
            }
        }
    }

    /// The data of each event. The first few hold the start of the text, and the last three no content.
    pub(crate) fn events(self, turn: &Turn) -> Vec<String> {
        let (whole, words) = (self.whole(turn), || turn.text.split_inclusive(' '));
        let mut events = Vec::new();
        match self {
            Self::Chat => {
                let mut opening = whole["choices"][0]["message"].clone();
                opening
                    .as_object_mut()
                    .unwrap()
                    .retain(|key, _| key != "content" && key != "tool_calls");
                let calls = chat_calls(turn).into_iter().map(|call| json!({"tool_calls": [call]}));
                let deltas = [opening]
                    .into_iter()
                    .chain(words().map(|word| json!({"content": word})))
                    .chain(calls);
                events
                    .extend(deltas.map(|delta| json!({"choices": [{"index": 0, "delta": delta}]})));
                events.push(json!({"choices": [{"delta": {}, "finish_reason": whole["choices"][0]["finish_reason"]}]}));
                events.push(json!({"choices": [], "usage": whole["usage"]}));
            }
            Self::Responses => {
                for (index, item) in items(turn).into_iter().enumerate() {
                    let event = |kind: &str, key: &str, value: Value| json!({"type": format!("response.{kind}"), "output_index": index, key: value});
                    events.push(event("output_item.added", "item", json!({"type": item["type"]})));
                    match item["type"].as_str().unwrap() {
                        "reasoning" => events.push(event(
                            "reasoning_summary_text.delta",
                            "delta",
                            json!(turn.reasoning),
                        )),
                        "message" => events.extend(
                            words().map(|word| event("output_text.delta", "delta", json!(word))),
                        ),
                        _ => events.push(event(
                            "function_call_arguments.delta",
                            "delta",
                            item["arguments"].clone(),
                        )),
                    }
                    events.push(event("output_item.done", "item", item));
                }
                events.push(json!({"type": "response.in_progress"}));
                events.push(json!({"type": format!("response.{}", whole["status"].as_str().unwrap()), "response": whole}));
            }
            Self::Anthropic => {
                events.push(json!({"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 10, "output_tokens": 1}}}));
                let mut arguments = turn.calls.iter().map(|call| &call.arguments);
                for (index, mut block) in blocks(turn).into_iter().enumerate() {
                    let (field, deltas) = match block["type"].as_str().unwrap() {
                        "thinking" => (
                            "thinking",
                            vec![
                                json!({"thinking": turn.reasoning}),
                                json!({"signature": block["signature"].take()}),
                            ],
                        ),
                        "text" => ("text", words().map(|word| json!({"text": word})).collect()),
                        _ => ("input", vec![json!({"partial_json": arguments.next()})]),
                    };
                    block[field] = if field == "input" { json!({}) } else { json!("") };
                    events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
                    events.extend(deltas.iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})));
                    events.push(json!({"type": "content_block_stop", "index": index}));
                }
                events.push(json!({"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": {"output_tokens": 3}}));
                events.push(json!({"type": "message_stop"}));
            }
        }
        events.iter().map(Value::to_string).chain(["[DONE]".into()]).collect()
    }

    /// An error inside a reply whose status is 200.
    pub(crate) fn error(self, words: &str) -> Value {
        match self {
            Self::Chat => json!({"error": {"code": 502, "message": words}}),
            Self::Responses => {
                json!({"type": "error", "status": "failed", "error": {"code": "server_error", "message": words}})
            }
            Self::Anthropic => {
                json!({"type": "error", "error": {"type": "overloaded_error", "message": words}})
            }
        }
    }
}

fn chat_calls(turn: &Turn) -> Vec<Value> {
    let calls = turn.calls.iter().enumerate().map(|(index, call)| {
        json!({"index": index, "id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}})
    });
    calls.collect()
}

fn items(turn: &Turn) -> Vec<Value> {
    let summary = json!([{"type": "summary_text", "text": turn.reasoning}]);
    let reasoning = json!({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SEAL, "status": null});
    let part = match turn.end {
        End::Refused => json!({"type": "refusal", "refusal": "I cannot."}),
        _ => json!({"type": "output_text", "text": turn.text}),
    };
    let message = json!({"type": "message", "id": "msg_1", "role": "assistant", "content": [part]});
    let calls = turn.calls.iter().map(|call| {
        json!({"type": "function_call", "id": "fc_1", "call_id": call.id, "name": call.name, "arguments": call.arguments})
    });
    (!turn.reasoning.is_empty())
        .then_some(reasoning)
        .into_iter()
        .chain([message])
        .chain(calls)
        .collect()
}

fn blocks(turn: &Turn) -> Vec<Value> {
    let thinking = json!({"type": "thinking", "thinking": turn.reasoning, "signature": SEAL});
    let calls = turn.calls.iter().map(|call| {
        let input = serde_json::from_str(&call.arguments).unwrap_or(json!(call.arguments));
        json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
    });
    let text = json!({"type": "text", "text": turn.text});
    (!turn.reasoning.is_empty())
        .then_some(thinking)
        .into_iter()
        .chain([text])
        .chain(calls)
        .collect()
}
