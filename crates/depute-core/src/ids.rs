//! Names for runs, frames and calls.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Names a run: 20 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct RunId(u128);

impl RunId {
    /// Makes an id from random bytes.
    pub fn from_bytes(random: [u8; 10]) -> Self {
        Self(random.into_iter().fold(0, |id, byte| id << 8 | u128::from(byte)))
    }
}

/// Names one agent's work on one task. Frames are numbered in the order in which they open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FrameId(pub u32);

impl FrameId {
    /// The frame of the agent that was called.
    pub const ROOT: Self = Self(0);

    /// The frame's place in a table of frames.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Names a tool call, as `RUN-FRAME-NUMBER`.
///
/// It is unique across runs and stays the same when a call is run again after a crash, so it
/// serves as an idempotency key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct CallId {
    /// The run that made the call.
    pub run: RunId,
    /// The frame that made the call.
    pub frame: FrameId,
    /// How many calls the frame had made before it.
    pub number: u32,
}

/// Text that is not a run id or a call id.
#[derive(Debug)]
pub struct InvalidId(String);

impl fmt::Display for InvalidId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for InvalidId {}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:020x}", self.0)
    }
}

impl FromStr for RunId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        match u128::from_str_radix(text, 16) {
            Ok(id) if text.len() == 20 => Ok(Self(id)),
            _ => Err(InvalidId(format!("{text:?} is not a run id: expected 20 hex digits"))),
        }
    }
}

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.run, self.frame.0, self.number)
    }
}

impl FromStr for CallId {
    type Err = InvalidId;

    fn from_str(text: &str) -> Result<Self, InvalidId> {
        let parse = || {
            let (run, rest) = text.split_once('-')?;
            let (frame, number) = rest.split_once('-')?;
            let frame = FrameId(frame.parse().ok()?);
            Some(Self { run: run.parse().ok()?, frame, number: number.parse().ok()? })
        };
        parse().ok_or_else(|| {
            InvalidId(format!("{text:?} is not a call id: expected RUN-FRAME-NUMBER"))
        })
    }
}

macro_rules! spelled_as_text {
    ($($id:ty),*) => {$(
        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl From<$id> for String {
            fn from(id: $id) -> Self {
                id.to_string()
            }
        }

        impl TryFrom<String> for $id {
            type Error = InvalidId;

            fn try_from(text: String) -> Result<Self, InvalidId> {
                text.parse()
            }
        }
    )*};
}
spelled_as_text!(RunId, CallId);
