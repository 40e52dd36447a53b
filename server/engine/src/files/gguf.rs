//! A GGUF file is typed metadata, a table of tensors, and the tensors.

use std::{
    io::{self, BufReader, Read, Take},
    path::Path,
};

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

use super::{Metadata, Source, Stored, Tensors, at};
use crate::weights::Format;

const MAX_HEADER_BYTES: u64 = 256 << 20;
/// Of all arrays together. The largest vocabularies take about a million.
const MAX_ELEMENTS: u64 = 8 << 20;
const MAX_ENTRIES: u64 = 65_536;

/// Formats that people download and that we lack, by GGUF's numbers.
const UNSUPPORTED: [(u32, &str); 14] = [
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

impl Metadata {
    /// Of any GGUF file, whether or not this engine can run it.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(header(&*Source::open(path)?)?.0)
    }
}

struct Entry {
    name: String,
    dims: Vec<usize>,
    format: u32,
    offset: u64,
}

/// Also gives where it ends.
fn header(source: &Source) -> Result<(Metadata, Vec<Entry>, u64)> {
    let path = &source.path;
    let input = BufReader::new(&source.file).take(MAX_HEADER_BYTES);
    let mut reader = Reader { input, elements_left: MAX_ELEMENTS };
    match (reader.bytes().as_ref(), reader.bytes().map(u32::from_le_bytes)) {
        (Ok(b"GGUF"), Ok(2 | 3)) => {}
        (Ok(b"GGUF"), Ok(version)) => {
            return Err(at(path, format!("GGUF version {version} is not supported; 2 and 3 are")));
        }
        _ => return Err(at(path, "it is not a GGUF file; give one, or a model's folder")),
    }
    let (metadata, entries) = reader.header().map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => source.damaged("it is cut off inside its header"),
        _ => source.damaged(error),
    })?;
    Ok((metadata, entries, MAX_HEADER_BYTES - reader.input.limit()))
}

pub fn open(path: &Path) -> Result<(Metadata, Tensors)> {
    let source = Source::open(path)?;
    let (metadata, entries, end) = header(&source)?;
    let in_file = |error: Error| error.context(path.display());
    // Before the formats, since an architecture that we lack is the more useful thing to hear.
    crate::architectures::of_gguf(&metadata).map_err(in_file)?;
    if metadata.get::<u64>("split.count").map_err(in_file)?.is_some_and(|count| count > 1) {
        let problem = "it is one part of a model; join them with llama-gguf-split --merge";
        return Err(in_file(Error::unsupported(problem)));
    }
    let alignment = metadata.get::<u32>("general.alignment").map_err(in_file)?.unwrap_or(32);
    let start = end.next_multiple_of(alignment.max(1).into());
    let mut tensors = Tensors::default();
    for Entry { name, dims, format, offset } in entries {
        let Some(&(_, format)) = Format::ALL.iter().find(|known| known.0 == format) else {
            let known = UNSUPPORTED.iter().find(|known| known.0 == format);
            let format = known.map_or(format!("of type {format}"), |known| known.1.to_owned());
            let supported = Format::ALL.map(|(_, format)| format!("{format:?}")).join(", ");
            let name = Quoted(&name);
            let problem = format!("{name} is {format}; the types that work are {supported}");
            return Err(in_file(Error::unsupported(problem)));
        };
        let offset = start.saturating_add(offset);
        tensors.insert(name, Stored::new(&source, offset, dims, format))?;
    }
    Ok((metadata, tensors))
}

/// No length in the file is trusted with memory before the bytes that it counts have been read.
struct Reader<R> {
    input: Take<R>,
    elements_left: u64,
}

impl<R: Read> Reader<R> {
    fn header(&mut self) -> io::Result<(Metadata, Vec<Entry>)> {
        let (tensors, keys) = (self.count(MAX_ENTRIES)?, self.count(MAX_ENTRIES)?);
        let mut metadata = Vec::new();
        for _ in 0..keys {
            let (key, kind) = (self.text()?, self.word()?);
            metadata.push((key, self.value(kind, 0)?));
        }
        let entries = (0..tensors).map(|_| self.entry()).collect::<io::Result<_>>()?;
        Ok((Metadata::new(metadata), entries))
    }

    fn entry(&mut self) -> io::Result<Entry> {
        let (name, rank) = (self.text()?, self.word()?);
        if rank > 4 {
            return Err(io::Error::other(format!("{} has {rank} dimensions", Quoted(&name))));
        }
        let dims = (0..rank).map(|_| Ok(self.count(u32::MAX.into())? as usize));
        let mut dims = dims.collect::<io::Result<Vec<_>>>()?;
        dims.reverse();
        Ok(Entry { name, dims, format: self.word()?, offset: self.count(u64::MAX)? })
    }

    fn value(&mut self, kind: u32, depth: usize) -> io::Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => f32::from_le_bytes(self.bytes()?).clamp(f32::MIN, f32::MAX).into(),
            7 => (self.bytes()? != [0]).into(),
            8 => self.text()?.into(),
            9 if depth < 4 => {
                let (kind, count) = (self.word()?, self.count(self.elements_left)?);
                self.elements_left -= count;
                (0..count).map(|_| self.value(kind, depth + 1)).collect::<io::Result<_>>()?
            }
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => f64::from_le_bytes(self.bytes()?).into(),
            _ => return Err(io::Error::other(format!("its metadata has a value of type {kind}"))),
        })
    }

    fn text(&mut self) -> io::Result<String> {
        let (length, mut bytes) = (self.count(MAX_HEADER_BYTES)?, Vec::new());
        if (&mut self.input).take(length).read_to_end(&mut bytes)? < length as usize {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn count(&mut self, limit: u64) -> io::Result<u64> {
        match u64::from_le_bytes(self.bytes()?) {
            count if count <= limit => Ok(count),
            count => Err(io::Error::other(format!("its header has a length of {count}"))),
        }
    }

    fn word(&mut self) -> io::Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.input.read_exact(&mut bytes).map(|()| bytes)
    }
}
