//! Chooses the engine for a model: the native one, or llama.cpp in a build that has it.

mod kv_budget;
#[cfg(feature = "llama-cpp")]
mod llama_cpp;
mod native;
mod stages;

use despina_core::config::ConfigDraft;
use despina_tensor::{Error, ErrorKind, Result};

#[cfg(feature = "llama-cpp")]
use self::llama_cpp::LlamaCppModel;
pub use self::stages::{EngineSetup, LoadedEngine, PreparedModel};
use crate::settings::EngineChoice;

/// Chooses an engine by the setting `engine`, and has it check the model's files.
#[cfg(feature = "llama-cpp")]
pub fn prepare(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    let is_gguf = setup.files.is_gguf();
    match setup.settings.engine {
        EngineChoice::Native => prepare_native(setup, draft, "'engine' is native"),
        EngineChoice::Auto if is_gguf => prepare_gguf_automatically(setup, draft),
        EngineChoice::Auto => prepare_native(setup, draft, "llama.cpp reads only GGUF files"),
        EngineChoice::LlamaCpp if is_gguf => {
            LlamaCppModel::open(setup, draft)?.prepare(draft, "'engine' is llama-cpp")
        }
        EngineChoice::LlamaCpp => Err(Error::unsupported(format!(
            "engine 'llama-cpp' reads only GGUF files, and {} is a folder",
            setup.files.weights.display()
        ))
        .with_advice("convert the model, or set 'engine' to auto")),
    }
}

/// Prefers llama.cpp on a GPU, then the native engine, and then llama.cpp on the CPU.
#[cfg(feature = "llama-cpp")]
fn prepare_gguf_automatically(
    setup: &EngineSetup<'_>,
    draft: &mut ConfigDraft,
) -> Result<PreparedModel> {
    let why_no_gpu = match llama_cpp::allowed_gpus(draft) {
        Err(why) => why.to_owned(),
        Ok(_) => match LlamaCppModel::open(setup, draft) {
            Err(error) => error.to_string(),
            Ok(model) => match model.why_no_gpu() {
                Some(why) => why.to_owned(),
                None => return model.prepare(draft, "there is a GPU"),
            },
        },
    };
    match prepare_native(setup, draft, &why_no_gpu) {
        Err(refusal) if llama_cpp_may_accept(setup, &refusal) => {
            // Only the cause is quoted, since the refusal's advice is no longer needed.
            let why = format!("the native engine refused it ({})", refusal.cause());
            LlamaCppModel::open(setup, draft)?.prepare(draft, &why)
        }
        result => result,
    }
}

/// Prepares a model on the native engine. `why` is the reason for that choice.
#[cfg(feature = "llama-cpp")]
fn prepare_native(
    setup: &EngineSetup<'_>,
    draft: &mut ConfigDraft,
    why: &str,
) -> Result<PreparedModel> {
    let engine_reason = Some(format!("the native engine on the CPU, because {why}"));
    Ok(PreparedModel { engine_reason, ..native::prepare(setup, draft)? })
}

/// Has the native engine check the model's files. It is the only engine in this build.
#[cfg(not(feature = "llama-cpp"))]
pub fn prepare(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    const BUILD: &str = "build with `cargo build --release --features llama-cpp`";
    if setup.settings.engine == EngineChoice::LlamaCpp {
        return Err(Error::unsupported("engine 'llama-cpp' is not in this build")
            .with_advice(format_args!("{BUILD}, or set 'engine' to auto")));
    }
    match native::prepare(setup, draft) {
        Err(refusal) if llama_cpp_may_accept(setup, &refusal) => {
            Err(Error::unsupported(format!("{refusal}. For llama.cpp to run such files, {BUILD}")))
        }
        result => result,
    }
}

/// Returns whether llama.cpp might run a model that the native engine has refused.
fn llama_cpp_may_accept(setup: &EngineSetup<'_>, refusal: &Error) -> bool {
    setup.files.is_gguf() && refusal.kind() == ErrorKind::Unsupported
}
