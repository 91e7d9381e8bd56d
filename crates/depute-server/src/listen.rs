//! A server with a port of its own.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::serve::ListenerExt;
use depute::Error;
use tokio::net::{TcpListener, TcpSocket, ToSocketAddrs, lookup_host};
use tokio_util::sync::CancellationToken;

use crate::problem::Problem;
use crate::{Server, Stopper, mistake};

const BACKLOG: u32 = 4096;
/// How long clients get to read their last events.
const FAREWELL: Duration = Duration::from_secs(1);

/// A server that has its port.
#[must_use]
pub struct Listening {
    listener: TcpListener,
    address: SocketAddr,
    router: Router,
    stopper: Stopper,
}

impl Server {
    /// Takes a port. Any address but loopback needs a [`token`](Self::token).
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Listening, Error> {
        let address = lookup_host(address).await.ok().and_then(|found| found.min());
        let address = address.ok_or_else(|| mistake("the address to listen on is not known"))?;
        if self.guard.is_open() && !address.ip().is_loopback() {
            let fix = "set a token, as in DEPUTE_TOKEN";
            return Err(mistake(format!("other machines can reach {}; {fix}", address.ip())));
        }
        let (router, stopper) = self.routes()?;
        let nothing = async || Problem::new(StatusCode::NOT_FOUND, "there is nothing at this path");
        let (listener, address) = listen(address).map_err(|error| {
            mistake(format!("cannot listen on {address}: {error}; choose another port"))
        })?;
        raise_file_limit();
        Ok(Listening { listener, address, router: router.fallback(nothing), stopper })
    }
}

fn listen(address: SocketAddr) -> std::io::Result<(TcpListener, SocketAddr)> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    let address = socket.local_addr()?;
    Ok((socket.listen(BACKLOG)?, address))
}

/// A run has two sockets, and the usual limit of 1,024 files would stop us far below our own.
fn raise_file_limit() {
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let limit = getrlimit(Resource::Nofile);
        let wanted = limit.maximum.unwrap_or(10_240).min(65_536);
        let current = limit.current.map(|current| current.max(wanted));
        let _ = setrlimit(Resource::Nofile, Rlimit { current, ..limit });
    }
}

impl Listening {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `signal` completes, and then stops as [`Stopper::stop`] does.
    pub async fn serve_until(self, signal: impl Future<Output = ()>) -> Result<(), Error> {
        let closing = CancellationToken::new();
        let listener = self.listener.tap_io(|socket| _ = socket.set_nodelay(true));
        let serving = axum::serve(listener, self.router)
            .with_graceful_shutdown(closing.clone().cancelled_owned());
        let stopping = async {
            signal.await;
            self.stopper.stop().await;
            closing.cancel();
            tokio::time::sleep(FAREWELL).await;
        };
        tokio::select! {
            served = serving => served.map_err(|error| mistake(error.to_string())),
            () = stopping => Ok(()),
        }
    }
}
