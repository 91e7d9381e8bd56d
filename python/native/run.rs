//! Starting runs, and how they end.

use std::collections::HashMap;
use std::sync::{Mutex, mpsc};

use depute::{CallId, Error, Event, Input, MemoryJournal, Outcome, Run, Schema};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;

use crate::agent::Agent;
use crate::callbacks::Hook;
use crate::mailbox::{LINE, Letter, Line, Mailbox};
use crate::messages::{Blocks, Returned, export, import};
use crate::settings::{Layer, apply};
use crate::{Maybe, lock, mistake, read, runtime};

#[pyclass(frozen)]
pub(crate) struct Session(depute::Session);

#[pymethods]
impl Session {
    #[new]
    fn new(window: Option<usize>, text_only: bool) -> Self {
        let session = depute::Session::new().maybe(window, depute::Session::window);
        Self(if text_only { session.text_only() } else { session })
    }

    /// How many messages it holds.
    fn size(&self) -> usize {
        self.0.messages().len()
    }

    /// The messages from `start` on, as JSON.
    fn messages(&self, start: usize) -> PyResult<String> {
        serde_json::to_string(export(&self.0.messages()).get(start..).unwrap_or_default())
            .map_err(mistake)
    }

    fn set_messages(&self, json: &[u8]) -> PyResult<()> {
        self.0.set_messages(import(&read::<Vec<_>>(json)?).map_err(mistake)?).map_err(mistake)
    }
}

#[pyclass(frozen)]
#[derive(Default)]
pub(crate) struct Journal(MemoryJournal);

#[pymethods]
impl Journal {
    #[new]
    fn new() -> Self {
        Self::default()
    }
}

/// How a run ended.
#[pyclass(frozen)]
pub(crate) struct Stopped(Result<Outcome, Error>);

#[pymethods]
impl Stopped {
    /// The last event, with what else an exception holds.
    fn json(&self) -> PyResult<String> {
        #[derive(Serialize)]
        struct Ending<'a> {
            #[serde(flatten)]
            event: Event,
            #[serde(flatten)]
            details: Option<Details<'a>>,
        }
        #[derive(Serialize)]
        struct Details<'a> {
            status: Option<u16>,
            partial_text: &'a str,
            unfinished: &'a [depute::Call],
        }
        let event = match self.0.clone() {
            Ok(Outcome::Done(done)) => Event::Done(done),
            Ok(Outcome::Paused(paused)) => Event::Paused(paused),
            Err(error) => Event::Failed(error),
        };
        let details = self.0.as_ref().err().map(|error| Details {
            status: error.status(),
            partial_text: error.partial_text(),
            unfinished: error.unfinished_calls(),
        });
        serde_json::to_string(&Ending { event, details }).map_err(mistake)
    }

    /// What a finished run added to the conversation, as JSON.
    fn messages(&self) -> PyResult<String> {
        let messages = if let Ok(Outcome::Done(done)) = &self.0 { &done.messages[..] } else { &[] };
        serde_json::to_string(&export(messages)).map_err(mistake)
    }
}

#[derive(Deserialize)]
struct RunSpec {
    prompt: Option<Blocks>,
    context: Option<String>,
    /// A list of Chat Completions messages, in place of a prompt.
    messages: Option<Value>,
    /// The id of a run in the journal, in place of either.
    run: Option<String>,
    mode: Option<String>,
    max_turns: Option<u32>,
    skip_planning_if_no_tools: Option<bool>,
    output: Option<Value>,
    whole_replies: Option<bool>,
    approve: Option<Vec<CallId>>,
    deny: Option<HashMap<CallId, String>>,
    results: Option<HashMap<CallId, Returned>>,
}

impl RunSpec {
    fn begin(&self, agent: &depute::Agent, journal: Option<&MemoryJournal>) -> PyResult<Run> {
        Ok(match (&self.prompt, &self.messages, self.run.as_ref().zip(journal)) {
            (Some(prompt), ..) => {
                let context = self.context.clone().unwrap_or_default();
                agent.run(Input::task(prompt.content().map_err(mistake)?, context))
            }
            (_, Some(messages), _) => agent.run(Input::from_openai(messages).map_err(mistake)?),
            (.., Some((id, journal))) => agent.resume(journal, id.parse().map_err(mistake)?),
            _ => return Err(mistake("a run needs a prompt")),
        })
    }

