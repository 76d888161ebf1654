//! Carries out a call: the library decides, and this sends and receives.

use super::Proxy;
use crate::http::describe;
use crate::serve;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use commitllm::client::{Action, Call, Delivery};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_blocking;

/// Bytes in a request.
const SHORT: usize = 1 << 14;

/// These describe the application's own connection and body.
const OWN_HEADERS: [&str; 13] = [
    "host",
    "connection",
    "keep-alive",
    "content-length",
    "content-type",
    "content-encoding",
    "transfer-encoding",
    "accept-encoding",
    "expect",
    "te",
    "upgrade",
    "proxy-authorization",
    "origin",
];

/// The headers of the provider's that an application gets. None of them is verified.
fn passed_on(headers: &HeaderMap) -> HeaderMap {
    let is_passed =
        |name: &str| ["retry-after", "x-request-id", "x-ratelimit-"].iter().any(|start| name.starts_with(start));
    headers
        .iter()
        .filter(|(name, _)| is_passed(name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// The application's end of a call.
enum Application {
    Waiting(oneshot::Sender<Response>),
    /// Without a bound, so that a slow reader does not use up the window. A response has a limit of its own.
    Streaming(mpsc::UnboundedSender<Vec<u8>>),
}

impl Application {
    async fn leaves(&mut self) {
        match self {
            Self::Waiting(sender) => sender.closed().await,
            Self::Streaming(sender) => sender.closed().await,
        }
    }

    fn begin_stream(&mut self, headers: HeaderMap) {
        let (sender, mut chunks) = mpsc::unbounded_channel();
        let body = futures_util::stream::poll_fn(move |context| {
            chunks.poll_recv(context).map(|chunk| chunk.map(Ok::<_, Infallible>))
        });
        if let Self::Waiting(waiting) = std::mem::replace(self, Self::Streaming(sender)) {
            waiting
                .send((headers, [("content-type", "text/event-stream")], Body::from_stream(body)).into_response())
                .ok();
        }
    }

    fn send(&self, chunk: Vec<u8>) {
        if let (Self::Streaming(sender), false) = (self, chunk.is_empty()) {
            sender.send(chunk).ok();
        }
    }
}

struct Forwarding {
    proxy: Arc<Proxy>,
    url: String,
    headers: HeaderMap,
    provider_headers: HeaderMap,
    application: Application,
}

impl Forwarding {
    /// Sends the request and relays its response. Gives nothing if the application left before that had all come.
    async fn exchange(&mut self, call: &mut Call, request: Vec<u8>) -> Option<Result<(), reqwest::Error>> {
        let sent = tokio::select! {
            sent = self.proxy.http.post(&self.url, &self.headers, request).send() => sent,
            () = self.application.leaves() => return None,
        };
        let mut response = match sent {
            Ok(response) => response,
            Err(error) => return Some(Err(error)),
        };
        self.provider_headers = passed_on(response.headers());
        if call.head(response.status().as_u16()) {
            self.application.begin_stream(self.provider_headers.clone());
        }
        loop {
            let chunk = tokio::select! {
                chunk = response.chunk() => chunk,
                () = self.application.leaves() => return None,
            };
            match chunk.map(|chunk| call.feed(&chunk?)) {
                Ok(Some(passed)) => self.application.send(passed),
                ended => return Some(ended.map(drop)),
            }
        }
    }

    /// Audits a response if it has been drawn, which blocks, and delivers it.
    fn settle(self, mut call: Call, mut action: Action) {
        let start = Instant::now();
        while let Action::Audit(url, attempt) = &action {
            action = call.opening(self.proxy.http.attempt(url, &self.headers, attempt));
        }
        if let Action::Deliver(delivery) = action {
            self.deliver(*delivery, start.elapsed());
        }
    }

    fn deliver(self, Delivery { status, headers, body, release, report }: Delivery, took: Duration) {
        self.proxy.history.add(report, took);
        match self.application {
            Application::Waiting(waiting) => {
                let mut all = self.provider_headers;
                all.extend(headers.into_iter().filter_map(|(name, value)| {
                    Some((HeaderName::from_static(name), HeaderValue::try_from(value).ok()?))
                }));
                waiting
                    .send((StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), all, body).into_response())
                    .ok();
            }
            streaming => streaming.send(body),
        }
        if let Some((url, body)) = release {
            let request = self.proxy.http.post(&url, &self.headers, body).timeout(Duration::from_secs(10));
            // The application's response goes out first.
            tokio::spawn(async {
                tokio::task::yield_now().await;
                request.send().await
            });
        }
    }

    async fn pass(&self) -> Result<Response, reqwest::Error> {
        let response = self.proxy.http.0.get(&self.url).headers(self.headers.clone()).send().await?;
        Ok((response.status(), [("content-type", "application/json")], Body::from_stream(response.bytes_stream()))
            .into_response())
    }

    async fn run(mut self, method: Method, body: Bytes) {
        match self.proxy.client.call(method.as_str(), &self.url, &body) {
            (Action::Send(request), Some(mut call)) => match self.exchange(&mut call, request).await {
                // Checking a short exchange takes little more than waking another thread would.
                Some(Ok(())) if body.len() < SHORT => match call.end(None) {
                    Action::Deliver(delivery) => self.deliver(*delivery, Duration::ZERO),
                    audit => drop(spawn_blocking(move || self.settle(call, audit))),
                },
                Some(ended) => drop(spawn_blocking(move || {
                    let action = call.end(ended.err().map(describe).as_deref());
                    self.settle(call, action);
                })),
                None => self.proxy.history.add_cancelled(),
            },
            (Action::Deliver(delivery), _) => self.deliver(*delivery, Duration::ZERO),
            _ => {
                let response = self.pass().await.unwrap_or_else(|error| serve::error(502, &describe(error)));
                if let Application::Waiting(waiting) = self.application {
                    waiting.send(response).ok();
                }
            }
        }
    }
}

pub async fn handle(State(proxy): State<Arc<Proxy>>, request: Request) -> Response {
    let (axum::http::request::Parts { method, uri, mut headers, .. }, body) = request.into_parts();
    let path = uri.path().trim_end_matches('/');
    let path = path.strip_prefix("/v1").unwrap_or(path);
    if !["/chat/completions", "/completions", "/models"].contains(&path) {
        return serve::error(
            404,
            "this route cannot be verified; the proxy has /v1/chat/completions, /v1/completions and /v1/models",
        );
    }
    let limit = commitllm::spec::Request::LIMIT;
    let Ok(body) = axum::body::to_bytes(body, limit).await else {
        return serve::error(413, &format!("the request broke off, or has more than {limit} bytes"));
    };
    OWN_HEADERS.iter().for_each(|&name| drop(headers.remove(name)));
    let url =
        format!("{}{path}{}", proxy.upstream.base, uri.query().map_or(String::new(), |query| format!("?{query}")));
    let (waiting, response) = oneshot::channel();
    let forwarding = Forwarding {
        proxy,
        url,
        headers,
        provider_headers: HeaderMap::new(),
        application: Application::Waiting(waiting),
    };
    tokio::spawn(forwarding.run(method, body));
    response.await.unwrap_or_else(|_| serve::error(422, "the response was not checked: a bug in commitllm"))
}
