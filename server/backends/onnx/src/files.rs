//! Reads a model's files: the `.onnx` graph, and the "external data" files that may hold its weights.
//!
//! ONNX Runtime maps external data into memory and goes on reading it. If someone then overwrote or
//! truncated such a file, a loaded model would change its answers or crash the server. So no engine
//! is given a path in the repository. ONNX Runtime gets a private copy, [`ModelSnapshot`], and rten
//! gets a graph into which the data has been read.

use std::{
    collections::BTreeSet,
    fmt,
    fs::{self, DirBuilder, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use bytes::Bytes;
use despina_base::text_file;
use despina_core::scratch::Scratch;
use despina_tensor::{Error, Quoted, Result};
use prost::Message;

use crate::{
    graph::schema::{GraphProto, ModelProto, TensorProto, data_type},
    guards::GuardPlan,
};

/// Protobuf's own limit. A larger model keeps its weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;

/// The contents of an `.onnx` file at the moment when it was read.
pub struct ModelFile {
    pub path: PathBuf,
    bytes: Bytes,
    /// The decoded model, except for its main graph, which has been moved to `graph`.
    pub model: ModelProto,
    pub graph: GraphProto,
}

/// A private copy of all that ONNX Runtime reads of a model. It may be dropped as soon as the sessions are open.
pub struct ModelSnapshot {
    /// The bytes of the `.onnx` file, with its guards added.
    pub graph: Bytes,
    /// A temporary folder, if the model has external data. Dropping it deletes the files, which is
    /// safe because ONNX Runtime's mappings outlive the files' names.
    _folder: Option<Scratch>,
    /// The copies of the external data in that folder.
    data_copies: Vec<PathBuf>,
    /// The copy of the graph in that folder, from which ONNX Runtime finds the data.
    graph_copy: Option<PathBuf>,
}

impl ModelFile {
    /// Reads and decodes the graph. External data is not read yet.
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |error| text_file::unreadable(path, &error);
        let not_onnx = |why: &dyn fmt::Display| {
            Error::invalid(format!("{} is not an ONNX model: {why}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
            return Err(not_onnx(
                &"it must be a file of at most 2 GiB; save larger weights as external data",
            ));
        }
        let bytes = Bytes::from(read_consistently(path, |file| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map_err(unreadable)?;
            Ok(bytes)
        })?);
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(not_onnx(&"it is a Git LFS pointer; run git lfs pull"));
        }
        let mut model = ModelProto::decode(bytes.clone()).map_err(|error| {
            not_onnx(&format_args!("{error}; it may be cut off, so copy or export it again"))
        })?;
        let graph = model.graph.take();
        let graph = graph.ok_or_else(|| not_onnx(&"it holds no graph; copy or export it again"))?;
        Ok(Self { path: path.to_owned(), bytes, model, graph })
    }

    /// Returns the paths of the external data as the model states them, relative to its folder.
    fn external_locations(&self) -> BTreeSet<&str> {
        let mut tensors = Vec::new();
        self.graph.collect_tensors(&mut tensors);
        for function in &self.model.functions {
            function.collect_tensors(&mut tensors);
        }
        tensors.into_iter().filter_map(TensorProto::external_location).collect()
    }

    /// Returns the relative paths of external data that stay within the model's folder. Any other path
    /// fails the load later.
    pub fn valid_external_locations(&self) -> impl Iterator<Item = &str> {
        self.external_locations().into_iter().filter(|location| stays_in_folder(location))
    }

    /// Returns the files that hold the external data. A file that is missing fails the load later.
    pub fn external_files(&self) -> impl Iterator<Item = PathBuf> {
        self.valid_external_locations().map(|location| self.path.with_file_name(location))
    }

    /// Returns a hash of the graph as it was read, and of its external data as that is now.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let files =
            self.external_locations().into_iter().map(|location| self.resolve_location(location));
        hash_model(&self.bytes, &files.collect::<Result<Vec<_>>>()?)
    }

    /// Makes the private copy for ONNX Runtime, with `guards` added to its graph.
    pub fn snapshot(&self, guards: Option<&GuardPlan>) -> Result<ModelSnapshot> {
        let locations = self.external_locations();
        let graph = match guards.filter(|guards| !guards.is_empty()) {
            Some(guards) => Bytes::from(guards.apply(&self.bytes).ok_or_else(|| {
                let path = self.path.display();
                Error::invalid(format!("{path} holds a graph in several parts; export it again"))
            })?),
            None => self.bytes.clone(),
        };
        if locations.is_empty() {
            return Ok(ModelSnapshot {
                graph,
                _folder: None,
                data_copies: Vec::new(),
                graph_copy: None,
            });
        }
        let cannot_copy = |error: io::Error| {
            Error::unavailable(format!(
                "cannot copy the model's external data to {}: {error}; set TMPDIR to a folder with room for it",
                std::env::temp_dir().display()
            ))
        };
        let folder = Scratch::new().map_err(cannot_copy)?;
        let graph_copy = folder.path().join(self.path.file_name().unwrap_or_default());
        fs::write(&graph_copy, &graph).map_err(cannot_copy)?;
        let copy_data = |location: &str| {
            let original = self.resolve_location(location)?;
            let copy = folder.path().join(location);
            let parent = copy.parent().unwrap_or(folder.path());
            DirBuilder::new().recursive(true).mode(0o700).create(parent).map_err(cannot_copy)?;
            let mut target = File::create(&copy).map_err(cannot_copy)?;
            read_consistently(&original, |file| io::copy(file, &mut target).map_err(cannot_copy))?;
            Ok(copy)
        };
        let data_copies = locations.into_iter().map(copy_data).collect::<Result<_>>()?;
        Ok(ModelSnapshot {
            graph,
            _folder: Some(folder),
            data_copies,
            graph_copy: Some(graph_copy),
        })
    }

    /// Reads a tensor's external data, if it has any, into the tensor itself.
    pub fn inline_external_data(&self, tensor: &mut TensorProto) -> Result<()> {
        let Some(location) = tensor.external_location() else { return Ok(()) };
        let path = self.resolve_location(location)?;
        let missing = || {
            Error::invalid(format!(
                "{} does not hold all of tensor {}; copy or export the model again",
                path.display(),
                Quoted(&tensor.name)
            ))
        };
        let element_bytes = data_type(tensor.data_type).and_then(|element| element.byte_size());
        let mut byte_size = element_bytes.unwrap_or(0) as u64;
        for &dim in &tensor.dims {
            byte_size = byte_size.checked_mul(dim as u64).ok_or_else(missing)?;
        }
        let offset = match tensor.external_field("offset") {
            Some(offset) => offset.parse().map_err(|_| missing())?,
            None => 0,
        };
        let bytes = read_consistently(&path, |file| {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(offset))
                .and_then(|_| file.take(byte_size).read_to_end(&mut bytes))
                .map_err(|error| text_file::unreadable(&path, &error))?;
            if bytes.len() as u64 == byte_size { Ok(bytes) } else { Err(missing()) }
        })?;
        tensor.raw_data = bytes.into();
        tensor.data_location = 0;
        tensor.external_data.clear();
        Ok(())
    }

    /// Returns the canonical path of a file of external data.
    ///
    /// As in ONNX Runtime, the file must lie in the graph's folder. If the graph is a symbolic link,
    /// it may also lie in the folder of the link's target.
    fn resolve_location(&self, location: &str) -> Result<PathBuf> {
        let outside = || {
            Error::invalid(format!(
                "{} has external data at {}, which is not a file in its folder; put the data beside it",
                self.path.display(),
                Quoted(location)
            ))
        };
        if !stays_in_folder(location) {
            return Err(outside());
        }
        let canonical =
            |path: &Path| path.canonicalize().map_err(|error| text_file::unreadable(path, &error));
        let folder = canonical(&self.path.with_file_name("."))?;
        let file = canonical(&folder.join(location))?;
        let is_inside = file.starts_with(&folder)
            || canonical(&self.path)?.parent().is_some_and(|target| file.starts_with(target));
        if is_inside && file.is_file() { Ok(file) } else { Err(outside()) }
    }
}

