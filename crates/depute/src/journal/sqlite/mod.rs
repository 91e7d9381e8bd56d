//! The journal in an SQLite file. One thread does all of its work, and commits in batches.

mod file;
mod messages;
mod presence;
mod rows;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use presence::Presence;
use rows::Rows;
use rusqlite::Connection;
use tokio::sync::oneshot;
use worker::{Job, Worker};

use super::packed::Packed;
use super::{Change, Journal, Query, RunInfo};
use crate::log::Entry;
use crate::{Error, ErrorKind, Failure, Relay, RunId, lock};

/// A journal in a file, which any number of processes on one machine can share. Clones share it.
///
/// ```
/// use depute::testing::ScriptedModel;
/// use depute::{Agent, Journal, Query, SqliteJournal};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// let runs = SqliteJournal::open(folder.path().join("runs.db"))?;
/// let agent = Agent::builder("greeter", ScriptedModel::new(["Hello."])).build()?;
/// agent.run("Hi").journal(&runs).await?;
/// assert_eq!(&*runs.runs(&Query::new()).await?[0].prompt, "Hi");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct SqliteJournal(Arc<Inner>);

struct Inner {
    worker: Mutex<Option<Worker>>,
    place: Arc<Place>,
    relay: Relay,
}

/// What outlasts a connection.
struct Place {
    path: PathBuf,
    presence: Presence,
    /// Kept until they are committed, so that a full disk does not leave a run held for good.
    releases: Mutex<Vec<(RunId, u64)>>,
}

impl SqliteJournal {
    /// Opens a journal, or makes one that only its owner can read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let given = path.as_ref();
        // A URL may hold a password, so it is not repeated.
        if ["://", "password=", "host="].iter().any(|sign| given.to_string_lossy().contains(sign)) {
            let message =
                "a journal is the path of an SQLite file, or for Postgres a postgres:// URL";
            return Err(Error::setup(message));
        }
        let path = file::create(given).map_err(|fault| fault.about(given))?;
        let place =
            Arc::new(Place { presence: Presence::beside(&path), path, releases: Mutex::default() });
        let connection = file::connect(&place).map_err(|fault| fault.about(given))?;
        let worker = Worker::start(place.clone(), Some(connection))?;
        Ok(Self(Arc::new(Inner { worker: Mutex::new(Some(worker)), place, relay: Relay::new() })))
    }

    /// Finishes the work in hand and lets go of the database, as dropping the last clone does. The
    /// next use opens it again. A process that forks must call this before, and again in the child.
    pub fn close(&self) {
        lock(&self.0.worker).take();
        self.0.place.presence.forget_if_forked();
    }

    fn submit(&self, job: Job) -> Result<(), Failure> {
        let mut slot = lock(&self.0.worker);
        let worker = slot.take().map_or_else(|| Worker::start(self.0.place.clone(), None), Ok)?;
        slot.insert(worker).submit(job);
        Ok(())
    }

    async fn ask<T>(
        &self,
        job: impl FnOnce(oneshot::Sender<Result<T, Failure>>) -> Job,
    ) -> Result<T, Failure> {
        let (reply, answer) = oneshot::channel();
        self.submit(job(reply))?;
        answer.await.unwrap_or_else(|_| Err(self.fault(Fault::Other("lost its thread".into()))))
    }

    async fn with_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection, &Place) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T, Failure> {
        self.ask(|reply| {
            Job::Other(Box::new(|connection, place| {
                let done =
                    connection.and_then(|c| work(c, place).map_err(|f| f.about(&place.path)));
                let _ = reply.send(done);
            }))
        })
        .await
    }

    async fn read(
        &self,
        run: RunId,
        from: usize,
        with_earlier: bool,
    ) -> Result<Vec<Entry>, Failure> {
        let packed = self.with_connection(move |connection, place| {
            Rows(&*connection.transaction()?, place).load(run, from, with_earlier)
        });
        packed.await?.unpack().map_err(|error| self.fault(error.into()))
    }

    fn fault(&self, fault: Fault) -> Failure {
        fault.about(&self.0.place.path)
    }
}

#[async_trait]
impl Journal for SqliteJournal {
    async fn append(&self, change: Change<'_>) -> Result<(), Failure> {
        let Change { run, writer, position, entries } = change;
        let packed = Packed::new(entries).map_err(|error| self.fault(error.into()))?;
        let addition = rows::Addition { run: run.clone(), writer, position, packed };
        self.ask(|reply| Job::Append(Box::new(addition), reply)).await
    }

    fn release(&self, run: RunId, writer: u64) {
        let _ = self.submit(Job::Release(run, writer));
    }

    async fn load(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        self.read(run, 0, true).await
    }

    async fn load_own(&self, run: RunId) -> Result<Vec<Entry>, Failure> {
        self.read(run, 0, false).await
    }

    async fn load_from(&self, run: RunId, position: usize) -> Result<Vec<Entry>, Failure> {
        self.read(run, position, position == 0).await
    }

    fn relay(&self) -> Option<&Relay> {
        Some(&self.0.relay)
    }

    async fn runs(&self, query: &Query) -> Result<Vec<RunInfo>, Failure> {
        let query = query.clone();
        self.with_connection(move |connection, place| Rows(connection, place).list(&query)).await
    }

    async fn delete(&self, runs: &[RunId]) -> Result<usize, Failure> {
        let runs = runs.to_vec();
        self.with_connection(move |connection, place| {
            let transaction = file::begin(connection)?;
            let rows = Rows(&transaction, place);
            let deleted = runs.iter().map(|run| rows.delete(*run)).sum::<Result<usize, _>>()?;
            transaction.commit()?;
            file::shrink(connection)?;
            Ok(deleted)
        })
        .await
    }
}

impl std::fmt::Debug for SqliteJournal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SqliteJournal").field(&self.0.place.path).finish()
    }
}

/// Why the journal did not do something.
enum Fault {
    /// The journal is sound, and the answer is no.
    Refused(Failure),
    Damaged(String),
    /// What follows "the journal FILE".
    Other(String),
}

impl Fault {
    fn about(self, path: &Path) -> Failure {
        let what = match self {
            Self::Refused(failure) => return failure,
            Self::Damaged(how) => {
                format!("is damaged ({how}); restore it from a backup, or name another file")
            }
            Self::Other(what) => what,
        };
        Failure::new(ErrorKind::Journal, format!("the journal {} {what}", path.display()))
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        use rusqlite::ErrorCode::*;
        Self::Other(match error.sqlite_error_code() {
            Some(DiskFull | SystemIoFailure) => format!(
                "cannot be written ({error}); free some disk space and resume, as all that it had stored is intact"
            ),
            Some(DatabaseBusy) => "is locked by another program that does not let go".into(),
            Some(NotADatabase) => {
                "is not an SQLite file, or its start is damaged; name another file".into()
            }
            Some(CannotOpen | ReadOnly | PermissionDenied) => {
                format!("cannot be opened ({error}); it and its folder must be writable")
            }
            Some(DatabaseCorrupt) | None => return Self::Damaged(error.to_string()),
            Some(_) => format!("failed: {error}"),
        })
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Other(format!("cannot be used: {error}"))
    }
}

impl From<serde_json::Error> for Fault {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}
