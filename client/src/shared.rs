//! The two ends of a stream that carries many requests, each of which can fail by itself.

use despina_plane::STATUS_CODE;
use despina_proto::{ModelInferRequest, ModelStreamInferResponse};
use tokio::sync::mpsc::UnboundedSender;
use tonic::{Code, Status, Streaming};

use crate::{
    Client, Error, ErrorKind, Request, Response, Result,
    response::{FINAL, decode},
};

pub struct SharedSender {
    pub(crate) client: Client,
    pub(crate) sender: UnboundedSender<ModelInferRequest>,
}

pub struct SharedResponses {
    pub(crate) client: Client,
    pub(crate) stream: Streaming<ModelStreamInferResponse>,
}

/// One request's response or error.
pub struct SharedResponse {
    /// The request's.
    pub id: String,
    pub is_final: bool,
    pub outcome: Result<Response>,
}

impl SharedSender {
    /// If the stream has ended, its responses say why.
    pub fn send(&self, request: Request) -> Result<()> {
        let _ = self.sender.send(request.encode_for_stream(&self.client)?.0);
        Ok(())
    }
}

impl SharedResponses {
    /// An error is the end of the whole stream.
    pub async fn next(&mut self) -> Result<SharedResponse> {
        let ended =
            || Error::new(ErrorKind::Unavailable, "the stream ended before its last response");
        let ModelStreamInferResponse { error_message, infer_response } =
            self.stream.message().await.map_err(Error::of_status)?.ok_or_else(ended)?;
        let message = infer_response.unwrap_or_default();
        let parameter = |name| message.parameters.get(name).cloned().map(decode);
        let (id, is_final) = (message.id.clone(), parameter(FINAL) == Some(true.into()));
        let code = parameter(STATUS_CODE).and_then(|code| code.as_i64()?.try_into().ok());
        let outcome = match error_message.is_empty() {
            true => Response::read(&self.client, message, &mut Default::default(), is_final),
            false => Err(Error::of_status(Status::new(
                code.map_or(Code::Internal, Code::from_i32),
                error_message,
            ))),
        };
        Ok(SharedResponse { id, is_final, outcome })
    }
}
