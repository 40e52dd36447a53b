//! Reads from the flags where models come from, and when they are loaded.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use despina_core::{
    Name,
    repository::{ControlMode, RepositoryRoot},
};
use despina_net::threads::start_runtime_thread;
use despina_store::Store;
use despina_tensor::{Error, Quoted, Result};
use tokio::runtime::Handle;

use super::flags::{ControlFlags, ControlModeFlag, ServeFlags};

/// Opens each `--model-repository`, which is a folder or the URL of a bucket.
pub fn open_roots(flags: &ServeFlags) -> Result<Vec<RepositoryRoot>> {
    let is_on_demand = flags.control.model_control_mode == ControlModeFlag::OnDemand;
    let mut roots = Vec::new();
    // All buckets share one thread, which is started only if there is a bucket.
    let mut storage_runtime: Option<Handle> = None;
    for root in &flags.model_repository {
        let Some(url) = root.to_str().filter(|root| despina_store::is_url(root)) else {
            roots.push(RepositoryRoot::Folder(root.clone()));
            continue;
        };
        let runtime = match &storage_runtime {
            Some(runtime) => runtime,
            None => storage_runtime.insert(start_runtime_thread("storage".to_owned())?),
        };
        roots.push(RepositoryRoot::Bucket(Arc::new(Store::open(
            url,
            runtime.clone(),
            is_on_demand,
        )?)));
    }
    Ok(roots)
}

/// Returns the control mode, and refuses the flags that do not go with it.
pub fn control_mode(control: &ControlFlags) -> Result<ControlMode> {
    let mode = control.model_control_mode;
    if control.model_memory_budget.is_some() && mode != ControlModeFlag::OnDemand {
        return Err(Error::invalid("--model-memory-budget needs --model-control-mode=on-demand"));
    }
    if !control.load_model.is_empty()
        && matches!(mode, ControlModeFlag::None | ControlModeFlag::Poll)
    {
        return Err(Error::invalid(
            "--load-model needs --model-control-mode=explicit or on-demand",
        ));
    }
    match mode {
        ControlModeFlag::None => Ok(ControlMode::None),
        ControlModeFlag::Poll if control.repository_poll_secs == 0 => {
            Err(Error::invalid("poll mode needs --repository-poll-secs of 1 or more"))
        }
        ControlModeFlag::Poll => Ok(ControlMode::Poll),
        ControlModeFlag::Explicit => Ok(ControlMode::Explicit),
        ControlModeFlag::OnDemand => {
            let default_budget = || despina_base::memory::machine_bytes() / 2;
            Ok(ControlMode::OnDemand {
                budget_bytes: control.model_memory_budget.unwrap_or_else(default_budget),
                threads: control.model_load_thread_count.into(),
            })
        }
    }
}

/// Returns the name and the config's text for each `[NAME=]SOURCE` on the command line. Such a model
/// has no folder in a repository.
pub fn source_configs(sources: &[String]) -> Result<BTreeMap<Name, String>> {
    let mut models = BTreeMap::new();
    for given in sources {
        let (name, source) = match given.split_once('=') {
            Some((name, source)) if !Path::new(given).exists() => (name.to_owned(), source),
            _ => (despina_llm::default_name(given), given.as_str()),
        };
        let config = despina_core::backend::config_for(source);
        if models.insert(Name::from(&name), config).is_some() {
            return Err(Error::invalid(format!(
                "two models are named {}; write NAME=SOURCE",
                Quoted(&name)
            )));
        }
    }
    Ok(models)
}
