//! The one driver. It steps the machine, stores the log, and performs what is due.

use std::future::{poll_fn, ready};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use depute_core::log::{Briefing, Entry, Record, Stop};
use depute_core::machine::{Effect, Machine, Step};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tracing::Instrument;

use super::effects::{Ask, Landing, Scene};
use super::flight::Flight;
use super::keeper::Keeper;
use super::seat::{Seat, Seats};
use super::spans::Spans;
use super::{Options, Origin, Outbox, Run, Workers, narrate};
use crate::recording::load;
use crate::{
    Agent, Context, Error, ErrorKind, Event, Failure, FrameId, Live, Outcome, Recording, Request,
    RunInfo, Stage, now,
};

pub(super) struct Driver {
    pub(super) agent: Agent,
    pub(super) options: Options,
    /// Both as they were given, if the log's start has added to them.
    pub(super) given: Option<Box<(Agent, Options)>>,
    pub(super) machine: Machine,
    /// The entries that no journal holds yet. With no journal, that is the whole log.
    pub(super) unstored: Vec<Entry>,
    pub(super) keeper: Option<Box<Keeper>>,
    started_at: u64,
    /// For how many milliseconds earlier drivers worked on the run.
    pub(super) worked: u64,
    pub(super) seats: Seats,
    pub(super) outbox: Option<Outbox>,
    spans: Option<Box<Spans>>,
    /// Once this completes, nothing new is begun.
    pub(super) stop: Option<Interruption>,
    is_stopping: bool,
    /// Events wait here until the records behind them are stored.
    pub(super) news: Vec<Event>,
    /// Whether a tool may have acted, in which case even a failed run leaves a trace in its session.
    pub(super) has_acted: bool,
}

/// Completes when a run must stop, with the reason.
pub(super) type Interruption = BoxFuture<'static, Failure>;

pub(super) fn drive(
    run: Run,
    outbox: Option<Outbox>,
) -> BoxFuture<'static, Result<Outcome, Error>> {
    // Boxed apart, so that its memory is free while the run is in flight.
    let setting_up = set_up(run, outbox).boxed();
    Box::pin(async move {
        let (mut driver, job) = setting_up.await?;
        let ended = match job {
            Job::Drive(interruptions) => driver.run(interruptions).await,
            Job::Replay(recording) => driver.replay(recording.entries()).boxed().await,
            Job::HandOver(workers, cancel) => driver.hand_over(&*workers, cancel).boxed().await,
        };
        driver.outcome(ended.err())
    })
}

enum Job {
    Drive([Option<Interruption>; 2]),
    Replay(Recording),
    HandOver(Arc<dyn Workers>, Option<Interruption>),
}

async fn set_up(run: Run, outbox: Option<Outbox>) -> Result<(Box<Driver>, Job), Error> {
    let Run { agent, mut options, origin, mode, output, answers, cancel, stop } = run;
    if let Some(layer) = &options.overrides {
        layer.check().map_err(|fault| Error::setup(format!("the run's settings: {fault}")))?;
    }
    options.budget.iter().try_for_each(|budget| budget.check()).map_err(Error::setup)?;
    if !answers.is_empty() && !matches!(origin, Origin::Log(_)) {
        return Err(Error::setup("a new run has no calls to answer; resume the paused one"));
    }
    if (mode.is_some() || output.is_some()) && !matches!(origin, Origin::Input(_)) {
        return Err(Error::setup(
            "a run that goes on from a log keeps its mode and its output schema",
        ));
    }
    let is_replay = matches!(origin, Origin::Replay(_));
    match options.workers.clone().filter(|_| !is_replay) {
        Some(workers) => options.prepare_for(&*workers)?,
        None if is_replay => {}
        None => agent.preflight(options.overrides.as_deref(), &options.deps)?,
    }
    let mut recording = None;
    let mut driver = match origin {
        Origin::Input(input) => {
            Driver::start(agent, options, input, mode.unwrap_or_default(), output).await?
        }
        Origin::Log(id) => Driver::resume(agent, options, id, answers).boxed().await?,
        Origin::Fork(fork) => Driver::fork(agent, options, &fork)?,
        Origin::Replay(replayed) => {
            (options.journal, options.session, options.is_replay) = (None, None, true);
            let start = &recording.insert(replayed).entries()[..1];
            Driver::new(agent, options, load(start)?, start, 0)?
        }
    };
    if outbox.is_some() {
        driver.news.push(Event::Started { run: driver.machine.start().run });
    }
    (driver.outbox, driver.stop) = (outbox, stop);
    let job = match (recording, driver.options.workers.clone()) {
        (Some(recording), _) => Job::Replay(recording),
        (None, Some(workers)) => Job::HandOver(workers, cancel),
        (None, None) => {
            driver.spans = Spans::start(&driver.machine);
            Job::Drive([cancel, driver.apply_budget()?])
        }
    };
    Ok((Box::new(driver), job))
}

