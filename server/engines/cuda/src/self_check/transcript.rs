//! Takes an engine through a fixed series of steps, and records all that it reports.
//!
//! One prompt, the *subject*, is first computed alone in one chunk. It is then computed again in
//! each other way in which a scheduler may ask for it.

use std::collections::BTreeMap;

use despina_engine::{
    DeviceDraws, Draw, Engine, Executor, KvGeometry, PAGE_TOKENS, PagedEngine, Prompt,
    SequenceHandle, Token,
};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{
    draws,
    seeded::{self, LONG_ROPE_AFTER},
};

/// The most rows in one step.
pub const MAX_ROWS: usize = 160;
/// The length of the subject. Attention takes keys in spans of 64, and this reaches into the third.
const SUBJECT_TOKENS: usize = 143;
const NEIGHBOUR_TOKENS: usize = 40;
/// A shape of step is captured as a graph by its third run, so the last of these are replayed.
const STEPS_OF_A_SHAPE: usize = 5;
const DRAFT_TOKENS: usize = 3;
/// The number of sequences that are admitted. None is freed.
const SEQUENCES: usize = 6;

/// The rows that an engine has reported, in an order that is the same on every device.
pub type Transcript = BTreeMap<RowId, Report>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowId {
    /// Step 0 computes the subject alone.
    pub step: usize,
    pub chunk: usize,
    pub slot: usize,
}

/// What an engine has reported for one row.
pub struct Report {
    /// How the row was computed, in words.
    pub manner: &'static str,
    pub is_subject: bool,
    pub logits: Option<Vec<f32>>,
    /// The draw that the device made, and its token.
    pub drawn: Option<(Draw, Option<Token>)>,
}

struct Recorder<E> {
    engine: PagedEngine<E>,
    transcript: Transcript,
    steps: usize,
    /// For each chunk of the next step, whether its tokens are the subject's.
    chunks: Vec<bool>,
}

struct Sequence<'a> {
    handle: SequenceHandle,
    prompt: Prompt<'a>,
    computed: usize,
}

/// Receives the reports of one step.
struct StepReports<'a> {
    step: usize,
    manner: &'static str,
    chunks: &'a [bool],
    earlier: &'a Transcript,
    reports: Mutex<Transcript>,
}

pub fn pages_needed(geometry: &KvGeometry) -> usize {
    SEQUENCES * geometry.pages_to_run(SUBJECT_TOKENS, MAX_ROWS)
}

/// Runs all of the steps. The executor must have [`pages_needed`] pages.
pub fn record(executor: impl Executor) -> Result<Transcript> {
    let engine = PagedEngine::new(executor, MAX_ROWS);
    let mut run = Recorder { engine, transcript: Transcript::new(), steps: 0, chunks: Vec::new() };
    let subject = seeded::tokens(0, SUBJECT_TOKENS);
    let others = [1, 2].map(|seed| seeded::tokens(seed, NEIGHBOUR_TOKENS));

    let mut alone = run.admit(&subject, b"alone")?;
    run.add(&mut alone, SUBJECT_TOKENS, 0);
    run.step("a prompt in one chunk", false)?;

    let mut batched = run.admit(&subject, b"batched")?;
    let mut neighbours = [run.admit(&others[0], b"")?, run.admit(&others[1], b"")?];
    run.add(&mut neighbours[0], 5, 0);
    run.add(&mut batched, 37, 34);
    run.add(&mut neighbours[1], 19, 18);
    run.step("the first chunk of a prompt, beside other prompts", false)?;

    let first_single = SUBJECT_TOKENS - 3 * STEPS_OF_A_SHAPE - 1 - DRAFT_TOKENS;
    run.add(&mut batched, first_single, first_single);
    run.add_token(&mut neighbours[0]);
    run.step("a single token, beside a chunk that wants no logits", false)?;

    for has_draws in [false, true] {
        for _ in 0..STEPS_OF_A_SHAPE {
            run.add_token(&mut neighbours[0]);
            run.add_token(&mut batched);
            run.add_token(&mut neighbours[1]);
            run.step("a single token, beside other sequences", has_draws)?;
        }
    }
    for _ in 0..STEPS_OF_A_SHAPE {
        run.add_token(&mut batched);
        run.step("a single token", true)?;
    }

    run.add_token(&mut batched);
    if !run.engine.add_drafts(0, &subject[batched.computed..]) {
        return Err(Error::internal("the engine took no draft tokens"));
    }
    run.step("a token with draft tokens", true)?;
    run.add(&mut batched, SUBJECT_TOKENS, 0);
    run.step("a chunk in the place of draft tokens", false)?;

    // One checkpoint was taken inside a chunk, and the other after a single token.
    for salt in [alone.prompt.salt, batched.prompt.salt] {
        let mut resumed = run.admit(&subject, salt)?;
        if resumed.computed != SUBJECT_TOKENS / PAGE_TOKENS * PAGE_TOKENS {
            return Err(Error::internal("the prefix cache did not keep a prompt"));
        }
        run.add(&mut resumed, SUBJECT_TOKENS, 0);
    }
    run.step("a prompt that resumes from the prefix cache", false)?;
    Ok(run.transcript)
}

