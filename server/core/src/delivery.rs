//! Turns what a model computed into what its caller asked for.

use std::sync::Arc;

use despina_tensor::{Buffer, Error, Lease, Result};

use crate::{Named, RequestedOutput, Response, Signature, classify::classify};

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
        if self.signature.keeps_order {
            self.prepare_in_models_order(outputs)?;
            return Ok(response);
        }
        let mut kept = 0;
        for wanted in &self.outputs {
            if let Some(found) =
                outputs[kept..].iter().position(|output| output.name == wanted.name)
            {
                outputs.swap(kept, kept + found);
                self.prepare_one(wanted, &mut outputs[kept]).map_err(|error: Error| {
                    error.context(format_args!("output '{}'", wanted.name))
                })?;
                kept += 1;
            }
        }
        outputs.truncate(kept);
        Ok(response)
    }

    /// Of two outputs with one name, the first is kept.
    fn prepare_in_models_order(&self, outputs: &mut Vec<Named>) -> Result<()> {
        let mut kept = 0;
        for at in 0..outputs.len() {
            let name = &outputs[at].name;
            let is_repeated = outputs[..kept].iter().any(|earlier| earlier.name == *name);
            let wanted = self.outputs.iter().find(|wanted| wanted.name == *name);
            if let Some(wanted) = wanted.filter(|_| !is_repeated) {
                outputs.swap(kept, at);
                self.prepare_one(wanted, &mut outputs[kept])
                    .map_err(|error| error.context(format_args!("output '{}'", wanted.name)))?;
                kept += 1;
            }
        }
        outputs.truncate(kept);
        Ok(())
    }

    /// An output that is still an input's memory must not be where another output is written.
    fn move_out_of_the_way(&self, outputs: &mut [Named]) -> Result<()> {
        for Named { name, tensor } in outputs {
            let Buffer::Shared(source) = tensor.buffer() else { continue };
            let others = self.outputs.iter().filter(|other| other.name != *name);
            if others.filter_map(|other| other.destination.as_ref()).any(|to| to.overlaps(source)) {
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
