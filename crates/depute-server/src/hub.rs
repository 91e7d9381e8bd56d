//! The runs in flight. Each is a task of its own, which no client can hold up for long.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::request::Parts;
use depute::{
    Agent, Error, ErrorKind, Event, Events, Failure, Journal, Query, Recording, Run, RunId,
    RunInfo, Workers,
};
use depute_core::suggest;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::chat::Unanswered;
use crate::problem::Problem;
use crate::{Preparation, Server, mistake};

/// Under the 10 seconds after which Docker kills.
const GRACE: Duration = Duration::from_secs(8);
/// How long a client may take to send a body, or leave its events unread.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const QUEUED_EVENTS: usize = 64;

pub(crate) type Shared = State<Arc<Hub>>;
type TeamOf = dyn Fn(&Recording) -> Result<Agent, Error> + Send + Sync;

pub(crate) enum Team {
    Given(Agent),
    Recorded(Arc<TeamOf>),
}

pub(crate) struct Hub {
    pub(crate) journal: Arc<dyn Journal>,
    workers: Option<Arc<dyn Workers>>,
    /// The lead first.
    pub(crate) agents: Vec<Agent>,
    pub(crate) unanswered: Unanswered,
    team: Team,
    prepare: Box<Preparation>,
    runs: Arc<Semaphore>,
    followers: Arc<Semaphore>,
    cancels: Mutex<HashMap<RunId, Vec<CancellationToken>>>,
    tasks: TaskTracker,
    stopping: CancellationToken,
    stopped: CancellationToken,
}

/// The right to start one run.
pub(crate) struct Ticket {
    slot: OwnedSemaphorePermit,
    request: Parts,
}

impl Ticket {
    pub(crate) fn into_request(self) -> Parts {
        self.request
    }
}

/// A run that has started. Dropping this cancels it.
pub(crate) struct Launched {
    pub(crate) id: RunId,
    pub(crate) events: mpsc::Receiver<Event>,
    guard: DropGuard,
}

impl Launched {
    /// Lets it go on with nobody listening.
    pub(crate) fn detach(self) -> RunId {
        self.guard.disarm();
        self.id
    }
}

impl Hub {
    pub(crate) fn new(server: Server) -> Result<Arc<Self>, Error> {
        let Server { team, journal, workers, prepare, max_runs, is_chat_only, .. } = server;
        if max_runs == 0 {
            return Err(mistake("the most runs in flight must be at least 1"));
        }
        let mut agents = Vec::new();
        if let Team::Given(lead) = &team {
            agents.push(lead.clone());
            agents.extend(lead.open_teammates().into_iter().filter(|_| !is_chat_only));
        }
        let slots = || Arc::new(Semaphore::new(max_runs.min(Semaphore::MAX_PERMITS)));
        let (unanswered, cancels, tasks, stopping, stopped) = Default::default();
        let (runs, followers) = (slots(), slots());
        Ok(Arc::new(Self {
            journal,
            workers,
            agents,
            unanswered,
            team,
            prepare,
            runs,
            followers,
            cancels,
            tasks,
            stopping,
            stopped,
        }))
    }

    /// The agent of this name, or the lead.
    pub(crate) fn agent(&self, name: Option<&str>) -> Result<&Agent, Problem> {
        let found = self.agents.iter().find(|agent| name.is_none_or(|name| agent.name() == name));
        found.ok_or_else(|| {
            let message = match name.filter(|_| !self.agents.is_empty()) {
                Some(name) => {
                    let fix = suggest(name, self.agents.iter().map(Agent::name));
                    format!("this server offers no agent `{name:.100}`; {fix}")
                }
                None => "this server only shows a journal; `depute serve` starts runs".into(),
            };
            Problem::new(StatusCode::NOT_FOUND, message).code("model_not_found")
        })
    }

    /// A query for the runs that it shows. Other teams share the default journal.
    pub(crate) fn query(&self) -> Query {
        let mut query = Query::new();
        if let Team::Given(lead) = &self.team {
            query.agents = Some(lead.team_names().into_iter().map(Into::into).collect());
        }
        query
    }

    pub(crate) async fn info(&self, run: RunId) -> Result<RunInfo, Problem> {
        self.journal.runs(&self.query().run(run)).await?.pop().ok_or_else(|| no_run(run))
    }

    pub(crate) async fn recording(&self, run: RunId) -> Result<Recording, Problem> {
        match self.journal.load(run).await? {
            log if log.is_empty() => Err(no_run(run)),
            log => Some(Recording::new(log)?)
                .filter(|r| self.query().matches(r.info()))
                .ok_or_else(|| no_run(run)),
        }
    }

