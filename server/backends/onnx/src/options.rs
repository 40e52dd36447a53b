//! Triton's settings for ONNX Runtime: `--backend-config` for the server, and `parameters` for
//! one model.

use despina_core::{config::Draft, spelling};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use crate::{
    accelerators::{self, Accelerator},
    limits::{self, Limits},
};

const MAX_THREADS: usize = 1024;
const SHRINKAGE: &str = "memory.enable_memory_arena_shrinkage";

pub struct BackendOptions {
    /// The server's CPU budget.
    pub(crate) threads: usize,
    pub(crate) default_max_batch_size: i32,
    pub(crate) global_thread_pool: bool,
    /// 0 leaves the choice to us.
    pub(crate) intra_threads: usize,
    pub(crate) inter_threads: usize,
    pub(crate) limits: Limits,
}

impl BackendOptions {
    pub const BACKEND: &str = crate::NAME;

    pub fn new(threads: usize) -> Self {
        Self {
            threads,
            default_max_batch_size: 4,
            global_thread_pool: false,
            intra_threads: 0,
            inter_threads: 0,
            limits: Limits::DEFAULT,
        }
    }

    /// For a process that may use this much memory, of which runs get a quarter.
    pub fn with_memory(mut self, byte_size: usize) -> Self {
        self.limits.working_bytes = byte_size / 4;
        self
    }

    /// One `KEY=VALUE` of `--backend-config`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        const KEYS: [&str; 6] = [
            "default-max-batch-size",
            "enable-global-threadpool",
            "intra_op_thread_count",
            "inter_op_thread_count",
            limits::WORKING_BYTES_KEY,
            limits::STRING_COUNT_KEY,
        ];
        let outcome = match KEYS.iter().position(|known| *known == key) {
            Some(0) => count(value, i32::MAX as usize)
                .map(|size| self.default_max_batch_size = size as i32),
            Some(1) => switch(value).map(|on| self.global_thread_pool = on),
            Some(2) => count(value, MAX_THREADS).map(|threads| self.intra_threads = threads),
            Some(3) => count(value, MAX_THREADS).map(|threads| self.inter_threads = threads),
            Some(4) => positive(value).map(|byte_size| self.limits.working_bytes = byte_size),
            Some(_) => positive(value).map(|count| self.limits.string_count = count),
            None => {
                return Err(Error::invalid(format!(
                    "unknown key '{key}'; {}",
                    spelling::advice(key, KEYS)
                )));
            }
        };
        outcome.map_err(|expected| {
            Error::invalid(format!("'{key}' must be {expected}, not '{value}'"))
        })
    }
}

#[derive(Default)]
pub(crate) struct SessionOptions {
    pub intra_threads: usize,
    pub inter_threads: usize,
    pub parallel: bool,
    pub no_arena: bool,
    pub memory_pattern: Option<bool>,
    /// The arenas that return their memory after each run: the CPU's as `None`, or a GPU's.
    arena_shrinkage: Vec<Option<u32>>,
    pub initializers_outside_arena: bool,
    pub no_spinning: bool,
    /// Triton's `optimization.graph.level`.
    pub level: i32,
    /// Whether the instances run one session, and so share its weights and threads.
    pub shared: bool,
    /// Whether the config or a flag says how to use threads.
    pub has_own_threads: bool,
    /// For an instance on a GPU, in order of preference.
    pub accelerators: Vec<Accelerator>,
}

/// Applies a value, or says what it should have been.
type Setter = fn(&mut SessionOptions, &str) -> Result<(), String>;

const PARAMETERS: [(&str, Setter); 8] = [
    ("intra_op_thread_count", |to, value| {
        count(value, MAX_THREADS).map(|threads| to.intra_threads = threads)
    }),
    ("inter_op_thread_count", |to, value| {
        count(value, MAX_THREADS).map(|threads| to.inter_threads = threads)
    }),
    ("execution_mode", |to, value| count(value, 1).map(|mode| to.parallel = mode == 1)),
    ("enable_mem_arena", |to, value| switch(value).map(|on| to.no_arena = !on)),
    ("enable_mem_pattern", |to, value| switch(value).map(|on| to.memory_pattern = Some(on))),
    ("session.use_device_allocator_for_initializers", |to, value| {
        switch(value).map(|on| to.initializers_outside_arena = on)
    }),
    ("session.intra_op.allow_spinning", |to, value| switch(value).map(|on| to.no_spinning = !on)),
    (SHRINKAGE, |to, value| {
        let arena =
            |device: &str| match device.trim().split_once(':').unwrap_or((device.trim(), "0")) {
                ("cpu", "0") => Some(None),
                ("gpu", ordinal) => ordinal.parse().ok().map(Some),
                _ => None,
            };
        let devices = value.split(';').filter(|device| !device.trim().is_empty());
        let arenas = devices.map(arena).collect::<Option<_>>();
        to.arena_shrinkage = arenas.ok_or("a list of devices such as 'cpu:0;gpu:0'")?;
        Ok(())
    }),
];

