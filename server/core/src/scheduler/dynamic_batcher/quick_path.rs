//! Learns which requests take less time to run than to hand to another thread.
//!
//! Handing a request to a serving thread, and its response back, costs two wake-ups and tens of
//! microseconds of CPU time. A request that is known to be quicker than that takes the *quick
//! path*: it runs on the thread that submits it.
//!
//! "Known" is strict, because that thread also serves other connections, and they wait meanwhile.
//! The model's cost must [follow from shapes alone](crate::scheduler::ExecutionCost::FollowsShapes), and a
//! request that is at least as large in every dimension must have been timed as quick.
//!
//! Inputs in shared memory earn a request an *allowance* of extra time, which is far less than the
//! submitting thread would have spent on reading them from a socket. Only a model with one instance
//! gets an allowance, since with more, that thread could be feeding another instance meanwhile.

use std::time::Duration;

use despina_tensor::Buffer;
use smallvec::SmallVec;

use crate::Request;

/// The longest that a quick request may run, apart from its allowance.
const MAX_QUICK_DURATION: Duration = Duration::from_micros(50);
/// How many bytes of input in shared memory earn one microsecond of allowance.
const SHARED_BYTES_PER_MICROSECOND: usize = 8 << 10;
const MAX_ALLOWANCE: Duration = Duration::from_micros(500);
/// How many slow runs in a row turn the quick path off. A single one may only have been pre-empted.
const MAX_SLOW_RUNS: u8 = 3;

/// The dimensions of all of a request's inputs, one input after another.
pub(super) type InputDims = SmallVec<[usize; 8]>;

/// How long a request with these dimensions took to run alone.
pub(super) struct RequestTiming {
    pub dims: InputDims,
    pub duration: Duration,
}

/// Decides which requests to a model may take the quick path.
#[derive(Default)]
pub(super) struct QuickPath {
    /// The dimensions of the reference request, which was timed as quick. Until there is such a
    /// request, the quick path is off.
    reference_dims: Option<InputDims>,
    /// How much allowance the reference request needed in order to count as quick.
    needed_allowance: Duration,
    /// How many runs in a row were slow although the reference request covers them.
    slow_runs: u8,
}

impl QuickPath {
    /// Returns whether the request is known to be quick.
    pub fn admits(&self, request: &Request) -> bool {
        self.covers(&input_dims(request))
            && (self.needed_allowance.is_zero() || allowance(request) >= self.needed_allowance)
    }

    /// Learns from a request that has run alone, on any thread, and that had this allowance.
    pub fn observe(&mut self, timing: RequestTiming, allowance: Duration) {
        let needed_allowance = timing.duration.saturating_sub(MAX_QUICK_DURATION);
        let was_quick = needed_allowance <= allowance;
        let is_covered = self.covers(&timing.dims);
        if was_quick && is_covered {
            self.slow_runs = 0;
        } else if was_quick {
            *self = Self { reference_dims: Some(timing.dims), needed_allowance, slow_runs: 0 };
        } else if is_covered {
            self.slow_runs += 1;
            if self.slow_runs >= MAX_SLOW_RUNS {
                *self = Self::default();
            }
        }
    }

    /// Returns whether the reference request is at least this large in every dimension.
    fn covers(&self, dims: &InputDims) -> bool {
        self.reference_dims.as_ref().is_some_and(|bounds| {
            bounds.len() == dims.len() && dims.iter().zip(bounds).all(|(dim, bound)| dim <= bound)
        })
    }
}

pub(super) fn input_dims(request: &Request) -> InputDims {
    let mut dims = InputDims::new();
    for input in &request.inputs {
        dims.extend_from_slice(input.tensor.shape());
    }
    dims
}

/// Returns the extra time that the request earns with its inputs in shared memory.
pub(super) fn allowance(request: &Request) -> Duration {
    let buffers = request.inputs.iter().map(|input| input.tensor.buffer());
    let shared_bytes: usize =
        buffers.filter(|buffer| matches!(buffer, Buffer::Shared(_))).map(Buffer::len).sum();
    Duration::from_micros((shared_bytes / SHARED_BYTES_PER_MICROSECOND) as u64).min(MAX_ALLOWANCE)
}

#[cfg(test)]
mod tests {
    use smallvec::smallvec;

    use super::*;

    const QUICK: Duration = MAX_QUICK_DURATION;
    const SLOW: Duration = MAX_QUICK_DURATION.saturating_mul(2);

    fn observe(quick_path: &mut QuickPath, dims: &[usize], duration: Duration) {
        quick_path.observe(RequestTiming { dims: dims.into(), duration }, Duration::ZERO);
    }

    #[test]
    fn only_shapes_within_a_timed_one_are_quick() {
        let mut quick_path = QuickPath::default();
        observe(&mut quick_path, &[9, 9], SLOW);
        assert!(!quick_path.covers(&smallvec![1, 1]));
        observe(&mut quick_path, &[2, 8], QUICK);
        assert!(quick_path.covers(&smallvec![1, 8]));
        assert!(!quick_path.covers(&smallvec![3, 1]));
    }

    #[test]
    fn three_slow_runs_in_a_row_turn_the_quick_path_off() {
        let mut quick_path = QuickPath::default();
        for duration in [QUICK, SLOW, SLOW, QUICK, SLOW, SLOW] {
            observe(&mut quick_path, &[4], duration);
            assert!(quick_path.covers(&smallvec![4]));
        }
        observe(&mut quick_path, &[4], SLOW);
        assert!(!quick_path.covers(&smallvec![4]));
    }
}
