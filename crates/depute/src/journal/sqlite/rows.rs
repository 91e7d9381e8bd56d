//! Runs and their entries, as rows.

use std::collections::HashMap;

use rusqlite::{Connection, OptionalExtension, Row, params};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Fault, Place, messages};
use crate::RunId;
use crate::journal::packed::Packed;
use crate::journal::{Query, RunInfo, Status, busy, check};

/// SQLite checks the shape of its pages, but not what they hold. The seed stands for where the
/// text belongs, so that a damaged link cannot lead into another user's conversation.
pub(super) fn checksum(text: &str, seed: i64) -> i64 {
    xxh3_64_with_seed(text.as_bytes(), seed.cast_unsigned()).cast_signed()
}

fn seed(run: RunId, earlier: Option<i64>, input: Option<i64>) -> i64 {
    checksum(&format!("{run} {} {}", earlier.unwrap_or(0), input.unwrap_or(0)), 0)
}

pub(super) fn verified(text: String, seed: i64, sum: i64) -> Result<String, Fault> {
    match checksum(&text, seed) == sum {
        true => Ok(text),
        false => Err(Fault::Damaged("a record does not match its checksum".into())),
    }
}

pub(super) struct Addition {
    pub(super) run: RunInfo,
    pub(super) writer: u64,
    pub(super) position: usize,
    pub(super) packed: Packed,
}

/// What a run's row says about its log.
struct Head {
    number: i64,
    length: usize,
    /// The process and the writer, while it is running.
    holder: Option<(String, i64)>,
    earlier: Option<i64>,
    input: Option<i64>,
}

pub(super) struct Rows<'a>(pub(super) &'a Connection, pub(super) &'a Place);

