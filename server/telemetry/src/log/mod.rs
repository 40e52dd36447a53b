//! The log, and everything else that a running server prints.
//!
//! The log has an entry for each `tracing` event, in text or JSON. Its settings can change while
//! the server runs.

mod entry;
mod sink;

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::{AsFd, BorrowedFd},
    panic,
    sync::{Arc, OnceLock},
    thread,
};

use despina_core::settings::{LogOptions, LogSettings};
use despina_tensor::{Error, Result};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::{
    Layer,
    filter::filter_fn,
    layer::{Context, SubscriberExt},
};

use self::sink::{GapNotice, LogSink};

/// The destinations of the process's output. Everything that a server prints goes through these,
/// so that a pipe which nobody reads cannot stop the server.
struct Outputs {
    log: LogSink,
    stdout: LogSink,
    stderr: LogSink,
}

static OUTPUTS: OnceLock<Outputs> = OnceLock::new();

/// Returns the settings for a command that has no flags for its log.
pub fn default_options() -> LogOptions {
    LogOptions {
        file: String::new(),
        info: true,
        warning: true,
        error: true,
        verbose_level: 0,
        iso8601: false,
        is_json: false,
    }
}

/// Starts the log of a short command, whose writes wait for their reader as any program's do.
pub fn start_blocking(options: LogOptions) -> Result<Arc<LogSettings>> {
    start(options, |file, _| Ok(LogSink::direct(file)))
}

/// Starts the log of a server, which goes on whether or not its output is read. The process must
/// call [`finish`] before it exits.
pub fn start_non_blocking(options: LogOptions) -> Result<Arc<LogSettings>> {
    let settings = start(options, LogSink::non_blocking)?;
    install_panic_hook();
    Ok(settings)
}

fn start(
    options: LogOptions,
    make_sink: fn(File, GapNotice) -> io::Result<LogSink>,
) -> Result<Arc<LogSettings>> {
    let path = options.file.clone();
    let settings = Arc::new(LogSettings::new(options));
    let sink_for = |file: File| {
        let settings = Arc::clone(&settings);
        make_sink(file, Box::new(move |dropped| entry::for_gap(&settings, dropped)))
    };
    let standard_sink = |descriptor: BorrowedFd<'_>| {
        let sink = descriptor.try_clone_to_owned().map(File::from).and_then(sink_for);
        sink.map_err(|error| Error::internal(format!("cannot start the log: {error}")))
    };
    let stdout = standard_sink(io::stdout().as_fd())?;
    let stderr = standard_sink(io::stderr().as_fd())?;
    let log = if path.is_empty() {
        stderr.clone()
    } else {
        let sink = File::options().create(true).append(true).open(&path).and_then(sink_for);
        sink.map_err(|error| Error::invalid(format!("--log-file {path}: {error}")))?
    };
    let writer = EntryWriter { sink: log.clone(), settings: Arc::clone(&settings) };
    OUTPUTS.get_or_init(|| Outputs { log, stdout, stderr });

    let filter = {
        let settings = Arc::clone(&settings);
        filter_fn(move |metadata| settings.read(|options| is_enabled(options, metadata)))
    };
    let subscriber = tracing_subscriber::registry().with(filter).with(writer);
    tracing::subscriber::set_global_default(subscriber)
        .map_err(|error| Error::internal(error.to_string()))?;
    Ok(settings)
}

/// Prints a line to standard output. It does nothing until the log has started.
pub fn print_line(line: impl Display) {
    if let Some(outputs) = OUTPUTS.get() {
        outputs.stdout.write(format!("{line}\n"));
    }
}

/// Prints the error that ends the process, if there is one, and gives the readers of the process's
/// output a moment to catch up.
pub fn finish(error: Option<String>) {
    let Some(Outputs { log, stdout, stderr }) = OUTPUTS.get() else {
        let _ = io::stderr().write_all(error.unwrap_or_default().as_bytes());
        return;
    };
    stdout.flush();
    if let Some(error) = error {
        stderr.write(error);
    }
    log.flush();
    stderr.flush();
}

/// Sends each panic's message through the sink of standard error, since the default hook would wait
/// for a reader.
fn install_panic_hook() {
    panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        let name = thread.name().unwrap_or("<unnamed>");
        let backtrace = Backtrace::capture();
        let backtrace = match backtrace.status() {
            BacktraceStatus::Captured => backtrace.to_string(),
            _ => String::new(),
        };
        if let Some(outputs) = OUTPUTS.get() {
            outputs.stderr.write(format!("thread '{name}' {panic}\n{backtrace}"));
            // The process may be about to end.
            outputs.stderr.flush();
        }
    }));
}

/// Returns whether the current settings want an event in the log.
fn is_enabled(options: &LogOptions, metadata: &Metadata<'_>) -> bool {
    // Libraries are logged only from verbose level 2, except for warnings that spans were lost.
    let is_source_enabled = metadata.target().starts_with("despina")
        || (metadata.target().starts_with("opentelemetry") && *metadata.level() <= Level::WARN)
        || options.verbose_level >= 2;
    let is_level_enabled = match *metadata.level() {
        Level::ERROR => options.error,
        Level::WARN => options.warning,
        Level::INFO => options.info,
        Level::DEBUG => options.verbose_level >= 1,
        // At the trace level the network libraries write out headers, and so API keys.
        _ => false,
    };
    metadata.is_event() && is_source_enabled && is_level_enabled
}

/// The `tracing` layer that writes each event to the log.
struct EntryWriter {
    sink: LogSink,
    settings: Arc<LogSettings>,
}

impl<S: Subscriber> Layer<S> for EntryWriter {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        self.sink.write(entry::for_event(&self.settings, event));
    }
}
