//! What a model's `is_ready` has said. The worker calls it once a second, on a thread of its own.

use std::time::{Duration, Instant};

/// How long a load waits for the first answer.
pub const FIRST_WAIT: Duration = Duration::from_secs(1);
/// The second between two calls, and the five that Triton allows for one.
const LIFETIME: Duration = Duration::from_secs(6);

#[derive(Default)]
pub enum Readiness {
    /// The model has no `is_ready`.
    #[default]
    Assumed,
    Awaited,
    Heard {
        at: Instant,
        problem: Option<String>,
    },
}

impl Readiness {
    pub fn problem(&self, now: Instant) -> Option<String> {
        match self {
            Self::Assumed => None,
            Self::Heard { at, problem } if now.duration_since(*at) <= LIFETIME => problem.clone(),
            Self::Awaited | Self::Heard { .. } => Some("is_ready() has not returned".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_yes_lasts_only_until_the_next_answer_is_overdue() {
        let at = Instant::now();
        let yes = Readiness::Heard { at, problem: None };
        assert_eq!(yes.problem(at + LIFETIME), None);
        assert!(yes.problem(at + LIFETIME + Duration::from_millis(1)).is_some());
        assert!(Readiness::Awaited.problem(at).is_some());
    }
}
