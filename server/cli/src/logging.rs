//! The log: one line an event, to standard error or a file, under settings that can change.

use std::{fmt, fs::File, io, sync::Arc};

use despina_core::settings::{LogOptions, LogSettings};
use despina_tensor::{Error, Result};
use tracing::{Level, Metadata};
use tracing_subscriber::{
    filter::filter_fn,
    fmt::{format::Writer, time::FormatTime, writer::BoxMakeWriter},
    layer::SubscriberExt,
};

pub fn defaults() -> LogOptions {
    LogOptions {
        file: String::new(),
        info: true,
        warning: true,
        error: true,
        verbose_level: 0,
        iso8601: false,
    }
}

pub fn start(options: LogOptions) -> Result<Arc<LogSettings>> {
    let writer = match options.file.as_str() {
        "" => BoxMakeWriter::new(io::stderr),
        path => {
            let file = File::options().create(true).append(true).open(path);
            BoxMakeWriter::new(
                file.map_err(|error| Error::invalid(format!("--log-file {path}: {error}")))?,
            )
        }
    };
    let settings = Arc::new(LogSettings::new(options));
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false)
        .with_timer(Clock(Arc::clone(&settings)))
        .log_internal_errors(false);
    let filter = {
        let settings = Arc::clone(&settings);
        filter_fn(move |metadata| settings.read(|options| is_on(options, metadata)))
    };
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(lines),
    )
    .map_err(|error| Error::internal(error.to_string()))?;
    Ok(settings)
}

fn is_on(options: &LogOptions, metadata: &Metadata<'_>) -> bool {
    // Libraries are heard from verbose level 2.
    let is_heard = metadata.target().starts_with("despina") || options.verbose_level >= 2;
    let is_wanted = match *metadata.level() {
        Level::ERROR => options.error,
        Level::WARN => options.warning,
        Level::INFO => options.info,
        _ => options.verbose_level >= 1,
    };
    metadata.is_event() && is_heard && is_wanted
}

struct Clock(Arc<LogSettings>);

impl FormatTime for Clock {
    fn format_time(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let pattern = if self.0.read(|options| options.iso8601) {
            "%Y-%m-%dT%H:%M:%SZ"
        } else {
            "%m%d %H:%M:%S%.6f"
        };
        write!(writer, "{}", jiff::Timestamp::now().strftime(pattern))
    }
}
