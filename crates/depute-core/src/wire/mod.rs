//! The providers' protocols: requests to bytes, and bytes to replies.
//!
//! We send strictly and read leniently. A reply counts only once it has ended cleanly.

mod chat;
mod decoder;
mod encoder;
mod errors;
mod json;

use std::sync::Arc;

pub use chat::import;
pub use decoder::{Decoder, Delta, MAX_CALLS};
pub use encoder::Encoder;
pub use errors::read_error;

/// The model that requests are encoded for.
#[derive(Debug)]
pub struct Target {
    /// The model's name, as its provider knows it.
    pub model: String,
    /// Names the server and model. Reasoning state goes back only to its maker.
    pub maker: Arc<str>,
    /// How the provider departs from its protocol.
    pub dialect: Dialect,
}

/// How a provider departs from its protocol.
#[derive(Clone, Debug)]
pub struct Dialect {
    /// The field that limits a reply's length.
    pub max_tokens_field: &'static str,
}
