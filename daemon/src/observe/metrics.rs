//! HTTP, for Prometheus and for load balancers. Nothing here exists unless `[metrics]` is configured.

mod text;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use crate::handle::NodeHandle;
use crate::os::threads;

/// One more closes the oldest, so that idle connections cannot keep a health check out.
const MAX_CONNECTIONS: usize = 32;
const CONNECTION_TIME: Duration = Duration::from_secs(5);
const MAX_REQUEST: usize = 16 << 10;
/// Each scrape costs the protocol thread a report.
const SCRAPE_GAP: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(1);
const PATHS: &str = "/metrics\n/health/quorate\n/health/leader\n";

struct Site {
    handle: NodeHandle,
    cluster: String,
    next_scrape: Mutex<Instant>,
}

pub fn spawn(address: SocketAddr, cluster: String, handle: NodeHandle) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let site = Arc::new(Site { handle, cluster, next_scrape: Instant::now().into() });
    threads::spawn("metrics", move || runtime.block_on(async { accept(listen(address).await, site).await })).map(drop)
}

/// Quorum must not depend on this port, so a failure is only logged, and tried again.
async fn listen(address: SocketAddr) -> TcpListener {
    let mut said = false;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => {
                info!("metrics are at http://{}/metrics", listener.local_addr().unwrap_or(address));
                return listener;
            }
            Err(cause) if !said => warn!("cannot serve metrics on {address}: {cause}; trying again every second"),
            Err(_) => {}
        }
        said = true;
        sleep(RETRY).await;
    }
}

async fn accept(listener: TcpListener, site: Arc<Site>) {
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(RETRY / 20).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() >= MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::spawn(serve(stream, site.clone())));
        // A request that is here already is answered before a crowd can push it out.
        tokio::task::yield_now().await;
    }
}

async fn serve(stream: TcpStream, site: Arc<Site>) {
    let service = service_fn(|request| {
        let site = &site;
        async move { Ok::<_, Infallible>(site.answer(request.method(), request.uri().path()).await) }
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
    let _ = timeout(CONNECTION_TIME, http.serve_connection(TokioIo::new(stream), service)).await;
}

impl Site {
    async fn answer(&self, method: &Method, path: &str) -> Response<String> {
        let (status, _) = self.handle.status();
        let leads = status.lease.is_some_and(|lease| lease.leader == Some(status.node_id));
        let health = |holds, word| match holds {
            true => (StatusCode::OK, format!("{word}\n")),
            false => (StatusCode::SERVICE_UNAVAILABLE, format!("not {word}\n")),
        };
        let (code, body) = match path.trim_end_matches('/') {
            // HAProxy checks with OPTIONS unless it is told otherwise.
            _ if !matches!(*method, Method::GET | Method::HEAD | Method::OPTIONS) => {
                (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".to_owned())
            }
            "/metrics" => self.scrape().await,
            "/health" | "/health/quorate" => health(status.lease.is_some(), "quorate"),
            "/health/leader" => health(leads, "leader"),
            _ => (StatusCode::NOT_FOUND, format!("quorumd serves:\n{PATHS}")),
        };
        let mut response = Response::new(body);
        *response.status_mut() = code;
        let kind = "text/plain; version=0.0.4; charset=utf-8";
        for (name, value) in [(CONTENT_TYPE, kind), (CACHE_CONTROL, "no-store"), (ALLOW, "GET, HEAD, OPTIONS")] {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn scrape(&self) -> (StatusCode, String) {
        let mut turn = self.next_scrape.lock().await;
        sleep_until(*turn).await;
        *turn = Instant::now() + SCRAPE_GAP;
        match self.handle.report().await {
            Ok(mut report) => {
                let now;
                (report.status, now) = self.handle.status();
                (StatusCode::OK, text::render(&self.cluster, &report, self.handle.vitals(), self.handle.files(), now))
            }
            Err(gone) => (StatusCode::SERVICE_UNAVAILABLE, format!("{gone}\n")),
        }
    }
}
