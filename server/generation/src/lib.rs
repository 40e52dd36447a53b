//! A text generation as tensors: the request that a language model's inputs make up, and the
//! responses that its tokens turn into.
//!
//! The `llm` backend uses this crate beside its engine. A gateway uses the same code through a
//! [`Relay`], with tokens that come from workers, so both give the same responses. This crate must
//! never know an engine, a frontend or the cluster's wire format.

mod answer;
mod choice;
mod options;
mod relay;
mod request;
mod resume;
pub mod tensors;

pub use self::{
    answer::Answer,
    choice::{Choice, Finish},
    relay::Relay,
    request::{GenerateRequest, unusable},
};
