//! The settings that every decoder has, read from config.json or from GGUF's metadata.
//!
//! A family's file takes a [`DecoderConfig`], reads any settings of its own, and builds the spec.

mod decoder;
mod defaults;
mod gguf;
mod json;
mod json_rope;
mod layout;
mod rope;
pub mod screen;

pub use self::{
    decoder::{DecoderConfig, attention_heads},
    defaults::Defaults,
    gguf::GgufConfig,
    json::JsonConfig,
    layout::{WeightLayout, WeightName},
    rope::{RopeConfig, RopeScaling},
};