/// Returns the logits that a slot of the subject got when that was computed alone.
pub fn logits_alone(transcript: &Transcript, slot: usize) -> Option<&[f32]> {
    transcript.get(&RowId { step: 0, chunk: 0, slot })?.logits.as_deref()
}

impl<E: Executor> Recorder<E> {
    fn admit<'a>(&mut self, tokens: &'a [Token], salt: &'a [u8]) -> Result<Sequence<'a>> {
        let prompt = Prompt::new(tokens, salt).with_long_rope_after(Some(LONG_ROPE_AFTER));
        let reusable = tokens.len() - 1;
        let handle = self.engine.admit(prompt, reusable);
        let handle = handle.ok_or_else(|| Error::internal("there are too few KV pages"))?;
        let computed = self.engine.reuse_prefix(handle, prompt.prefix(reusable));
        Ok(Sequence { handle, prompt, computed })
    }

    /// Adds a chunk that ends at `end`. Its slots from `logits_from` on get logits.
    fn add(&mut self, sequence: &mut Sequence<'_>, end: usize, logits_from: usize) {
        self.engine.add_chunk(sequence.handle, sequence.prompt.prefix(end), logits_from);
        sequence.computed = end;
        self.chunks.push(sequence.prompt.tokens.len() == SUBJECT_TOKENS);
    }

    fn add_token(&mut self, sequence: &mut Sequence<'_>) {
        let slot = sequence.computed;
        self.add(sequence, slot + 1, slot);
    }

    fn step(&mut self, manner: &'static str, has_draws: bool) -> Result<()> {
        let reports = StepReports {
            step: self.steps,
            manner,
            chunks: &self.chunks,
            earlier: &self.transcript,
            reports: Mutex::default(),
        };
        let on_logits = |chunk: usize, slot: usize, logits: &mut [f32]| {
            reports.insert(chunk, slot, Some(logits), None);
        };
        let result = if has_draws {
            self.engine.step_with_draws(&reports, &on_logits)
        } else {
            self.engine.step(&on_logits)
        };
        result.map_err(|error| error.context(manner))?;
        let mut reports = reports.reports.into_inner();
        self.transcript.append(&mut reports);
        self.chunks.clear();
        self.steps += 1;
        Ok(())
    }
}

impl StepReports<'_> {
    fn insert(
        &self,
        chunk: usize,
        slot: usize,
        logits: Option<&mut [f32]>,
        drawn: Option<(Draw, Option<Token>)>,
    ) {
        let is_subject = self.chunks[chunk];
        let logits = logits.map(|logits| logits.to_vec());
        let report = Report { manner: self.manner, is_subject, logits, drawn };
        self.reports.lock().insert(RowId { step: self.step, chunk, slot }, report);
    }
}

/// Only the subject's rows are drawn for, since their logits are known beforehand.
impl DeviceDraws for StepReports<'_> {
    fn plan(&self, chunk: usize, slot: usize) -> Option<Draw> {
        let logits = logits_alone(self.earlier, slot).filter(|_| self.chunks[chunk])?;
        Some(draws::plan(slot, logits))
    }

    fn on_token(
        &self,
        chunk: usize,
        slot: usize,
        token: Option<Token>,
        logits: Option<&mut [f32]>,
    ) {
        self.insert(chunk, slot, logits, self.plan(chunk, slot).map(|draw| (draw, token)));
    }
}
