//! Decides when each of a stream's requests goes to its model. It has no lock and no clock.
//!
//! A stream is read ahead of its models, and the requests that they are not ready for wait here, in
//! a queue for each model. So a model that is busy, or a sequence that has no slot, keeps no other
//! request on the stream from being seen.
//!
//! A request may run when its model's *window* (the most requests that the model may have from this
//! stream at once) is not full, and the stream has memory left for the answer.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use despina_core::{Name, SequenceKey};

use super::target::{RequestNumber, RequestTarget};

/// The usual window. It leaves room in the model's own queue for other clients.
const WINDOW: usize = 1024;
/// The window while nothing is known of the size of a model's answers.
const FIRST_WINDOW: usize = 8;
/// After this many ticks without an answer, the first window widens to [`WINDOW`] all the same.
const FIRST_WINDOW_TICKS: u32 = 5;
/// After this many ticks without a response, a decoupled model is assumed to be waiting for more
/// requests.
const STALLED_TICKS: u32 = 10;
/// How many models' estimates are kept while they have no request.
const MAX_IDLE_MODELS: usize = 256;

/// A request that may go to its model now.
pub struct AdmittedRequest<T> {
    pub number: RequestNumber,
    pub target: RequestTarget,
    pub request: T,
    /// The size that must be passed to [`Admission::end`].
    pub byte_size: usize,
}

/// A step of a sequence that was taken back before it went to its model.
pub struct WithdrawnStep<T> {
    pub number: RequestNumber,
    pub target: RequestTarget,
    pub request: T,
}

/// What the stream learns about a model when it submits a request.
pub struct ModelLimits {
    pub max_batch_size: usize,
    /// The largest size of an answer, if the config fixes that.
    pub answer_bytes: Option<usize>,
}

/// The memory that the stream has left.
pub struct FreeMemory<'a> {
    /// The bytes left for the answers of all running requests.
    pub for_answers: usize,
    /// The bytes left for the answers of any one decoupled model.
    pub for_decoupled_answers: usize,
    /// Whether the client has read all that it was sent.
    pub is_read: bool,
    /// Tells whether a request must run even without memory, because nothing else will free any.
    pub is_urgent: &'a dyn Fn(RequestNumber) -> bool,
}

/// The waiting requests of one stream, of type `T`, and the count of its running requests.
pub struct Admission<T> {
    queues: BTreeMap<Name, ModelQueue<T>>,
    /// The models that have requests waiting, in the order in which they are served next.
    waiting_models: VecDeque<Name>,
    waiting_bytes: usize,
    running: usize,
    running_bytes: usize,
    /// The memory set aside for running requests: for each model, the size of the requests or the
    /// expected size of their answers, whichever is more.
    reserved_bytes: usize,
}

struct UnadmittedRequest<T> {
    request: T,
    target: RequestTarget,
    byte_size: usize,
}

/// The stream's requests to one model.
struct ModelQueue<T> {
    waiting: BTreeMap<RequestNumber, UnadmittedRequest<T>>,
    /// The next steps of sequences that have begun, and that have no step running. The window may
    /// be full of steps that wait for these sequences to end, so these steps get a second window.
    next_steps: BTreeSet<RequestNumber>,
    /// The first steps of sequences. The model may have slots for them while the window is full of
    /// other sequences' steps, so these steps get half a window more.
    first_steps: BTreeSet<RequestNumber>,
    sequences: HashMap<SequenceKey, SequenceSteps>,
    running: usize,
    window: usize,
    /// Whether a request is being prefetched. The others wait for it, so that they keep their
    /// order.
    is_paused: bool,
    is_decoupled: bool,
    /// The expected size of an answer, once anything is known of it.
    answer_bytes: Option<usize>,
    /// The sum of the sizes of the running requests.
    running_bytes: usize,
    /// The number of ticks in which requests have waited since the model last responded.
    silent_ticks: u32,
}

