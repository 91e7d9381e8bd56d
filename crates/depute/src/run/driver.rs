//! The one driver. It steps the machine, stores the log, and performs what is due.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::SystemTime;

use depute_core::conversation;
use depute_core::log::{Answer, Entry, FORMAT, Record, Start, Stop};
use depute_core::machine::{Effect, Machine, Step};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::effects::{Ask, Landing, Scene};
use super::flight::Flight;
use super::seat::{Seat, Seats};
use super::{Options, Origin, Outbox, Run, new_run_id};
use crate::{
    Agent, CallId, Context, ContextMode, Error, ErrorKind, Event, Failure, FrameId, Input, Live,
    Mode, Model, Outcome, Reason, Request, RunId, Schema, Session, ToolKind,
};

pub(super) struct Driver {
    pub(super) agent: Agent,
    pub(super) options: Options,
    pub(super) machine: Machine,
    /// The entries that no journal holds yet. With no journal, that is the whole log.
    pub(super) unstored: Vec<Entry>,
    stored: usize,
    started_at: u64,
    seats: Seats,
    pub(super) outbox: Option<Outbox>,
    /// Events wait here until the records behind them are stored.
    pub(super) news: Vec<Event>,
    /// Whether a tool may have acted, in which case even a failed run leaves a trace in its session.
    has_acted: bool,
    /// Whether its version of the run is the real one: the journal, if any, has taken it as the writer.
    is_writer: bool,
}

pub(super) async fn drive(run: Run, outbox: Option<Outbox>) -> Result<Outcome, Error> {
    let Run { agent, options, origin, mode, output, answers, cancel } = run;
    if let Some(layer) = &options.overrides {
        layer.check().map_err(|fault| Error::setup(format!("the run's settings: {fault}")))?;
    }
    agent.preflight(options.overrides.as_deref(), &options.deps)?;
    let mut driver = match origin {
        Origin::Input(_) if !answers.is_empty() => {
            return Err(Error::setup("a new run has no calls to answer; resume the paused one"));
        }
        Origin::Input(input) => {
            Driver::start(agent, options, input, mode.unwrap_or_default(), output)?
        }
        Origin::Log(_) if mode.is_some() || output.is_some() => {
            return Err(Error::setup("a resumed run keeps its mode and its output schema"));
        }
        Origin::Log(id) => Driver::resume(agent, options, id, answers).boxed().await?,
    };
    if outbox.is_some() {
        driver.news.push(Event::Started { run: driver.machine.start().run });
    }
    driver.outbox = outbox;
    let ended = driver.run(cancel).await;
    driver.outcome(ended.err())
}

impl Driver {
    fn new(agent: Agent, options: Options, machine: Machine, started_at: u64) -> Self {
        let (unstored, seats, news) = Default::default();
        let (stored, outbox, has_acted, is_writer) = (0, None, false, options.journal.is_none());
        Self {
            agent,
            options,
            machine,
            unstored,
            stored,
            started_at,
            seats,
            outbox,
            news,
            has_acted,
            is_writer,
        }
    }

    fn start(
        agent: Agent,
        options: Options,
        input: Input,
        mode: Mode,
        output: Option<Schema>,
    ) -> Result<Self, Failure> {
        let Input { messages, instructions, context } = input;
        conversation::check(&messages).map_err(Failure::setup)?;
        if let Some(schema) = &output {
            schema
                .compile()
                .map_err(|fault| Failure::setup(format!("the run's output is {fault}")))?;
        }
        let member = agent.member();
        if member.context == ContextMode::Required && context.is_none() {
            let fix = "give it a task with a non-empty context";
            return Err(Failure::setup(format!("agent `{}` requires context; {fix}", member.name)));
        }
        let mut handed_to =
            options.session.as_ref().map(|s| s.handed_to(&member.name)).unwrap_or_default();
        handed_to.retain(|name| agent.team().contains_key(name));
        let start = Arc::new(Start {
            format: FORMAT,
            run: new_run_id()?,
            agent: member.name.clone(),
            handed_to,
            earlier: options.session.as_ref().map(Session::messages).unwrap_or_default(),
            messages,
            instructions,
            context: context.filter(|_| member.context != ContextMode::None),
            mode,
            output,
        });
        let at = now();
        let mut driver = Self::new(agent, options, Machine::new(start.clone()), at);
        driver.unstored.push(Entry { at, record: Record::Started(start) });
        Ok(driver)
    }

