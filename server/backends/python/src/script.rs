//! Finds the code that defines a model's `TritonPythonModel` class.

use std::path::{Path, PathBuf};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use crate::options::PythonOptions;

pub const DEFAULT_SCRIPT: &str = "model.py";
/// The Python package that the built-in `pytorch` backend needs.
pub const TORCH_PACKAGE: &str = "torch";

/// A model's own file, a file in `--backend-directory`, or a module in `python/despina_backends`.
pub struct Script {
    /// The path of a file, or the name of a built-in module.
    pub location: String,
    /// The Python package that a built-in module needs. It is empty for a file.
    pub package: &'static str,
}

impl Script {
    /// Finds the script for a model of the backend `backend_name`. `built_in_package` is the package
    /// that this backend's built-in module needs, or empty if the backend has no such module.
    pub fn find(
        backend_name: &str,
        built_in_package: &'static str,
        backend_directory: Option<&Path>,
        config: &ModelConfig,
        version_folder: &Path,
    ) -> Result<Self> {
        let model_file = |name: &str| {
            let advice = "put the model there, or name it with default_model_filename";
            require_file(version_folder.join(name), advice)
        };
        if backend_name == PythonOptions::BACKEND {
            if !config.default_model_filename.ends_with(".py") {
                return Err(Error::invalid(
                    "a Python model's default_model_filename must end in .py",
                ));
            }
            return model_file(&config.default_model_filename).map(Self::from_file);
        }

        let runtime = Some(config.runtime.as_str()).filter(|runtime| runtime.ends_with(".py"));
        let backend_folder = backend_directory
            .and_then(|directory| std::path::absolute(directory.join(backend_name)).ok());
        if let Some(folder) = backend_folder {
            let file = folder.join(runtime.unwrap_or(DEFAULT_SCRIPT));
            // Beside a library, Triton runs the script only for a config that asks for it.
            let has_library = folder.join(format!("libtriton_{backend_name}.so")).exists();
            let overrides_built_in = file.is_file() && (runtime.is_some() || !has_library);
            if built_in_package.is_empty() || overrides_built_in {
                let advice = "correct 'runtime' or --backend-directory";
                return require_file(file, advice).map(Self::from_file);
            }
        }

        let is_pytorch = built_in_package == TORCH_PACKAGE;
        if is_pytorch && runtime.is_some() {
            return Err(Error::invalid(format!(
                "runtime '{}' is not in --backend-directory; remove 'runtime' to use the built-in backend",
                config.runtime
            )));
        }
        model_file(if is_pytorch { &config.default_model_filename } else { "model.json" })?;
        Ok(Self { location: format!("despina_backends.{backend_name}"), package: built_in_package })
    }

    fn from_file(file: PathBuf) -> Self {
        Self { location: file.to_string_lossy().into_owned(), package: "" }
    }

    pub fn is_file(&self) -> bool {
        self.package.is_empty()
    }

    pub fn is_built_in_pytorch(&self) -> bool {
        self.package == TORCH_PACKAGE
    }
}

fn require_file(file: PathBuf, advice: &str) -> Result<PathBuf> {
    if !file.is_file() {
        return Err(Error::invalid(format!("{} does not exist; {advice}", file.display())));
    }
    Ok(file)
}
