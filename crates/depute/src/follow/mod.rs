//! A run's events, for a reader that does not drive it.

mod cursor;
mod relay;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use cursor::Cursor;
use depute_core::machine::Machine;
pub use relay::{Feed, Relay};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::log::{Entry, Record};
use crate::recording::load;
use crate::run::{Resumer, narrate, outcome};
use crate::{AgentPath, Error, ErrorKind, Event, Failure, Journal, Query, RunId, Status};

/// How often the journal is read when nothing announces a change.
const POLL: Duration = Duration::from_millis(200);
/// Pieces of text that come faster than this are joined.
const BEAT: Duration = Duration::from_millis(20);

/// Reads the events of a run from its journal, from any process, during the run or after it.
///
/// They are those of [`Run::stream`](crate::Run::stream) without `ModelCall`. A reply's text comes
/// whole, unless there is a [`Relay`]. To continue a run that stops, use
/// [`Agent::resume`](crate::Agent::resume).
///
/// ```
/// use depute::testing::ScriptedModel;
/// use depute::{Agent, Event, Follower, MemoryJournal};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), depute::Error> {
/// let runs = MemoryJournal::new();
/// let agent = Agent::builder("greeter", ScriptedModel::new(["Hello."])).build()?;
/// let id = agent.run("Hi").journal(&runs).await?.done()?.id;
///
/// let (cursor, _started) = Follower::new(&runs, id).next().await?.unwrap();
/// let (_, next) = Follower::new(&runs, id).after(cursor).next().await?.unwrap();
/// assert!(matches!(next, Event::TextDelta { text, .. } if text == "Hello."));
/// # Ok(())
/// # }
/// ```
#[must_use]
pub struct Follower {
    journal: Arc<dyn Journal>,
    run: RunId,
    relay: Relay,
    machine: Option<Machine>,
    /// How many entries it has taken in, and how many events those stand for.
    read: usize,
    counted: usize,
    unread: VecDeque<Entry>,
    /// Where the reader stands once it has had all that is due.
    cursor: Cursor,
    due: VecDeque<(Cursor, Event)>,
    /// The feed that it listens to, and that feed's count of changes at the last reading.
    feed: Option<(watch::Receiver<relay::Drafts>, Option<u64>)>,
    is_over: bool,
}

impl Follower {
    /// Follows a run from its start.
    pub fn new(journal: &(impl Journal + Clone), run: RunId) -> Self {
        let (relay, machine, read, counted, unread, cursor, due, feed, is_over) =
            Default::default();
        let journal = Arc::new(journal.clone());
        Self { journal, run, relay, machine, read, counted, unread, cursor, due, feed, is_over }
    }

    /// Goes on after the event that came with this cursor, even from the middle of a reply.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { cursor, ..self }
    }

    /// Takes text from this relay as it is written.
    pub fn relay(self, relay: &Relay) -> Self {
        Self { relay: relay.clone(), ..self }
    }

    /// The next event, or none once the run has stopped and all are read. A run that was resumed
    /// has `Started` again after its `Paused` or `Failed`.
    pub async fn next(&mut self) -> Result<Option<(Cursor, Event)>, Error> {
        loop {
            if let Some(next) = self.due.pop_front() {
                return Ok(Some(next));
            }
            if let Some(entry) = self.unread.pop_front() {
                self.take_in(&entry)?;
                continue;
            }
            if self.machine.is_some() {
                self.cursor.events = self.cursor.events.min(self.counted);
            }
            if self.is_over {
                return Ok(None);
            }
            self.look().await?;
        }
    }

    /// Finds what is new, or waits a little.
    async fn look(&mut self) -> Result<(), Error> {
        if self.feed.as_ref().is_none_or(|(feed, _)| feed.has_changed().is_err()) {
            self.feed = self.relay.listen(self.run).map(|feed| (feed, None));
        }
        let is_stale = self.feed.as_mut().is_none_or(|(feed, seen)| {
            let changes = Some(feed.borrow().changes);
            std::mem::replace(seen, changes) != changes
        });
        if is_stale && self.fetch().await? {
            return Ok(());
        }
        let Some(machine) = &self.machine else {
            return Err(Error::setup(format!("the journal has no run {}", self.run)));
        };
        if machine.conclusion().is_none() {
            self.is_over = true;
        } else if let Some((feed, seen)) = &mut self.feed {
            for draft in feed.borrow_and_update().current(machine) {
                self.cursor.show(&draft.agent, &draft.reasoning, &draft.text, &mut self.due);
            }
            if self.due.is_empty() {
                // A feed from another machine can be lost without a word.
                if timeout(POLL * 10, feed.changed()).await.is_err() {
                    *seen = None;
                }
                sleep(BEAT).await;
            }
        } else if self.is_driven().await? {
            sleep(POLL).await;
        } else if !self.fetch().await?
            && let Some(machine) = &self.machine
        {
            let failure = Failure::new(ErrorKind::Cancelled, "the run was interrupted");
            let ending = outcome(machine, Some(failure), || Resumer::detached(self.run));
            self.cursor.withdraw_all(machine, &mut self.due);
            self.due.push_back((self.cursor.clone(), ending.into()));
            self.is_over = true;
        }
        Ok(())
    }

    async fn fetch(&mut self) -> Result<bool, Failure> {
        self.unread = self.journal.load_from(self.run, self.read).await?.into();
        Ok(!self.unread.is_empty())
    }

    async fn is_driven(&self) -> Result<bool, Failure> {
        let found = self.journal.runs(&Query::new().run(self.run)).await?;
        Ok(found.iter().any(|run| run.status == Status::Running))
    }

    fn take_in(&mut self, entry: &Entry) -> Result<(), Failure> {
        let (record, mut news) = (&entry.record, Vec::new());
        let machine = match &mut self.machine {
            Some(machine) => narrate(machine, record, &mut news).map(|()| machine)?,
            none => none.insert(load(std::slice::from_ref(entry))?),
        };
        self.read += 1;
        let (cursor, due) = (&mut self.cursor, &mut self.due);
        let is_new = self.counted >= cursor.events;
        match record {
            Record::Replied { frame, stage, reply } if is_new => {
                let text = if stage.speaks() { &reply.text } else { "" };
                cursor.show(&AgentPath::of(machine, *frame), &reply.reasoning, text, due);
                cursor.settle(*frame);
            }
            Record::ModelFailed { frame, .. } if is_new => {
                cursor.show(&AgentPath::of(machine, *frame), "", "", due);
            }
            Record::Started(_) | Record::Resumed | Record::Forked(_) | Record::Stopped(_) => {
                if is_new {
                    cursor.withdraw_all(machine, due);
                }
                news.push(match record {
                    Record::Stopped(_) => {
                        outcome(machine, None, || Resumer::detached(self.run)).into()
                    }
                    _ => Event::Started { run: self.run },
                });
            }
            Record::Closed { .. } if machine.answer().is_some() => {
                news.push(outcome(machine, None, || Resumer::detached(self.run)).into());
            }
            _ => {}
        }
        for event in news {
            self.counted += 1;
            if self.counted > cursor.events {
                cursor.events = self.counted;
                due.push_back((cursor.clone(), event));
            }
        }
        Ok(())
    }
}
