//! A model's files. No engine is given their paths, so nothing that later happens to them can reach
//! a loaded model.

use std::{
    collections::BTreeSet,
    fmt,
    fs::{self, DirBuilder, File},
    io::{self, Read, Seek, SeekFrom},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Component, Path, PathBuf},
};

use bytes::Bytes;
use despina_core::{config, scratch::Scratch};
use despina_tensor::{Error, Quoted, Result};
use prost::Message;

use crate::{
    graph::schema::{GraphProto, ModelProto, TensorProto, data_type},
    guards::Guards,
};

/// Protobuf's own limit. A larger model keeps its weights in other files.
const MAX_FILE_BYTES: u64 = 2 << 30;

/// A model's graph, as it was read once.
pub struct ModelFile {
    pub path: PathBuf,
    bytes: Bytes,
    /// Its graph has moved to the next field.
    pub model: ModelProto,
    pub graph: GraphProto,
}

/// All that ONNX Runtime reads of a model. It may be dropped as soon as the sessions are open.
pub struct Snapshot {
    pub graph: Bytes,
    /// A private folder, if the model has external data, which ONNX Runtime maps and goes on reading.
    /// The mappings outlive the files' names.
    _folder: Option<Scratch>,
    /// The files of external data in that folder.
    copies: Vec<PathBuf>,
    graph_copy: Option<PathBuf>,
}

