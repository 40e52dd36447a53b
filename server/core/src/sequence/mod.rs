//! Sequences: series of requests that share state in a model, and that must reach it in order.
//!
//! Each request of a sequence is a *step*. The [sequence batcher](crate::scheduler) runs the steps
//! in the order in which they reach it. But a step often passes through another model first: an
//! ensemble, a remote model, a gateway's proxy model, or a Python model that calls others. There a
//! later step could overtake an earlier one, or a step could fail, and the stateful model would
//! never know that it had missed one. Such a model therefore puts a [`SequenceGate`] in the way of
//! its steps.
//!
//! | File | Holds |
//! |---|---|
//! | `parameters.rs` | How a request says which sequence it belongs to |
//! | `gate/` | The gate, and the turns that steps take at it |
//! | `registry.rs`, `open.rs` | What the gates remember about sequences and models between steps |
//! | `shared_turn.rs` | A turn that a request's reply passes or drops |

mod gate;
mod open;
mod parameters;
mod registry;
mod shared_turn;

pub(crate) use self::shared_turn::SharedTurn;
pub use self::{
    gate::{AbortFence, ForwardedStep, GateDestination, GateTurn, SequenceGate, SequenceLanes},
    parameters::{Sequence, SequenceId, SequenceKey},
};

/// Whether the order of a sequence's steps matters to a model. The variants go from least to most,
/// so an ensemble has the maximum of its steps' values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Statefulness {
    Stateless,
    /// The model may pass its steps on to a model that keeps state.
    Unknown,
    Stateful,
}
