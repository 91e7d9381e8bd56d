//! Drafts as short messages, any of which may be lost. The log puts right whatever that spoils.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::relay::{Draft, Drafts};
use crate::{AgentPath, FrameId};

/// Even with every character escaped, a piece then fits in a notification of 8,000 bytes.
const PIECE_BYTES: usize = 1000;

#[derive(Serialize, Deserialize)]
pub(crate) struct Piece {
    agent: String,
    frame: FrameId,
    turn: u32,
    /// How many bytes of the draft come before it.
    at: usize,
    is_reasoning: bool,
    text: String,
}

/// What has been sent of a run's drafts.
#[derive(Default)]
pub(crate) struct Publisher {
    changes: u64,
    /// For each frame: the turn and attempt, and the bytes of reasoning and of text.
    sent: HashMap<FrameId, ((u32, u64), [usize; 2])>,
}

impl Publisher {
    /// The messages that are due. None stands for a change in the log.
    pub(crate) fn news(&mut self, drafts: &Drafts) -> Vec<Option<Piece>> {
        let has_changed = std::mem::replace(&mut self.changes, drafts.changes) != drafts.changes;
        let mut news = Vec::from_iter(has_changed.then_some(None));
        self.sent.retain(|frame, _| drafts.replies.contains_key(frame));
        for (&frame, draft) in &drafts.replies {
            let (key, turn) = ((draft.turn, draft.attempt), draft.turn);
            let piece = |at, is_reasoning, text: &str| {
                let agent = draft.agent.to_string();
                Some(Piece { agent, frame, turn, at, is_reasoning, text: text.into() })
            };
            let (known, sent) = self.sent.entry(frame).or_insert((key, [0; 2]));
            if std::mem::replace(known, key) != key {
                *sent = [0; 2];
                news.push(piece(0, false, ""));
            }
            for (kind, whole) in [&draft.reasoning, &draft.text].into_iter().enumerate() {
                while let Some(rest) = whole.get(sent[kind]..).filter(|rest| !rest.is_empty()) {
                    let text = &rest[..rest.floor_char_boundary(PIECE_BYTES)];
                    news.push(piece(sent[0] + sent[1], kind == 0, text));
                    sent[kind] += text.len();
                }
            }
        }
        news
    }
}

impl Drafts {
    pub(crate) fn receive(&mut self, message: Option<Piece>) {
        let Some(Piece { agent, frame, turn, at, is_reasoning, text }) = message else {
            return self.changes += 1;
        };
        if at == 0 {
            self.replies.insert(frame, Draft::new(AgentPath::given(&agent, frame), turn, 0));
        }
        let is_next = |d: &&mut Draft| d.turn == turn && d.reasoning.len() + d.text.len() == at;
        if let Some(draft) = self.replies.get_mut(&frame).filter(is_next) {
            *if is_reasoning { &mut draft.reasoning } else { &mut draft.text } += &text;
        }
    }
}
