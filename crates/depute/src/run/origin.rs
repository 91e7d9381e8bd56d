//! The ways in which a driver comes by its run: anew, from a journal, or as a fork.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use depute_core::conversation;
use depute_core::log::{Answer, Entry, FORMAT, Record, Start, Stop};
use depute_core::machine::Machine;

use super::driver::Driver;
use super::workers::{check_guards, guards_of};
use super::{Options, new_run_id};
use crate::recording::{load, worked};
use crate::{
    Agent, Budget, CallId, ContextMode, ErrorKind, Failure, Fork, FrameId, Input, Mode, Reason,
    RunId, Schema, Settings, now,
};

impl Driver {
    pub(super) async fn start(
        agent: Agent,
        options: Options,
        input: Input,
        mode: Mode,
        output: Option<Schema>,
    ) -> Result<Self, Failure> {
        let Input { messages, instructions, context, tools, parameters } = input;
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
        let at = now();
        let session = match (&options.stored_session, &options.journal) {
            (Some(stored), Some(journal)) => Some(Box::pin(stored.recall(&**journal)).await?),
            _ => options.session.clone(),
        };
        let mut handed_to = session.as_ref().map(|s| s.handed_to(&member.name)).unwrap_or_default();
        handed_to.retain(|name| agent.team().contains_key(name));
        let start = Arc::new(Start {
            format: FORMAT,
            run: new_run_id()?,
            agent: member.name.clone(),
            handed_to,
            earlier: session.map(|session| session.messages()).unwrap_or_default(),
            messages,
            instructions,
            context: context.filter(|_| member.context != ContextMode::None),
            mode,
            output,
            session: options.stored_session.as_ref().map(|stored| stored.name.clone()),
            source: agent.source(),
            tools,
            parameters,
            guards: options.workers.iter().flat_map(|_| guards_of(&agent)).collect(),
        });
        let log = vec![Entry { at, record: Record::Started(start.clone()) }];
        let mut driver = Self::new(agent, options, Machine::new(start), &log, 0)?;
        driver.unstored = log;
        if driver.options.workers.is_some() && driver.agent.budget() != Budget::new() {
            driver.commit(Record::Budgeted(driver.agent.budget().into()))?;
        }
        driver.log_budget()?;
        Ok(driver)
    }

    pub(super) async fn resume(
        agent: Agent,
        options: Options,
        id: RunId,
        answers: Vec<(CallId, Answer)>,
    ) -> Result<Self, Failure> {
        let log = match &options.journal {
            Some(journal) => journal.load(id).await?,
            None => Vec::new(),
        };
        if log.is_empty() {
            return Err(Failure::setup(format!("the journal has no run {id}")));
        }
        let mut driver = Self::take_up(agent, options, &log, log.len())?;
        if !log.iter().any(|entry| matches!(entry.record, Record::Briefed { .. })) {
            check_guards(&driver.machine.start().guards, &driver.agent)?;
        }
        if let Some(session) = &driver.options.stored_session
            && driver.machine.start().session.as_ref() != Some(&session.name)
        {
            return Err(Failure::setup(format!("session `{}` has no run {id}", session.name)));
        }
        let waiting: HashMap<_, _> =
            driver.machine.waiting().map(|held| (held.0.id, held)).collect();
        let (mut answered, mut doubts) = (HashSet::new(), driver.machine.unheld_doubts());
        for (id, answer) in &answers {
            if !answered.insert(id.call()) {
                return Err(Failure::setup(format!("call {id} is answered twice")));
            }
            match (doubts.contains(&id.call()), answer) {
                (true, Answer::Approve) => {
                    let message = format!(
                        "call {id} has started, and may have taken effect; supply its result, \
                         or resume with no answers and approve the id that is then listed"
                    );
                    return Err(Failure::new(ErrorKind::Stale, message));
                }
                (true, _) => continue,
                (false, _) => {}
            }
            let (call, reason) = waiting.get(&id.call()).ok_or_else(|| {
                let message =
                    format!("call {id} is not waiting; it may have been answered already");
                Failure::new(ErrorKind::Stale, message)
            })?;
            if *answer == Answer::Approve {
                driver.check_approval(*id, call, *reason)?;
            }
        }
        let is_paused = driver.machine.stop() == Some(&Stop::Paused);
        let has_news = !answers.is_empty() || driver.options.budget.is_some();
        if driver.machine.answer().is_none() && (!is_paused || has_news) {
            driver.commit(Record::Resumed)?;
            driver.log_budget()?;
        }
        if !doubts.iter().any(|call| answered.contains(call)) {
            doubts.clear();
        }
        for call in doubts {
            driver.commit(Record::Held { call, reason: Reason::InDoubt, terms: None })?;
        }
        for (call, answer) in answers {
            driver.commit(Record::Answered { call: call.call(), answer })?;
        }
        Ok(driver)
    }

    pub(super) fn fork(agent: Agent, options: Options, fork: &Fork) -> Result<Self, Failure> {
        if options.stored_session.is_some() {
            return Err(Failure::setup("a fork cannot join a stored session; give it a journal"));
        }
        let log = fork.log(new_run_id()?, agent.source())?;
        let mut driver = Self::take_up(agent, options, &log, 0)?;
        driver.unstored = log;
        driver.log_budget()?;
        Ok(driver)
    }

    /// Goes on from a log, if today's team has every agent that is at work in it.
    fn take_up(
        agent: Agent,
        options: Options,
        log: &[Entry],
        stored: usize,
    ) -> Result<Self, Failure> {
        let mut driver = Self::new(agent, options, load(log)?, log, stored)?;
        driver.has_acted = log.iter().any(|entry| entry.record.act().is_some());
        let own = log.iter().rposition(|entry| matches!(entry.record, Record::Forked(_)));
        driver.worked = worked(&log[own.unwrap_or(0)..]).last().unwrap_or(0);
        for frame in (0..driver.machine.frames().len() as u32).map(FrameId) {
            if !driver.machine.frame(frame).is_closed() {
                driver.seat(frame).map_err(|failure| failure.within("the team has changed"))?;
            }
        }
        Ok(driver)
    }

    /// The team and the options with what the run's caller added to them.
    pub(super) fn as_started(
        (agent, mut options): (Agent, Options),
        start: &Start,
    ) -> Result<(Agent, Options), Failure> {
        if !start.parameters.is_empty() {
            let given = start.parameters.iter();
            let settings = given.fold(Settings::new(), |all, (n, v)| all.parameter(n, v.clone()));
            let layer = options.overrides.get_or_insert_default();
            layer.set(&settings);
            layer.check().map_err(Failure::setup)?;
        }
        let called = agent.teammate(&start.agent).filter(|_| !start.tools.is_empty());
        let called = called.map(|called| called.with_caller_tools(&start.tools)).transpose()?;
        Ok((called.unwrap_or(agent), options))
    }

    fn log_budget(&mut self) -> Result<(), Failure> {
        self.options.budget.take().map_or(Ok(()), |budget| self.commit(Record::Budgeted(budget)))
    }
}
