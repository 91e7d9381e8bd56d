//! Tool calls, put together from fragments.
//!
//! The protocol joins fragments by `index`, but servers leave it out, give every call index 0,
//! repeat the name and id on each fragment, or send one call twice.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::wire::decoder::{MAX_CALLS, check_room};
use crate::wire::json::Pieces;
use crate::{Failure, ToolCall};

#[derive(Deserialize)]
pub(super) struct Fragment<'a> {
    pub(super) index: Option<i64>,
    id: Option<String>,
    #[serde(borrow)]
    function: Option<Function<'a>>,
    extra_content: Option<Value>,
}

#[derive(Default, Deserialize)]
pub(super) struct Function<'a> {
    name: Option<Cow<'a, str>>,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

impl<'a> From<Function<'a>> for Fragment<'a> {
    fn from(function: Function<'a>) -> Self {
        Self { index: Some(0), id: None, function: Some(function), extra_content: None }
    }
}

#[derive(Debug, Default)]
pub(super) struct Calls(Vec<Draft>);

#[derive(Debug, Default)]
struct Draft {
    index: Option<i64>,
    id: String,
    name: String,
    arguments: Pieces,
    extra_content: Value,
}

impl Calls {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, fragment: Fragment) -> Result<(), Failure> {
        let Function { name, arguments } = fragment.function.unwrap_or_default();
        let (id, name) = (fragment.id.unwrap_or_default(), name.unwrap_or_default());
        let latest = match fragment.index {
            Some(_) => self.0.iter().rposition(|draft| draft.index == fragment.index),
            None => self.0.iter().rposition(|draft| !id.is_empty() && draft.id == id),
        };
        let latest = latest.or(self
            .0
            .len()
            .checked_sub(1)
            .filter(|_| fragment.index.is_none() || (name.is_empty() && id.is_empty())));
        let place = match latest {
            Some(place) if self.0[place].is_continued_by(&id, &name, arguments) => place,
            _ => {
                check_room(self.0.len(), MAX_CALLS, "tool calls")?;
                self.0.push(Draft { index: fragment.index, ..Draft::default() });
                self.0.len() - 1
            }
        };
        let draft = &mut self.0[place];
        if draft.id.is_empty() {
            draft.id = id;
        }
        if draft.name != name {
            draft.name += &name;
        }
        if let Some(piece) = arguments {
            draft.arguments.push_json(piece);
        }
        if let Some(extra) = fragment.extra_content {
            draft.extra_content = extra;
        }
        Ok(())
    }

    /// The calls, and each one's `extra_content` if any has some.
    pub(super) fn finish(self) -> (Vec<ToolCall>, Vec<Value>) {
        let has_extras = self.0.iter().any(|draft| !draft.extra_content.is_null());
        let (mut calls, mut extras) = (Vec::with_capacity(self.0.len()), Vec::new());
        for draft in self.0 {
            let is_padding = draft.name.is_empty() && draft.arguments.text.is_empty();
            let call = ToolCall::parse(draft.id, draft.name, &draft.arguments.text);
            if !is_padding && call.add_to(&mut calls) {
                extras.extend(has_extras.then_some(draft.extra_content));
            }
        }
        (calls, extras)
    }
}

impl Draft {
    /// Whether a fragment that points at this call belongs to it, or opens the next.
    fn is_continued_by(&self, id: &str, name: &str, arguments: Option<&RawValue>) -> bool {
        if name.is_empty() || self.name.is_empty() {
            return true;
        }
        let so_far = self.arguments.text.trim_end();
        let has_new_id = !id.is_empty() && id != self.id;
        if name != self.name {
            // A name, too, can come in pieces.
            return so_far.is_empty() && !has_new_id && self.index.is_some();
        }
        if so_far.is_empty() {
            return !has_new_id;
        }
        let opens_object =
            arguments.is_some_and(|a| a.get().trim_start_matches('"').starts_with('{'));
        let is_whole =
            || so_far.ends_with('}') && serde_json::from_str::<IgnoredAny>(so_far).is_ok();
        !((has_new_id || opens_object) && is_whole())
    }
}
