//! How far a reader has come in a run's events.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::str::FromStr;

use depute_core::machine::Machine;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{AgentPath, Event, FrameId};

/// A place in a run's events, which holds across processes and restarts. It converts to and from
/// text. The default is the start.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cursor {
    /// How many of the log's events the reader has had.
    pub(super) events: usize,
    /// Whether it knows that the run was interrupted there, which no record says.
    pub(super) knows_of_interruption: bool,
    /// What it has had of each reply that has not ended.
    shown: BTreeMap<FrameId, Shown>,
}

/// Lengths in bytes, and a digest that tells a retry's text from the text that it replaced.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Shown {
    reasoning: usize,
    text: usize,
    digest: u64,
}

impl Shown {
    fn of(reasoning: &str, text: &str) -> Self {
        let digest = xxh3_64_with_seed(text.as_bytes(), xxh3_64(reasoning.as_bytes()));
        Self { reasoning: reasoning.len(), text: text.len(), digest }
    }
}

type Due = VecDeque<(Cursor, Event)>;

impl Cursor {
    /// The place after all that the log holds when it is first read. As text it is `latest`.
    pub fn latest() -> Self {
        Self { events: usize::MAX, ..Self::default() }
    }

    /// Adds the events that bring the reader's copy of a reply to this state.
    pub(super) fn show(&mut self, agent: &AgentPath, reasoning: &str, text: &str, due: &mut Due) {
        let (frame, agent) = (agent.frame(), || agent.clone());
        let mut had = ("", "");
        if let Some(shown) = self.shown.get(&frame) {
            let starts = reasoning.get(..shown.reasoning).zip(text.get(..shown.text));
            match starts.filter(|(reasoning, text)| Shown::of(reasoning, text) == *shown) {
                Some(starts) => had = starts,
                None => {
                    self.settle(frame);
                    due.push_back((self.clone(), Event::TextReset { agent: agent() }));
                }
            }
        }
        if reasoning.len() > had.0.len() {
            self.shown.insert(frame, Shown::of(reasoning, had.1));
            let text = reasoning[had.0.len()..].into();
            due.push_back((self.clone(), Event::ReasoningDelta { agent: agent(), text }));
        }
        if text.len() > had.1.len() {
            self.shown.insert(frame, Shown::of(reasoning, text));
            let text = text[had.1.len()..].into();
            due.push_back((self.clone(), Event::TextDelta { agent: agent(), text }));
        }
    }

    pub(super) fn settle(&mut self, frame: FrameId) {
        self.shown.remove(&frame);
    }

    pub(super) fn withdraw_all(&mut self, machine: &Machine, due: &mut Due) {
        while let Some((frame, _)) = self.shown.pop_first() {
            // A reader can send any cursor.
            if frame.index() < machine.frames().len() {
                let agent = AgentPath::of(machine, frame);
                due.push_back((self.clone(), Event::TextReset { agent }));
            }
        }
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.events, if self.knows_of_interruption { "i" } else { "" })?;
        self.shown.iter().try_for_each(|(frame, Shown { reasoning, text, digest })| {
            write!(f, "-{}.{reasoning}.{text}.{digest:x}", frame.0)
        })
    }
}

impl FromStr for Cursor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let reply = |text: &str| {
            let [frame, reasoning, text, digest] =
                Vec::from_iter(text.split('.')).try_into().ok()?;
            let (reasoning, text) = (reasoning.parse().ok()?, text.parse().ok()?);
            let digest = u64::from_str_radix(digest, 16).ok()?;
            Some((FrameId(frame.parse().ok()?), Shown { reasoning, text, digest }))
        };
        let parse = || {
            let mut parts = text.split('-');
            let place = parts.next()?;
            let events = place.strip_suffix('i').unwrap_or(place).parse().ok()?;
            Some(Self {
                events,
                knows_of_interruption: place.ends_with('i'),
                shown: parts.map(reply).collect::<Option<_>>()?,
            })
        };
        let cursor = if text == "latest" { Some(Self::latest()) } else { parse() };
        cursor.ok_or_else(|| format!("`{text:.80}` is not the id of an event"))
    }
}
