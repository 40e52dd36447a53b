//! Guard nodes, which keep a request from crashing ONNX Runtime and the server with it.
//!
//! Some of ONNX Runtime's CPU kernels end the process on certain inputs. An integer `Div` traps if
//! the divisor is 0, for example. The bad value may be computed deep inside the graph, so checking
//! the request is not enough. Instead, the graph is edited at load to check the value on the spot:
//!
//! ```text
//! before                 after
//!                        shape   = despina.Guard(b, a, b)    fails the run if b holds a 0
//!                        checked = Reshape(b, shape)         equals b
//! y = Div(a, b)          y       = Div(a, checked)
//! ```
//!
//! `Guard` is a custom operator. It checks its later inputs, and returns the shape of its first. The
//! `Reshape` to that shape changes nothing, but makes the guarded node wait for the check. A graph
//! that needs no guard is left as it is.
//!
//! [`rules`] says which nodes need a guard, [`plan`] lists the edits, [`patch`] writes them into the
//! model's bytes, and `runtime::guard_op` implements the operator. [`empty_batch`] covers one fault
//! that a guard node cannot.

mod check;
mod empty_batch;
mod facts;
mod patch;
mod plan;
mod rules;

pub use self::{
    check::{DOMAIN, GuardCheck, OPERATOR, Operand, SUBJECT_ATTRIBUTE, has_overflowing_pair},
    empty_batch::EmptyBatchCheck,
    plan::GuardPlan,
};
