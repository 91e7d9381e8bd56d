//! A model for all three protocols, whose name is its script: `STEPS-ARGUMENTS-DELAY-ANSWER`.
//!
//! It calls `tool_0` so many times with so many bytes, waits so many milliseconds before each
//! reply, and answers with so many bytes.

#[allow(clippy::unwrap_used)]
#[path = "../../crates/depute/tests/it/support/server.rs"]
mod server;

use std::time::Duration;

use anyhow::Result;
use axum::body::Body;
use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Response, Uri};
use depute::json;
use server::{Sent, call, render, say};

/// Each result begins with this, so that the steps so far can be counted without parsing.
pub(crate) const MARK: &str = "RESULT#";

pub(crate) async fn serve() -> Result<()> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(u16::MAX.into())?;
    println!("http://{}/v1", listener.local_addr()?);
    let app = axum::Router::new().fallback(reply).layer(DefaultBodyLimit::disable());
    tokio::spawn(async { axum::serve(listener, app).await });
    tokio::task::spawn_blocking(|| std::io::read_to_string(std::io::stdin())).await??;
    Ok(())
}

async fn reply(uri: Uri, raw: String) -> Response<Body> {
    let script = raw.split('"').nth(3).unwrap_or_default();
    let mut numbers = script.split('-').map(|number| number.parse().unwrap_or(0));
    let [steps, arguments, delay, answer]: [usize; 4] =
        std::array::from_fn(|_| numbers.next().unwrap_or(0));
    if delay > 0 {
        tokio::time::sleep(Duration::from_millis(delay as u64)).await;
    }
    let done = raw.matches(MARK).count();
    let turn = match done < steps {
        true => call("tool_0", json!({"text": prose(arguments)})),
        false => say(json!({"text": prose(answer)}).to_string()),
    };
    let body =
        json!({"stream": raw.get(..80).is_some_and(|head| head.contains(r#""stream":true"#))});
    render(
        turn,
        &Sent { raw: String::new(), body, headers: HeaderMap::new(), path: uri.to_string() },
        done,
    )
}

/// Text with the quotes and line breaks that JSON must escape.
pub(crate) fn prose(bytes: usize) -> String {
    const LINE: &str = "A \"tent\" for two weighs little,\nand packs small enough for a bicycle. ";
    LINE.repeat(bytes / LINE.len() + 1)[..bytes].into()
}
