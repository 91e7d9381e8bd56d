//! In a fork, the calls that the original run has already made.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::Invocation;
use crate::ToolResult;
use crate::log::Precedent;

#[derive(Debug, Default)]
pub(super) struct Precedents {
    /// A result is taken out when it is used.
    results: Vec<Option<ToolResult>>,
    /// The arguments of each tool's calls, with their places in `results`.
    by_tool: HashMap<Arc<str>, Vec<(Value, usize)>>,
}

impl Precedents {
    pub(super) fn add(&mut self, precedent: &Precedent) {
        let call = (precedent.arguments.to().unwrap_or_default(), self.results.len());
        self.by_tool.entry(precedent.tool.clone()).or_default().push(call);
        self.results.push(precedent.result.clone());
    }

    /// The first unused result of the same call.
    pub(super) fn find(&self, call: &Invocation) -> Option<usize> {
        self.alike(call).find(|place| self.results[*place].is_some())
    }

    /// Whether making this call might do again what the original did. A fork's call ids are its
    /// own, so even an idempotent tool could not tell.
    pub(super) fn might_repeat(&self, call: &Invocation, is_idempotent: bool) -> bool {
        self.by_tool.contains_key(call.name())
            && (!is_idempotent || self.alike(call).next().is_some())
    }

    pub(super) fn take(&mut self, place: usize) -> Option<ToolResult> {
        self.results.get_mut(place)?.take()
    }

    fn alike(&self, call: &Invocation) -> impl Iterator<Item = usize> {
        let earlier = self.by_tool.get(call.name());
        let arguments: Option<Value> = earlier.and_then(|_| call.arguments.to().ok());
        let alike =
            earlier.into_iter().flatten().filter(move |(a, _)| Some(a) == arguments.as_ref());
        alike.map(|(_, place)| *place)
    }
}
