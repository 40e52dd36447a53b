//! The metrics of one language model.

use despina_core::metrics::{Histogram, Metric, MetricValue};

/// The upper bounds of the latency histograms' buckets.
const LATENCY_BUCKET_SECONDS: &[f64] = &[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 180.0,
];

/// The values of a model's metrics. The help texts in [`Self::read`] say what each one counts.
#[derive(Clone)]
pub struct Metrics {
    pub first_token: Histogram,
    pub inter_token: Histogram,
    pub running: usize,
    /// The number of requests that have started and now wait, for memory or for their reader.
    pub interrupted: usize,
    pub kv_usage: f64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub draft_tokens: u64,
    pub accepted_draft_tokens: u64,
    pub preemptions: u64,
    pub imported_tokens: u64,
    pub streamed_bytes: u64,
    /// The bytes of the imported pages that came by CUDA IPC.
    pub cuda_ipc_bytes: u64,
    pub failed_transfers: u64,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            first_token: Histogram::new(LATENCY_BUCKET_SECONDS),
            inter_token: Histogram::new(LATENCY_BUCKET_SECONDS),
            running: 0,
            interrupted: 0,
            kv_usage: 0.0,
            prompt_tokens: 0,
            cached_tokens: 0,
            generated_tokens: 0,
            draft_tokens: 0,
            accepted_draft_tokens: 0,
            preemptions: 0,
            imported_tokens: 0,
            streamed_bytes: 0,
            cuda_ipc_bytes: 0,
            failed_transfers: 0,
        }
    }
}

impl Metrics {
    /// Adds up the metrics of a model's instances. Their use of KV memory is averaged.
    pub fn of_model(instances: impl ExactSizeIterator<Item = Self>) -> Self {
        let count = instances.len();
        let mut total = Self::default();
        for instance in instances {
            total.first_token.merge(&instance.first_token);
            total.inter_token.merge(&instance.inter_token);
            total.running += instance.running;
            total.interrupted += instance.interrupted;
            total.kv_usage += instance.kv_usage / count as f64;
            total.prompt_tokens += instance.prompt_tokens;
            total.cached_tokens += instance.cached_tokens;
            total.generated_tokens += instance.generated_tokens;
            total.draft_tokens += instance.draft_tokens;
            total.accepted_draft_tokens += instance.accepted_draft_tokens;
            total.preemptions += instance.preemptions;
            total.imported_tokens += instance.imported_tokens;
            total.streamed_bytes += instance.streamed_bytes;
            total.cuda_ipc_bytes += instance.cuda_ipc_bytes;
            total.failed_transfers += instance.failed_transfers;
        }
        total
    }

    /// Makes these the metrics of an instance that has no request any more.
    pub fn clear_gauges(&mut self) {
        self.running = 0;
        self.interrupted = 0;
        self.kv_usage = 0.0;
    }

    /// Returns every metric. `queued` is the number of requests that have not started.
    pub fn read(&self, queued: usize) -> Vec<Metric> {
        use MetricValue::{Counter, Gauge, Histogram};
        let all = [
            (
                "despina_llm_time_to_first_token_seconds",
                "From a request's arrival to its first token",
                Histogram(self.first_token.clone()),
            ),
            (
                "despina_llm_inter_token_seconds",
                "From one token of a choice to the next",
                Histogram(self.inter_token.clone()),
            ),
            (
                "despina_llm_requests_running",
                "Requests that hold KV memory",
                Gauge(self.running as f64),
            ),
            (
                "despina_llm_requests_waiting",
                "Requests that are queued, pre-empted or paused",
                Gauge((queued + self.interrupted) as f64),
            ),
            (
                "despina_llm_kv_cache_usage_ratio",
                "The share of KV memory that requests hold",
                Gauge(self.kv_usage),
            ),
            ("despina_llm_prompt_tokens_total", "Tokens in prompts", Counter(self.prompt_tokens)),
            (
                "despina_llm_prefix_cache_hit_tokens_total",
                "Tokens in prompts that came from the cache",
                Counter(self.cached_tokens),
            ),
            (
                "despina_llm_generated_tokens_total",
                "Tokens generated",
                Counter(self.generated_tokens),
            ),
            (
                "despina_llm_speculated_tokens_total",
                "Draft tokens that were proposed, or forced by a grammar",
                Counter(self.draft_tokens),
            ),
            (
                "despina_llm_speculated_tokens_accepted_total",
                "Those that were right",
                Counter(self.accepted_draft_tokens),
            ),
            (
                "despina_llm_preemptions_total",
                "Times that a sequence gave up its memory to another",
                Counter(self.preemptions),
            ),
            (
                "despina_llm_kv_imported_tokens_total",
                "Tokens whose pages came from a prefill worker",
                Counter(self.imported_tokens),
            ),
            (
                "despina_llm_kv_streamed_bytes_total",
                "Bytes of those that crossed the network, and were not mapped",
                Counter(self.streamed_bytes),
            ),
            (
                "despina_llm_kv_cuda_ipc_bytes_total",
                "Bytes of imported pages that came straight from a GPU, by CUDA IPC",
                Counter(self.cuda_ipc_bytes),
            ),
            (
                "despina_llm_kv_transfer_failures_total",
                "Prompts that were computed here after all",
                Counter(self.failed_transfers),
            ),
        ];
        all.map(|(name, help, reading)| Metric { name, help, reading }).into()
    }
}
