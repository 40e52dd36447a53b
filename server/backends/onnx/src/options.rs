//! Parses Triton's settings for ONNX Runtime: `--backend-config` for the whole server, and a config's
//! `parameters` for one model.

use despina_base::spelling;
use despina_core::config::ConfigDraft;
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use crate::{
    accelerators::{self, Accelerator},
    limits::{self, MemoryLimits, STRING_COUNT_KEY, WORKING_BYTES_KEY},
};

const MAX_THREADS: usize = 1024;

const MAX_BATCH_SIZE_KEY: &str = "default-max-batch-size";
const GLOBAL_POOL_KEY: &str = "enable-global-threadpool";
const INTRA_THREADS_KEY: &str = "intra_op_thread_count";
const INTER_THREADS_KEY: &str = "inter_op_thread_count";
const SPINNING_KEY: &str = "session.intra_op.allow_spinning";
const SHRINKAGE_KEY: &str = "memory.enable_memory_arena_shrinkage";

/// The keys of `--backend-config`.
const BACKEND_KEYS: [&str; 6] = [
    MAX_BATCH_SIZE_KEY,
    GLOBAL_POOL_KEY,
    INTRA_THREADS_KEY,
    INTER_THREADS_KEY,
    WORKING_BYTES_KEY,
    STRING_COUNT_KEY,
];

/// The settings that apply to all ONNX models.
pub struct OnnxOptions {
    /// The number of threads that the server may keep busy.
    pub(crate) threads: usize,
    /// The `max_batch_size` that a model gets if its config leaves that to the backend.
    pub(crate) default_max_batch_size: i32,
    /// Whether all sessions share one thread pool.
    pub(crate) global_thread_pool: bool,
    /// The threads that compute one operator together, or 0 to leave the choice to the backend.
    pub(crate) intra_threads: usize,
    /// The threads that run operators side by side, or 0 to leave the choice to the backend.
    pub(crate) inter_threads: usize,
    pub(crate) limits: MemoryLimits,
}

impl OnnxOptions {
    /// The backend's name in `--backend-config`.
    pub const BACKEND: &str = limits::BACKEND_NAME;

    /// Returns the defaults for a server that may keep this many threads busy.
    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            default_max_batch_size: 4,
            global_thread_pool: false,
            intra_threads: 0,
            inter_threads: 0,
            limits: MemoryLimits::DEFAULT,
        }
    }

    /// Sets the working memory to a quarter of `byte_size`, which is what the process may use.
    pub fn with_memory(mut self, byte_size: usize) -> Self {
        self.limits.working_bytes = byte_size / 4;
        self
    }

    /// Applies one `KEY=VALUE` of `--backend-config`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid =
            |expected: String| Error::invalid(format!("'{key}' must be {expected}, not '{value}'"));
        match key {
            MAX_BATCH_SIZE_KEY => {
                let size = parse_count(value, i32::MAX as usize).map_err(invalid)?;
                self.default_max_batch_size = size as i32;
            }
            GLOBAL_POOL_KEY => self.global_thread_pool = parse_bool(value).map_err(invalid)?,
            INTRA_THREADS_KEY => {
                self.intra_threads = parse_count(value, MAX_THREADS).map_err(invalid)?;
            }
            INTER_THREADS_KEY => {
                self.inter_threads = parse_count(value, MAX_THREADS).map_err(invalid)?;
            }
            WORKING_BYTES_KEY => {
                self.limits.working_bytes = parse_positive(value).map_err(invalid)?;
            }
            STRING_COUNT_KEY => {
                self.limits.string_count = parse_positive(value).map_err(invalid)?;
            }
            _ => {
                let advice = spelling::advice(key, BACKEND_KEYS);
                return Err(Error::invalid(format!("unknown key '{key}'; {advice}")));
            }
        }
        Ok(())
    }
}

/// The settings for one model's sessions.
#[derive(Default)]
pub(crate) struct SessionOptions {
    pub intra_threads: usize,
    pub inter_threads: usize,
    /// Whether independent nodes run side by side, which is Triton's `execution_mode` 1.
    pub parallel_execution: bool,
    pub disable_arena: bool,
    /// The value of `enable_mem_pattern`, or `None` to choose by the size of the graph.
    pub memory_pattern: Option<bool>,
    /// The arenas that return their memory after each run.
    arena_shrinkage: Vec<ArenaDevice>,
    pub initializers_outside_arena: bool,
    pub disable_spinning: bool,
    /// Triton's `optimization.graph.level`.
    pub optimization_level: i32,
    /// Whether the instances on the CPU run one session, and so share its weights and threads.
    pub shares_session: bool,
    /// Whether the config or a flag says how to use threads.
    pub has_thread_settings: bool,
    /// The execution providers for an instance on a GPU, in order of preference.
    pub accelerators: Vec<Accelerator>,
}

/// The device that one of ONNX Runtime's memory arenas is on.
#[derive(Clone, Copy, PartialEq)]
enum ArenaDevice {
    Cpu,
    Gpu(u32),
}

