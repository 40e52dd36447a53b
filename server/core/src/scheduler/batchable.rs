//! What a batcher needs to know about a request.

use std::{ops::Range, time::Duration};

use crate::backend::Job;

/// A request as a batcher sees it. The server's requests are [`Job`]s, and tests use a fake.
pub(super) trait Batchable {
    /// Returns the size of the request's batch dimension.
    fn rows(&self) -> usize;

    fn byte_size(&self) -> usize;

    /// Returns the priority that the caller asked for, which the model may not have.
    fn priority(&self) -> u64;

    /// Returns the timeout that the caller asked for, which the queue policy may not allow.
    fn timeout(&self) -> Option<Duration>;

    /// Returns whether the two requests can be in one batch.
    fn can_batch_with(&self, other: &Self) -> bool;

    /// Returns the queue times after which callers have been leaving, if the model is overloaded.
    fn likely_abandoned_waits(&self) -> Option<Range<Duration>>;
}

impl Batchable for Job {
    fn rows(&self) -> usize {
        self.rows
    }

    fn byte_size(&self) -> usize {
        self.request.byte_size()
    }

    fn priority(&self) -> u64 {
        self.request.priority
    }

    fn timeout(&self) -> Option<Duration> {
        self.request.timeout
    }

    /// Both requests must have the same inputs. Each input must have the same type and the same
    /// shape beyond the batch dimension, unless it is ragged.
    fn can_batch_with(&self, other: &Self) -> bool {
        let our_inputs = &self.request.inputs;
        let their_inputs = &other.request.inputs;
        let signature = self.reply.signature();
        if our_inputs.is_empty() || our_inputs.len() != their_inputs.len() {
            return false;
        }
        if signature.separates_tenants && self.request.tenant != other.request.tenant {
            return false;
        }
        let is_ragged = |name: &str| signature.input(name).is_ok_and(|spec| spec.is_ragged);
        our_inputs.iter().enumerate().all(|(index, ours)| {
            // The search starts at the same index, which is where the input is unless the model
            // keeps each caller's order of inputs.
            let mut candidates = their_inputs[index..].iter().chain(&their_inputs[..index]);
            let theirs = candidates.find(|theirs| theirs.name == ours.name);
            theirs
                .is_some_and(|theirs| ours.tensor.can_join(&theirs.tensor) || is_ragged(&ours.name))
        })
    }

    fn likely_abandoned_waits(&self) -> Option<Range<Duration>> {
        self.reply.likely_abandoned_waits()
    }
}
