//! One step for all running requests: schedule, compute, sample, and answer.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use despina_core::{Reply, scheduler::Place, statistics::Phases};
use despina_engine::{Cache, Engine, Isa};
use despina_tensor::Result;
use despina_text::Language;
use parking_lot::Mutex;

use crate::{
    guesser::Tariff,
    ledger::Ledger,
    metrics::Metrics,
    order::Order,
    owner::{Outcome, Owner, compute},
    scheduler::{Limits, Scheduler},
    stream::Stream,
};

pub struct Generator {
    pub language: Arc<Language>,
    pub metrics: Arc<Mutex<Metrics>>,
    /// In a cluster.
    pub ledger: Option<Arc<Ledger>>,
    /// For one choice in one step.
    pub max_guesses: usize,
    tariff: Tariff,
    engine: Box<dyn Engine>,
    isa: Isa,
    scheduler: Scheduler<Owner>,
    streams: BTreeMap<u64, Stream>,
    next_id: u64,
}

impl Generator {
    pub fn new(engine: Box<dyn Engine>, isa: Isa, language: Arc<Language>, limits: Limits) -> Self {
        let (scheduler, streams) = (Scheduler::new(limits), BTreeMap::new());
        Self {
            language,
            metrics: Arc::default(),
            ledger: None,
            max_guesses: 0,
            tariff: Tariff::default(),
            engine,
            isa,
            scheduler,
            streams,
            next_id: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.streams.is_empty()
    }

    pub fn wants_more(&self) -> bool {
        self.scheduler.wants_more()
    }

    pub fn add(&mut self, order: Order, salt: Arc<[u8]>, reply: Reply, place: Place) {
        let order = Arc::new(order);
        self.next_id += 1;
        let stream = Stream::new(Arc::clone(&order), reply, place, &self.language.tokenizer);
        let open = (0..order.sampling.n).filter(|&at| stream.answer.choices[at].finish.is_none());
        let owners = open.map(|choice| Owner::new(self.next_id, choice, Arc::clone(&order)));
        match owners.collect::<Result<Vec<_>>>() {
            Ok(owners) => {
                for owner in owners {
                    self.scheduler.add(owner.into_entry(Arc::clone(&salt)));
                }
                self.streams.insert(self.next_id, stream);
            }
            Err(error) => stream.reply.finish(Err(error)),
        }
    }

    /// Does nothing if the engine has no such cache.
    pub fn with_cache(&mut self, errand: impl FnOnce(&mut dyn Cache)) {
        self.engine.cache().map(errand);
        self.publish();
    }

    /// The ledger's first news starts the engine's record.
    pub fn publish(&mut self) {
        if let Some((ledger, cache)) = self.ledger.as_ref().zip(self.engine.cache()) {
            ledger.record(&cache.changes());
        }
    }

    /// Gives whether anything was computed.
    pub fn step(&mut self) -> bool {
        self.review();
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
        self.ledger.iter().for_each(|ledger| ledger.set_stepping(true));
        let outcomes = compute(&mut *self.engine, self.isa, &entries);
        self.ledger.iter().for_each(|ledger| ledger.set_stepping(false));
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
        ended.extend(
            self.streams
                .extract_if(.., |_, stream| stream.answer.is_finished())
                .map(|(_, stream)| (stream, Ok(()))),
        );
        // Before the answers, so that a caller never sees the metrics trail its own.
        self.review();
        self.answer(ended);
        !chunks.is_empty()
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
            entry.is_paused = stream.answer.order.stream && !stream.reply.has_room();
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
        (metrics.kv_usage, metrics.preemptions) = (self.engine.usage(), self.scheduler.preemptions);
    }

    /// Gives the streams that failed.
    fn apply(
        &mut self,
        outcomes: impl Iterator<Item = (usize, Outcome)>,
    ) -> Vec<(Stream, Result<()>)> {
        let (now, mut metrics, mut failed) = (Instant::now(), self.metrics.lock(), Vec::new());
        let tokenizer = &self.language.tokenizer;
        for (at, outcome) in outcomes {
            let entry = &mut self.scheduler.running[at];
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
        failed
    }

    fn answer(&mut self, ended: Vec<(Stream, Result<()>)>) {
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
