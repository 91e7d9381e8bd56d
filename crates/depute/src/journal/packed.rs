//! A log as databases store it.

use std::sync::Arc;

use serde::Serialize;

use crate::Message;
use crate::log::{Entry, Record, Start};

/// Entries as JSON. The messages that a run starts from are apart, so that they can be shared.
#[derive(Default)]
pub(super) struct Packed {
    pub(super) records: Vec<(i64, String)>,
    pub(super) earlier: Vec<String>,
    pub(super) input: Vec<String>,
}

impl Packed {
    pub(super) fn new(entries: &[Entry]) -> serde_json::Result<Self> {
        let mut packed = Self::default();
        for Entry { at, record } in entries {
            let json = match record {
                Record::Started(start) => {
                    let mut start = Start::clone(start);
                    let shared = start.messages.len().saturating_sub(1);
                    packed.earlier = encode(start.earlier.drain(..))?;
                    packed.input = encode(start.messages.drain(..shared))?;
                    serde_json::to_string(&Record::Started(start.into()))?
                }
                _ => serde_json::to_string(record)?,
            };
            packed.records.push((at.cast_signed(), json));
        }
        Ok(packed)
    }

    pub(super) fn unpack(self) -> serde_json::Result<Vec<Entry>> {
        let entry = |(at, json): (i64, String)| {
            Ok(Entry { at: at.cast_unsigned(), record: serde_json::from_str(&json)? })
        };
        let mut entries =
            self.records.into_iter().map(entry).collect::<serde_json::Result<Vec<_>>>()?;
        if let Some(Entry { record: Record::Started(start), .. }) = entries.first_mut() {
            let start = Arc::make_mut(start);
            start.earlier = decode(&self.earlier)?;
            start.messages.splice(..0, decode(&self.input)?);
        }
        Ok(entries)
    }
}

fn encode(messages: impl Iterator<Item = impl Serialize>) -> serde_json::Result<Vec<String>> {
    messages.map(|message| serde_json::to_string(&message)).collect()
}

fn decode(messages: &[String]) -> serde_json::Result<Vec<Message>> {
    messages.iter().map(|json| serde_json::from_str(json)).collect()
}
