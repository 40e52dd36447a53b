//! Warnings go to standard error. Errors come back from their calls.

use std::{
    fmt,
    io::{self, Write},
};

use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

pub fn start() {
    // After the first engine, it is there already.
    let _ = tracing::subscriber::set_global_default(Warnings);
}

struct Warnings;

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
            && *metadata.level() == Level::WARN
            && metadata.target().starts_with("despina")
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &Field, message: &dyn fmt::Debug| {
            _ = writeln!(io::stderr(), "despina: {message:?}")
        });
    }

    /// No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
