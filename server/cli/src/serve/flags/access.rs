//! The flags that say who may call, and what a caller may bring.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use clap::{ArgAction::Set, Args, builder::BoolishValueParser};
use despina_base::text_file;
use despina_net::{AccessControl, Cors};
use despina_openai::Sandbox;
use despina_tensor::{Error, Result};
use despina_v2::CallerPolicy;

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// A key that callers must send, but for health and metrics; may be repeated
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Vec<String>,

    /// A file with a key on each line; may be repeated
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,

    /// A key for loading models and changing settings, which --api-key then cannot; may be repeated
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    admin_key: Vec<String>,

    /// A file with such a key on each line; may be repeated
    #[arg(long, value_name = "FILE")]
    admin_key_file: Vec<PathBuf>,

    /// These groups of routes also need this header; may be repeated
    #[arg(long, value_name = "API[,API...]:HEADER=VALUE")]
    http_restricted_api: Vec<String>,

    /// These groups of RPCs also need the header triton-grpc-protocol-KEY; may be repeated
    #[arg(long, value_name = "API[,API...]:KEY=VALUE")]
    grpc_restricted_protocol: Vec<String>,

    /// An origin whose web pages may call the HTTP port, or * for any; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,

    /// An address whose tensors the server may take by reference; may be repeated
    #[arg(long, value_name = "HOST[:PORT]|ADDRESS/BITS")]
    pub allow_reference_from: Vec<despina_v2::ReferenceSource>,

    /// Let callers register shared memory [default: only those on loopback]
    #[arg(long, value_name = "BOOL", action = Set, value_parser = BoolishValueParser::new())]
    allow_client_shm: Option<bool>,

    /// Let a load call send files [default: only with an admin key, or on loopback if there are no keys]
    #[arg(long, value_name = "BOOL", action = Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_client_files: Option<bool>,

    /// Let all API keys share cached prompts and responses, so that one can tell what another has asked
    #[arg(long, value_name = "BOOL", action = Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    share_caches: bool,

    /// Let a chat request bring its own chat_template
    #[arg(long, value_name = "BOOL", action = Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    trust_request_chat_template: bool,
}

impl AccessFlags {
    /// Refuses a command line on which a key is followed by what looks like another key.
    ///
    /// vLLM takes several keys after one flag. Here the second would be taken for a model, and so
    /// would be logged and sent to the hub. `sources` are the words that were taken for models.
    pub fn refuse_stray_keys(&self, sources: &[String]) -> Result<()> {
        let words: Vec<String> = env::args_os().map(|word| word.to_string_lossy().into()).collect();
        let has_stray_key = words.windows(2).any(|pair| {
            self.ends_in_key(&pair[0]) && sources.contains(&pair[1]) && !looks_like_model(&pair[1])
        });
        if has_stray_key {
            return Err(Error::invalid(
                "the word after a key is no path and no OWNER/NAME; repeat the flag for each key, or put the model before it",
            ));
        }
        Ok(())
    }

    /// Returns whether a word of the command line is a key, or is `--flag=KEY`.
    fn ends_in_key(&self, word: &str) -> bool {
        let flag_and_value = word.strip_prefix("--").and_then(|rest| rest.split_once('='));
        let value = flag_and_value.map_or(word, |(_, value)| value);
        self.api_key.iter().chain(&self.admin_key).any(|key| key == value)
    }

    /// Returns the access control of the HTTP port and that of the gRPC port. They have the same
    /// keys, and each has its own restricted APIs.
    pub fn for_http_and_grpc(&self) -> Result<(AccessControl, AccessControl)> {
        let inference_keys = read_keys(&self.api_key, &self.api_key_file)?;
        let admin_keys = read_keys(&self.admin_key, &self.admin_key_file)?;
        let mut http = AccessControl::new(&inference_keys, &admin_keys)?;
        let mut grpc = http.clone();
        for rule in &self.http_restricted_api {
            http.restrict(rule, "").map_err(|error| error.context("--http-restricted-api"))?;
        }
        for rule in &self.grpc_restricted_protocol {
            grpc.restrict(rule, "triton-grpc-protocol-")
                .map_err(|error| error.context("--grpc-restricted-protocol"))?;
        }
        Ok((http, grpc))
    }

    /// Returns whether inference needs a key or a restricted API's header.
    pub fn guards_inference(&self) -> bool {
        let rules = self.http_restricted_api.iter().chain(&self.grpc_restricted_protocol);
        let mut restricted_apis =
            rules.filter_map(|rule| rule.split_once(':')).flat_map(|(apis, _)| apis.split(','));
        let has_keys = !(self.api_key.is_empty() && self.api_key_file.is_empty());
        has_keys || restricted_apis.any(|api| api == "inference")
    }

    pub fn policy(&self) -> CallerPolicy {
        CallerPolicy {
            shared_memory: self.allow_client_shm,
            files: self.allow_client_files,
            shares_caches: self.share_caches,
        }
    }

    pub fn cors(&self) -> Result<Cors> {
        Cors::new(&self.cors_origin)
    }

    /// Returns the sandbox for a request's own chat template, or `None` if requests may not bring one.
    pub fn sandbox(&self) -> Option<Sandbox> {
        self.trust_request_chat_template.then_some(Sandbox(render_template_command))
    }
}

/// Returns the command that runs this binary as `despina render-template`.
fn render_template_command() -> Command {
    // This path still works after the binary has been replaced on the disk.
    let own_binary = PathBuf::from("/proc/self/exe");
    let program =
        if own_binary.exists() { own_binary } else { env::current_exe().unwrap_or(own_binary) };
    let mut command = Command::new(program);
    // The allocator's usual first reservation is large, and would use up the child's memory limit.
    command.arg("render-template").env("MIMALLOC_ARENA_RESERVE", "32MiB");
    command
}

/// Returns whether a word is a path, a hub id or `NAME=PATH`.
fn looks_like_model(word: &str) -> bool {
    let exists = |path: &str| Path::new(path).exists();
    word.contains('/') || exists(word) || word.split_once('=').is_some_and(|(_, path)| exists(path))
}

/// Returns the keys on the command line, followed by those in the files. In a file, blank lines and
/// lines that begin with `#` are skipped.
fn read_keys(given: &[String], files: &[PathBuf]) -> Result<Vec<String>> {
    for key in given {
        check_secret(key)?;
    }
    let mut keys = given.to_vec();
    for file in files {
        let count_before = keys.len();
        let content = text_file::read(file)?;
        let text = String::from_utf8_lossy(&content);
        let is_key = |line: &&str| !line.is_empty() && !line.starts_with('#');
        keys.extend(text.lines().map(str::trim).filter(is_key).map(str::to_owned));
        if keys.len() == count_before {
            return Err(Error::invalid(format!(
                "{} holds no key; write one on each line",
                file.display()
            )));
        }
    }
    Ok(keys)
}

/// Refuses a secret that looks like a flag. An empty variable in a script leaves its flag with no
/// value, and that flag then takes the next flag for its value.
pub fn check_secret(secret: &str) -> Result<()> {
    if secret.starts_with("--") {
        return Err(Error::invalid(
            "a key or secret begins with --, so its flag may have lost its value; check the command line",
        ));
    }
    Ok(())
}
