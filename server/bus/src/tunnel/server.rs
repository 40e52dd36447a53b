//! The member's side of tunnelled calls.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_nats::{Client, Subscriber};
use bytes::Bytes;
use despina_proto::cluster::{Parcel, Piece};
use despina_tensor::{Error, Result};
use futures_util::{StreamExt, future::BoxFuture};
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tonic::{Status, body::Body};

use super::{
    CONTINUES_SEQUENCE_HEADER, HEARTBEAT_INTERVAL, PEER_TIMEOUT, REFUSED_HEADER, WINDOW_BYTES,
    decode_headers, encode_headers, subject, window_cost,
};
use crate::{Bus, connection::with_timeout};

/// The number of calls that may be open at once. Further calls are refused.
const MAX_CALLS: usize = 8192;
const MAX_PIECE_BYTES: usize = 128 << 10;

/// The function that answers a gRPC call.
pub type CallHandler =
    Box<dyn Fn(Request<Full<Bytes>>) -> BoxFuture<'static, Response<Body>> + Send>;

/// The open calls by their reply subjects. Removing a call's sender cancels the call.
type OpenCalls = Mutex<HashMap<String, watch::Sender<Acknowledgement>>>;

/// The latest report from a call's client.
struct Acknowledgement {
    /// How much of the response the client has read, in units of [`window_cost`].
    read: u64,
    arrived: Instant,
}

/// Takes the calls that clients send to this member's subject.
pub struct Listener {
    calls: Arc<OpenCalls>,
    /// Whether the member still takes new calls.
    is_accepting: Arc<AtomicBool>,
}

impl Listener {
    /// Subscribes to the member's subject, and passes each call to `handle`. This goes on for as
    /// long as the runtime lasts, even if the listener is dropped.
    pub async fn start(bus: &Bus, member: u64, handle: CallHandler) -> Result<Self> {
        let messages = with_timeout(bus.client.subscribe(subject(bus, member))).await?;
        Ok(Self::spawn(bus, messages, handle))
    }

    /// Starts the task that answers the calls in `messages`.
    fn spawn(bus: &Bus, mut messages: Subscriber, handle: CallHandler) -> Self {
        let client = bus.client.clone();
        let calls = Arc::<OpenCalls>::default();
        let is_accepting = Arc::new(AtomicBool::new(true));
        let listener = Self { calls: Arc::clone(&calls), is_accepting: Arc::clone(&is_accepting) };
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let Some(inbox) = message.reply.map(|subject| subject.to_string()) else {
                    continue;
                };
                let Ok(parcel) = Parcel::decode(message.payload) else { continue };
                // A parcel cancels a call, acknowledges a part of its response, or opens a new one.
                let mut open = calls.lock();
                if parcel.cancels {
                    open.remove(&inbox);
                    continue;
                }
                if let Some(call) = open.get(&inbox) {
                    call.send_replace(Acknowledgement {
                        read: parcel.read,
                        arrived: Instant::now(),
                    });
                    continue;
                }
                let Ok(mut request) = Request::post(&parcel.path).body(Full::new(parcel.body))
                else {
                    continue;
                };
                *request.headers_mut() = decode_headers(parcel.headers);
                let is_admitted = is_accepting.load(Relaxed)
                    || request.headers().contains_key(CONTINUES_SEQUENCE_HEADER);
                let response = if is_admitted && open.len() < MAX_CALLS {
                    Some(handle(request))
                } else {
                    None
                };
                let (sender, acknowledgement) =
                    watch::channel(Acknowledgement { read: 0, arrived: Instant::now() });
                open.insert(inbox.clone(), sender);
                let mut call = IncomingCall {
                    client: client.clone(),
                    inbox,
                    next_number: 0,
                    sent: 0,
                    acknowledgement,
                };
                let calls = Arc::clone(&calls);
                tokio::spawn(async move {
                    if let Err(error) = call.answer(response).await {
                        tracing::debug!("a call over NATS ended early: {error}");
                    }
                    calls.lock().remove(&call.inbox);
                });
            }
        });
        listener
    }

    /// Refuses new calls from now on, so that their clients go to another member. The steps of
    /// sequences that began here are still taken.
    pub fn stop_accepting(&self) {
        self.is_accepting.store(false, Relaxed);
    }

    /// Returns whether no call is open.
    pub fn is_idle(&self) -> bool {
        self.calls.lock().is_empty()
    }
}

