//! The flags that say who may call, and what a caller may bring.

use std::{path::PathBuf, process::Command};

use clap::{ArgAction::Set, Args, builder::BoolishValueParser};
use despina_core::config::read_text;
use despina_openai::Sandbox;
use despina_tensor::{Error, Result};
use despina_web::{Cors, Keys};

#[derive(Args)]
#[command(next_help_heading = "Access")]
pub struct AccessFlags {
    /// A key that callers must send, but for health and metrics; may be repeated
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    api_key: Vec<String>,

    /// A file with a key on each line; may be repeated
    #[arg(long, value_name = "FILE")]
    api_key_file: Vec<PathBuf>,

    /// An origin whose web pages may call the HTTP port, or * for any; may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,

    /// An address whose tensors the server may take by reference; may be repeated
    #[arg(long, value_name = "HOST[:PORT]|ADDRESS/BITS")]
    pub allow_reference_from: Vec<despina_v2::Source>,

    /// Let a chat request bring its own chat_template
    #[arg(long, value_name = "BOOL", action = Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    trust_request_chat_template: bool,
}

impl AccessFlags {
    pub fn keys(&self) -> Result<Keys> {
        let mut keys = self.api_key.clone();
        for file in &self.api_key_file {
            let (text, before) = (read_text(file)?, keys.len());
            let text = String::from_utf8_lossy(&text);
            let lines = text
                .lines()
                .map(str::trim)
                .filter(|line| !line.is_empty() && !line.starts_with('#'));
            keys.extend(lines.map(str::to_owned));
            if keys.len() == before {
                return Err(Error::invalid(format!(
                    "{} holds no key; write one on each line",
                    file.display()
                )));
            }
        }
        Keys::new(keys.iter().map(String::as_str))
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
