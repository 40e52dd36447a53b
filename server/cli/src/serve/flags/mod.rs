//! The flags of `despina serve`. Where Triton has a flag for the same purpose, ours has its name.
//!
//! The doc comments on flags and their values are the text of `--help`.

mod access;
mod cluster;
mod tls;
mod traces;
mod unsupported;

use std::path::PathBuf;

use clap::{ArgAction::Set, Args, ValueEnum, builder::BoolishValueParser as Boolish, value_parser};
use despina_core::{scheduler::QueueLimits, settings::LogOptions};

pub use self::access::check_secret;
use self::{
    access::AccessFlags, cluster::ClusterFlags, tls::TlsFlags, traces::TraceFlags,
    unsupported::UnsupportedFlags,
};
use crate::loading::LoadFlags;

#[derive(Args)]
#[command(
    after_help = "Each flag can also be set in the environment: DESPINA_HTTP_PORT stands for --http-port."
)]
pub struct ServeFlags {
    /// A language model: a folder, a GGUF file, a hub id, or HUB-ID:Q4_K_M for a GGUF file there
    #[arg(value_name = "[NAME=]SOURCE", required_unless_present_any = ["model_repository", "role"])]
    pub sources: Vec<String>,

    /// A folder of models, or one at s3://, gs:// or as://; may be repeated
    #[arg(long, alias = "model-store", value_name = "DIR")]
    pub model_repository: Vec<PathBuf>,

    /// The CPU budget [default: the cores that the process may use]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,

    /// The server's name in its metadata
    #[arg(long, default_value = "despina")]
    pub id: String,

    /// How long a stopping server waits for its requests
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    pub exit_timeout_secs: u32,

    #[command(flatten)]
    pub control: ControlFlags,
    #[command(flatten)]
    pub loading: LoadFlags,
    #[command(flatten)]
    pub network: NetworkFlags,
    #[command(flatten)]
    pub access: AccessFlags,
    #[command(flatten)]
    pub tls: TlsFlags,
    #[command(flatten)]
    pub cluster: ClusterFlags,
    #[command(flatten)]
    pub limits: LimitFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub traces: TraceFlags,
    #[command(flatten)]
    pub unsupported: UnsupportedFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ControlModeFlag {
    /// Load every model at the start
    None,
    /// Also follow changes to the repositories
    Poll,
    /// Load and unload when a client asks
    Explicit,
    /// Also load a model at its first request, and unload idle ones to make room
    OnDemand,
}

#[derive(Args)]
#[command(next_help_heading = "Model control")]
pub struct ControlFlags {
    /// When models are loaded and unloaded
    #[arg(long, value_name = "MODE", default_value = "none", ignore_case = true)]
    pub model_control_mode: ControlModeFlag,

    /// In explicit or on-demand mode, a model to load at the start, or * for all; may be repeated
    #[arg(long, value_name = "NAME")]
    pub load_model: Vec<String>,

    /// In on-demand mode, the memory for models, such as 8G [default: half of what the process may use]
    #[arg(long, value_name = "BYTES", value_parser = parse_byte_size)]
    pub model_memory_budget: Option<usize>,

    /// In poll mode, the time between looks at the repositories
    #[arg(long, value_name = "SECONDS", default_value_t = 15)]
    pub repository_poll_secs: u32,

    /// Exit if a model fails to load at the start
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub exit_on_error: bool,

    /// Report not ready while a model that failed at the start is still broken
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub strict_readiness: bool,

    /// How many models load at once, at the start or on demand
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=1024))]
    pub model_load_thread_count: u16,

    /// How often to try again when a version fails to load
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub model_load_retry_count: u32,
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// The address of all three ports; 0.0.0.0 opens them to other machines
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    pub host: String,

    /// [default: --host]
    #[arg(long, value_name = "ADDRESS")]
    pub http_address: Option<String>,
    #[arg(long, value_name = "PORT", default_value_t = 8000)]
    pub http_port: u16,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub allow_http: bool,
    /// Let several servers share the HTTP port
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    pub reuse_http_port: bool,

    /// [default: --host]
    #[arg(long, value_name = "ADDRESS")]
    pub grpc_address: Option<String>,
    #[arg(long, value_name = "PORT", default_value_t = 8001)]
    pub grpc_port: u16,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub allow_grpc: bool,
    /// Let several servers share the gRPC port
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    pub reuse_grpc_port: bool,
    /// Every level but none compresses alike
    #[arg(long, value_name = "LEVEL", default_value = "none", ignore_case = true, value_parser = ["none", "low", "medium", "high"])]
    pub grpc_infer_response_compression_level: String,
    /// The silence after which a gRPC connection is pinged [default: never]
    #[arg(long, value_name = "MS", value_parser = value_parser!(u32).range(1..))]
    pub grpc_keepalive_time: Option<u32>,
    /// How long a ping's answer may take before the connection is closed
    #[arg(long, value_name = "MS", default_value_t = 20_000, value_parser = value_parser!(u32).range(1..))]
    pub grpc_keepalive_timeout: u32,

    /// [default: the HTTP address]
    #[arg(long, value_name = "ADDRESS")]
    pub metrics_address: Option<String>,
    #[arg(long, value_name = "PORT", default_value_t = 8002)]
    pub metrics_port: u16,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub allow_metrics: bool,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    pub allow_cpu_metrics: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
