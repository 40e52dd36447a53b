//! Decides when each of a stream's requests goes to its model. It has no lock and no clock.
//!
//! A stream is read ahead of its models, and what they are not ready for waits here. So a model that
//! is busy, or a sequence that has no slot, keeps no other request on the stream from being seen.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use despina_core::{Name, SequenceKey};

/// The requests of one stream that a model has at once. That leaves room in its queue for others.
const WINDOW: usize = 1024;
/// The window while nothing is known of the size of a model's answers.
const FIRST_WINDOW: usize = 8;
/// After so many ticks without an answer, the first window opens all the same.
const FIRST_WINDOW_TICKS: u32 = 5;
/// After so many ticks without a response, a decoupled model is taken to be waiting for more requests.
const STALLED_TICKS: u32 = 10;
/// How many models' estimates are kept while they have no request.
const MAX_IDLE_MODELS: usize = 256;

/// A request's number on its stream.
pub type Ticket = u64;

/// Where a request is going.
#[derive(Clone)]
pub struct Route {
    pub model: Name,
    pub sequence: Option<SequenceKey>,
    pub starts: bool,
}

/// What submitting a request shows of its model.
pub struct Traits {
    pub max_batch_size: usize,
    /// The most that an answer takes, if the config fixes that.
    pub answer_bytes: Option<usize>,
}

/// The memory that the stream has left.
pub struct Room<'a> {
    pub for_answers: usize,
    pub for_decoupled_answers: usize,
    /// Whether the client has read all that it was sent.
    pub is_read: bool,
    /// Whether a request must run even without room, because nothing else will make any.
    pub is_urgent: &'a dyn Fn(Ticket) -> bool,
}

pub struct Admission<T> {
    lanes: BTreeMap<Name, Lane<T>>,
    /// The models that have requests waiting, in the order in which they are served next.
    backlogged: VecDeque<Name>,
    waiting_bytes: usize,
    running: usize,
    running_bytes: usize,
    /// What the running requests hold, or will hold as answers, whichever is more.
    reserved_bytes: usize,
}

struct Waiting<T> {
    request: T,
    route: Route,
    byte_size: usize,
}

/// One model's requests.
struct Lane<T> {
    waiting: BTreeMap<Ticket, Waiting<T>>,
    /// The next steps of sequences that have begun, and that have no step with the model. The window
    /// may be full of steps that wait for these sequences to end, so these get a second window.
    due: BTreeSet<Ticket>,
    /// The first steps of sequences. The model may have slots for them while the window is full of
    /// other sequences' steps, so these get half a window more.
    starts: BTreeSet<Ticket>,
    sequences: HashMap<SequenceKey, Steps>,
    running: usize,
    window: usize,
    /// A request waits for the model to load, or for its references. The rest keep their order.
    is_held: bool,
    is_decoupled: bool,
    answer_bytes: Option<usize>,
    /// The sum of the sizes of the running requests.
    running_bytes: usize,
    /// The ticks since the model last responded, in which requests have waited.
    silent_ticks: u32,
}

#[derive(Default)]
struct Steps {
    waiting: VecDeque<Ticket>,
    running: usize,
}

impl<T> Default for Admission<T> {
    fn default() -> Self {
        Self {
            lanes: BTreeMap::new(),
            backlogged: VecDeque::new(),
            waiting_bytes: 0,
            running: 0,
            running_bytes: 0,
            reserved_bytes: 0,
        }
    }
}

