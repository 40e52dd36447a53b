//! Downloads one file into the cache. A download that breaks is resumed, and the file gets its name
//! only once it is whole and has been checked.

use std::{
    fs::{self, File},
    io::{self, IsTerminal, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::http::{Method, StatusCode};

use crate::{
    HubFile,
    cache::RepoCache,
    client::{HubClient, HubResponse},
    error::{HubError, HubErrorKind, Result, header},
    settings::HubSettings,
};

/// How many attempts in a row may get no further than an earlier one before the download fails.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;

/// One file that is being downloaded.
struct Download<'a> {
    settings: &'a HubSettings,
    client: HubClient<'a>,
    /// The file's URL path, relative to the endpoint.
    path: String,
    /// The ETag that names the file's blob.
    etag: String,
    /// The ETag in the first response, which each later response must repeat. It is `None` if only
    /// a HEAD request told the ETag.
    first_etag: Option<String>,
    byte_size: Option<u64>,
}

/// Downloads the file as it is at `revision`, and returns its path. The cache then finds it under
/// the file's own revision, which may be another.
pub fn fetch(settings: &HubSettings, file: &HubFile, revision: &str) -> Result<PathBuf> {
    let client = HubClient::new(settings);
    let path = file.url_path(revision);
    let first = client.call(&Method::GET, &path, 0)?;
    let first_etag = first.metadata.etag.clone();
    let mut commit_and_etag = first.metadata.commit.clone().zip(first_etag.clone());
    if commit_and_etag.is_none() {
        // A mirror may describe a file only in response to HEAD, which is how `huggingface_hub`
        // asks.
        let head = client.call(&Method::HEAD, &path, 0)?.metadata;
        commit_and_etag = head.commit.zip(head.etag);
    }
    let (commit, etag) = commit_and_etag.ok_or_else(|| {
        let problem = "the answer lacks X-Repo-Commit or ETag; check that HF_ENDPOINT is a hub";
        HubError::new(HubErrorKind::Other, problem)
    })?;
    let byte_size = first.metadata.byte_size.or(first.response.body().content_length());
    let download = Download { settings, client, path, etag, first_etag, byte_size };
    let cache = RepoCache::new(settings, file);
    let lock = cache.lock(&download.etag).map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::Interrupted => {
            HubError::new(HubErrorKind::Other, error)
        }
        _ => download.cannot_write(error),
    })?;
    let blob = cache.blob(&download.etag);
    if !blob.exists() {
        let is_locked = lock.is_some();
        download.make_blob(file, first, &blob, is_locked)?;
    }
    cache.publish(&download.etag, &commit).map_err(|error| download.cannot_write(error))
}