pub struct LimitFlags {
    /// The largest HTTP body, before and after decompression
    #[arg(long, value_name = "BYTES", default_value_t = 256 << 20, value_parser = parse_positive)]
    pub http_max_input_size: usize,

    /// The largest gRPC message, before and after decompression
    #[arg(long, value_name = "BYTES", default_value_t = i32::MAX as usize, value_parser = parse_positive)]
    pub grpc_max_message_size: usize,

    /// The most that bodies and messages hold together until a model has them; a lone one may be larger
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 30, value_parser = parse_positive)]
    pub max_incoming_bytes: usize,

    /// The most that unread answers hold together; clients that have stopped reading get an eighth
    #[arg(long, value_name = "BYTES", default_value_t = 4 << 30, value_parser = parse_positive)]
    pub max_outgoing_bytes: usize,

    /// The most connections to each port
    #[arg(long, value_name = "N", default_value_t = 16_384, value_parser = value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// How long a client has for its handshake, its headers, and each 16 KiB that it sends or reads
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = value_parser!(u64).range(1..=86_400))]
    pub client_timeout_secs: u64,

    /// How long a connection is kept with no call, or 0 for ever
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    pub idle_timeout_secs: u32,

    /// The most requests that wait for one model, unless its config has max_queue_size
    #[arg(long, value_name = "N", default_value_t = QueueLimits::DEFAULT.requests, value_parser = parse_positive)]
    pub max_queue_size: usize,

    /// The most bytes that wait for one model
    #[arg(long, value_name = "BYTES", default_value_t = QueueLimits::DEFAULT.bytes, value_parser = parse_positive)]
    pub max_queue_bytes: usize,

    /// The most bytes on offer by reference, and the most that are fetched by reference at once
    #[arg(long, value_name = "BYTES", default_value_t = despina_plane::ReferenceLimits::DEFAULT.bytes, value_parser = parse_positive)]
    pub max_reference_bytes: usize,

    /// How long an output that is offered by reference waits to be taken
    #[arg(long, value_name = "SECONDS", default_value_t = despina_plane::ReferenceLimits::DEFAULT.lifetime.as_secs(), value_parser = value_parser!(u64).range(1..=86_400))]
    pub reference_lifetime_secs: u64,
}

#[derive(Args)]
#[command(next_help_heading = "Log")]
pub struct LogFlags {
    /// 1 adds failed requests and ONNX Runtime's warnings; 2 adds the network libraries
    #[arg(long, value_name = "LEVEL", default_value_t = 0, value_parser = parse_verbosity)]
    log_verbose: u32,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    log_info: bool,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    log_warning: bool,
    #[arg(long, value_name = "BOOL", default_value = "true", action = Set, value_parser = Boolish::new())]
    log_error: bool,
    /// default and ISO8601 differ in how times are written; json gives an object on each line
    #[arg(long, value_name = "FORMAT", default_value = "default", value_parser = ["default", "ISO8601", "json"])]
    log_format: String,
    /// Write a line for each call, with its id, status and duration [default: true in JSON]
    #[arg(long, value_name = "BOOL", action = Set, value_parser = Boolish::new(), num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    log_requests: Option<bool>,
    /// Append to this file, in place of standard error
    #[arg(long, value_name = "FILE")]
    log_file: Option<String>,
}

impl ServeFlags {
    /// Returns whether the command line names a model or a repository.
    pub fn has_models(&self) -> bool {
        !(self.sources.is_empty() && self.model_repository.is_empty())
    }
}

impl LimitFlags {
    /// Returns the limits on the queue of each model.
    pub fn queue(&self) -> QueueLimits {
        QueueLimits { requests: self.max_queue_size, bytes: self.max_queue_bytes }
    }
}

impl LogFlags {
    pub fn options(&self) -> LogOptions {
        LogOptions {
            file: self.log_file.clone().unwrap_or_default(),
            info: self.log_info,
            warning: self.log_warning,
            error: self.log_error,
            verbose_level: self.log_verbose,
            iso8601: self.log_format == "ISO8601",
            is_json: self.log_format == "json",
        }
    }

    /// Returns whether the log has a line for each call.
    pub fn logs_requests(&self) -> bool {
        self.log_requests.unwrap_or(self.log_format == "json")
    }
}

fn parse_positive(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count > 0).ok_or("expected a whole number, 1 or more")
}

fn parse_byte_size(text: &str) -> Result<usize, String> {
    despina_base::byte_size::parse(text).map_err(|expected| format!("expected {expected}"))
}

/// Parses `--log-verbose`, for which Triton also takes true and false.
fn parse_verbosity(text: &str) -> Result<u32, &'static str> {
    match text.to_lowercase().as_str() {
        "true" => Ok(1),
        "false" => Ok(0),
        number => number.parse().map_err(|_| "expected a whole number"),
    }
}
