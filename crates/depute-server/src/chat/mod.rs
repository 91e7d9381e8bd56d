//! The team as a model, in OpenAI's Chat Completions.

mod reply;
mod request;
mod retries;

use std::sync::Arc;

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use depute::Agent;
pub(crate) use retries::Unanswered;
use serde_json::{Value, json};

use crate::hub::{Hub, Shared};
use crate::openapi;
use crate::order::Order;
use crate::problem::Problem;

pub(crate) fn routes() -> Router<Arc<Hub>> {
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{name}", get(model))
        .route("/v1/chat/completions", post(complete))
}

async fn models(hub: Shared) -> Json<Value> {
    Json(json!({"object": "list", "data": Vec::from_iter(hub.agents.iter().map(describe))}))
}

async fn model(
    hub: Shared,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Problem> {
    Ok(Json(describe(hub.agent(Some(&name?))?)))
}

fn describe(agent: &Agent) -> Value {
    json!({
        "id": agent.name(),
        "object": "model",
        "created": 0,
        "owned_by": "depute",
        "description": agent.description(),
    })
}

async fn complete(
    hub: Shared,
    headers: HeaderMap,
    Order(ticket, body): Order,
) -> Result<Response, Problem> {
    let digest = hub.unanswered.admit(&headers, &body)?;
    let request: request::Request = openapi::parse(&body)?;
    drop(body);
    let (run, form) = request.prepare(&hub).await?;
    let launched = hub.launch(run, ticket).await?;
    if form.is_streamed {
        return Ok(form.stream(launched));
    }
    let run = launched.id;
    hub.unanswered.add(digest, run);
    let response = form.whole(launched).await;
    hub.unanswered.remove(run);
    response
}
