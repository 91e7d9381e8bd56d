//! The parts of Depute that decide: messages, the log, the run machine and the wire codecs.
//!
//! Nothing here does I/O, reads a clock, draws a random number or awaits. Programs import the
//! `depute` crate, which drives this one.

mod budget;
mod content;
pub mod conversation;
mod failure;
mod ids;
pub mod log;
pub mod machine;
mod message;
mod request;
mod schema;
pub mod spec;
mod suggest;
mod terms;
mod usage;
pub mod wire;

pub use budget::Budget;
pub use content::{Content, Media, Part};
pub use failure::{ErrorKind, Failure, Retry};
pub use ids::{CallId, FrameId, InvalidId, RunId};
pub use message::{Arguments, Message, Native, Reply, ToolCall, ToolResult};
pub use request::{Brief, Request, Stage};
pub use schema::Schema;
pub use suggest::suggest;
pub use usage::Usage;
