//! Request bodies that grow with the conversation.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;

use super::json::Writer;
use super::{Target, chat};
use crate::spec::is_name_character;
use crate::{Brief, Message, Reply, Request};

/// Closes the list of messages, which is the last member of every body.
const END: &str = "]}";

/// Encodes the requests of one conversation.
///
/// A request that extends the one before it reuses that one's bytes. So a turn encodes only what
/// is new, and the prefix that providers cache stays the same byte for byte.
#[derive(Debug, Default)]
pub struct Encoder {
    body: Bytes,
    /// What `body` holds. Keeping these alive is what makes comparing addresses sound.
    head: Option<(Arc<Target>, Arc<Brief>, bool)>,
    messages: Vec<Message>,
    ids: WireIds,
}

impl Encoder {
    /// The body of a request. Drop it before the next call, so that its memory can be reused.
    pub fn encode(&mut self, target: &Arc<Target>, request: &Request) -> Bytes {
        let mut body = Vec::new();
        if self.is_extended_by(target, request) {
            body = std::mem::take(&mut self.body).into();
            body.truncate(body.len() - END.len());
        } else {
            let head = Some((target.clone(), request.brief.clone(), request.stream));
            *self = Self { head, ..Self::default() };
            body.reserve(head_size(request.brief()));
            chat::write_head(&mut Writer(&mut body), target, request);
        }
        let mut out = Writer(&mut body);
        for message in &request.messages()[self.messages.len()..] {
            if let Message::Assistant(reply) = message {
                self.ids.assign(reply);
            }
            chat::write_message(&mut out, target, message, &self.ids.current);
            self.messages.push(message.clone());
        }
        out.raw(END);
        self.body = body.into();
        self.body.clone()
    }

    fn is_extended_by(&self, target: &Arc<Target>, request: &Request) -> bool {
        let same_head = self.head.as_ref().is_some_and(|(was_for, brief, stream)| {
            Arc::ptr_eq(was_for, target)
                && Arc::ptr_eq(brief, &request.brief)
                && *stream == request.stream
        });
        same_head
            && self.messages.len() <= request.messages().len()
            && self.messages.iter().zip(request.messages()).all(|(old, new)| old.is(new))
    }
}

fn head_size(brief: &Brief) -> usize {
    let tools = brief.tools.iter().map(|t| t.description.len() + t.parameters.as_str().len() + 96);
    tools.sum::<usize>() + brief.system.len() + 512
}

/// The ids under which calls go back. A provider's own id is kept unless it is empty, repeats, or
/// would be refused by another provider.
#[derive(Debug, Default)]
struct WireIds {
    used: HashSet<Arc<str>>,
    /// The ids of the latest reply's calls, which its results repeat.
    current: Vec<Arc<str>>,
}

impl WireIds {
    fn assign(&mut self, reply: &Reply) {
        self.current.clear();
        for call in &reply.calls {
            let is_portable =
                (1..=40).contains(&call.id.len()) && call.id.chars().all(is_name_character);
            let mut id: Arc<str> = call.id.as_str().into();
            let mut spare = self.used.len()..;
            if !(is_portable && self.used.insert(id.clone())) {
                let mut fresh = spare.by_ref().map(|number| Arc::from(format!("c{number:08}")));
                id = fresh.find(|id: &Arc<str>| self.used.insert(id.clone())).unwrap_or(id);
            }
            self.current.push(id);
        }
    }
}

/// A name that a model made up, in a form that providers take back.
pub(super) fn wire_name(name: &str) -> std::borrow::Cow<'_, str> {
    if crate::spec::is_tool_name(name) {
        return name.into();
    }
    let characters = name.chars().take(64).map(|c| if is_name_character(c) { c } else { '_' });
    Some(characters.collect::<String>())
        .filter(|name| !name.is_empty())
        .map_or("_".into(), Into::into)
}
