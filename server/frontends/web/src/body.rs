//! Reading a request's body within the limit, and sending a response's without joining its parts.

use std::{
    convert::Infallible,
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use despina_tensor::{BufferMut, Error, Result};
use futures_util::Stream;
use http::{
    HeaderMap, HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_TYPE, EXPECT},
};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use smallvec::{IntoIter, SmallVec};

use crate::Charge;

pub const JSON: HeaderValue = HeaderValue::from_static("application/json");
pub const EVENT_STREAM: HeaderValue = HeaderValue::from_static("text/event-stream; charset=utf-8");

/// A length in a header costs a client nothing, so it earns only this much room in advance.
const MAX_RESERVED_BYTES: usize = 16 << 20;
/// How long the rest of a refused body is read, so that its sender gets to see the refusal.
const DISCARD_TIME: Duration = Duration::from_secs(10);

/// A request's body.
pub trait Incoming: http_body::Body<Data = Bytes, Error = Error> + Unpin {
    /// Takes over the charge for what has been read so far.
    fn take_charge(&mut self) -> Charge;

    /// Stops counting it, because the rest will only be discarded.
    fn give_up(&mut self);
}

impl<B: Incoming> Incoming for &mut B {
    fn take_charge(&mut self) -> Charge {
        B::take_charge(self)
    }

    fn give_up(&mut self) {
        B::give_up(self);
    }
}

/// A whole body or message. Keep its charge until a model's queue counts what was made of it.
pub struct Received {
    pub bytes: Bytes,
    pub charge: Charge,
}

impl Deref for Received {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Collects the parts of a body or a message.
pub struct Joiner {
    whole: BufferMut,
    padding: usize,
    declared: usize,
    byte_size: usize,
}

impl Joiner {
    /// `declared` is the size that the client gave. The byte at `aligned_at` will be aligned.
    pub fn new(declared: usize, aligned_at: usize) -> Self {
        let padding = aligned_at.wrapping_neg() % 8;
        let mut whole = BufferMut::with_capacity(padding + declared.min(MAX_RESERVED_BYTES));
        whole.extend_from_slice(&[0; 8][..padding]);
        Self { whole, padding, declared, byte_size: 0 }
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    pub fn push(&mut self, part: &[u8]) {
        self.whole.extend_from_slice(part);
        self.byte_size += part.len();
        // A body that is well under way has earned all its room, which saves copying it as it grows.
        if self.byte_size >= self.declared / 32 {
            self.whole.reserve(self.declared.saturating_sub(self.byte_size));
        }
    }

    pub fn finish(self) -> Bytes {
        self.whole.freeze().slice(self.padding..)
    }
}

/// The largest body, before and after decompression, and what to do about one that is larger.
#[derive(Clone, Copy)]
pub struct Limit {
    pub byte_size: usize,
    pub advice: &'static str,
}

/// A body that has to be joined is placed so that the byte at `aligned_at` is aligned.
pub async fn read(
    headers: &HeaderMap,
    mut body: impl Incoming,
    limit: Limit,
    aligned_at: impl FnOnce() -> usize,
) -> Result<Received> {
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared > limit.byte_size {
        refuse(headers, body).await;
        return Err(too_large(&format!("the body has {declared} bytes"), limit));
    }
    match join(&mut body, declared, limit, aligned_at).await {
        Ok(bytes) => Ok(Received { bytes, charge: body.take_charge() }),
        Err(error) => {
            discard(body).await;
            Err(error)
        }
    }
}

async fn join(
    body: &mut impl Incoming,
    declared: usize,
    limit: Limit,
    aligned_at: impl FnOnce() -> usize,
) -> Result<Bytes> {
    let Some(first) = next(body).await? else { return Ok(Bytes::new()) };
    if first.len() == declared {
        return Ok(first);
    }
    let mut whole = Joiner::new(declared, aligned_at());
    let mut part = Some(first);
    while let Some(bytes) = part {
        let byte_size = whole.byte_size() + bytes.len();
        if byte_size > limit.byte_size {
            return Err(too_large(&format!("the body has at least {byte_size} bytes"), limit));
        }
        whole.push(&bytes);
        // So that the connection can read into the same buffer again.
        drop(bytes);
        part = next(body).await?;
    }
    Ok(whole.finish())
}

/// Lets a client finish sending a body that is not wanted, or it would meet a reset and not our answer.
pub async fn refuse(headers: &HeaderMap, body: impl Incoming) {
    if !headers.contains_key(EXPECT) {
        discard(body).await;
    }
}

async fn next(body: &mut impl Incoming) -> Result<Option<Bytes>> {
    Ok(body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok()))
}

async fn discard(mut body: impl Incoming) {
    body.give_up();
    let to_the_end = async { while let Ok(Some(_)) = next(&mut body).await {} };
    let _ = Box::pin(tokio::time::timeout(DISCARD_TIME, to_the_end)).await;
}

pub(crate) fn too_large(finding: &str, Limit { byte_size, advice }: Limit) -> Error {
    Error::invalid(format!("{finding}, over the limit of {byte_size} bytes; {advice}"))
}

/// A response's bytes: in the buffers that they were made in, or as they are made.
pub struct Body {
    parts: IntoIter<[Bytes; 2]>,
    stream: Option<Pin<Box<dyn Stream<Item = Bytes> + Send>>>,
}

impl Body {
    /// The stream is dropped when the client goes.
    pub fn stream(stream: impl Stream<Item = Bytes> + Send + 'static) -> Self {
        Self { stream: Some(Box::pin(stream)), ..Self::from_iter([]) }
    }

    pub(crate) fn parts(&self) -> &[Bytes] {
        self.parts.as_slice()
    }

    pub(crate) fn byte_size(&self) -> usize {
        self.parts().iter().map(Bytes::len).sum()
    }
}

impl FromIterator<Bytes> for Body {
    fn from_iter<I: IntoIterator<Item = Bytes>>(parts: I) -> Self {
        let parts: SmallVec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        Self { parts: parts.into_iter(), stream: None }
    }
}

impl From<Vec<u8>> for Body {
    fn from(bytes: Vec<u8>) -> Self {
        Self::from_iter([bytes.into()])
    }
}

impl http_body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let next = match &mut self.stream {
            Some(stream) => stream.as_mut().poll_next(context),
            None => Poll::Ready(self.parts.next()),
        };
        next.map(|part| part.map(|part| Ok(Frame::data(part))))
    }

    fn is_end_stream(&self) -> bool {
        self.stream.is_none() && self.parts().is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        match self.stream {
            Some(_) => SizeHint::new(),
            None => SizeHint::with_exact(self.byte_size() as u64),
        }
    }
}

pub fn respond(
    status: StatusCode,
    content_type: HeaderValue,
    body: impl Into<Body>,
) -> Response<Body> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    if response.body().stream.is_some() {
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Or nginx would hold the events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    }
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
