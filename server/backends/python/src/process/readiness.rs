//! What a model's `is_ready` method has returned. The worker calls the method once a second, on a
//! thread of its own, so a health check never waits for Python.

use std::time::{Duration, Instant};

/// How long a load waits for the first report.
pub const FIRST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a report holds: the second between two calls, and the five seconds that Triton allows
/// for a call.
const REPORT_LIFETIME: Duration = Duration::from_secs(6);

/// What the server knows of one worker's readiness.
#[derive(Default)]
pub enum Readiness {
    /// The model has no `is_ready`, and so is always ready.
    #[default]
    Assumed,
    /// The first call of `is_ready` has not returned yet.
    Pending,
    /// The last report, whose `problem` is `None` if the model was ready.
    Reported { at: Instant, problem: Option<String> },
}

impl Readiness {
    /// Returns why the model is not ready at `now`, or `None` if it is ready.
    pub fn problem(&self, now: Instant) -> Option<String> {
        match self {
            Self::Assumed => None,
            Self::Reported { at, problem } if now.duration_since(*at) <= REPORT_LIFETIME => {
                problem.clone()
            }
            Self::Pending | Self::Reported { .. } => Some("is_ready() has not returned".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_is_ready_only_until_its_next_report_is_overdue() {
        let at = Instant::now();
        let ready = Readiness::Reported { at, problem: None };
        assert_eq!(ready.problem(at + REPORT_LIFETIME), None);
        assert!(ready.problem(at + REPORT_LIFETIME + Duration::from_millis(1)).is_some());
        assert!(Readiness::Pending.problem(at).is_some());
    }
}
