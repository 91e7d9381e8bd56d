//! Runs that other processes drive. The caller only stores their start or their answers, and follows.

use std::future::pending;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::FutureExt;
use futures_util::future::select;

use super::Options;
use super::driver::{Driver, Interruption};
use super::flight::Flight;
use crate::log::{Entry, Guard, Record};
use crate::{Agent, Cursor, ErrorKind, Event, Failure, Follower, Journal, RunId};

/// Other processes that drive runs, such as those of the `depute-temporal` crate.
#[async_trait]
pub trait Workers: Send + Sync + 'static {
    /// Their journal. A run that is left running in it is theirs.
    fn journal(&self) -> Arc<dyn Journal>;

    /// Has one of them drive a run that is theirs, until it stops. Asking twice is harmless.
    async fn wake(&self, run: RunId) -> Result<(), Failure>;

    /// Ends a run with this failure and stops its tools, if it is theirs. It says whether it was.
    async fn revoke(&self, run: RunId, failure: Failure) -> Result<bool, Failure>;
}

#[async_trait]
impl<W: Workers + ?Sized> Workers for Arc<W> {
    fn journal(&self) -> Arc<dyn Journal> {
        W::journal(self)
    }

    async fn wake(&self, run: RunId) -> Result<(), Failure> {
        W::wake(self, run).await
    }

    async fn revoke(&self, run: RunId, failure: Failure) -> Result<bool, Failure> {
        W::revoke(self, run, failure).await
    }
}

impl Options {
    /// A guardrail that silently stayed behind would be worse than an error.
    pub(super) fn prepare_for(&mut self, workers: &dyn Workers) -> Result<(), Failure> {
        let local = [
            (!self.deps.is_empty(), "dependencies"),
            (!self.hooks.is_empty(), "hooks"),
            (self.overrides.is_some() || self.skips_planning.is_some(), "overrides"),
            (self.session.is_some(), "session in memory"),
            (self.stored_session.as_ref().is_some_and(|s| s.is_shaped()), "session's window"),
        ];
        if let Some((_, what)) = local.iter().find(|(is_given, _)| *is_given) {
            let fix = "set that up where the workers start";
            return Err(Failure::setup(format!("a run's {what} cannot reach a worker; {fix}")));
        }
        self.journal = Some(workers.journal());
        Ok(())
    }
}

pub(super) fn guards_of(lead: &Agent) -> impl Iterator<Item = Guard> {
    lead.team().values().flat_map(|member| {
        let asking = member.tools.iter().filter(|tool| tool.asks_approval());
        let tools = asking.map(|tool| Some(tool.spec().name.clone()));
        let hooks = (!member.hooks.is_empty()).then_some(None);
        tools.chain(hooks).map(|tool| Guard { agent: member.name.clone(), tool })
    })
}

/// A worker with an older or another team must not do unasked what the caller's team would not.
pub(super) fn check_guards(guards: &[Guard], lead: &Agent) -> Result<(), Failure> {
    guards.iter().try_for_each(|Guard { agent, tool }| {
        let Some(member) = lead.team().get(agent) else { return Ok(()) };
        let is_free = |name| member.tools.iter().any(|t| t.name() == name && !t.asks_approval());
        let lack = match tool.as_deref() {
            Some(name) if is_free(name) => format!("no approval on `{name}`"),
            None if member.hooks.is_empty() => "no hooks".into(),
            _ => return Ok(()),
        };
        let fix = "deploy the same team, or give each its own task queue";
        Err(Failure::setup(format!("unlike the caller's, this `{agent}` has {lack}; {fix}")))
    })
}

impl Driver {
    pub(super) async fn hand_over(
        &mut self,
        workers: &dyn Workers,
        cancel: Option<Interruption>,
    ) -> Result<(), Failure> {
        let run = self.machine.start().run;
        let has_no_news = matches!(self.unstored[..], [Entry { record: Record::Resumed, .. }]);
        // The caller hears of the start only once a worker is sure to come.
        let news = std::mem::take(&mut self.news);
        let was_theirs = match self.store(&mut Flight::new()).await {
            Err(failure) if failure.kind == ErrorKind::Busy && has_no_news => true,
            stored => stored.map(|()| false)?,
        };
        (self.keeper, self.news) = (None, news);
        if self.machine.conclusion().is_none() {
            return self.store(&mut Flight::new()).await;
        }
        let mut follower = Follower::new(&workers.journal(), run).after(Cursor::latest());
        // It listens first, so as to miss no text.
        follower.catch_up().await?;
        let [mut cancel, mut stop] =
            [cancel, self.stop.take()].map(|signal| signal.unwrap_or_else(|| pending().boxed()));
        // One who only follows a run does not end it by leaving.
        if was_theirs {
            let either = select(stop, std::mem::replace(&mut cancel, pending().boxed()));
            stop = either.map(|first| first.factor_first().0).boxed();
        }
        let woken = tokio::select! {
            biased;
            woken = workers.wake(run) => woken,
            reason = &mut cancel => Err(reason),
            reason = &mut stop => Err(reason),
        };
        if let Err(failure) = woken {
            if !was_theirs {
                workers.revoke(run, failure.clone()).await?;
            }
            return Err(failure);
        }
        self.store(&mut Flight::new()).await?;
        let followed = loop {
            tokio::select! {
                biased;
                _ = &mut stop => {
                    break Err(Failure::new(ErrorKind::Cancelled, "the run goes on at a worker"));
                }
                reason = &mut cancel => {
                    cancel = pending().boxed();
                    workers.revoke(run, reason).await?;
                }
                event = follower.next_of_stretch() => match event? {
                    Some(Event::Started { .. }) => {}
                    Some(event) => {
                        self.news.push(event);
                        self.store(&mut Flight::new()).await?;
                    }
                    None => break Ok(()),
                }
            }
        };
        follower.hand_machine_to(&mut self.machine);
        followed?;
        let left = || Failure::new(ErrorKind::Cancelled, "the run was interrupted");
        self.machine.conclusion().map_or(Ok(()), |_| Err(left()))
    }
}
