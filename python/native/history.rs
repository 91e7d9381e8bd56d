//! A conversation on its way to a Python hook and back. Each way, only what differs is written out.

use std::collections::HashMap;
use std::sync::Arc;

use depute::Message;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::Value;

use crate::messages::{Turn, export_from, import_after};
use crate::write;

#[pyclass(frozen)]
#[derive(Clone)]
pub(crate) struct History(pub(crate) Arc<[Message]>);

#[pymethods]
impl History {
    /// How many messages it shares with one that Python has read, and the rest as JSON.
    fn since(&self, known: Option<&Self>) -> PyResult<(usize, String)> {
        let known = known.map_or(&[][..], |known| &known.0);
        let shared = self.0.iter().zip(known).take_while(|(new, old)| new == old).count();
        Ok((shared, write(&export_from(&self.0, shared))?))
    }
}

/// What a hook has made of a conversation: how many messages it has kept at each end, and the rest.
#[derive(Deserialize)]
pub(crate) struct Edit {
    first: usize,
    between: Vec<Turn>,
    last: usize,
}

impl Edit {
    pub(crate) fn apply(&self, old: &[Message]) -> Result<Vec<Message>, String> {
        let (start, rest) = old.split_at(self.first.min(old.len()));
        let (replaced, end) = rest.split_at(rest.len().saturating_sub(self.last));
        let mut messages = import_after(start.to_vec(), &self.between)?;
        restore(&mut messages[start.len()..], replaced);
        messages.extend_from_slice(end);
        depute_core::conversation::check_pairs(&messages)?;
        Ok(messages)
    }
}

/// Replies carry reasoning state that Python never sees, so those left alone are put back.
fn restore(new: &mut [Message], old: &[Message]) {
    let mut replies = HashMap::<_, Vec<_>>::new();
    for (gist, reply) in old.iter().filter_map(|old| Some((gist(old)?, old))) {
        replies.entry(gist).or_default().push(reply);
    }
    // Of replies that say the same, the latest matter most.
    for message in new.iter_mut().rev() {
        if let Some(reply) = gist(message).and_then(|gist| replies.get_mut(&gist)?.pop()) {
            *message = reply.clone();
        }
    }
}

type Gist = (String, Vec<(String, Option<Value>)>);

/// What a reply says, however its arguments are spaced and whatever ids Python was shown.
fn gist(message: &Message) -> Option<Gist> {
    let Message::Assistant(reply) = message else { return None };
    let calls = reply.calls.iter().map(|call| (call.name.clone(), call.arguments.to().ok()));
    Some((reply.text.clone(), calls.collect()))
}
