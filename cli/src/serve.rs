//! What the commands that listen share.

use crate::http::RUNTIME;
use crate::report::log;
use anyhow::{Context, Result};
use axum::Router;
use axum::http::{StatusCode, header::CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use std::net::{SocketAddr, ToSocketAddrs};
use tokio::signal::unix::{SignalKind, signal};

/// Takes `HOST:PORT`, or a port alone for loopback.
pub fn parse_address(text: &str) -> Result<SocketAddr> {
    let port = text.trim_start_matches(':').parse::<u16>();
    let addresses = port.map_or_else(|_| text.to_socket_addrs(), |port| ("127.0.0.1", port).to_socket_addrs());
    addresses.ok().and_then(Iterator::min).context("write it as HOST:PORT, such as 127.0.0.1:8000")
}

pub fn json(status: u16, body: Vec<u8>) -> Response {
    (StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY), [(CONTENT_TYPE, "application/json")], body)
        .into_response()
}

pub fn error(status: u16, message: &str) -> Response {
    json(
        status,
        serde_json::json!({"error": {"code": status, "message": message, "type": "invalid_request_error"}})
            .to_string()
            .into(),
    )
}

/// Serves until SIGTERM, and then ends the responses under way.
pub fn run(address: SocketAddr, router: Router) -> Result<()> {
    RUNTIME.block_on(async {
        let listener =
            tokio::net::TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
        let mut stop = signal(SignalKind::terminate())?;
        log(format_args!("listening on http://{}", listener.local_addr()?));
        let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
        Ok(axum::serve(listener, router).with_graceful_shutdown(async move { _ = stop.recv().await }).await?)
    })
}
