//! Turns what a model computed into what its caller asked for.

use std::sync::Arc;

use despina_tensor::{Buffer, Error, Lease, Result};

use crate::{
    Named, RequestedOutput, Response, Signature, classify::classify, name_index::NameIndex,
};

/// So many outputs of a response are always searched for an overlap.
const MAX_SEARCHES: usize = 64;
/// Comparing two leases takes about as long as copying this much.
const SEARCH_COST_BYTES: usize = 64;

pub(crate) struct Delivery {
    pub signature: Arc<Signature>,
    pub outputs: Vec<RequestedOutput>,
    pub rows: usize,
    /// The inputs in shared memory. An answer is only as good as they still are.
    pub sources: Vec<Lease>,
}

impl Delivery {
    pub fn new(signature: Arc<Signature>) -> Self {
        Self { signature, outputs: Vec::new(), rows: 1, sources: Vec::new() }
    }

    pub fn verify_sources(&self) -> Result<()> {
        self.sources.iter().try_for_each(Lease::verify)
    }

    /// Keeps the requested outputs, each in the form and place requested.
    pub fn prepare(&self, mut response: Response) -> Result<Response> {
        self.verify_sources()?;
        let outputs = &mut response.outputs;
        self.move_out_of_the_way(outputs)?;
        let is_as_asked =
            outputs.iter().map(|it| &it.name).eq(self.outputs.iter().map(|it| &it.name));
        let prepare = |wanted: &RequestedOutput, output: &mut Named| {
            let about = |error: Error| error.context(format_args!("output '{}'", wanted.name));
            self.prepare_one(wanted, output).map_err(about)
        };
        if is_as_asked {
            self.outputs
                .iter()
                .zip(outputs)
                .try_for_each(|(wanted, output)| prepare(wanted, output))?;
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

    /// The outputs that were requested, each with its position in the request. Of two outputs with
    /// one name, the first is kept.
    fn choose(&self, outputs: Vec<Named>) -> Vec<(usize, Named)> {
        let wanted = NameIndex::new(&self.outputs, |wanted| &wanted.name);
        let mut is_given = vec![false; self.outputs.len()];
        Vec::from_iter(outputs.into_iter().filter_map(|output| {
            let position = wanted.position(&output.name)?;
            (!std::mem::replace(&mut is_given[position], true)).then_some((position, output))
        }))
    }

    /// An output that is still an input's memory must not be where another output is written.
    fn move_out_of_the_way(&self, outputs: &mut [Named]) -> Result<()> {
        let mut searches = 0;
        for Named { name, tensor } in outputs {
            let Buffer::Shared(source) = tensor.buffer() else { continue };
            let others = self.outputs.iter().filter(|other| other.name != *name);
            let mut destinations = others.filter_map(|other| other.destination.as_ref());
            // Among very many, copying a small one costs less than searching for an overlap.
            searches += 1;
            let is_cheaper_to_copy = searches > MAX_SEARCHES
                && source.byte_size() < SEARCH_COST_BYTES * self.outputs.len();
            if is_cheaper_to_copy || destinations.any(|to| to.overlaps(source)) {
                let source = source.clone();
                tensor.make_private();
                source.verify()?;
            }
        }
        Ok(())
    }

    fn prepare_one(
        &self,
        wanted: &RequestedOutput,
        Named { tensor, .. }: &mut Named,
    ) -> Result<()> {
        let spec = self.signature.output(&wanted.name)?;
        spec.reshape_for_client(tensor, self.signature.has_loose_outputs)?;
        if wanted.classes > 0 {
            *tensor = classify(tensor, self.signature.is_batched(), wanted.classes, &spec.labels)?;
        }
        // Frontends take a shared buffer to mean "already in its place", and send any other.
        let buffer = tensor.buffer();
        let destination = match (&wanted.destination, &wanted.outbox, buffer) {
            (None, Some(outbox), Buffer::Shared(lease)) if outbox.holds(lease) => return Ok(()),
            (None, Some(outbox), _) => outbox.allocate(buffer.len(), buffer.device())?,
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
