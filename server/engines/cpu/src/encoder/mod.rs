//! Runs BERT and its relatives. Every token of a text sees every other, and nothing is kept between
//! steps.
//!
//! A step's texts lie end to end with no padding. A text's states do not depend on the other texts,
//! bit for bit, for the same reasons as a decoder's logits.

mod attention;
mod dense;
mod pass;
mod stage;
mod weights;

pub use self::{dense::apply_dense, pass::CpuEncoder};
