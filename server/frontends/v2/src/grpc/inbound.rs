//! Reads the messages of a call that may be large. Each is cut from the call's body, counted
//! against the budget for incoming bytes, and decompressed.
//!
//! tonic would decompress on the connection's thread, and count nothing.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use despina_tensor::{Error, ErrorKind};
use despina_web::{Offload, ReceivedBody, RequestBody, body::BodyBuffer, coding::Coding};
use http::HeaderMap;
use http_body_util::BodyExt;
use tonic::Status;

use super::{PREFIX_BYTES, to_status};

pub const ENCODING: &str = "grpc-encoding";
pub const ACCEPT_ENCODING: &str = "grpc-accept-encoding";
const RAISE_LIMIT: &str = "raise --grpc-max-message-size, or use shared memory";

/// Reads gRPC's length-prefixed messages from a request's body.
pub struct MessageReader<B> {
    body: B,
    /// The bytes of the last frame that have not been consumed.
    rest: Bytes,
    coding: Option<Coding>,
    /// The limit on a message's size, both before and after decompression.
    max_bytes: usize,
    pub offload: Arc<Offload>,
}

/// Returns the compression of a call's messages, or `None` if they are not compressed.
pub fn coding(headers: &HeaderMap) -> Result<Option<Coding>, Status> {
    let Some(name) = headers.get(ENCODING).filter(|name| *name != "identity") else {
        return Ok(None);
    };
    if let Some(coding) = name.to_str().ok().and_then(Coding::from_name) {
        return Ok(Some(coding));
    }
    let message = format!("{ENCODING} must be gzip, deflate or identity, not {name:?}");
    let mut status = Status::unimplemented(message);
    let accepted = tonic::metadata::MetadataValue::from_static("gzip,deflate,identity");
    status.metadata_mut().insert(ACCEPT_ENCODING, accepted);
    Err(status)
}

impl<B: RequestBody> MessageReader<B> {
    /// Returns a reader of `body`. `first` is what has been read from the body already.
    pub fn new(
        body: B,
        first: Bytes,
        coding: Option<Coding>,
        max_bytes: usize,
        offload: Arc<Offload>,
    ) -> Self {
        Self { body, rest: first, coding, max_bytes, offload }
    }

    /// Returns the message of a call that takes exactly one.
    pub async fn only(&mut self) -> Result<ReceivedBody, Status> {
        let message = self.next().await?;
        let message = message.ok_or_else(|| Status::internal("the call has no message"))?;
        if self.fill().await.map_err(to_status)? {
            return Err(Status::internal(
                "the call has more than one message; use ModelStreamInfer",
            ));
        }
        Ok(message)
    }

    /// Returns the next message, or `None` at the end of the body. The status is `CANCELLED` if the
    /// client goes away between two messages.
    pub async fn next(&mut self) -> Result<Option<ReceivedBody>, Status> {
        match self.fill().await {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Invalid => {
                return Err(Status::cancelled(error.message()));
            }
            Err(error) => return Err(to_status(error)),
        }
        let prefix = self.take(PREFIX_BYTES).await?;
        let byte_size = (&prefix[1..]).get_u32() as usize;
        let max_bytes = self.max_bytes;
        if byte_size > max_bytes {
            return Err(Status::out_of_range(format!(
                "the message has {byte_size} bytes, over the limit of {max_bytes}; {RAISE_LIMIT}"
            )));
        }
        let coding = match (prefix[0], self.coding) {
            (0, _) => None,
            (1, Some(coding)) => Some(coding),
            (flag, _) => {
                return Err(Status::internal(format!(
                    "the message's flag for compression is {flag}; it must be 0, or 1 with a {ENCODING}"
                )));
            }
        };
        let bytes = self.take(byte_size).await?;
        let mut message = ReceivedBody { bytes, charge: self.body.take_charge() };
        message.charge.force(byte_size);
        let Some(coding) = coding else { return Ok(Some(message)) };
        match Box::pin(coding.decompress(&self.offload, message, max_bytes)).await {
            Ok(Some(message)) => Ok(Some(message)),
            Ok(None) => Err(Status::resource_exhausted(format!(
                "the message is larger once decompressed, over the limit of {max_bytes} bytes; {RAISE_LIMIT}"
            ))),
            Err(error) => Err(to_status(error.context("the message"))),
        }
    }

    /// Returns the next `byte_size` bytes. They share the connection's buffer only if they are few,
    /// and so are about to be copied.
    async fn take(&mut self, byte_size: usize) -> Result<Bytes, Status> {
        if byte_size <= self.rest.len().min(super::SMALL_BYTES) {
            return Ok(self.rest.split_to(byte_size));
        }
        // A request ends with its last tensor. If the buffer's end is aligned, so is that tensor,
        // which then needs no second copy.
        let mut whole = BodyBuffer::new(byte_size, byte_size);
        while whole.byte_size() < byte_size {
            if !self.fill().await.map_err(to_status)? {
                return Err(Status::internal("the call ends in the middle of a message"));
            }
            let count = self.rest.len().min(byte_size - whole.byte_size());
            whole.push(&self.rest.split_to(count));
        }
        Ok(whole.finish())
    }

    /// Waits until `rest` has bytes. Returns false if the body has ended.
    async fn fill(&mut self) -> Result<bool, Error> {
        while self.rest.is_empty() {
            // Releasing the empty frame lets the connection read into the same buffer again.
            self.rest = Bytes::new();
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.rest = frame?.into_data().unwrap_or_default();
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use despina_proto::ModelInferRequest;
    use despina_web::IncomingBudget;
    use http_body_util::Full;
    use prost::Message;

    use super::*;
    use crate::grpc::{SMALL_BYTES, decode};

    #[tokio::test]
    async fn the_last_tensor_of_a_large_request_is_aligned_whatever_comes_before_it() {
        let budget = IncomingBudget::new(1 << 30, Duration::from_secs(60));
        let offload = Arc::new(Offload::new(1));
        for length in 1..=8 {
            let request = ModelInferRequest {
                id: "7".repeat(length),
                raw_input_contents: vec![vec![1; 8 * SMALL_BYTES].into()],
                ..Default::default()
            };
            let message = request.encode_to_vec();
            let wire = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            let body = budget.meter(Full::new(Bytes::from(wire)));
            let mut inbound =
                MessageReader::new(body, Bytes::new(), None, 1 << 30, Arc::clone(&offload));
            let received = inbound.only().await.unwrap();
            let decoded = decode::inference(&offload, received).await.unwrap().message;
            assert_eq!(decoded, request);
            assert_eq!(decoded.raw_input_contents[0].as_ptr().addr() % 8, 0);
        }
    }
}
