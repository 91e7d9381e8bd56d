//! The one error type.

use std::fmt;

use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::run::Resumer;
use crate::{Call, ErrorKind, Failure, Run, RunId, Usage};

/// Why an agent could not be built or a run gave no answer.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    failure: Failure,
    stopped: Option<Stopped>,
}

/// Where a run stood when it failed.
#[derive(Clone)]
pub(crate) struct Stopped {
    pub(crate) resumer: Resumer,
    pub(crate) usage: Usage,
    pub(crate) unfinished: Vec<Call>,
}

impl Error {
    pub(crate) fn setup(message: impl Into<String>) -> Self {
        Failure::setup(message).into()
    }

    pub(crate) fn of_run(failure: Failure, stopped: Stopped) -> Self {
        Self(Box::new(Inner { failure, stopped: Some(stopped) }))
    }

    /// What kind of error it is.
    pub fn kind(&self) -> ErrorKind {
        self.0.failure.kind
    }

    /// The HTTP status, if a provider gave one.
    pub fn status(&self) -> Option<u16> {
        self.0.failure.status
    }

    /// What the model had said when it was cut off, filtered or stopped. It is not an answer.
    pub fn partial_text(&self) -> &str {
        self.0.failure.partial.as_ref().map_or("", |reply| &reply.text)
    }

    /// The run's id, if it had started.
    pub fn run_id(&self) -> Option<RunId> {
        self.0.stopped.as_ref().map(|stopped| stopped.resumer.id)
    }

    /// What the whole team had spent.
    pub fn usage(&self) -> Usage {
        self.0.stopped.as_ref().map(|stopped| stopped.usage).unwrap_or_default()
    }

    /// The called agent's calls that have no result, such as those not run at the turn limit.
    pub fn unfinished_calls(&self) -> &[Call] {
        self.0.stopped.as_ref().map_or(&[], |stopped| &stopped.unfinished)
    }

    /// Continues the run where it stopped, if it had started. Nothing finished is done again.
    pub fn resume(&self) -> Option<Run> {
        self.0.stopped.as_ref().map(|stopped| stopped.resumer.run())
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self(Box::new(Inner { failure, stopped: None }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.failure.fmt(f)
    }
}

/// Readable, since this is what `main` and `unwrap` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut out = serializer.serialize_struct("Error", 4)?;
        out.serialize_field("run", &self.run_id())?;
        out.serialize_field("usage", &self.usage())?;
        out.serialize_field("error", &self.0.failure.message)?;
        out.serialize_field("kind", &self.kind())?;
        out.end()
    }
}
