//! Replays a trace through the real router and token scheduler, on a simulated clock.
//!
//! The trace has Mooncake's format: lines of JSON with `timestamp` in milliseconds, `input_length`,
//! `output_length`, and `hash_ids` for blocks of 512 tokens.

mod cluster;
mod rules;
mod trace;
mod worker;

use std::{error::Error, fs, path::PathBuf};

use clap::Parser;

use self::{
    rules::RoutingRule,
    trace::{BLOCK_TOKENS, TraceRequest},
};

#[derive(Parser)]
#[command(about = "Routing rules on a simulated cluster")]
struct Flags {
    trace: PathBuf,
    #[arg(long, value_delimiter = ',', default_value = "8,64,512")]
    workers: Vec<usize>,
    /// The workers that take one copy of the trace
    #[arg(long, default_value_t = 8)]
    workers_a_copy: usize,
    /// Each worker's KV memory
    #[arg(long, default_value_t = 1 << 20)]
    kv_tokens: usize,
    #[arg(long, value_delimiter = ',', default_value = "round-robin,dynamo,despina")]
    rules: Vec<RoutingRule>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let flags = Flags::parse();
    let text = fs::read_to_string(&flags.trace)?;
    let trace: Vec<TraceRequest> =
        text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let fits = |request: &TraceRequest| {
        request.input_length + request.output_length + BLOCK_TOKENS <= flags.kv_tokens
    };
    if !trace.iter().all(fits) {
        return Err("a request does not fit in --kv-tokens".into());
    }
    println!("Simulated. Only the time of a decision is measured.\n");
    println!(
        "| Workers | Rule | Cache hits | First token, mean ms | p99 | Between tokens, mean ms | Whole request, mean ms | Decision, mean µs | p99 |"
    );
    println!("|---:|---|---:|---:|---:|---:|---:|---:|---:|");
    for &workers in &flags.workers {
        let requests = trace::replicate(&trace, workers.div_ceil(flags.workers_a_copy));
        for &rule in &flags.rules {
            print_row(&requests, workers, flags.kv_tokens, rule);
        }
        let hit_rate = pooled_hit_rate(&requests, workers * flags.kv_tokens);
        println!("| {workers} | One pooled cache | {:.1}% | | | | | | |", 100.0 * hit_rate);
    }
    Ok(())
}

/// Simulates one rule on one size of cluster, and prints its row of the table.
fn print_row(requests: &[TraceRequest], workers: usize, kv_tokens: usize, rule: RoutingRule) {
    let mut measured = cluster::simulate(requests, workers, kv_tokens, rule);
    let prompt_tokens: usize = requests.iter().map(|request| request.input_length).sum();
    let token_gaps: usize = requests.iter().map(|request| request.output_length.max(1) - 1).sum();
    let first_token = mean(&measured.first_token_ms);
    let whole = mean(&measured.whole_request_ms);
    println!(
        "| {workers} | {rule:?} | {:.1}% | {first_token:.0} | {:.0} | {:.1} | {whole:.0} | {:.1} | {:.1} |",
        100.0 * measured.cached_tokens as f64 / prompt_tokens as f64,
        p99(&mut measured.first_token_ms),
        (whole - first_token) * requests.len() as f64 / token_gaps as f64,
        mean(&measured.decision_us),
        p99(&mut measured.decision_us),
    );
}

/// Returns the share of prompt tokens that one cache of `kv_tokens` finds, if each prompt is stored
/// as it arrives.
fn pooled_hit_rate(requests: &[TraceRequest], kv_tokens: usize) -> f64 {
    let mut pool = worker::kv_manager(kv_tokens);
    let mut cached_tokens = 0;
    let mut prompt_tokens = 0;
    for request in requests {
        let chain = trace::block_keys(&request.tokens()[..request.input_length - 1]);
        cached_tokens += pool.pages_to_export(&chain, usize::MAX).len() * BLOCK_TOKENS;
        prompt_tokens += request.input_length;
        pool.import(&chain, &chain, chain.len(), |_| Ok(())).expect("nothing is copied");
    }
    cached_tokens as f64 / prompt_tokens as f64
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn p99(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() * 99 / 100, f64::total_cmp).1
}