/// The waiting steps of one sequence, oldest first, and the number of its running steps.
#[derive(Default)]
struct SequenceSteps {
    waiting: VecDeque<RequestNumber>,
    running: usize,
}

impl<T> Default for Admission<T> {
    fn default() -> Self {
        Self {
            queues: BTreeMap::new(),
            waiting_models: VecDeque::new(),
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
        !self.waiting_models.is_empty()
    }

    /// Returns whether the model was decoupled when the stream last submitted a request to it.
    pub fn is_decoupled(&self, model: &str) -> bool {
        self.queues.get(model).is_some_and(|queue| queue.is_decoupled)
    }

    /// Queues a request, until [`Self::next`] returns it.
    pub fn push(
        &mut self,
        number: RequestNumber,
        target: RequestTarget,
        request: T,
        byte_size: usize,
    ) {
        let queue = self.queues.entry(target.model.clone()).or_insert_with(ModelQueue::new);
        if queue.waiting.is_empty() {
            self.waiting_models.push_back(target.model.clone());
        }
        if let Some(sequence) = &target.sequence {
            let steps = queue.sequences.entry(sequence.clone()).or_default();
            if steps.waiting.is_empty() && steps.running == 0 {
                if target.starts_sequence {
                    queue.first_steps.insert(number);
                } else {
                    queue.next_steps.insert(number);
                }
            }
            steps.waiting.push_back(number);
        }
        self.waiting_bytes += byte_size;
        queue.waiting.insert(number, UnadmittedRequest { request, target, byte_size });
    }

    /// The fast path, for a request that is not a step of a sequence. If the request need not wait,
    /// as most need not, counts it as running and returns true. Otherwise the caller must
    /// [push](Self::push) it.
    pub fn start_at_once(&mut self, model: &str, byte_size: usize, for_answers: usize) -> bool {
        let Some(queue) = self.queues.get_mut(model) else { return false };
        let bytes = queue.answer_bytes.unwrap_or(0).max(byte_size);
        let must_wait = !self.waiting_models.is_empty()
            || queue.is_paused
            || queue.is_decoupled
            || queue.running >= queue.window
            || self.reserved_bytes + bytes >= for_answers;
        if must_wait {
            return false;
        }
        self.reserved_bytes -= queue.reserved_bytes();
        queue.running += 1;
        queue.running_bytes += byte_size;
        self.reserved_bytes += queue.reserved_bytes();
        self.running += 1;
        self.running_bytes += byte_size;
        true
    }

    /// Returns a request that may run now, taking the models in turn. The request counts as running
    /// until [`Self::end`].
    pub fn next(&mut self, free: &FreeMemory<'_>) -> Option<AdmittedRequest<T>> {
        // A client may name any number of models, so one call looks at only a limited number.
        for _ in 0..self.waiting_models.len().min(MAX_IDLE_MODELS) {
            let model = self.waiting_models.pop_front()?;
            let queue = self.queues.get_mut(&model)?;
            let chosen = queue.choose(free, self.reserved_bytes);
            self.reserved_bytes -= queue.reserved_bytes();
            let started = chosen.map(|number| (number, queue.start(number)));
            self.reserved_bytes += queue.reserved_bytes();
            if !queue.waiting.is_empty() {
                self.waiting_models.push_back(model);
            }
            if let Some((number, UnadmittedRequest { request, target, byte_size })) = started {
                self.waiting_bytes -= byte_size;
                self.running += 1;
                self.running_bytes += byte_size;
                return Some(AdmittedRequest { number, target, request, byte_size });
            }
        }
        None
    }

    /// Keeps a model's waiting requests back until [`Self::resume`].
    pub fn pause(&mut self, model: &str) {
        self.update(model, |queue| queue.is_paused = true);
    }

    pub fn resume(&mut self, model: &str) {
        self.update(model, |queue| queue.is_paused = false);
    }

    /// Records what a submission showed of a model. `limits` is called only while the size of the
    /// model's answers is unknown.
    pub fn note_model(
        &mut self,
        model: &str,
        is_decoupled: bool,
        limits: impl FnOnce() -> ModelLimits,
    ) {
        self.update(model, |queue| {
            queue.is_decoupled = is_decoupled;
            if queue.answer_bytes.is_some() {
                return;
            }
            let ModelLimits { max_batch_size, answer_bytes } = limits();
            queue.answer_bytes = answer_bytes;
            let first = if answer_bytes.is_some() { WINDOW } else { max_batch_size.min(WINDOW) };
            queue.window = queue.window.max(first);
        });
    }

    /// Records the size of an answer. Later answers are expected to be as large as the largest of
    /// the last few.
    pub fn note_answer(&mut self, model: &str, byte_size: usize) {
        self.update(model, |queue| {
            let fading = queue.answer_bytes.map_or(0, |expected| expected - expected / 8);
            queue.answer_bytes = Some(fading.max(byte_size));
            queue.window = queue.window.max(WINDOW);
            queue.silent_ticks = 0;
        });
    }

    /// Records that a running request has ended.
    pub fn end(&mut self, target: &RequestTarget, byte_size: usize) {
        self.running -= 1;
        self.running_bytes -= byte_size;
        self.update(&target.model, |queue| queue.end(target, byte_size));
    }

    /// Takes back the steps of a sequence that have not gone to its model.
    pub fn withdraw(&mut self, model: &str, sequence: &SequenceKey) -> Vec<WithdrawnStep<T>> {
        let Some(queue) = self.queues.get_mut(model) else { return Vec::new() };
        let Some(steps) = queue.sequences.get_mut(sequence) else { return Vec::new() };
        let mut withdrawn = Vec::new();
        for number in steps.waiting.drain(..) {
            queue.next_steps.remove(&number);
            queue.first_steps.remove(&number);
            let waiting = queue.waiting.remove(&number).expect("a listed step waits");
            self.waiting_bytes -= waiting.byte_size;
            withdrawn.push(WithdrawnStep {
                number,
                target: waiting.target,
                request: waiting.request,
            });
        }
        if steps.running == 0 {
            queue.sequences.remove(sequence);
        }
        if queue.waiting.is_empty() {
            self.waiting_models.retain(|other| other != model);
        }
        withdrawn
    }

    /// Counts one tick of the stream's timer, and widens the windows that a model has long left
    /// full.
    pub fn tick(&mut self) {
        for model in &self.waiting_models {
            let Some(queue) = self.queues.get_mut(model) else { continue };
            queue.silent_ticks += 1;
            if queue.window < WINDOW && queue.silent_ticks >= FIRST_WINDOW_TICKS {
                queue.window = WINDOW;
            } else if queue.is_decoupled
                && queue.running >= queue.window
                && queue.silent_ticks >= STALLED_TICKS
                && !queue.sequences.is_empty()
            {
                // Such a model may answer a sequence only at its end. If it is merely slow, its queue
                // will refuse the rest, which is better than a stream that hangs.
                queue.window += WINDOW;
                queue.silent_ticks = 0;
            }
        }
    }

    /// Applies `update` to a model's queue, and keeps `reserved_bytes` in step. If the stream knows
    /// too many models and this queue is left idle, the queue is dropped.
    fn update(&mut self, model: &str, update: impl FnOnce(&mut ModelQueue<T>)) {
        let has_many = self.queues.len() > MAX_IDLE_MODELS;
        let Some(queue) = self.queues.get_mut(model) else { return };
        self.reserved_bytes -= queue.reserved_bytes();
        update(queue);
        self.reserved_bytes += queue.reserved_bytes();
        if has_many && queue.running == 0 && queue.waiting.is_empty() {
            self.queues.remove(model);
        }
    }
}

impl<T> ModelQueue<T> {
    fn new() -> Self {
        Self {
            waiting: BTreeMap::new(),
            next_steps: BTreeSet::new(),
            first_steps: BTreeSet::new(),
            sequences: HashMap::new(),
            running: 0,
            window: FIRST_WINDOW,
            is_paused: false,
            is_decoupled: false,
            answer_bytes: None,
            running_bytes: 0,
            silent_ticks: 0,
        }
    }

