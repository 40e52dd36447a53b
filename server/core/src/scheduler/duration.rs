//! Caps the durations that configs and requests give, since adding a huge one to an `Instant`
//! panics.

use std::time::Duration;

/// A duration that is long enough to mean never, and short enough to add to an `Instant`.
pub(super) const FOREVER: Duration = Duration::from_secs(1 << 30);

/// Converts a config's count of microseconds to a duration of at most [`FOREVER`].
pub(super) fn capped_micros(count: u64) -> Duration {
    Duration::from_micros(count).min(FOREVER)
}
