//! The member's side of each call.

use std::{
    collections::HashMap,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use async_nats::Client;
use bytes::Bytes;
use despina_proto::cluster::{Parcel, Piece};
use despina_tensor::{Error, Result};
use futures_util::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};
use tonic::{Status, body::Body};

use super::{BEAT, CONTINUES, SILENCE, TURNED_AWAY, WINDOW_BYTES, pack, subject, unpack, weight};
use crate::{Bus, connection::ask};

const MAX_CALLS: usize = 8192;
const MAX_PIECE_BYTES: usize = 128 << 10;

/// Each open call by its reply subject, with what its client has read and when it said so.
type Calls = Mutex<HashMap<String, watch::Sender<(u64, Instant)>>>;

/// With whether it still takes calls.
pub struct Listener(Arc<Calls>, Arc<AtomicBool>);

impl Listener {
    /// Serves for as long as the runtime lasts.
    pub async fn start<F: Future<Output = Response<Body>> + Send + 'static>(
        bus: &Bus,
        member: u64,
        handle: impl Fn(Request<Full<Bytes>>) -> F + Send + 'static,
    ) -> Result<Self> {
        let mut messages = ask(bus.client.subscribe(subject(bus, member))).await?;
        let (client, calls) = (bus.client.clone(), Arc::<Calls>::default());
        let is_open = Arc::new(AtomicBool::new(true));
        let listener = Self(Arc::clone(&calls), Arc::clone(&is_open));
        tokio::spawn(async move {
            while let Some(message) = messages.next().await {
                let (Some(inbox), Ok(parcel)) =
                    (message.reply.map(|it| it.to_string()), Parcel::decode(message.payload))
                else {
                    continue;
                };
                let mut open = calls.lock();
                if parcel.cancels {
                    open.remove(&inbox);
                } else if let Some(call) = open.get(&inbox) {
                    call.send_replace((parcel.read, Instant::now()));
                } else if let Ok(mut request) =
                    Request::post(&parcel.path).body(Full::new(parcel.body))
                {
                    *request.headers_mut() = unpack(parcel.headers);
                    let is_welcome =
                        is_open.load(Relaxed) || request.headers().contains_key(CONTINUES);
                    let response = (is_welcome && open.len() < MAX_CALLS).then(|| handle(request));
                    let (sender, read) = watch::channel((0, Instant::now()));
                    open.insert(inbox.clone(), sender);
                    let mut call = Call { client: client.clone(), inbox, number: 0, sent: 0, read };
                    let calls = Arc::clone(&calls);
                    tokio::spawn(async move {
                        if let Err(error) = call.answer(response).await {
                            tracing::debug!("a call over NATS ended early: {error}");
                        }
                        calls.lock().remove(&call.inbox);
                    });
                }
            }
        });
        Ok(listener)
    }

    /// New callers go to another member, other than those whose sequences began here.
    pub fn turn_away(&self) {
        self.1.store(false, Relaxed);
    }

    pub fn is_idle(&self) -> bool {
        self.0.lock().is_empty()
    }
}

struct Call {
    client: Client,
    inbox: String,
    number: u64,
    sent: u64,
    read: watch::Receiver<(u64, Instant)>,
}

impl Call {
    async fn answer(
        &mut self,
        response: Option<impl Future<Output = Response<Body>>>,
    ) -> Result<()> {
        let full = || {
            format!("the member is stopping, or has {MAX_CALLS} calls over NATS; try again later")
        };
        let (head, mut body) = match response {
            Some(response) => self.keep_alive(response).await?.into_parts(),
            None => {
                let mut refusal = Status::unavailable(full()).into_http();
                refusal.headers_mut().insert(TURNED_AWAY, 1.into());
                refusal.into_parts()
            }
        };
        self.send(Piece { headers: pack(&head.headers), ..Piece::default() }).await?;
        let most = MAX_PIECE_BYTES.min(self.client.max_payload() / 2).max(1);
        let trailers = loop {
            let mut data = match self.keep_alive(body.frame()).await? {
                Some(Ok(frame)) => match frame.into_data() {
                    Ok(data) => data,
                    Err(frame) => break frame.into_trailers().unwrap_or_default(),
                },
                Some(Err(status)) => break status.into_http::<()>().into_parts().0.headers,
                None => break Default::default(),
            };
            while !data.is_empty() {
                let (mut read, sent) = (self.read.clone(), self.sent);
                let room = async {
                    _ = read.wait_for(|it| sent.saturating_sub(it.0) < WINDOW_BYTES).await
                };
                self.keep_alive(room).await?;
                let data = data.split_to(data.len().min(most));
                self.send(Piece { data, ..Piece::default() }).await?;
            }
        };
        self.send(Piece { headers: pack(&trailers), is_last: true, ..Piece::default() }).await
    }

    /// Gives signs of life while it waits, and fails once the client has gone.
    async fn keep_alive<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let (mut work, mut beat) = (pin!(work), pin!(sleep(BEAT)));
        loop {
            let deadline = self.read.borrow_and_update().1 + SILENCE;
            tokio::select! {
                biased;
                heard = self.read.changed() => {
                    heard.map_err(|_| Error::unavailable("the client cancelled it"))?;
                }
                () = sleep_until(deadline) => return Err(Error::unavailable("the client fell silent")),
                outcome = &mut work => return Ok(outcome),
                () = &mut beat => {
                    self.send(Piece::default()).await?;
                    beat.set(sleep(BEAT));
                }
            }
        }
    }

    async fn send(&mut self, piece: Piece) -> Result<()> {
        let piece = Piece { number: self.number, ..piece };
        (self.number, self.sent) = (self.number + 1, self.sent + weight(&piece));
        ask(self.client.publish(self.inbox.clone(), piece.encode_to_vec().into())).await
    }
}
