//! OpenAI's Chat Completions protocol, which most other servers also speak.

mod calls;
mod import;
mod read;
mod write;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use import::import;
pub(super) use read::ChatReader;
pub(super) use write::{write_head, write_message};

/// Stands for a field, where reasoning came as parts of the content.
const THINKING_PARTS: &str = "content";

/// What a server wants back with an assistant message.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Replay {
    /// The field in which the reasoning came.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_field: Option<String>,
    /// OpenRouter's reasoning blocks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reasoning_details: Vec<Value>,
    /// Gemini's signature for each call.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    extra_content: Vec<Value>,
    /// Gemini's signature for the message.
    #[serde(skip_serializing_if = "Option::is_none")]
    message_extra: Option<Value>,
    /// Mistral's signature for the reasoning.
    #[serde(skip_serializing_if = "Option::is_none")]
    signature: Option<String>,
}
