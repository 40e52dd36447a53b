//! Compresses and decompresses bodies, in the content codings `gzip` and `deflate`.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes, buf::Reader};
use despina_tensor::{Error, Result};
use flate2::{Compression, bufread, write};
use http::{
    HeaderMap, HeaderValue, Response,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};

use crate::{
    Offload,
    body::{Body, BodyLimit, ReceivedBody, too_large},
};

/// A body is decompressed in steps, whose outputs grow from the first of these sizes to the second.
const FIRST_STEP_BYTES: usize = 16 << 10;
const LARGEST_STEP_BYTES: usize = 4 << 20;

/// A compression format, which HTTP calls a content coding.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    Gzip,
    /// HTTP's `deflate` is the zlib format, and not a raw deflate stream.
    Deflate,
}

impl Coding {
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::Gzip, Self::Deflate]
            .into_iter()
            .find(|coding| name.trim().eq_ignore_ascii_case(coding.name()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    /// Returns the supported coding with the highest weight in `Accept-Encoding`, and the first of
    /// equals. Returns `None` if the client accepts neither coding, or prefers `identity`.
    pub fn accepted(headers: &HeaderMap) -> Option<Self> {
        let mut best = None;
        let mut best_weight = 0.0;
        for choice in headers.get(ACCEPT_ENCODING)?.to_str().ok()?.split(',') {
            let (name, weight) = choice.split_once(';').unwrap_or((choice, "q=1"));
            let weight: f32 = weight
                .trim()
                .strip_prefix("q=")
                .and_then(|weight| weight.parse().ok())
                .unwrap_or(0.0);
            let coding = Self::from_name(name);
            if weight > best_weight && (coding.is_some() || name.trim() == "identity") {
                best = coding;
                best_weight = weight;
            }
        }
        best
    }

    /// Compresses a finished response, and sets its `Content-Encoding`.
    pub async fn compress(
        self,
        offload: &Offload,
        response: Response<Body>,
    ) -> Result<Response<Body>> {
        let (mut head, body) = response.into_parts();
        head.headers.insert(CONTENT_ENCODING, HeaderValue::from_static(self.name()));
        let compressed =
            offload.run(body.byte_size(), move || self.append(body.parts(), Vec::new()));
        Ok(Response::from_parts(head, compressed.await?.into()))
    }

    /// Compresses `parts` onto the end of `output`.
    pub fn append(self, parts: &[Bytes], mut output: Vec<u8>) -> Result<Vec<u8>> {
        let fill =
            |encoder: &mut dyn Write| parts.iter().try_for_each(|part| encoder.write_all(part));
        // Dropping an encoder finishes it.
        let written = match self {
            Self::Gzip => fill(&mut write::GzEncoder::new(&mut output, Compression::fast())),
            Self::Deflate => fill(&mut write::ZlibEncoder::new(&mut output, Compression::fast())),
        };
        written.map(|()| output).map_err(|error| Error::internal(error.to_string()))
    }

    /// Decompresses a body. Returns `None` if the result would have more than `max_bytes`.
    ///
    /// The result's size is unknown until the end, so it is made in steps that grow. Each is charged
    /// before the next begins, and waits its turn among work of its own size.
    pub async fn decompress(
        self,
        offload: &Offload,
        ReceivedBody { bytes, mut charge }: ReceivedBody,
        max_bytes: usize,
    ) -> Result<Option<ReceivedBody>> {
        let compressed_bytes = bytes.len();
        let mut state =
            Decompression { decompressor: Decompressor::new(self, bytes), output: Vec::new() };
        let mut step_bytes = FIRST_STEP_BYTES;
        loop {
            let wanted = step_bytes.min((max_bytes - state.output.len()).saturating_add(1));
            // Empty blocks take time and yield no bytes, so a step may have to read all the input.
            let work_bytes = wanted.max(compressed_bytes);
            let step = move || {
                let is_done = state.advance(wanted).map_err(|error| {
                    Error::invalid(format!("it is marked as {}, but is not: {error}", self.name()))
                })?;
                charge.resize(compressed_bytes + state.output.len())?;
                Ok((state, charge, is_done))
            };
            let is_done;
            (state, charge, is_done) = offload.run(work_bytes, step).await?;
            if state.output.len() > max_bytes {
                return Ok(None);
            }
            if is_done {
                charge.force(state.output.len());
                return Ok(Some(ReceivedBody { bytes: state.output.into(), charge }));
            }
            step_bytes = (step_bytes * 16).min(LARGEST_STEP_BYTES);
        }
    }
}

/// A body that has been decompressed in part.
struct Decompression {
    decompressor: Decompressor,
    output: Vec<u8>,
}

enum Decompressor {
    Gzip(Box<bufread::MultiGzDecoder<Reader<Bytes>>>),
    Deflate(Box<bufread::ZlibDecoder<Reader<Bytes>>>),
}

impl Decompressor {
    fn new(coding: Coding, bytes: Bytes) -> Self {
        match coding {
            Coding::Gzip => Self::Gzip(bufread::MultiGzDecoder::new(bytes.reader()).into()),
            Coding::Deflate => Self::Deflate(bufread::ZlibDecoder::new(bytes.reader()).into()),
        }
    }
}

impl Decompression {
    /// Decompresses up to `byte_size` more bytes, and returns whether those were the last.
    fn advance(&mut self, byte_size: usize) -> io::Result<bool> {
        let output = &mut self.output;
        let mut read =
            |decompressor: &mut dyn Read| decompressor.take(byte_size as u64).read_to_end(output);
        let (count, rest) = match &mut self.decompressor {
            Decompressor::Gzip(decompressor) => (read(decompressor)?, decompressor.get_ref()),
            Decompressor::Deflate(decompressor) => (read(decompressor)?, decompressor.get_ref()),
        };
        let is_done = count < byte_size;
        if is_done && rest.get_ref().has_remaining() {
            return Err(io::Error::other("more bytes follow its end"));
        }
        Ok(is_done)
    }
}

/// Decompresses a request's body as its `Content-Encoding` says, or returns it as it is.
pub async fn decompress(
    offload: &Offload,
    headers: &HeaderMap,
    body: ReceivedBody,
    limit: BodyLimit,
) -> Result<ReceivedBody> {
    let Some(name) =
        headers.get(CONTENT_ENCODING).filter(|name| *name != "identity" && !name.is_empty())
    else {
        return Ok(body);
    };
    let coding = name.to_str().ok().and_then(Coding::from_name);
    let coding = coding.ok_or_else(|| {
        Error::invalid(format!("Content-Encoding must be gzip, deflate or identity, not {name:?}"))
    })?;
    let decompressed = Box::pin(coding.decompress(offload, body, limit.byte_size)).await;
    let decompressed =
        decompressed.map_err(|error| error.context("the body, with its Content-Encoding"))?;
    decompressed.ok_or_else(|| too_large("the body is larger once decompressed", limit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_clients_weights_choose_the_coding() {
        for (header, expected) in [
            ("br, deflate, gzip", Some(Coding::Deflate)),
            ("deflate;q=0.5, GZIP; q=0.8", Some(Coding::Gzip)),
            ("gzip;q=0", None),
            ("gzip;q=0.5, identity", None),
        ] {
            let headers =
                HeaderMap::from_iter([(ACCEPT_ENCODING, HeaderValue::from_static(header))]);
            assert_eq!(Coding::accepted(&headers), expected, "{header}");
        }
    }
}
