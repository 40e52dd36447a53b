//! A safetensors file is the length of a JSON header, that header, and the tensors.

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use super::{ReadText, Source, Stored, Tensors, at};
use crate::weights::Format;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

pub fn open(folder: &Path, read_text: ReadText) -> Result<Tensors> {
    let (single, index) = ("model.safetensors", folder.join("model.safetensors.index.json"));
    let names = if folder.join(single).exists() {
        BTreeSet::from([single.to_owned()])
    } else if index.exists() {
        let names = shard_names(&read_text(&index)?);
        names.map_err(|error| error.context(index.display()))?
    } else {
        let problem = "there is no model.safetensors or model.safetensors.index.json; \
                       save the model with save_pretrained, or give a GGUF file";
        return Err(at(folder, problem));
    };
    let mut tensors = Tensors::default();
    for name in names {
        read_header(&Source::open(&folder.join(name))?, &mut tensors)?;
    }
    Ok(tensors)
}

/// The files that a `model.safetensors.index.json` lists.
pub fn shard_names(index: &[u8]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index: Index =
        serde_json::from_slice(index).map_err(|error| Error::invalid(error.to_string()))?;
    let names: BTreeSet<_> = index.weight_map.into_values().collect();
    match names.iter().find(|name| name.contains('/')) {
        Some(name) => Err(Error::invalid(format!("shard {} is in another folder", Quoted(name)))),
        None => Ok(names),
    }
}

fn read_header(source: &Arc<Source>, tensors: &mut Tensors) -> Result<()> {
    let mut length = [0; 8];
    source.file.read_exact_at(&mut length, 0).map_err(|_| source.damaged("it has no header"))?;
    if &length == b"version " {
        return Err(at(&source.path, "it is a Git LFS pointer; run git lfs pull"));
    }
    let length = u64::from_le_bytes(length);
    if length > MAX_HEADER_BYTES.min(source.byte_size - 8) {
        let byte_size = source.byte_size;
        return Err(source.damaged(format!("its header claims {length} of its {byte_size} bytes")));
    }
    let mut header = vec![0; length as usize];
    source.file.read_exact_at(&mut header, 8).map_err(|error| source.damaged(error))?;
    let unreadable = |error| source.damaged(format!("its header is not valid: {error}"));
    let mut entries: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(unreadable)?;
    // Older encoders saved these counters, which are no weights.
    let is_counter =
        |name: &str| name.ends_with(".position_ids") || name.ends_with(".token_type_ids");
    entries.retain(|name, _| name != "__metadata__" && !is_counter(name));
    for (name, entry) in entries {
        let Entry { dtype, shape, data_offsets: [start, end] } =
            Entry::deserialize(entry).map_err(unreadable)?;
        let format = match dtype.as_str() {
            "F32" => Format::F32,
            "F16" => Format::F16,
            "BF16" => Format::BF16,
            _ => {
                let (name, dtype) = (Quoted(&name), Quoted(&dtype));
                let problem =
                    format!("{name} is {dtype}; the types that work are F32, F16 and BF16");
                return Err(at(&source.path, problem));
            }
        };
        let byte_size = (shape.iter())
            .try_fold(format.stored_unit().1 as u64, |size, &dim| size.checked_mul(dim as u64));
        if byte_size.is_none() || byte_size != end.checked_sub(start) {
            let name = Quoted(&name);
            return Err(source.damaged(format!("{name} of shape {shape:?} has the wrong size")));
        }
        let offset = start.saturating_add(8 + length);
        tensors.insert(name, Stored::new(source, offset, shape, format))?;
    }
    Ok(())
}