impl Rows<'_> {
    pub(super) fn append(&self, addition: &Addition, process: &str) -> Result<(), Fault> {
        let Addition { run, writer, position, packed } = addition;
        let head = self.head(run.id)?;
        let (length, holder) = match &head {
            Some(head) => (head.length, self.live_holder(head)?),
            None => (0, None),
        };
        check(run.id, (*position, *writer), length, holder).map_err(Fault::Refused)?;
        let (status, usage) = (run.status.as_str(), serde_json::to_string(&run.usage)?);
        let (at, length) = (run.updated_at.cast_signed(), (position + packed.records.len()) as i64);
        let writer = writer.cast_signed();
        let (number, seed) = match head {
            Some(Head { number, earlier, input, .. }) => {
                let mut update = self.0.prepare_cached(
                    "UPDATE runs SET status = ?, updated_at = ?, usage = ?, length = ?, process = ?,
                     writer = ? WHERE number = ?",
                )?;
                update.execute((status, at, usage, length, process, writer, number))?;
                (number, seed(run.id, earlier, input))
            }
            None => {
                let earlier = messages::store(self.0, &packed.earlier)?;
                let input = messages::store(self.0, &packed.input)?;
                let mut insert = self.0.prepare_cached(
                    "INSERT INTO runs (id, status, agent, prompt, session, started_at, updated_at,
                     usage, length, process, writer, earlier, input)
                     VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                )?;
                let (id, started_at) = (run.id.to_string(), run.started_at.cast_signed());
                let RunInfo { agent, prompt, session, .. } = run;
                let number = insert.insert(params![
                    id, status, agent, prompt, session, started_at, at, usage, length, process,
                    writer, earlier, input
                ])?;
                (number, seed(run.id, earlier, input))
            }
        };
        let mut insert = self.0.prepare_cached(
            "INSERT INTO entries (run, position, at, checksum, record) VALUES (?, ?, ?, ?, ?)",
        )?;
        for (position, (at, record)) in (*position as i64..).zip(&packed.records) {
            insert.execute((
                number,
                position,
                at,
                checksum(record, seed ^ at ^ (position << 42)),
                record,
            ))?;
        }
        Ok(())
    }

    pub(super) fn release(&self, run: RunId, writer: u64) -> Result<(), Fault> {
        let mut update = self.0.prepare_cached(
            "UPDATE runs SET status = 'interrupted' WHERE id = ? AND writer = ? AND status = 'running'",
        )?;
        Ok(update.execute((run.to_string(), writer.cast_signed())).map(drop)?)
    }

    pub(super) fn load(
        &self,
        run: RunId,
        from: usize,
        with_earlier: bool,
    ) -> Result<Packed, Fault> {
        let Some(head) = self.head(run)? else { return Ok(Packed::default()) };
        let mut select = self.0.prepare_cached(
            "SELECT at, checksum, record FROM entries WHERE run = ? AND position >= ?
             ORDER BY position",
        )?;
        let (seed, mut position) = (seed(run, head.earlier, head.input), from as i64 - 1);
        let records = select.query_and_then([head.number, from as i64], |row| {
            let (at, sum, record): (i64, _, _) = row.try_into()?;
            position += 1;
            Ok::<_, Fault>((at, verified(record, seed ^ at ^ (position << 42), sum)?))
        })?;
        let records = records.collect::<Result<Vec<_>, _>>()?;
        if records.len() != head.length.saturating_sub(from) {
            let (found, stored) = (from + records.len(), head.length);
            return Err(Fault::Damaged(format!("run {run} has {found} of its {stored} records")));
        }
        let earlier = messages::load(self.0, head.earlier.filter(|_| with_earlier))?;
        Ok(Packed {
            records,
            earlier,
            input: messages::load(self.0, head.input.filter(|_| from == 0))?,
        })
    }

    pub(super) fn list(&self, query: &Query) -> Result<Vec<RunInfo>, Fault> {
        // The row of a run whose process has died still says that it is running.
        let (filter, key) = match (query.run, &query.session, query.status) {
            (Some(run), ..) => ("id = ?1", run.to_string()),
            (_, Some(name), _) => ("session = ?1", name.clone()),
            (.., Some(Status::Interrupted)) => ("status IN (?1, 'running')", "interrupted".into()),
            (.., Some(status)) => ("status = ?1", status.as_str().into()),
            (.., None) => ("?1 = ''", String::new()),
        };
        let end = match query.before {
            Some(run) => self.head(run)?.map_or(0, |head| head.number),
            None => i64::MAX,
        };
        let mut select = self.0.prepare_cached(&format!(
            "SELECT id, status, agent, prompt, session, started_at, updated_at, usage, process
             FROM runs WHERE {filter} AND number < ?2 ORDER BY number DESC"
        ))?;
        let mut alive = HashMap::new();
        let runs = select.query_and_then((key, end), |row| self.info(row, &mut alive))?;
        let runs = runs.filter(|run| run.as_ref().map_or(true, |run| query.matches(run)));
        runs.take(query.limit.unwrap_or(usize::MAX)).collect()
    }

    fn info(&self, row: &Row, alive: &mut HashMap<String, bool>) -> Result<RunInfo, Fault> {
        let mut status = row.get::<_, String>(1)?.parse().map_err(Fault::Damaged)?;
        if status == Status::Running {
            let process: String = row.get(8)?;
            let is_alive = alive
                .get(&process)
                .copied()
                .map_or_else(|| self.1.presence.is_alive(&process), Ok)?;
            alive.insert(process, is_alive);
            status = if is_alive { Status::Running } else { Status::Interrupted };
        }
        Ok(RunInfo {
            id: serde_json::from_value(row.get::<_, String>(0)?.into())?,
            status,
            agent: row.get(2)?,
            prompt: row.get(3)?,
            session: row.get(4)?,
            started_at: row.get::<_, i64>(5)?.cast_unsigned(),
            updated_at: row.get::<_, i64>(6)?.cast_unsigned(),
            usage: serde_json::from_str(&row.get::<_, String>(7)?)?,
        })
    }

    /// Says how many runs it deleted.
    pub(super) fn delete(&self, run: RunId) -> Result<usize, Fault> {
        let Some(head) = self.head(run)? else { return Ok(0) };
        if self.live_holder(&head)?.is_some() {
            return Err(Fault::Refused(busy(run)));
        }
        self.0.prepare_cached("DELETE FROM entries WHERE run = ?")?.execute([head.number])?;
        self.0.prepare_cached("DELETE FROM runs WHERE number = ?")?.execute([head.number])?;
        [head.earlier, head.input]
            .into_iter()
            .try_for_each(|last| messages::forget(self.0, last))?;
        Ok(1)
    }

    fn head(&self, run: RunId) -> Result<Option<Head>, Fault> {
        let mut select = self.0.prepare_cached(
            "SELECT number, length, status = 'running', process, writer, earlier, input
             FROM runs WHERE id = ?",
        )?;
        let head = select.query_row([run.to_string()], |row| {
            let (number, length, is_running, process, writer, earlier, input): (
                _,
                u32,
                bool,
                _,
                _,
                _,
                _,
            ) = row.try_into()?;
            let holder = is_running.then_some((process, writer));
            Ok(Head { number, length: length as usize, holder, earlier, input })
        });
        Ok(head.optional()?)
    }

    fn live_holder(&self, head: &Head) -> Result<Option<u64>, Fault> {
        let Some((process, writer)) = &head.holder else { return Ok(None) };
        Ok(self.1.presence.is_alive(process)?.then_some(writer.cast_unsigned()))
    }
}
