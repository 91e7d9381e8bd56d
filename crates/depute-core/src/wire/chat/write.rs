//! Chat Completions requests.

use std::sync::Arc;

use super::Replay;
use crate::wire::Target;
use crate::wire::encoder::wire_name;
use crate::wire::json::Writer;
use crate::{Message, Reply, Request};

/// Writes all that comes before the conversation, and leaves the list of messages open.
pub(in crate::wire) fn write_head(out: &mut Writer, target: &Target, request: &Request) {
    let brief = request.brief();
    out.raw(r#"{"model":"#).value(&target.model);
    if request.stream {
        out.raw(r#","stream":true,"stream_options":{"include_usage":true}"#);
    }
    for (name, value) in &brief.parameters {
        match name.as_str() {
            "max_tokens" => out.member(target.dialect.max_tokens_field, value),
            // Ours already asks for usage, and servers refuse the field without a stream.
            "stream_options" => continue,
            name => out.member(name, value),
        };
    }
    if !brief.tools.is_empty() {
        out.raw(r#","tools":["#);
        for tool in brief.tools.iter() {
            out.next().raw(r#"{"type":"function","function":{"name":"#).value(&tool.name);
            out.raw(r#","description":"#).value(&tool.description);
            out.raw(r#","parameters":"#).raw(tool.parameters.as_str()).raw("}}");
        }
        out.raw(if brief.forbid_calls { r#"],"tool_choice":"none""# } else { "]" });
    }
    out.raw(r#","messages":["#);
    if !brief.system.is_empty() {
        out.raw(r#"{"role":"system","content":"#).value(&brief.system).raw("}");
    }
}

/// Writes one message. `ids` are those of the latest calls.
pub(in crate::wire) fn write_message(
    out: &mut Writer,
    target: &Target,
    message: &Message,
    ids: &[Arc<str>],
) {
    match message {
        Message::User(_) | Message::Note(_) => {
            out.next().raw(r#"{"role":"user","content":"#).value(&message.text()).raw("}");
        }
        Message::Assistant(reply) => write_reply(out, target, reply, ids),
        Message::Results(results) => {
            for (result, id) in results.iter().zip(ids) {
                out.next().raw(r#"{"role":"tool","tool_call_id":"#).value(id).raw(r#","content":"#);
                // The protocol has no flag for errors.
                match result.is_error {
                    true => out.value(&format_args!("Error: {}", result.content)),
                    false => out.value(&result.content.text()),
                };
                out.raw("}");
            }
        }
    }
}

fn write_reply(out: &mut Writer, target: &Target, reply: &Reply, ids: &[Arc<str>]) {
    let native = reply.native.as_ref().filter(|native| native.maker == target.maker);
    let replay = native.and_then(|native| serde_json::from_str(native.json.get()).ok());
    let replay: Replay = replay.unwrap_or_default();

    let has_content = !reply.text.is_empty() || reply.calls.is_empty();
    out.next().raw(r#"{"role":"assistant","content":"#).value(&has_content.then_some(&reply.text));
    if !replay.reasoning_details.is_empty() {
        out.member("reasoning_details", &replay.reasoning_details);
    } else if let Some(field) = &replay.reasoning_field {
        out.member(field, &reply.reasoning);
    }
    if !reply.calls.is_empty() {
        out.raw(r#","tool_calls":["#);
        for (index, (call, id)) in reply.calls.iter().zip(ids).enumerate() {
            out.next().raw(r#"{"id":"#).value(id);
            out.raw(r#","type":"function","function":{"name":"#).value(&wire_name(&call.name));
            out.raw(r#","arguments":"#).value(call.arguments.as_str()).raw("}");
            if let Some(extra) = replay.extra_content.get(index).filter(|extra| !extra.is_null()) {
                out.member("extra_content", extra);
            }
            out.raw("}");
        }
        out.raw("]");
    }
    out.raw("}");
}
