//! A driver's hold on its run in a journal.

use std::collections::HashSet;
use std::sync::Arc;

use depute_core::machine::Machine;

use crate::log::Entry;
use crate::{Change, ErrorKind, Failure, Journal, RunInfo, Status};

/// Dropping it frees the run for another driver.
pub(super) struct Keeper {
    journal: Arc<dyn Journal>,
    info: RunInfo,
    writer: u64,
    stored: usize,
    may_hold: bool,
    /// Whether the journal has taken this version of the run as the real one.
    pub(super) is_accepted: bool,
    /// The agents whose tools this driver has logged.
    pub(super) briefed: HashSet<Arc<str>>,
}

impl Keeper {
    pub(super) fn new(
        journal: Arc<dyn Journal>,
        info: RunInfo,
        stored: usize,
    ) -> Result<Self, Failure> {
        // Small enough for any language's numbers.
        let writer = getrandom::u64().map_err(super::no_randomness)? >> 11;
        Ok(Self {
            journal,
            info,
            writer,
            stored,
            may_hold: false,
            is_accepted: false,
            briefed: HashSet::new(),
        })
    }

    pub(super) async fn store(
        &mut self,
        machine: &Machine,
        entries: &[Entry],
    ) -> Result<(), Failure> {
        self.info.update(machine, entries);
        self.may_hold = true;
        let change =
            Change { run: &self.info, writer: self.writer, position: self.stored, entries };
        if let Err(failure) = self.journal.append(change).await {
            self.is_accepted &= !matches!(failure.kind, ErrorKind::Stale | ErrorKind::Busy);
            return Err(failure);
        }
        (self.is_accepted, self.may_hold) = (true, self.info.status == Status::Running);
        self.stored += entries.len();
        Ok(())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.may_hold {
            self.journal.release(self.info.id, self.writer);
        }
    }
}
