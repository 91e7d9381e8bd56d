//! One request to an HTTP API, tried again where that may help.

use std::error::Error as _;
use std::pin::pin;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use depute_core::wire::{Decoder, Delta, read_error};
use futures_util::{Stream, StreamExt, stream};
use reqwest::header::{CONTENT_TYPE, HeaderMap, LOCATION};
use reqwest::{Method, Response};
use sse_stream::SseByteStream;
use tokio::time::timeout;

use super::client::client_for;
use super::endpoint::Endpoint;
use crate::{ErrorKind, Failure, Live, Provider, Reply, Request};

/// The most bytes in a reply. A stream spends some 300 bytes on each token.
const MAX_STREAM: usize = 256 << 20;
const MAX_BODY: usize = 64 << 20;
const MAX_ERROR_BODY: usize = 1 << 20;
/// How long to wait for the end of a body whose last event has come, to keep the connection.
const LINGER: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(120);

#[async_trait]
impl Provider for Endpoint {
    fn name(&self) -> &str {
        &self.label
    }

    async fn complete(&self, request: &Request, live: &mut Live) -> Result<Reply, Failure> {
        let body = live.encoder.encode(&self.target, request);
        let mut tries = 0;
        loop {
            let mut asked_delay = None;
            let mut failure = match self.send(body.clone()).await {
                Ok(response) => {
                    asked_delay = retry_after(&response);
                    match self.receive(response, request.stream, live).await {
                        Ok(reply) => return Ok(reply),
                        Err(failure) => failure,
                    }
                }
                Err(failure) => failure,
            };
            let delay = asked_delay.unwrap_or_else(|| backoff(tries));
            if !failure.kind.is_transient() || tries >= self.retries || delay > LONGEST_DELAY {
                failure.message = self.redact(&failure.message);
                return Err(failure.within(format_args!("model `{}`", self.label)));
            }
            tries += 1;
            live.reset();
            tokio::time::sleep(delay).await;
        }
    }
}

impl Endpoint {
    async fn send(&self, body: Bytes) -> Result<Response, Failure> {
        let client = client_for(&self.url).map_err(|error| self.unreachable(error))?;
        let mut request = reqwest::Request::new(Method::POST, self.url.clone());
        *request.headers_mut() = self.headers.clone();
        *request.body_mut() = Some(body.into());
        let sent =
            timeout(self.silence, client.execute(request)).await.map_err(|_| self.silent())?;
        sent.map_err(|error| self.unreachable(error))
    }

    async fn receive(
        &self,
        response: Response,
        streams: bool,
        live: &mut Live,
    ) -> Result<Reply, Failure> {
        let status = response.status();
        if status.is_redirection() {
            let place = header(response.headers(), LOCATION.as_str()).unwrap_or("elsewhere");
            let message =
                format!("HTTP {status}: redirects are not followed; set `base_url` for {place}");
            let mut failure = Failure::new(ErrorKind::BadRequest, message);
            failure.status = Some(status.as_u16());
            return Err(failure);
        }
        if !status.is_success() {
            let body = self.read_whole(response, MAX_ERROR_BODY).await.unwrap_or_default();
            return Err(read_error(Some(status.as_u16()), &String::from_utf8_lossy(&body)));
        }
        let kind = header(response.headers(), CONTENT_TYPE.as_str()).unwrap_or_default();
        let is_stream = kind.contains("event-stream")
            || (streams && !kind.contains("json") && !kind.contains("html"));
        let mut decoder = Decoder::new(&self.target);
        let mut pass_on = |delta: Delta| match delta {
            Delta::Text(text) => live.text(text),
            Delta::Reasoning(text) => live.reasoning(text),
        };
        let read = if is_stream {
            self.read_events(response, &mut decoder, &mut pass_on).await
        } else {
            let body = self.read_whole(response, MAX_BODY).await?;
            match std::str::from_utf8(&body) {
                Ok(text) => decoder.whole(text.trim_start_matches('\u{feff}'), &mut |_| {}),
                Err(_) => Err(Failure::new(ErrorKind::Unavailable, "the reply is not UTF-8")),
            }
        };
        decoder.finish(read.err())
    }

