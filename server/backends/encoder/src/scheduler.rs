//! Admits a model's requests, and starts its threads: one tokenises, and one for each instance runs
//! the batches.

use std::sync::{Arc, mpsc};

use despina_base::threads;
use despina_core::{
    Request,
    backend::{Health, Job, Scheduler, StartContext},
    scheduler::{QueuePermit, QueueQuota},
};
use despina_placement::InstanceHealth;
use despina_tensor::Result;
use despina_text::Encoding;

use crate::{
    batch_loop::BatchLoop, encoder::LoadedEncoder, instances::InstanceInbox, request::count_inputs,
    tokenizer_loop,
};

/// The way into a running model. Once it is dropped, the threads finish their requests and end.
pub struct EncoderScheduler {
    to_tokenizer: mpsc::Sender<(Job, QueuePermit)>,
    /// The limit on the requests that have not been answered. Each holds a permit from here, which
    /// is what bounds the channels to the threads.
    quota: QueueQuota,
    health: Vec<InstanceHealth>,
    /// The size of one input's vector.
    vector_bytes: usize,
    /// The most tokens in an input.
    max_input_tokens: usize,
}

impl EncoderScheduler {
    pub fn start(
        context: &StartContext<'_>,
        encoders: Vec<LoadedEncoder>,
        encoding: Arc<Encoding>,
        max_batch_tokens: usize,
    ) -> Result<Self> {
        let vector_bytes = size_of::<f32>() * encoding.dimensions;
        let max_input_tokens = encoding.context;
        let (to_tokenizer, jobs) = mpsc::channel();
        let health = encoders.iter().map(LoadedEncoder::health).collect();
        let mut inboxes = Vec::new();
        for encoder in encoders {
            let (to_batch_loop, arrivals) = mpsc::channel();
            inboxes.push(InstanceInbox::new(to_batch_loop, encoder.health()));
            let batch_loop = BatchLoop::new(encoder, Arc::clone(&encoding), max_batch_tokens);
            let model = context.signature.name().clone();
            let model_lease = context.lease.clone();
            threads::spawn(context.signature.name(), move || {
                batch_loop.run(&model, &arrivals);
                // The model counts as in memory until the loop has ended and freed the weights.
                drop(model_lease);
            })?;
        }
        threads::spawn("tokenizer", move || tokenizer_loop::run(&jobs, &inboxes, &encoding))?;
        let quota = QueueQuota::new(context.limits);
        Ok(Self { to_tokenizer, quota, health, vector_bytes, max_input_tokens })
    }

    /// Estimates the memory that a request will need beyond its own size. That is its vectors, and
    /// the copy of a shared first text that each of its pairs has.
    fn added_bytes(&self, request: &Request) -> usize {
        /// The size of a token's id and its type.
        const TOKEN_BYTES: usize = 5;
        let input_count = count_inputs(request).min(Encoding::MAX_TEXTS);
        let shared_text = request.inputs.iter().find(|input| {
            input.name == "text_input" && input.tensor.shape().element_count() < input_count
        });
        // The text has not been tokenised yet, so each of its bytes counts as a token.
        let shared_tokens =
            shared_text.map_or(0, |input| input.tensor.buffer().len().min(self.max_input_tokens));
        input_count * (self.vector_bytes + shared_tokens * TOKEN_BYTES)
    }
}

impl Scheduler for EncoderScheduler {
    fn submit(&self, job: Job) {
        if let Some(failure) = InstanceHealth::failure_of_all(&self.health) {
            return job.reply.finish(Err(failure.clone()));
        }
        match self.quota.enter(job.request.byte_size() + self.added_bytes(&job.request)) {
            // If the threads have ended, the job comes back, and dropping it answers the request.
            Ok(permit) => drop(self.to_tokenizer.send((job, permit))),
            Err(queue_full) => job.reply.finish(Err(queue_full)),
        }
    }

    /// Does nothing, because no request ever waits for a batch to fill.
    fn stop_delaying(&self) {}

    fn health(&self) -> Health {
        InstanceHealth::of_model(&self.health)
    }
}
