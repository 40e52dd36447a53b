//! Reads the header of a GGUF file. A file has typed metadata, a table of tensors, and then the
//! tensors themselves.

use std::{
    io::{self, BufReader, Read, Take},
    path::Path,
    sync::Arc,
};

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

use super::{
    Metadata, StoredTensor, Tensors, WeightFormat,
    gguf_parts::Part,
    stored_tensor::checked_byte_size,
    weight_file::{WeightFile, invalid_file},
};

const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The limit on the elements of all arrays together. The largest vocabularies take about a million.
const MAX_ELEMENTS: u64 = 8 << 20;
/// The limit on the number of keys, and on the number of tensors.
pub(super) const MAX_ENTRIES: u64 = 65_536;
/// The limit on how deeply arrays may be nested.
const MAX_DEPTH: usize = 4;

/// The types that we lack, by GGUF's numbers.
const UNSUPPORTED_FORMATS: [(u32, &str); 13] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

/// The header of any GGUF file, whether or not we support its architecture and its formats.
pub struct GgufHeader {
    pub metadata: Metadata,
    file: Arc<WeightFile>,
    tensor_infos: Vec<TensorInfo>,
    byte_size: u64,
}

/// What the header says about one tensor.
struct TensorInfo {
    name: String,
    dims: Vec<usize>,
    gguf_type: u32,
    /// Where the tensor starts, counted from the aligned end of the header.
    offset: u64,
}

impl Metadata {
    /// Reads the metadata of any GGUF file, whether or not the native engine can run it.
    pub fn read_gguf(path: &Path) -> Result<Self> {
        Ok(GgufHeader::read(path)?.metadata)
    }
}

impl GgufHeader {
    /// Reads the header of a whole file, or of the first part of a split one.
    pub fn read(path: &Path) -> Result<Self> {
        let header = Self::read_any_part(path)?;
        header.part()?.require_first(path)?;
        Ok(header)
    }

    fn read_any_part(path: &Path) -> Result<Self> {
        let file = WeightFile::open(path)?;
        let input = BufReader::new(&file.file).take(MAX_HEADER_BYTES);
        let mut reader = HeaderReader { input, elements_left: MAX_ELEMENTS };
        let magic = reader.bytes();
        match (magic.as_ref(), reader.u32()) {
            (Ok(b"GGUF"), Ok(2 | 3)) => {}
            (Ok(b"GGUF"), Ok(version)) => {
                let problem = format!("GGUF version {version} is not supported; 2 and 3 are");
                return Err(invalid_file(path, problem));
            }
            _ => {
                let problem = "it is not a GGUF file; give one, or a model's folder";
                return Err(invalid_file(path, problem));
            }
        }
        let (metadata, tensor_infos) = reader.tables().map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => file.damaged("it is cut off inside its header"),
            _ => file.damaged(error),
        })?;
        let byte_size = MAX_HEADER_BYTES - reader.input.limit();
        Ok(Self { metadata, file, tensor_infos, byte_size })
    }

    /// Lists the tensors of the file and of its other parts. It refuses a format that we lack.
    pub fn tensors(&self) -> Result<Tensors> {
        let mut tensors = Tensors::default();
        self.add_tensors(&mut tensors)?;
        let first = self.part()?;
        if first.count <= 1 {
            return Ok(tensors);
        }
        let mut tensor_count = self.tensor_infos.len();
        for (index, path) in first.later_paths(&self.file.path)? {
            let header = Self::read_any_part(&path)?;
            tensor_count += header.tensor_infos.len();
            if header.part()? != (Part { index, ..first }) || tensor_count > first.all_tensors {
                return Err(first.foreign(index, &path));
            }
            header.add_tensors(&mut tensors)?;
        }
        if tensor_count != first.all_tensors {
            let problem = format!(
                "its parts hold {tensor_count} tensors and not {}; download all of them again",
                first.all_tensors
            );
            return Err(invalid_file(&self.file.path, problem));
        }
        Ok(tensors)
    }

    fn part(&self) -> Result<Part> {
        Part::read(&self.metadata).map_err(|error| error.context(self.file.path.display()))
    }

    fn add_tensors(&self, tensors: &mut Tensors) -> Result<()> {
        let file = &self.file;
        let in_file = |error: Error| error.context(file.path.display());
        let alignment: u32 = self.metadata.get("general.alignment").map_err(in_file)?.unwrap_or(32);
        let data_start = self.byte_size.next_multiple_of(alignment.max(1).into());
        for info in &self.tensor_infos {
            let TensorInfo { name, dims, .. } = info;
            let format = info.format().map_err(in_file)?;
            let unit = format.storage_unit();
            let Some(byte_size) = checked_byte_size(dims, unit.weights, unit.byte_size) else {
                return Err(file.damaged(format!("{} has shape {dims:?}", Quoted(name))));
            };
            if tensors.contains(name) {
                return Err(file.damaged(format!("it holds a second {}", Quoted(name))));
            }
            let data = file.range(name, data_start.saturating_add(info.offset), byte_size)?;
            tensors.insert(name.clone(), StoredTensor::new(data, dims.clone(), format));
        }
        Ok(())
    }
}

