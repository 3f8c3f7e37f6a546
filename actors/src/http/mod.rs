//! The metrics and admin listeners: hyper on an executor of their own, away from capture.
//! They use no io_uring, so the loader runs where that is denied.

mod admin;
pub(crate) mod exposition;
mod record_metrics;
mod status;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

use async_executor::{LocalExecutor, Task};
use async_io::{Async, Timer};
use dz_runtime::Context;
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

/// Answers one request on each connection, until the actor is stopped.
pub(crate) fn serve(
    listener: &TcpListener,
    context: &Context,
    answer: impl Fn(&Request) -> Response + 'static,
) -> anyhow::Result<()> {
    let (listener, tasks) = (Async::new(listener.try_clone()?)?, LocalExecutor::new());
    let answer = Rc::new(answer);
    let accepting = async {
        let mut connections = VecDeque::<Task<()>>::new();
        loop {
            let accepted = listener.accept().await;
            context.fault_point();
            let Ok((stream, _)) = accepted else {
                // Out of descriptors, the listener stays readable.
                Timer::after(Duration::from_millis(10)).await;
                continue;
            };
            connections.retain(|connection| !connection.is_finished());
            if connections.len() == CONNECTIONS_MAX {
                connections.pop_front();
            }
            let answer = answer.clone();
            connections.push_back(tasks.spawn(async move {
                let service =
                    service_fn(|request| future::ready(Ok::<_, Infallible>(answer(&request))));
                let mut builder = http1::Builder::new();
                builder.keep_alive(false).half_close(true).max_buf_size(REQUEST_MAX);
                let connection =
                    builder.serve_connection(smol_hyper::rt::FuturesIo::new(stream), service);
                future::or(async { _ = connection.await }, async {
                    _ = Timer::after(CONNECTION_LIFE).await
                })
                .await;
            }));
            future::yield_now().await;
        }
    };
    async_io::block_on(tasks.run(future::or(context.stop.requested(), accepting)));
    Ok(())
}
