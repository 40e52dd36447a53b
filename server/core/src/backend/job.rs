//! A request as a scheduler gets it: checked, and paired with the means to answer it.

use std::sync::Arc;

use despina_tensor::Buffer;

use crate::{Reply, Request, Signature};

/// A request that fits the model's signature.
pub struct Job {
    /// The request's inputs are in the model's shapes, and in the config's order unless the plan
    /// [keeps the caller's](super::LoadPlan::keeps_order). Its list of outputs has moved to [`Reply::outputs`].
    pub request: Request,
    /// The size of the request's batch dimension, or 1 if the model has none.
    pub rows: usize,
    pub reply: Reply,
}

impl Job {
    /// Checks a request. One that does not fit has been answered by the time this returns `None`.
    pub(crate) fn admit(
        signature: &Signature,
        mut request: Request,
        mut reply: Reply,
    ) -> Option<Self> {
        request.names_outputs = !request.outputs.is_empty();
        let rows = match signature.admit(&mut request) {
            Ok(rows) => rows,
            Err(error) => {
                reply.finish(Err(error));
                return None;
            }
        };
        let delivery = reply.delivery_mut();
        delivery.rows = rows;
        delivery.outputs = std::mem::take(&mut request.outputs);
        if let Some(output_allocator) = request.output_allocator.take() {
            for output in &mut delivery.outputs {
                if output.destination.is_none() {
                    output.output_allocator = Some(Arc::clone(&output_allocator));
                }
            }
        }
        // A client's region is checked again before the answer goes out, in case it broke while it was read.
        for input in &request.inputs {
            if let Buffer::Shared(lease) = input.tensor.buffer() {
                delivery.sources.push(lease.clone());
            }
        }
        Some(Self { request, rows, reply })
    }

    /// Returns the total size of the job's inputs and output destinations that are on a GPU.
    pub fn device_bytes(&self) -> usize {
        let inputs = self.request.inputs.iter().map(|input| input.tensor.buffer());
        let input_bytes: usize =
            inputs.filter(|buffer| buffer.device().is_some()).map(|buffer| buffer.len()).sum();
        let outputs = self.reply.outputs().iter().filter_map(|output| output.destination.as_ref());
        let output_bytes: usize =
            outputs.filter(|lease| lease.device().is_some()).map(|lease| lease.byte_size()).sum();
        input_bytes + output_bytes
    }
}
