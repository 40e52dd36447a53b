//! `despina check`

use std::path::{self, Path, PathBuf};

use clap::Args;
use despina_core::{
    config::{self, Draft, Finding, Severity},
    repository::{Loader, has_versions, is_model_folder, model_folders},
    scheduler::QueueLimits,
};
use despina_telemetry::log;
use despina_tensor::{Error, Result};

use crate::{
    loading::{LoadFlags, available_threads},
    say,
};

#[derive(Args)]
pub struct Flags {
    /// A repository, a model's folder or a config file
    path: PathBuf,

    /// Only parse the config, and print it in protobuf's JSON form
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    loading: LoadFlags,
}

pub fn run(flags: &Flags) -> Result<()> {
    let path = &flags.path;
    if flags.json {
        say(format_args!("{:#}", config::as_written(&Draft::from_file(path)?.config)));
        return Ok(());
    }
    log::start_blocking(log::default_options())?;
    let loader = flags.loading.loader(
        available_threads(),
        QueueLimits::DEFAULT,
        0,
        None,
        Default::default(),
    )?;
    let reports = if !path.is_dir() {
        vec![(path.display().to_string(), check_file(&loader, path))]
    } else if is_model_folder(path) {
        vec![(folder_name(path), loader.check_model(&folder_name(path), path))]
    } else {
        let models = model_folders(path)?.into_iter();
        models
            .map(|(name, folder)| (name.to_string(), loader.check_model(&name, &folder)))
            .collect()
    };
    if reports.is_empty() {
        return Err(Error::invalid(format!(
            "{} holds no model; the layout is REPOSITORY/MODEL/1/model.onnx",
            path.display()
        )));
    }
    let failed = reports.iter().filter(|(name, findings)| !print(name, findings)).count();
    if failed > 0 {
        return Err(Error::invalid(format!("{failed} of {} would not load", reports.len())));
    }
    Ok(())
}

/// A config that sits beside version folders is checked against them.
fn check_file(loader: &Loader, file: &Path) -> Vec<Finding> {
    let folder =
        file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if file.ends_with("config.pbtxt") && has_versions(folder) {
        loader.check_model(&folder_name(folder), folder)
    } else {
        loader.check_config(file)
    }
}

fn folder_name(folder: &Path) -> String {
    // A link keeps its own name, as it does in a repository.
    let named = path::absolute(folder)
        .ok()
        .filter(|path| path.file_name().is_some())
        .or_else(|| folder.canonicalize().ok());
    named.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
}

/// Gives whether the model would load.
fn print(name: &str, findings: &[Finding]) -> bool {
    let passes = findings.iter().all(|finding| finding.severity == Severity::Warning);
    say(format_args!("{name}: {}", if passes { "ok" } else { "failed" }));
    findings.iter().for_each(|finding| say(format_args!("  {finding}")));
    passes
}