    fn reserved_bytes(&self) -> usize {
        self.running_bytes.max(self.running * self.answer_bytes.unwrap_or(0))
    }

    /// Returns the waiting request that should run next, if any fits its window and the memory.
    /// `reserved_bytes` is the total of all models.
    fn choose(&self, free: &FreeMemory<'_>, reserved_bytes: usize) -> Option<RequestNumber> {
        if self.is_paused {
            return None;
        }
        let answer_bytes = self.answer_bytes.unwrap_or(0);
        let fits = |number: RequestNumber, is_alone: bool| {
            // The reserved memory may be for requests that wait for this very request. So while the
            // client keeps up, it does not count against a request that is alone, which means that
            // its sequence or its model has nothing running.
            let (own_bytes, all_bytes) = if is_alone && free.is_read {
                (answer_bytes, answer_bytes)
            } else {
                let bytes = answer_bytes.max(self.waiting[&number].byte_size);
                (self.reserved_bytes() + bytes, reserved_bytes + bytes)
            };
            let has_room = all_bytes < free.for_answers
                && (!self.is_decoupled || own_bytes < free.for_decoupled_answers);
            has_room || (free.is_urgent)(number)
        };
        let if_allowed = |candidate: Option<&RequestNumber>, window: usize, is_alone: bool| {
            candidate.copied().filter(|&number| self.running < window && fits(number, is_alone))
        };
        let oldest = self.waiting.keys().next();
        let is_idle = self.running == 0;
        // A sequence's next step is always alone, since its sequence has no step running.
        if_allowed(self.next_steps.first(), self.window + WINDOW, true)
            .or_else(|| if_allowed(oldest, self.window, is_idle))
            .or_else(|| {
                if_allowed(self.first_steps.first(), self.window + self.window / 2, is_idle)
            })
    }

