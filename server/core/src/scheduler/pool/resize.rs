//! Adds and removes a pool's instances while it serves.

use despina_tensor::Result;

use super::{Pool, Shared, Slot, State};
use crate::scheduler::{
    InstanceId,
    handover::{Identified, Resizable},
    order::Order,
};

impl Resizable for Pool {
    fn resize(&self, ids: &[InstanceId], added: Identified) -> Result<()> {
        let Self(shared, alive) = self;
        // Each removed instance takes a thread with it, so the new ones need theirs first.
        added.iter().try_for_each(|_| shared.spawn(alive, Shared::serve))?;
        let mut state = shared.state.lock();
        let State { idle, members, leaving, .. } = &mut *state;
        *members = ids.to_vec();
        members.sort_unstable();
        let is_removed = |slot: &mut Slot| slot.id.is_some_and(|id| !members.contains(&id));
        leaving.extend(idle.extract_if(.., is_removed));
        idle.extend(added.into_iter().map(|(id, instance)| Slot::new(Some(id), instance)));
        drop(state);
        shared.work.notify_all();
        Ok(())
    }
}

impl State {
    /// For a pool whose lone instance has kept the order so far. Gives whether a batch may start,
    /// which it may not while that instance, or the one that it replaces, runs a batch with no turn.
    pub(super) fn keep_order(&mut self) -> bool {
        let may_start = self.running[0] == 0;
        if may_start && self.members.len() > 1 {
            self.order = Some(Order::new());
        }
        may_start
    }
}
