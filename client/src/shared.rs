//! The two ends of one gRPC stream that carries many requests, each of which can fail by itself.
//!
//! The server's remote backend uses this to keep the steps of a sequence in order. It is not part
//! of the stable interface.

use despina_plane::STATUS_CODE_PARAMETER;
use despina_proto::{ModelInferRequest, ModelStreamInferResponse};
use tokio::sync::mpsc::UnboundedSender;
use tonic::{Code, Status, Streaming};

use crate::{
    Client, Error, ErrorKind, Request, Response, Result,
    parameters::{self, FINAL_RESPONSE},
    request::RequestMemory,
};

/// The sending end of a shared stream.
pub struct SharedSender {
    pub(crate) client: Client,
    pub(crate) sender: UnboundedSender<ModelInferRequest>,
}

/// The receiving end of a shared stream.
pub struct SharedResponses {
    pub(crate) client: Client,
    pub(crate) stream: Streaming<ModelStreamInferResponse>,
}

/// A response to, or the failure of, one request on a shared stream.
pub struct SharedResponse {
    /// The id of the request that this answers.
    pub id: String,
    /// Whether this is the last message for that request.
    pub is_final: bool,
    pub outcome: Result<Response>,
}

impl SharedSender {
    /// Queues a request. This succeeds even if the stream has ended, in which case
    /// [`SharedResponses::next`] reports why.
    pub fn send(&self, request: Request) -> Result<()> {
        let (message, _memory) = request.encode_for_stream(&self.client)?;
        let _ = self.sender.send(message);
        Ok(())
    }
}

impl SharedResponses {
    /// Waits for the next message of any request. An error here means that the whole stream has
    /// ended; the failure of a single request is in [`SharedResponse::outcome`].
    pub async fn next(&mut self) -> Result<SharedResponse> {
        let ended =
            || Error::new(ErrorKind::Unavailable, "the stream ended before its last response");
        let ModelStreamInferResponse { error_message, infer_response } =
            self.stream.message().await.map_err(Error::from_status)?.ok_or_else(ended)?;
        let message = infer_response.unwrap_or_default();
        let parameter = |name| message.parameters.get(name).cloned().map(parameters::decode);
        let id = message.id.clone();
        let is_final = parameter(FINAL_RESPONSE) == Some(true.into());
        let code = parameter(STATUS_CODE_PARAMETER).and_then(|code| code.as_i64()?.try_into().ok());
        let outcome = if error_message.is_empty() {
            Response::decode(&self.client, message, &mut RequestMemory::default(), is_final)
        } else {
            let code = code.map_or(Code::Internal, Code::from_i32);
            Err(Error::from_status(Status::new(code, error_message)))
        };
        Ok(SharedResponse { id, is_final, outcome })
    }
}
