//! Implements `despina install onnxruntime`, which takes the library out of the official wheel and
//! puts it in the user's cache folder.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use despina_core::scratch::Scratch;
use despina_tensor::{Error, Result};

use super::{
    discovery::{cache_folder, library_in},
    library::probe,
};

/// The commands that can fetch a wheel, in the order of trying. They are used because they already
/// know the user's package index, proxy and certificates.
const INSTALLERS: [&[&str]; 3] = [&["python3", "-m", "pip"], &["uv", "pip"], &["pip"]];

/// Installs the library from the wheel of this name, and returns the library's path and version. An
/// earlier installation is replaced only on success.
pub fn install(wheel: &str) -> Result<(PathBuf, String)> {
    let target = cache_folder();
    let cache = target.parent().unwrap_or(&target);
    let unwritable = |error: io::Error| {
        Error::internal(format!("cannot write to {}: {error}; set XDG_CACHE_HOME", cache.display()))
    };
    fs::create_dir_all(cache).map_err(unwritable)?;
    let scratch = Scratch::new_in(cache).map_err(unwritable)?;
    let package = download(wheel, scratch.path())?.join("onnxruntime");

    let library = library_in(&package.join("capi")).ok_or_else(|| {
        Error::unsupported("the wheel for this Python has no shared library; use Python 3.10 or later, or set ORT_DYLIB_PATH")
    })?;
    let version = probe(&library)
        .map_err(|why| Error::unsupported(format!("the wheel's library cannot be used: {why}")))?;

    // The files are gathered in one folder, which then takes the place of the old installation.
    let staged = scratch.path().join("staged");
    let library_name = library.file_name().unwrap_or_default();
    fs::create_dir(&staged).map_err(unwritable)?;
    fs::rename(&library, staged.join(library_name)).map_err(unwritable)?;
    let providers = ["shared", "cuda", "tensorrt"]
        .map(|name| package.join(format!("capi/libonnxruntime_providers_{name}.so")));
    let notices = ["LICENSE", "ThirdPartyNotices.txt"].map(|file| package.join(file));
    for extra in providers.into_iter().chain(notices) {
        // Which of these files a wheel has depends on its platform, so a missing one is no error.
        let _ = fs::rename(&extra, staged.join(extra.file_name().unwrap_or_default()));
    }
    if target.exists() {
        fs::rename(&target, scratch.path().join("old")).map_err(unwritable)?;
    }
    fs::rename(&staged, &target).map_err(unwritable)?;
    Ok((target.join(library_name), version))
}

/// Fetches the wheel with the first installer that works, and returns the folder that it was
/// unpacked into.
fn download(wheel: &str, scratch: &Path) -> Result<PathBuf> {
    let mut failures = Vec::new();
    for (attempt, installer) in INSTALLERS.iter().enumerate() {
        let folder = scratch.join(attempt.to_string());
        let mut command = Command::new(installer[0]);
        command
            .args(&installer[1..])
            .args(["install", "--no-deps", "--only-binary", ":all:", "--target"])
            .arg(&folder);
        let why = match command.arg(wheel).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => return Ok(folder),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        failures.push(format!("  {}: {why}", installer.join(" ")));
    }
    Err(Error::unavailable(format!(
        "cannot fetch the {wheel} wheel; install pip or uv, or set ORT_DYLIB_PATH to a library that you have\n{}",
        failures.join("\n")
    )))
}
