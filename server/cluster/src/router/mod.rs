//! Chooses a worker for a request. It has no lock, thread or clock.

mod index;
#[cfg(test)]
mod tests;

pub use despina_proto::cluster::Load;

use self::index::Index;

// A worker's cost is in tokens of prefill that the request would wait for.
/// Its own uncached tokens count more than those before it, since they also delay all who follow.
const OWN_WEIGHT: f32 = 4.0;
/// They also stall each stream that is running there.
const CROWD_WEIGHT: f32 = 0.5;
/// The weight rises without bound, but slowly, on a worker whose cache has had more than its share of new
/// prompts. Else a header that all prompts share would draw them all to one idle worker.
const CHURN_WEIGHT: f32 = 1.0;
/// A running request slows each step, and more so the longer its prompt.
const REQUEST_COST: f32 = 128.0;
const CONTEXT_WEIGHT: f32 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// By cache and load. Without an index that is by load, and among equals at random.
    Kv,
    RoundRobin,
    Random,
}

/// A worker's place, which another may get after it has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat(u16);

impl Seat {
    pub fn number(self) -> usize {
        self.0.into()
    }
}

/// Both are empty for a model that has no prompt.
#[derive(Clone, Copy, Default)]
pub struct Prompt<'a> {
    pub tokens: usize,
    /// Its blocks' hashes.
    pub chain: &'a [u64],
}

/// A request's part of a worker's load, until it is given back.
#[must_use]
pub struct Booking {
    pub seat: Seat,
    pub load: Load,
    /// Tells the seat's holder from a later one.
    tenure: u64,
    promises: Vec<u64>,
}

pub struct Router {
    policy: Policy,
    block_tokens: usize,
    workers: Vec<Option<Worker>>,
    stored: Index,
    /// Some blocks of each prompt that has been sent and has not yet been computed.
    promised: Index,
    random: fastrand::Rng,
    /// Counts bookings and arrivals.
    clock: u64,
}

#[derive(Default)]
struct Worker {
    tenure: u64,
    own: Load,
    /// From other gateways.
    others: Load,
    has_cache: bool,
    /// The uncached tokens that it has been given.
    churn: u64,
    last_booked: u64,
}

impl Router {
    pub fn new(policy: Policy, block_tokens: usize, seed: u64) -> Self {
        let (workers, stored, promised) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self { policy, block_tokens, workers, stored, promised, random, clock: 0 }
    }

    /// `None` if there are 65,536 already.
    pub fn join(&mut self) -> Option<Seat> {
        let at = self.workers.iter().position(Option::is_none).unwrap_or(self.workers.len());
        let seat = Seat(at.try_into().ok()?);
        let churn = self.workers.iter().flatten().map(|it| it.churn).min().unwrap_or(0);
        self.clock += 1;
        self.workers.resize_with(self.workers.len().max(at + 1), || None);
        self.workers[at] = Some(Worker { tenure: self.clock, churn, ..Worker::default() });
        Some(seat)
    }

    pub fn leave(&mut self, seat: Seat) {
        self.workers[seat.number()] = None;
        self.stored.clear(seat);
        self.promised.clear(seat);
    }

    /// Forgets a worker's blocks, before a snapshot of them.
    pub fn reset(&mut self, seat: Seat, has_cache: bool) {
        self.stored.clear(seat);
        self.workers[seat.number()].iter_mut().for_each(|worker| worker.has_cache = has_cache);
    }

    /// Each change is a block's hash, plus 1 if it was stored and not evicted.
    pub fn update(&mut self, seat: Seat, others: Load, changes: &[u64]) {
        self.workers[seat.number()].iter_mut().for_each(|worker| worker.others = others);
        for change in changes {
            match change & 1 {
                1 => self.stored.insert(change & !1, seat),
                _ => self.stored.remove(*change, seat),
            }
        }
    }

    /// The requests that a worker has from all gateways.
    pub fn requests(&self, seat_number: usize) -> u64 {
        let worker = self.workers[seat_number].as_ref();
        worker.map_or(0, |worker| worker.own.requests + worker.others.requests)
    }

    pub fn blocks(&self) -> usize {
        self.stored.blocks()
    }

    /// For each seat, the prompt's tokens that it would have to compute.
    pub fn uncached(&self, prompt: Prompt<'_>) -> Vec<usize> {
        let mut depths = vec![0; self.workers.len()];
        self.stored.depths(prompt.chain, &mut depths);
        for depth in landmarks(prompt.chain.len()) {
            self.promised.raise(prompt.chain[depth - 1], depth, &mut depths);
        }
        depths
            .iter_mut()
            .for_each(|it| *it = prompt.tokens.saturating_sub(*it * self.block_tokens));
        depths
    }

    /// The prompt's tokens that a seat lacks now, whatever it has been promised.
    pub fn lacking(&self, prompt: Prompt<'_>, seat: Seat) -> usize {
        let mut depths = vec![0; self.workers.len()];
        self.stored.depths(prompt.chain, &mut depths);
        prompt.tokens.saturating_sub(depths[seat.number()] * self.block_tokens)
    }