    /// Takes a request out of the queue, and counts it as running.
    fn start(&mut self, number: RequestNumber) -> UnadmittedRequest<T> {
        let waiting = self.waiting.remove(&number).expect("a chosen request waits");
        if let Some(steps) =
            waiting.target.sequence.as_ref().and_then(|key| self.sequences.get_mut(key))
        {
            self.next_steps.remove(&number);
            self.first_steps.remove(&number);
            steps.waiting.pop_front();
            steps.running += 1;
        }
        self.running += 1;
        self.running_bytes += waiting.byte_size;
        waiting
    }

    /// Counts a request as ended. If that leaves its sequence idle, the sequence's next step
    /// becomes a candidate to run.
    fn end(&mut self, target: &RequestTarget, byte_size: usize) {
        self.running -= 1;
        self.running_bytes -= byte_size;
        self.silent_ticks = 0;
        if self.running == 0 {
            self.window = self.window.min(WINDOW);
        }
        let Some(sequence) = &target.sequence else { return };
        let Some(steps) = self.sequences.get_mut(sequence) else { return };
        steps.running -= 1;
        if steps.running > 0 {
            return;
        }
        let Some(&next) = steps.waiting.front() else {
            self.sequences.remove(sequence);
            return;
        };
        if self.waiting[&next].target.starts_sequence {
            self.first_steps.insert(next);
        } else {
            self.next_steps.insert(next);
        }
    }
}

#[cfg(test)]
mod tests {
    use despina_core::SequenceId;

    use super::*;

    const AMPLE: FreeMemory<'_> = FreeMemory {
        for_answers: 1 << 40,
        for_decoupled_answers: 1 << 40,
        is_read: true,
        is_urgent: &|_| false,
    };

    fn target(model: &str, sequence: Option<u64>, starts_sequence: bool) -> RequestTarget {
        let key = |id| SequenceKey { tenant: Default::default(), id: SequenceId::Number(id) };
        RequestTarget { model: model.into(), sequence: sequence.map(key), starts_sequence }
    }

