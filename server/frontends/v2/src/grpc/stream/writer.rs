//! Turns a stream's answers into the frames of its body, and counts what the client has not read.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_core::{Parameter, Response};
use despina_plane::STATUS_CODE_PARAMETER;
use despina_tensor::Result;
use despina_web::coding::Coding;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use tonic::Status;

use super::StreamFlowState;
use crate::grpc::{
    connection::GrpcConnection,
    infer::{self, RequestIdentity},
    outbound::{self, MessageParts},
    to_status,
};

/// One message for the client: a response to a request, or the request's error.
pub struct StreamAnswer {
    pub identity: RequestIdentity,
    pub outcome: Result<Response>,
    /// Whether the request ends with this answer. It is sent as `triton_final_response`.
    pub is_last: bool,
}

/// What a failed request does to its stream.
#[derive(Clone, Copy, PartialEq)]
enum OnError {
    /// The error is sent as a message, and the stream goes on.
    Message,
    /// The message also has the error's status code, as a parameter.
    MessageWithCode,
    /// The error ends the call. A client asks for that with the header `triton_grpc_error`.
    End,
}

/// Encodes one answer at a time, and hands out its frames.
pub struct AnswerWriter {
    connection: Arc<GrpcConnection>,
    on_error: OnError,
    pub coding: Option<Coding>,
    /// The answer that is being compressed, if any.
    compressing: Option<BoxFuture<'static, Result<MessageParts>>>,
    frames: VecDeque<Bytes>,
    /// How many bytes have been put into frames since the stream began.
    written_bytes: usize,
    /// If this is `None`, the body is polled only as the client reads, so nothing counts as unread.
    flow_state: Option<Arc<StreamFlowState>>,
}

impl StreamAnswer {
    /// Returns about how much memory the answer holds.
    pub fn byte_size(&self) -> usize {
        let RequestIdentity { model_name, model_version, id } = &self.identity;
        let content =
            self.outcome.as_ref().map_or_else(|error| error.message().len(), Response::byte_size);
        super::BOOKKEEPING_BYTES + model_name.len() + model_version.len() + id.len() + content
    }
}

impl AnswerWriter {
    pub fn new(
        connection: Arc<GrpcConnection>,
        headers: &HeaderMap,
        flow_state: Option<Arc<StreamFlowState>>,
    ) -> Self {
        let asks = |name| headers.get(name).is_some_and(|value| value == "true");
        let on_error = if asks("triton_grpc_error") {
            OnError::End
        } else if asks(STATUS_CODE_PARAMETER) {
            OnError::MessageWithCode
        } else {
            OnError::Message
        };
        let coding = connection.response_coding(headers);
        let frames = VecDeque::new();
        Self {
            connection,
            on_error,
            coding,
            compressing: None,
            frames,
            written_bytes: 0,
            flow_state,
        }
    }

    pub fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    pub fn read_bytes(&self) -> usize {
        self.flow_state.as_ref().map_or(self.written_bytes, |flow_state| flow_state.read_bytes())
    }

    pub fn unread_bytes(&self) -> usize {
        self.written_bytes - self.read_bytes()
    }

    /// Tells the connection how much the stream holds back, and whether it waits for the client.
    pub fn report(&self, withheld_bytes: usize, is_waiting: bool) {
        if let Some(flow_state) = &self.flow_state {
            flow_state.report(withheld_bytes, is_waiting);
        }
    }

    /// Returns the next frame of the answer that was last written. Once this returns `None`,
    /// another answer may be written.
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        if let Some(compressing) = &mut self.compressing {
            let parts = ready!(compressing.poll_unpin(context));
            self.compressing = None;
            self.queue(parts.map_err(to_status)?);
        }
        Poll::Ready(Ok(self.frames.pop_front()))
    }

    /// Encodes an answer. If this returns a status, the call must end with that status.
    pub fn write(
        &mut self,
        StreamAnswer { identity, outcome, is_last }: StreamAnswer,
    ) -> Result<(), Status> {
        let (response, error_message) = match outcome.and_then(infer::check_size) {
            Ok(response) => (response, String::new()),
            Err(error) if self.on_error == OnError::End => return Err(to_status(error)),
            Err(error) => {
                let mut response = Response::default();
                if self.on_error == OnError::MessageWithCode {
                    let code = i32::from(despina_plane::code_of(error.kind())).into();
                    response.parameters.push((STATUS_CODE_PARAMETER.into(), Parameter::Int(code)));
                }
                (response, error.to_string())
            }
        };
        let message = infer::encode(&self.connection, identity, response);
        let parts = outbound::stream_message(message, error_message, is_last);
        match self.coding {
            None => self.queue(parts),
            Some(coding) => {
                let offload = Arc::clone(&self.connection.server.offload);
                let compress = async move { outbound::compress(&offload, coding, parts).await };
                self.compressing = Some(compress.boxed());
            }
        }
        Ok(())
    }

    fn queue(&mut self, parts: MessageParts) {
        self.written_bytes += outbound::byte_size(&parts);
        self.frames.extend(parts);
    }
}
