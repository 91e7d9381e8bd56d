//! Conversations that last longer than a run.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use depute_core::conversation::{check_pairs, window_start};

use crate::{Error, Message, RunId, lock};

/// One user's conversation. Clones share it.
///
/// A run sees the session as it stood at the start, and adds its own messages together at the end.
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

    /// Remembers prompts and answers, but not the tool calls between them.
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
        *lock(&self.exchanges) = [Exchange { run: None, messages }].into();
        Ok(())
    }

    /// Forgets everything.
    pub fn clear(&self) {
        lock(&self.exchanges).clear();
    }

    /// Adds a run's messages, in place of those that it left when it stopped before.
    pub(crate) fn record(&self, run: RunId, mut messages: Vec<Message>, is_done: bool) {
        if !is_done {
            // Some providers refuse a user's message straight after a result.
            messages.push(Message::assistant("(I was stopped before I could answer.)"));
        } else if self.text_only {
            messages.retain(|m| m.calls().is_empty() && !matches!(m, Message::Results(_)));
        }
        let mut exchanges = lock(&self.exchanges);
        match exchanges.iter_mut().rfind(|exchange| exchange.run == Some(run)) {
            Some(earlier) => earlier.messages = messages,
            None => exchanges.push_back(Exchange { run: Some(run), messages }),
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
