//! Resolves a `.ref` file, which takes the place of a model's file and holds the address of a graph
//! on the Hugging Face Hub, such as `hf://owner/name/onnx/model.onnx`.

use std::{
    io,
    path::{Component, Path},
};

use despina_base::text_file;
use despina_core::config::ConfigDraft;
use despina_hub::{Hub, HubFile, Repo};
use despina_tensor::{Error, Result};

use crate::files::ModelFile;

/// Reads the graph that a `.ref` file names. Returns `None` if the graph is not in the cache and
/// `may_download` is false.
pub fn read(
    draft: &mut ConfigDraft,
    reference: &Path,
    may_download: bool,
) -> Result<Option<ModelFile>> {
    let text = text_file::read(reference)?;
    let address: HubFile = String::from_utf8_lossy(&text)
        .trim()
        .parse()
        .map_err(|error| Error::invalid(format!("{}: {error}", reference.display())))?;
    let cancellation = draft.cancellation.clone();
    let hub = Hub::from_environment().with_cancellation(move || cancellation.is_cancelled());
    if may_download {
        return download(draft, &hub, &address).map(Some);
    }
    let Some(path) = hub.cached(&address) else {
        let warning = "has not been downloaded, so the config was not checked against it";
        draft.warn("", format_args!("{address} {warning}"));
        return Ok(None);
    };
    draft.track_file(&path);
    ModelFile::read(&path).map(Some)
}

/// Downloads a graph and its external data. All of the files come from one commit, even if the
/// branch moves meanwhile.
fn download(draft: &mut ConfigDraft, hub: &Hub, address: &HubFile) -> Result<ModelFile> {
    let address = address.to_string();
    let parts: Vec<_> = address.trim_start_matches("hf://").splitn(3, '/').collect();
    let [owner, name, graph_path] = parts[..] else { unreachable!("an address has three parts") };
    let mut repo = Repo::new(hub, &format!("{owner}/{name}")).expect("the address was valid");
    let unavailable = |error: io::Error| Error::unavailable(error.to_string());
    let local_path = repo.get(graph_path).map_err(unavailable)?;
    draft.track_file(&local_path);
    let file = ModelFile::read(&local_path)?;
    for location in file.valid_external_locations() {
        // A location may hold `./`, which a path on the hub must not.
        let data_path = Path::new(graph_path).with_file_name(location);
        let parts = data_path.components().filter(|part| *part != Component::CurDir);
        let parts: Vec<_> = parts.map(|part| part.as_os_str().to_string_lossy()).collect();
        repo.get(&parts.join("/")).map_err(unavailable)?;
    }
    Ok(file)
}
