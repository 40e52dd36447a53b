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
    weight_file::{WeightFile, invalid_file},
};

const MAX_HEADER_BYTES: u64 = 256 << 20;
/// The limit on the elements of all arrays together. The largest vocabularies take about a million.
const MAX_ELEMENTS: u64 = 8 << 20;
/// The limit on the number of keys, and on the number of tensors.
const MAX_ENTRIES: u64 = 65_536;
/// The limit on how deeply arrays may be nested.
const MAX_DEPTH: usize = 4;

/// Formats that people download and that we lack, by GGUF's numbers.
const UNSUPPORTED_FORMATS: [(u32, &str); 14] = [
    (10, "Q2_K"),
    (11, "Q3_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (39, "MXFP4"),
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
    pub fn read(path: &Path) -> Result<Self> {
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

    /// Lists the file's tensors. It refuses a format that we lack, and one part of a split model.
    pub fn tensors(&self) -> Result<Tensors> {
        let in_file = |error: Error| error.context(self.file.path.display());
        let parts: Option<u64> = self.metadata.get("split.count").map_err(in_file)?;
        if parts.is_some_and(|count| count > 1) {
            let error = Error::unsupported("it is one part of a model");
            return Err(in_file(error.with_advice("join them with llama-gguf-split --merge")));
        }
        let alignment: u32 = self.metadata.get("general.alignment").map_err(in_file)?.unwrap_or(32);
        let data_start = self.byte_size.next_multiple_of(alignment.max(1).into());
        let mut tensors = Tensors::default();
        for info in &self.tensor_infos {
            let format = info.format().map_err(in_file)?;
            let offset = data_start.saturating_add(info.offset);
            let tensor = StoredTensor::new(&self.file, offset, info.dims.clone(), format);
            tensors.insert(info.name.clone(), tensor)?;
        }
        Ok(tensors)
    }
}

impl TensorInfo {
    fn format(&self) -> Result<WeightFormat> {
        let number = self.gguf_type;
        if let Some(&format) = WeightFormat::ALL.iter().find(|format| format.gguf_type() == number)
        {
            return Ok(format);
        }
        let known = UNSUPPORTED_FORMATS.iter().find(|(known, _)| *known == number);
        let format = known.map_or(format!("of type {number}"), |(_, name)| (*name).to_owned());
        let supported = WeightFormat::ALL.map(|format| format!("{format:?}")).join(", ");
        Err(Error::unsupported(format!("{} is {format}", Quoted(&self.name)))
            .with_advice(format_args!("the types that work are {supported}")))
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
