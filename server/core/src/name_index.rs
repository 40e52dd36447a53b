//! Finds the items of a list by name, at a cost that suits both one tensor and tens of thousands.

use std::collections::HashMap;

use crate::Name;

/// Up to this length, searching a list costs less than indexing it.
const SHORT_LIST: usize = 16;

/// A list of named items, with a hash index if the list is long.
pub(crate) struct NameIndex<'a, T> {
    items: &'a [T],
    name_of: fn(&T) -> &Name,
    positions: Option<HashMap<&'a str, usize>>,
}

impl<'a, T> NameIndex<'a, T> {
    pub fn new(items: &'a [T], name_of: fn(&T) -> &Name) -> Self {
        // The items are inserted in reverse, so that the first of two with one name stays.
        let entries = items.iter().enumerate().rev();
        let entries = entries.map(|(position, item)| (name_of(item).as_str(), position));
        let positions = (items.len() > SHORT_LIST).then(|| entries.collect());
        Self { items, name_of, positions }
    }

    /// Returns the position of the first item with this name.
    pub fn position(&self, name: &str) -> Option<usize> {
        match &self.positions {
            Some(positions) => positions.get(name).copied(),
            None => self.items.iter().position(|item| (self.name_of)(item) == name),
        }
    }

    pub fn find(&self, name: &str) -> Option<&'a T> {
        self.position(name).map(|position| &self.items[position])
    }
}
