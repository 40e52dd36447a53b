//! Lets a device draw tokens itself, so that their logits need not be copied to the host.

use crate::Token;

/// How to draw the token after one row, from the softmax of its logits.
#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    /// The divisor of the logits. With 0, the first token that has the highest logit is drawn.
    pub temperature: f32,
    /// A number from 0 up to 1. The probabilities are laid end to end in the order of their tokens,
    /// and the token at this point is drawn.
    pub fraction: f64,
    /// The tokens that must not be drawn. There are at most [`Self::MAX_EXCLUDED`].
    pub excluded: Vec<Token>,
    /// Whether the model's own logits are wanted as well.
    pub needs_logits: bool,
}

impl Draw {
    pub const MAX_EXCLUDED: usize = 8;
}

/// Says which rows of a step the device may draw for, and receives their tokens. A row is named as
/// for [`OnLogits`](crate::OnLogits), and is reported in the same order and on the same threads.
pub trait DeviceDraws: Sync {
    /// Returns how to draw for a row that wants logits. With `None`, its logits are reported.
    fn plan(&self, chunk: usize, slot: usize) -> Option<Draw>;

    /// Receives the token that was drawn, which is `None` if a logit is NaN or if the highest is
    /// not finite. There are `logits` if the draw needs them.
    fn on_token(&self, chunk: usize, slot: usize, token: Option<Token>, logits: Option<&mut [f32]>);
}
