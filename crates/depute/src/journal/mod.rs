//! Where logs are kept.

mod info;
mod memory;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod packed;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
pub use info::{Query, RunInfo, Status};
pub use memory::MemoryJournal;
#[cfg(feature = "postgres")]
pub use postgres::PostgresJournal;
#[cfg(feature = "sqlite")]
pub use sqlite::SqliteJournal;

use crate::log::{Entry, Record};
use crate::{ErrorKind, Failure, Relay, RunId, now};

/// A store of logs, one for each run.
#[async_trait]
pub trait Journal: Send + Sync + 'static {
    /// Stores all of a change or none of it, and returns once it is durable.
    ///
    /// It must refuse what [`Change::check`] refuses. That is what makes an approval single-use.
    async fn append(&self, change: Change<'_>) -> Result<(), Failure>;

    /// Marks a run as interrupted if this writer still holds it. It must not block.
    fn release(&self, run: RunId, writer: u64);

    /// The run's log, which is empty if there is no such run.
    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure>;

    /// The same, but it may leave out [`Start::earlier`](crate::log::Start::earlier) to save time.
    async fn load_own(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        self.load(run).await
    }

    /// The whole log's entries from this position on.
    async fn load_from(&self, run: RunId, position: usize) -> Result<Vec<Entry>, Failure> {
        Ok(self.load(run).await?.into_iter().skip(position).collect())
    }

    /// What carries unfinished text from its streamed runs to their [followers](crate::Follower).
    fn relay(&self) -> Option<&Relay> {
        None
    }

    /// The runs that fit a query, the latest to start first.
    async fn runs(&self, query: &Query) -> Result<Vec<RunInfo>, Failure>;

    /// Deletes runs, and says how many there were. If one is running, it deletes none and fails
    /// with [`ErrorKind::Busy`].
    async fn delete(&self, runs: &[RunId]) -> Result<usize, Failure>;

    /// Deletes the runs that finished or failed longer ago than `age`, and says how many. One with
    /// a call in doubt stays, and the runs of a stored session go only when all of them can.
    async fn prune(&self, age: Duration) -> Result<usize, Failure> {
        let cutoff = u128::from(now()).saturating_sub(age.as_millis());
        let (mut old, mut in_use) = (Vec::new(), HashSet::new());
        for run in self.runs(&Query::new()).await? {
            let is_over = match run.status {
                _ if u128::from(run.updated_at) > cutoff => false,
                Status::Failed => !has_open_act(&self.load_own(run.id).await?),
                status => status == Status::Done,
            };
            if is_over { old.push(run) } else { in_use.extend(run.session) }
        }
        old.retain(|run| run.session.as_ref().is_none_or(|name| !in_use.contains(name)));
        self.delete(&Vec::from_iter(old.iter().map(|run| run.id))).await
    }
}

fn has_open_act(log: &[Entry]) -> bool {
    let mut open = HashSet::new();
    for Entry { record, .. } in log {
        open.extend(record.act());
        if let Record::CallFinished { call, .. } = record {
            open.remove(call);
        }
    }
    !open.is_empty()
}

/// New entries for a run's log.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Change<'a> {
    /// The run as it stands with these entries. While it is running, the writer holds it.
    pub run: &'a RunInfo,
    /// A number below 2⁵³ that tells this writer from any other.
    pub writer: u64,
    /// How many entries the log must hold before these.
    pub position: usize,
    /// The entries.
    pub entries: &'a [Entry],
}

impl Change<'_> {
    /// Whether the change may go into a log of this length, which a live writer may be holding.
    pub fn check(&self, length: usize, holder: Option<u64>) -> Result<(), Failure> {
        check(self.run.id, (self.position, self.writer), length, holder)
    }
}

fn check(
    run: RunId,
    (position, writer): (usize, u64),
    length: usize,
    holder: Option<u64>,
) -> Result<(), Failure> {
    if holder.is_some_and(|holder| holder != writer) {
        return Err(busy(run));
    }
    let what = match length {
        _ if length == position => return Ok(()),
        0 => "deleted",
        _ if position == 0 => "stored already",
        _ => "continued by another writer",
    };
    Err(Failure::new(ErrorKind::Stale, format!("run {run} has been {what}")))
}

fn busy(run: RunId) -> Failure {
    let message =
        format!("run {run} is still running under another writer; let that finish, or stop it");
    Failure::new(ErrorKind::Busy, message)
}

#[async_trait]
impl<J: Journal + ?Sized> Journal for Arc<J> {
    async fn append(&self, change: Change<'_>) -> Result<(), Failure> {
        J::append(self, change).await
    }

    fn release(&self, run: RunId, writer: u64) {
        J::release(self, run, writer);
    }

    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        J::load(self, run).await
    }

    async fn load_own(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        J::load_own(self, run).await
    }

    async fn load_from(&self, run: RunId, position: usize) -> Result<Vec<Entry>, Failure> {
        J::load_from(self, run, position).await
    }

    fn relay(&self) -> Option<&Relay> {
        J::relay(self)
    }

    async fn runs(&self, query: &Query) -> Result<Vec<RunInfo>, Failure> {
        J::runs(self, query).await
    }

    async fn delete(&self, runs: &[RunId]) -> Result<usize, Failure> {
        J::delete(self, runs).await
    }

    async fn prune(&self, age: Duration) -> Result<usize, Failure> {
        J::prune(self, age).await
    }
}