impl ModelSnapshot {
    /// Returns the path to load the graph from, or `None` if the model has no external data and can be
    /// loaded from memory.
    pub fn graph_path(&self) -> Option<&Path> {
        self.graph_copy.as_deref()
    }

    /// Returns the size of the graph and its external data together.
    pub fn byte_size(&self) -> u64 {
        let sizes = self.data_copies.iter().filter_map(|copy| Some(copy.metadata().ok()?.len()));
        self.graph.len() as u64 + sizes.sum::<u64>()
    }

    /// Returns a hash that is equal for two snapshots only if they hold the same model.
    pub fn digest(&self) -> Result<blake3::Hash> {
        hash_model(&self.graph, &self.data_copies)
    }
}

fn hash_model(graph: &[u8], external_files: &[PathBuf]) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(graph);
    for path in external_files {
        let content = read_consistently(path, |file| {
            let mut content = blake3::Hasher::new();
            content.update_reader(file).map_err(|error| text_file::unreadable(path, &error))?;
            Ok(content.finalize())
        })?;
        hasher.update(content.as_bytes());
    }
    Ok(hasher.finalize())
}

/// Estimates the size of a model without reading it, as the size of its graph and of the files beside
/// it that may hold its weights. Files that are plainly other models are left out.
pub fn estimate_stored_bytes(graph_path: &Path) -> usize {
    const MODEL_EXTENSIONS: [&str; 8] =
        ["onnx", "safetensors", "pt", "pth", "h5", "msgpack", "gguf", "plan"];
    let is_model = |path: &Path| {
        let extension = path.extension().unwrap_or_default();
        path.ends_with("pytorch_model.bin")
            || MODEL_EXTENSIONS.iter().any(|known| extension == *known)
    };
    let Some(Ok(entries)) = graph_path.parent().map(Path::read_dir) else { return 0 };
    let mut byte_size = 0;
    for path in entries.flatten().map(|entry| entry.path()) {
        let is_other_model = path != graph_path && is_model(&path);
        if !is_other_model && let Ok(metadata) = path.metadata() {
            byte_size += metadata.len() as usize;
        }
    }
    byte_size
}

/// Whether a path is relative, and never goes up a folder.
fn stays_in_folder(location: &str) -> bool {
    let goes_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !location.is_empty() && Path::new(location).components().all(goes_down)
}

/// Opens a file and passes it to `read`. Fails if the file was written to meanwhile, since what was
/// read may then be half old and half new.
fn read_consistently<T>(path: &Path, read: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    let unreadable = |error| text_file::unreadable(path, &error);
    let size_and_mtime = |file: &File| {
        let metadata = file.metadata().map_err(unreadable)?;
        Ok::<_, Error>((metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
    };
    let mut file = File::open(path).map_err(unreadable)?;
    let before = size_and_mtime(&file)?;
    let content = read(&mut file)?;
    if size_and_mtime(&file)? != before {
        return Err(Error::unavailable(format!(
            "{} changed while it was read; load the model again when it has been written",
            path.display()
        )));
    }
    Ok(content)
}
