//! Checks a GGUF model on the hub by its headers, before its weights are downloaded.
//!
//! Each part's header is copied into a sparse file of the part's length. The usual checks then run
//! on those files, in which the tensors read as zeros.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use despina_core::scratch::Scratch;
use despina_hub::Repo;
use despina_models::{Checkpoint, Metadata};
use despina_tensor::{Error, ErrorKind, Result};

use super::{ModelFiles, memory};
use crate::{language, settings::Settings};

/// The size of the first request. Each later one doubles what has been read.
const FIRST_READ_BYTES: u64 = 64 << 10;
/// A longer header is checked only after the download. Gemma 4's, which is among the longest, has
/// 16 MB.
const MAX_HEADER_BYTES: u64 = 64 << 20;
/// How much is read of each part after the first. Its header only lists its tensors, and this is
/// enough for thousands of them.
const LATER_PART_BYTES: u64 = 256 << 10;

/// A sparse file that has the name, the header and the length of a file on the hub.
struct HeaderCopy {
    path: PathBuf,
    metadata: Metadata,
    file_size: u64,
}

/// Refuses a model that the native engine cannot run, or that cannot fit in memory. If the headers
/// cannot be had, the model is left to be checked after its download.
pub fn check(repo: &Repo<'_>, parts: &[String], settings: &Settings) -> Result<()> {
    let Ok(folder) = Scratch::new() else { return Ok(()) };
    let Some((first_name, later_names)) = parts.split_first() else { return Ok(()) };
    let Some(first_part) = copy_first_part(repo, first_name, folder.path()) else { return Ok(()) };
    let total_size = later_names.iter().try_fold(first_part.file_size, |sum, name| {
        sum.checked_add(copy_later_part(repo, name, folder.path())?)
    });
    let Some(total_size) = total_size else { return Ok(()) };

    check_copies(&first_part, total_size, settings).map_err(|error| {
        // The temporary folder would mean nothing to the user.
        let message = error.message().replace(&format!("{}/", folder.path().display()), "");
        Error::new(error.kind(), message)
    })
}

/// Checks the model that begins with `first_part`, and whose files have `total_size` bytes.
fn check_copies(first_part: &HeaderCopy, total_size: u64, settings: &Settings) -> Result<()> {
    let checkpoint = match Checkpoint::open(&first_part.path) {
        Ok(checkpoint) => Some(checkpoint),
        Err(error) if error.kind() == ErrorKind::Unsupported => {
            return Err(error.with_advice("engine 'llama-cpp' may run it, in a build that has it"));
        }
        // A few small tensors hold settings, such as RoPE's factors. Zeros there are invalid though
        // the real file is not, so this error proves nothing.
        Err(_) => None,
    };
    match &checkpoint {
        Some(checkpoint) => {
            memory::check_loaded_part(checkpoint.estimated_bytes(settings.quantize), 0, settings)?
        }
        None if settings.quantize.is_none() => {
            memory::check_gguf_files(total_size as usize, settings)?
        }
        None => {}
    }
    if settings.tokenizer.is_none() {
        let files = ModelFiles {
            weights: first_part.path.clone(),
            tokenizer_folder: None,
            chat_template: None,
            aliases: Vec::new(),
        };
        language::read(&files, settings, Some(&first_part.metadata), None)?;
    }
    if let Some(checkpoint) = checkpoint {
        checkpoint.resolve()?;
    }
    Ok(())
}

/// Copies the header of the hub's file `name` into `folder`. Returns `None` if that fails.
fn copy_first_part(repo: &Repo<'_>, name: &str, folder: &Path) -> Option<HeaderCopy> {
    let path = folder.join(Path::new(name).file_name()?);
    let mut file = File::create(&path).ok()?;
    let mut range = 0..FIRST_READ_BYTES;
    while range.end <= MAX_HEADER_BYTES {
        let excerpt = repo.read_range(name, range.clone())?;
        file.write_all(&excerpt.bytes).ok()?;
        // A header does not state its length, so it is known to be whole only once it parses.
        if let Ok(metadata) = Metadata::read_gguf(&path) {
            file.set_len(excerpt.file_size).ok()?;
            return Some(HeaderCopy { path, metadata, file_size: excerpt.file_size });
        }
        if range.end >= excerpt.file_size {
            break;
        }
        range = range.end..range.end * 2;
    }
    None
}

/// Copies the start of the hub's file `name` into `folder`, and returns the file's size.
fn copy_later_part(repo: &Repo<'_>, name: &str, folder: &Path) -> Option<u64> {
    let excerpt = repo.read_range(name, 0..LATER_PART_BYTES)?;
    let mut file = File::create(folder.join(Path::new(name).file_name()?)).ok()?;
    file.write_all(&excerpt.bytes).ok()?;
    file.set_len(excerpt.file_size).ok()?;
    Some(excerpt.file_size)
}
