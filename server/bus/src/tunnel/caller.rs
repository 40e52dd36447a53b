//! The client's side of a call.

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

use super::{BEAT, SILENCE, WINDOW_BYTES, pack, subject, unpack, weight};
use crate::{Bus, connection::ask};

pub(crate) enum Failure {
    /// The member never took the call.
    Absent,
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Dropping the future, or the response's body, cancels the call.
pub(crate) async fn call(
    bus: &Bus,
    member: u64,
    head: &Parts,
    body: Bytes,
) -> Result<Response<Body>, Failure> {
    let (path, headers) = (head.uri.path().to_owned(), pack(&head.headers));
    let parcel = Parcel { path, headers, body, ..Parcel::default() };
    let (size, limit) = (parcel.encoded_len(), bus.client.max_payload());
    if size > limit {
        return Err(Failure::Other(Error::invalid(format!(
            "the request has {size} bytes, over the limit of {limit} that NATS has; only tensors go another way, so put the bulk into one"
        ))));
    }
    let line = Line {
        client: bus.client.clone(),
        subject: subject(bus, member),
        inbox: bus.client.new_inbox(),
    };
    let messages = ask(bus.client.subscribe(line.inbox.clone())).await?;
    let ((arrivals, mut pieces), (read, progress)) = (mpsc::unbounded_channel(), watch::channel(0));
    tokio::spawn(async move {
        if let Err(failure) = line.carry(parcel, messages, &arrivals, progress).await {
            let _ = arrivals.send(Err(failure));
            let _ = line.send(Parcel { cancels: true, ..Parcel::default() }).await;
        }
    });
    let first = pieces.recv().await.ok_or(Failure::Absent)??;
    let frames = stream::poll_fn(move |context| {
        pieces.poll_recv(context).map(|piece| {
            Some(match piece? {
                Ok(piece) if piece.headers.is_empty() => {
                    read.send_modify(|read| *read += weight(&piece));
                    Ok(Frame::data(piece.data))
                }
                Ok(piece) => Ok(Frame::trailers(unpack(piece.headers))),
                Err(Failure::Other(error)) => Err(Status::unavailable(error.message())),
                Err(Failure::Absent) => Err(Status::unavailable("the member has gone")),
            })
        })
    });
    let mut response = Response::new(Body::new(StreamBody::new(frames)));
    *response.headers_mut() = unpack(first.headers);
    Ok(response)
}

struct Line {
    client: Client,
    subject: String,
    inbox: String,
}

impl Line {
    async fn send(&self, parcel: Parcel) -> Result<()> {
        let (subject, inbox) = (self.subject.clone(), self.inbox.clone());
        ask(self.client.publish_with_reply(subject, inbox, parcel.encode_to_vec().into())).await
    }

    /// The window is what bounds `arrivals`.
    async fn carry(
        &self,
        request: Parcel,
        mut messages: Subscriber,
        arrivals: &mpsc::UnboundedSender<Result<Piece, Failure>>,
        mut read: watch::Receiver<u64>,
    ) -> Result<(), Failure> {
        self.send(request).await?;
        let (mut expected, mut received, mut told, mut heard) = (0, 0, 0, Instant::now());
        let mut beats = interval_at(heard + BEAT, BEAT);
        let lost = |expected, what: &str| match expected {
            0 => Failure::Absent,
            _ => Error::unavailable(format!("the member {what} before the call ended")).into(),
        };
        loop {
            let message = tokio::select! {
                biased;
                () = arrivals.closed() => return Err(Failure::Absent),
                message = messages.next() => message,
                () = sleep_until(heard + SILENCE) => return Err(lost(expected, "or NATS fell silent")),
                () = async {
                    tokio::select! {
                        _ = beats.tick() => {}
                        _ = read.wait_for(|read| read - told >= WINDOW_BYTES / 4) => {}
                    }
                } => {
                    told = *read.borrow();
                    self.send(Parcel { read: told, ..Parcel::default() }).await?;
                    continue;
                }
            };
            // NATS itself answers, with a status, if nobody listens.
            let message = message.filter(|message| message.status.is_none());
            let piece = message.and_then(|message| Piece::decode(message.payload).ok());
            let piece = piece.ok_or_else(|| lost(expected, "went away"))?;
            if piece.number != expected {
                return Err(Failure::Other(Error::unavailable(format!(
                    "NATS lost a part of the response: piece {} came in place of {expected}",
                    piece.number
                ))));
            } else if received > told + WINDOW_BYTES && weight(&piece) > 0 {
                return Err(Error::internal("the member sent more than was asked for").into());
            }
            (expected, received, heard) = (expected + 1, received + weight(&piece), Instant::now());
            let is_last = piece.is_last;
            if !(piece.headers.is_empty() && piece.data.is_empty()) {
                let _ = arrivals.send(Ok(piece));
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