    fn fill(targets: impl IntoIterator<Item = RequestTarget>) -> Admission<()> {
        let mut admission = Admission::default();
        for (number, target) in (0..).zip(targets) {
            admission.push(number, target, (), 1);
        }
        admission
    }

    fn admitted(admission: &mut Admission<()>, free: &FreeMemory<'_>) -> Vec<RequestNumber> {
        std::iter::from_fn(|| admission.next(free)).map(|admitted| admitted.number).collect()
    }

    #[test]
    fn a_sequence_with_a_slot_goes_step_by_step_past_a_window_that_another_has_filled() {
        let waiter = (0..2000).map(|at| target("m", Some(1), at == 0));
        let mut admission = fill(waiter.chain(vec![target("m", Some(2), false); 2]));
        admission.note_answer("m", 1);
        let first = admitted(&mut admission, &AMPLE);
        assert_eq!((first.len(), first[0]), (WINDOW, 2000));
        admission.end(&target("m", Some(2), false), 1);
        assert_eq!(admitted(&mut admission, &AMPLE), [2001]);
    }

    #[test]
    fn a_new_sequence_does_not_wait_for_the_backlog_of_another() {
        let long = (0..2000).map(|at| target("m", Some(1), at == 0));
        let mut admission = fill(long.chain([target("m", Some(2), true)]));
        admission.note_answer("m", 1);
        assert_eq!(admitted(&mut admission, &AMPLE).last(), Some(&2000));
    }

    #[test]
    fn room_that_one_model_has_reserved_keeps_out_no_idle_model() {
        let mut admission = fill(vec![target("busy", None, false); 100]);
        admission.note_answer("busy", 1000);
        let free = FreeMemory { for_answers: 3001, ..AMPLE };
        assert_eq!(admitted(&mut admission, &free), [0, 1, 2]);
        admission.push(100, target("idle", None, false), (), 500);
        assert_eq!(admitted(&mut admission, &free), [100]);
    }

    #[test]
    fn a_full_window_holds_up_no_other_model() {
        let busy = vec![target("busy", None, false); 100];
        let mut admission = fill(busy.into_iter().chain([target("idle", None, false)]));
        let numbers = admitted(&mut admission, &AMPLE);
        assert_eq!((numbers.len(), numbers.contains(&100)), (FIRST_WINDOW + 1, true));
    }

    #[test]
    fn no_more_runs_than_there_is_room_for_answers() {
        let mut admission = fill(vec![target("m", None, false); 100]);
        admission.note_answer("m", 1000);
        assert_eq!(admitted(&mut admission, &FreeMemory { for_answers: 3500, ..AMPLE }), [0, 1, 2]);
    }

    #[test]
    fn a_request_starts_at_once_only_with_room_a_window_and_none_waiting() {
        let mut admission = fill([target("m", None, false)]);
        assert!(!admission.start_at_once("m", 1, usize::MAX));
        assert_eq!(admitted(&mut admission, &AMPLE), [0]);
        let mut count = |free| (0..).take_while(|_| admission.start_at_once("m", 1, free)).count();
        assert_eq!([count(4), count(usize::MAX)], [2, FIRST_WINDOW - 3]);
        for _ in 0..FIRST_WINDOW {
            admission.end(&target("m", None, false), 1);
        }
        assert_eq!(
            [admission.running(), admission.running_bytes(), admission.reserved_bytes],
            [0; 3]
        );
    }

    #[test]
    fn a_decoupled_model_that_waits_for_the_end_of_a_long_sequence_gets_it() {
        let mut admission = fill((0..1500).map(|at| target("m", Some(1), at == 0)));
        admission
            .note_model("m", true, || ModelLimits { max_batch_size: 0, answer_bytes: Some(8) });
        assert_eq!(admitted(&mut admission, &AMPLE).len(), WINDOW);
        for _ in 0..STALLED_TICKS {
            admission.tick();
        }
        assert_eq!(admitted(&mut admission, &AMPLE).len(), 1500 - WINDOW);
    }
}
