//! Text on its way from a run's driver to its followers. The log has only whole replies.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use depute_core::machine::Machine;
use tokio::sync::watch;

use crate::{AgentPath, Event, FrameId, RunId, lock};

/// Passes replies to [followers](crate::Follower) as they are written. Clones share it.
///
/// It holds only the replies that have not ended, so a slow follower costs it nothing.
#[derive(Clone, Debug, Default)]
pub struct Relay(Arc<Mutex<HashMap<RunId, watch::Receiver<Drafts>>>>);

/// One run's way into a [`Relay`], until it is dropped.
#[derive(Debug)]
pub struct Feed {
    relay: Relay,
    run: RunId,
    drafts: watch::Sender<Drafts>,
}

#[derive(Debug, Default)]
pub(super) struct Drafts {
    /// Grows when the log may have.
    pub(super) changes: u64,
    replies: BTreeMap<FrameId, Draft>,
}

#[derive(Debug)]
pub(super) struct Draft {
    pub(super) agent: AgentPath,
    turn: u32,
    pub(super) reasoning: String,
    pub(super) text: String,
}

impl Relay {
    /// A relay with no runs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the way for a run that has started.
    pub fn feed(&self, run: RunId) -> Feed {
        let (drafts, listener) = watch::channel(Drafts::default());
        lock(&self.0).insert(run, listener);
        Feed { relay: self.clone(), run, drafts }
    }

    pub(super) fn listen(&self, run: RunId) -> Option<watch::Receiver<Drafts>> {
        lock(&self.0).get(&run).cloned()
    }
}

impl Feed {
    /// Takes each event of the run, in order.
    pub fn pass(&self, event: &Event) {
        self.drafts.send_modify(|drafts| _ = drafts.note(event));
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        let (mut runs, own) = (lock(&self.relay.0), self.drafts.subscribe());
        // The run may have been resumed already.
        if runs.get(&self.run).is_some_and(|listener| listener.same_channel(&own)) {
            runs.remove(&self.run);
        }
    }
}

impl Drafts {
    fn note(&mut self, event: &Event) -> Option<()> {
        let replies = &mut self.replies;
        let is_piece = matches!(event, Event::TextDelta { .. } | Event::ReasoningDelta { .. });
        self.changes += u64::from(!is_piece);
        match event {
            Event::ModelCall { agent, turn, .. } => {
                let (reasoning, text) = Default::default();
                let draft = Draft { agent: agent.clone(), turn: *turn, reasoning, text };
                replies.insert(agent.frame(), draft);
            }
            Event::TextDelta { agent, text } => replies.get_mut(&agent.frame())?.text += text,
            Event::ReasoningDelta { agent, text } => {
                replies.get_mut(&agent.frame())?.reasoning += text;
            }
            Event::TextReset { agent } => {
                let draft = replies.get_mut(&agent.frame())?;
                (draft.reasoning, draft.text) = Default::default();
            }
            Event::ModelReply { agent, .. } => _ = replies.remove(&agent.frame()),
            _ => {}
        }
        Some(())
    }

    /// Those that come next in the log as far as a follower has read it.
    pub(super) fn current(&self, machine: &Machine) -> impl Iterator<Item = &Draft> {
        self.replies.values().filter(|draft| {
            let frame = machine.frames().get(draft.agent.frame().index());
            frame.is_some_and(|frame| !frame.is_closed() && frame.replies + 1 == draft.turn)
        })
    }
}