impl SessionOptions {
    pub fn check(draft: &mut Draft, backend: &BackendOptions) {
        for (key, parameter) in draft.config.parameters.clone() {
            let (path, value) = (format!("parameters[{key}]"), &parameter.string_value);
            match PARAMETERS
                .iter()
                .find(|(name, _)| *name == key)
                .map(|(_, set)| set(&mut Self::default(), value))
            {
                Some(Ok(())) => {}
                None if accelerators::has_gpu(&draft.config)
                    && accelerators::is_parameter(&key) => {}
                Some(Err(expected)) => draft.error(
                    &path,
                    format_args!("parameter '{key}' must be {expected}, not '{value}'"),
                ),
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
        Self::read(&draft.config, backend, 1).warn_of_idle_settings(draft, backend);
    }

    /// Names each setting that is valid, but that the others leave without effect.
    fn warn_of_idle_settings(&self, draft: &mut Draft, backend: &BackendOptions) {
        let mut idle = Vec::new();
        let groups = draft.config.instance_group.iter().filter(|group| !group.passive);
        let gpus =
            Vec::from_iter(groups.flat_map(|group| &group.gpus).map(|gpu| gpu.unsigned_abs()));
        for arena in &self.arena_shrinkage {
            match arena {
                None if self.no_arena => {
                    idle.push((
                        SHRINKAGE,
                        "on 'cpu:0', because 'enable_mem_arena' is off".to_owned(),
                    ));
                }
                Some(gpu) if !gpus.contains(gpu) => {
                    idle.push((
                        SHRINKAGE,
                        format!("on 'gpu:{gpu}', because no instance is on that GPU"),
                    ));
                }
                _ => {}
            }
        }
        if backend.global_thread_pool {
            let keys = [
                "intra_op_thread_count",
                "inter_op_thread_count",
                "session.intra_op.allow_spinning",
            ];
            idle.extend(keys.map(|key| (key, "with 'enable-global-threadpool'".to_owned())));
        } else if !self.parallel
            && draft
                .config
                .parameters
                .get("inter_op_thread_count")
                .is_some_and(|it| count(&it.string_value, 1).is_err())
        {
            idle.push(("inter_op_thread_count", "unless 'execution_mode' is 1".to_owned()));
        }
        for (key, why) in idle {
            if draft.config.parameters.contains_key(key) {
                draft.warn(
                    &format!("parameters[{key}]"),
                    format_args!("parameter '{key}' has no effect {why}"),
                );
            }
        }
        if !(-1..=2).contains(&self.level) {
            draft.warn(
                "optimization.graph.level",
                format_args!("level {} has no effect; the levels are -1 (basic), 0 (all), 1 (extended) and 2 (none)", self.level),
            );
        }
    }

    /// Whether an instance on the CPU keeps memory from one run for the next.
    pub fn caches_memory(&self) -> bool {
        !self.no_arena && !self.arena_shrinkage.contains(&None)
    }

    /// Those that a session on this GPU has, in ONNX Runtime's words. It would fail every run that
    /// named another.
    pub fn arenas_to_shrink(&self, gpu: u32) -> Option<String> {
        let names = self.arena_shrinkage.iter().filter_map(|&arena| match arena {
            None => (!self.no_arena).then(|| "cpu:0".to_owned()),
            Some(ordinal) => (ordinal == gpu).then(|| format!("gpu:{ordinal}")),
        });
        Some(Vec::from_iter(names).join(";")).filter(|names| !names.is_empty())
    }

    /// From a config that has passed [`Self::check`].
    pub fn read(config: &ModelConfig, backend: &BackendOptions, instances: usize) -> Self {
        let mut options = Self { accelerators: accelerators::read(config), ..Self::default() };
        for (name, set) in PARAMETERS {
            if let Some(parameter) = config.parameters.get(name) {
                let _ = set(&mut options, &parameter.string_value);
            }
        }
        options.level =
            config.optimization.as_ref().and_then(|all| all.graph).map_or(0, |graph| graph.level);
        let first_set = |choices: [usize; 2]| choices.into_iter().find(|&threads| threads > 0);
        let intra_threads = first_set([options.intra_threads, backend.intra_threads]);
        options.has_own_threads =
            intra_threads.is_some() || options.parallel || backend.global_thread_pool;
        // A count that was asked for is for each instance, as in Triton.
        options.shared = intra_threads.is_none_or(|threads| threads == 1);
        // Each instance's own thread computes too, so the pool makes up the rest of the budget.
        options.intra_threads =
            intra_threads.unwrap_or((backend.threads + 1).saturating_sub(instances).max(1));
        options.inter_threads =
            first_set([options.inter_threads, backend.inter_threads]).unwrap_or(backend.threads);
        options
    }
}

fn count(value: &str, most: usize) -> Result<usize, String> {
    value
        .trim()
        .parse()
        .ok()
        .filter(|count| *count <= most)
        .ok_or_else(|| format!("an integer from 0 to {most}"))
}

fn positive(value: &str) -> Result<usize, String> {
    let count = value.trim().parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| "a whole number, 1 or more".to_owned())
}

fn switch(value: &str) -> Result<bool, String> {
    match value.trim().to_lowercase().as_str() {
        "1" | "true" | "on" => Ok(true),
        "0" | "false" | "off" => Ok(false),
        _ => Err("0 or 1".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_session_shrinks_the_listed_arenas_that_it_has() {
        let text =
            format!("parameters {{ key: '{SHRINKAGE}' value {{ string_value: 'gpu:1;cpu:0' }} }}");
        let config = Draft::from_text("", text.as_bytes()).unwrap().config;
        let options = SessionOptions::read(&config, &BackendOptions::new(1), 1);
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
            let config = Draft::from_text("", text.as_bytes()).unwrap().config;
            let options = SessionOptions::read(&config, &BackendOptions::new(budget), instances);
            assert_eq!((options.intra_threads, options.shared), expected);
        }
    }
}
