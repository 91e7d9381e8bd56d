//! Reading one reply, whole or event by event.

use super::chat;
use crate::{ErrorKind, Failure, Reply};

/// The most tool calls in one reply.
pub const MAX_CALLS: usize = 1024;

/// A piece of a reply, as it arrives.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delta<'a> {
    /// Text for the user.
    Text(&'a str),
    /// The model's reasoning.
    Reasoning(&'a str),
}

pub(super) type Sink<'a> = &'a mut dyn FnMut(Delta<'_>);

/// How a reply ended.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Ending {
    Clean,
    CutOff,
    Filtered,
    Refused(String),
}

/// Reads one reply.
#[derive(Debug)]
pub struct Decoder<'a> {
    target: &'a super::Target,
    reader: chat::Reader,
}

impl<'a> Decoder<'a> {
    /// A decoder for a reply from this target.
    pub fn new(target: &'a super::Target) -> Self {
        Self { target, reader: chat::Reader::default() }
    }

    /// Reads the whole body of a reply that is not streamed.
    pub fn whole(&mut self, body: &str, sink: Sink) -> Result<(), Failure> {
        self.reader.whole(body, sink)
    }

    /// Reads the data of one server-sent event, and says whether it is the last.
    pub fn event(&mut self, data: &str, sink: Sink) -> Result<bool, Failure> {
        match data.trim() {
            "" => Ok(false),
            data => self.reader.event(data, sink),
        }
    }

    /// Whether the model has said why it stopped, so that losing the rest loses no content.
    pub fn has_ended(&self) -> bool {
        self.reader.ending.is_some()
    }

    /// The reply, if it ended cleanly. `interruption` is whatever stopped the reading early.
    pub fn finish(self, interruption: Option<Failure>) -> Result<Reply, Failure> {
        let (reply, ending) = self.reader.finish(self.target);
        let (kind, message) = match (interruption, ending) {
            (Some(failure), _) => return Err(failure.with_partial(reply)),
            (None, Some(Ending::Clean)) => return Ok(reply),
            (None, None) => (ErrorKind::Unavailable, "the reply broke off before its end".into()),
            (None, Some(Ending::CutOff)) => (
                ErrorKind::CutOff,
                "the reply was cut off at the token limit; raise `max_tokens`".into(),
            ),
            (None, Some(Ending::Filtered)) => {
                (ErrorKind::Filtered, "the provider's content filter blocked the reply".into())
            }
            (None, Some(Ending::Refused(words))) => {
                (ErrorKind::Refused, format!("the model refused: {words:.2000}"))
            }
        };
        Err(Failure::new(kind, message).with_partial(reply))
    }
}

/// A garbled reply is most often a proxy's doing, so it counts as worth another try.
pub(super) fn unreadable(error: impl std::fmt::Display, text: &str) -> Failure {
    let message =
        format!("the reply could not be read ({error}): {}", super::errors::excerpt(text));
    Failure::new(ErrorKind::Unavailable, message)
}

pub(super) fn check_call_count(calls: usize) -> Result<(), Failure> {
    match calls < MAX_CALLS {
        true => Ok(()),
        false => {
            let message = format!("the reply has more than {MAX_CALLS} tool calls");
            Err(Failure::new(ErrorKind::BadReply, message))
        }
    }
}
