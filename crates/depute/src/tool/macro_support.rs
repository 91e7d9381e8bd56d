//! What the code from `#[tool]` calls. It is not part of the API.
#![expect(missing_docs)]

use std::fmt::Display;

use serde::Serialize;
use serde_json::Value;

use super::Tool;
use crate::{CallId, Context, Error};

pub use crate::agent::schema_of;

pub fn finish(tool: Tool, parameters: &'static [(&'static str, bool)], is_generated: bool) -> Tool {
    tool.signature(parameters.iter().copied()).change(|tool| tool.is_generated = is_generated)
}

/// The macro has parsed this text already.
pub fn literal_schema(json: &str) -> Value {
    serde_json::from_str(json).unwrap_or_default()
}

pub fn call_id(context: &Context) -> Result<CallId, Error> {
    context.call_id().ok_or_else(|| Error::setup("the tool was run outside a call"))
}

#[diagnostic::on_unimplemented(
    message = "a model cannot fill a parameter of type `{Self}`",
    label = "this type needs `Deserialize` and `JsonSchema`",
    note = "derive both, or take a value from the run as `Dep<{Self}>`"
)]
pub trait Parameter {}

#[diagnostic::do_not_recommend]
impl<T: serde::de::DeserializeOwned + schemars::JsonSchema> Parameter for T {}

pub fn is_parameter<T: Parameter>() {}

#[diagnostic::on_unimplemented(
    message = "a tool cannot return `{Self}`",
    label = "a model cannot be shown this",
    note = "return a `String`, a type that derives `Serialize`, or a `Result` of one"
)]
pub trait Shown: Sized {
    fn shown(self) -> crate::ToolResult;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + 'static> Shown for T {
    fn shown(self) -> crate::ToolResult {
        super::to_result(Ok::<_, Error>(self))
    }
}

// Method resolution prefers `Fallible` for a `Result` under any alias, and takes `Plain` for the rest.
pub struct Returned<'a, T>(pub &'a T);
pub struct Fallible;
pub struct Plain;

pub trait IsFallible {
    fn kind(&self) -> Fallible {
        Fallible
    }
}
impl<T, E> IsFallible for Returned<'_, Result<T, E>> {}

pub trait IsPlain {
    fn kind(&self) -> Plain {
        Plain
    }
}
impl<T> IsPlain for &Returned<'_, T> {}

impl Fallible {
    pub fn show<T: Shown, E: Display>(self, returned: Result<T, E>) -> crate::ToolResult {
        returned.map_or_else(|error| crate::ToolResult::error(format_args!("{error:#}")), T::shown)
    }
}

impl Plain {
    pub fn show<T: Shown>(self, returned: T) -> crate::ToolResult {
        returned.shown()
    }
}
