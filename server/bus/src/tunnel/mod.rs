//! Carries a gRPC call over NATS: one [`Parcel`](despina_proto::cluster::Parcel) holds the request,
//! and numbered [`Piece`]s hold the response.
//!
//! NATS drops the messages that a slow reader does not take, and tells nobody when a peer
//! disappears. So the tunnel has its own flow control, in which the member sends at most one window
//! beyond what the client has read, and both sides send heartbeats.

mod caller;
mod server;

use std::time::Duration;

use bytes::Bytes;
use despina_proto::cluster::{Header, Piece};
use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) use self::caller::{CallError, call};
pub use self::server::{CallHandler, Listener};
use crate::Bus;

/// Marks the response to a call that the member did not take, so that the client tries another.
pub(crate) const REFUSED_HEADER: &str = "despina-turned-away";
/// Marks a later step of a sequence, which a member takes even while it is stopping.
pub(crate) const CONTINUES_SEQUENCE_HEADER: &str = "despina-continues-sequence";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long the other side may be silent before it is taken to have gone.
const PEER_TIMEOUT: Duration = Duration::from_secs(6);
/// How far a member may send ahead of what the client has read, as [`window_cost`] counts it.
const WINDOW_BYTES: u64 = 1 << 20;

/// Returns the subject on which a member takes calls.
fn subject(bus: &Bus, member: u64) -> String {
    bus.subject(format_args!("call.{member}"))
}

/// Returns how much of the window a piece uses. A small piece counts as 1 KiB, so that the window
/// bounds the number of pieces too. Headers and heartbeats are free.
fn window_cost(piece: &Piece) -> u64 {
    if piece.data.is_empty() { 0 } else { piece.data.len().max(1024) as u64 }
}

fn encode_headers(headers: &HeaderMap) -> Vec<Header> {
    let header = |(name, value): (&HeaderName, &HeaderValue)| Header {
        name: name.to_string(),
        value: Bytes::copy_from_slice(value.as_bytes()),
    };
    headers.iter().map(header).collect()
}

/// Converts a peer's headers, dropping any that are invalid or beyond the limit.
fn decode_headers(headers: Vec<Header>) -> HeaderMap {
    const MAX_HEADERS: usize = 100;
    let header = |Header { name, value }| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::from_maybe_shared(value).ok()?))
    };
    headers.into_iter().take(MAX_HEADERS).filter_map(header).collect()
}
