//! The effects that a run is waiting for.

use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};

/// A set of futures. Nearly always there is just one, which is polled with no bookkeeping.
pub(super) struct Flight<T> {
    first: Option<BoxFuture<'static, T>>,
    others: Option<FuturesUnordered<BoxFuture<'static, T>>>,
}

impl<T> Flight<T> {
    pub(super) fn new() -> Self {
        Self { first: None, others: None }
    }

    pub(super) fn launch(&mut self, future: BoxFuture<'static, T>) {
        match self.first {
            None => self.first = Some(future),
            Some(_) => self.others.get_or_insert_default().push(future),
        }
    }

    /// The next to end, or none if the set is empty.
    pub(super) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        if let Some(Poll::Ready(output)) = self.first.as_mut().map(|first| first.poll_unpin(cx)) {
            self.first = None;
            return Poll::Ready(Some(output));
        }
        match self.others.as_mut().map_or(Poll::Ready(None), |others| others.poll_next_unpin(cx)) {
            Poll::Ready(None) if self.first.is_some() => Poll::Pending,
            other => other,
        }
    }
}
