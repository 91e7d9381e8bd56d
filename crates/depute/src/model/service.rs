//! What stands around every provider: limits, retries and prices.

use std::sync::Arc;
use std::time::Duration;

use depute_core::Retry;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};

use super::config::Shared;
use super::price::Tariff;
use crate::{Failure, Live, Provider, Reply, Request, Usage};

const LONGEST_DELAY: Duration = Duration::from_secs(120);

/// A model that is ready for requests.
pub(super) struct Service {
    pub(super) provider: Arc<dyn Provider>,
    pub(super) retries: u32,
    pub(super) tariff: Tariff,
    pub(super) slots: Option<Shared<Semaphore>>,
    pub(super) pace: Option<Shared<Pace>>,
}

/// Spaces requests evenly, in the order in which they ask.
pub(super) struct Pace {
    pub(super) per_minute: u32,
    pub(super) next: Mutex<Option<Instant>>,
}

impl Pace {
    async fn wait(&self) {
        let mut next = self.next.lock().await;
        if let Some(turn) = *next {
            sleep_until(turn).await;
        }
        *next = Some(Instant::now() + Duration::from_secs(60) / self.per_minute.max(1));
    }
}

impl Service {
    /// Sends a request until it succeeds or is not worth another try. `spent` grows with each try.
    pub(super) async fn complete(
        &self,
        request: &Request,
        live: &mut Live,
        spent: &mut Usage,
    ) -> Result<Reply, Failure> {
        let mut tries = 0;
        loop {
            let ended = self.attempt(request, live).await;
            let mut usage = ended.as_ref().map_or_else(Failure::usage, |reply| reply.usage);
            if usage == Usage::default() && !self.provider.is_free() {
                usage.cost = None;
            }
            self.tariff.apply(&mut usage);
            // A failed try that reports no tokens should not make the whole cost unknown.
            if ended.is_ok() || usage.input_tokens > 0 {
                *spent += usage;
            }
            match ended.as_ref().err().and_then(|failure| delay(failure, tries)) {
                Some(delay) if tries < self.retries => {
                    live.reset();
                    sleep(delay).await;
                    tries += 1;
                }
                _ => return ended,
            }
        }
    }

    async fn attempt(&self, request: &Request, live: &mut Live) -> Result<Reply, Failure> {
        let _slot = match &self.slots {
            Some(slots) => slots.0.acquire().await.ok(),
            None => None,
        };
        if let Some(pace) = &self.pace {
            pace.0.wait().await;
        }
        self.provider.complete(request, live).await
    }
}

/// How long to wait before another try, if there should be one.
fn delay(failure: &Failure, tries: u32) -> Option<Duration> {
    let asked = match failure.retry {
        Retry::After(asked) => asked,
        Retry::ByKind if failure.kind.is_transient() => None,
        Retry::ByKind | Retry::Never => return None,
    };
    // Jitter spreads a crowd out. It never shortens a delay that the server asked for.
    let jitter = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX);
    match asked {
        Some(asked) => (asked <= LONGEST_DELAY).then(|| asked.mul_f64(1.0 + jitter / 10.0)),
        None => Some(Duration::from_millis(500 << tries.min(4)).mul_f64(1.0 - jitter / 4.0)),
    }
}
