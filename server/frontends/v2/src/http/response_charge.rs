//! Counts a large response against the budget for incoming bytes while it waits for a thread that
//! formats or compresses it. No queue counts it at that time.

use despina_core::Request;
use despina_tensor::Result;
use despina_web::{Charge, Offload};

/// An empty charge that is kept from a request's submission until its response has come.
pub struct ResponseCharge {
    charge: Charge,
    is_sequence_step: bool,
}

impl ResponseCharge {
    /// Takes over the charge of the request's body, and empties it, because from here on the
    /// model's queue counts the request.
    pub fn new(request: &Request, mut charge: Charge) -> Self {
        charge.release();
        let is_sequence_step = request.parameters.iter().any(|(key, _)| key == "sequence_id");
        Self { charge, is_sequence_step }
    }

    /// Counts a response of `byte_size` bytes until the result is dropped, or fails if the budget
    /// is full. A small response is formatted at once, and so is not counted.
    pub fn count(mut self, byte_size: usize) -> Result<Charge> {
        if byte_size < Offload::MIN_BYTES {
            return Ok(self.charge);
        }
        if self.is_sequence_step {
            // The step has run, so a client that was refused now would go on to repeat it.
            self.charge.force(byte_size);
        } else {
            self.charge.resize(byte_size)?;
        }
        Ok(self.charge)
    }
}
