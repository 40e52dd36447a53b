//! Reads a request's body within its limit, and sends a response's body without joining its parts.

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

/// The most memory that is reserved before a body's bytes arrive. A client can declare any length
/// at no cost to itself.
const MAX_RESERVED_BYTES: usize = 16 << 20;
/// How long the rest of a refused body is read, so that its sender gets to see the refusal.
const DISCARD_TIME: Duration = Duration::from_secs(10);

/// A request's body that counts against the [`IncomingBudget`](crate::IncomingBudget).
pub trait RequestBody: http_body::Body<Data = Bytes, Error = Error> + Unpin {
    /// Takes over the charge for what has been read so far.
    fn take_charge(&mut self) -> Charge;

    /// Stops counting the body against the budget, because the rest of it will only be discarded.
    fn stop_counting(&mut self);
}

impl<B: RequestBody> RequestBody for &mut B {
    fn take_charge(&mut self) -> Charge {
        B::take_charge(self)
    }

    fn stop_counting(&mut self) {
        B::stop_counting(self);
    }
}

/// A whole HTTP body or gRPC message. Keep its charge until a model's queue counts the request that
/// was decoded from it.
pub struct ReceivedBody {
    pub bytes: Bytes,
    pub charge: Charge,
}

impl Deref for ReceivedBody {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Collects the parts of an HTTP body or a gRPC message into one buffer.
pub struct BodyBuffer {
    whole: BufferMut,
    /// The zeros in front of the body, which align a chosen byte of it.
    padding: usize,
    /// The size that the client has declared.
    declared: usize,
    /// The bytes that have been pushed so far.
    byte_size: usize,
}

impl BodyBuffer {
    /// Makes a buffer for a body whose client has declared this size. The byte at the offset
    /// `aligned_at` will be aligned to 8 bytes, so that a tensor which begins there needs no copy.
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
        // Once a 32nd of the body has arrived, all of it is reserved, which saves copying it as it grows.
        if self.byte_size >= self.declared / 32 {
            self.whole.reserve(self.declared.saturating_sub(self.byte_size));
        }
    }

    pub fn finish(self) -> Bytes {
        self.whole.freeze().slice(self.padding..)
    }
}

/// The limit on a body's size, which applies both before and after decompression.
#[derive(Clone, Copy)]
pub struct BodyLimit {
    pub byte_size: usize,
    /// What the error tells the sender of a larger body to do.
    pub advice: &'static str,
}

/// Reads a whole body, or fails if it is over the limit.
///
/// A body that arrives in one part is not copied. Any other is placed so that the byte at the offset
/// `aligned_at()` is aligned.
pub async fn read(
    headers: &HeaderMap,
    mut body: impl RequestBody,
    limit: BodyLimit,
    aligned_at: impl FnOnce() -> usize,
) -> Result<ReceivedBody> {
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared > limit.byte_size {
        refuse(headers, body).await;
        return Err(too_large(&format!("the body has {declared} bytes"), limit));
    }
    match read_parts(&mut body, declared, limit, aligned_at).await {
        Ok(bytes) => Ok(ReceivedBody { bytes, charge: body.take_charge() }),
        Err(error) => {
            discard(body).await;
            Err(error)
        }
    }
}

async fn read_parts(
    body: &mut impl RequestBody,
    declared: usize,
    limit: BodyLimit,
    aligned_at: impl FnOnce() -> usize,
) -> Result<Bytes> {
    let Some(first) = next_part(body).await? else { return Ok(Bytes::new()) };
    if first.len() == declared {
        return Ok(first);
    }
    let mut whole = BodyBuffer::new(declared, aligned_at());
    let mut part = Some(first);
    while let Some(bytes) = part {
        let byte_size = whole.byte_size() + bytes.len();
        if byte_size > limit.byte_size {
            return Err(too_large(&format!("the body has at least {byte_size} bytes"), limit));
        }
        whole.push(&bytes);
        // Dropping the part lets the connection read into the same buffer again.
        drop(bytes);
        part = next_part(body).await?;
    }
    Ok(whole.finish())
}

/// Reads and drops a body that is not wanted. A client that is still sending would otherwise get a
/// TCP reset in place of the response. A client that sent `Expect` waits to be asked for its body.
pub async fn refuse(headers: &HeaderMap, body: impl RequestBody) {
    if !headers.contains_key(EXPECT) {
        discard(body).await;
    }
}

async fn next_part(body: &mut impl RequestBody) -> Result<Option<Bytes>> {
    Ok(body.frame().await.transpose()?.and_then(|frame| frame.into_data().ok()))
}

/// Reads and drops the rest of a body, for at most [`DISCARD_TIME`].
async fn discard(mut body: impl RequestBody) {
    body.stop_counting();
    let to_the_end = async { while let Ok(Some(_)) = next_part(&mut body).await {} };
    let _ = Box::pin(tokio::time::timeout(DISCARD_TIME, to_the_end)).await;
}

pub(crate) fn too_large(finding: &str, BodyLimit { byte_size, advice }: BodyLimit) -> Error {
    Error::invalid(format!("{finding}, over the limit of {byte_size} bytes; {advice}"))
}

/// A response's body. It is either a few finished parts, which stay in the buffers that they were
/// made in, or a stream of parts that are sent as they are made.
pub struct Body {
    parts: IntoIter<[Bytes; 2]>,
    stream: Option<Pin<Box<dyn Stream<Item = Bytes> + Send>>>,
}

impl Body {
    /// Makes a streamed body. The stream is dropped when the client disconnects.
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

/// Makes a response. A streamed one also gets the headers that keep proxies from buffering it.
pub fn respond(
    status: StatusCode,
    content_type: HeaderValue,
    body: impl Into<Body>,
) -> Response<Body> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    if response.body().stream.is_some() {
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        // Without this header, nginx would hold the events back.
        response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    }
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    response
}