/// Applies a parameter's value. The error says what the value should have been.
type ParameterSetter = fn(&mut SessionOptions, &str) -> Result<(), String>;

/// The keys of a config's `parameters`.
const PARAMETERS: [(&str, ParameterSetter); 8] = [
    (INTRA_THREADS_KEY, |options, value| {
        options.intra_threads = parse_count(value, MAX_THREADS)?;
        Ok(())
    }),
    (INTER_THREADS_KEY, |options, value| {
        options.inter_threads = parse_count(value, MAX_THREADS)?;
        Ok(())
    }),
    ("execution_mode", |options, value| {
        options.parallel_execution = parse_count(value, 1)? == 1;
        Ok(())
    }),
    ("enable_mem_arena", |options, value| {
        options.disable_arena = !parse_bool(value)?;
        Ok(())
    }),
    ("enable_mem_pattern", |options, value| {
        options.memory_pattern = Some(parse_bool(value)?);
        Ok(())
    }),
    ("session.use_device_allocator_for_initializers", |options, value| {
        options.initializers_outside_arena = parse_bool(value)?;
        Ok(())
    }),
    (SPINNING_KEY, |options, value| {
        options.disable_spinning = !parse_bool(value)?;
        Ok(())
    }),
    (SHRINKAGE_KEY, |options, value| {
        options.arena_shrinkage = parse_arenas(value)?;
        Ok(())
    }),
];

impl SessionOptions {
    /// Reads the options for a model with `instance_count` instances, from a config that has passed
    /// [`Self::check`].
    pub fn read(config: &ModelConfig, backend: &OnnxOptions, instance_count: usize) -> Self {
        let mut options = Self { accelerators: accelerators::read(config), ..Self::default() };
        for (key, set) in PARAMETERS {
            if let Some(parameter) = config.parameters.get(key) {
                // `check` reports a value that is invalid.
                let _ = set(&mut options, &parameter.string_value);
            }
        }
        let graph_policy = config.optimization.as_ref().and_then(|policy| policy.graph);
        options.optimization_level = graph_policy.map_or(0, |graph| graph.level);

        // The model's setting comes before the server's, and 0 means that it is not set.
        let first_set = |choices: [usize; 2]| choices.into_iter().find(|&threads| threads > 0);
        let intra_threads = first_set([options.intra_threads, backend.intra_threads]);
        options.has_thread_settings =
            intra_threads.is_some() || options.parallel_execution || backend.global_thread_pool;
        // As in Triton, an explicit count is for each instance, which then needs a session of its own.
        options.shares_session = intra_threads.is_none_or(|threads| threads == 1);
        // Each instance's own thread computes too, so the pool makes up the rest of the budget.
        let rest_of_budget = (backend.threads + 1).saturating_sub(instance_count).max(1);
        options.intra_threads = intra_threads.unwrap_or(rest_of_budget);
        options.inter_threads =
            first_set([options.inter_threads, backend.inter_threads]).unwrap_or(backend.threads);
        options
    }

    /// Reports each of a config's parameters that is invalid, unknown or without effect.
    pub fn check(draft: &mut ConfigDraft, backend: &OnnxOptions) {
        for (key, parameter) in draft.config.parameters.clone() {
            let path = format!("parameters[{key}]");
            let value = &parameter.string_value;
            match PARAMETERS.iter().find(|(name, _)| *name == key) {
                Some((_, set)) => {
                    if let Err(expected) = set(&mut Self::default(), value) {
                        draft.error(
                            &path,
                            format_args!("parameter '{key}' must be {expected}, not '{value}'"),
                        );
                    }
                }
                None if accelerators::has_gpu(&draft.config)
                    && accelerators::is_cuda_parameter(&key) => {}
                None => {
                    let nearest = spelling::nearest(&key, PARAMETERS.map(|(name, _)| name));
                    let advice =
                        nearest.map(|name| format!("; did you mean '{name}'?")).unwrap_or_default();
                    draft.warn(
                        &path,
                        format_args!("parameter '{key}' has no effect on this ONNX model{advice}"),
                    );
                }
            }
        }
        Self::read(&draft.config, backend, 1).warn_of_ineffective_settings(draft, backend);
    }

