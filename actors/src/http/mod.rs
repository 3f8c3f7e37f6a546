//! The metrics and admin listeners: hyper on actors with threads of their own, away from capture.
//! They use no io_uring, so the loader runs where that is denied.

mod admin;
pub(crate) mod exposition;
mod record_metrics;
mod status;

use std::convert::Infallible;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use async_io::Async;
use dz_runtime::{Actor, Context, executor};
use futures_lite::future;
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::CONTENT_TYPE;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, StatusCode};

use crate::board::Board;
pub(crate) use admin::answer as answer_admin;

/// Beyond this the oldest is dropped, so idle clients cannot lock a scraper out.
const CONNECTIONS_MAX: usize = 128;
const CONNECTION_LIFE: Duration = Duration::from_secs(20);
const REQUEST_MAX: usize = 16 << 10;

pub(crate) type Request = hyper::Request<Incoming>;
pub(crate) type Response = hyper::Response<Full<Bytes>>;

/// `key` is where the configuration gives `addr`.
pub(crate) fn listen(key: &str, addr: SocketAddr) -> anyhow::Result<TcpListener> {
    crate::patiently(|| TcpListener::bind(addr)).map_err(|error| {
        anyhow::anyhow!("{key}: cannot listen on {addr}: {error}; choose a free port")
    })
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(CONTENT_TYPE, hyper::header::HeaderValue::from_static(content_type));
    response
}

fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    respond(status, "text/plain; charset=utf-8", body)
}

pub(crate) fn answer_metrics(board: &Board, request: &Request) -> Response {
    let probe = |problems: Vec<String>| match problems.is_empty() {
        true => text(StatusCode::OK, "ok\n"),
        false => text(StatusCode::SERVICE_UNAVAILABLE, problems.join("\n") + "\n"),
    };
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/healthz") => probe(board.unhealthy()),
        (&Method::GET, "/readyz") => probe(board.unready()),
        _ => answer_scrape(request, || record_metrics::render(board)),
    }
}

/// Serves `/metrics` and nothing else.
pub(crate) fn answer_scrape(request: &Request, render: impl FnOnce() -> String) -> Response {
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/metrics") => respond(StatusCode::OK, exposition::CONTENT_TYPE, render()),
        _ => text(StatusCode::NOT_FOUND, ""),
    }
}

/// An actor that answers one request on each connection.
pub(crate) struct Server<F> {
    listener: Async<TcpListener>,
    answer: F,
}

impl<F: Fn(&Request) -> Response + Send + 'static> Server<F> {
    pub fn new(listener: TcpListener, answer: F) -> io::Result<Self> {
        Ok(Self { listener: Async::new(listener)?, answer })
    }

    async fn converse(&self, stream: Async<TcpStream>) {
        let service =
            service_fn(|request| future::ready(Ok::<_, Infallible>((self.answer)(&request))));
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).half_close(true).max_buf_size(REQUEST_MAX);
        let connection = builder.serve_connection(smol_hyper::rt::FuturesIo::new(stream), service);
        executor::within(CONNECTION_LIFE, connection).await;
    }
}

impl<F: Fn(&Request) -> Response + Send + 'static> Actor for Server<F> {
    async fn run(&mut self, context: &Context) -> anyhow::Result<()> {
        // Oldest first. They are few enough to poll all at each wake.
        let mut connections = Vec::<Pin<Box<dyn Future<Output = ()>>>>::new();
        while !context.stop.is_requested() {
            let conversing = future::poll_fn(|waker| {
                connections.retain_mut(|it| it.as_mut().poll(waker).is_pending());
                Poll::Pending
            });
            let stop = async {
                context.stop.requested().await;
                None
            };
            let accepting = future::or(stop, async { Some(self.listener.accept().await) });
            let Some(accepted) = future::or(conversing, accepting).await else { break };
            context.fault_point();
            match accepted {
                Ok((stream, _)) => connections.push(Box::pin(self.converse(stream))),
                // Out of descriptors, the listener stays readable.
                Err(_) => executor::sleep(Duration::from_millis(10)).await,
            }
            if connections.len() > CONNECTIONS_MAX {
                drop(connections.remove(0));
            }
        }
        Ok(())
    }
}
