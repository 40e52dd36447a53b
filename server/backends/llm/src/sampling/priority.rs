//! Lowers the priority of a thread whose grammar is costly, so that many such threads still leave
//! the engine its CPU time.

#[cfg(target_os = "linux")]
use std::time::{Duration, Instant};

#[cfg(target_os = "linux")]
use procfs_core::{FromRead, process::Schedstat};

/// A thread that takes more CPU time than this for its average token gives way to other threads.
#[cfg(target_os = "linux")]
const COSTLY_TOKEN_TIME: Duration = Duration::from_millis(20);

/// Lowers the priority of the thread that owns it, once that thread has used too much CPU time per
/// token.
#[derive(Default)]
pub struct ThreadPriority {
    #[cfg(target_os = "linux")]
    calls: u32,
    #[cfg(target_os = "linux")]
    is_lowered: bool,
}

impl ThreadPriority {
    /// Runs `work`. Outside Linux a priority belongs to the whole process, so it is left alone.
    #[cfg(not(target_os = "linux"))]
    pub fn run_and_lower_if_costly<T>(&mut self, work: impl FnOnce() -> T) -> T {
        work()
    }

    /// Runs `work`, and then lowers the thread's priority for good if it has used too much CPU time.
    #[cfg(target_os = "linux")]
    pub fn run_and_lower_if_costly<T>(&mut self, work: impl FnOnce() -> T) -> T {
        /// A token usually takes one call to compute its mask, and one to sample.
        const CALLS_PER_TOKEN: u32 = 2;
        /// An allowance for the first tokens, during which llguidance builds its lexer's states.
        const WARM_UP_TOKENS: u32 = 4;

        let started = Instant::now();
        let result = work();
        self.calls += 1;
        // Only a slow call is worth the read of a file.
        if !self.is_lowered && started.elapsed() > COSTLY_TOKEN_TIME {
            let allowed = COSTLY_TOKEN_TIME * (self.calls / CALLS_PER_TOKEN + WARM_UP_TOKENS);
            if thread_cpu_time().is_some_and(|used| used > allowed) {
                self.is_lowered = rustix::process::nice(10).is_ok();
            }
        }
        result
    }
}

#[cfg(target_os = "linux")]
fn thread_cpu_time() -> Option<Duration> {
    let statistics = Schedstat::from_file("/proc/thread-self/schedstat").ok()?;
    Some(Duration::from_nanos(statistics.sum_exec_runtime))
}
