//! The rules that are compared. All of them see the same index of blocks.

use std::collections::HashMap;

use clap::ValueEnum;
use despina_cluster::router::{Booking, Policy, Prompt, Router, Seat};

use crate::worker::BLOCK_TOKENS;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Rule {
    RoundRobin,
    /// The least sum of blocks that wait for prefill and blocks that requests hold, with this one
    Dynamo,
    Despina,
}

pub struct Dispatcher {
    pub router: Router,
    pub seats: Vec<Seat>,
    /// Only for Dynamo's rule.
    ledgers: Vec<Ledger>,
    random: fastrand::Rng,
}

#[derive(Clone, Default)]
struct Ledger {
    prefill_tokens: u64,
    /// With how many requests hold each, since a shared block counts once.
    active: HashMap<u64, usize>,
}

impl Dispatcher {
    pub fn new(rule: Rule, workers: usize) -> Self {
        let policy = if rule == Rule::RoundRobin { Policy::RoundRobin } else { Policy::Kv };
        let mut router = Router::new(policy, BLOCK_TOKENS, 1);
        let seats = Vec::from_iter((0..workers).filter_map(|_| router.join()));
        seats.iter().for_each(|&seat| router.reset(seat, true));
        let ledgers = vec![Ledger::default(); if rule == Rule::Dynamo { workers } else { 0 }];
        Self { router, seats, ledgers, random: fastrand::Rng::with_seed(1) }
    }

    pub fn book(&mut self, prompt: Prompt<'_>) -> Booking {
        let uncached = self.router.uncached(prompt);
        let cost = |(at, ledger): (usize, &Ledger)| {
            let shared = prompt.chain.partition_point(|block| ledger.active.contains_key(block));
            let decode_blocks = ledger.active.len() + prompt.chain.len() - shared;
            let tokens =
                ledger.prefill_tokens as usize + uncached[at] + decode_blocks * BLOCK_TOKENS;
            (tokens, self.random.u32(..), at)
        };
        let seat = match self.ledgers.iter().enumerate().map(cost).min() {
            Some((.., at)) => self.seats[at],
            None => self.router.choose(&uncached, |_| true).expect("there are workers"),
        };
        let own = uncached[seat.number()];
        if let Some(ledger) = self.ledgers.get_mut(seat.number()) {
            ledger.prefill_tokens += own as u64;
            prompt.chain.iter().for_each(|&block| *ledger.active.entry(block).or_default() += 1);
        }
        self.router.book(seat, prompt, own, own)
    }

    pub fn begin(&mut self, booking: &mut Booking) {
        if let Some(ledger) = self.ledgers.get_mut(booking.seat.number()) {
            ledger.prefill_tokens -= booking.load.prefill_tokens;
        }
        self.router.begin(booking);
    }

    pub fn release(&mut self, mut booking: Booking, chain: &[u64]) {
        if let Some(Ledger { active, .. }) = self.ledgers.get_mut(booking.seat.number()) {
            for block in chain {
                let holders = active.remove(block).unwrap_or(1) - 1;
                active.extend((holders > 0).then_some((*block, holders)));
            }
        }
        self.router.release(&mut booking);
    }
}
