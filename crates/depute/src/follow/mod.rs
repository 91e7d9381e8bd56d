//! A run's events, for a reader that does not drive it.

mod cursor;
mod relay;
#[cfg(feature = "postgres")]
mod remote;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

pub use cursor::Cursor;
use depute_core::machine::Machine;
pub use relay::Relay;
pub(crate) use relay::{Drafts, Feed};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
#[cfg(feature = "postgres")]
pub(crate) use {relay::Remote, remote::Publisher};

use crate::log::{Entry, Record};
use crate::recording::load;
use crate::run::{Resumer, narrate, outcome};
use crate::{AgentPath, Error, ErrorKind, Event, Failure, Journal, Query, RunId, Status};

/// How often the journal is read when nothing announces a change.
const POLL: Duration = Duration::from_millis(200);
const QUIET: Duration = Duration::from_secs(1);
/// Pieces of text that come faster than this are joined.
const BEAT: Duration = Duration::from_millis(20);

/// Reads the events of a run from its journal, from any process, during the run or after it.
///
/// They are those of [`Run::stream`](crate::Run::stream) without `ModelCall`. A reply's text comes
/// whole, unless the run is streamed and the journal's [`Relay`] reaches its driver. To continue a run that stops, use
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
    machine: Option<Machine>,
    /// How many entries it has taken in, and how many events those stand for.
    read: usize,
    counted: usize,
    unread: VecDeque<Entry>,
    /// Where the reader stands once it has had all that is due.
    cursor: Cursor,
    due: VecDeque<(Cursor, Event)>,
    /// The feed that it listens to, and that feed's count of changes at the last reading.
    feed: Option<(watch::Receiver<Drafts>, Option<u64>)>,
    is_over: bool,
}

impl Follower {
    /// Follows a run from its start.
    pub fn new(journal: &(impl Journal + Clone), run: RunId) -> Self {
        let (machine, read, counted, unread, cursor, due, feed, is_over) = Default::default();
        let journal = Arc::new(journal.clone());
        Self { journal, run, machine, read, counted, unread, cursor, due, feed, is_over }
    }

    /// Goes on after the event that came with this cursor, even from the middle of a reply.
    pub fn after(self, cursor: Cursor) -> Self {
        Self { cursor, ..self }
    }

    /// The next event, or none once the run has stopped and all are read. A run that was resumed
    /// has `Started` again after its `Paused` or `Failed`.
    pub async fn next(&mut self) -> Result<Option<(Cursor, Event)>, Error> {
        Ok(self.advance().await?)
    }

    async fn advance(&mut self) -> Result<Option<(Cursor, Event)>, Failure> {
        loop {
            if let Some(next) = self.due.pop_front() {
                return Ok(Some(next));
            }
            match self.unread.pop_front() {
                Some(entry) => self.take_in(&entry)?,
                None if self.is_over => return Ok(None),
                None => self.look().await?,
            }
        }
    }

    /// Reads the log so far, without waiting for more.
    pub(crate) async fn catch_up(&mut self) -> Result<(), Failure> {
        self.look().await?;
        std::mem::take(&mut self.unread).iter().try_for_each(|entry| self.take_in(entry))?;
        self.cursor.events = self.counted;
        Ok(())
    }

    /// The next event, or none where the run first stops.
    pub(crate) async fn next_of_stretch(&mut self) -> Result<Option<Event>, Failure> {
        let next = self.advance().await?.map(|(_, event)| event);
        Ok(next.filter(|e| !matches!(e, Event::Done(_) | Event::Paused(_) | Event::Failed(_))))
    }

    pub(crate) fn hand_machine_to(self, place: &mut Machine) {
        if let Some(machine) = self.machine {
            *place = machine;
        }
    }

    /// Finds what is new, or waits a little.
    async fn look(&mut self) -> Result<(), Failure> {
        if self.machine.is_some() {
            self.cursor.events = self.cursor.events.min(self.counted);
        }
        if self.feed.as_ref().is_none_or(|(feed, _)| feed.has_changed().is_err()) {
            self.feed = self.journal.relay().and_then(|r| r.listen(self.run)).map(|f| (f, None));
        }
        let changes = self.feed.as_ref().map(|(feed, _)| feed.borrow().changes);
        if self.feed.as_ref().is_none_or(|(_, seen)| *seen != changes) {
            let has_news = self.fetch().await?;
            self.feed.iter_mut().for_each(|(_, seen)| *seen = changes);
            if has_news {
                return Ok(());
            }
        }
        let Some(machine) = &self.machine else {
            return Err(Failure::setup(format!("the journal has no run {}", self.run)));
        };
        self.is_over = machine.conclusion().is_none();
        if let Some((feed, seen)) = self.feed.as_mut().filter(|_| !self.is_over) {
            let changes = {
                let drafts = feed.borrow_and_update();
                for draft in drafts.current(machine) {
                    self.cursor.show(&draft.agent, &draft.reasoning, &draft.text, &mut self.due);
                }
                drafts.changes
            };
            if !self.due.is_empty() || *seen != Some(changes) {
                return Ok(());
            }
            // The driver may not be streaming, or may have died.
            if timeout(QUIET, feed.changed()).await.is_ok() {
                sleep(BEAT).await;
                return Ok(());
            }
            *seen = None;
        }
        if self.is_over || self.is_driven().await? {
            if !self.is_over && self.feed.is_none() {
                sleep(POLL).await;
            }
        } else if !self.fetch().await?
            && let Some(machine) = &self.machine
        {
            let failure = Failure::new(ErrorKind::Cancelled, "the run was interrupted");
            let ending = outcome(machine, Some(failure), || Resumer::detached(self.run));
            self.cursor.withdraw_all(machine, &mut self.due);
            if !std::mem::replace(&mut self.cursor.knows_of_interruption, true) {
                self.due.push_back((self.cursor.clone(), ending.into()));
            }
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
        let was_stopped = self.machine.as_ref().is_some_and(|machine| machine.stop().is_some());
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
            // Another driver has taken over, and asks again for the replies that were lost.
            Record::Resumed if !was_stopped && is_new => cursor.withdraw_all(machine, due),
            Record::Resumed if !was_stopped => {}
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
                (cursor.events, cursor.knows_of_interruption) = (self.counted, false);
                due.push_back((cursor.clone(), event));
            }
        }
        Ok(())
    }
}
