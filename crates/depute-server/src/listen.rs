//! A server with a port of its own.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::serve::Listener;
use depute::Error;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpSocket, ToSocketAddrs, lookup_host};

use crate::hub::PATIENCE;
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
    is_open: bool,
}

impl Server {
    /// Takes a port. Any address but loopback needs a [`token`](Self::token).
    pub async fn bind(self, address: impl ToSocketAddrs) -> Result<Listening, Error> {
        let address = lookup_host(address).await.ok().and_then(|found| found.min());
        let address = address.ok_or_else(|| mistake("the address to listen on is not known"))?;
        let is_open = self.guard.is_open();
        if is_open && !address.ip().is_loopback() {
            let fix = "set a token, as in DEPUTE_TOKEN";
            return Err(mistake(format!("other machines can reach {}; {fix}", address.ip())));
        }
        let (router, stopper) = self.routes()?;
        let nothing = async || {
            Problem::new(
                StatusCode::NOT_FOUND,
                "there is nothing at this path; OpenAI clients need /v1/chat/completions",
            )
        };
        let (listener, address) = listen(address).map_err(|error| {
            mistake(format!("cannot listen on {address}: {error}; choose another port"))
        })?;
        raise_file_limit();
        Ok(Listening { listener, address, router: router.fallback(nothing), stopper, is_open })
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

/// Tells the other users of this machine from our own, where the system can.
#[cfg(target_os = "linux")]
fn stranger_test(address: SocketAddr) -> impl Fn(SocketAddr) -> bool {
    let neighbours = crate::neighbours::Neighbours::of(address);
    move |caller| neighbours.as_ref().is_some_and(|known| known.is_stranger(caller))
}

#[cfg(not(target_os = "linux"))]
fn stranger_test(_: SocketAddr) -> impl Fn(SocketAddr) -> bool {
    |_| false
}

impl Listening {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until `signal` completes, and then stops as [`Stopper::stop`] does.
    pub async fn serve_until(self, signal: impl Future<Output = ()>) -> Result<(), Error> {
        let (connections, mut http) = (GracefulShutdown::new(), http1::Builder::new());
        // `axum::serve` would keep a connection that sends nothing for ever.
        http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
        let (mut listener, is_stranger) = (self.listener, stranger_test(self.address));
        let refusal = Router::new().fallback(async || {
            let message = "with no token, this server answers only to the user who runs it; \
                start it with DEPUTE_TOKEN";
            Problem::new(StatusCode::FORBIDDEN, message)
        });
        let accepting = async {
            loop {
                let (socket, caller) = Listener::accept(&mut listener).await;
                let _ = socket.set_nodelay(true);
                let is_refused = self.is_open && is_stranger(caller);
                let routes = if is_refused { &refusal } else { &self.router };
                let service = TowerToHyperService::new(routes.clone());
                tokio::spawn(
                    connections.watch(http.serve_connection(TokioIo::new(socket), service)),
                );
            }
        };
        tokio::select! {
            () = accepting => {}
            () = async { signal.await; self.stopper.stop().await } => {}
        }
        let _ = tokio::time::timeout(FAREWELL, connections.shutdown()).await;
        Ok(())
    }
}