impl Driver {
    /// A driver for the machine that a log folds to. The journal, if any, has `stored` entries of it.
    pub(super) fn new(
        agent: Agent,
        options: Options,
        machine: Machine,
        log: &[Entry],
        stored: usize,
    ) -> Result<Self, Failure> {
        let given = (agent, options);
        let start = machine.start();
        let is_plain = start.tools.is_empty() && start.parameters.is_empty();
        let (given, (agent, options)) = match is_plain {
            true => (None, given),
            false => (Some(Box::new(given.clone())), Self::as_started(given, start)?),
        };
        let keeper = options
            .journal
            .clone()
            .map(|journal| Keeper::new(journal, RunInfo::new(&machine, log), stored).map(Box::new));
        let (keeper, started_at) = (keeper.transpose()?, log.first().map_or(0, |first| first.at));
        let (unstored, worked, seats, outbox, spans, stop, news, has_acted) = Default::default();
        Ok(Self {
            agent,
            options,
            given,
            machine,
            unstored,
            keeper,
            started_at,
            worked,
            seats,
            outbox,
            spans,
            stop,
            is_stopping: false,
            news,
            has_acted,
        })
    }

    /// The machine keeps to all of a budget but its time, for which this returns an alarm.
    fn apply_budget(&mut self) -> Result<Option<Interruption>, Failure> {
        let budget = self.machine.fill_budget(self.agent.budget());
        if budget.needs_prices() {
            self.agent.check_prices(self.options.overrides.as_deref())?;
        }
        Ok(budget.time_limit().map(|limit| {
            let message =
                format!("the budget of {limit:?} is spent; resume the run with a larger budget");
            let spent = Failure::new(ErrorKind::Budget, message);
            match limit.saturating_sub(Duration::from_millis(self.worked)) {
                Duration::ZERO => ready(spent).boxed(),
                left => tokio::time::sleep(left).map(|()| spent).boxed(),
            }
        }))
    }

    async fn run(&mut self, mut interruptions: [Option<Interruption>; 2]) -> Result<(), Failure> {
        let mut poll_interruptions = |cx: &mut std::task::Context| {
            interruptions
                .iter_mut()
                .flatten()
                .map(|reason| reason.poll_unpin(cx))
                .find(Poll::is_ready)
        };
        let (mut flight, mut due) = (Flight::new(), Vec::new());
        // A tool must not be logged as started by a run that is about to stop.
        let mut interrupted = poll_fn(|cx| Poll::Ready(poll_interruptions(cx))).await;
        while interrupted.is_none() {
            self.advance(&mut due)?;
            while let Some(landing) = flight.take_landed() {
                self.land(landing)?;
                self.advance(&mut due)?;
            }
            self.store(&mut flight).await?;
            due.drain(..).for_each(|effect| flight.launch(effect));
            let next = poll_fn(|cx| {
                interrupted = poll_interruptions(cx);
                if interrupted.is_some() { Poll::Ready(None) } else { flight.poll_next(cx) }
            });
            let Some(landing) = next.await else { break };
            self.land(landing)?;
        }
        while let Some(landing) = flight.take_landed() {
            self.land(landing)?;
        }
        drop(flight);
        let is_left = self.is_stopping && interrupted.is_none();
        if let Some(reason) = self.machine.halt().filter(|_| is_left).cloned() {
            return self.store(&mut Flight::new()).await.and(Err(reason));
        }
        if let Some(record) = self.machine.conclusion() {
            self.commit(match interrupted {
                Some(Poll::Ready(reason)) => Record::Stopped(Stop::Failed(reason)),
                _ => record,
            })?;
        }
        self.store(&mut Flight::new()).await
    }

    /// Makes every decision that is due.
    fn advance(&mut self, due: &mut Vec<BoxFuture<'static, Landing>>) -> Result<(), Failure> {
        let mut stop = self.stop.as_mut().and_then(FutureExt::now_or_never);
        if let Some(reason) = stop.clone() {
            self.stop = Some(ready(reason).boxed());
        }
        while let Some(id) = self.machine.next_ready() {
            while !self.machine.frame(id).is_closed() {
                let seat = self.seats.get(id, &self.machine, &self.agent, &self.options)?;
                match self.machine.step(id, &seat.role) {
                    Step::Effect(_) | Step::Record(Record::ToolStarted { .. })
                        if let Some(reason) = stop.take() =>
                    {
                        self.machine.halt_for(reason);
                        self.is_stopping = true;
                        break;
                    }
                    Step::Record(record) => self.commit(record)?,
                    Step::Effect(effect) => due.push(self.perform(id, effect)?),
                    Step::Idle => break,
                }
            }
        }
        Ok(())
    }