    fn adjust(self, run: Run) -> PyResult<Run> {
        let mut run = run
            .maybe(
                self.mode
                    .map(|mode| mode.parse())
                    .transpose()
                    .map_err(|fault: String| mistake(fault))?,
                Run::mode,
            )
            .maybe(self.max_turns, Run::max_turns)
            .maybe(self.skip_planning_if_no_tools, Run::skip_planning_if_no_tools)
            .maybe(self.output.map(Schema::new), Run::output_schema)
            .maybe(self.whole_replies.filter(|on| *on), |run, _| run.whole_replies());
        run = self.approve.iter().flatten().fold(run, Run::approve);
        run = self
            .deny
            .into_iter()
            .flatten()
            .fold(run, |run, (call, reason)| run.deny(&call, reason));
        for (call, result) in self.results.into_iter().flatten() {
            run = run.result(&call, result.into_result().map_err(mistake)?);
        }
        Ok(run)
    }
}

#[derive(FromPyObject)]
pub(crate) enum Origin<'py> {
    Agent(PyRef<'py, Agent>),
    Stopped(PyRef<'py, Stopped>),
}

/// What a run takes that JSON cannot hold.
#[derive(FromPyObject)]
pub(crate) struct Attachments<'py>(
    Layer<'py>,
    Vec<PyRef<'py, Hook>>,
    Option<PyRef<'py, Session>>,
    Option<PyRef<'py, Journal>>,
);

/// Starts a run whose letters go to `mailbox` under the number `job`.
#[pyfunction]
pub(crate) fn start(
    origin: Origin,
    spec: &[u8],
    with: Attachments,
    mailbox: &Mailbox,
    job: u64,
    streams: bool,
) -> PyResult<Job> {
    let (spec, Attachments(layer, hooks, session, journal)) = (read::<RunSpec>(spec)?, with);
    let run = match &origin {
        Origin::Agent(agent) => spec.begin(&agent.0, journal.as_ref().map(|journal| &journal.0))?,
        Origin::Stopped(stopped) => match &stopped.0 {
            Ok(Outcome::Paused(paused)) => Some(paused.resume()),
            Ok(Outcome::Done(_)) => None,
            Err(error) => error.resume(),
        }
        .ok_or_else(|| mistake("the run never started, so there is nothing to resume"))?,
    };
    let run = apply(
        spec.adjust(run)?,
        layer,
        [Run::settings, Run::planning, Run::tool_calling, Run::final_response],
    )
    .maybe(session, |run, session| run.session(&session.0))
    .maybe(journal, |run, journal| run.journal(&journal.0));
    let ((cancel, cancelled), (ending, ended)) = (oneshot::channel(), mpsc::sync_channel(0));
    let run = hooks.iter().fold(run, |run, hook| run.hook(Hook::clone(hook))).cancel_on(cancelled);
    let line = mailbox.line(job);
    runtime::spawn(LINE.scope(line.clone(), async move {
        let ended = if streams { relay(run, &line).await } else { Some(run.await) };
        ended.into_iter().for_each(|ended| line.post(Letter::Ended(Stopped(ended))));
        drop(ending);
    }))?;
    Ok(Job { process: std::process::id(), link: Mutex::new(Some((cancel, ended))) })
}

async fn relay(run: Run, line: &Line) -> Option<Result<Outcome, Error>> {
    let mut events = run.stream();
    loop {
        match events.next().await? {
            Event::Done(done) => return Some(Ok(Outcome::Done(done))),
            Event::Paused(paused) => return Some(Ok(Outcome::Paused(paused))),
            Event::Failed(error) => return Some(Err(error)),
            event => line.tell(&event),
        }
    }
}

/// A run in flight. Dropping it cancels the run.
#[pyclass(frozen)]
pub(crate) struct Job {
    process: u32,
    link: Mutex<Option<(oneshot::Sender<()>, mpsc::Receiver<()>)>>,
}

#[pymethods]
impl Job {
    /// Returns once the run has stopped, so that its session is up to date.
    fn cancel(&self) {
        if let Some((cancel, ended)) =
            lock(&self.link).take().filter(|_| self.process == std::process::id())
        {
            drop(cancel);
            let _ = ended.recv_timeout(runtime::GRACE);
        }
    }
}