impl<T> Admission<T> {
    pub fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }

    pub fn running_bytes(&self) -> usize {
        self.running_bytes
    }

    pub fn running(&self) -> usize {
        self.running
    }

    pub fn has_waiting(&self) -> bool {
        !self.backlogged.is_empty()
    }

    pub fn is_decoupled(&self, model: &str) -> bool {
        self.lanes.get(model).is_some_and(|lane| lane.is_decoupled)
    }

    pub fn push(&mut self, ticket: Ticket, route: Route, request: T, byte_size: usize) {
        let lane = self.lanes.entry(route.model.clone()).or_insert_with(Lane::new);
        if lane.waiting.is_empty() {
            self.backlogged.push_back(route.model.clone());
        }
        if let Some(sequence) = &route.sequence {
            let steps = lane.sequences.entry(sequence.clone()).or_default();
            if steps.waiting.is_empty() && steps.running == 0 {
                if route.starts { &mut lane.starts } else { &mut lane.due }.insert(ticket);
            }
            steps.waiting.push_back(ticket);
        }
        self.waiting_bytes += byte_size;
        lane.waiting.insert(ticket, Waiting { request, route, byte_size });
    }

    /// Counts a request as running if it need not wait at all, as most need not. Otherwise it must be
    /// [pushed](Self::push). It is no step of a sequence.
    pub fn start_at_once(&mut self, model: &str, byte_size: usize, for_answers: usize) -> bool {
        let Some(lane) = self.lanes.get_mut(model) else { return false };
        let bytes = lane.answer_bytes.unwrap_or(0).max(byte_size);
        let must_wait = !self.backlogged.is_empty()
            || lane.is_held
            || lane.is_decoupled
            || lane.running >= lane.window
            || self.reserved_bytes + bytes >= for_answers;
        if must_wait {
            return false;
        }
        self.reserved_bytes -= lane.reserved_bytes();
        lane.running += 1;
        lane.running_bytes += byte_size;
        self.reserved_bytes += lane.reserved_bytes();
        self.running += 1;
        self.running_bytes += byte_size;
        true
    }

    /// A request that may run now, with its size. It counts as running until [`Self::end`].
    pub fn next(&mut self, room: &Room<'_>) -> Option<(Ticket, Route, T, usize)> {
        // A client may name any number of models, so only so many get a look each time.
        for _ in 0..self.backlogged.len().min(MAX_IDLE_MODELS) {
            let model = self.backlogged.pop_front()?;
            let lane = self.lanes.get_mut(&model)?;
            let chosen = lane.choose(room, self.reserved_bytes);
            self.reserved_bytes -= lane.reserved_bytes();
            let started = chosen.map(|ticket| (ticket, lane.start(ticket)));
            self.reserved_bytes += lane.reserved_bytes();
            if !lane.waiting.is_empty() {
                self.backlogged.push_back(model);
            }
            if let Some((ticket, Waiting { request, route, byte_size })) = started {
                self.waiting_bytes -= byte_size;
                self.running += 1;
                self.running_bytes += byte_size;
                return Some((ticket, route, request, byte_size));
            }
        }
        None
    }

    /// Keeps a model's other requests back, or lets them go again.
    pub fn hold(&mut self, model: &str, is_held: bool) {
        self.change(model, |lane| lane.is_held = is_held);
    }

    pub fn learn(&mut self, model: &str, is_decoupled: bool, traits: impl FnOnce() -> Traits) {
        self.change(model, |lane| {
            lane.is_decoupled = is_decoupled;
            if lane.answer_bytes.is_some() {
                return;
            }
            let Traits { max_batch_size, answer_bytes } = traits();
            lane.answer_bytes = answer_bytes;
            let first = if answer_bytes.is_some() { WINDOW } else { max_batch_size.min(WINDOW) };
            lane.window = lane.window.max(first);
        });
    }

    /// Later answers are expected to be as large as the largest of the last few.
    pub fn note_answer(&mut self, model: &str, byte_size: usize) {
        self.change(model, |lane| {
            let fading = lane.answer_bytes.map_or(0, |expected| expected - expected / 8);
            lane.answer_bytes = Some(fading.max(byte_size));
            lane.window = lane.window.max(WINDOW);
            lane.silent_ticks = 0;
        });
    }

    pub fn end(&mut self, route: &Route, byte_size: usize) {
        self.running -= 1;
        self.running_bytes -= byte_size;
        self.change(&route.model, |lane| lane.end(route, byte_size));
    }

    /// Takes back the steps of a sequence that have not gone to its model.
    pub fn withdraw(&mut self, model: &str, sequence: &SequenceKey) -> Vec<(Ticket, Route, T)> {
        let Some(lane) = self.lanes.get_mut(model) else { return Vec::new() };
        let Some(steps) = lane.sequences.get_mut(sequence) else { return Vec::new() };
        let mut withdrawn = Vec::new();
        for ticket in steps.waiting.drain(..) {
            lane.due.remove(&ticket);
            lane.starts.remove(&ticket);
            let waiting = lane.waiting.remove(&ticket).expect("a listed step waits");
            self.waiting_bytes -= waiting.byte_size;
            withdrawn.push((ticket, waiting.route, waiting.request));
        }
        if steps.running == 0 {
            lane.sequences.remove(sequence);
        }
        if lane.waiting.is_empty() {
            self.backlogged.retain(|other| other != model);
        }
        withdrawn
    }

    /// Widens the windows that a model has long left full.
    pub fn tick(&mut self) {
        for model in &self.backlogged {
            let Some(lane) = self.lanes.get_mut(model) else { continue };
            lane.silent_ticks += 1;
            if lane.window < WINDOW && lane.silent_ticks >= FIRST_WINDOW_TICKS {
                lane.window = WINDOW;
            } else if lane.is_decoupled
                && lane.running >= lane.window
                && lane.silent_ticks >= STALLED_TICKS
                && !lane.sequences.is_empty()
            {
                // Such a model may answer a sequence only at its end. If it is merely slow, its queue
                // will refuse the rest, which is better than a stream that hangs.
                lane.window += WINDOW;
                lane.silent_ticks = 0;
            }
        }
    }

    fn change(&mut self, model: &str, change: impl FnOnce(&mut Lane<T>)) {
        let has_many = self.lanes.len() > MAX_IDLE_MODELS;
        let Some(lane) = self.lanes.get_mut(model) else { return };
        self.reserved_bytes -= lane.reserved_bytes();
        change(lane);
        self.reserved_bytes += lane.reserved_bytes();
        if has_many && lane.running == 0 && lane.waiting.is_empty() {
            self.lanes.remove(model);
        }
    }
}

