//! Looks at a file on the hub without downloading it, so that a caller can refuse the file first.
//!
//! Nothing here is retried or cached, and a failure is only `None`. The download that follows
//! reports whatever is wrong with the hub.

use std::{
    io::{self, Read},
    ops::Range,
};

use ureq::http::{Method, StatusCode};

use crate::{HubFile, cache::RepoCache, client::HubClient, error::header, settings::HubSettings};

/// Some bytes of a file on the hub.
pub struct FileExcerpt {
    /// The bytes that were asked for, or fewer if the file ends before them.
    pub bytes: Vec<u8>,
    /// The size of the whole file.
    pub file_size: u64,
}

pub fn byte_size(settings: &HubSettings, file: &HubFile) -> Option<u64> {
    let path = url_path(settings, file)?;
    let answer = HubClient::for_probe(settings).call(&Method::HEAD, &path, 0).ok()?;
    answer.metadata.byte_size.or_else(|| header(&answer.response, "content-length")?.parse().ok())
}

pub fn read_range(
    settings: &HubSettings,
    file: &HubFile,
    range: Range<u64>,
) -> Option<FileExcerpt> {
    let path = url_path(settings, file).filter(|_| !range.is_empty())?;
    let response = HubClient::for_probe(settings).get_range(&path, &range).ok()?.response;
    // A server that ignores the range sends the whole file, of which only the start is then read.
    let (first_byte, file_size) = match response.status() {
        StatusCode::PARTIAL_CONTENT => parse_content_range(header(&response, "content-range")?)?,
        _ => (0, response.body().content_length()?),
    };
    let mut body = response.into_body().into_reader();
    let unwanted = range.start.checked_sub(first_byte)?;
    io::copy(&mut body.by_ref().take(unwanted), &mut io::sink()).ok()?;
    let length = range.end.min(file_size).checked_sub(range.start)?;
    let mut bytes = vec![0; usize::try_from(length).ok()?];
    body.read_exact(&mut bytes).ok()?;
    Some(FileExcerpt { bytes, file_size })
}

/// Returns the path of the file as a download would get it, or `None` if the hub may not be asked.
fn url_path(settings: &HubSettings, file: &HubFile) -> Option<String> {
    (!settings.is_offline).then(|| file.url_path(&RepoCache::new(settings, file).commit()))
}

/// Returns the first byte and the file's size from a header such as `bytes 0-99/1000`.
fn parse_content_range(value: &str) -> Option<(u64, u64)> {
    let (range, file_size) = value.strip_prefix("bytes ")?.split_once('/')?;
    let (first_byte, _) = range.split_once('-')?;
    Some((first_byte.parse().ok()?, file_size.parse().ok()?))
}