    /// Warns of each setting that is valid, but that other settings leave without effect.
    fn warn_of_ineffective_settings(&self, draft: &mut ConfigDraft, backend: &OnnxOptions) {
        let groups = draft.config.instance_group.iter().filter(|group| !group.passive);
        let gpus: Vec<_> =
            groups.flat_map(|group| &group.gpus).map(|gpu| gpu.unsigned_abs()).collect();
        let inter_threads = draft.config.parameters.get(INTER_THREADS_KEY);
        let inter_threads_above_one =
            inter_threads.is_some_and(|count| parse_count(&count.string_value, 1).is_err());
        let mut warn_if_set = |key: &str, why: &str| {
            if draft.config.parameters.contains_key(key) {
                draft.warn(
                    &format!("parameters[{key}]"),
                    format_args!("parameter '{key}' has no effect {why}"),
                );
            }
        };
        for arena in &self.arena_shrinkage {
            match arena {
                ArenaDevice::Cpu if self.disable_arena => {
                    warn_if_set(SHRINKAGE_KEY, "on 'cpu:0', because 'enable_mem_arena' is off");
                }
                ArenaDevice::Gpu(gpu) if !gpus.contains(gpu) => {
                    let why = format!("on 'gpu:{gpu}', because no instance is on that GPU");
                    warn_if_set(SHRINKAGE_KEY, &why);
                }
                _ => {}
            }
        }
        if backend.global_thread_pool {
            for key in [INTRA_THREADS_KEY, INTER_THREADS_KEY, SPINNING_KEY] {
                warn_if_set(key, "with 'enable-global-threadpool'");
            }
        } else if !self.parallel_execution && inter_threads_above_one {
            warn_if_set(INTER_THREADS_KEY, "unless 'execution_mode' is 1");
        }
        let level = self.optimization_level;
        if !(-1..=2).contains(&level) {
            draft.warn(
                "optimization.graph.level",
                format_args!("level {level} has no effect; the levels are -1 (basic), 0 (all), 1 (extended) and 2 (none)"),
            );
        }
    }

    /// Whether an instance on the CPU keeps memory from one run for the next.
    pub fn caches_memory(&self) -> bool {
        !self.disable_arena && !self.arena_shrinkage.contains(&ArenaDevice::Cpu)
    }

    /// Returns the arenas to shrink for a session on this GPU, in ONNX Runtime's syntax, or `None` if
    /// there are none. An arena that the session lacks is left out, since naming it fails every run.
    pub fn arenas_to_shrink(&self, gpu: u32) -> Option<String> {
        let mut names = Vec::new();
        for &arena in &self.arena_shrinkage {
            match arena {
                ArenaDevice::Cpu if !self.disable_arena => names.push("cpu:0".to_owned()),
                ArenaDevice::Gpu(ordinal) if ordinal == gpu => names.push(format!("gpu:{gpu}")),
                _ => {}
            }
        }
        (!names.is_empty()).then(|| names.join(";"))
    }
}

// The error of each parser below says what the value should have been.

fn parse_count(value: &str, max: usize) -> Result<usize, String> {
    let count = value.trim().parse().ok().filter(|&count| count <= max);
    count.ok_or_else(|| format!("an integer from 0 to {max}"))
}

fn parse_positive(value: &str) -> Result<usize, String> {
    let count = value.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| "a whole number, 1 or more".to_owned())
}

fn parse_bool(value: &str) -> Result<bool, String> {
    match value.trim().to_lowercase().as_str() {
        "1" | "true" | "on" => Ok(true),
        "0" | "false" | "off" => Ok(false),
        _ => Err("0 or 1".to_owned()),
    }
}

fn parse_arenas(value: &str) -> Result<Vec<ArenaDevice>, String> {
    let parse_device = |device: &str| match device.split_once(':').unwrap_or((device, "0")) {
        ("cpu", "0") => Some(ArenaDevice::Cpu),
        ("gpu", ordinal) => ordinal.parse().ok().map(ArenaDevice::Gpu),
        _ => None,
    };
    let devices = value.split(';').map(str::trim).filter(|device| !device.is_empty());
    let arenas: Option<_> = devices.map(parse_device).collect();
    arenas.ok_or_else(|| "a list of devices such as 'cpu:0;gpu:0'".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_shrinks_the_listed_arenas_that_it_has() {
        let text = format!(
            "parameters {{ key: '{SHRINKAGE_KEY}' value {{ string_value: 'gpu:1;cpu:0' }} }}"
        );
        let config = ConfigDraft::from_text("", text.as_bytes()).unwrap().config;
        let options = SessionOptions::read(&config, &OnnxOptions::new(1), 1);
        assert_eq!(options.arenas_to_shrink(1).unwrap(), "gpu:1;cpu:0");
        assert_eq!(options.arenas_to_shrink(0).unwrap(), "cpu:0");
        assert!(!options.caches_memory());
    }

    #[test]
    fn instances_and_their_pool_fill_the_budget_unless_a_count_is_given() {
        let asked = r#"parameters { key: "intra_op_thread_count" value { string_value: "3" } }"#;
        for (text, budget, instances, expected) in [
            ("", 8, 1, (8, true)),
            ("", 8, 2, (7, true)),
            ("", 2, 4, (1, true)),
            (asked, 8, 2, (3, false)),
        ] {
            let config = ConfigDraft::from_text("", text.as_bytes()).unwrap().config;
            let options = SessionOptions::read(&config, &OnnxOptions::new(budget), instances);
            assert_eq!((options.intra_threads, options.shares_session), expected);
        }
    }
}
