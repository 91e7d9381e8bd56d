//! Chat Completions replies. A whole reply is read as a stream of one chunk.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Replay;
use super::calls::{Calls, Fragment, Function};
use crate::message::raw_json;
use crate::wire::decoder::{Ending, Sink, unreadable};
use crate::wire::json::Pieces;
use crate::wire::{Delta, Target, read_error};
use crate::{ErrorKind, Failure, Native, Reply, Usage};

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<Choice<'a>>>,
    #[serde(borrow, alias = "token_metrics")]
    usage: Option<&'a RawValue>,
    x_groq: Option<GroqExtras<'a>>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct GroqExtras<'a> {
    #[serde(borrow)]
    usage: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Choice<'a> {
    index: Option<i64>,
    #[serde(borrow)]
    delta: Option<Said<'a>>,
    message: Option<Said<'a>>,
    finish_reason: Option<Cow<'a, str>>,
    native_finish_reason: Option<Cow<'a, str>>,
    error: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Said<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    reasoning_details: Option<Vec<Value>>,
    tool_calls: Option<Vec<Fragment<'a>>>,
    function_call: Option<Function<'a>>,
}

/// A piece of content, where that is a list.
#[derive(Deserialize)]
struct ContentPart<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    thinking: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Counts {
    prompt_tokens: Option<f64>,
    completion_tokens: Option<f64>,
    input_tokens: Option<f64>,
    output_tokens: Option<f64>,
}

#[derive(Debug, Default)]
pub(crate) struct Reader {
    text: Pieces,
    reasoning: Pieces,
    refusal: Pieces,
    calls: Calls,
    replay: Replay,
    usage: Usage,
    pub(in crate::wire) ending: Option<Ending>,
}

impl Reader {
    pub(crate) fn whole(&mut self, body: &str, sink: Sink) -> Result<(), Failure> {
        if !self.read(body, true, sink)? {
            return Err(unreadable("it has no message", body));
        }
        self.ending.get_or_insert(Ending::Clean);
        Ok(())
    }

    pub(crate) fn event(&mut self, data: &str, sink: Sink) -> Result<bool, Failure> {
        if data != "[DONE]" {
            return self.read(data, false, sink).map(|_| false);
        }
        // Some servers give no finish reason. An end with nothing before it is still no reply.
        if !self.text.text.is_empty() || !self.calls.is_empty() {
            self.ending.get_or_insert(Ending::Clean);
        }
        Ok(true)
    }

    /// Reads a chunk, and says whether it held part of a message.
    fn read(&mut self, json: &str, is_whole: bool, sink: Sink) -> Result<bool, Failure> {
        let chunk: Chunk = serde_json::from_str(json).map_err(|error| unreadable(error, json))?;
        // Counts are running totals, so the last one stands.
        let usage = chunk.usage.or(chunk.x_groq.and_then(|extras| extras.usage));
        self.usage = usage.and_then(read_usage).unwrap_or(self.usage);
        if chunk.error.is_some() || (chunk.choices.is_none() && is_flat_error(json)) {
            return Err(read_error(None, json));
        }
        let mut choices = chunk.choices.into_iter().flatten();
        let Some(choice) = choices.find(|choice| is_whole || choice.index.unwrap_or(0) == 0) else {
            return Ok(false);
        };
        if let Some(error) = choice.error {
            return Err(read_error(None, error.get()));
        }
        // A stream's last chunk may repeat the whole message, which must not count twice.
        let is_first = self.text.text.is_empty() && self.calls.is_empty();
        let said = match is_whole {
            true => choice.message.or(choice.delta),
            false => choice.delta.or(choice.message.filter(|_| is_first)),
        };
        let has_message = said.is_some();
        if let Some(said) = said {
            self.hear(said, is_whole, sink)?;
        }
        // OpenRouter reports cut-off arguments as `tool_calls`; only the native reason tells.
        for reason in [choice.finish_reason, choice.native_finish_reason].into_iter().flatten() {
            self.end(&reason)?;
        }
        Ok(has_message || self.ending.as_ref().is_some_and(|ending| *ending != Ending::Clean))
    }

