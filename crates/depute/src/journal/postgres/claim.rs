//! Runs that belong to the workers. A scheduler says whose turn it is, and the database enforces it.

use super::{PostgresJournal, Role, Value};
use crate::log::{Record, Stop};
use crate::{ErrorKind, Failure, RunId, now};

/// One worker's right to drive a run, until another has a later claim or the run is revoked.
#[derive(Debug)]
pub struct Claim {
    /// The journal to drive it with, which refuses to write once the right is lost.
    pub journal: PostgresJournal,
    run: RunId,
    order: i64,
}

impl PostgresJournal {
    /// The same journal, in which a run that is left running belongs to the workers.
    #[must_use]
    pub fn for_workers(&self) -> Self {
        Self { role: Role::Caller, ..self.clone() }
    }

    /// Takes a run, unless it is not the workers'. `order` is above 0, and above any earlier claim's.
    pub async fn claim(&self, run: RunId, order: i64) -> Result<Option<Claim>, Failure> {
        let statement = "UPDATE depute_runs SET claim = greatest(claim, $2)
            WHERE id = $1 AND status = 'running' AND process = 0 RETURNING claim = $2";
        match self.ask(statement, vec![Box::new(run.to_string()), Box::new(order)]).await? {
            Some(true) => {
                let journal = Self { role: Role::Worker(order), ..self.clone() };
                Ok(Some(Claim { journal, run, order }))
            }
            Some(false) => {
                Err(Failure::new(ErrorKind::Stale, format!("run {run} has a later claim")))
            }
            None => Ok(None),
        }
    }

    /// Ends a run that is the workers' with this failure, and says whether it was theirs.
    pub async fn revoke(&self, run: RunId, failure: Failure) -> Result<bool, Failure> {
        let statement = "WITH ended AS (
                UPDATE depute_runs SET status = 'failed', length = length + 1,
                    info = regexp_replace(info, '\"updated_at\":\\d+', '\"updated_at\":' || $2::bigint)
                WHERE id = $1 AND status = 'running' AND process = 0 AND $4::bigint IN (0, claim)
                RETURNING number, length)
            INSERT INTO depute_entries SELECT number, length - 1, $2, 0, $3 FROM ended RETURNING true";
        let record = serde_json::to_string(&Record::Stopped(Stop::Failed(failure)));
        let values: Vec<Value> = vec![
            Box::new(run.to_string()),
            Box::new(now().cast_signed()),
            Box::new(record.map_err(|error| self.damaged(error))?),
            Box::new(if let Role::Worker(order) = self.role { order } else { 0 }),
        ];
        let was_theirs = self.ask(statement, values).await?.is_some();
        let _ = self.link.spawn(|link| async move { link.announce(run, &["null".into()]).await });
        Ok(was_theirs)
    }

    async fn ask(
        &self,
        statement: &'static str,
        values: Vec<Value>,
    ) -> Result<Option<bool>, Failure> {
        let row = self.query(statement, values).await?.pop();
        row.map(|row| row.try_get(0)).transpose().map_err(|error| self.damaged(error))
    }
}

impl Claim {
    /// Whether the right still stands.
    pub async fn holds(&self) -> Result<bool, Failure> {
        let statement = "SELECT (status, process, claim) = ('running', 0, $2::bigint) FROM depute_runs WHERE id = $1";
        let values: Vec<Value> = vec![Box::new(self.run.to_string()), Box::new(self.order)];
        Ok(self.journal.ask(statement, values).await? == Some(true))
    }
}
