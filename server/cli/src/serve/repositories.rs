//! From the flags to where models come from, and when they load.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use despina_core::{
    Name,
    repository::{ControlMode, Root},
};
use despina_store::Store;
use despina_tensor::{Error, Quoted, Result};
use tokio::runtime::Handle;

use super::{
    Flags,
    flags::{ControlFlags, Mode},
    workers,
};

pub fn roots(flags: &Flags) -> Result<Vec<Root>> {
    let mut roots = Vec::new();
    let mut runtime = None::<Handle>;
    for root in &flags.model_repository {
        let Some(url) = root.to_str().filter(|root| despina_store::is_url(root)) else {
            roots.push(Root::Folder(root.clone()));
            continue;
        };
        let runtime = match &runtime {
            Some(runtime) => runtime,
            None => runtime.insert(workers::start_thread("storage".to_owned())?),
        };
        let is_on_demand = flags.control.model_control_mode == Mode::OnDemand;
        roots.push(Root::Bucket(Arc::new(Store::open(url, runtime.clone(), is_on_demand)?)));
    }
    Ok(roots)
}

pub fn mode(control: &ControlFlags) -> Result<ControlMode> {
    let problem = match control.model_control_mode {
        Mode::OnDemand => {
            let usual = || despina_base::memory::machine_bytes() / 2;
            let budget_bytes = control.model_memory_budget.unwrap_or_else(usual);
            let threads = control.model_load_thread_count.into();
            return Ok(ControlMode::OnDemand { budget_bytes, threads });
        }
        _ if control.model_memory_budget.is_some() => {
            "--model-memory-budget needs --model-control-mode=on-demand"
        }
        Mode::Explicit => return Ok(ControlMode::Explicit),
        _ if !control.load_model.is_empty() => {
            "--load-model needs --model-control-mode=explicit or on-demand"
        }
        Mode::Poll if control.repository_poll_secs == 0 => {
            "poll mode needs --repository-poll-secs of 1 or more"
        }
        Mode::Poll => return Ok(ControlMode::Poll),
        Mode::None => return Ok(ControlMode::None),
    };
    Err(Error::invalid(problem))
}

/// A config for each `[NAME=]SOURCE`.
pub fn loose_models(sources: &[String]) -> Result<BTreeMap<Name, String>> {
    let mut models = BTreeMap::new();
    for given in sources {
        let (name, source) = match given.split_once('=') {
            Some((name, source)) if !Path::new(given).exists() => (name.to_owned(), source),
            _ => (despina_llm::default_name(given), given.as_str()),
        };
        if models.insert(Name::from(&name), despina_core::backend::config_for(source)).is_some() {
            return Err(Error::invalid(format!(
                "two models are named {}; write NAME=SOURCE",
                Quoted(&name)
            )));
        }
    }
    Ok(models)
}
