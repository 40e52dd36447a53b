//! One step for all running requests: schedule, compute, sample, and answer.

use std::{
    collections::BTreeMap,
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use despina_core::{kv_events::KvEventLog, statistics::Phases};
use despina_cpu::Isa;
use despina_engine::{Engine, PrefixCache};
use despina_tensor::{Error, Result};
use despina_text::Language;
use parking_lot::Mutex;

use crate::{
    Threads,
    guesser::Tariff,
    guided::{self, GuidedSampler, Rows, Sampled},
    metrics::Metrics,
    owner::{Outcome, Owner, compute},
    queue::{Queue, Ready},
    scheduler::{Limits, Scheduler},
    stream::Stream,
};

/// After a step, constrained choices get this long to give their tokens, or a quarter of the step's
/// time if that is more. That is all that a costly constraint can take from the others.
const SAMPLING_TIME: Duration = Duration::from_millis(2);

/// Requests that are over, each with how it ended.
type Ended = Vec<(Stream, Result<()>)>;

pub struct Generator {
    pub language: Arc<Language>,
    pub metrics: Arc<Mutex<Metrics>>,
    /// In a cluster.
    pub kv_events: Option<Arc<KvEventLog>>,
    /// For one choice in one step.
    pub max_guesses: usize,
    tariff: Tariff,
    engine: Box<dyn Engine>,
    isa: Isa,
    scheduler: Scheduler<Owner>,
    queue: Queue,
    streams: BTreeMap<u64, Stream>,
    next_id: u64,
    steps: u64,
    guided: guided::Context,
    sampled: mpsc::Receiver<Sampled>,
}

impl Generator {
    pub fn new(
        engine: Box<dyn Engine>,
        isa: Isa,
        language: Arc<Language>,
        limits: Limits,
        threads: Threads,
    ) -> Self {
        let (results, sampled) = mpsc::channel();
        Self {
            language,
            metrics: Arc::default(),
            kv_events: None,
            max_guesses: 0,
            tariff: Tariff::default(),
            engine,
            isa,
            scheduler: Scheduler::new(limits),
            queue: Queue::default(),
            streams: BTreeMap::new(),
            next_id: 0,
            steps: 0,
            guided: guided::Context { isa, threads, results },
            sampled,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.streams.is_empty() && self.queue.is_empty()
    }

    pub fn add(&mut self, request: Ready) {
        self.queue.add(request);
    }

    /// Gives the scheduler the choices that it could run next, from the groups that have the fewest.
    fn feed(&mut self) {
        let places = self.scheduler.limits().sequences;
        let mut shares = self.scheduler.shares();
        while shares.have_room(0, places) {
            let begun = (self.streams.iter().filter(|(_, stream)| stream.has_choice_to_schedule()))
                .map(|(&id, stream)| (shares.count(stream.answer.request.group), id))
                .min();
            let queued = self.queue.next(&shares);
            let queued = queued.filter(|queued| begun.is_none_or(|begun| queued.0 < begun.0));
            let id = match (queued, begun) {
                (Some((count, at)), _) if shares.have_room(count, places) => {
                    let request = self.queue.take(at).expect("it has just been found");
                    self.next_id += 1;
                    self.streams
                        .insert(self.next_id, Stream::new(request, &self.language.tokenizer));
                    self.next_id
                }
                (None, Some((count, id))) if shares.have_room(count, places) => id,
                _ => return,
            };
            if let Some(entry) = self.streams.get_mut(&id).and_then(|stream| stream.next_entry(id))
            {
                shares.add(entry.group);
                self.scheduler.add(entry);
            }
        }
    }

    /// Does nothing if the engine has no such cache.
    pub fn with_cache(&mut self, errand: impl FnOnce(&mut dyn PrefixCache)) {
        self.engine.prefix_cache().map(errand);
        self.publish();
    }

    /// The kv_events's first news starts the engine's record.
    pub fn publish(&mut self) {
        if let Some((kv_events, cache)) = self.kv_events.as_ref().zip(self.engine.prefix_cache()) {
            let changes = cache.take_events();
            kv_events.record(changes.iter().map(|event| (event.key.short(), event.is_stored)));
        }
    }

    /// Gives whether it made any progress.
    pub fn step(&mut self) -> bool {
        self.steps += 1;
        self.queue.review();
        self.review();
        self.feed();
        let (started, chunks) = (Instant::now(), self.scheduler.plan(&mut *self.engine));
        for &at in &chunks {
            if let Some(stream) = self.streams.get_mut(&self.scheduler.running[at].owner.stream)
                && stream.place.take().is_some()
            {
                stream.reply.start(started);
            }
        }
        let guessed = self.speculate(&chunks);
        // Before the step, since what is routed here from now on will find those pages.
        self.publish();
        let entries: Vec<_> = chunks.iter().map(|&at| &self.scheduler.running[at]).collect();
        self.kv_events.iter().for_each(|kv_events| kv_events.set_stepping(true));
        let outcomes = compute(&mut *self.engine, self.isa, &entries);
        self.kv_events.iter().for_each(|kv_events| kv_events.set_stepping(false));
        if !chunks.is_empty() && self.scheduler.planned == chunks.len() {
            self.tariff.observe(chunks.len() + guessed, started.elapsed().as_secs_f64());
        }
        if let Some(stream) =
            entries.first().and_then(|entry| self.streams.get(&entry.owner.stream))
        {
            let phases = Phases { started, inputs_ready: started, computed: None };
            stream.reply.statistics().record_execution(chunks.len(), phases);
        }
        let mut ended = match outcomes {
            Ok(outcomes) => {
                self.apply(outcomes.into_iter().map(|(chunk, outcome)| (chunks[chunk], outcome)))
            }
            Err(error) => {
                let running = self.scheduler.running.iter();
                let streams = running.filter_map(|entry| self.streams.remove(&entry.owner.stream));
                streams.map(|stream| (stream, Err(error.clone()))).collect()
            }
        };
        let patience = SAMPLING_TIME.max(started.elapsed() / 4);
        let has_sampled = self.collect_sampled(&chunks, patience, &mut ended);
        ended.extend(
            self.streams
                .extract_if(.., |_, stream| stream.answer.is_finished())
                .map(|(_, stream)| (stream, Ok(()))),
        );
        // Before the answers, so that a caller never sees the metrics trail its own.
        self.review();
        self.answer(ended);
        !chunks.is_empty() || has_sampled
    }

    /// Takes the tokens of constrained choices, and waits a little for those of this step's `chunks`.
    /// Gives whether there were any.
    fn collect_sampled(&mut self, chunks: &[usize], patience: Duration, ended: &mut Ended) -> bool {
        let deadline = Instant::now() + patience;
        let mut due = chunks.iter().filter(|&&at| self.scheduler.running[at].is_sampling).count();
        let mut has_sampled = false;
        loop {
            let time = deadline.saturating_duration_since(Instant::now());
            let next = match due {
                0 => self.sampled.try_recv().ok(),
                _ => self.sampled.recv_timeout(time).ok(),
            };
            let Some(Sampled { stream, choice, step, outcomes, forced }) = next else { break };
            due -= usize::from(step == self.steps);
            has_sampled = true;
            let is_it = |owner: &Owner| owner.stream == stream && owner.choice == choice;
            let Some(at) = self.scheduler.position(is_it) else { continue };
            let entry = self.scheduler.entry_mut(at);
            entry.is_sampling = false;
            entry.owner.forced = forced;
            ended.extend(self.apply(outcomes.into_iter().map(|outcome| (at, outcome))));
        }
        let now = Instant::now();
        let late = self.streams.iter().filter_map(|(&id, stream)| {
            Some((id, stream.sampler.as_ref()?.check_time(now).err()?))
        });
        for (id, error) in Vec::from_iter(late) {
            ended.extend(self.streams.remove(&id).map(|stream| (stream, Err(error))));
        }
        has_sampled
    }

    /// Passes a constrained choice's logits to its request's thread.
    fn hand_over(&mut self, at: usize, logits: Vec<Vec<f32>>) -> Result<()> {
        let entry = self.scheduler.entry_mut(at);
        let Owner { stream: id, choice, ref order, .. } = entry.owner;
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        let sampler = match &mut stream.sampler {
            Some(sampler) => sampler,
            none => {
                let outcome = order.grammar.as_ref().and_then(|grammar| grammar.outcome().cloned());
                let grammar = outcome.ok_or_else(|| Error::internal("it was not compiled"))??;
                let order = Arc::clone(order);
                none.insert(GuidedSampler::start(
                    &self.guided,
                    thread::current(),
                    id,
                    order,
                    grammar,
                )?)
            }
        };
        let tokens = entry.tokens.clone();
        let wants_forced = self.max_guesses > 0;
        sampler.submit(Rows { choice, tokens, logits, wants_forced, step: self.steps })?;
        entry.is_sampling = true;
        Ok(())
    }

    /// Gives how many tokens were guessed.
    fn speculate(&mut self, chunks: &[usize]) -> usize {
        let (mut bill, mut count) = (self.tariff.bill(self.scheduler.planned), 0);
        let spare = self.scheduler.spare();
        for (chunk, &at) in chunks.iter().enumerate() {
            let most = self.max_guesses.min(spare - count);
            let entry = &mut self.scheduler.running[at];
            entry.speculate(&mut *self.engine, chunk, most, &mut bill);
            count += entry.guessed;
        }
        self.metrics.lock().guessed_tokens += count as u64;
        count
    }

    /// Frees what has ended or lost its caller, and pauses what its caller is slow to read.
    fn review(&mut self) {
        let cancelled = self.streams.extract_if(.., |_, stream| stream.reply.is_cancelled());
        cancelled.for_each(|(_, stream)| stream.reply.abandon());
        self.scheduler.review(&mut *self.engine, |entry| {
            let Some(stream) = self.streams.get(&entry.owner.stream) else { return false };
            entry.is_paused = stream.is_paused();
            stream.answer.choices[entry.owner.choice].finish.is_none()
        });
        let mut running: Vec<_> =
            self.scheduler.running.iter().map(|entry| entry.owner.stream).collect();
        running.sort_unstable();
        running.dedup();
        let started = self.streams.values().filter(|stream| stream.place.is_none()).count();
        let mut metrics = self.metrics.lock();
        (metrics.running, metrics.interrupted) =
            (running.len(), started.saturating_sub(running.len()));
        (metrics.kv_usage, metrics.preemptions) =
            (self.engine.kv_usage(), self.scheduler.preemptions);
    }

    /// Gives the streams that failed.
    fn apply(&mut self, outcomes: impl Iterator<Item = (usize, Outcome)>) -> Ended {
        let mut handed = BTreeMap::<usize, Vec<Vec<f32>>>::new();
        let (now, mut metrics, mut failed) = (Instant::now(), self.metrics.lock(), Vec::new());
        let tokenizer = &self.language.tokenizer;
        for (at, outcome) in outcomes {
            let entry = self.scheduler.entry_mut(at);
            let Owner { stream: id, choice, .. } = entry.owner;
            let Some(stream) = self.streams.get_mut(&id) else { continue };
            if stream.answer.choices[choice].finish.is_some() {
                continue;
            }
            let mut was_guessed = false;
            match outcome {
                Outcome::PromptScore(score) => {
                    stream.answer.prompt_scores.get_or_insert_default().push(score);
                    continue;
                }
                Outcome::Logits(logits) => {
                    handed.entry(at).or_default().push(logits);
                    continue;
                }
                Outcome::Failure(error) => {
                    failed.extend(self.streams.remove(&id).map(|stream| (stream, Err(error))));
                    continue;
                }
                Outcome::Nothing => stream.push(choice, None, None, true, tokenizer),
                Outcome::Token(token, score, is_last) => {
                    stream.push(choice, Some(token), score, is_last, tokenizer);
                    was_guessed = entry.take(&mut *self.engine, token, self.max_guesses > 0);
                    metrics.right_guesses += u64::from(was_guessed);
                    metrics.generated_tokens += 1;
                }
            }
            match stream.last_tokens[choice].replace(now) {
                Some(last) => metrics.inter_token.record((now - last).as_secs_f64()),
                None if choice == stream.lead => {
                    let order = &entry.owner.order;
                    // The last token that it came with has had to be computed.
                    let before =
                        order.prompt.len() - usize::from(order.earlier(choice) == Some(&[]));
                    let cached = *stream.answer.cached_tokens.insert(entry.reused.min(before));
                    metrics.first_token.record((now - stream.reply.arrived()).as_secs_f64());
                    metrics.prompt_tokens += order.prompt.len() as u64;
                    metrics.cached_tokens += cached as u64;
                }
                None => {}
            }
            // Another token follows, and tools that measure a stream count its responses.
            let goes_on = was_guessed && stream.answer.choices[choice].finish.is_none();
            if let Err(error) = if goes_on { stream.flush(tokenizer) } else { Ok(()) } {
                failed.extend(self.streams.remove(&id).map(|stream| (stream, Err(error))));
            }
        }
        drop(metrics);
        for (at, logits) in handed {
            if let Err(error) = self.hand_over(at, logits) {
                let id = self.scheduler.entry_mut(at).owner.stream;
                failed.extend(self.streams.remove(&id).map(|stream| (stream, Err(error))));
            }
        }
        failed
    }

    fn answer(&mut self, ended: Ended) {
        let tokenizer = &self.language.tokenizer;
        for (mut stream, outcome) in ended {
            let last = outcome.and_then(|()| stream.response(tokenizer));
            stream.reply.finish(last.map(Some));
        }
        let mut failed = Vec::new();
        for (&id, stream) in &mut self.streams {
            failed.extend(stream.flush(tokenizer).err().map(|error| (id, error)));
        }
        for (id, error) in &failed {
            self.streams
                .remove(id)
                .into_iter()
                .for_each(|stream| stream.reply.finish(Err(error.clone())));
        }
        if !failed.is_empty() {
            self.review();
        }
    }
}
