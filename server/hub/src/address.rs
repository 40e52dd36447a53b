//! Parses `hf://` addresses, each of which names one file on the hub.

use std::{
    fmt,
    io::{Error, Result},
    str::FromStr,
};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

/// The characters that are percent-encoded in one segment of a URL's path.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// A file on the hub, written `hf://OWNER/NAME[@REVISION]/PATH`. A slash in a revision is written
/// `%2F`, except in `refs/pr/N`.
#[derive(Debug, PartialEq)]
pub struct HubFile {
    /// The repository, as `OWNER/NAME`.
    pub(crate) repo: String,
    /// A branch, a tag or a commit, without percent-encoding.
    pub(crate) revision: String,
    /// The file's path inside the repository.
    pub(crate) path: String,
}

impl HubFile {
    /// Makes the address of `path` in the repository `id`, which is `OWNER/NAME[@REVISION]`.
    /// Returns `None` if any part could lead out of the cache or change the meaning of a URL.
    pub(crate) fn new(id: &str, path: &str) -> Option<Self> {
        let (repo, revision) = id.split_once('@').unwrap_or((id, "main"));
        let (owner, name) = repo.split_once('/')?;
        let revision = percent_decode_str(revision).decode_utf8().ok()?.into_owned();
        let is_file_name = |name: &str| {
            !matches!(name, "" | "." | "..")
                && !name.contains(|letter: char| letter.is_control() || "?#\\".contains(letter))
        };
        let is_valid = [owner, name].into_iter().chain(revision.split('/')).all(is_safe_name)
            && path.split('/').all(is_file_name);
        is_valid.then(|| Self { repo: repo.to_owned(), revision, path: path.to_owned() })
    }

    /// Returns the URL path, relative to the endpoint, of the file as it is at `revision`.
    pub(crate) fn url_path(&self, revision: &str) -> String {
        let path = self.path.split('/').map(escape).collect::<Vec<_>>().join("/");
        format!("{}/resolve/{}/{path}", self.repo, escape(revision))
    }
}

/// Returns whether a name is safe both as a segment of a URL and as a file's name.
pub fn is_safe_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+=".contains(&byte))
}

/// Percent-encodes one segment of a URL's path.
pub fn escape(part: &str) -> String {
    utf8_percent_encode(part, ESCAPED).to_string()
}

impl FromStr for HubFile {
    type Err = Error;

    fn from_str(address: &str) -> Result<Self> {
        let parse = || {
            let rest = address.strip_prefix("hf://")?;
            let (_owner, after_owner) = rest.split_once('/')?;
            let (name, after_name) = after_owner.split_once('/')?;
            // The repository's id has one slash, or three if it ends in `@refs/pr/N`.
            let is_pull_request = name.ends_with("@refs") && after_name.starts_with("pr/");
            let slashes_in_id = if is_pull_request { 3 } else { 1 };
            let (id_end, _) = rest.match_indices('/').nth(slashes_in_id)?;
            Self::new(&rest[..id_end], &rest[id_end + 1..])
        };
        parse().ok_or_else(|| {
            Error::other(format!(
                "expected hf://OWNER/NAME[@REVISION]/PATH, not {:?}",
                address.chars().take(200).collect::<String>()
            ))
        })
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}@{}/{}", self.repo, escape(&self.revision), self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_a_repository_a_revision_and_a_path() {
        let read = |address: &str| address.parse::<HubFile>().map(|file| file.to_string()).ok();
        assert_eq!(read("hf://a/b/onnx/m.onnx").unwrap(), "hf://a/b@main/onnx/m.onnx");
        assert_eq!(read("hf://a/b@v1.0/m").unwrap(), "hf://a/b@v1.0/m");
        assert_eq!(read("hf://a/b@refs/pr/7/m (1)").unwrap(), "hf://a/b@refs%2Fpr%2F7/m (1)");
        for address in [
            "a/b/c",
            "hf://a/b",
            "hf://a/b/../c",
            "hf://a/b@../c",
            "hf://a/b@x%2F..%2F../c",
            "hf://a/b/c?d",
            "hf://a//c",
        ] {
            assert_eq!(read(address), None, "{address}");
        }
    }
}
