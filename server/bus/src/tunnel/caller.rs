//! The client's side of a tunnelled call.

use async_nats::{Client, Subscriber};
use bytes::Bytes;
use despina_proto::cluster::{Parcel, Piece};
use despina_tensor::{Error, Result};
use futures_util::{StreamExt, stream};
use http::{Response, request::Parts};
use http_body::Frame;
use http_body_util::StreamBody;
use prost::Message;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, interval_at, sleep_until},
};
use tonic::{Status, body::Body};

use super::{
    HEARTBEAT_INTERVAL, PEER_TIMEOUT, WINDOW_BYTES, decode_headers, encode_headers, subject,
    window_cost,
};
use crate::{Bus, connection::with_timeout};

/// Why a tunnelled call failed.
pub(crate) enum CallError {
    /// The member never took the call, so it is safe to try another.
    NotTaken,
    Other(Error),
}

impl From<Error> for CallError {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Calls one member, and returns once the response's headers have arrived. Dropping the future, or
/// the response's body, cancels the call.
pub(crate) async fn call(
    bus: &Bus,
    member: u64,
    head: &Parts,
    body: Bytes,
) -> Result<Response<Body>, CallError> {
    let parcel = Parcel {
        path: head.uri.path().to_owned(),
        headers: encode_headers(&head.headers),
        body,
        ..Parcel::default()
    };
    let size = parcel.encoded_len();
    let limit = bus.client.max_payload();
    if size > limit {
        return Err(CallError::Other(Error::invalid(format!(
            "the request has {size} bytes, over the limit of {limit} that NATS has; only tensors go another way, so put the bulk into one"
        ))));
    }
    let call = OutgoingCall {
        client: bus.client.clone(),
        subject: subject(bus, member),
        inbox: bus.client.new_inbox(),
    };
    let messages = with_timeout(bus.client.subscribe(call.inbox.clone())).await?;
    let (piece_sender, mut pieces) = mpsc::unbounded_channel();
    let (read_sender, read) = watch::channel(0);
    // A task drives the call, so that heartbeats go on while the caller is not reading.
    tokio::spawn(async move {
        if let Err(error) = call.run(parcel, messages, &piece_sender, read).await {
            let _ = piece_sender.send(Err(error));
            let _ = call.send(Parcel { cancels: true, ..Parcel::default() }).await;
        }
    });
    let first = pieces.recv().await.ok_or(CallError::NotTaken)??;
    let frames = stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|piece| {
            Some(match piece? {
                Ok(piece) if piece.headers.is_empty() => {
                    read_sender.send_modify(|read| *read += window_cost(&piece));
                    Ok(Frame::data(piece.data))
                }
                Ok(piece) => Ok(Frame::trailers(decode_headers(piece.headers))),
                Err(CallError::Other(error)) => Err(Status::unavailable(error.message())),
                Err(CallError::NotTaken) => Err(Status::unavailable("the member has gone")),
            })
        })
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    *response.headers_mut() = decode_headers(first.headers);
    Ok(response)
}

/// The two subjects of a call that this process is making.
struct OutgoingCall {
    client: Client,
    /// The member's subject, to which parcels go.
    subject: String,
    /// The reply subject, on which pieces arrive. It also identifies the call to the member.
    inbox: String,
}

impl OutgoingCall {
    async fn send(&self, parcel: Parcel) -> Result<()> {
        let payload = parcel.encode_to_vec().into();
        with_timeout(self.client.publish_with_reply(
            self.subject.clone(),
            self.inbox.clone(),
            payload,
        ))
        .await
    }

    /// Sends the request, and passes the response's pieces on to `pieces` until the last one. The
    /// channel needs no bound, since the window limits what the member may send.
    ///
    /// `read` counts what the caller has consumed, which is acknowledged to the member.
    async fn run(
        &self,
        request: Parcel,
        mut messages: Subscriber,
        pieces: &mpsc::UnboundedSender<Result<Piece, CallError>>,
        mut read: watch::Receiver<u64>,
    ) -> Result<(), CallError> {
        self.send(request).await?;
        let mut next_number = 0;
        // These two count in units of `window_cost`.
        let mut received = 0;
        let mut acknowledged = 0;
        let mut last_heard = Instant::now();
        let mut heartbeats = interval_at(last_heard + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        // A member that has sent nothing at all is treated as one that never took the call.
        let lost = |next_number, what: &str| match next_number {
            0 => CallError::NotTaken,
            _ => Error::unavailable(format!("the member {what} before the call ended")).into(),
        };
        loop {
            // An acknowledgement doubles as the heartbeat. It goes early once a quarter of the
            // window has been read.
            let message = tokio::select! {
                biased;
                () = pieces.closed() => return Err(CallError::NotTaken),
                message = messages.next() => message,
                () = sleep_until(last_heard + PEER_TIMEOUT) => {
                    return Err(lost(next_number, "or NATS fell silent"));
                }
                () = async {
                    tokio::select! {
                        _ = heartbeats.tick() => {}
                        _ = read.wait_for(|read| read - acknowledged >= WINDOW_BYTES / 4) => {}
                    }
                } => {
                    acknowledged = *read.borrow();
                    self.send(Parcel { read: acknowledged, ..Parcel::default() }).await?;
                    continue;
                }
            };
            // If nobody listens on the subject, NATS itself answers with a status message.
            let message = message.filter(|message| message.status.is_none());
            let piece = message.and_then(|message| Piece::decode(message.payload).ok());
            let piece = piece.ok_or_else(|| lost(next_number, "went away"))?;
            if piece.number != next_number {
                return Err(CallError::Other(Error::unavailable(format!(
                    "NATS lost a part of the response: piece {} came in place of {next_number}",
                    piece.number
                ))));
            }
            if received > acknowledged + WINDOW_BYTES && window_cost(&piece) > 0 {
                return Err(Error::internal("the member sent more than was asked for").into());
            }
            next_number += 1;
            received += window_cost(&piece);
            last_heard = Instant::now();
            let is_last = piece.is_last;
            let is_empty = piece.headers.is_empty() && piece.data.is_empty();
            if !is_empty {
                let _ = pieces.send(Ok(piece));
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
