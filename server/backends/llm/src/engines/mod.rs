//! Chooses the engine for a model: the native one on GPUs or on the CPU, or llama.cpp in a build that
//! has it.

mod cuda;
mod gpu_kv_memory;
mod kv_budget;
#[cfg(feature = "llama-cpp")]
mod llama_cpp;
mod native;
mod stages;
mod warm_up;

use despina_core::config::ConfigDraft;
use despina_placement::{EngineChoice, Placement};
use despina_tensor::{Error, ErrorKind, Result};

#[cfg(feature = "llama-cpp")]
use self::llama_cpp::LlamaCppModel;
pub use self::{
    gpu_kv_memory::GpuKvMemory,
    stages::{EngineSetup, LoadedInstance, LoadedModel, PreparedModel},
};

/// Chooses an engine by the setting `engine`, and has it check the model's files.
#[cfg(feature = "llama-cpp")]
pub fn prepare(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    let is_gguf = setup.files.is_gguf();
    match setup.settings.engine {
        EngineChoice::Auto if is_gguf => prepare_gguf_automatically(setup, draft),
        EngineChoice::LlamaCpp if is_gguf => {
            LlamaCppModel::open(setup, draft)?.prepare(draft, "'engine' is llama-cpp")
        }
        EngineChoice::LlamaCpp => Err(Error::unsupported(format!(
            "engine 'llama-cpp' reads only GGUF files, and {} is a folder",
            setup.files.weights.display()
        ))
        .with_advice("convert the model, or set 'engine' to auto")),
        _ => prepare_native(setup, draft),
    }
}

/// Prefers the CUDA engine, then llama.cpp on GPUs, then the native engine on the CPU, and then
/// llama.cpp on the CPU.
#[cfg(feature = "llama-cpp")]
fn prepare_gguf_automatically(
    setup: &EngineSetup<'_>,
    draft: &mut ConfigDraft,
) -> Result<PreparedModel> {
    let groups = draft.config.instance_group.clone();
    let placement = Placement::read(draft, EngineChoice::Auto, setup.has_folder)?;
    // llama.cpp may have GPUs where the native engine has none.
    let native_groups = std::mem::replace(&mut draft.config.instance_group, groups);
    if llama_cpp::allowed_gpus(draft).is_ok()
        && let Err(refusal) = check_cuda_engine(setup, &placement)
        && let Ok(model) = LlamaCppModel::open(setup, draft)
        && model.why_no_gpu().is_none()
    {
        return model
            .prepare(draft, &format!("the CUDA engine cannot take it ({})", refusal.cause()));
    }
    let groups = std::mem::replace(&mut draft.config.instance_group, native_groups);
    match native::prepare(setup, placement, draft) {
        Err(refusal) if llama_cpp_may_accept(setup, &refusal) => {
            draft.config.instance_group = groups;
            // Only the cause is quoted, since the refusal's advice is no longer needed.
            let why = format!("the native engine refused it ({})", refusal.cause());
            LlamaCppModel::open(setup, draft)?.prepare(draft, &why)
        }
        result => result,
    }
}

/// Returns why the CUDA engine cannot run a model, as far as that is known before a load.
#[cfg(feature = "llama-cpp")]
fn check_cuda_engine(setup: &EngineSetup<'_>, placement: &Placement) -> Result<()> {
    let request = match placement {
        Placement::Gpus(request) => request,
        Placement::Cpu(why) => return Err(Error::unsupported(why)),
    };
    let model = despina_models::Checkpoint::open(&setup.files.weights)?.resolve()?;
    let context = setup.settings.max_model_len.unwrap_or(usize::MAX).min(model.spec.max_context);
    let options = native::NativeOptions::new(setup, context);
    request.check_size(&cuda::CudaModel::new(&model, &options).demand()?)
}

/// Has the native engine check the model's files. It is the only engine in this build.
#[cfg(not(feature = "llama-cpp"))]
pub fn prepare(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    const BUILD: &str = "build with `cargo build --release --features llama-cpp`";
    if setup.settings.engine == EngineChoice::LlamaCpp {
        return Err(Error::unsupported("engine 'llama-cpp' is not in this build")
            .with_advice(format_args!("{BUILD}, or set 'engine' to auto")));
    }
    match prepare_native(setup, draft) {
        Err(refusal) if llama_cpp_may_accept(setup, &refusal) => {
            Err(Error::unsupported(format!("{refusal}. For llama.cpp to run such files, {BUILD}")))
        }
        result => result,
    }
}

fn prepare_native(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    let placement = Placement::read(draft, setup.settings.engine, setup.has_folder)?;
    native::prepare(setup, placement, draft)
}

/// Returns whether llama.cpp might run a model that the native engine has refused.
fn llama_cpp_may_accept(setup: &EngineSetup<'_>, refusal: &Error) -> bool {
    let is_about_the_file = setup.settings.engine != EngineChoice::Cuda;
    setup.files.is_gguf() && is_about_the_file && refusal.kind() == ErrorKind::Unsupported
}