impl ModelFile {
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |error| config::unreadable(path, &error);
        let not_onnx = |why: &dyn fmt::Display| {
            Error::invalid(format!("{} is not an ONNX model: {why}", path.display()))
        };
        let metadata = fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
            return Err(not_onnx(
                &"it must be a file of at most 2 GiB; save larger weights as external data",
            ));
        }
        let bytes = Bytes::from(read_whole(path, |file| {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).map(|_| bytes).map_err(unreadable)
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

    /// Where its external data is, relative to its folder.
    fn locations(&self) -> BTreeSet<&str> {
        let mut tensors = Vec::new();
        self.graph.collect_tensors(&mut tensors);
        self.model.functions.iter().for_each(|function| function.collect_tensors(&mut tensors));
        tensors.into_iter().filter_map(TensorProto::location).collect()
    }

    /// Those of its locations that stay within its folder. Any other fails the load later.
    pub fn usable_locations(&self) -> impl Iterator<Item = &str> {
        self.locations().into_iter().filter(|location| goes_down(location))
    }

    /// The files that hold its external data. One that is missing fails the load later.
    pub fn external_files(&self) -> impl Iterator<Item = PathBuf> {
        self.usable_locations().map(|location| self.path.with_file_name(location))
    }

    /// Of the graph, and of its external data as it is now.
    pub fn digest(&self) -> Result<blake3::Hash> {
        let files = self.locations().into_iter().map(|location| self.locate(location));
        digest(&self.bytes, &files.collect::<Result<Vec<_>>>()?)
    }

    pub fn snapshot(&self, guards: Option<&Guards>) -> Result<Snapshot> {
        let locations = self.locations();
        let graph = match guards.filter(|guards| !guards.is_empty()) {
            Some(guards) => Bytes::from(guards.apply(&self.bytes).ok_or_else(|| {
                let path = self.path.display();
                Error::invalid(format!("{path} holds a graph in several parts; export it again"))
            })?),
            None => self.bytes.clone(),
        };
        if locations.is_empty() {
            return Ok(Snapshot { graph, _folder: None, copies: Vec::new(), graph_copy: None });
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
        let copy = |location: &str| {
            let original = self.locate(location)?;
            let copy = folder.path().join(location);
            let parent = copy.parent().unwrap_or(folder.path());
            DirBuilder::new().recursive(true).mode(0o700).create(parent).map_err(cannot_copy)?;
            let mut target = File::create(&copy).map_err(cannot_copy)?;
            read_whole(&original, |file| io::copy(file, &mut target).map_err(cannot_copy))?;
            Ok(copy)
        };
        let copies = locations.into_iter().map(copy).collect::<Result<_>>()?;
        Ok(Snapshot { graph, _folder: Some(folder), copies, graph_copy: Some(graph_copy) })
    }

    /// Reads a tensor's external data, if it has any, into the tensor itself.
    pub fn inline(&self, tensor: &mut TensorProto) -> Result<()> {
        let Some(location) = tensor.location() else { return Ok(()) };
        let path = self.locate(location)?;
        let element_bytes = data_type(tensor.data_type).and_then(|kind| kind.byte_size());
        let byte_size = (tensor.dims.iter())
            .try_fold(element_bytes.unwrap_or(0) as u64, |size, &dim| size.checked_mul(dim as u64));
        let offset = tensor.external("offset").map_or(Some(0), |offset| offset.parse().ok());
        let missing = || {
            Error::invalid(format!(
                "{} does not hold all of tensor {}; copy or export the model again",
                path.display(),
                Quoted(&tensor.name)
            ))
        };
        let (offset, byte_size) = offset.zip(byte_size).ok_or_else(missing)?;
        let bytes = read_whole(&path, |file| {
            let mut bytes = Vec::new();
            file.seek(SeekFrom::Start(offset))
                .and_then(|_| file.take(byte_size).read_to_end(&mut bytes))
                .map_err(|error| config::unreadable(&path, &error))?;
            if bytes.len() as u64 == byte_size { Ok(bytes) } else { Err(missing()) }
        })?;
        tensor.raw_data = bytes.into();
        tensor.data_location = 0;
        tensor.external_data.clear();
        Ok(())
    }

    /// A file of external data. As in ONNX Runtime, it must lie in the graph's folder, or in that of
    /// the file to which the graph is a link.
    fn locate(&self, location: &str) -> Result<PathBuf> {
        let outside = || {
            Error::invalid(format!(
                "{} has external data at {}, which is not a file in its folder; put the data beside it",
                self.path.display(),
                Quoted(location)
            ))
        };
        if !goes_down(location) {
            return Err(outside());
        }
        let real =
            |path: &Path| path.canonicalize().map_err(|error| config::unreadable(path, &error));
        let folder = real(&self.path.with_file_name("."))?;
        let file = real(&folder.join(location))?;
        let is_inside = file.starts_with(&folder)
            || real(&self.path)?.parent().is_some_and(|folder| file.starts_with(folder));
        if is_inside && file.is_file() { Ok(file) } else { Err(outside()) }
    }
}

impl Snapshot {
    /// Where the graph lies beside its external data, if it has any.
    pub fn graph_path(&self) -> Option<&Path> {
        self.graph_copy.as_deref()
    }

    pub fn byte_size(&self) -> u64 {
        let sizes = self.copies.iter().filter_map(|copy| Some(copy.metadata().ok()?.len()));
        self.graph.len() as u64 + sizes.sum::<u64>()
    }

    /// It is equal for two snapshots only if they hold the same model.
    pub fn digest(&self) -> Result<blake3::Hash> {
        digest(&self.graph, &self.copies)
    }
}

fn digest(graph: &[u8], external_files: &[PathBuf]) -> Result<blake3::Hash> {
    let mut hasher = blake3::Hasher::new();
    hasher.update(graph);
    for path in external_files {
        let content = read_whole(path, |file| {
            let mut content = blake3::Hasher::new();
            content.update_reader(file).map_err(|error| config::unreadable(path, &error))?;
            Ok(content.finalize())
        })?;
        hasher.update(content.as_bytes());
    }
    Ok(hasher.finalize())
}

/// Whether a path is relative, and never goes up a folder.
fn goes_down(location: &str) -> bool {
    let is_down = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    !location.is_empty() && Path::new(location).components().all(is_down)
}

/// Fails if the file was written to meanwhile, since what was read may then be half old and half new.
fn read_whole<T>(path: &Path, read: impl FnOnce(&mut File) -> Result<T>) -> Result<T> {
    let unreadable = |error| config::unreadable(path, &error);
    let stamp = |file: &File| {
        let metadata = file.metadata().map_err(unreadable)?;
        Ok::<_, Error>((metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
    };
    let mut file = File::open(path).map_err(unreadable)?;
    let before = stamp(&file)?;
    let content = read(&mut file)?;
    if stamp(&file)? != before {
        return Err(Error::unavailable(format!(
            "{} changed while it was read; load the model again when it has been written",
            path.display()
        )));
    }
    Ok(content)
}
