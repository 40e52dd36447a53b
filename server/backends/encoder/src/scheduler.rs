//! Admits a model's requests, and starts its two threads: one tokenises, and one runs the batches.

use std::sync::{Arc, mpsc};

use despina_base::threads;
use despina_core::{
    Request,
    backend::{Job, Scheduler, StartContext},
    scheduler::{QueuePermit, QueueQuota},
};
use despina_tensor::Result;
use despina_text::Encoding;

use crate::{batch_loop::BatchLoop, encoder::LoadedEncoder, request::count_inputs, tokenizer_loop};

/// The way into a running model. Once it is dropped, the threads finish their requests and end.
pub struct EncoderScheduler {
    to_tokenizer: mpsc::Sender<(Job, QueuePermit)>,
    /// The limit on the requests that have not been answered. Each holds a permit from here, which
    /// is what bounds the channels to both threads.
    quota: QueueQuota,
    /// The size of one input's vector.
    vector_bytes: usize,
    /// The most tokens in an input.
    max_input_tokens: usize,
}

impl EncoderScheduler {
    pub fn start(
        context: &StartContext<'_>,
        encoder: LoadedEncoder,
        encoding: Arc<Encoding>,
        max_batch_tokens: usize,
    ) -> Result<Self> {
        let vector_bytes = size_of::<f32>() * encoding.dimensions;
        let max_input_tokens = encoding.context;
        let (to_tokenizer, jobs) = mpsc::channel();
        let (to_batch_loop, tokenized_requests) = mpsc::channel();

        let tokenizer_encoding = Arc::clone(&encoding);
        threads::spawn("tokenizer", move || {
            tokenizer_loop::run(&jobs, &to_batch_loop, &tokenizer_encoding);
        })?;
        let model_lease = context.lease.clone();
        threads::spawn(context.signature.name(), move || {
            BatchLoop::new(encoder, encoding, max_batch_tokens).run(&tokenized_requests);
            // The model counts as in memory until the loop has ended and freed the weights.
            drop(model_lease);
        })?;
        let quota = QueueQuota::new(context.limits);
        Ok(Self { to_tokenizer, quota, vector_bytes, max_input_tokens })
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
        match self.quota.enter(job.request.byte_size() + self.added_bytes(&job.request)) {
            // If the threads have ended, the job comes back, and dropping it answers the request.
            Ok(permit) => drop(self.to_tokenizer.send((job, permit))),
            Err(queue_full) => job.reply.finish(Err(queue_full)),
        }
    }

    /// Does nothing, because no request ever waits for a batch to fill.
    fn stop_delaying(&self) {}
}
