//! Answers that wait for their clients to read them.
//!
//! `budget` limits the memory that they hold together, and `unsent` counts each answer against that
//! limit until the socket has it. `spool` keeps a gRPC stream running while its client is not reading.

mod budget;
mod spool;
mod unsent;

pub use self::{
    budget::{OutgoingAccount, OutgoingBudget},
    spool::SpooledBody,
    unsent::{UnsentAnswer, UnsentAnswers},
};
