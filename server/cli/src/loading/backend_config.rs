//! Triton's flag `--backend-config`, which passes a setting to one backend or to all.

use despina_base::spelling;
use despina_onnx::OnnxOptions;
use despina_python::PythonOptions;
use despina_tensor::{Error, Result};

/// Keys that Triton takes for all backends at once, and that have no meaning here.
const UNUSED_GLOBAL_KEYS: [&str; 2] = ["min-compute-capability", "auto-complete-config"];

/// Applies one `BACKEND,KEY=VALUE`, or one `KEY=VALUE` that is for all backends.
pub fn apply(setting: &str, onnx: &mut OnnxOptions, python: &mut PythonOptions) -> Result<()> {
    let (name, value) =
        setting.split_once('=').ok_or_else(|| Error::invalid("expected BACKEND,KEY=VALUE"))?;
    match name.split_once(',') {
        None if UNUSED_GLOBAL_KEYS.contains(&name) => {
            tracing::warn!("--backend-config {name} is not supported, and has no effect");
        }
        None if name == "backend-directory" => {
            // The flag --backend-directory wins over this setting.
            python.backend_directory.get_or_insert(value.into());
        }
        // The other settings for all backends matter only to ONNX.
        None => onnx.set(name, value)?,
        Some((PythonOptions::BACKEND, key)) => python.set(key, value)?,
        Some((OnnxOptions::BACKEND, key)) => onnx.set(key, value)?,
        Some(("llm", _)) => {
            return Err(Error::invalid(
                "language models have flags of their own; see despina serve --help",
            ));
        }
        Some((backend, _)) => {
            check_not_misspelt(backend)?;
            tracing::warn!(
                "--backend-config {name} has no effect, because no backend '{backend}' takes settings"
            );
        }
    }
    Ok(())
}

/// Refuses a name that is probably meant for a backend that does take settings.
fn check_not_misspelt(backend: &str) -> Result<()> {
    // "pytorch" is close to "python", but is a backend of its own.
    if backend == "pytorch" {
        return Ok(());
    }
    match spelling::nearest(backend, [OnnxOptions::BACKEND, PythonOptions::BACKEND]) {
        Some(meant) => {
            Err(Error::invalid(format!("unknown backend '{backend}'; did you mean '{meant}'?")))
        }
        None => Ok(()),
    }
}
