//! The flags that say who may call, and what a caller may bring.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use clap::{ArgAction::Set, Args, builder::BoolishValueParser};
use despina_core::config::read_text;
use despina_openai::Sandbox;
use despina_tensor::{Error, Result};
use despina_v2::Policy;
use despina_web::{Access, Cors};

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
    pub allow_reference_from: Vec<despina_v2::Source>,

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
    /// vLLM takes several keys after one flag. Taken for a model, the second would be logged, and sent to the hub.
    pub fn refuse_stray_keys(&self, sources: &[String]) -> Result<()> {
        let words: Vec<String> = env::args_os().map(|it| it.to_string_lossy().into()).collect();
        let ends_in_key = |word: &str| {
            let value = word.strip_prefix("--").and_then(|it| Some(it.split_once('=')?.1));
            self.api_key.iter().chain(&self.admin_key).any(|key| key == value.unwrap_or(word))
        };
        let is_stray = |word: &String| {
            let is_here = |path: &str| Path::new(path).exists();
            let is_named = word.split_once('=').is_some_and(|(_, path)| is_here(path));
            sources.contains(word) && !(word.contains('/') || is_here(word) || is_named)
        };
        match words.windows(2).any(|pair| ends_in_key(&pair[0]) && is_stray(&pair[1])) {
            true => Err(Error::invalid(
                "the word after a key is no path and no OWNER/NAME; repeat the flag for each key, or put the model before it",
            )),
            false => Ok(()),
        }
    }

    pub fn for_http_and_grpc(&self) -> Result<(Access, Access)> {
        let inference = keys(&self.api_key, &self.api_key_file)?;
        let access = Access::new(&inference, &keys(&self.admin_key, &self.admin_key_file)?)?;
        let restricted = |flag: &str, rules: &[String], prefix| {
            let mut access = access.clone();
            let outcome = rules.iter().try_for_each(|rule| access.restrict(rule, prefix));
            outcome.map(|()| access).map_err(|error| error.context(flag))
        };
        Ok((
            restricted("--http-restricted-api", &self.http_restricted_api, "")?,
            restricted(
                "--grpc-restricted-protocol",
                &self.grpc_restricted_protocol,
                "triton-grpc-protocol-",
            )?,
        ))
    }

    /// Whether inference needs a key or a restricted API's header.
    pub fn guards_inference(&self) -> bool {
        let rules = self.http_restricted_api.iter().chain(&self.grpc_restricted_protocol);
        let mut apis = rules.filter_map(|rule| rule.split_once(':')).flat_map(|it| it.0.split(','));
        !(self.api_key.is_empty() && self.api_key_file.is_empty())
            || apis.any(|api| api == "inference")
    }

    pub fn policy(&self) -> Policy {
        Policy {
            shared_memory: self.allow_client_shm,
            files: self.allow_client_files,
            shares_caches: self.share_caches,
        }
    }

    pub fn cors(&self) -> Result<Cors> {
        Cors::new(&self.cors_origin)
    }

    pub fn sandbox(&self) -> Option<Sandbox> {
        self.trust_request_chat_template.then_some(Sandbox(|| {
            // This name still works after the binary has been replaced on the disk.
            let own = PathBuf::from("/proc/self/exe");
            let mut command = Command::new(if own.exists() {
                own
            } else {
                std::env::current_exe().unwrap_or(own)
            });
            // The allocator's usual first reservation would count for nothing against the limit.
            command.arg("render-template").env("MIMALLOC_ARENA_RESERVE", "32MiB");
            command
        }))
    }
}

fn keys(given: &[String], files: &[PathBuf]) -> Result<Vec<String>> {
    given.iter().try_for_each(|key| check_secret(key))?;
    let mut keys = given.to_vec();
    for file in files {
        let (text, before) = (read_text(file)?, keys.len());
        let text = String::from_utf8_lossy(&text);
        let lines = text.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
        keys.extend(lines.map(str::to_owned));
        if keys.len() == before {
            return Err(Error::invalid(format!(
                "{} holds no key; write one on each line",
                file.display()
            )));
        }
    }
    Ok(keys)
}

/// An empty variable in a script leaves a flag with no value, and it would take the next flag for one.
pub fn check_secret(secret: &str) -> Result<()> {
    match secret.starts_with("--") {
        true => Err(Error::invalid(
            "a key or secret begins with --, so its flag may have lost its value; check the command line",
        )),
        false => Ok(()),
    }
}
