//! Reads which devices a model may take, from its setting `engine` and its instance groups.

use std::collections::BTreeMap;

use despina_core::{config::ConfigDraft, kv_events::KvEventLog};
use despina_cuda::Gpu;
use despina_proto::{ModelInstanceGroup, model_instance_group::Kind};
use despina_tensor::{Error, Result};

/// The values of the setting `engine`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EngineChoice {
    Auto,
    /// The native engine on the CPU.
    Cpu,
    /// The native engine on NVIDIA GPUs.
    Cuda,
    LlamaCpp,
}

/// Where a model's config lets it run.
pub enum Placement {
    /// The model runs on the CPU, for this reason.
    Cpu(String),
    Gpus(GpuRequest),
}

/// The GPUs that a model may take. Whether they can take it is known only as it loads.
pub struct GpuRequest {
    /// The model's instance groups, each with the GPUs that it may use.
    pub(crate) groups: Vec<ModelInstanceGroup>,
    /// The instances that are asked for on each GPU.
    pub(crate) gpus: BTreeMap<u32, WantedInstances>,
    /// Whether the model takes only the best of the GPUs.
    pub(crate) takes_one_gpu: bool,
    /// What rules out the CPU, if anything does.
    pub(crate) required_by: Option<&'static str>,
}

/// The instances that a model's groups ask for on one GPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct WantedInstances {
    pub count: usize,
    /// Whether the load fails without them.
    pub is_required: bool,
}

impl EngineChoice {
    /// Parses an engine's name. The error lists the names that would work.
    pub fn parse(name: &str) -> Result<Self, &'static str> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" | "native" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            "llama-cpp" => Ok(Self::LlamaCpp),
            _ => Err("cuda, cpu, auto, native or llama-cpp"),
        }
    }
}

/// Returns the number of GPUs that the CUDA driver sees, or why it sees none. This opens no GPU.
pub fn gpu_count() -> Result<u32> {
    match Gpu::count()? {
        0 => Err(Error::unsupported("the CUDA driver sees no GPU")
            .with_advice("check nvidia-smi and CUDA_VISIBLE_DEVICES")),
        count => Ok(count),
    }
}

impl Placement {
    /// Reads a config whose defaults have been filled in. It fails if the model must have a GPU and
    /// can have none. A model that has no folder, and so no config of its author's, takes one GPU.
    pub fn read(draft: &mut ConfigDraft, engine: EngineChoice, has_folder: bool) -> Result<Self> {
        let kinds = active_kinds(draft);
        let required_by = match engine {
            EngineChoice::Cuda => Some("engine 'cuda'"),
            _ => kinds.contains(&Kind::Gpu).then_some("KIND_GPU"),
        };
        let is_kind_cpu = kinds.iter().all(|&kind| kind == Kind::Cpu);
        if draft.force_cpu || is_kind_cpu || engine == EngineChoice::Cpu {
            let why = if draft.force_cpu {
                "--force-cpu is set"
            } else if is_kind_cpu {
                "its instance group is KIND_CPU"
            } else {
                "'engine' is cpu or native"
            };
            // The defaults have warned of KIND_GPU with --force-cpu.
            let is_reported = draft.force_cpu && engine != EngineChoice::Cuda;
            if let Some(setting) = required_by.filter(|_| !is_reported) {
                draft.warn("instance_group", format_args!("{setting} has no effect: {why}"));
            }
            return Ok(Self::on_cpu(draft, why));
        }
        let present = match gpu_count() {
            Ok(count) => count as i32,
            Err(error) if engine == EngineChoice::Cuda => {
                return Err(error.context("engine 'cuda' needs a GPU"));
            }
            Err(error) => {
                return Ok(Self::on_cpu(draft, format!("no GPU was found ({})", error.cause())));
            }
        };

        let mut groups = draft.config.instance_group.clone();
        let names_gpus = draft.written_groups.iter().any(|group| !group.gpus.is_empty());
        let takes_one_gpu =
            !(has_folder || names_gpus) || kinds.iter().all(|&kind| kind == Kind::Model);
        let mut gpus = BTreeMap::<u32, WantedInstances>::new();
        for (group, written) in groups.iter_mut().zip(&draft.written_groups) {
            let kind = written.kind();
            if kind == Kind::Model {
                group.gpus = (0..present).collect();
            }
            for gpu in group.gpus.iter().filter(|_| !group.passive) {
                let wanted = gpus.entry(gpu.unsigned_abs()).or_default();
                wanted.count += group.count as usize;
                wanted.is_required |= kind == Kind::Gpu && !takes_one_gpu;
            }
        }
        if gpus.is_empty() {
            let why =
                format!("its 'gpus' are not among the server's, which are 0 to {}", present - 1);
            return match required_by {
                Some(setting) => Err(Error::invalid(format!("{setting} needs a GPU, and {why}"))),
                None => Ok(Self::on_cpu(draft, why)),
            };
        }
        let instances: usize = gpus.values().map(|wanted| wanted.count).sum();
        if instances > KvEventLog::MAX_INSTANCES {
            return Err(Error::invalid(format!(
                "a language model or an encoder may have at most {} instances on GPUs, not {instances}",
                KvEventLog::MAX_INSTANCES
            ))
            .with_advice("lower 'count', or list fewer 'gpus'"));
        }
        if kinds.contains(&Kind::Cpu) {
            let problem =
                "KIND_CPU has no effect beside a group on a GPU, whose answers would differ";
            draft.warn("instance_group", problem);
        }
        Ok(Self::Gpus(GpuRequest { groups, gpus, takes_one_gpu, required_by }))
    }