    async fn resume(
        agent: Agent,
        options: Options,
        id: RunId,
        answers: Vec<(CallId, Answer)>,
    ) -> Result<Self, Failure> {
        let log = match &options.journal {
            Some(journal) => journal.load(id).await?,
            None => Vec::new(),
        };
        let first =
            log.first().ok_or_else(|| Failure::setup(format!("the journal has no run {id}")))?;
        let machine = Machine::load(log.iter().map(|entry| &entry.record))?;
        let mut driver = Self::new(agent, options, machine, first.at);
        driver.stored = log.len();
        driver.has_acted = log.iter().any(|entry| may_act(&entry.record));
        for frame in (0..driver.machine.frames().len() as u32).map(FrameId) {
            if !driver.machine.frame(frame).is_closed() {
                driver.seat(frame)?;
            }
        }
        for (place, (call, answer)) in answers.iter().enumerate() {
            if answers[..place].iter().any(|(earlier, _)| earlier == call) {
                return Err(Failure::setup(format!("call {call} is answered twice")));
            }
            driver.check_answer(*call, answer)?;
        }
        let is_at_rest =
            driver.machine.answer().is_some() || driver.machine.stop() == Some(&Stop::Paused);
        if !is_at_rest || !answers.is_empty() {
            driver.commit(Record::Resumed)?;
        }
        answers
            .into_iter()
            .try_for_each(|(call, answer)| driver.commit(Record::Answered { call, answer }))?;
        Ok(driver)
    }

    fn check_answer(&mut self, id: CallId, answer: &Answer) -> Result<(), Failure> {
        let Some((call, reason)) = self.machine.waiting().find(|(call, _)| call.id == id) else {
            let message = format!("call {id} is not waiting; it may have been answered already");
            return Err(Failure::new(ErrorKind::Stale, message));
        };
        let tool = self.seat(id.frame)?.role.tools.get(call.name());
        let is_external = tool.is_some_and(|tool| tool.kind == ToolKind::External);
        if *answer == Answer::Approve && reason == Reason::Caller && is_external {
            let name = call.name();
            return Err(Failure::setup(format!(
                "`{name}` is run by the caller; supply the result of {id}"
            )));
        }
        Ok(())
    }

    async fn run(&mut self, mut cancel: Option<BoxFuture<'static, ()>>) -> Result<(), Failure> {
        let (mut flight, mut due) = (Flight::new(), Vec::new());
        loop {
            self.advance(&mut due)?;
            self.store(&mut flight).await?;
            due.drain(..).for_each(|effect| flight.launch(effect));
            let next = poll_fn(|cx| match cancel.as_mut().map(|signal| signal.poll_unpin(cx)) {
                Some(Poll::Ready(())) => Poll::Ready(Err(())),
                _ => flight.poll_next(cx).map(Ok),
            });
            match next.await {
                Ok(Some(landing)) => self.land(landing)?,
                Ok(None) => break,
                Err(()) if self.machine.conclusion().is_none() => break,
                Err(()) => {
                    let cancelled = Failure::new(ErrorKind::Cancelled, "the run was cancelled");
                    self.commit(Record::Stopped(Stop::Failed(cancelled)))?;
                    break;
                }
            }
        }
        drop(flight);
        if let Some(record) = self.machine.conclusion() {
            self.commit(record)?;
        }
        self.store(&mut Flight::new()).await
    }

    /// Makes every decision that is due.
    fn advance(&mut self, due: &mut Vec<BoxFuture<'static, Landing>>) -> Result<(), Failure> {
        while let Some(id) = self.machine.next_ready() {
            while !self.machine.frame(id).is_closed() {
                let seat = self.seats.get(id, &self.machine, &self.agent, &self.options)?;
                match self.machine.step(id, &seat.role) {
                    Step::Record(record) => self.commit(record)?,
                    Step::Effect(effect) => due.push(self.perform(id, effect)?),
                    Step::Idle => break,
                }
            }
        }
        Ok(())
    }

