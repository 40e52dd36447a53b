//! The clock: arrivals, and each worker's steps. Messages take no time.

use std::{cmp::Reverse, collections::BinaryHeap, time::Instant};

use despina_cluster::router::{Booking, Load, Prompt};
use despina_engine::Prefix;
use despina_llm::scheduler::Entry;

use crate::{
    Line,
    rules::{Dispatcher, Rule},
    worker::{Worker, thin},
};

#[derive(Default)]
pub struct Measures {
    pub cached_tokens: usize,
    /// These two are in simulated milliseconds, and the last in real microseconds.
    pub first_token: Vec<f64>,
    pub whole: Vec<f64>,
    pub decisions: Vec<f64>,
}

struct Cluster<'a> {
    lines: &'a [Line],
    dispatcher: Dispatcher,
    /// Each with the chunks of the step that it is in.
    workers: Vec<(Worker, Vec<usize>)>,
    /// When each step ends, in microseconds.
    steps: BinaryHeap<Reverse<(u64, usize)>>,
    open: Vec<Option<(Booking, Vec<u64>)>>,
    measures: Measures,
}

pub fn run(lines: &[Line], workers: usize, kv_tokens: usize, rule: Rule) -> Measures {
    let mut cluster = Cluster {
        lines,
        dispatcher: Dispatcher::new(rule, workers),
        workers: (0..workers).map(|_| (Worker::new(kv_tokens), Vec::new())).collect(),
        steps: BinaryHeap::new(),
        open: Vec::new(),
        measures: Measures::default(),
    };
    for line in lines {
        cluster.advance(1000 * line.timestamp);
        cluster.arrive(line);
    }
    cluster.advance(u64::MAX);
    assert_eq!(cluster.measures.whole.len(), lines.len(), "a request never ended");
    cluster.measures
}

impl Cluster<'_> {
    fn advance(&mut self, until: u64) {
        while let Some(&Reverse((now, at))) = self.steps.peek().filter(|next| next.0.0 <= until) {
            self.steps.pop();
            self.end_step(at, now);
            self.begin_step(at, now);
        }
    }

    fn arrive(&mut self, line: &Line) {
        let tokens = line.tokens();
        let chain =
            Vec::from_iter(Prefix::chain(b"", &thin(&tokens)).into_iter().map(Prefix::short));
        let began = Instant::now();
        let booking = self.dispatcher.book(Prompt { tokens: tokens.len(), chain: &chain });
        self.measures.decisions.push(1e6 * began.elapsed().as_secs_f64());
        let (at, last) = (booking.seat.number(), tokens.len() - 1);
        self.workers[at].0.scheduler.add(Entry::new(self.open.len(), tokens, last, [].into()));
        self.open.push(Some((booking, chain)));
        if self.workers[at].1.is_empty() {
            self.begin_step(at, 1000 * line.timestamp);
        }
    }

    fn begin_step(&mut self, at: usize, now: u64) {
        let (worker, chunks) = &mut self.workers[at];
        let milliseconds;
        (*chunks, milliseconds) = worker.plan();
        if !chunks.is_empty() {
            self.steps.push(Reverse((now + (1000.0 * milliseconds) as u64, at)));
        }
        let changes = worker.engine.pages.changes().into_iter();
        let changes = Vec::from_iter(
            changes.map(|(prefix, is_stored)| prefix.short() | u64::from(is_stored)),
        );
        self.dispatcher.router.update(self.dispatcher.seats[at], Load::default(), &changes);
    }

    fn end_step(&mut self, at: usize, now: u64) {
        let Self { lines, dispatcher, workers, open, measures, .. } = self;
        let (Worker { scheduler, engine }, chunks) = &mut workers[at];
        for (&place, _) in chunks.iter().zip(&engine.samples).filter(|it| *it.1) {
            let entry = &mut scheduler.running[place];
            let line = &lines[entry.owner];
            let waited = now as f64 / 1000.0 - line.timestamp as f64;
            // No later prompt has it, since the trace does not say which do.
            entry.tokens.push(u32::MAX - entry.owner as u32);
            let generated = entry.tokens.len() - line.input_length;
            if generated == 1 {
                open[entry.owner].iter_mut().for_each(|it| dispatcher.begin(&mut it.0));
                measures.first_token.push(waited);
                measures.cached_tokens += entry.reused.min(line.input_length);
            }
            if let Some((booking, chain)) =
                open[entry.owner].take_if(|_| generated >= line.output_length)
            {
                dispatcher.release(booking, &chain);
                measures.whole.push(waited);
            }
        }
        scheduler.review(engine, |entry| open[entry.owner].is_some());
    }
}
