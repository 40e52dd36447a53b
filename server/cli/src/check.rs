//! `despina check`: reports whether models would load, without serving them.

use std::path::{self, Path, PathBuf};

use clap::Args;
use despina_core::{
    config::{self, ConfigDraft, Finding, Severity},
    repository::{Loader, has_versions, is_model_folder, model_folders},
    scheduler::QueueLimits,
};
use despina_telemetry::log;
use despina_tensor::{Error, Result};

use crate::{
    loading::{LoadFlags, available_threads},
    print_line,
};

#[derive(Args)]
pub struct CheckFlags {
    /// A repository, a model's folder or a config file
    path: PathBuf,

    /// Only parse the config, and print it in protobuf's JSON form
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    loading: LoadFlags,
}

pub fn run(flags: &CheckFlags) -> Result<()> {
    let path = &flags.path;
    if flags.json {
        print_line(format_args!(
            "{:#}",
            config::to_written_json(&ConfigDraft::from_file(path)?.config)
        ));
        return Ok(());
    }
    log::start_blocking(log::default_options())?;
    let retries = 0;
    let on_change = None;
    let python_host = despina_python::RepositoryHandle::default();
    let loader = flags.loading.loader(
        available_threads(),
        QueueLimits::DEFAULT,
        retries,
        on_change,
        python_host,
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
    for (name, findings) in &reports {
        print_report(name, findings);
    }
    let failed = reports.iter().filter(|(_, findings)| !would_load(findings)).count();
    if failed > 0 {
        return Err(Error::invalid(format!("{failed} of {} would not load", reports.len())));
    }
    Ok(())
}

/// Checks a config file. If it sits beside version folders, it is checked against them too.
fn check_file(loader: &Loader, file: &Path) -> Vec<Finding> {
    let folder =
        file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    if file.ends_with("config.pbtxt") && has_versions(folder) {
        loader.check_model(&folder_name(folder), folder)
    } else {
        loader.check_config(file)
    }
}

/// Returns the name that a model in this folder would have.
fn folder_name(folder: &Path) -> String {
    // A link keeps its own name, as it does in a repository. Only a path that ends in `..` is resolved.
    let named = path::absolute(folder)
        .ok()
        .filter(|path| path.file_name().is_some())
        .or_else(|| folder.canonicalize().ok());
    named.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into_owned()
}

fn would_load(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.severity == Severity::Warning)
}

fn print_report(name: &str, findings: &[Finding]) {
    print_line(format_args!("{name}: {}", if would_load(findings) { "ok" } else { "failed" }));
    for finding in findings {
        print_line(format_args!("  {finding}"));
    }
}