    /// Puts a model on the CPU, and makes its config say so.
    pub fn on_cpu(draft: &mut ConfigDraft, why: impl Into<String>) -> Self {
        Self::report_cpu(draft);
        Self::Cpu(why.into())
    }

    /// Makes the config of a model that runs on the CPU say so.
    pub fn report_cpu(draft: &mut ConfigDraft) {
        move_to_cpu(&mut draft.config.instance_group);
        Self::report_one_engine(draft);
    }

    /// Warns if the config asks for several instances of a model that gets only one.
    pub fn report_one_engine(draft: &mut ConfigDraft) {
        if draft.config.instance_group.iter().map(|group| group.count).sum::<i32>() > 1 {
            let problem = "'instance_group' has no effect, because one engine batches all requests";
            draft.warn("instance_group", problem);
        }
    }
}

impl GpuRequest {
    /// Returns the setting that rules out the CPU, if one does.
    pub fn required_by(&self) -> Option<&'static str> {
        self.required_by
    }

    /// Fails if the model must have a GPU, and the driver or the cards rule that out.
    pub fn check_required_gpus(&self) -> Result<()> {
        let Some(setting) = self.required_by else { return Ok(()) };
        self.check_any_gpu().map_err(|error| error.context(format_args!("{setting} needs a GPU")))
    }

    /// Returns why the engine cannot use the first GPU, unless it can use one of them.
    pub fn check_any_gpu(&self) -> Result<()> {
        let mut outcomes = self.gpus.keys().map(|&ordinal| Gpu::open(ordinal).map(drop));
        let first = outcomes.next().expect("a request has a GPU");
        first.or_else(|error| outcomes.find(Result::is_ok).unwrap_or(Err(error)))
    }
}

/// Returns the kind that was written for each group that is not passive.
fn active_kinds(draft: &ConfigDraft) -> Vec<Kind> {
    let active = draft.written_groups.iter().filter(|group| !group.passive);
    active.map(ModelInstanceGroup::kind).collect()
}

pub(crate) fn move_to_cpu(groups: &mut [ModelInstanceGroup]) {
    for group in groups {
        if group.kind() == Kind::Gpu {
            group.set_kind(Kind::Cpu);
        }
        group.gpus.clear();
    }
}
