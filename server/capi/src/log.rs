//! The library's log, which writes only warnings, to standard error. An error is returned by its call.

use std::{
    fmt,
    io::{self, Write},
};

use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

/// Installs the log, unless the process has one.
pub fn start() {
    // This fails for every engine after the first, whose log stays.
    let _ = tracing::subscriber::set_global_default(StderrWarnings);
}

/// Writes the warnings of Despina's own crates to standard error.
struct StderrWarnings;

impl Subscriber for StderrWarnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() == Level::WARN
            && metadata.target().starts_with("despina")
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| {
            let _ = writeln!(io::stderr(), "despina: {message:?}");
        });
    }

    /// No span is ever enabled, so the id does not matter.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
