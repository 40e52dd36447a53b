//! The log: an entry for each event, in text or JSON, under settings that can change.

use std::{
    fmt::{Debug, Write as _},
    fs::File,
    io::{self, Write},
    sync::Arc,
};

use despina_core::{
    settings::{LogOptions, LogSettings},
    trace::Call,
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

pub fn start(options: LogOptions) -> Result<Arc<LogSettings>> {
    let path = Some(&options.file).filter(|path| !path.is_empty());
    let file = path.map(|path| File::options().create(true).append(true).open(path)).transpose();
    let file =
        file.map_err(|error| Error::invalid(format!("--log-file {}: {error}", options.file)))?;
    let settings = Arc::new(LogSettings::new(options));
    let entries = Entries { file, settings: Arc::clone(&settings) };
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
    /// Without one, standard error.
    file: Option<File>,
    settings: Arc<LogSettings>,
}

impl<S: Subscriber> Layer<S> for Entries {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (is_json, iso8601) = self.settings.read(|options| (options.is_json, options.iso8601));
        let pattern = match (is_json, iso8601) {
            (true, _) => "%Y-%m-%dT%H:%M:%S%.6fZ",
            (_, true) => "%Y-%m-%dT%H:%M:%SZ",
            _ => "%m%d %H:%M:%S%.6f",
        };
        let (time, level) = (jiff::Timestamp::now().strftime(pattern), event.metadata().level());
        let mut fields = Fields(Map::new());
        if is_json {
            fields.0.insert("time".to_owned(), time.to_string().into());
            fields.0.insert("level".to_owned(), level.as_str().into());
        }
        event.record(&mut fields);
        Call::with_current(|call| {
            let id = call.map(|call| call.request_id().to_string());
            let ids = [("request_id", id), ("trace_id", call.and_then(Call::trace_id))];
            fields.0.extend(ids.into_iter().filter_map(|(key, id)| Some((key.into(), id?.into()))));
        });
        let entry = match is_json {
            true => format!("{}\n", Value::Object(fields.0)),
            false => format!("{time} {level:>5} {}\n", fields.text()),
        };
        let _ = match self.file.as_ref() {
            Some(mut file) => file.write_all(entry.as_bytes()),
            None => io::stderr().write_all(entry.as_bytes()),
        };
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
