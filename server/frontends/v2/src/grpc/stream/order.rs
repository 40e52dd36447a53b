//! Puts a stream's answers in the order of its requests. It has no lock and no clock.
//!
//! At first there is one order for the whole stream. That can deadlock: a sequence's first step may
//! wait for a slot that is freed only after the client has seen later answers. The stream then
//! [splits](AnswerOrder::split) the order, so that it holds only within each sequence.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque, btree_map::Entry};

use despina_core::{Name, SequenceKey};

use super::target::{RequestNumber, RequestTarget};

/// The requests that keep their order after a split: those of one sequence of one model. `None` is
/// the group of the requests that belong to no sequence.
type OrderGroup = Option<(Name, SequenceKey)>;

/// A reorder buffer for answers of type `T`.
pub struct AnswerOrder<T> {
    /// The requests whose answers have not been released. They are boxed because the map moves its
    /// values whenever the first is removed.
    requests: BTreeMap<RequestNumber, Box<OrderedRequest<T>>>,
    /// The numbers of each group's requests, or `None` until the order is split.
    groups: Option<HashMap<OrderGroup, BTreeSet<RequestNumber>>>,
    /// The answers that may be sent now, each with its size.
    released: VecDeque<(T, usize)>,
    byte_size: usize,
}

/// A request's position in the order.
struct OrderedRequest<T> {
    target: RequestTarget,
    /// The request's answer and its size, once the answer has come.
    answer: Option<(T, usize)>,
}

impl<T> Default for AnswerOrder<T> {
    fn default() -> Self {
        Self { requests: BTreeMap::new(), groups: None, released: VecDeque::new(), byte_size: 0 }
    }
}

fn group(target: &RequestTarget) -> OrderGroup {
    target.sequence.clone().map(|sequence| (target.model.clone(), sequence))
}

impl<T> AnswerOrder<T> {
    /// Returns the size of the answers that are held here, released or not.
    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.released.is_empty()
    }

    /// Adds a request to the order, unless it is there already.
    pub fn reserve(&mut self, number: RequestNumber, target: &RequestTarget) {
        let Entry::Vacant(request) = self.requests.entry(number) else { return };
        request.insert(Box::new(OrderedRequest { target: target.clone(), answer: None }));
        if let Some(groups) = &mut self.groups {
            groups.entry(group(target)).or_default().insert(number);
        }
    }

    /// Takes out a request whose answers keep no order, because its model is decoupled.
    pub fn cancel(&mut self, number: RequestNumber) {
        if let Some(group) = self.remove(number) {
            self.release(&group);
        }
    }

    /// Stores a request's answer, and releases all answers whose turn has come. The answer to a
    /// request that is not in the order is released at once.
    pub fn answer(&mut self, number: RequestNumber, answer: T, byte_size: usize) {
        self.byte_size += byte_size;
        let Some(request) = self.requests.get_mut(&number) else {
            return self.released.push_back((answer, byte_size));
        };
        request.answer = Some((answer, byte_size));
        let group = self.groups.as_ref().and_then(|_| group(&request.target));
        self.release(&group);
    }

    /// Returns the next answer that may be sent.
    pub fn pop(&mut self) -> Option<T> {
        let (answer, byte_size) = self.released.pop_front()?;
        self.byte_size -= byte_size;
        Some(answer)
    }

    /// Returns whether no other answer has to go before this request's.
    pub fn is_next(&self, number: RequestNumber) -> bool {
        self.requests
            .get(&number)
            .is_some_and(|request| self.first(&group(&request.target)) == Some(number))
    }

    /// Returns the oldest request, if it starts a sequence and answers are held behind it. Such a
    /// request may be waiting for a slot.
    pub fn blocking_start(&self) -> Option<RequestNumber> {
        let (&number, request) = self.requests.first_key_value()?;
        (self.groups.is_none() && self.byte_size > 0 && request.target.starts_sequence)
            .then_some(number)
    }

    /// Gives up the order across groups. From here on, a sequence's answers wait only for each
    /// other.
    pub fn split(&mut self) {
        let mut groups = HashMap::<OrderGroup, BTreeSet<RequestNumber>>::new();
        for (&number, request) in &self.requests {
            groups.entry(group(&request.target)).or_default().insert(number);
        }
        let all_groups: Vec<_> = groups.keys().cloned().collect();
        self.groups = Some(groups);
        for group in &all_groups {
            self.release(group);
        }
    }

    /// Returns the oldest request of `group`, or of the whole stream if the order is not split.
    fn first(&self, group: &OrderGroup) -> Option<RequestNumber> {
        match &self.groups {
            None => self.requests.keys().next().copied(),
            Some(groups) => groups.get(group)?.first().copied(),
        }
    }

    /// Releases answers from the front of `group`, up to the first request that has no answer yet.
    fn release(&mut self, group: &OrderGroup) {
        while let Some(number) = self.first(group)
            && let Some(answer) =
                self.requests.get_mut(&number).and_then(|request| request.answer.take())
        {
            self.remove(number);
            self.released.push_back(answer);
        }
    }

    /// Removes a request, and returns the group that it was in.
    fn remove(&mut self, number: RequestNumber) -> Option<OrderGroup> {
        let target = self.requests.remove(&number)?.target;
        let group = target.sequence.map(|sequence| (target.model, sequence));
        if let Some(groups) = &mut self.groups
            && let Some(numbers) = groups.get_mut(&group)
        {
            numbers.remove(&number);
            if numbers.is_empty() {
                groups.remove(&group);
            }
        }
        Some(group)
    }
}

#[cfg(test)]
mod tests {
    use despina_core::SequenceId;

    use super::*;

    #[test]
    fn answers_wait_for_earlier_ones_and_after_a_split_only_for_their_own_sequence() {
        let mut order = AnswerOrder::default();
        for (number, id) in (0..).zip([1, 2, 1, 2]) {
            let sequence = SequenceKey { tenant: Default::default(), id: SequenceId::Number(id) };
            order.reserve(
                number,
                &RequestTarget {
                    model: "m".into(),
                    sequence: Some(sequence),
                    starts_sequence: number < 2,
                },
            );
        }
        for number in [3, 2, 1] {
            order.answer(number, number, 1);
        }
        assert!(order.pop().is_none() && order.blocking_start() == Some(0));
        order.split();
        order.answer(0, 0, 1);
        let released: Vec<_> = std::iter::from_fn(|| order.pop()).collect();
        assert_eq!(released, [1, 3, 0, 2]);
        assert!(order.is_empty() && order.byte_size() == 0);
    }
}
