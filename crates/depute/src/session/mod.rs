//! Conversations that last longer than a run.

mod stored;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use depute_core::conversation::{check_pairs, window_start};
use depute_core::machine::Machine;
pub use stored::StoredSession;

use crate::{Error, FrameId, Message, RunId, lock, now};

/// One user's conversation. Clones share it.
///
/// A run sees the session as it stood at the start, and adds its own messages together at the end.
/// After a handoff, the next run starts with the agent that took the conversation.
/// A run that fails adds them only if a tool may have acted, and then with every call answered.
#[derive(Clone, Debug, Default)]
pub struct Session {
    exchanges: Arc<Mutex<VecDeque<Exchange>>>,
    window: Option<usize>,
    text_only: bool,
}

#[derive(Debug)]
struct Exchange {
    run: Option<RunId>,
    messages: Vec<Message>,
    /// The agent that was called, then those that it was handed to.
    holders: Vec<Arc<str>>,
    changed_at: u64,
    /// It begins with a summary of the session as that stood at this time.
    covers_until: Option<u64>,
}

impl Exchange {
    /// What a run that started and last changed at these times adds to its session, if anything.
    fn of(
        machine: &Machine,
        has_acted: bool,
        text_only: bool,
        (started_at, changed_at): (u64, u64),
    ) -> Option<Self> {
        let is_answered = machine.answer().is_some();
        if !is_answered && (text_only || !has_acted) {
            return None;
        }
        let compacted = machine.compacted();
        let covers_until = compacted.is_some().then_some(started_at);
        let mut messages = machine.settle(compacted.unwrap_or_else(|| machine.exchange()));
        if !is_answered {
            // Some providers refuse a user's message straight after a result.
            messages.push(Message::assistant("(I was stopped before I could answer.)"));
        } else if text_only {
            messages.retain(|m| m.calls().is_empty() && !matches!(m, Message::Results(_)));
        }
        let (root, mut holders) = (machine.frame(FrameId::ROOT), Vec::new());
        for agent in root.predecessors.iter().chain([&root.agent]) {
            // Coming back to an agent undoes the handoffs since.
            holders.truncate(holders.iter().position(|held| held == agent).unwrap_or(usize::MAX));
            holders.push(agent.clone());
        }
        Some(Self { run: Some(machine.start().run), messages, holders, changed_at, covers_until })
    }

    /// Adds it at the end or, if it has a summary, at the start in place of what that covers.
    fn join(self, exchanges: &mut VecDeque<Self>) {
        let Some(until) = self.covers_until else { return exchanges.push_back(self) };
        exchanges.retain(|other| other.changed_at > until && other.run != self.run);
        exchanges.push_front(self);
    }
}

impl Session {
    /// An empty session that remembers everything.
    pub fn new() -> Self {
        Self::default()
    }

    /// Remembers about the last `messages` messages. The window always opens with a message from
    /// the user, so it never splits a call from its result, and it keeps the last exchange whole.
    #[must_use]
    pub fn window(self, messages: usize) -> Self {
        Self { window: Some(messages), ..self }
    }

    /// Remembers prompts and answers, but not the tool calls between them, nor a run with no answer.
    #[must_use]
    pub fn text_only(self) -> Self {
        Self { text_only: true, ..self }
    }

    /// The messages that the next run will see.
    pub fn messages(&self) -> Vec<Message> {
        let exchanges = lock(&self.exchanges);
        let mut messages: Vec<_> = exchanges.iter().flat_map(|e| &e.messages).cloned().collect();
        if let Some(size) = self.window {
            messages.drain(..window_start(&messages, size));
        }
        messages
    }

    /// Replaces the conversation. Each call must be followed by its result.
    pub fn set_messages(&self, messages: Vec<Message>) -> Result<(), Error> {
        check_pairs(&messages).map_err(Error::setup)?;
        let (run, holders, covers_until) = Default::default();
        *lock(&self.exchanges) =
            [Exchange { run, messages, holders, changed_at: now(), covers_until }].into();
        Ok(())
    }

    /// Forgets everything.
    pub fn clear(&self) {
        lock(&self.exchanges).clear();
    }

    /// The agents that a conversation with this lead has been handed to, the current one last.
    pub(crate) fn handed_to(&self, lead: &str) -> Vec<Arc<str>> {
        match lock(&self.exchanges).back().map_or(&[][..], |last| &last.holders) {
            [first, others @ ..] if **first == *lead => others.to_vec(),
            _ => Vec::new(),
        }
    }

    /// Adds a run's messages, in place of those that it left when it stopped before.
    pub(crate) fn record(&self, machine: &Machine, has_acted: bool, started_at: u64) {
        let Some(exchange) = Exchange::of(machine, has_acted, self.text_only, (started_at, now()))
        else {
            return;
        };
        let mut exchanges = lock(&self.exchanges);
        match exchanges.iter_mut().rfind(|earlier| earlier.run == exchange.run) {
            Some(earlier) if exchange.covers_until.is_none() => *earlier = exchange,
            _ => exchange.join(&mut exchanges),
        }
        let Some(size) = self.window else { return };
        let mut kept = 0;
        let outside = exchanges.iter().rposition(|exchange| {
            let is_outside = kept >= size;
            kept += exchange.messages.len();
            is_outside
        });
        exchanges.drain(..outside.map_or(0, |last| last + 1));
    }
}
