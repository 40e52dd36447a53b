//! Turns a stream's answers into the frames of its body, and counts what the client has not read.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_core::{Parameter, Response};
use despina_plane::STATUS_CODE;
use despina_tensor::Result;
use despina_web::coding::Coding;
use futures_util::{FutureExt, future::BoxFuture};
use http::HeaderMap;
use tonic::Status;

use super::StreamBacklog;
use crate::grpc::{
    caller::Caller,
    infer::{self, Head},
    outbound::{self, Parts},
    status,
};

pub struct Answer {
    pub head: Head,
    pub outcome: Result<Response>,
    pub is_last: bool,
}

/// What a failed request does to its stream.
#[derive(Clone, Copy, PartialEq)]
enum OnError {
    Message,
    /// The message has the error's status code as a parameter.
    MessageWithCode,
    /// The client asked for that with `triton_grpc_error`.
    End,
}

pub struct Writer {
    caller: Arc<Caller>,
    on_error: OnError,
    pub coding: Option<Coding>,
    compressing: Option<BoxFuture<'static, Result<Parts>>>,
    frames: VecDeque<Bytes>,
    /// How many bytes have been put into frames since the stream began.
    written_bytes: usize,
    /// Without one, the body is polled only as the client reads.
    backlog: Option<Arc<StreamBacklog>>,
}

impl Answer {
    pub fn byte_size(&self) -> usize {
        let Head { model_name, model_version, id } = &self.head;
        let content =
            self.outcome.as_ref().map_or_else(|it| it.message().len(), Response::byte_size);
        super::BOOKKEEPING_BYTES + model_name.len() + model_version.len() + id.len() + content
    }
}

impl Writer {
    pub fn new(
        caller: Arc<Caller>,
        headers: &HeaderMap,
        backlog: Option<Arc<StreamBacklog>>,
    ) -> Self {
        let asks = |name| headers.get(name).is_some_and(|value| value == "true");
        let on_error = match (asks("triton_grpc_error"), asks(STATUS_CODE)) {
            (true, _) => OnError::End,
            (_, true) => OnError::MessageWithCode,
            _ => OnError::Message,
        };
        let coding = caller.response_coding(headers);
        let frames = VecDeque::new();
        Self { caller, on_error, coding, compressing: None, frames, written_bytes: 0, backlog }
    }

    pub fn written_bytes(&self) -> usize {
        self.written_bytes
    }

    pub fn read_bytes(&self) -> usize {
        self.backlog.as_ref().map_or(self.written_bytes, |backlog| backlog.read_bytes())
    }

    pub fn unread_bytes(&self) -> usize {
        self.written_bytes - self.read_bytes()
    }

    pub fn report(&self, withheld_bytes: usize, is_waiting: bool) {
        if let Some(backlog) = &self.backlog {
            backlog.report(withheld_bytes, is_waiting);
        }
    }

    /// The next frame of the last answer. Another may be written once this gives `None`.
    pub fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Status>> {
        if let Some(compressing) = &mut self.compressing {
            let parts = ready!(compressing.poll_unpin(context));
            self.compressing = None;
            self.queue(parts.map_err(status)?);
        }
        Poll::Ready(Ok(self.frames.pop_front()))
    }

    /// An error ends the call.
    pub fn write(&mut self, Answer { head, outcome, is_last }: Answer) -> Result<(), Status> {
        let (response, error_message) = match outcome.and_then(infer::check_size) {
            Ok(response) => (response, String::new()),
            Err(error) if self.on_error == OnError::End => return Err(status(error)),
            Err(error) => {
                let mut response = Response::default();
                if self.on_error == OnError::MessageWithCode {
                    let code = i32::from(despina_plane::code_of(error.kind())).into();
                    response.parameters.push((STATUS_CODE.into(), Parameter::Int(code)));
                }
                (response, error.to_string())
            }
        };
        let message = infer::encode(&self.caller, head, response);
        let parts = outbound::stream_message(message, error_message, is_last);
        match self.coding {
            None => self.queue(parts),
            Some(coding) => {
                let offload = Arc::clone(&self.caller.server.offload);
                let compress = async move { outbound::compress(&offload, coding, parts).await };
                self.compressing = Some(compress.boxed());
            }
        }
        Ok(())
    }

    fn queue(&mut self, parts: Parts) {
        self.written_bytes += outbound::byte_size(&parts);
        self.frames.extend(parts);
    }
}
