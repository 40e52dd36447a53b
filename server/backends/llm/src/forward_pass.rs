//! Runs one scheduled step on the engine, and samples from its logits as the engine reports them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use despina_cpu::Isa;
use despina_engine::Engine;
use despina_tensor::Result;
use parking_lot::Mutex;

use crate::{
    sampling::{self, PositionOutput},
    scheduler::ScheduledSequence,
    sequence_state::SequenceState,
};

/// Runs the step whose chunks belong to `sequences`, in that order. Returns each output with the
/// number of its chunk, sorted by chunk and then by position.
pub fn run(
    engine: &mut dyn Engine,
    isa: Isa,
    sequences: &[&ScheduledSequence<SequenceState>],
) -> Result<Vec<(usize, PositionOutput)>> {
    let outputs = Mutex::new(Vec::new());
    let has_rejected_draft: Vec<_> = sequences.iter().map(|_| AtomicBool::new(false)).collect();
    engine.step(&|chunk, position, logits| {
        // The logits after a rejected draft token are of no use.
        if has_rejected_draft[chunk].load(Relaxed) {
            return;
        }
        let sequence = sequences[chunk];
        let output = output_at(isa, sequence, position, logits);
        let needs_next_logits = match &output {
            Ok(PositionOutput::Token(sampled)) => {
                sequence.tokens.get(position + 1) == Some(&sampled.token)
            }
            // The thread of a constrained request verifies its draft tokens later.
            Ok(PositionOutput::Logits(_)) => true,
            _ => false,
        };
        if sequence.draft_count > 0 && !needs_next_logits {
            has_rejected_draft[chunk].store(true, Relaxed);
        }
        outputs.lock().push((chunk, position, output.unwrap_or_else(PositionOutput::Failure)));
    })?;
    let mut outputs = outputs.into_inner();
    outputs.sort_unstable_by_key(|&(chunk, position, _)| (chunk, position));
    Ok(outputs.into_iter().map(|(chunk, _, output)| (chunk, output)).collect())
}

/// Makes use of the logits that follow the token at `position` of a sequence.
fn output_at(
    isa: Isa,
    sequence: &ScheduledSequence<SequenceState>,
    position: usize,
    logits: &mut [f32],
) -> Result<PositionOutput> {
    let request = &*sequence.state.request;
    // The next token is already known only inside a prompt whose log-probabilities were asked for.
    if let Some(&next) = sequence.known_tokens().get(position + 1) {
        let top_count = request.sampling.prompt_logprobs.unwrap_or(0);
        return sampling::logprobs(isa, logits, next, top_count)
            .map(PositionOutput::PromptLogprobs);
    }
    if request.max_tokens == 0 {
        return Ok(PositionOutput::PromptComputed);
    }
    if request.grammar.is_some() {
        return Ok(PositionOutput::Logits(logits.to_vec()));
    }
    let tokens = &sequence.tokens[..position + 1];
    sampling::next_token(isa, request, sequence.state.choice, tokens, logits, None)
        .map(PositionOutput::Token)
}