impl<T> Lane<T> {
    fn new() -> Self {
        Self {
            waiting: BTreeMap::new(),
            due: BTreeSet::new(),
            starts: BTreeSet::new(),
            sequences: HashMap::new(),
            running: 0,
            window: FIRST_WINDOW,
            is_held: false,
            is_decoupled: false,
            answer_bytes: None,
            running_bytes: 0,
            silent_ticks: 0,
        }
    }

    fn reserved_bytes(&self) -> usize {
        self.running_bytes.max(self.running * self.answer_bytes.unwrap_or(0))
    }

    fn choose(&self, room: &Room<'_>, reserved_bytes: usize) -> Option<Ticket> {
        if self.is_held {
            return None;
        }
        let answer_bytes = self.answer_bytes.unwrap_or(0);
        let fits = |ticket: Ticket, is_alone: bool| {
            // What is reserved may be for requests that wait for this very one. So while the client
            // keeps up, that does not count against one whose sequence or model has nothing running.
            let (own_bytes, all_bytes) = match is_alone && room.is_read {
                true => (answer_bytes, answer_bytes),
                false => {
                    let bytes = answer_bytes.max(self.waiting[&ticket].byte_size);
                    (self.reserved_bytes() + bytes, reserved_bytes + bytes)
                }
            };
            let has_room = all_bytes < room.for_answers
                && (!self.is_decoupled || own_bytes < room.for_decoupled_answers);
            has_room || (room.is_urgent)(ticket)
        };
        let oldest = self.waiting.keys().next();
        let is_idle = self.running == 0;
        let candidates = [
            (self.due.first(), self.window + WINDOW, true),
            (oldest, self.window, is_idle),
            (self.starts.first(), self.window + self.window / 2, is_idle),
        ];
        candidates.into_iter().find_map(|(ticket, window, is_alone)| {
            ticket.copied().filter(|&ticket| self.running < window && fits(ticket, is_alone))
        })
    }

    fn start(&mut self, ticket: Ticket) -> Waiting<T> {
        let waiting = self.waiting.remove(&ticket).expect("a chosen request waits");
        if let Some(steps) =
            waiting.route.sequence.as_ref().and_then(|key| self.sequences.get_mut(key))
        {
            self.due.remove(&ticket);
            self.starts.remove(&ticket);
            steps.waiting.pop_front();
            steps.running += 1;
        }
        self.running += 1;
        self.running_bytes += waiting.byte_size;
        waiting
    }

    fn end(&mut self, route: &Route, byte_size: usize) {
        self.running -= 1;
        self.running_bytes -= byte_size;
        self.silent_ticks = 0;
        if self.running == 0 {
            self.window = self.window.min(WINDOW);
        }
        let Some(sequence) = &route.sequence else { return };
        let Some(steps) = self.sequences.get_mut(sequence) else { return };
        steps.running -= 1;
        match steps.waiting.front() {
            _ if steps.running > 0 => {}
            None => _ = self.sequences.remove(sequence),
            Some(&next) if self.waiting[&next].route.starts => _ = self.starts.insert(next),
            Some(&next) => _ = self.due.insert(next),
        }
    }
}

#[cfg(test)]
mod tests {
    use despina_core::SequenceId;

