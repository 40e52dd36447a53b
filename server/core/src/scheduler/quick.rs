//! Learns which requests take less time to run than to hand to another thread.
//!
//! A hand-off costs two wake-ups, tens of microseconds of CPU in all. A request that is known to
//! be quicker than that runs on the thread that submits it. "Known" is strict, because that thread
//! serves other connections: the model's cost must follow from shapes alone, and a request at least
//! as large in every dimension must have been timed.
//!
//! A tensor in shared memory earns some more time, though far less than that thread would have spent
//! on reading it from a socket. That holds only where there is no second instance to run meanwhile.

use std::time::Duration;

use despina_tensor::Buffer;
use smallvec::SmallVec;

use crate::Request;

const QUICK: Duration = Duration::from_micros(50);
const SHARED_BYTES_A_MICROSECOND: usize = 8 << 10;
const MAX_ALLOWANCE: Duration = Duration::from_micros(500);
/// One slow run may only have been pre-empted.
const MAX_STRIKES: u8 = 3;

/// The dimensions of all of a request's inputs, in a row.
pub(super) type Dims = SmallVec<[usize; 8]>;

pub(super) fn dims(request: &Request) -> Dims {
    let mut dims = Dims::new();
    request.inputs.iter().for_each(|input| dims.extend_from_slice(input.tensor.shape()));
    dims
}

/// How much of a run's time the request's tensors in shared memory make up for.
pub(super) fn allowance(request: &Request) -> Duration {
    let buffers = request.inputs.iter().map(|input| input.tensor.buffer());
    let shared: usize = buffers.filter(|it| matches!(it, Buffer::Shared(_))).map(Buffer::len).sum();
    Duration::from_micros((shared / SHARED_BYTES_A_MICROSECOND) as u64).min(MAX_ALLOWANCE)
}

#[derive(Default)]
pub(super) struct Quick {
    timed: Option<Dims>,
    /// What that request needed of its allowance.
    needed: Duration,
    strikes: u8,
}

impl Quick {
    pub fn admits(&self, request: &Request) -> bool {
        self.covers(&dims(request)) && (self.needed.is_zero() || allowance(request) >= self.needed)
    }

    fn covers(&self, dims: &Dims) -> bool {
        self.timed.as_ref().is_some_and(|timed| {
            timed.len() == dims.len() && dims.iter().zip(timed).all(|(dim, bound)| dim <= bound)
        })
    }

    pub fn observe(&mut self, dims: Dims, took: Duration, allowance: Duration) {
        let needed = took.saturating_sub(QUICK);
        match (needed <= allowance, self.covers(&dims)) {
            (true, true) => self.strikes = 0,
            (true, false) => *self = Self { timed: Some(dims), needed, strikes: 0 },
            (false, true) if self.strikes + 1 < MAX_STRIKES => self.strikes += 1,
            (false, true) => *self = Self::default(),
            (false, false) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    #[test]
    fn only_shapes_within_a_timed_one_are_quick() {
        let mut quick = Quick::default();
        quick.observe(smallvec![9, 9], QUICK * 2, Duration::ZERO);
        assert!(!quick.covers(&smallvec![1, 1]));
        quick.observe(smallvec![2, 8], QUICK, Duration::ZERO);
        assert!(quick.covers(&smallvec![1, 8]));
        assert!(!quick.covers(&smallvec![3, 1]));
    }

    #[test]
    fn slow_runs_in_a_row_undo_the_lesson() {
        let mut quick = Quick::default();
        for (took, covered) in
            [(1, true), (2, true), (2, true), (1, true), (2, true), (2, true), (2, false)]
        {
            quick.observe(smallvec![4], QUICK * took, Duration::ZERO);
            assert_eq!(quick.covers(&smallvec![4]), covered);
        }
    }
}
