//! A gRPC call over NATS: one message for the request, and numbered pieces for the response.
//!
//! NATS drops what a slow reader does not take, and tells nobody when a peer goes. So the member
//! sends only a window ahead of what the client has read, and each side gives a sign of life.

mod caller;
mod server;

use std::time::Duration;

use bytes::Bytes;
use despina_proto::cluster::{Header, Piece};
use http::{HeaderMap, HeaderName, HeaderValue};

pub(crate) use self::caller::{Failure, call};
pub use self::server::Listener;
use crate::Bus;

/// A header on the answer to a call that the member did not take.
pub(crate) const TURNED_AWAY: &str = "despina-turned-away";
/// A header on a later step of a sequence, which a stopping member does not turn away.
pub(crate) const CONTINUES: &str = "despina-continues-sequence";
const BEAT: Duration = Duration::from_secs(1);
/// After this, the other side is taken to have gone.
const SILENCE: Duration = Duration::from_secs(6);
const WINDOW_BYTES: u64 = 1 << 20;

fn subject(bus: &Bus, member: u64) -> String {
    bus.subject(format_args!("call.{member}"))
}

/// What a piece takes of the window, which so bounds their count too.
fn weight(piece: &Piece) -> u64 {
    if piece.data.is_empty() { 0 } else { piece.data.len().max(1024) as u64 }
}

fn pack(headers: &HeaderMap) -> Vec<Header> {
    let header = |(name, value): (&HeaderName, &HeaderValue)| Header {
        name: name.to_string(),
        value: Bytes::copy_from_slice(value.as_bytes()),
    };
    headers.iter().map(header).collect()
}

fn unpack(headers: Vec<Header>) -> HeaderMap {
    const MAX_HEADERS: usize = 100;
    let header = |Header { name, value }| {
        Some((HeaderName::try_from(name).ok()?, HeaderValue::from_maybe_shared(value).ok()?))
    };
    headers.into_iter().take(MAX_HEADERS).filter_map(header).collect()
}
