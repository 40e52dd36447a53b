//! How the parts of a stream refer to a request, and to where it is going.

use despina_core::{Name, SequenceKey};

/// A request's position on its stream, counted from 0.
pub type RequestNumber = u64;

/// The model that a request is for, and the sequence of which it is a step.
#[derive(Clone)]
pub struct RequestTarget {
    pub model: Name,
    pub sequence: Option<SequenceKey>,
    /// Whether the request has `sequence_start`.
    pub starts_sequence: bool,
}
