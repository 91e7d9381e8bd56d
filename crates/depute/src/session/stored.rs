//! Conversations that are kept in a journal.

use std::sync::Arc;

use super::{Exchange, Session};
use crate::log::Record;
use crate::recording::load;
use crate::{Error, ErrorKind, Failure, Journal, Message, Query, RunInfo, lock};

/// One user's conversation, by name, which any process with the journal can continue.
///
/// It is nothing but the runs that were started in it, so it cannot disagree with them: a run that
/// crashed shows how far its calls got, and one that is deleted is forgotten.
#[derive(Clone)]
#[must_use]
pub struct StoredSession {
    pub(crate) journal: Arc<dyn Journal>,
    pub(crate) name: Arc<str>,
    window: Option<usize>,
    text_only: bool,
}

impl StoredSession {
    /// The session of this name, which is empty until a run is started in it.
    pub fn new(journal: &(impl Journal + Clone), name: &str) -> Self {
        Self {
            journal: Arc::new(journal.clone()),
            name: name.into(),
            window: None,
            text_only: false,
        }
    }

    /// As [`Session::window`].
    pub fn window(self, messages: usize) -> Self {
        Self { window: Some(messages), ..self }
    }

    /// As [`Session::text_only`].
    pub fn text_only(self) -> Self {
        Self { text_only: true, ..self }
    }

    /// The messages that the next run will see.
    pub async fn messages(&self) -> Result<Vec<Message>, Error> {
        Ok(self.recall(&*self.journal).await?.messages())
    }

    /// Deletes its runs.
    pub async fn clear(&self) -> Result<(), Error> {
        let runs = Vec::from_iter(self.runs(&*self.journal).await?.iter().map(|run| run.id));
        Ok(self.journal.delete(&runs).await.map(drop)?)
    }

    pub(crate) fn is_shaped(&self) -> bool {
        self.window.is_some() || self.text_only
    }

    async fn runs(&self, journal: &dyn Journal) -> Result<Vec<RunInfo>, Failure> {
        // An unset variable would otherwise put all users in one conversation.
        if self.name.trim().is_empty() {
            return Err(Failure::setup("a stored session's name must not be empty"));
        }
        journal.runs(&Query::new().session(&*self.name)).await
    }

    /// Reads back from the latest run, as far as a summary or the window's edge.
    pub(crate) async fn recall(&self, journal: &dyn Journal) -> Result<Session, Failure> {
        let (mut exchanges, mut kept, mut summarised) = (Vec::new(), 0, None);
        for run in self.runs(journal).await? {
            if self.window.is_some_and(|size| kept >= size) {
                break;
            }
            if summarised.is_some_and(|until| run.updated_at <= until) {
                continue;
            }
            let mut log = journal.load_own(run.id).await?;
            if log.iter().any(|entry| matches!(entry.record, Record::Compacting { .. })) {
                log = journal.load(run.id).await?;
            }
            // It has been deleted since it was listed.
            let Some(last) = log.last() else { continue };
            let has_acted = log.iter().any(|entry| entry.record.act().is_some());
            let (machine, times) = (load(&log)?, (run.started_at, last.at));
            if machine.start().session.as_ref() != Some(&self.name) {
                let message = format!(
                    "the journal is damaged: it lists run {} in a session that is not its own",
                    run.id
                );
                return Err(Failure::new(ErrorKind::Journal, message));
            }
            if let Some(exchange) = Exchange::of(&machine, has_acted, self.text_only, times) {
                kept += exchange.messages.len();
                summarised = summarised.max(exchange.covers_until);
                exchanges.push(exchange);
            }
        }
        let session = Session { window: self.window, ..Session::new() };
        exchanges
            .into_iter()
            .rev()
            .for_each(|exchange| exchange.join(&mut lock(&session.exchanges)));
        Ok(session)
    }
}

impl std::fmt::Debug for StoredSession {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("StoredSession").field(&self.name).finish()
    }
}
