//! Turns what a model computed into what its caller asked for.

use std::sync::Arc;

use despina_tensor::{Buffer, Error, Lease, Result};

use crate::{
    NamedTensor, RequestedOutput, Response, Signature, classify::classify, name_index::NameIndex,
};

/// The first so many outputs of a response are always checked for an overlap, whatever that costs.
const MAX_SEARCHES: usize = 64;
/// Comparing two leases takes about as long as copying this much.
const SEARCH_COST_BYTES: usize = 64;

/// What one request's caller has asked for: which outputs, in which form, and in which memory.
pub(crate) struct Delivery {
    pub signature: Arc<Signature>,
    pub outputs: Vec<RequestedOutput>,
    /// The size of the request's batch dimension.
    pub rows: usize,
    /// The request's inputs that are in shared memory. If a client has taken that memory away, the
    /// model may have read zeros, so its answer must not be sent.
    pub sources: Vec<Lease>,
}

impl Delivery {
    pub fn new(signature: Arc<Signature>) -> Self {
        Self { signature, outputs: Vec::new(), rows: 1, sources: Vec::new() }
    }

    /// Fails if the shared memory of an input has gone.
    pub fn verify_sources(&self) -> Result<()> {
        self.sources.iter().try_for_each(Lease::verify)
    }

    /// Keeps only the requested outputs, and puts each in the form and the memory that was asked for.
    pub fn prepare(&self, mut response: Response) -> Result<Response> {
        self.verify_sources()?;
        let outputs = &mut response.outputs;
        self.copy_overlapping_outputs(outputs)?;
        let given_names = outputs.iter().map(|output| &output.name);
        let is_as_asked = given_names.eq(self.outputs.iter().map(|wanted| &wanted.name));
        let prepare = |wanted: &RequestedOutput, output: &mut NamedTensor| {
            let about = |error: Error| error.context(format_args!("output '{}'", wanted.name));
            self.prepare_one(wanted, output).map_err(about)
        };
        if is_as_asked {
            for (wanted, output) in self.outputs.iter().zip(outputs) {
                prepare(wanted, output)?;
            }
            return Ok(response);
        }
        let mut chosen = self.choose(std::mem::take(outputs));
        if !self.signature.keeps_order {
            chosen.sort_unstable_by_key(|(position, _)| *position);
        }
        for (position, mut output) in chosen {
            prepare(&self.outputs[position], &mut output)?;
            outputs.push(output);
        }
        Ok(response)
    }

    /// Returns the outputs that were requested, each with its position in the request. Of two outputs with
    /// one name, the first is kept.
    fn choose(&self, outputs: Vec<NamedTensor>) -> Vec<(usize, NamedTensor)> {
        let wanted = NameIndex::new(&self.outputs, |wanted| &wanted.name);
        let mut is_given = vec![false; self.outputs.len()];
        let mut chosen = Vec::new();
        for output in outputs {
            if let Some(position) = wanted.position(&output.name)
                && !is_given[position]
            {
                is_given[position] = true;
                chosen.push((position, output));
            }
        }
        chosen
    }

    /// A model may pass an input on as an output, still in the client's shared memory. This copies
    /// such an output if another output is about to be written over it.
    fn copy_overlapping_outputs(&self, outputs: &mut [NamedTensor]) -> Result<()> {
        let mut searches = 0;
        for NamedTensor { name, tensor } in outputs {
            let Buffer::Shared(source) = tensor.buffer() else { continue };
            let others = self.outputs.iter().filter(|other| other.name != *name);
            let mut destinations = others.filter_map(|other| other.destination.as_ref());
            // Among very many outputs, copying a small one costs less than searching for an overlap.
            searches += 1;
            let is_cheaper_to_copy = searches > MAX_SEARCHES
                && source.byte_size() < SEARCH_COST_BYTES * self.outputs.len();
            if is_cheaper_to_copy || destinations.any(|destination| destination.overlaps(source)) {
                let source = source.clone();
                tensor.make_private();
                source.verify()?;
            }
        }
        Ok(())
    }

    /// Reshapes one output, classifies it if that was asked for, and moves it to its destination.
    fn prepare_one(
        &self,
        wanted: &RequestedOutput,
        NamedTensor { tensor, .. }: &mut NamedTensor,
    ) -> Result<()> {
        let spec = self.signature.output(&wanted.name)?;
        spec.reshape_for_client(tensor, self.signature.has_loose_outputs)?;
        if wanted.classes > 0 {
            *tensor = classify(tensor, self.signature.is_batched(), wanted.classes, &spec.labels)?;
        }
        // Frontends take a shared buffer to mean "already in its place", and send any other.
        let buffer = tensor.buffer();
        let destination = match (&wanted.destination, &wanted.output_allocator, buffer) {
            (None, Some(output_allocator), Buffer::Shared(lease))
                if output_allocator.holds(lease) =>
            {
                return Ok(());
            }
            (None, Some(output_allocator), _) => {
                output_allocator.allocate(buffer.len(), buffer.device())?
            }
            (destination, ..) => destination.clone(),
        };
        match (destination, buffer) {
            (Some(destination), _) => {
                destination.write(buffer)?;
                tensor.move_to(destination.slice(0..buffer.len()));
            }
            (None, Buffer::Shared(source)) => {
                let source = source.clone();
                tensor.make_private();
                source.verify()?;
            }
            (None, Buffer::Host(_)) => {}
        }
        Ok(())
    }
}
