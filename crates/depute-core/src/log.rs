//! The log: all that is ever stored about a run.
//!
//! It holds decisions as well as results, so loading a run is a fold that needs no agent.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::spec::{History, Mode};
use crate::{
    Arguments, CallId, Failure, FrameId, Message, Reply, RunId, Schema, Stage, ToolResult,
};

/// The version of the log's format.
pub const FORMAT: u32 = 1;

/// A record and when it was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Milliseconds since the Unix epoch.
    pub at: u64,
    /// What happened.
    pub record: Record,
}

/// One thing that happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "each variant's text covers its fields")]
pub enum Record {
    /// The run began. This is always the first record.
    Started(Arc<Start>),
    /// A model replied.
    Replied { frame: FrameId, stage: Stage, reply: Arc<Reply> },
    /// A model call failed for good.
    ModelFailed { frame: FrameId, failure: Failure },
    /// The frame goes on to `stage`, and the model is shown `note` first.
    Advanced { frame: FrameId, stage: Stage, note: Option<Arc<str>> },
    /// The reply was of the wrong form, and the model is told so.
    Corrected { frame: FrameId, note: Arc<str> },
    /// Hooks let a call through, with other arguments if they changed them. The tool's rule, if it
    /// has one, has said whether the call needs approval.
    Screened { call: CallId, arguments: Option<Arguments>, needs_approval: bool },
    /// A call waits for an answer from outside.
    Held { call: CallId, reason: Reason },
    /// A waiting call got its answer.
    Answered { call: CallId, answer: Answer },
    /// A tool is about to start. This is stored before it does.
    ToolStarted { call: CallId },
    /// A call opened the next frame.
    Delegated {
        call: CallId,
        agent: Arc<str>,
        task: String,
        context: Option<String>,
        history: History,
    },
    /// A call gives its frame to `agent`, once the calls beside it have finished.
    HandedOff { call: CallId, agent: Arc<str> },
    /// A call has the result that the model will see.
    CallFinished { call: CallId, result: ToolResult },
    /// A frame has its answer, or gave up. The root's answer ends the run.
    Closed { frame: FrameId, answer: Result<String, Failure> },
    /// The run stopped, and can be resumed.
    Stopped(Stop),
    /// A driver took the run up again.
    Resumed,
}

/// What a run was asked to do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Start {
    /// [`FORMAT`] at the time.
    pub format: u32,
    /// The run's id.
    pub run: RunId,
    /// The name of the agent that was called.
    pub agent: Arc<str>,
    /// The agents that the conversation had been handed to, the one that holds it last.
    pub handed_to: Vec<Arc<str>>,
    /// The conversation before this run, from a session.
    pub earlier: Vec<Message>,
    /// The input.
    pub messages: Vec<Message>,
    /// Further system text from the caller.
    pub instructions: Option<String>,
    /// Context for the task.
    pub context: Option<String>,
    /// Which calls the root frame may run.
    pub mode: Mode,
    /// Replaces the form of the called agent's answer.
    pub output: Option<Schema>,
}

/// Why a call waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// A person must approve it.
    Approval,
    /// The caller runs it.
    Caller,
    /// It was interrupted, and may or may not have taken effect.
    InDoubt,
}

/// What the outside says about a waiting call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    /// Run it.
    Approve,
    /// Do not run it, and tell the model this reason.
    Deny(String),
    /// Do not run it; this is its result.
    Result(ToolResult),
}

/// Why a run stopped without an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// Calls are waiting.
    Paused,
    /// It failed, reached a limit or was cancelled.
    Failed(Failure),
}
