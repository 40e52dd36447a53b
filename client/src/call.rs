//! The headers, routing hints and deadline of a gRPC call, which go beside its message.

use std::time::Duration;

use despina_bus::SequenceStep;
use tokio::time::Instant;
use tonic::{
    Code, Status,
    metadata::{AsciiMetadataKey, AsciiMetadataValue},
};

use crate::{Error, Request, Result};

/// The model that a call is about. It travels as an extension of the HTTP request, so that the NATS
/// transport can choose a member that serves the model without decoding the message.
#[derive(Clone)]
pub(crate) struct TargetModel {
    pub name: String,
    pub version: Option<u64>,
}

/// The parts of an inference [`Request`] that belong to the call rather than to its message.
pub(crate) struct CallMetadata {
    model: TargetModel,
    /// Over NATS, this keeps the steps of a sequence on one member.
    sequence: Option<SequenceStep>,
    headers: Vec<(AsciiMetadataKey, AsciiMetadataValue)>,
}

impl CallMetadata {
    /// Fails if one of the request's headers is not valid in gRPC.
    pub fn new(request: &Request) -> Result<Self> {
        let is_set = |flag: &str| request.parameters.get(flag).is_some_and(|value| *value == true);
        let sequence = request.parameters.get("sequence_id").map(|id| SequenceStep {
            id: id.to_string(),
            starts: is_set("sequence_start"),
            ends: is_set("sequence_end"),
        });
        let headers = request.headers.iter().map(|(name, value)| {
            let header = name.parse().ok().zip(value.parse().ok());
            header.ok_or_else(|| Error::invalid(format!("header {name:?} is not plain ASCII text")))
        });
        let headers = headers.collect::<Result<_>>()?;
        let model = TargetModel { name: request.model.clone(), version: request.version };
        Ok(Self { model, sequence, headers })
    }

    /// Adds the headers and the routing hints to a gRPC request.
    pub fn apply<M>(&self, request: tonic::Request<M>) -> tonic::Request<M> {
        let mut request = with_target(request, &self.model.name, self.model.version);
        for (name, value) in self.headers.iter().cloned() {
            request.metadata_mut().append(name, value);
        }
        if let Some(step) = &self.sequence {
            request.extensions_mut().insert(step.clone());
        }
        request
    }
}

/// Marks a gRPC request with its [`TargetModel`].
pub(crate) fn with_target<M>(
    mut request: tonic::Request<M>,
    model: &str,
    version: Option<u64>,
) -> tonic::Request<M> {
    request.extensions_mut().insert(TargetModel { name: model.to_owned(), version });
    request
}

/// Returns the deadline of a call that begins now. A timeout too long for the clock has none.
pub(crate) fn deadline_after(timeout: Option<Duration>) -> Option<Instant> {
    timeout.and_then(|timeout| Instant::now().checked_add(timeout))
}

/// Awaits a call, and cancels it if the deadline passes first.
pub(crate) async fn with_deadline<T>(
    deadline: Option<Instant>,
    call: impl Future<Output = Result<T, Status>>,
) -> Result<T> {
    let result = match deadline {
        Some(deadline) => {
            tokio::time::timeout_at(deadline, call).await.map_err(|_| Error::timed_out())?
        }
        None => call.await,
    };
    result.map_err(|status| call_error(status, deadline))
}

/// Converts the status of a failed call into an error.
///
/// A server may reset a call whose deadline has passed a moment before our own timer fires. A
/// cancellation that close to the deadline is therefore reported as a timeout.
pub(crate) fn call_error(status: Status, deadline: Option<Instant>) -> Error {
    let is_near = |deadline| Instant::now() + Duration::from_millis(5) >= deadline;
    if status.code() == Code::Cancelled && deadline.is_some_and(is_near) {
        Error::timed_out()
    } else {
        Error::from_status(status)
    }
}
