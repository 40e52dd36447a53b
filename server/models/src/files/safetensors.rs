//! Reads the headers of safetensors files. A file has the length of a JSON header in eight bytes,
//! that header, and then the tensors.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use despina_base::text_file;
use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use super::{
    StoredQuantization, StoredTensor, Tensors, WeightFormat,
    weight_file::{WeightFile, invalid_file},
};

/// The format's own limit on a header.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// What the header says about one tensor.
#[derive(Deserialize)]
struct TensorInfo {
    dtype: String,
    shape: Vec<usize>,
    /// Where the tensor starts and ends, counted from the end of the header.
    data_offsets: [u64; 2],
}

/// Lists the tensors of a folder, which are in one file or in the shards that an index names.
pub fn open(folder: &Path, _quantization: StoredQuantization) -> Result<Tensors> {
    const SINGLE_FILE: &str = "model.safetensors";
    let index = folder.join("model.safetensors.index.json");
    let names = if folder.join(SINGLE_FILE).exists() {
        BTreeSet::from([SINGLE_FILE.to_owned()])
    } else if index.exists() {
        shard_names(&text_file::read(&index)?).map_err(|error| error.context(index.display()))?
    } else {
        let problem = "there is no model.safetensors or model.safetensors.index.json; \
                       save the model with save_pretrained, or give a GGUF file";
        return Err(invalid_file(folder, problem));
    };
    let mut tensors = Tensors::default();
    for name in names {
        add_tensors(&WeightFile::open(&folder.join(name))?, &mut tensors)?;
    }
    Ok(tensors)
}

/// Returns the files that the text of a `model.safetensors.index.json` lists.
pub fn shard_names(index: &[u8]) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct ShardIndex {
        weight_map: BTreeMap<String, String>,
    }
    let index: ShardIndex =
        serde_json::from_slice(index).map_err(|error| Error::invalid(error.to_string()))?;
    let names: BTreeSet<_> = index.weight_map.into_values().collect();
    if let Some(name) = names.iter().find(|name| name.contains('/')) {
        return Err(Error::invalid(format!("shard {} is in another folder", Quoted(name))));
    }
    Ok(names)
}

fn add_tensors(file: &Arc<WeightFile>, tensors: &mut Tensors) -> Result<()> {
    let header = read_header(file)?;
    let data_start = 8 + header.len() as u64;
    let unreadable = |error| file.damaged(format!("its header is not valid: {error}"));
    let mut entries: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(unreadable)?;
    // Older encoders saved these counters, which are not weights.
    let is_counter =
        |name: &str| name.ends_with(".position_ids") || name.ends_with(".token_type_ids");
    entries.retain(|name, _| name != "__metadata__" && !is_counter(name));
    for (name, entry) in entries {
        let TensorInfo { dtype, shape, data_offsets: [start, end] } =
            TensorInfo::deserialize(entry).map_err(unreadable)?;
        let quoted = Quoted(&name);
        let format = match dtype.as_str() {
            "F32" => WeightFormat::F32,
            "F16" => WeightFormat::F16,
            "BF16" => WeightFormat::BF16,
            _ => {
                let dtype = Quoted(&dtype);
                let problem =
                    format!("{quoted} is {dtype}; the types that work are F32, F16 and BF16");
                tensors.insert_unreadable(name, invalid_file(&file.path, problem));
                continue;
            }
        };
        let weight_bytes = format.storage_unit().byte_size as u64;
        let byte_size =
            shape.iter().try_fold(weight_bytes, |size, &dim| size.checked_mul(dim as u64));
        if byte_size.is_none() || byte_size != end.checked_sub(start) {
            return Err(file.damaged(format!("{quoted} of shape {shape:?} has the wrong size")));
        }
        let offset = start.saturating_add(data_start);
        tensors.insert(name, StoredTensor::new(file, offset, shape, format))?;
    }
    Ok(())
}

/// Returns the text of the JSON header.
fn read_header(file: &WeightFile) -> Result<Vec<u8>> {
    let mut length = [0; 8];
    file.read_at(0, &mut length).map_err(|_| file.damaged("it has no header"))?;
    if &length == b"version " {
        return Err(invalid_file(&file.path, "it is a Git LFS pointer; run git lfs pull"));
    }
    let length = u64::from_le_bytes(length);
    let byte_size = file.byte_size;
    if length > MAX_HEADER_BYTES.min(byte_size - 8) {
        return Err(file.damaged(format!("its header claims {length} of its {byte_size} bytes")));
    }
    let mut header = vec![0; length as usize];
    file.read_at(8, &mut header)?;
    Ok(header)
}
