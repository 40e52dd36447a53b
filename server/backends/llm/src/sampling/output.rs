//! What becomes of the logits at one position of a sequence.

use despina_tensor::Error;
use despina_text::{Token, TokenLogprobs};

/// The result for one position of a sequence whose logits were wanted.
#[derive(Clone, Debug, PartialEq)]
pub enum PositionOutput {
    /// The log-probabilities of the prompt's next token.
    PromptLogprobs(TokenLogprobs),
    Token(SampledToken),
    /// The logits of a constrained choice, from which its request's own thread will sample.
    Logits(Vec<f32>),
    /// The whole prompt is computed, and the request asked for no tokens.
    PromptComputed,
    /// The request fails with this error, and other requests go on.
    Failure(Error),
}

/// A generated token.
#[derive(Clone, Debug, PartialEq)]
pub struct SampledToken {
    pub token: Token,
    /// The token's log-probabilities, if the request needs them.
    pub logprobs: Option<TokenLogprobs>,
    /// Whether the request's constraint lets nothing follow the token.
    pub is_last: bool,
}

/// Returns the error for logits that hold a NaN, or that have no finite maximum.
pub(super) fn logits_not_finite() -> Error {
    Error::internal("no token can be chosen: the logits are not finite")
}
