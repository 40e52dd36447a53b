//! Compressed bodies. HTTP's `deflate` is the zlib format.

use std::io::{self, Read, Write};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use flate2::{Compression, bufread, write};
use http::{
    HeaderMap, HeaderValue, Response,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};

use crate::Offload;
use crate::body::{Body, Limit, too_large};

/// The most that deflate can expand.
const MAX_RATIO: usize = 1032;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    Gzip,
    Deflate,
}

impl Coding {
    fn named(name: &str) -> Option<Self> {
        [Self::Gzip, Self::Deflate]
            .into_iter()
            .find(|coding| name.trim().eq_ignore_ascii_case(coding.name()))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
        }
    }

    /// The first of ours with the highest weight, unless the client prefers none.
    pub fn accepted(headers: &HeaderMap) -> Option<Self> {
        let mut best = (0.0, None);
        for choice in headers.get(ACCEPT_ENCODING)?.to_str().ok()?.split(',') {
            let (name, weight) = choice.split_once(';').unwrap_or((choice, "q=1"));
            let weight: f32 = weight
                .trim()
                .strip_prefix("q=")
                .and_then(|weight| weight.parse().ok())
                .unwrap_or(0.0);
            let coding = Self::named(name);
            if weight > best.0 && (coding.is_some() || name.trim() == "identity") {
                best = (weight, coding);
            }
        }
        best.1
    }

    pub async fn compress(
        self,
        offload: &Offload,
        response: Response<Body>,
    ) -> Result<Response<Body>> {
        let (mut head, body) = response.into_parts();
        head.headers.insert(CONTENT_ENCODING, HeaderValue::from_static(self.name()));
        let compressed = offload.run(body.byte_size(), move || {
            let mut compressed = Vec::new();
            let fill = |encoder: &mut dyn Write| {
                body.parts().iter().try_for_each(|part| encoder.write_all(part))
            };
            // Dropping an encoder finishes it.
            let written = match self {
                Self::Gzip => {
                    fill(&mut write::GzEncoder::new(&mut compressed, Compression::fast()))
                }
                Self::Deflate => {
                    fill(&mut write::ZlibEncoder::new(&mut compressed, Compression::fast()))
                }
            };
            written.map(|()| compressed).map_err(|error| Error::internal(error.to_string()))
        });
        Ok(Response::from_parts(head, compressed.await?.into()))
    }

    fn expand(self, body: &[u8], limit: Limit) -> Result<Bytes> {
        let (mut whole, mut rest, most) =
            (Vec::new(), body, (limit.byte_size as u64).saturating_add(1));
        let read = match self {
            Self::Gzip => {
                bufread::MultiGzDecoder::new(&mut rest).take(most).read_to_end(&mut whole)
            }
            Self::Deflate => {
                bufread::ZlibDecoder::new(&mut rest).take(most).read_to_end(&mut whole)
            }
        };
        if whole.len() > limit.byte_size {
            return Err(too_large("the body is larger once decompressed", limit));
        }
        match read.and_then(|_| {
            if rest.is_empty() {
                Ok(())
            } else {
                Err(io::Error::other("more bytes follow its end"))
            }
        }) {
            Ok(()) => Ok(whole.into()),
            Err(error) => Err(Error::invalid(format!(
                "Content-Encoding says {}, but the body is not: {error}",
                self.name()
            ))),
        }
    }
}

pub async fn decompress(
    offload: &Offload,
    headers: &HeaderMap,
    body: Bytes,
    limit: Limit,
) -> Result<Bytes> {
    let Some(name) =
        headers.get(CONTENT_ENCODING).filter(|name| *name != "identity" && !name.is_empty())
    else {
        return Ok(body);
    };
    let coding = name.to_str().ok().and_then(Coding::named);
    let coding = coding.ok_or_else(|| {
        Error::invalid(format!("Content-Encoding must be gzip, deflate or identity, not {name:?}"))
    })?;
    offload.run(body.len().saturating_mul(MAX_RATIO), move || coding.expand(&body, limit)).await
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
