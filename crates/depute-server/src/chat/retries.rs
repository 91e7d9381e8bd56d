//! OpenAI's clients send a request again when it takes too long, and the team would do it all twice.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::http::{HeaderMap, StatusCode};
use depute::RunId;

use crate::problem::Problem;

const REMEMBERED: usize = 8192;

/// The latest requests that started a run and have had no response, by the digests of their bodies.
#[derive(Default)]
pub(crate) struct Unanswered {
    digests: RandomState,
    requests: Mutex<VecDeque<(u64, RunId)>>,
}

impl Unanswered {
    /// Returns the request's digest, unless it says that it is a retry of one of these.
    pub(super) fn admit(&self, headers: &HeaderMap, body: &[u8]) -> Result<u64, Problem> {
        let digest = self.digests.hash_one(body);
        let is_retry = headers.get("x-stainless-retry-count").is_some_and(|count| count != "0");
        let find =
            || self.requests().iter().find(|(known, _)| *known == digest).map(|(_, run)| *run);
        let Some(run) = is_retry.then(find).flatten() else { return Ok(digest) };
        let message =
            format!("an earlier try started run {run}, which may have acted; raise your time-out");
        Err(Problem::new(StatusCode::CONFLICT, message).of_run(run))
    }

    pub(super) fn add(&self, digest: u64, run: RunId) {
        let mut requests = self.requests();
        requests.truncate(REMEMBERED);
        requests.push_front((digest, run));
    }

    pub(super) fn remove(&self, run: RunId) {
        self.requests().retain(|(_, other)| *other != run);
    }

    fn requests(&self) -> MutexGuard<'_, VecDeque<(u64, RunId)>> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
