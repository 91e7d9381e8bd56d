//! Where logs are kept.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;

use crate::log::Entry;
use crate::{ErrorKind, Failure, RunId, lock};

/// A store of logs, one for each run.
#[async_trait]
pub trait Journal: Send + Sync + 'static {
    /// Adds all the entries or none, and returns once they are stored.
    ///
    /// Unless the run's log holds exactly `position` entries, this must fail with
    /// [`ErrorKind::Stale`]. That is what makes an approval single-use.
    async fn append(&self, run: RunId, position: usize, entries: &[Entry]) -> Result<(), Failure>;

    /// The run's log, which is empty if there is no such run.
    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure>;
}

#[async_trait]
impl<J: Journal + ?Sized> Journal for Arc<J> {
    async fn append(&self, run: RunId, position: usize, entries: &[Entry]) -> Result<(), Failure> {
        J::append(self, run, position, entries).await
    }

    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        J::load(self, run).await
    }
}

/// A journal that lasts as long as any of its clones.
#[derive(Clone, Debug, Default)]
pub struct MemoryJournal(Arc<Mutex<HashMap<RunId, Vec<Entry>>>>);

impl MemoryJournal {
    /// An empty journal.
    pub fn new() -> Self {
        Self::default()
    }

    pub(crate) fn holding(run: RunId, log: Vec<Entry>) -> Self {
        Self(Arc::new(Mutex::new([(run, log)].into())))
    }
}

#[async_trait]
impl Journal for MemoryJournal {
    async fn append(&self, run: RunId, position: usize, entries: &[Entry]) -> Result<(), Failure> {
        let mut logs = lock(&self.0);
        let log = logs.entry(run).or_default();
        if log.len() != position {
            let message = format!("run {run} has been continued by another writer");
            return Err(Failure::new(ErrorKind::Stale, message));
        }
        log.extend_from_slice(entries);
        Ok(())
    }

    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        Ok(lock(&self.0).get(&run).cloned().unwrap_or_default())
    }
}
