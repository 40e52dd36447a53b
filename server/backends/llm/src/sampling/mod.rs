//! Turns logits into tokens and log-probabilities.
//!
//! `sampler` applies a request's sampling parameters and draws a token. `next_token` wraps it with
//! the request's grammar and its log-probabilities. `guided` runs that on a thread of its own for
//! each constrained request. `device_draw` leaves the simplest draws to a GPU.

mod device_draw;
pub mod guided;
mod logprobs;
mod next_token;
mod output;
mod priority;
mod sampler;
mod top_k;

pub use self::{
    device_draw::{device_draw, drawn_token},
    logprobs::logprobs,
    next_token::next_token,
    output::{PositionOutput, SampledToken},
};
