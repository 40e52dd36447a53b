//! One step for all running requests: schedule, compute, sample, and answer.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use despina_core::{Reply, scheduler::Place, statistics::Phases};
use despina_engine::{Cache, Engine, Isa};
use despina_tensor::{Error, Result};
use despina_text::{Guide, Language, Scored, Token};
use parking_lot::Mutex;

use crate::{
    ledger::Ledger,
    metrics::Metrics,
    order::Order,
    sampler::{self, Sampler},
    scheduler::{Entry, Limits, Scheduler},
    stream::Stream,
};

pub struct Generator {
    pub language: Arc<Language>,
    pub metrics: Arc<Mutex<Metrics>>,
    /// In a cluster.
    pub ledger: Option<Arc<Ledger>>,
    engine: Box<dyn Engine>,
    isa: Isa,
    scheduler: Scheduler<Owner>,
    streams: BTreeMap<u64, Stream>,
    next_id: u64,
}

/// Each choice is a sequence. They share their prompt as any sequences would, through the cache.
pub struct Owner {
    pub stream: u64,
    pub choice: usize,
    pub order: Arc<Order>,
    guide: Option<Mutex<Guide>>,
}

/// What the logits at one position gave.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    PromptScore(Scored),
    /// With whether its constraint lets nothing follow it.
    Token(Token, Option<Scored>, bool),
    /// The prompt is computed, and no token was asked for.
    Nothing,
    Failure(Error),
}

impl Generator {
    pub fn new(engine: Box<dyn Engine>, isa: Isa, language: Arc<Language>, limits: Limits) -> Self {
        let (scheduler, streams) = (Scheduler::new(limits), BTreeMap::new());
        Self {
            language,
            metrics: Arc::default(),
            ledger: None,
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
        // Before the step, since what is routed here from now on will find those pages.
        self.publish();
        let entries: Vec<_> = chunks.iter().map(|&at| &self.scheduler.running[at]).collect();
        self.ledger.iter().for_each(|ledger| ledger.set_stepping(true));
        let outcomes = compute(&mut *self.engine, self.isa, &entries);
        self.ledger.iter().for_each(|ledger| ledger.set_stepping(false));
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
            let Owner { stream: id, choice, ref order, .. } = entry.owner;
            let Some(stream) = self.streams.get_mut(&id) else { continue };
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
                    entry.tokens.push(token);
                    stream.push(choice, Some(token), score, is_last, tokenizer);
                    metrics.generated_tokens += 1;
                }
            }
            match stream.last_tokens[choice].replace(now) {
                Some(last) => metrics.inter_token.record((now - last).as_secs_f64()),
                None if choice == stream.lead => {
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
            if stream.answer.has_news() && stream.reply.has_room() {
                let sent =
                    stream.response(tokenizer).and_then(|response| stream.reply.send(response));
                failed.extend(sent.err().map(|error| (id, error)));
            }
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

impl Owner {
    pub fn new(stream: u64, choice: usize, order: Arc<Order>) -> Result<Self> {
        let (mut guide, earlier) = (order.guide.clone(), order.earlier(choice).unwrap_or_default());
        if let Some(guide) = &mut guide {
            earlier.iter().try_for_each(|&token| guide.advance(token).map(drop))?;
        }
        Ok(Self { stream, choice, guide: guide.map(Mutex::new), order })
    }

    pub fn into_entry(self, salt: Arc<[u8]>) -> Entry<Self> {
        let order = &*self.order;
        let tokens = [&order.prompt, order.earlier(self.choice).unwrap_or_default()].concat();
        let is_scored = order.sampling.prompt_logprobs.is_some() && self.choice == 0;
        let logits_from = if is_scored { 0 } else { tokens.len() - 1 };
        Entry::new(self, tokens, logits_from, salt)
    }

    fn outcome(
        &self,
        isa: Isa,
        tokens: &[Token],
        position: usize,
        logits: &mut [f32],
    ) -> Result<Outcome> {
        let order = &*self.order;
        let no_token = || Error::internal("no token can be chosen: the logits are not finite");
        if let Some(&next) = tokens.get(position + 1) {
            let top = order.sampling.prompt_logprobs.unwrap_or(0);
            return sampler::score(isa, logits, next, top)
                .map(Outcome::PromptScore)
                .ok_or_else(no_token);
        } else if order.max_tokens == 0 {
            return Ok(Outcome::Nothing);
        }
        let mut own_logits = order.scores().map(|top| (logits.to_vec(), top));
        let mut guide = self.guide.as_ref().map(Mutex::lock);
        guide.iter_mut().try_for_each(|guide| guide.restrict(logits, &order.end_tokens))?;
        let sampler = Sampler { isa, order, choice: self.choice };
        let token = sampler.choose(tokens, logits).ok_or_else(|| match guide.is_some() {
            true => Error::invalid(
                "each token that the constraint allows is ruled out by min_tokens, bad_words or logit_bias; drop one of them",
            ),
            false => no_token(),
        })?;
        let score = own_logits
            .as_mut()
            .map(|(own, top)| sampler::score(isa, own, token, *top).ok_or_else(no_token));
        let guide = guide.as_mut().filter(|_| !order.end_tokens.contains(&token));
        Ok(Outcome::Token(
            token,
            score.transpose()?,
            guide.map_or(Ok(false), |it| it.advance(token))?,
        ))
    }
}

/// Runs the enlisted step, whose chunks are those of `entries`. The outcomes are in order.
pub fn compute(
    engine: &mut dyn Engine,
    isa: Isa,
    entries: &[&Entry<Owner>],
) -> Result<Vec<(usize, Outcome)>> {
    let outcomes = Mutex::new(Vec::new());
    engine.step(&|chunk, position, logits| {
        let outcome = entries[chunk].owner.outcome(isa, &entries[chunk].tokens, position, logits);
        outcomes.lock().push((chunk, position, outcome.unwrap_or_else(Outcome::Failure)));
    })?;
    let mut outcomes = outcomes.into_inner();
    outcomes.sort_unstable_by_key(|&(chunk, position, _)| (chunk, position));
    Ok(outcomes.into_iter().map(|(chunk, _, outcome)| (chunk, outcome)).collect())
}