    /// Of some seats, the one with the highest score.
    pub fn highest(&self, score: impl Fn(Seat) -> Option<u64>) -> Option<Seat> {
        let seats = (0..self.workers.len()).map(|at| Seat(at as u16));
        seats.filter_map(|seat| Some((score(seat)?, seat))).max_by_key(|it| it.0).map(|it| it.1)
    }

    /// Takes what [`Self::uncached`] gave.
    pub fn choose(&mut self, uncached: &[usize], may_take: impl Fn(Seat) -> bool) -> Option<Seat> {
        let seats = self.workers.iter().enumerate();
        let seats = seats.filter_map(|(at, worker)| Some((Seat(at as u16), worker.as_ref()?)));
        let candidates = Vec::from_iter(seats.filter(|it| may_take(it.0)));
        let calmest = candidates.iter().map(|it| it.1.churn).min()?;
        let most = candidates.iter().map(|it| uncached[it.0.number()]).max()? as f32;
        let cost = |&(seat, worker): &(Seat, &Worker)| match self.policy {
            Policy::Kv => {
                worker.cost(uncached[seat.number()] as f32, most, calmest).to_bits().into()
            }
            Policy::RoundRobin => worker.last_booked,
            Policy::Random => 0,
        };
        let costs = Vec::from_iter(candidates.iter().map(cost));
        let least = costs.iter().min()?;
        let best = candidates.iter().zip(&costs).filter(|it| it.1 == least).map(|it| it.0.0);
        self.random.choice(Vec::from_iter(best))
    }

    /// `prefill_tokens` is what the worker is to compute of the prompt.
    pub fn book(
        &mut self,
        seat: Seat,
        prompt: Prompt<'_>,
        uncached: usize,
        prefill_tokens: usize,
    ) -> Booking {
        let worker = self.workers[seat.number()].as_mut().expect("it has just been chosen");
        let load = Load {
            requests: 1,
            prompt_tokens: prompt.tokens as u64,
            prefill_tokens: prefill_tokens as u64,
        };
        self.clock += 1;
        worker.own.requests += 1;
        worker.own.prompt_tokens += load.prompt_tokens;
        worker.own.prefill_tokens += load.prefill_tokens;
        (worker.churn, worker.last_booked) = (worker.churn + uncached as u64, self.clock);
        // Prompts that arrive together can so share what none of them has computed yet.
        let length = if worker.has_cache { prompt.chain.len() } else { 0 };
        let new =
            landmarks(length).filter(|depth| depth * self.block_tokens + uncached > prompt.tokens);
        let promises = Vec::from_iter(new.map(|depth| prompt.chain[depth - 1]));
        promises.iter().for_each(|&block| self.promised.insert(block, seat));
        Booking { seat, load, tenure: worker.tenure, promises }
    }

    /// Its prompt has been computed.
    pub fn begin(&mut self, booking: &mut Booking) {
        let prefill_tokens = std::mem::take(&mut booking.load.prefill_tokens);
        let Some(worker) = self.holder(booking) else { return };
        worker.own.prefill_tokens -= prefill_tokens;
    }

    pub fn release(&mut self, booking: &mut Booking) {
        self.begin(booking);
        let Load { requests, prompt_tokens, .. } = std::mem::take(&mut booking.load);
        let Some(worker) = self.holder(booking) else { return };
        worker.own.requests -= requests;
        worker.own.prompt_tokens -= prompt_tokens;
        booking.promises.drain(..).for_each(|block| self.promised.remove(block, booking.seat));
    }

    fn holder(&mut self, booking: &Booking) -> Option<&mut Worker> {
        self.workers[booking.seat.number()].as_mut().filter(|it| it.tenure == booking.tenure)
    }
}

impl Worker {
    /// `most` is the highest of the candidates' uncached tokens. Never negative, so its bits are in
    /// its order.
    fn cost(&self, uncached: f32, most: f32, calmest: u64) -> f32 {
        let total = |of: fn(&Load) -> u64| of(&self.own) as f32 + of(&self.others) as f32;
        let excess = if self.has_cache { (self.churn - calmest) as f32 } else { 0.0 };
        let (requests, churn) = (total(|it| it.requests), (excess / (uncached + 1.0)).ln_1p());
        // Churn may undo what the cache saves, and break a tie, but never outweighs a running request.
        let cap = OWN_WEIGHT * (most - uncached) + REQUEST_COST * churn / (1.0 + churn);
        uncached * (OWN_WEIGHT + CROWD_WEIGHT * requests)
            + cap.min(uncached * CHURN_WEIGHT * churn)
            + total(|it| it.prefill_tokens)
            + REQUEST_COST * requests
            + CONTEXT_WEIGHT * total(|it| it.prompt_tokens)
    }
}

/// Depths of 1 to 8, and then four for each doubling.
fn landmarks(length: usize) -> impl Iterator<Item = usize> {
    let next = |&depth: &usize| Some(depth + (1 << depth.ilog2().saturating_sub(2)));
    std::iter::successors(Some(1), next).take_while(move |&depth| depth <= length)
}
