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
    StoredQuantization, StoredTensor, Tensors, WeightFormat, scaled,
    stored_tensor::checked_byte_size,
    weight_file::{FileRange, WeightFile, invalid_file},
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

/// A tensor as a file stores it, which may be only the weights or the scales of a quantised one.
pub(super) struct Entry {
    pub dtype: String,
    pub shape: Vec<usize>,
    /// If the type is one that we read, the size of this range fits the shape.
    pub data: FileRange,
}

pub(super) type Entries = BTreeMap<String, Entry>;

impl Entry {
    pub fn float_format(&self) -> Option<WeightFormat> {
        match self.dtype.as_str() {
            "F32" => Some(WeightFormat::F32),
            "F16" => Some(WeightFormat::F16),
            "BF16" => Some(WeightFormat::BF16),
            _ => None,
        }
    }

    /// Returns whether the type is one in which files store the exponents of powers of two.
    pub fn holds_exponents(&self) -> bool {
        matches!(self.dtype.as_str(), "U8" | "F8_E8M0")
    }

    /// Returns the size of an element, if the type is one that we read.
    fn element_bytes(&self) -> Option<usize> {
        if self.holds_exponents() || self.dtype == "F8_E4M3" {
            return Some(1);
        }
        self.float_format().map(|format| format.storage_unit().byte_size)
    }
}

/// Lists the tensors of a folder, which are in one file or in the shards that an index names.
pub fn open(folder: &Path, quantization: StoredQuantization) -> Result<Tensors> {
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
    // A tensor's scales may be in another shard, so all headers are read first.
    let mut entries = Entries::new();
    for name in names {
        add_entries(&WeightFile::open(&folder.join(name))?, &mut entries)?;
    }
    let mut tensors = Tensors::default();
    let pairs = scaled::take_pairs(&mut entries, quantization);
    let floats = entries.into_iter().map(|(name, entry)| {
        let tensor = float_tensor(&name, entry);
        (name, tensor)
    });
    for (name, tensor) in floats.chain(pairs) {
        match tensor {
            Ok(tensor) => tensors.insert(name, tensor),
            Err(error) => tensors.insert_unreadable(name, error),
        }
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

fn add_entries(file: &Arc<WeightFile>, entries: &mut Entries) -> Result<()> {
    let header = read_header(file)?;
    let data_start = 8 + header.len() as u64;
    let unreadable = |error| file.damaged(format!("its header is not valid: {error}"));
    let mut infos: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(&header).map_err(unreadable)?;
    // Older encoders saved these counters, which are not weights.
    let is_counter =
        |name: &str| name.ends_with(".position_ids") || name.ends_with(".token_type_ids");
    infos.retain(|name, _| name != "__metadata__" && !is_counter(name));
    for (name, info) in infos {
        let TensorInfo { dtype, shape, data_offsets: [start, end] } =
            TensorInfo::deserialize(info).map_err(unreadable)?;
        let byte_size = end.saturating_sub(start) as usize;
        let data = file.range(&name, start.saturating_add(data_start), byte_size)?;
        let entry = Entry { dtype, shape, data };
        let shape = &entry.shape;
        let is_wrong =
            |element_bytes| checked_byte_size(shape, 1, element_bytes) != Some(byte_size);
        if entry.element_bytes().is_some_and(is_wrong) {
            let quoted = Quoted(&name);
            return Err(file.damaged(format!("{quoted} of shape {shape:?} has the wrong size")));
        }
        entries.insert(name, entry);
    }
    Ok(())
}

fn float_tensor(name: &str, entry: Entry) -> Result<StoredTensor> {
    let Some(format) = entry.float_format() else {
        let problem = format!(
            "{} is {}; the types that work are F32, F16 and BF16, and a language model's FP8 or \
             MXFP4 if config.json has their 'quantization_config'",
            Quoted(name),
            Quoted(&entry.dtype)
        );
        return Err(invalid_file(entry.data.path(), problem));
    };
    Ok(StoredTensor::new(entry.data, entry.shape, format))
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
