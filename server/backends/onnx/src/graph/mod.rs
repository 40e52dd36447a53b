//! Reads ONNX graphs and reasons about them, without running them and without an engine.
//!
//! [`schema`] decodes the protobuf. [`flow`] finds what the values in a request can influence, and
//! [`row_independence`] proves that requests can be batched without changing their answers.

pub mod flow;
pub mod row_independence;
pub mod schema;
