//! The log: an entry for each event, in text or JSON, under settings that can change.

mod sink;

use std::{
    fmt::{Debug, Display, Write as _},
    fs::File,
    io::{self, Write as _},
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, OnceLock},
};

use despina_core::{
    settings::{LogOptions, LogSettings},
    trace::CallTrace,
};
use despina_tensor::{Error, Result};
use serde_json::{Map, Value};
use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    Layer,
    filter::filter_fn,
    layer::{Context, SubscriberExt},
};

use self::sink::{GapNotice, Sink};

/// Everything that a server prints goes through these, so that a reader which has stopped stops nothing else.
struct Outputs {
    log: Sink,
    stdout: Sink,
    stderr: Sink,
}

static OUTPUTS: OnceLock<Outputs> = OnceLock::new();

pub fn defaults() -> LogOptions {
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

/// For a command, whose output may wait for its reader as any other's does.
pub fn start(options: LogOptions) -> Result<Arc<LogSettings>> {
    start_with(options, |file, _| Ok(Sink::direct(file)))
}

/// For a server, which goes on whether or not its output is read. It must end with [`finish`].
pub fn start_unblocking(options: LogOptions) -> Result<Arc<LogSettings>> {
    start_with(options, Sink::unblocking).inspect(|_| take_panics())
}

fn start_with(
    options: LogOptions,
    make_sink: fn(File, GapNotice) -> io::Result<Sink>,
) -> Result<Arc<LogSettings>> {
    let path = options.file.clone();
    let settings = Arc::new(LogSettings::new(options));
    let sink = |file: io::Result<File>| {
        let settings = Arc::clone(&settings);
        make_sink(file?, Box::new(move |dropped| gap_notice(&settings, dropped)))
    };
    let standard = |descriptor: BorrowedFd<'_>| {
        let sink = sink(descriptor.try_clone_to_owned().map(File::from));
        sink.map_err(|error| Error::internal(format!("cannot start the log: {error}")))
    };
    let stdout = standard(io::stdout().as_fd())?;
    let stderr = standard(io::stderr().as_fd())?;
    let log = match path.as_str() {
        "" => stderr.clone(),
        _ => sink(File::options().create(true).append(true).open(&path))
            .map_err(|error| Error::invalid(format!("--log-file {path}: {error}")))?,
    };
    let entries = Entries { sink: log.clone(), settings: Arc::clone(&settings) };
    OUTPUTS.get_or_init(|| Outputs { log, stdout, stderr });
    let filter = {
        let settings = Arc::clone(&settings);
        filter_fn(move |metadata| settings.read(|options| is_on(options, metadata)))
    };
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(filter).with(entries),
    )
    .map_err(|error| Error::internal(error.to_string()))?;
    Ok(settings)
}

/// Prints a line to standard output, once the log has started.
pub fn say(line: impl Display) {
    OUTPUTS.get().into_iter().for_each(|outputs| outputs.stdout.write(format!("{line}\n")));
}

/// Prints the error that ends the process, if one does, and gives the readers a moment to catch up.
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

/// Has each panic's message written as the log is, since the default waits for standard error.
fn take_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = std::thread::current();
        let name = thread.name().unwrap_or("<unnamed>");
        let trace = std::backtrace::Backtrace::capture();
        let trace = match trace.status() {
            std::backtrace::BacktraceStatus::Captured => trace.to_string(),
            _ => String::new(),
        };
        if let Some(outputs) = OUTPUTS.get() {
            outputs.stderr.write(format!("thread '{name}' {panic}\n{trace}"));
            // The process may be about to end.
            outputs.stderr.flush();
        }
    }));
}

fn gap_notice(settings: &LogSettings, dropped: usize) -> String {
    let message =
        format!("{dropped} entries were dropped here, because the log was not being read");
    entry(settings, Level::WARN, |fields| _ = fields.0.insert("message".to_owned(), message.into()))
}

fn is_on(options: &LogOptions, metadata: &Metadata<'_>) -> bool {
    // Libraries are heard from verbose level 2, but a trace that is lost is always news.
    let is_heard = metadata.target().starts_with("despina")
        || (metadata.target().starts_with("opentelemetry") && *metadata.level() <= Level::WARN)
        || options.verbose_level >= 2;
    let is_wanted = match *metadata.level() {
        Level::ERROR => options.error,
        Level::WARN => options.warning,
        Level::INFO => options.info,
        Level::DEBUG => options.verbose_level >= 1,
        // There the network libraries write out headers, and so keys.
        _ => false,
    };
    metadata.is_event() && is_heard && is_wanted
}

struct Entries {
    sink: Sink,
    settings: Arc<LogSettings>,
}

impl<S: Subscriber> Layer<S> for Entries {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        self.sink.write(entry(&self.settings, *event.metadata().level(), |fields| {
            event.record(fields);
            CallTrace::outside_log_scope(|call| {
                let id = call.map(|call| call.request_id().to_string());
                let ids = [("request_id", id), ("trace_id", call.and_then(CallTrace::trace_id))];
                fields
                    .0
                    .extend(ids.into_iter().filter_map(|(key, id)| Some((key.into(), id?.into()))));
            });
        }));
    }
}

/// One entry's text, with the fields that `fill` adds.
fn entry(settings: &LogSettings, level: Level, fill: impl FnOnce(&mut Fields)) -> String {
    let (is_json, iso8601) = settings.read(|options| (options.is_json, options.iso8601));
    let pattern = match (is_json, iso8601) {
        (true, _) => "%Y-%m-%dT%H:%M:%S%.6fZ",
        (_, true) => "%Y-%m-%dT%H:%M:%SZ",
        _ => "%m%d %H:%M:%S%.6f",
    };
    let time = jiff::Timestamp::now().strftime(pattern);
    let mut fields = Fields(Map::new());
    if is_json {
        fields.0.insert("time".to_owned(), time.to_string().into());
        fields.0.insert("level".to_owned(), level.as_str().into());
    }
    fill(&mut fields);
    match is_json {
        true => format!("{}\n", Value::Object(fields.0)),
        false => format!("{time} {level:>5} {}\n", fields.text()),
    }
}

struct Fields(Map<String, Value>);

impl Fields {
    /// Further lines are indented and control characters spelt out, so that no text can pass for an
    /// entry or drive a terminal.
    fn text(mut self) -> String {
        let message = self.0.shift_remove("message").unwrap_or_default();
        let mut plain = message.as_str().unwrap_or_default().trim_end().to_owned();
        self.0.iter().for_each(|(key, value)| _ = write!(plain, " {key}={value}"));
        let mut text = String::new();
        for letter in plain.chars() {
            match letter {
                '\n' => text.push_str("\n    "),
                '\u{2028}' | '\u{2029}' => text.extend(letter.escape_default()),
                _ if letter.is_control() && letter != '\t' => text.extend(letter.escape_default()),
                _ => text.push(letter),
            }
        }
        text
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name().to_owned(), value.into());
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0.insert(field.name().to_owned(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0.insert(field.name().to_owned(), value.into());
    }
}
