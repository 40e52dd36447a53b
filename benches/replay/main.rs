//! Replays a trace through the real router and token scheduler, on a simulated clock.
//!
//! The trace is Mooncake's format: lines of JSON with `timestamp` in milliseconds, `input_length`,
//! `output_length`, and `hash_ids` for blocks of 512 tokens.

mod cluster;
mod rules;
mod worker;

use std::{error::Error, fs, path::PathBuf};

use clap::Parser;
use despina_engine::{Pages, Prefix};
use serde::Deserialize;

use self::{rules::Rule, worker::BLOCK_TOKENS};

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
    rules: Vec<Rule>,
}

#[derive(Clone, Deserialize)]
struct Line {
    timestamp: u64,
    input_length: usize,
    output_length: usize,
    hash_ids: Vec<u32>,
}

impl Line {
    fn tokens(&self) -> Vec<u32> {
        let mut tokens =
            Vec::with_capacity(self.hash_ids.len() * BLOCK_TOKENS + self.output_length);
        self.hash_ids.iter().for_each(|&id| tokens.resize(tokens.len() + BLOCK_TOKENS, id));
        tokens.truncate(self.input_length);
        tokens
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let flags = Flags::parse();
    let text = fs::read_to_string(&flags.trace)?;
    let trace = text.lines().map(serde_json::from_str).collect::<Result<Vec<Line>, _>>()?;
    if trace.iter().any(|it| it.input_length + it.output_length + BLOCK_TOKENS > flags.kv_tokens) {
        return Err("a request does not fit in --kv-tokens".into());
    }
    println!("Simulated. Only the time of a decision is measured.\n");
    println!(
        "| Workers | Rule | Cache hits | First token, mean ms | p99 | Between tokens, mean ms | Whole request, mean ms | Decision, mean µs | p99 |"
    );
    println!("|---:|---|---:|---:|---:|---:|---:|---:|---:|");
    for &workers in &flags.workers {
        let lines = copies(&trace, workers.div_ceil(flags.workers_a_copy));
        for &rule in &flags.rules {
            let mut it = cluster::run(&lines, workers, flags.kv_tokens, rule);
            let prompts: usize = lines.iter().map(|line| line.input_length).sum();
            let gaps: usize = lines.iter().map(|line| line.output_length.max(1) - 1).sum();
            let (first, whole) = (mean(&it.first_token), mean(&it.whole));
            println!(
                "| {workers} | {rule:?} | {:.1}% | {first:.0} | {:.0} | {:.1} | {whole:.0} | {:.1} | {:.1} |",
                100.0 * it.cached_tokens as f64 / prompts as f64,
                p99(&mut it.first_token),
                (whole - first) * lines.len() as f64 / gaps as f64,
                mean(&it.decisions),
                p99(&mut it.decisions),
            );
        }
        let hits = pooled_hits(&lines, workers * flags.kv_tokens);
        println!("| {workers} | One pooled cache | {:.1}% | | | | | | |", 100.0 * hits);
    }
    Ok(())
}

/// Each is shifted around the trace's length by another amount, and shares no block with another.
fn copies(trace: &[Line], count: usize) -> Vec<Line> {
    let span = trace.iter().map(|line| line.timestamp + 1).max().unwrap_or(1);
    let ids = trace.iter().flat_map(|line| &line.hash_ids).max().map_or(0, |id| id + 1);
    let copy = |number: usize| {
        trace.iter().map(move |line| Line {
            timestamp: (line.timestamp + span * number as u64 / count as u64) % span,
            hash_ids: line.hash_ids.iter().map(|id| id + ids * number as u32).collect(),
            ..*line
        })
    };
    let mut lines = Vec::from_iter((0..count).flat_map(copy));
    lines.sort_by_key(|line| line.timestamp);
    lines
}

/// The share of prompt tokens that one cache of that size finds, if each prompt is stored on arrival.
fn pooled_hits(lines: &[Line], tokens: usize) -> f64 {
    let (mut pages, mut found, mut all) = (Pages::new(tokens / BLOCK_TOKENS), 0, 0);
    for line in lines {
        let chain = Prefix::chain(b"", &worker::thin(&line.tokens()[..line.input_length - 1]));
        found += pages.lookup(&chain).count() * BLOCK_TOKENS;
        all += line.input_length;
        pages.import(&chain, 0, |_, _| ());
    }
    found as f64 / all as f64
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

fn p99(values: &mut [f64]) -> f64 {
    *values.select_nth_unstable_by(values.len() * 99 / 100, f64::total_cmp).1
}
