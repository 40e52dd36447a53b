//! `despina install onnxruntime`: takes the library out of the official wheel.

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

/// Each knows the user's index, proxy and certificates.
const INSTALLERS: [&[&str]; 3] = [&["python3", "-m", "pip"], &["uv", "pip"], &["pip"]];

/// Gives the library's path and version. What was there before is replaced only on success.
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
    let (staged, name) = (scratch.path().join("staged"), library.file_name().unwrap_or_default());
    fs::create_dir(&staged)
        .and_then(|()| fs::rename(&library, staged.join(name)))
        .map_err(unwritable)?;
    let providers = ["shared", "cuda", "tensorrt"]
        .map(|name| package.join(format!("capi/libonnxruntime_providers_{name}.so")));
    for extra in providers
        .into_iter()
        .chain(["LICENSE", "ThirdPartyNotices.txt"].map(|file| package.join(file)))
    {
        // Which of these a wheel has depends on its platform.
        let _ = fs::rename(&extra, staged.join(extra.file_name().unwrap_or_default()));
    }
    if target.exists() {
        fs::rename(&target, scratch.path().join("old")).map_err(unwritable)?;
    }
    fs::rename(&staged, &target).map_err(unwritable)?;
    Ok((target.join(name), version))
}

/// Gives the folder that the wheel was unpacked into.
fn download(wheel: &str, scratch: &Path) -> Result<PathBuf> {
    let mut failures = Vec::new();
    for (attempt, words) in INSTALLERS.iter().enumerate() {
        let folder = scratch.join(attempt.to_string());
        let mut command = Command::new(words[0]);
        command
            .args(&words[1..])
            .args(["install", "--no-deps", "--only-binary", ":all:", "--target"])
            .arg(&folder);
        let why = match command.arg(wheel).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => return Ok(folder),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        failures.push(format!("  {}: {why}", words.join(" ")));
    }
    Err(Error::unavailable(format!(
        "cannot fetch the {wheel} wheel; install pip or uv, or set ORT_DYLIB_PATH to a library that you have\n{}",
        failures.join("\n")
    )))
}
