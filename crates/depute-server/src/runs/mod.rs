//! The run API.

mod drive;
mod read;

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::routing::{get, post};

use crate::hub::Hub;

type InPath<T> = Result<Path<T>, PathRejection>;

pub(crate) fn routes() -> Router<Arc<Hub>> {
    Router::new()
        .route("/v1/runs", get(read::list).post(drive::start))
        .route("/v1/runs/{run}", get(read::run))
        .route("/v1/runs/{run}/steps/{step}", get(read::step))
        .route("/v1/runs/{run}/events", get(read::events))
        .route("/v1/runs/{run}/resume", post(drive::resume))
        .route("/v1/runs/{run}/cancel", post(drive::cancel))
        .route("/v1/runs/{run}/fork", post(drive::fork))
}