impl TensorInfo {
    fn format(&self) -> Result<WeightFormat> {
        let number = self.gguf_type;
        let supported = WeightFormat::ALL.into_iter().filter(|format| format.gguf_type().is_some());
        if let Some(format) = supported.clone().find(|format| format.gguf_type() == Some(number)) {
            return Ok(format);
        }
        let known = UNSUPPORTED_FORMATS.iter().find(|(known, _)| *known == number);
        let format = known.map_or(format!("of type {number}"), |(_, name)| (*name).to_owned());
        let supported: Vec<_> = supported.map(|format| format!("{format:?}")).collect();
        Err(Error::unsupported(format!("{} is {format}", Quoted(&self.name)))
            .with_advice(format_args!("the types that work are {}", supported.join(", "))))
    }
}

/// Parses a header. It allocates nothing for a length in the file until it has read the bytes that
/// the length counts.
struct HeaderReader<R> {
    input: Take<R>,
    elements_left: u64,
}

impl<R: Read> HeaderReader<R> {
    /// Reads what follows the version: the metadata, and the table of tensors.
    fn tables(&mut self) -> io::Result<(Metadata, Vec<TensorInfo>)> {
        let tensor_count = self.u64_up_to(MAX_ENTRIES)?;
        let key_count = self.u64_up_to(MAX_ENTRIES)?;
        let mut values = Vec::new();
        for _ in 0..key_count {
            let key = self.string()?;
            let value_type = self.u32()?;
            values.push((key, self.value(value_type, 0)?));
        }
        let infos = (0..tensor_count).map(|_| self.tensor_info()).collect::<io::Result<_>>()?;
        Ok((Metadata::new(values), infos))
    }

    fn tensor_info(&mut self) -> io::Result<TensorInfo> {
        let name = self.string()?;
        let rank = self.u32()?;
        if rank > 4 {
            return Err(io::Error::other(format!("{} has {rank} dimensions", Quoted(&name))));
        }
        let mut dims = Vec::new();
        for _ in 0..rank {
            dims.push(self.u64_up_to(u32::MAX.into())? as usize);
        }
        // GGUF lists the innermost dimension first.
        dims.reverse();
        Ok(TensorInfo { name, dims, gguf_type: self.u32()?, offset: self.u64_up_to(u64::MAX)? })
    }

    /// Reads a value that lies inside `depth` arrays.
    fn value(&mut self, value_type: u32, depth: usize) -> io::Result<Value> {
        Ok(match value_type {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            // A JSON value cannot be infinite, so an infinite float is clamped.
            6 => f32::from_le_bytes(self.bytes()?).clamp(f32::MIN, f32::MAX).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            9 if depth < MAX_DEPTH => {
                let element_type = self.u32()?;
                let count = self.u64_up_to(self.elements_left)?;
                self.elements_left -= count;
                (0..count)
                    .map(|_| self.value(element_type, depth + 1))
                    .collect::<io::Result<_>>()?
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => {
                let problem = format!("its metadata has a value of type {value_type}");
                return Err(io::Error::other(problem));
            }
        })
    }

    fn string(&mut self) -> io::Result<String> {
        let length = self.u64_up_to(MAX_HEADER_BYTES)?;
        let mut bytes = Vec::new();
        if (&mut self.input).take(length).read_to_end(&mut bytes)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn u64_up_to(&mut self, limit: u64) -> io::Result<u64> {
        let number = u64::from_le_bytes(self.bytes()?);
        if number > limit {
            return Err(io::Error::other(format!("its header has a length of {number}")));
        }
        Ok(number)
    }

    fn u32(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
