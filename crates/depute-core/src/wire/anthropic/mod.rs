//! Anthropic's Messages protocol.

mod read;
mod write;

pub(super) use read::AnthropicReader;
pub(super) use write::{write_head, write_message};
