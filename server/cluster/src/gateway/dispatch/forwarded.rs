//! A request in the form in which it can be sent to one worker after another.

use bytes::Bytes;
use despina_core::{Request, Response, resume::Stage};
use despina_generation::Relay;
use despina_proto::cluster::CallRequest;
use despina_tensor::{Error, Result};

use super::retry::CallOutcome;
use crate::wire;

/// A prepared request, with what has come of it so far.
pub enum ForwardedRequest {
    /// A generation can migrate at any token, since the gateway keeps its tokens.
    Generation(Box<ForwardedGeneration>),
    /// Any other request can start again only until its caller has had a response.
    Tensors { message: Box<CallRequest>, has_answered: bool },
}

/// A tokenized generation.
pub struct ForwardedGeneration {
    /// Holds the tokens so far, and turns them into responses.
    pub relay: Relay,
    /// The short hash of each page of the prompt, for the router.
    pub block_hashes: Vec<u64>,
    /// The whole key of each page of the prompt, for a KV transfer.
    pub page_keys: Bytes,
}

impl ForwardedRequest {
    pub fn generation(relay: Relay) -> Self {
        let salt = relay.request().prefix_salt();
        let prompt = despina_engine::Prompt::new(&relay.request().prompt, &salt)
            .with_long_rope_after(relay.language().long_rope_after);
        let keys = prompt.prefix_keys();
        let block_hashes = keys.iter().map(|key| key.short()).collect();
        let page_keys = bytemuck::cast_slice(&keys).to_vec().into();
        Self::Generation(Box::new(ForwardedGeneration { relay, block_hashes, page_keys }))
    }

    /// Encodes a request of tensors. `outputs` is empty if the caller named none.
    pub fn tensors(request: Request, outputs: Vec<String>) -> Result<Self> {
        let message = CallRequest {
            id: request.id.into(),
            content: Some(wire::pack_content(&request.inputs, request.parameters)?),
            outputs,
            priority: request.priority,
            timeout_micros: request.timeout.map(|timeout| timeout.as_micros() as u64),
            names_version: request.names_version,
            is_from_chat_layer: request.is_from_chat_layer,
            ..CallRequest::default()
        };
        Ok(Self::Tensors { message: Box::new(message), has_answered: false })
    }

    /// Returns the part of the next call's message that does not depend on the worker.
    pub fn message(&self, stage: Stage) -> CallRequest {
        match self {
            Self::Generation(generation) => CallRequest {
                resumption: Some(wire::pack_resumption(generation.relay.resumption(stage))),
                id: generation.relay.request().id.to_string(),
                ..CallRequest::default()
            },
            Self::Tensors { message, .. } => CallRequest::clone(message),
        }
    }

    /// Takes a worker's response. Returns the response that the caller is due, if any, and whether
    /// the request is then complete.
    pub fn advance(
        &mut self,
        response: Response,
        is_end: bool,
    ) -> Result<(Option<Response>, bool)> {
        match self {
            Self::Generation(generation) => {
                let malformed = || Error::internal("a worker's progress is malformed");
                generation.relay.advance(*response.progress.ok_or_else(malformed)?)?;
                Ok((generation.relay.response()?, generation.relay.is_finished()))
            }
            Self::Tensors { has_answered, .. } => {
                *has_answered = true;
                Ok((Some(response), is_end))
            }
        }
    }

    /// Returns the outcome of a call that has ended with no error and nothing more to send.
    pub fn outcome_at_end(&self) -> CallOutcome {
        match self {
            Self::Generation(_) => CallOutcome::Prefilled,
            Self::Tensors { .. } => CallOutcome::Finished(None),
        }
    }
}
