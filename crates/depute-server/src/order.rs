//! Reading a request for a run.

use std::sync::Arc;

use axum::body::{Bytes, HttpBody, to_bytes};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use tokio::time::timeout;

use crate::MAX_BODY_BYTES;
use crate::hub::{Hub, PATIENCE, Ticket};
use crate::problem::Problem;

/// The ticket is taken before the body, which bounds the bodies in memory.
pub(crate) struct Order(pub(crate) Ticket, pub(crate) Bytes);

impl FromRequest<Arc<Hub>> for Order {
    type Rejection = Problem;

    async fn from_request(request: Request, hub: &Arc<Hub>) -> Result<Self, Problem> {
        let (parts, body) = request.into_parts();
        let ticket = hub.ticket(parts)?;
        let too_large = || {
            let message = format!("a request's body may be {} MiB", MAX_BODY_BYTES >> 20);
            Problem::new(StatusCode::PAYLOAD_TOO_LARGE, message)
        };
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let late = |_| Problem::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let read = timeout(PATIENCE, to_bytes(body, MAX_BODY_BYTES)).await.map_err(late)?;
        Ok(Self(ticket, read.map_err(|_| too_large())?))
    }
}