    fn hear(&mut self, said: Said, is_whole: bool, sink: Sink) -> Result<(), Failure> {
        let fields = [("reasoning_content", said.reasoning_content), ("reasoning", said.reasoning)];
        if let Some((field, piece)) = fields.into_iter().find_map(|(field, p)| Some((field, p?))) {
            self.replay.reasoning_field.get_or_insert_with(|| field.into());
            sink(Delta::Reasoning(self.reasoning.push(piece)));
        }
        for detail in said.reasoning_details.into_iter().flatten() {
            add_detail(&mut self.replay.reasoning_details, detail, is_whole);
        }
        if let Some(content) = said.content {
            self.hear_content(content, false, sink)?;
        }
        if let Some(piece) = said.refusal {
            self.refusal.push(piece);
        }
        let calls = said.tool_calls.filter(|calls| !calls.is_empty());
        let calls = calls.or_else(|| said.function_call.map(|function| vec![function.into()]));
        for (place, mut fragment) in calls.into_iter().flatten().enumerate() {
            if is_whole {
                fragment.index = Some(place as i64);
            }
            self.calls.add(fragment)?;
        }
        Ok(())
    }

    fn hear_content(
        &mut self,
        content: &RawValue,
        thinks: bool,
        sink: Sink,
    ) -> Result<(), Failure> {
        let json = content.get();
        if json.starts_with('"') {
            sink(match thinks {
                true => Delta::Reasoning(self.reasoning.push(content)),
                false => Delta::Text(self.text.push(content)),
            });
            return Ok(());
        }
        let parts: Vec<ContentPart> =
            serde_json::from_str(json).map_err(|e| unreadable(e, json))?;
        for part in parts {
            if let Some(thinking) = part.thinking.filter(|_| !thinks) {
                self.hear_content(thinking, true, sink)?;
            } else if let Some(text) = part.text.filter(|text| text.get().starts_with('"')) {
                self.hear_content(text, thinks, sink)?;
            } else if let Some(piece) = part.refusal {
                self.refusal.push(piece);
            }
        }
        Ok(())
    }

    /// A bad ending is never undone by a later, good one.
    fn end(&mut self, reason: &str) -> Result<(), Failure> {
        let ending = match reason.to_ascii_lowercase().as_str() {
            "" => return Ok(()),
            "length" | "model_length" | "max_tokens" | "max_output_tokens" => Ending::CutOff,
            "content_filter" | "safety" | "recitation" | "prohibited_content" | "sensitive" => {
                Ending::Filtered
            }
            "refusal" => Ending::Refused("it gave no reason".into()),
            "error"
            | "abort"
            | "network_error"
            | "insufficient_system_resource"
            | "malformed_function_call" => {
                let message = format!("the provider ended the reply with `{reason}`");
                return Err(Failure::new(ErrorKind::Unavailable, message));
            }
            _ => Ending::Clean,
        };
        if matches!(self.ending, None | Some(Ending::Clean)) {
            self.ending = Some(ending);
        }
        Ok(())
    }

    pub(in crate::wire) fn finish(mut self, target: &Target) -> (Reply, Option<Ending>) {
        let calls;
        (calls, self.replay.extra_content) = self.calls.finish();
        let native = (self.replay != Replay::default())
            .then(|| Native { maker: target.maker.clone(), json: raw_json(&self.replay) });
        if !self.refusal.text.trim().is_empty() {
            self.ending = Some(Ending::Refused(self.refusal.text));
        }
        let (text, reasoning) = (self.text.text, self.reasoning.text);
        (Reply { text, reasoning, calls, native, usage: self.usage }, self.ending)
    }
}

fn read_usage(json: &RawValue) -> Option<Usage> {
    let counts: Counts = serde_json::from_str(json.get()).ok()?;
    let input = counts.prompt_tokens.or(counts.input_tokens)?;
    let output = counts.completion_tokens.or(counts.output_tokens).unwrap_or(0.0);
    Some(Usage::new(input as u64, output as u64))
}

/// Mistral and vLLM put an error's fields at the top level.
fn is_flat_error(json: &str) -> bool {
    let value: Value = serde_json::from_str(json).unwrap_or_default();
    value["object"] == "error" || value["type"] == "error"
}

/// OpenRouter streams a reasoning block in pieces that share a type and an index.
fn add_detail(details: &mut Vec<Value>, piece: Value, is_whole: bool) {
    let is_start = |block: &&mut Value| {
        let is_text = piece["type"] != "reasoning.encrypted";
        !is_whole && is_text && block["type"] == piece["type"] && block["index"] == piece["index"]
    };
    let (Some(Value::Object(block)), Value::Object(fields)) =
        (details.iter_mut().rfind(is_start), &piece)
    else {
        return details.push(piece);
    };
    for (key, value) in fields {
        match (block.get_mut(key), value) {
            (Some(Value::String(text)), Value::String(more))
                if key == "text" || key == "summary" =>
            {
                *text += more;
            }
            (Some(_), _) if value.is_null() || value == "" => {}
            _ => drop(block.insert(key.clone(), value.clone())),
        }
    }
}
