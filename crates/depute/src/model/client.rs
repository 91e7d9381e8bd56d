//! HTTP clients, shared by all models on a runtime.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use reqwest::{Client, Url, redirect, retry};
use tokio::runtime::{Handle, Id};

use crate::lock;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq)]
struct Purpose {
    /// A connection is a task on the runtime that opened it, and is useless to any other.
    runtime: Id,
    is_secure: bool,
    is_loopback: bool,
}

static CLIENTS: Mutex<Vec<(Purpose, Weak<Client>)>> = Mutex::new(Vec::new());

/// The client through which to reach a URL.
pub(crate) fn client_for(url: &Url) -> reqwest::Result<Arc<Client>> {
    let purpose = Purpose {
        runtime: Handle::current().id(),
        is_secure: url.scheme() == "https",
        is_loopback: matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")),
    };
    let mut clients = lock(&CLIENTS);
    let known = clients.iter().find(|(served, _)| *served == purpose);
    if let Some(client) = known.and_then(|(_, client)| client.upgrade()) {
        return Ok(client);
    }
    let client = Arc::new(build(purpose)?);
    clients.retain(|(_, client)| client.strong_count() > 0);
    clients.push((purpose, Arc::downgrade(&client)));
    let kept_until_shutdown = client.clone();
    tokio::spawn(async move {
        let _client = kept_until_shutdown;
        std::future::pending::<()>().await;
    });
    Ok(client)
}

fn build(purpose: Purpose) -> reqwest::Result<Client> {
    let mut builder = Client::builder()
        // With HTTP/2 all requests would share one connection, on which servers allow about 100.
        .http1_only()
        .redirect(redirect::Policy::custom(follow_within_origin))
        .retry(retry::never())
        .connect_timeout(CONNECT_TIMEOUT);
    if !purpose.is_secure {
        // Loading the system's certificates would be most of a short program's start-up.
        builder = builder.tls_certs_only([]);
    }
    if purpose.is_loopback {
        builder = builder.no_proxy();
    }
    builder.build()
}

/// Any other redirect would hand the conversation and the key to another host, or lose the body.
fn follow_within_origin(attempt: redirect::Attempt) -> redirect::Action {
    let keeps_body = matches!(attempt.status().as_u16(), 307 | 308);
    let stays = attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    if keeps_body && stays && attempt.previous().len() <= 3 {
        attempt.follow()
    } else {
        attempt.stop()
    }
}
