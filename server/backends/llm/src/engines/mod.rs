//! Chooses the engine for a model, and loads it.

#[cfg(feature = "llama-cpp")]
mod llama_cpp;
mod native;

use despina_core::config::Draft;
use despina_engine::{Engine, MemoryReservation};
use despina_proto::model_instance_group::Kind;
use despina_tensor::{Error, ErrorKind, Result};
use despina_text::{Language, portable::Identity};

use crate::{LlmBackend, Settings, source::Files};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    Auto,
    Native,
    LlamaCpp,
}

impl EngineChoice {
    /// The error is what was expected.
    pub fn parse(name: &str) -> Result<Self, &'static str> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "native" => Ok(Self::Native),
            "llama-cpp" => Ok(Self::LlamaCpp),
            _ => Err("auto, native or llama-cpp"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub backend: &'a LlmBackend,
    pub settings: &'a Settings,
    pub files: &'a Files,
}

/// A model whose files have been checked.
pub struct Prepared {
    pub language: Language,
    pub load: Box<dyn FnOnce() -> Result<Loaded>>,
    /// Why this engine and device, where there was a choice.
    pub reason: Option<String>,
    pub is_on_gpu: bool,
    /// Of its weights and its KV memory.
    pub likely_bytes: usize,
}

impl Prepared {
    /// Makes the config say where the model runs.
    pub fn correct_placement(&self, draft: &mut Draft) {
        for at in (0..draft.config.instance_group.len()).filter(|_| !self.is_on_gpu) {
            let (group, path) =
                (&mut draft.config.instance_group[at], format!("instance_group[{at}].kind"));
            if group.kind() == Kind::Gpu {
                group.set_kind(Kind::Cpu);
                group.gpus.clear();
                if let Some(reason) = self.reason.as_ref().filter(|_| draft.is_written(&path)) {
                    draft.warn(&path, format_args!("the model is not on a GPU: it takes {reason}"));
                }
            }
        }
    }
}

pub struct Loaded {
    pub engine: Box<dyn Engine>,
    /// The model and what computes it.
    pub description: String,
    pub weight_bytes: usize,
    pub kv_bytes: usize,
    pub kv_tokens: usize,
    /// The most that can run at once.
    pub sequences: usize,
    /// Only if its pages are to be shared with other processes.
    pub fingerprint: Option<[u8; 32]>,
    /// Only on a cluster's worker, since it takes a pass over the weights.
    pub identity: Option<Identity>,
    /// The room for an engine that does not reserve its own.
    pub reservation: Option<MemoryReservation>,
}

impl Candidate<'_> {
    fn is_gguf(&self) -> bool {
        !self.files.weights.is_dir()
    }

    /// Whether the native engine's refusal may not be llama.cpp's.
    fn is_worth_a_second_try(&self, refusal: &Error) -> bool {
        self.is_gguf() && refusal.kind() == ErrorKind::Unsupported
    }
}

#[cfg(feature = "llama-cpp")]
pub fn prepare(model: &Candidate<'_>, draft: &mut Draft) -> Result<Prepared> {
    let native = |draft: &mut Draft, why: &str| {
        let reason = Some(format!("the native engine on the CPU, because {why}"));
        native::prepare(model, draft).map(|prepared| Prepared { reason, ..prepared })
    };
    let open = |draft: &Draft| llama_cpp::Opened::new(model, draft);
    match model.settings.engine {
        EngineChoice::Native => native(draft, "'engine' is native"),
        EngineChoice::Auto if !model.is_gguf() => native(draft, "llama.cpp reads only GGUF files"),
        EngineChoice::LlamaCpp if !model.is_gguf() => Err(Error::unsupported(format!(
            "engine 'llama-cpp' reads only GGUF files, and {} is a folder; convert the model, or \
             set 'engine' to auto",
            model.files.weights.display()
        ))),
        EngineChoice::LlamaCpp => open(draft)?.prepare(draft, "'engine' is llama-cpp"),
        EngineChoice::Auto => {
            let no_gpu = match llama_cpp::gpus(draft).map(|_| open(draft)) {
                Ok(Ok(opened)) => match opened.why_no_gpu() {
                    None => return opened.prepare(draft, "there is a GPU"),
                    Some(why) => why.to_owned(),
                },
                Ok(Err(error)) => error.to_string(),
                Err(why) => why.to_owned(),
            };
            match native(draft, &no_gpu) {
                Err(refusal) if model.is_worth_a_second_try(&refusal) => {
                    // What follows a semicolon is advice that is no longer needed.
                    let file = format!("{}: ", model.files.weights.display());
                    let lack = refusal.message().replace(&file, "");
                    let lack = lack.split(';').next().unwrap_or_default();
                    open(draft)?.prepare(draft, &format!("the native engine refused it ({lack})"))
                }
                outcome => outcome,
            }
        }
    }
}

#[cfg(not(feature = "llama-cpp"))]
pub fn prepare(model: &Candidate<'_>, draft: &mut Draft) -> Result<Prepared> {
    const BUILD: &str = "build with `cargo build --release --features llama-cpp`";
    if model.settings.engine == EngineChoice::LlamaCpp {
        return Err(Error::unsupported(format!(
            "engine 'llama-cpp' is not in this build; {BUILD}, or set 'engine' to auto"
        )));
    }
    native::prepare(model, draft).map_err(|refusal| match model.is_worth_a_second_try(&refusal) {
        true => Error::unsupported(format!("{refusal}. For llama.cpp to run such files, {BUILD}")),
        false => refusal,
    })
}