/// A call that this member is answering.
struct IncomingCall {
    client: Client,
    /// The client's reply subject, to which pieces go.
    inbox: String,
    /// The number of the next piece.
    next_number: u64,
    /// How much of the response has been sent, in units of [`window_cost`].
    sent: u64,
    acknowledgement: watch::Receiver<Acknowledgement>,
}

impl IncomingCall {
    /// Sends a response as pieces: its headers, its data, and its trailers. If `response` is
    /// `None`, this sends a refusal instead.
    async fn answer(
        &mut self,
        response: Option<impl Future<Output = Response<Body>>>,
    ) -> Result<()> {
        let (head, mut body) = match response {
            Some(response) => self.keep_alive(response).await?.into_parts(),
            None => {
                let message = format!(
                    "the member is stopping, or has {MAX_CALLS} calls over NATS; try again later"
                );
                let mut refusal = Status::unavailable(message).into_http();
                refusal.headers_mut().insert(REFUSED_HEADER, 1.into());
                refusal.into_parts()
            }
        };
        self.send(Piece { headers: encode_headers(&head.headers), ..Piece::default() }).await?;
        let max_piece_bytes = MAX_PIECE_BYTES.min(self.client.max_payload() / 2).max(1);
        let trailers = loop {
            let mut data = match self.keep_alive(body.frame()).await? {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => data,
                    Err(frame) => break frame.into_trailers().unwrap_or_default(),
                },
                Some(Err(status)) => {
                    let (head, _) = status.into_http::<()>().into_parts();
                    break head.headers;
                }
                None => break Default::default(),
            };
            while !data.is_empty() {
                self.wait_for_window().await?;
                let data = data.split_to(data.len().min(max_piece_bytes));
                self.send(Piece { data, ..Piece::default() }).await?;
            }
        };
        self.send(Piece { headers: encode_headers(&trailers), is_last: true, ..Piece::default() })
            .await
    }

    /// Waits until the client has read enough for another piece to fit into the window.
    async fn wait_for_window(&mut self) -> Result<()> {
        let mut acknowledgement = self.acknowledgement.clone();
        let sent = self.sent;
        let has_room = |latest: &Acknowledgement| sent.saturating_sub(latest.read) < WINDOW_BYTES;
        self.keep_alive(async { _ = acknowledgement.wait_for(has_room).await }).await
    }

    /// Awaits `work`, and sends heartbeats meanwhile. Fails once the client has cancelled the call
    /// or fallen silent.
    async fn keep_alive<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        let mut heartbeat = pin!(sleep(HEARTBEAT_INTERVAL));
        loop {
            let deadline = self.acknowledgement.borrow_and_update().arrived + PEER_TIMEOUT;
            tokio::select! {
                biased;
                changed = self.acknowledgement.changed() => {
                    changed.map_err(|_| Error::unavailable("the client cancelled it"))?;
                }
                () = sleep_until(deadline) => {
                    return Err(Error::unavailable("the client fell silent"));
                }
                outcome = &mut work => return Ok(outcome),
                () = &mut heartbeat => {
                    self.send(Piece::default()).await?;
                    heartbeat.set(sleep(HEARTBEAT_INTERVAL));
                }
            }
        }
    }

    async fn send(&mut self, piece: Piece) -> Result<()> {
        let piece = Piece { number: self.next_number, ..piece };
        self.next_number += 1;
        self.sent += window_cost(&piece);
        with_timeout(self.client.publish(self.inbox.clone(), piece.encode_to_vec().into())).await
    }
}