    pub(super) fn perform(
        &mut self,
        id: FrameId,
        effect: Effect,
    ) -> Result<BoxFuture<'static, Landing>, Failure> {
        if let Effect::Ask(stage) = effect {
            self.log_briefing(id, stage)?;
        }
        let seat = self.seats.get(id, &self.machine, &self.agent, &self.options)?;
        let frame = self.machine.frame(id);
        let (run, agent, deps) =
            (self.machine.start().run, seat.path.clone(), self.options.deps.clone());
        let hooks = seat.hooks.clone();
        let stage = if let Effect::Ask(stage) = effect { Some(stage) } else { None };
        let scene =
            |turn, call| Scene { context: Context { run, agent, turn, call, stage, deps }, hooks };
        let mut span = None;
        let work = match effect {
            Effect::Ask(stage) => {
                let turn = frame.replies + 1;
                if self.outbox.is_some() {
                    self.news.push(Event::ModelCall { agent: seat.path.clone(), stage, turn });
                }
                let model = seat.model(stage);
                let (debug, outbox) = (seat.profile.debugs(stage), self.outbox.clone());
                let thread = seat.thread(stage, &self.machine, self.started_at);
                let messages = match stage {
                    Stage::Summary => frame.to_summarise().into(),
                    _ => frame.history.clone(),
                };
                let mut request = Request::new(thread.brief.clone(), messages);
                request.stream = outbox.is_some() && !self.options.whole_replies;
                let live = Live::new(std::mem::take(&mut thread.encoder));
                span =
                    self.spans.as_mut().map(|s| s.ask(&self.machine, id, stage, &model, &request));
                scene(turn, None).ask(Ask { stage, model, request, live, outbox, debug }).boxed()
            }
            Effect::Screen(call) => {
                scene(frame.replies, Some(call.id)).screen(seat.tool(call.name())?, call).boxed()
            }
            Effect::Review(call, result) => {
                scene(frame.replies, Some(call.id)).review(call, result).boxed()
            }
            Effect::Run(call) => {
                span = self.spans.as_mut().map(|spans| spans.call(&self.machine, call.id));
                scene(frame.replies, Some(call.id)).run(seat.tool(call.name())?, call).boxed()
            }
        };
        Ok(span.into_iter().fold(work, |work, span| work.instrument(span).boxed()))
    }

    /// Logs what a stage's model is told, the first time that this driver asks it in a frame.
    fn log_briefing(&mut self, frame: FrameId, stage: Stage) -> Result<(), Failure> {
        let Some(keeper) = &mut self.keeper else { return Ok(()) };
        let seat = self.seats.get(frame, &self.machine, &self.agent, &self.options)?;
        if seat.has_asked(stage) {
            return Ok(());
        }
        let with_tools = stage != Stage::Summary && keeper.briefed.insert(seat.member.name.clone());
        let briefing = self.briefing(frame, stage, with_tools)?.into();
        self.commit(Record::Briefed { frame, stage, briefing })
    }

    pub(super) fn briefing(
        &mut self,
        frame: FrameId,
        stage: Stage,
        with_tools: bool,
    ) -> Result<Briefing, Failure> {
        let seat = self.seats.get(frame, &self.machine, &self.agent, &self.options)?;
        Ok(seat.briefing(stage, &self.machine, self.started_at, with_tools))
    }

    fn land(&mut self, Landing { record, encoder }: Landing) -> Result<(), Failure> {
        if let (Some((stage, encoder)), Record::Replied { frame, .. }) = (encoder, &record) {
            let seat = self.seats.get(*frame, &self.machine, &self.agent, &self.options)?;
            seat.thread(stage, &self.machine, self.started_at).encoder = encoder;
        }
        self.commit(record)
    }

    pub(super) fn commit(&mut self, record: Record) -> Result<(), Failure> {
        if let (Record::CallFinished { call, result }, false) = (&record, self.options.is_replay) {
            let bytes = self.seat(call.frame)?.max_result_bytes();
            if result.content.text().len() > bytes {
                self.commit(Record::Clipped { call: *call, bytes })?;
            }
        }
        if let Some(spans) = &mut self.spans {
            spans.note(&self.machine, &record);
        }
        match self.outbox {
            Some(_) => narrate(&mut self.machine, &record, &mut self.news)?,
            None => self.machine.apply(&record)?,
        }
        self.has_acted |= record.act().is_some();
        if let Record::Closed { frame, .. } = record {
            self.seats.vacate(frame);
        }
        self.unstored.push(Entry { at: now(), record });
        Ok(())
    }

    /// Stores the new records, and then lets the reader of the stream see them.
    pub(super) async fn store(&mut self, flight: &mut Flight<Landing>) -> Result<(), Failure> {
        if let Some(keeper) = self.keeper.as_mut().filter(|_| !self.unstored.is_empty()) {
            flight.alongside(keeper.store(&self.machine, &self.unstored)).boxed().await?;
            self.unstored.clear();
        }
        if let Some(outbox) = &self.outbox {
            self.news.drain(..).for_each(|event| outbox.send(event));
            outbox.drained().await;
        }
        self.news.clear();
        Ok(())
    }

    pub(super) fn seat(&mut self, id: FrameId) -> Result<&mut Seat, Failure> {
        self.seats.get(id, &self.machine, &self.agent, &self.options)
    }
}

/// However a run ends, even by being dropped, its session learns what it did.
impl Drop for Driver {
    fn drop(&mut self) {
        let is_real = self.keeper.as_ref().is_none_or(|keeper| keeper.is_accepted);
        if let Some(session) = self.options.session.as_ref().filter(|_| is_real) {
            session.record(&self.machine, self.has_acted, self.started_at);
        }
    }
}