impl Download<'_> {
    /// Saves the content to a partial file, checks it, and renames it to `blob`.
    fn make_blob(
        &self,
        file: &HubFile,
        first: HubResponse,
        blob: &Path,
        is_locked: bool,
    ) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        tracing::info!(
            "downloading {file} ({:.1} MB) into {}",
            self.byte_size.unwrap_or(0) as f64 / 1e6,
            self.settings.cache.display()
        );
        // Without a lock, another process may be writing the usual partial file, so we use our own.
        let own_file = if is_locked {
            None
        } else {
            let folder = blob.parent().expect("a blob is below the cache");
            let mut builder = tempfile::Builder::new();
            builder.suffix(".incomplete").permissions(PermissionsExt::from_mode(0o666));
            Some(builder.tempfile_in(folder).map_err(cannot_write)?)
        };
        let partial = match &own_file {
            Some(own_file) => own_file.path().to_owned(),
            None => blob.with_added_extension("incomplete"),
        };
        let bar = self.progress_bar(file);
        let result = self.save(first, &partial, &bar);
        bar.finish_and_clear();
        result?;
        if let Some(problem) = self.check_digest(&partial).map_err(cannot_write)? {
            fs::remove_file(&partial).map_err(cannot_write)?;
            return Err(HubError::new(HubErrorKind::Other, format_args!("{problem}; try again")));
        }
        fs::rename(&partial, blob).map_err(cannot_write)
    }

    /// Writes the whole content to `partial`. Each attempt resumes where the last one stopped, even
    /// if that was another process's.
    fn save(&self, first: HubResponse, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        let mut file =
            File::options().create(true).append(true).open(partial).map_err(cannot_write)?;
        let mut furthest = file.metadata().map_err(cannot_write)?.len();
        let is_resumable = furthest > 0 && self.byte_size.is_some_and(|size| furthest < size);
        let mut hub_response = if is_resumable { self.resume(furthest)? } else { first };
        let mut attempts_without_progress = 0;
        loop {
            let error = match self.append(hub_response, &mut file, bar) {
                Ok(()) => return file.sync_all().map_err(cannot_write),
                Err(error) => error,
            };
            let saved = file.metadata().map_err(cannot_write)?.len();
            attempts_without_progress =
                if saved > furthest { 0 } else { attempts_without_progress + 1 };
            furthest = furthest.max(saved);
            if error.kind != HubErrorKind::Network
                || attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS
            {
                return Err(error);
            }
            hub_response = self.resume(saved)?;
        }
    }

    /// Requests the rest of the file from `offset` on, and fails if the file has changed meanwhile.
    fn resume(&self, offset: u64) -> Result<HubResponse> {
        let hub_response = self.client.call(&Method::GET, &self.path, offset)?;
        if self.first_etag.is_some() && hub_response.metadata.etag != self.first_etag {
            return Err(HubError::new(
                HubErrorKind::Other,
                "it changed during the download; try again",
            ));
        }
        Ok(hub_response)
    }

    /// Writes a response's body to `file`, at the position that the response names. A server that
    /// ignores the range sends the whole file, which then replaces what was saved.
    fn append(&self, hub_response: HubResponse, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        let saved = file.metadata().map_err(cannot_write)?.len();
        let stated_start = header(&hub_response.response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok());
        let mut position = match hub_response.response.status() {
            StatusCode::PARTIAL_CONTENT => stated_start.unwrap_or(saved),
            _ => 0,
        };
        if position > saved {
            return Err(HubError::network("another part came than was asked for"));
        }
        file.set_len(position).map_err(cannot_write)?;
        let mut body = hub_response.response.into_body().into_reader();
        let mut buffer = vec![0; 256 << 10];
        loop {
            self.settings.cancellation.check()?;
            bar.set_position(position);
            let result = body.read(&mut buffer);
            let count = match result {
                Ok(count @ 1..) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                _ if self.byte_size == Some(position) => return Ok(()),
                Ok(_) if self.byte_size.is_none() => return Ok(()),
                Ok(_) => return Err(HubError::network("the answer ended too soon")),
                Err(error) => return Err(HubError::network(error)),
            };
            position += count as u64;
            if let Some(size) = self.byte_size.filter(|&size| position > size) {
                file.set_len(0).map_err(cannot_write)?;
                let problem = format!("more came than the {size} bytes that it has; try again");
                return Err(HubError::new(HubErrorKind::Other, problem));
            }
            file.write_all(&buffer[..count]).map_err(cannot_write)?;
        }
    }

    /// Compares the content with the ETag, which for a large file is its SHA-256, and returns a
    /// description of any mismatch. Other ETags are not checked.
    fn check_digest(&self, partial: &Path) -> io::Result<Option<String>> {
        let etag = &self.etag;
        if etag.len() != 64 || !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(partial)?, &mut hasher)?;
        let digest = format!("{:x}", hasher.finalize());
        if digest.eq_ignore_ascii_case(etag) {
            return Ok(None);
        }
        Ok(Some(format!("the content has SHA-256 {digest}, but the hub says {etag}")))
    }

    fn progress_bar(&self, file: &HubFile) -> ProgressBar {
        let is_shown = self.settings.shows_progress && io::stderr().is_terminal();
        let bar = if is_shown { ProgressBar::no_length() } else { ProgressBar::hidden() };
        if let Some(byte_size) = self.byte_size {
            bar.set_length(byte_size);
        }
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        bar.with_style(style.expect("the template is valid")).with_message(file.repo.clone())
    }

    fn cannot_write(&self, error: io::Error) -> HubError {
        let cache = self.settings.cache.display();
        HubError::new(
            HubErrorKind::Other,
            format_args!("cannot write to {cache}: {error}; set HF_HOME"),
        )
    }
}
