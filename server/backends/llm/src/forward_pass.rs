//! Runs one scheduled step on the engine. The device draws the tokens that it can, and the others
//! are sampled here as the engine reports their logits.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use despina_cpu::Isa;
use despina_engine::{DeviceDraws, Draw, Engine, Token};
use despina_tensor::Result;
use parking_lot::Mutex;

use crate::{
    sampling::{self, PositionOutput},
    scheduler::ScheduledSequence,
    sequence_state::SequenceState,
};

/// Collects the outputs of one step, from the threads on which the engine reports its rows.
struct StepOutputs<'a> {
    isa: Isa,
    /// The sequence of each chunk.
    sequences: &'a [&'a ScheduledSequence<SequenceState>],
    has_rejected_draft: Vec<AtomicBool>,
    /// Each output, after its chunk and its position.
    outputs: Mutex<Vec<(usize, usize, PositionOutput)>>,
}

/// Runs the step whose chunks belong to `sequences`, in that order. Returns each output with the
/// number of its chunk, sorted by chunk and then by position.
pub fn run(
    engine: &mut dyn Engine,
    isa: Isa,
    sequences: &[&ScheduledSequence<SequenceState>],
) -> Result<Vec<(usize, PositionOutput)>> {
    let has_rejected_draft = sequences.iter().map(|_| AtomicBool::new(false)).collect();
    let step = StepOutputs { isa, sequences, has_rejected_draft, outputs: Mutex::default() };
    engine.step_with_draws(&step, &|chunk, position, logits| {
        step.add(chunk, position, |sequence| output_at(isa, sequence, position, logits));
    })?;
    let mut outputs = step.outputs.into_inner();
    outputs.sort_unstable_by_key(|&(chunk, position, _)| (chunk, position));
    Ok(outputs.into_iter().map(|(chunk, _, output)| (chunk, output)).collect())
}

impl StepOutputs<'_> {
    /// Adds the output that follows the token at `position` of a chunk's sequence.
    fn add(
        &self,
        chunk: usize,
        position: usize,
        make_output: impl FnOnce(&ScheduledSequence<SequenceState>) -> Result<PositionOutput>,
    ) {
        // What follows a rejected draft token is of no use.
        if self.has_rejected_draft[chunk].load(Relaxed) {
            return;
        }
        let sequence = self.sequences[chunk];
        let output = make_output(sequence);
        let needs_next_row = match &output {
            Ok(PositionOutput::Token(sampled)) => {
                sequence.tokens.get(position + 1) == Some(&sampled.token)
            }
            // The thread of a constrained request verifies its draft tokens later.
            Ok(PositionOutput::Logits(_)) => true,
            _ => false,
        };
        if sequence.draft_count > 0 && !needs_next_row {
            self.has_rejected_draft[chunk].store(true, Relaxed);
        }
        self.outputs.lock().push((chunk, position, output.unwrap_or_else(PositionOutput::Failure)));
    }
}

impl DeviceDraws for StepOutputs<'_> {
    fn plan(&self, chunk: usize, position: usize) -> Option<Draw> {
        let sequence = self.sequences[chunk];
        let SequenceState { request, choice, .. } = &sequence.state;
        let is_inside_prompt = position + 1 < sequence.known_tokens().len();
        if is_inside_prompt || request.max_tokens == 0 {
            return None;
        }
        sampling::device_draw(request, *choice, position + 1)
    }

    fn on_token(
        &self,
        chunk: usize,
        position: usize,
        token: Option<Token>,
        logits: Option<&mut [f32]>,
    ) {
        self.add(chunk, position, |sequence| {
            sampling::drawn_token(self.isa, &sequence.state.request, token, logits)
                .map(PositionOutput::Token)
        });
    }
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
