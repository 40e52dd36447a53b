//! One file's download: resumed when it breaks, checked, and only then given its name.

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
    client::{Answer, Client},
    environment::Settings,
    failure::{Cause, Failure, Result, header},
};

/// Attempts in a row that get no further than an earlier one.
const MAX_FRUITLESS_ATTEMPTS: u32 = 3;

struct Download<'a> {
    settings: &'a Settings,
    client: Client<'a>,
    /// The file's path below the endpoint.
    path: String,
    etag: String,
    /// What the first answer gave as the ETag, which each later one must repeat.
    first_etag: Option<String>,
    byte_size: Option<u64>,
}

/// Downloads the file as it is at `revision`, and has the cache find it under its own revision.
pub fn fetch(settings: &Settings, file: &HubFile, revision: &str) -> Result<PathBuf> {
    let client = Client::new(settings);
    let path = file.url_path(revision);
    let first = client.call(&Method::GET, &path, 0)?;
    let first_etag = first.metadata.etag.clone();
    let mut identity = first.metadata.commit.clone().zip(first_etag.clone());
    if identity.is_none() {
        // A mirror may describe a file only to HEAD, which is how huggingface_hub asks.
        let described = client.call(&Method::HEAD, &path, 0)?.metadata;
        identity = described.commit.zip(described.etag);
    }
    let (commit, etag) = identity.ok_or_else(|| {
        let problem = "the answer lacks X-Repo-Commit or ETag; check that HF_ENDPOINT is a hub";
        Failure::new(Cause::Other, problem)
    })?;
    let byte_size = first.metadata.byte_size.or(first.response.body().content_length());
    let download = Download { settings, client, path, etag, first_etag, byte_size };
    let cache = RepoCache::new(settings, file);
    let lock = cache.lock(&download.etag).map_err(|error| match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::Interrupted => Failure::new(Cause::Other, error),
        _ => download.cannot_write(error),
    })?;
    let blob = cache.blob(&download.etag);
    if !blob.exists() {
        download.make_blob(file, first, &blob, lock.is_some())?;
    }
    cache.publish(&download.etag, &commit).map_err(|error| download.cannot_write(error))
}

impl Download<'_> {
    fn make_blob(&self, file: &HubFile, first: Answer, blob: &Path, is_locked: bool) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        tracing::info!(
            "downloading {file} ({:.1} MB) into {}",
            self.byte_size.unwrap_or(0) as f64 / 1e6,
            self.settings.cache.display()
        );
        // Without a lock, another process may be writing the partial file that all of us share.
        let private = (!is_locked).then(|| {
            let folder = blob.parent().expect("a blob is below the cache");
            let mut builder = tempfile::Builder::new();
            builder.suffix(".incomplete").permissions(PermissionsExt::from_mode(0o666));
            builder.tempfile_in(folder)
        });
        let private = private.transpose().map_err(cannot_write)?;
        let partial = match &private {
            Some(private) => private.path().to_owned(),
            None => blob.with_added_extension("incomplete"),
        };
        let bar = self.progress_bar(file);
        let outcome = self.save(first, &partial, &bar);
        bar.finish_and_clear();
        outcome?;
        if let Some(problem) = self.find_damage(&partial).map_err(cannot_write)? {
            fs::remove_file(&partial).map_err(cannot_write)?;
            return Err(Failure::new(Cause::Other, format_args!("{problem}; try again")));
        }
        fs::rename(&partial, blob).map_err(cannot_write)
    }

    /// Each attempt carries on from where the last one stopped, even if that was another process's.
    fn save(&self, first: Answer, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        let mut file =
            File::options().create(true).append(true).open(partial).map_err(cannot_write)?;
        let mut furthest = file.metadata().map_err(cannot_write)?.len();
        let is_resumable = furthest > 0 && self.byte_size.is_some_and(|size| furthest < size);
        let mut answer = if is_resumable { self.resume(furthest)? } else { first };
        let mut fruitless = 0;
        loop {
            let failure = match self.append(answer, &mut file, bar) {
                Ok(()) => return file.sync_all().map_err(cannot_write),
                Err(failure) => failure,
            };
            let saved = file.metadata().map_err(cannot_write)?.len();
            fruitless = if saved > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(saved);
            if failure.cause != Cause::Network || fruitless == MAX_FRUITLESS_ATTEMPTS {
                return Err(failure);
            }
            answer = self.resume(saved)?;
        }
    }

    fn resume(&self, offset: u64) -> Result<Answer> {
        let answer = self.client.call(&Method::GET, &self.path, offset)?;
        if self.first_etag.is_some() && answer.metadata.etag != self.first_etag {
            return Err(Failure::new(Cause::Other, "it changed during the download; try again"));
        }
        Ok(answer)
    }

    /// Writes an answer's body at the place that the answer names.
    fn append(&self, answer: Answer, file: &mut File, bar: &ProgressBar) -> Result<()> {
        let cannot_write = |error| self.cannot_write(error);
        let saved = file.metadata().map_err(cannot_write)?.len();
        let stated_start = header(&answer.response, "content-range")
            .and_then(|range| range.strip_prefix("bytes ")?.split('-').next()?.parse().ok());
        let mut position = match answer.response.status() {
            StatusCode::PARTIAL_CONTENT => stated_start.unwrap_or(saved),
            _ => 0,
        };
        if position > saved {
            return Err(Failure::network("another part came than was asked for"));
        }
        file.set_len(position).map_err(cannot_write)?;
        let mut body = answer.response.into_body().into_reader();
        let mut buffer = vec![0; 256 << 10];
        loop {
            self.settings.interrupt.check()?;
            bar.set_position(position);
            let outcome = body.read(&mut buffer);
            let count = match outcome {
                Ok(count @ 1..) => count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                _ if self.byte_size == Some(position) => return Ok(()),
                Ok(_) if self.byte_size.is_none() => return Ok(()),
                Ok(_) => return Err(Failure::network("the answer ended too soon")),
                Err(error) => return Err(Failure::network(error)),
            };
            position += count as u64;
            if let Some(size) = self.byte_size.filter(|&size| position > size) {
                file.set_len(0).map_err(cannot_write)?;
                let problem = format!("more came than the {size} bytes that it has; try again");
                return Err(Failure::new(Cause::Other, problem));
            }
            file.write_all(&buffer[..count]).map_err(cannot_write)?;
        }
    }

    /// A large file's ETag is its SHA-256.
    fn find_damage(&self, partial: &Path) -> io::Result<Option<String>> {
        let etag = &self.etag;
        if etag.len() != 64 || !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(None);
        }
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(partial)?, &mut hasher)?;
        let digest = format!("{:x}", hasher.finalize());
        Ok((!digest.eq_ignore_ascii_case(etag))
            .then(|| format!("the content has SHA-256 {digest}, but the hub says {etag}")))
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

    fn cannot_write(&self, error: io::Error) -> Failure {
        let cache = self.settings.cache.display();
        Failure::new(Cause::Other, format_args!("cannot write to {cache}: {error}; set HF_HOME"))
    }
}
