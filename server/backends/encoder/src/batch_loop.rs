//! The thread that owns an instance's weights. It runs batch after batch, and answers each request once
//! all of its inputs have their vectors.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    time::Instant,
};

use despina_core::{Reply, scheduler::QueuePermit, statistics::Phases};
use despina_tensor::Result;
use despina_text::{Encoding, encoding::EncoderInput};

use crate::{
    batcher::{BatchEntry, TokenBudgetBatcher},
    encoder::{LoadedEncoder, check_vector},
    instances::LoadTicket,
    tensors,
};

type Arrivals = mpsc::Receiver<(TokenizedRequest, LoadTicket)>;

/// A loaded model, with the requests that it is working on.
pub struct BatchLoop {
    encoder: LoadedEncoder,
    encoding: Arc<Encoding>,
    max_batch_tokens: usize,
    batcher: TokenBudgetBatcher,
    /// The requests that have not been answered, by the ids that the batcher knows them by.
    requests: BTreeMap<u64, TokenizedRequest>,
    next_request_id: u64,
}

/// A request whose inputs have all been built, and that is waiting for their vectors.
pub struct TokenizedRequest {
    inputs: Vec<EncoderInput>,
    /// The vectors that have been computed so far, end to end, as the output tensor will hold them.
    vector_bytes: Vec<u8>,
    reply: Reply,
    permit: QueuePermit,
    /// The request's part of its instance's load, once it has reached the batch loop.
    load: Option<LoadTicket>,
}

impl BatchLoop {
    pub fn new(encoder: LoadedEncoder, encoding: Arc<Encoding>, max_batch_tokens: usize) -> Self {
        Self {
            encoder,
            encoding,
            max_batch_tokens,
            batcher: TokenBudgetBatcher::default(),
            requests: BTreeMap::new(),
            next_request_id: 0,
        }
    }

    /// Runs batches until the tokenizer's thread has ended and the last request has been answered.
    /// If the device fails, this frees the encoder, and fails every request that it has or gets.
    pub fn run(mut self, model: &str, arrivals: &Arrivals) {
        let Err(failure) = self.run_batches(arrivals) else { return };
        tracing::error!("model '{model}' is not ready: {failure}");
        drop(self.encoder);
        let later = arrivals.iter().map(|(request, _)| request);
        for request in self.requests.into_values().chain(later) {
            request.finish(Err(failure.clone()), &self.encoding);
        }
    }

    fn run_batches(&mut self, arrivals: &Arrivals) -> Result<()> {
        loop {
            if self.requests.is_empty() {
                let Ok(request) = arrivals.recv() else { return Ok(()) };
                self.add(request);
            }
            for request in arrivals.try_iter() {
                self.add(request);
            }
            self.remove_cancelled();
            self.batcher
                .defer_likely_abandoned(|id| self.requests[&id].reply.is_likely_abandoned());
            let batch = self.batcher.next_batch(self.max_batch_tokens);
            self.run_batch(&batch)?;
        }
    }

    fn add(&mut self, (mut request, load): (TokenizedRequest, LoadTicket)) {
        request.load = Some(load);
        let id = self.next_request_id;
        self.next_request_id += 1;
        self.batcher.add(id, request.inputs.iter().map(|input| input.tokens.len()).collect());
        self.requests.insert(id, request);
    }

    fn remove_cancelled(&mut self) {
        let cancelled = self.requests.extract_if(.., |_, request| request.reply.is_cancelled());
        for (id, request) in cancelled {
            self.batcher.remove(id);
            request.reply.abandon();
        }
    }

    /// Runs one batch, records it in the model's statistics, and hands out its vectors. An error
    /// means that the device has failed for good.
    fn run_batch(&mut self, batch: &[BatchEntry]) -> Result<()> {
        self.encoder.check_device()?;
        let Some(first_entry) = batch.first() else { return Ok(()) };
        let started = Instant::now();
        // A request's time in the queue ends with the batch that has its first input.
        for entry in batch {
            if entry.input_index == 0
                && let Some(request) = self.requests.get_mut(&entry.request_id)
            {
                request.reply.start(started);
            }
        }
        let vectors = self.compute_vectors(batch);
        self.encoder.check_device()?;
        let phases = Phases { started, inputs_ready: started, computed: None };
        // Every reply leads to the same statistics, which are the model's.
        let statistics = self.requests[&first_entry.request_id].reply.statistics();
        statistics.record_execution(batch.len(), phases);
        for (&entry, vector) in batch.iter().zip(vectors) {
            self.deliver(entry, vector);
        }
        Ok(())
    }

    /// Returns the vector or the error of each input. If the batch fails, each input runs again
    /// alone, so that only the input at fault fails.
    fn compute_vectors(&mut self, batch: &[BatchEntry]) -> Vec<Result<Vec<f32>>> {
        let inputs: Vec<&EncoderInput> = batch
            .iter()
            .map(|entry| &self.requests[&entry.request_id].inputs[entry.input_index])
            .collect();
        match self.encoder.run(&inputs) {
            Ok(vectors) => vectors.into_iter().map(Ok).collect(),
            Err(_) => {
                inputs.iter().map(|&input| Ok(self.encoder.run(&[input])?.remove(0))).collect()
            }
        }
    }

    /// Adds an input's vector to its request. Answers the request if that input was its last, or
    /// failed.
    fn deliver(&mut self, entry: BatchEntry, vector: Result<Vec<f32>>) {
        let BatchEntry { request_id, input_index } = entry;
        // The request is gone if an earlier one of its inputs in this batch has failed.
        let Some(request) = self.requests.get_mut(&request_id) else { return };
        let outcome = vector.and_then(|vector| {
            request.vector_bytes.extend(vector.iter().flat_map(|value| value.to_le_bytes()));
            check_vector(&vector, &self.encoding)
        });
        if outcome.is_err() {
            self.batcher.remove(request_id);
        }
        let is_finished = outcome.is_err() || input_index + 1 == request.inputs.len();
        if is_finished && let Some(request) = self.requests.remove(&request_id) {
            request.finish(outcome, &self.encoding);
        }
    }
}

impl TokenizedRequest {
    pub fn new(inputs: Vec<EncoderInput>, reply: Reply, permit: QueuePermit) -> Self {
        Self { inputs, vector_bytes: Vec::new(), reply, permit, load: None }
    }

    pub fn token_count(&self) -> usize {
        self.inputs.iter().map(|input| input.tokens.len()).sum()
    }

    /// Answers the request with its vectors, or with the error in `outcome`.
    fn finish(self, outcome: Result<()>, encoding: &Encoding) {
        let Self { inputs, vector_bytes, reply, permit, load } = self;
        // The permit goes first, so that the caller's next request finds room.
        drop((permit, load));
        let response = outcome.and_then(|()| tensors::response(&inputs, vector_bytes, encoding));
        reply.finish(response.map(Some));
    }
}
