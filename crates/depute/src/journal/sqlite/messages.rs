//! The conversations that runs start from, as a tree.
//!
//! Each run of a conversation starts from all that came before it. Stored with each run, that
//! would grow as the square of the conversation.

use rusqlite::{Connection, OptionalExtension};

use super::Fault;
use super::rows::{checksum, verified};

/// Stores those of the messages that are new, and returns the id of the last.
pub(super) fn store(connection: &Connection, messages: &[String]) -> Result<Option<i64>, Fault> {
    let mut last = None;
    for message in messages {
        let row = (last, checksum(message), message);
        let known = connection
            .prepare_cached(
                "SELECT id FROM messages WHERE parent IS ? AND checksum = ? AND message = ?",
            )?
            .query_row(row, |row| row.get(0))
            .optional()?;
        let insert = "INSERT INTO messages (parent, checksum, message) VALUES (?, ?, ?)";
        last = Some(known.map_or_else(|| connection.prepare_cached(insert)?.insert(row), Ok)?);
    }
    Ok(last)
}

/// The conversation that ends in this message.
pub(super) fn load(connection: &Connection, mut last: Option<i64>) -> Result<Vec<String>, Fault> {
    let mut messages = Vec::new();
    while let Some(id) = last {
        // A parent is older than its child, so even a damaged file cannot lead in a circle.
        let (parent, sum, message) = connection
            .prepare_cached("SELECT parent, checksum, message FROM messages WHERE id = ? AND ifnull(parent, 0) < id")?
            .query_row([id], |row| row.try_into())?;
        messages.push(verified(message, sum)?);
        last = parent;
    }
    messages.reverse();
    Ok(messages)
}

/// Deletes a conversation from its end back to where another still needs it.
pub(super) fn forget(connection: &Connection, mut last: Option<i64>) -> Result<(), Fault> {
    while let Some(id) = last {
        let mut delete = connection.prepare_cached(
            "DELETE FROM messages WHERE id = ?1
             AND NOT EXISTS (SELECT 1 FROM messages WHERE parent = ?1)
             AND NOT EXISTS (SELECT 1 FROM runs WHERE earlier = ?1)
             AND NOT EXISTS (SELECT 1 FROM runs WHERE input = ?1)
             RETURNING parent",
        )?;
        last = delete.query_row([id], |row| row.get(0)).optional()?.flatten();
    }
    Ok(())
}
