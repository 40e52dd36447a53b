//! Reading a request's body within the limit, and sending a response's without joining its parts.

use std::{
    convert::Infallible,
    fmt::Display,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use despina_tensor::{BufferMut, Error, Result};
use http::{HeaderMap, header::EXPECT};
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use smallvec::{IntoIter, SmallVec};

use super::HEADER_LENGTH;

/// A length in a header costs a client nothing, so it earns only this much room in advance.
const MAX_RESERVED_BYTES: usize = 16 << 20;
/// How long the rest of a refused body is read, so that its sender gets to see the refusal.
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub(super) async fn read<B>(headers: &HeaderMap, mut body: B, limit: usize) -> Result<Bytes>
where
    B: http_body::Body<Data = Bytes, Error: Display> + Unpin,
{
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared > limit {
        if !headers.contains_key(EXPECT) {
            discard(body).await;
        }
        return Err(too_large(&format!("the body has {declared} bytes"), limit));
    }
    let Some(first) = next(&mut body).await? else { return Ok(Bytes::new()) };
    if first.len() == declared {
        return Ok(first);
    }
    // Placed so that the first tensor after the JSON is aligned, and needs no second copy.
    let padding =
        header_length(headers).ok().flatten().map_or(0, |length| length.wrapping_neg() % 8);
    let mut whole = BufferMut::with_capacity(padding + declared.min(MAX_RESERVED_BYTES));
    whole.extend_from_slice(&[0; 8][..padding]);
    let (mut part, mut byte_size) = (Some(first), 0);
    while let Some(bytes) = part {
        byte_size += bytes.len();
        if byte_size > limit {
            drop(whole);
            discard(body).await;
            return Err(too_large(&format!("the body has at least {byte_size} bytes"), limit));
        }
        whole.extend_from_slice(&bytes);
        // So that the connection can read into the same buffer again.
        drop(bytes);
        part = next(&mut body).await?;
    }
    Ok(whole.freeze().slice(padding..))
}

async fn next<B>(body: &mut B) -> Result<Option<Bytes>>
where
    B: http_body::Body<Data = Bytes, Error: Display> + Unpin,
{
    match body.frame().await {
        Some(Ok(frame)) => Ok(frame.into_data().ok()),
        Some(Err(error)) => Err(Error::invalid(format!("the body did not arrive whole: {error}"))),
        None => Ok(None),
    }
}

async fn discard(mut body: impl http_body::Body<Data = Bytes, Error: Display> + Unpin) {
    let to_the_end = async { while let Ok(Some(_)) = next(&mut body).await {} };
    let _ = Box::pin(tokio::time::timeout(DISCARD_TIME, to_the_end)).await;
}

pub(super) fn too_large(finding: &str, limit: usize) -> Error {
    Error::invalid(format!(
        "{finding}, over the limit of {limit} bytes; raise --http-max-input-size, or use shared memory"
    ))
}

pub(super) fn header_length(headers: &HeaderMap) -> Result<Option<usize>> {
    let parse = |value: &http::HeaderValue| {
        let length = value.to_str().ok().and_then(|text| text.parse().ok());
        length.ok_or_else(|| {
            Error::invalid(format!(
                "Inference-Header-Content-Length must be a number of bytes, not {value:?}"
            ))
        })
    };
    headers.get(HEADER_LENGTH).map(parse).transpose()
}

/// A response's bytes, in the buffers that they were made in.
pub struct Body(IntoIter<[Bytes; 2]>);

impl Body {
    pub(super) fn parts(&self) -> &[Bytes] {
        self.0.as_slice()
    }

    pub(super) fn byte_size(&self) -> usize {
        self.parts().iter().map(Bytes::len).sum()
    }
}

impl FromIterator<Bytes> for Body {
    fn from_iter<I: IntoIterator<Item = Bytes>>(parts: I) -> Self {
        Self(parts.into_iter().filter(|part| !part.is_empty()).collect::<SmallVec<_>>().into_iter())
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
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(|part| Ok(Frame::data(part))))
    }

    fn is_end_stream(&self) -> bool {
        self.parts().is_empty()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.byte_size() as u64)
    }
}
