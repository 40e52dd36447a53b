//! The settings that every decoder has, read from config.json or from GGUF's metadata.
//!
//! A family's file takes a [`DecoderConfig`], reads any settings of its own, and builds the spec.

mod decoder;
mod gguf;
mod json;
mod rope;
pub mod screen;

pub use self::{
    decoder::{DecoderConfig, WeightName},
    gguf::GgufConfig,
    json::{Defaults, JsonConfig},
    rope::RopeConfig,
};
