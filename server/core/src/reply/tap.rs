//! Lets a part of the scheduler see a model's responses before they are made ready for the caller.

use crate::{RequestedOutput, Response};

/// Sees each response of one request as the model gave it. The response cache stores responses
/// this way, and the sequence batcher takes a sequence's implicit state from them.
pub(crate) trait Tap: Send + Sync {
    /// `wanted` lists the outputs that the model was asked for.
    fn see(&mut self, wanted: &[RequestedOutput], response: &Response);

    /// Whether to see a response whose caller has gone, which the model may have cut short.
    fn sees_cancelled(&self) -> bool {
        false
    }

    /// Is called if the request fails or is cancelled. `is_declined` tells whether the error is
    /// the model's own answer, as in [`Reply::decline`](super::Reply::decline).
    fn failed(&mut self, _is_declined: bool) {}
}

/// Ignores every response.
impl Tap for () {
    fn see(&mut self, _: &[RequestedOutput], _: &Response) {}
}

/// A tap that is attached to a reply.
pub(super) struct AttachedTap {
    /// The outputs that the model is asked for, in place of those that the caller named.
    pub outputs: Vec<RequestedOutput>,
    pub tap: Box<dyn Tap>,
}
