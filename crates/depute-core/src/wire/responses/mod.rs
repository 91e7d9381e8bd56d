//! OpenAI's Responses protocol, with nothing stored on the server.

mod read;
mod write;

pub(super) use read::ResponsesReader;
pub(super) use write::{write_head, write_message};
