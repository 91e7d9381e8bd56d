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
pub(super) fn client_for(url: &Url) -> reqwest::Result<Arc<Client>> {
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
    // Following a redirect would hand the conversation, and perhaps a key, to another host.
    let mut builder = Client::builder()
        .redirect(redirect::Policy::none())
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
