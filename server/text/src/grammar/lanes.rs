//! Decides which waiting grammar is compiled next. This policy has no thread, lock or clock.
//!
//! Nothing tells a grammar's cost in advance. So each grammar begins in the quick lane, and has to
//! move to the slow lane once it has taken more than a moment. A cheap grammar therefore never waits
//! behind a costly one for longer than that moment.

use std::collections::VecDeque;

use super::dry_run;

/// How many grammars each lane compiles at once.
const MAX_RUNNING: usize = 2;
/// Without dry runs, a costly compilation cannot be stopped, and runs on in the slow lane. While this
/// many do so, new grammars are refused.
const MAX_UNSTOPPABLE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CompileLane {
    Quick,
    Slow,
}

impl CompileLane {
    fn max_waiting(self) -> usize {
        match self {
            Self::Quick => 4096,
            Self::Slow => 64,
        }
    }
}

/// The tasks that wait in each lane, and the number that run there. Both arrays are indexed by
/// [`CompileLane`].
pub struct CompileLanes<T> {
    waiting: [VecDeque<T>; 2],
    running: [usize; 2],
    /// Whether the quick lane last started its newest task, and not its oldest.
    took_newest: bool,
}

impl<T> CompileLanes<T> {
    pub const fn new() -> Self {
        Self { waiting: [VecDeque::new(), VecDeque::new()], running: [0; 2], took_newest: false }
    }

    /// Adds a task to a lane, or returns the task if there is no room for it. A full lane first
    /// drops the tasks that are no longer wanted.
    pub fn push(
        &mut self,
        lane: CompileLane,
        task: T,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Result<(), T> {
        let waiting = &mut self.waiting[lane as usize];
        if waiting.len() >= lane.max_waiting() {
            waiting.retain(is_wanted);
        }
        let is_full = waiting.len() >= lane.max_waiting();
        let unstoppable =
            if dry_run::is_enabled() { 0 } else { self.running[CompileLane::Slow as usize] };
        if is_full || unstoppable >= MAX_UNSTOPPABLE {
            return Err(task);
        }
        waiting.push_back(task);
        Ok(())
    }

    /// Returns a task that may start now, and counts it as running.
    pub fn pop(&mut self) -> Option<(CompileLane, T)> {
        let can_start = |&lane: &CompileLane| {
            self.has_room_to_run(lane) && !self.waiting[lane as usize].is_empty()
        };
        let lane = [CompileLane::Quick, CompileLane::Slow].into_iter().find(can_start)?;
        self.running[lane as usize] += 1;
        // In the quick lane the newest and the oldest task take turns, so that a cheap grammar need
        // not wait until each of a burst of costly ones has had its moment.
        let takes_newest = lane == CompileLane::Quick && !self.took_newest;
        if lane == CompileLane::Quick {
            self.took_newest = takes_newest;
        }
        let waiting = &mut self.waiting[lane as usize];
        let task = if takes_newest { waiting.pop_back() } else { waiting.pop_front() };
        task.map(|task| (lane, task))
    }

    pub fn has_room_to_run(&self, lane: CompileLane) -> bool {
        self.running[lane as usize] < MAX_RUNNING
    }

    /// Counts a running task of the quick lane as one of the slow lane's, even if that lane is full.
    pub fn move_running_to_slow(&mut self) {
        self.running[CompileLane::Quick as usize] -= 1;
        self.running[CompileLane::Slow as usize] += 1;
    }

    /// Notes that one of a lane's running tasks has ended.
    pub fn release(&mut self, lane: CompileLane) {
        self.running[lane as usize] -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Pushes tasks until a lane refuses one, and returns the lanes with the number that they took.
    fn filled(lane: CompileLane) -> (CompileLanes<usize>, usize) {
        let mut lanes = CompileLanes::new();
        let count = (0..).take_while(|&task| lanes.push(lane, task, |_| true).is_ok()).count();
        (lanes, count)
    }

    // Exceeds the limit "Constraints that wait to be compiled".
    #[test]
    fn a_full_lane_refuses_unless_a_waiting_task_has_lost_its_callers() {
        assert_eq!(filled(CompileLane::Quick).1, 4096);
        let (mut lanes, count) = filled(CompileLane::Slow);
        assert_eq!(count, 64);
        assert_eq!(lanes.push(CompileLane::Slow, 64, |&task| task != 3), Ok(()));
        lanes.running[CompileLane::Slow as usize] = MAX_UNSTOPPABLE;
        assert_eq!(lanes.push(CompileLane::Quick, 65, |_| true), Err(65));
    }

    #[test]
    fn a_new_task_waits_neither_for_the_slow_lane_nor_for_a_burst() {
        let (mut lanes, _) = filled(CompileLane::Slow);
        assert_eq!(std::iter::from_fn(|| lanes.pop()).count(), MAX_RUNNING);
        for task in 100..200 {
            lanes.push(CompileLane::Quick, task, |_| true).unwrap();
        }
        let started: Vec<_> = std::iter::from_fn(|| lanes.pop()).collect();
        assert_eq!(started, [(CompileLane::Quick, 199), (CompileLane::Quick, 100)]);
    }
}
