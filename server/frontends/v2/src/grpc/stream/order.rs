//! Puts a stream's answers in the order of its requests. It has no lock and no clock.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque, btree_map::Entry};

use despina_core::{Name, SequenceKey};

use super::admission::{Route, Ticket};

/// A model and one of its sequences. `None` is for the requests that belong to no sequence.
type Group = Option<(Name, SequenceKey)>;

pub struct Order<T> {
    /// They are boxed because the map moves its values whenever the first is removed.
    places: BTreeMap<Ticket, Box<Place<T>>>,
    /// Once the order is kept only within each sequence, the tickets of each.
    groups: Option<HashMap<Group, BTreeSet<Ticket>>>,
    released: VecDeque<(T, usize)>,
    byte_size: usize,
}

struct Place<T> {
    route: Route,
    answer: Option<(T, usize)>,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self { places: BTreeMap::new(), groups: None, released: VecDeque::new(), byte_size: 0 }
    }
}

fn group(route: &Route) -> Group {
    route.sequence.clone().map(|sequence| (route.model.clone(), sequence))
}

impl<T> Order<T> {
    /// The size of the answers that it holds.
    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty() && self.released.is_empty()
    }

    /// Gives a request a place, unless it has one.
    pub fn reserve(&mut self, ticket: Ticket, route: &Route) {
        let Entry::Vacant(place) = self.places.entry(ticket) else { return };
        place.insert(Box::new(Place { route: route.clone(), answer: None }));
        if let Some(groups) = &mut self.groups {
            groups.entry(group(route)).or_default().insert(ticket);
        }
    }

    /// Gives up the place of a request whose answers keep no order.
    pub fn cancel(&mut self, ticket: Ticket) {
        if let Some(group) = self.remove(ticket) {
            self.release(&group);
        }
    }

    /// An answer that has no place is released at once.
    pub fn answer(&mut self, ticket: Ticket, answer: T, byte_size: usize) {
        self.byte_size += byte_size;
        let Some(place) = self.places.get_mut(&ticket) else {
            return self.released.push_back((answer, byte_size));
        };
        place.answer = Some((answer, byte_size));
        let group = self.groups.as_ref().and_then(|_| group(&place.route));
        self.release(&group);
    }

    pub fn pop(&mut self) -> Option<T> {
        let (answer, byte_size) = self.released.pop_front()?;
        self.byte_size -= byte_size;
        Some(answer)
    }

    /// Whether no other answer has to go before this request's.
    pub fn is_next(&self, ticket: Ticket) -> bool {
        self.places
            .get(&ticket)
            .is_some_and(|place| self.first(&group(&place.route)) == Some(ticket))
    }

    /// The first step of a sequence, which may be waiting for a slot, if answers are held behind one.
    pub fn holding_start(&self) -> Option<Ticket> {
        let (&ticket, place) = self.places.first_key_value()?;
        (self.groups.is_none() && self.byte_size > 0 && place.route.starts).then_some(ticket)
    }

    /// From here on, each sequence's answers wait only for each other.
    pub fn split(&mut self) {
        let mut groups = HashMap::<Group, BTreeSet<Ticket>>::new();
        for (&ticket, place) in &self.places {
            groups.entry(group(&place.route)).or_default().insert(ticket);
        }
        let all = Vec::from_iter(groups.keys().cloned());
        self.groups = Some(groups);
        all.iter().for_each(|group| self.release(group));
    }

    fn first(&self, group: &Group) -> Option<Ticket> {
        match &self.groups {
            None => self.places.keys().next().copied(),
            Some(groups) => groups.get(group)?.first().copied(),
        }
    }

    fn release(&mut self, group: &Group) {
        while let Some(ticket) = self.first(group)
            && let Some(answer) = self.places.get_mut(&ticket).and_then(|place| place.answer.take())
        {
            self.remove(ticket);
            self.released.push_back(answer);
        }
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Group> {
        let route = self.places.remove(&ticket)?.route;
        let group = route.sequence.map(|sequence| (route.model, sequence));
        if let Some(groups) = &mut self.groups
            && let Some(tickets) = groups.get_mut(&group)
        {
            tickets.remove(&ticket);
            if tickets.is_empty() {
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
        let mut order = Order::default();
        for (ticket, id) in (0..).zip([1, 2, 1, 2]) {
            let sequence = SequenceKey { tenant: Default::default(), id: SequenceId::Number(id) };
            order.reserve(
                ticket,
                &Route { model: "m".into(), sequence: Some(sequence), starts: ticket < 2 },
            );
        }
        [3, 2, 1].into_iter().for_each(|ticket| order.answer(ticket, ticket, 1));
        assert!(order.pop().is_none() && order.holding_start() == Some(0));
        order.split();
        order.answer(0, 0, 1);
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| order.pop())), [1, 3, 0, 2]);
        assert!(order.is_empty() && order.byte_size() == 0);
    }
}