    async fn read_whole(&self, response: Response, limit: usize) -> Result<Vec<u8>, Failure> {
        let (mut chunks, mut body) = (pin!(self.chunks(response, limit)), Vec::new());
        while let Some(chunk) = chunks.next().await {
            body.extend_from_slice(&chunk?);
        }
        Ok(body)
    }

    async fn read_events(
        &self,
        response: Response,
        decoder: &mut Decoder<'_>,
        pass_on: &mut (dyn FnMut(Delta) + Send),
    ) -> Result<(), Failure> {
        // Some servers leave their last event unterminated.
        let terminator = stream::iter([Ok(Bytes::from_static(b"\n\n"))]);
        let mut events =
            pin!(SseByteStream::new(self.chunks(response, MAX_STREAM).chain(terminator)));
        while let Some(event) = events.next().await {
            let data = match event {
                Ok(event) => event.data.unwrap_or_default(),
                Err(_) if decoder.has_ended() => break,
                Err(sse_stream::Error::Body(error)) if error.is::<Failure>() => {
                    return error.downcast().map_or(Ok(()), |failure| Err(*failure));
                }
                Err(error) => {
                    let message = format!("the stream could not be read: {error}");
                    return Err(Failure::new(ErrorKind::Unavailable, message));
                }
            };
            if decoder.event(&data, pass_on)? {
                let _ = timeout(LINGER, events.next()).await;
                break;
            }
        }
        Ok(())
    }

    /// The body as it arrives, until it is too long or the server too quiet.
    fn chunks(
        &self,
        response: Response,
        limit: usize,
    ) -> impl Stream<Item = Result<Bytes, Failure>> {
        let mut body = response.bytes_stream();
        let mut quiet = Box::pin(tokio::time::sleep(self.silence));
        let (mut size, mut is_waiting) = (0, false);
        stream::poll_fn(move |cx| {
            use std::task::Poll;
            let Poll::Ready(chunk) = body.poll_next_unpin(cx) else {
                if !std::mem::replace(&mut is_waiting, true) {
                    quiet.set(tokio::time::sleep(self.silence));
                }
                return quiet.as_mut().poll(cx).map(|()| Some(Err(self.silent())));
            };
            is_waiting = false;
            Poll::Ready(chunk.map(|chunk| {
                let chunk = chunk.map_err(|error| self.unreachable(error))?;
                size += chunk.len();
                if size > limit {
                    let message = format!("the reply is over the limit of {} MiB", limit >> 20);
                    return Err(Failure::new(ErrorKind::BadReply, message));
                }
                Ok(chunk)
            }))
        })
    }

    fn silent(&self) -> Failure {
        let message =
            format!("timed out after {:?} of silence; raise the model's `timeout`", self.silence);
        Failure::new(ErrorKind::Timeout, message)
    }

    fn unreachable(&self, error: reqwest::Error) -> Failure {
        let error = error.without_url();
        let causes = std::iter::successors(error.source(), |cause| (*cause).source());
        let cause = causes.last().map_or(error.to_string(), ToString::to_string);
        let message = format!("the connection to {} failed: {cause}", self.url.authority());
        Failure::new(ErrorKind::Unavailable, message)
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Some providers send the header with replies that succeed, where it means nothing.
fn retry_after(response: &Response) -> Option<Duration> {
    let seconds = Some(response).filter(|response| !response.status().is_success());
    Duration::try_from_secs_f64(header(seconds?.headers(), "retry-after")?.parse().ok()?).ok()
}

/// Half a second, doubling up to eight, less up to a quarter so that clients spread out.
fn backoff(tries: u32) -> Duration {
    let jitter = f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX) / 4.0;
    Duration::from_millis(500 << tries.min(4)).mul_f64(1.0 - jitter)
}