    /// The team with which a stored run goes on.
    pub(crate) async fn team_of(&self, recording: &Recording) -> Result<Agent, Error> {
        let lead = match &self.team {
            Team::Given(lead) => lead,
            Team::Recorded(find) => {
                let (find, recording) = (find.clone(), recording.clone());
                let found = tokio::task::spawn_blocking(move || find(&recording)).await;
                return found.map_err(|error| mistake(error.to_string()))?;
            }
        };
        // Teams share the default journal, and their agents may share names.
        let file = |source: &depute::log::Source| std::fs::canonicalize(&source.file).ok();
        match recording.source().and_then(file).zip(lead.source().as_deref().and_then(file)) {
            Some((theirs, ours)) if theirs != ours => Err(mistake(format!(
                "this run is of another team, {}; use `depute view` or `depute resume`",
                theirs.display()
            ))),
            _ => Ok(lead.teammate(&recording.info().agent).unwrap_or_else(|| lead.clone())),
        }
    }

    pub(crate) fn check_serving(&self) -> Result<(), Problem> {
        match self.stopping.is_cancelled() {
            true => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")),
            false => Ok(()),
        }
    }

    pub(crate) fn ticket(&self, request: Parts) -> Result<Ticket, Problem> {
        self.check_serving()?;
        Ok(Ticket { slot: take_slot(&self.runs, "runs in flight")?, request })
    }

    pub(crate) fn follower_slot(&self) -> Result<OwnedSemaphorePermit, Problem> {
        take_slot(&self.followers, "followers")
    }

    /// Returns once the journal has the run, or the answers that resume it.
    pub(crate) async fn launch(
        self: &Arc<Self>,
        run: Run,
        ticket: Ticket,
    ) -> Result<Launched, Error> {
        let (cancel, run) = (self.stopped.child_token(), self.workers.iter().fold(run, Run::on));
        let run = (self.prepare)(run.journal(&self.journal), &ticket.request)
            .stop_on(self.stopping.clone().cancelled_owned())
            .cancel_on(cancel.clone().cancelled_owned());
        let (listener, mut events) = mpsc::channel(QUEUED_EVENTS);
        let guard = cancel.clone().drop_guard();
        self.tasks.spawn(self.clone().drive(run.stream(), listener, cancel, ticket.slot));
        match events.recv().await {
            Some(Event::Started { run }) => Ok(Launched { id: run, events, guard }),
            Some(Event::Failed(error)) => Err(error),
            _ => Err(mistake("the run did not start")),
        }
    }

    async fn drive(
        self: Arc<Self>,
        mut events: Events,
        listener: mpsc::Sender<Event>,
        cancel: CancellationToken,
        slot: OwnedSemaphorePermit,
    ) {
        let (mut started, mut listener, mut slot) = (None, Some(listener), Some(slot));
        while let Some(event) = events.next().await {
            match event {
                Event::Started { run } => {
                    // Resuming a run that is paused or done starts nothing, and may overlap.
                    self.cancels().entry(run).or_default().push(cancel.clone());
                    started = Some(run);
                }
                // A client that has its answer must find the slot free.
                Event::Done(_) | Event::Paused(_) | Event::Failed(_) => drop(slot.take()),
                _ => {}
            }
            let Some(open) = &listener else { continue };
            let is_stalled = match open.try_send(event) {
                Ok(()) => continue,
                Err(mpsc::error::TrySendError::Closed(_)) => false,
                Err(mpsc::error::TrySendError::Full(event)) => {
                    match cancel.run_until_cancelled(open.send_timeout(event, PATIENCE)).await {
                        Some(Ok(())) => continue,
                        unsent => {
                            matches!(unsent, Some(Err(mpsc::error::SendTimeoutError::Timeout(_))))
                        }
                    }
                }
            };
            listener = None;
            if is_stalled {
                cancel.cancel();
            }
        }
        let mut cancels = self.cancels();
        if let Some(Entry::Occupied(mut drivers)) = started.map(|run| cancels.entry(run)) {
            drivers.get_mut().retain(|other| *other != cancel);
            if drivers.get().is_empty() {
                drivers.remove();
            }
        }
    }

    /// Whether this server, or its workers, had it.
    pub(crate) async fn cancel(&self, run: RunId) -> Result<bool, Failure> {
        match &self.workers {
            Some(workers) => {
                workers
                    .revoke(run, Failure::new(ErrorKind::Cancelled, "the run was cancelled"))
                    .await
            }
            None => Ok(self
                .cancels()
                .get(&run)
                .map(|all| all.iter().for_each(CancellationToken::cancel))
                .is_some()),
        }
    }

    fn cancels(&self) -> MutexGuard<'_, HashMap<RunId, Vec<CancellationToken>>> {
        self.cancels.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        let _ = timeout(GRACE, self.tasks.wait()).await;
        self.stopped.cancel();
        self.tasks.wait().await;
    }
}

fn no_run(run: RunId) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("the journal has no run {run}"))
}

fn take_slot(slots: &Arc<Semaphore>, what: &str) -> Result<OwnedSemaphorePermit, Problem> {
    slots.clone().try_acquire_owned().map_err(|_| {
        let message = format!("the server has its most {what}; try again, or raise --max-runs");
        Problem::new(StatusCode::TOO_MANY_REQUESTS, message).code("rate_limit_exceeded")
    })
}
