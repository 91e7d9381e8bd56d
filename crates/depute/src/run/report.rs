//! What the caller is told: events from records, and the outcome from the final state.

use std::sync::Arc;

use depute_core::log::{Record, Stop};
use depute_core::machine::Invocation;

use super::Resumer;
use super::driver::Driver;
use crate::error::Stopped;
use crate::{
    AgentPath, Call, CallId, Done, Error, Event, Failure, FrameId, MemoryJournal, Outcome, Paused,
    RunInfo, Stage, Waiting,
};

impl Driver {
    /// Reports on a record that ends a call, while the machine still knows the call.
    pub(super) fn report_before(&mut self, record: &Record) -> Result<(), Failure> {
        if let (Some(_), Record::CallFinished { call, result }) = (&self.outbox, record)
            && let Some(Call { agent, id, name, .. }) = self.call(*call)?
        {
            let (content, is_error) = (result.content.clone(), result.is_error);
            self.news.push(Event::ToolResult { agent, id, name, content, is_error });
        }
        Ok(())
    }

    /// Reports on a record that has been applied.
    pub(super) fn report_after(&mut self, record: &Record) -> Result<(), Failure> {
        if self.outbox.is_none() {
            return Ok(());
        }
        match record {
            Record::Replied { frame, stage, reply } => {
                let agent = self.path(*frame)?;
                self.news.push(Event::ModelReply { agent: agent.clone(), usage: reply.usage });
                if !stage.speaks() && !reply.text.trim().is_empty() {
                    let text = reply.text.clone();
                    self.news.push(match stage {
                        Stage::Summary => Event::Summary { agent, text },
                        _ => Event::Plan { agent, text },
                    });
                }
                let calls = self.open_calls(*frame)?;
                self.news.extend(calls.into_iter().map(Event::ToolCall));
            }
            Record::Corrected { frame, .. } => {
                let agent = self.path(*frame)?;
                self.news.push(Event::TextReset { agent });
            }
            Record::ToolStarted { call, .. } | Record::Delegated { call, .. } => {
                let started = self.call(*call)?.map(Event::ToolStarted);
                self.news.extend(started);
                if let Record::Delegated { task, .. } = record {
                    let agent = self.path(FrameId(self.machine.frames().len() as u32 - 1))?;
                    self.news.push(Event::Delegated { agent, id: *call, task: task.clone() });
                }
            }
            Record::HandedOff { call, agent: to } => {
                let agent = self.path(call.frame)?;
                self.news.push(Event::Handoff { agent, to: to.to_string() });
            }
            _ => {}
        }
        Ok(())
    }

    /// How the run ended. `trouble` is whatever stopped the driver itself.
    pub(super) fn outcome(mut self, trouble: Option<Failure>) -> Result<Outcome, Error> {
        let (id, usage) = (self.machine.start().run, self.machine.usage());
        let failure = match (trouble, self.machine.answer(), self.machine.stop()) {
            (Some(trouble), ..) => trouble,
            (None, Some(answer), _) => {
                let agent = self.machine.frame(FrameId::ROOT).agent.to_string();
                let (text, messages) = (answer.into(), self.machine.exchange());
                let usage_by_agent = self.machine.usage_by_agent();
                return Ok(Outcome::Done(Done {
                    id,
                    text,
                    usage,
                    usage_by_agent,
                    agent,
                    messages,
                }));
            }
            (None, None, Some(Stop::Failed(failure))) => failure.clone(),
            (None, None, _) => {
                let (waiting, settled) =
                    (self.waiting()?, self.machine.settle(self.machine.exchange()));
                let resumer = Box::new(self.resumer());
                return Ok(Outcome::Paused(Paused { id, usage, waiting, settled, resumer }));
            }
        };
        let unfinished = self.open_calls(FrameId::ROOT).unwrap_or_default();
        Err(Error::of_run(failure, Stopped { resumer: self.resumer(), usage, unfinished }))
    }

    /// A run with no journal gets one of its own, so that its approvals are single-use too.
    fn resumer(&mut self) -> Resumer {
        let (id, mut options) = (self.machine.start().run, self.options.clone());
        // A replay is a copy, in which an approval could be used a second time.
        if options.journal.is_none() && !options.is_replay {
            let (info, log) =
                (RunInfo::new(&self.machine, &self.unstored), std::mem::take(&mut self.unstored));
            options.journal = Some(Arc::new(MemoryJournal::holding(info, log)));
        }
        Resumer { id, agent: self.agent.clone(), options }
    }

    fn waiting(&mut self) -> Result<Vec<Waiting>, Failure> {
        let held: Vec<_> = self.machine.waiting().collect();
        let describe = |(call, reason): (Invocation, _)| {
            let agent = self.path(call.id.frame)?;
            Ok(Waiting::new(&self.machine, agent, call, reason))
        };
        held.into_iter().map(describe).collect()
    }

    fn open_calls(&mut self, frame: FrameId) -> Result<Vec<Call>, Failure> {
        let agent = self.path(frame)?;
        Ok(self.machine.open_calls(frame).map(|(call, _)| describe(agent.clone(), call)).collect())
    }

    fn call(&mut self, id: CallId) -> Result<Option<Call>, Failure> {
        let agent = self.path(id.frame)?;
        Ok(self.machine.open_call(id).map(|call| describe(agent, call)))
    }

    fn path(&mut self, frame: FrameId) -> Result<AgentPath, Failure> {
        Ok(self.seat(frame)?.path.clone())
    }
}

fn describe(agent: AgentPath, call: Invocation) -> Call {
    Call { agent, id: call.id, name: call.name().into(), arguments: call.arguments }
}