    use super::*;

    const AMPLE: Room<'_> = Room {
        for_answers: 1 << 40,
        for_decoupled_answers: 1 << 40,
        is_read: true,
        is_urgent: &|_| false,
    };

    fn route(model: &str, sequence: Option<u64>, starts: bool) -> Route {
        let key = |id| SequenceKey { tenant: Default::default(), id: SequenceId::Number(id) };
        Route { model: model.into(), sequence: sequence.map(key), starts }
    }

    fn fill(routes: impl IntoIterator<Item = Route>) -> Admission<()> {
        let mut admission = Admission::default();
        for (ticket, route) in (0..).zip(routes) {
            admission.push(ticket, route, (), 1);
        }
        admission
    }

    fn admitted(admission: &mut Admission<()>, room: &Room<'_>) -> Vec<Ticket> {
        std::iter::from_fn(|| admission.next(room)).map(|(ticket, ..)| ticket).collect()
    }

    #[test]
    fn a_sequence_with_a_slot_goes_step_by_step_past_a_window_that_another_has_filled() {
        let waiter = (0..2000).map(|at| route("m", Some(1), at == 0));
        let mut admission = fill(waiter.chain(vec![route("m", Some(2), false); 2]));
        admission.note_answer("m", 1);
        let first = admitted(&mut admission, &AMPLE);
        assert_eq!((first.len(), first[0]), (WINDOW, 2000));
        admission.end(&route("m", Some(2), false), 1);
        assert_eq!(admitted(&mut admission, &AMPLE), [2001]);
    }

    #[test]
    fn a_new_sequence_does_not_wait_for_the_backlog_of_another() {
        let long = (0..2000).map(|at| route("m", Some(1), at == 0));
        let mut admission = fill(long.chain([route("m", Some(2), true)]));
        admission.note_answer("m", 1);
        assert_eq!(admitted(&mut admission, &AMPLE).last(), Some(&2000));
    }

    #[test]
    fn room_that_one_model_has_reserved_keeps_out_no_idle_model() {
        let mut admission = fill(vec![route("busy", None, false); 100]);
        admission.note_answer("busy", 1000);
        let room = Room { for_answers: 3001, ..AMPLE };
        assert_eq!(admitted(&mut admission, &room), [0, 1, 2]);
        admission.push(100, route("idle", None, false), (), 500);
        assert_eq!(admitted(&mut admission, &room), [100]);
    }

    #[test]
    fn a_full_window_holds_up_no_other_model() {
        let busy = vec![route("busy", None, false); 100];
        let mut admission = fill(busy.into_iter().chain([route("idle", None, false)]));
        let tickets = admitted(&mut admission, &AMPLE);
        assert_eq!((tickets.len(), tickets.contains(&100)), (FIRST_WINDOW + 1, true));
    }

    #[test]
    fn no_more_runs_than_there_is_room_for_answers() {
        let mut admission = fill(vec![route("m", None, false); 100]);
        admission.note_answer("m", 1000);
        assert_eq!(admitted(&mut admission, &Room { for_answers: 3500, ..AMPLE }), [0, 1, 2]);
    }

    #[test]
    fn a_request_starts_at_once_only_with_room_a_window_and_none_waiting() {
        let mut admission = fill([route("m", None, false)]);
        assert!(!admission.start_at_once("m", 1, usize::MAX));
        assert_eq!(admitted(&mut admission, &AMPLE), [0]);
        let mut count = |room| (0..).take_while(|_| admission.start_at_once("m", 1, room)).count();
        assert_eq!([count(4), count(usize::MAX)], [2, FIRST_WINDOW - 3]);
        (0..FIRST_WINDOW).for_each(|_| admission.end(&route("m", None, false), 1));
        assert_eq!(
            [admission.running(), admission.running_bytes(), admission.reserved_bytes],
            [0; 3]
        );
    }

    #[test]
    fn a_decoupled_model_that_waits_for_the_end_of_a_long_sequence_gets_it() {
        let mut admission = fill((0..1500).map(|at| route("m", Some(1), at == 0)));
        admission.learn("m", true, || Traits { max_batch_size: 0, answer_bytes: Some(8) });
        assert_eq!(admitted(&mut admission, &AMPLE).len(), WINDOW);
        (0..STALLED_TICKS).for_each(|_| admission.tick());
        assert_eq!(admitted(&mut admission, &AMPLE).len(), 1500 - WINDOW);
    }
}
