//! Reads the `OTEL_` variables that OpenTelemetry's crates leave to the program.

use std::env;

/// Returns a setting of the OTLP exporter, from the variable for traces or else from the variable
/// for every signal.
pub fn otlp_setting(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

/// Returns whether the environment asks for spans to be sent over OTLP, and warns of any other
/// exporter that it names.
pub fn asks_for_otlp() -> bool {
    let Some(exporters) = variable("OTEL_TRACES_EXPORTER") else {
        return otlp_setting("ENDPOINT").is_some();
    };
    let mut has_otlp = false;
    for exporter in exporters.split(',') {
        match exporter.trim() {
            "otlp" => has_otlp = true,
            "none" => {}
            _ => tracing::warn!(
                "OTEL_TRACES_EXPORTER={exporter} is not supported, and has no effect; use otlp"
            ),
        }
    }
    has_otlp
}

pub fn is_sdk_disabled() -> bool {
    variable("OTEL_SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

/// Returns a variable's value. OpenTelemetry treats an empty value as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}
