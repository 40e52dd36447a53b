//! A `.ref` file, which stands for a graph on the hub and for the external data beside it.

use std::path::{Component, Path};

use despina_core::config::{self, Draft};
use despina_hub::{Hub, HubFile, Repo};
use despina_tensor::{Error, Result};

use crate::files::ModelFile;

/// `None` if the graph would have to be downloaded, and may not be.
pub fn read(draft: &mut Draft, reference: &Path, may_download: bool) -> Result<Option<ModelFile>> {
    let address: HubFile =
        String::from_utf8_lossy(&config::read_text(reference)?)
            .trim()
            .parse()
            .map_err(|error| Error::invalid(format!("{}: {error}", reference.display())))?;
    let cancellation = draft.cancellation.clone();
    let hub = Hub::from_environment().until(move || cancellation.is_cancelled());
    if may_download {
        return download(draft, &hub, &address).map(Some);
    }
    let Some(path) = hub.cached(&address) else {
        let warning = "has not been downloaded, so the config was not checked against it";
        draft.warn("", format_args!("{address} {warning}"));
        return Ok(None);
    };
    draft.reads(&path);
    ModelFile::read(&path).map(Some)
}

/// All of the files come from one commit, even if the branch moves meanwhile.
fn download(draft: &mut Draft, hub: &Hub, address: &HubFile) -> Result<ModelFile> {
    let address = address.to_string();
    let parts = Vec::from_iter(address.trim_start_matches("hf://").splitn(3, '/'));
    let [owner, name, graph] = parts[..] else { unreachable!("an address has three parts") };
    let mut repo = Repo::new(hub, &format!("{owner}/{name}")).expect("the address was valid");
    let unavailable = |error: std::io::Error| Error::unavailable(error.to_string());
    let path = repo.get(graph).map_err(unavailable)?;
    draft.reads(&path);
    let file = ModelFile::read(&path)?;
    for location in file.usable_locations() {
        let beside = Path::new(graph).with_file_name(location);
        let names = beside.components().filter(|part| *part != Component::CurDir);
        let names = Vec::from_iter(names.map(|name| name.as_os_str().to_string_lossy()));
        repo.get(&names.join("/")).map_err(unavailable)?;
    }
    Ok(file)
}
