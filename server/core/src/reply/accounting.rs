//! Counts one request in its model's statistics, from its arrival to its end.

use std::{sync::Arc, time::Instant};

use despina_tensor::{Error, ErrorKind};

use crate::statistics::{Failure, Phases, Statistics};

/// When a request passed each of its stages, and the statistics that it counts in.
pub(super) struct Accounting {
    pub statistics: Arc<Statistics>,
    pub arrived: Instant,
    /// `None` while the request is in the queue.
    pub phases: Option<Phases>,
    pub source: AnswerSource,
}

/// What answers a request, which decides how it is counted.
#[derive(PartialEq)]
pub(super) enum AnswerSource {
    Model,
    ResponseCache,
    /// The request only fills a slot in a batch. It has no caller, and is not counted.
    Filler,
}

impl Accounting {
    /// Counts a request that has just arrived as open and queued.
    pub fn begin(statistics: Arc<Statistics>) -> Self {
        statistics.enter_queue();
        Self { statistics, arrived: Instant::now(), phases: None, source: AnswerSource::Model }
    }

    /// The first call takes the request out of the count of queued ones.
    pub fn set_phases(&mut self, phases: Phases) {
        if self.phases.replace(phases).is_none() {
            self.statistics.load_shedder.note_started();
            self.statistics.leave_queue();
        }
    }

    /// Counts the request's end, which is a success with so many rows unless there is an `error`.
    pub fn count_end(&self, rows: usize, error: Option<&Error>, is_cancelled: bool) {
        let statistics = &self.statistics;
        match self.phases {
            None => statistics.leave_queue(),
            Some(phases) if is_cancelled => {
                let queued = phases.started - self.arrived;
                statistics.load_shedder.note_wasted(queued, self.arrived.elapsed());
            }
            Some(_) => statistics.load_shedder.note_answered(),
        }
        match (&self.source, error) {
            (AnswerSource::Filler, _) => {}
            (_, Some(error)) => statistics.record_failure(self.reason(error), self.arrived),
            (AnswerSource::ResponseCache, None) => statistics.record_hit(self.arrived),
            (AnswerSource::Model, None) => {
                statistics.record_success(rows, self.arrived, self.phases);
            }
        }
    }

    /// Returns Triton's reason for a failure with this error.
    fn reason(&self, error: &Error) -> Failure {
        match error.kind() {
            ErrorKind::Cancelled => Failure::Cancelled,
            _ if self.phases.is_some() => Failure::Backend,
            ErrorKind::Unavailable => Failure::Rejected,
            _ => Failure::Other,
        }
    }
}