    fn perform(
        &mut self,
        id: FrameId,
        effect: Effect,
    ) -> Result<BoxFuture<'static, Landing>, Failure> {
        let seat = self.seats.get(id, &self.machine, &self.agent, &self.options)?;
        let frame = self.machine.frame(id);
        let (run, agent, deps) =
            (self.machine.start().run, seat.path.clone(), self.options.deps.clone());
        let hooks = seat.hooks.clone();
        let stage = if let Effect::Ask(stage) = effect { Some(stage) } else { None };
        let scene =
            |turn, call| Scene { context: Context { run, agent, turn, call, stage, deps }, hooks };
        Ok(match effect {
            Effect::Ask(stage) => {
                if self.outbox.is_some() {
                    self.news.push(Event::ModelCall { agent: seat.path.clone(), stage });
                }
                let model =
                    seat.profile.settings(stage).model.clone().unwrap_or_else(Model::inherit);
                let (debug, outbox) = (seat.profile.debugs(stage), self.outbox.clone());
                let thread = seat.thread(stage, &self.machine, self.started_at);
                let mut request = Request::new(thread.brief.clone(), frame.history.clone());
                request.stream = outbox.is_some() && !self.options.whole_replies;
                let live = Live::new(std::mem::take(&mut thread.encoder));
                scene(frame.replies + 1, None)
                    .ask(Ask { stage, model, request, live, outbox, debug })
                    .boxed()
            }
            Effect::Screen(call) => {
                scene(frame.replies, Some(call.id)).screen(seat.tool(call.name())?, call).boxed()
            }
            Effect::Review(call, result) => {
                scene(frame.replies, Some(call.id)).review(call, result).boxed()
            }
            Effect::Run(call) => {
                scene(frame.replies, Some(call.id)).run(seat.tool(call.name())?, call).boxed()
            }
        })
    }

    fn land(&mut self, Landing { record, encoder }: Landing) -> Result<(), Failure> {
        if let (Some((stage, encoder)), Record::Replied { frame, .. }) = (encoder, &record) {
            let seat = self.seats.get(*frame, &self.machine, &self.agent, &self.options)?;
            seat.thread(stage, &self.machine, self.started_at).encoder = encoder;
        }
        self.commit(record)
    }

    fn commit(&mut self, record: Record) -> Result<(), Failure> {
        self.report_before(&record)?;
        self.machine.apply(&record)?;
        self.report_after(&record)?;
        self.has_acted |= may_act(&record);
        if let Record::Closed { frame, .. } = record {
            self.seats.vacate(frame);
        }
        self.unstored.push(Entry { at: now(), record });
        Ok(())
    }

    /// Stores the new records, and then lets the reader of the stream see them.
    async fn store(&mut self, flight: &mut Flight<Landing>) -> Result<(), Failure> {
        if let Some(journal) = self.options.journal.as_ref().filter(|_| !self.unstored.is_empty()) {
            let appended = flight
                .alongside(journal.append(self.machine.start().run, self.stored, &self.unstored))
                .await;
            self.is_writer = appended
                .as_ref()
                .map_or_else(|f| self.is_writer && f.kind != ErrorKind::Stale, |()| true);
            appended?;
            self.stored += self.unstored.drain(..).len();
        }
        if let Some(outbox) = &self.outbox {
            self.news.drain(..).for_each(|event| outbox.send(event));
            outbox.drained().await;
        }
        Ok(())
    }

    pub(super) fn seat(&mut self, id: FrameId) -> Result<&mut Seat, Failure> {
        self.seats.get(id, &self.machine, &self.agent, &self.options)
    }
}

/// However a run ends, even by being dropped, its session learns what it did.
impl Drop for Driver {
    fn drop(&mut self) {
        let is_worth_keeping =
            self.is_writer && (self.has_acted || self.machine.answer().is_some());
        if let Some(session) = self.options.session.as_ref().filter(|_| is_worth_keeping) {
            session.record(&self.machine);
        }
    }
}

fn may_act(record: &Record) -> bool {
    matches!(record, Record::ToolStarted { .. } | Record::Held { reason: Reason::Caller, .. })
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_millis() as u64)
}
