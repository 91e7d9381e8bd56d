//! The way from a run to Python: a queue, and a pipe that becomes readable when it has mail.

use std::io::{PipeReader, PipeWriter, Write};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use depute::Event;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::oneshot;

use crate::lock;
use crate::run::Stopped;

tokio::task_local! {
    /// A run's tools, hooks and models are all polled by its one task.
    pub(crate) static LINE: Line;
}

pub(crate) enum Letter {
    /// An unclosed JSON array, which grows until Python takes it.
    Events(Vec<u8>),
    Question(Question),
    /// The question with this id no longer needs an answer.
    Withdrawn(u64),
    Ended(Stopped),
}

struct Inbox {
    letters: Mutex<Vec<(u64, Letter)>>,
    pipe: (PipeReader, PipeWriter),
}

/// Serves the runs of one thread or one event loop.
#[pyclass(frozen)]
pub(crate) struct Mailbox(Arc<Inbox>);

#[pymethods]
impl Mailbox {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(Arc::new(Inbox { letters: Mutex::default(), pipe: std::io::pipe()? })))
    }

    /// Read a byte from this before each `take`.
    fn fileno(&self) -> i32 {
        self.0.pipe.0.as_raw_fd()
    }

    /// All letters so far, each with its job.
    fn take(&self, py: Python) -> PyResult<Vec<(u64, Py<PyAny>)>> {
        let letters = std::mem::take(&mut *lock(&self.0.letters));
        let open = |(job, letter)| {
            let opened = match letter {
                Letter::Events(json) => (String::from_utf8_lossy(&json) + "]").into_py_any(py),
                Letter::Question(question) => question.into_py_any(py),
                Letter::Withdrawn(id) => id.into_py_any(py),
                Letter::Ended(stopped) => stopped.into_py_any(py),
            };
            Ok((job, opened?))
        };
        letters.into_iter().map(open).collect()
    }
}

impl Mailbox {
    pub(crate) fn line(&self, job: u64) -> Line {
        Line { inbox: self.0.clone(), job }
    }
}

/// One run's way to its mailbox.
#[derive(Clone)]
pub(crate) struct Line {
    inbox: Arc<Inbox>,
    job: u64,
}

impl Line {
    pub(crate) fn post(&self, letter: Letter) {
        let mut letters = lock(&self.inbox.letters);
        letters.push((self.job, letter));
        let is_first = letters.len() == 1;
        drop(letters);
        if is_first {
            let _ = (&self.inbox.pipe.1).write(&[0]);
        }
    }

    pub(crate) fn tell(&self, event: &Event) {
        if let Some((job, Letter::Events(json))) = lock(&self.inbox.letters).last_mut()
            && *job == self.job
        {
            json.push(b',');
            let _ = serde_json::to_writer(json, event);
            return;
        }
        let mut json = Vec::with_capacity(128);
        json.push(b'[');
        let _ = serde_json::to_writer(&mut json, event);
        self.post(Letter::Events(json));
    }
}

/// Something for a piece of Python code to answer.
#[pyclass(frozen)]
pub(crate) struct Question {
    #[pyo3(get)]
    id: u64,
    /// Which Python object is asked.
    #[pyo3(get)]
    handler: u64,
    #[pyo3(get)]
    json: String,
    reply: Mutex<Option<oneshot::Sender<Vec<u8>>>>,
}

#[pymethods]
impl Question {
    fn answer(&self, json: &[u8]) {
        lock(&self.reply).take().map(|reply| reply.send(json.into()));
    }

    /// False once the run has been cancelled or the call has timed out.
    fn is_open(&self) -> bool {
        lock(&self.reply).as_ref().is_some_and(|reply| !reply.is_closed())
    }
}

/// Asks a Python object, and waits for its answer.
pub(crate) async fn ask<T: DeserializeOwned>(
    handler: u64,
    about: impl Serialize,
) -> Result<T, String> {
    struct Withdrawal(Option<(Line, u64)>);

    impl Drop for Withdrawal {
        fn drop(&mut self) {
            self.0.iter().for_each(|(line, id)| line.post(Letter::Withdrawn(*id)));
        }
    }
    static QUESTIONS: AtomicU64 = AtomicU64::new(0);

    let line = LINE.try_with(Line::clone).map_err(|error| error.to_string())?;
    let json = serde_json::to_string(&about).map_err(|error| error.to_string())?;
    let (id, (reply, answer)) = (QUESTIONS.fetch_add(1, Ordering::Relaxed), oneshot::channel());
    line.post(Letter::Question(Question { id, handler, json, reply: Mutex::new(Some(reply)) }));
    let mut withdrawal = Withdrawal(Some((line, id)));
    let answer = answer.await;
    withdrawal.0 = None;
    serde_json::from_slice(&answer.map_err(|_| "Python gave no answer")?)
        .map_err(|error| error.to_string())
}
