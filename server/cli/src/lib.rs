//! The `despina` command: flags, wiring, start-up and shutdown. Only this crate knows all the others.
//!
//! It must never handle a request or a socket itself. The network server is `despina-net`, and the
//! log is `despina-telemetry`.

#[allow(unsafe_code)]
mod allocator;
mod call;
mod certificates;
mod chat;
mod check;
mod doctor;
mod environment;
mod llm_flags;
mod loading;
#[allow(unsafe_code)]
mod process;
mod serve;

use std::io::{self, Write};

use clap::{CommandFactory, FromArgMatches, Parser, ValueEnum};
use despina_openai::Sandbox;
use despina_tensor::Result;
use despina_text::grammar::dry_run;

pub use self::allocator::Allocator;

/// An inference server for Triton model repositories and language models
#[derive(Parser)]
#[command(name = "despina", version, args_override_self = true, infer_long_args = true)]
enum Command {
    /// Serve models over KServe v2 and OpenAI's API
    // KServe's Triton runtime passes the program's name as the first argument.
    #[command(alias = "tritonserver")]
    Serve(Box<serve::ServeFlags>),
    /// Validate a repository, a model's folder or a config, without serving it
    Check(check::CheckFlags),
    /// Put a library that is found at run time into Despina's cache
    Install { library: Library },
    /// List a running v2 server's models, or show one
    Models(call::models::ModelsFlags),
    /// Call a running v2 server's model, with JSON or .npy files
    Infer(call::infer::InferFlags),
    /// Talk to a running server's language model
    Chat(chat::Flags),
    /// Show what was found on this machine, and how to get the rest
    Doctor(doctor::Flags),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// The server runs this for a request's own chat template
    #[command(hide = true)]
    RenderTemplate,
    /// The server runs this before it compiles a request's constraint
    #[command(name = dry_run::SUBCOMMAND, hide = true)]
    TryGrammar,
    /// The server runs this before it gives a file to llama.cpp
    #[cfg(feature = "llama-cpp")]
    #[command(name = despina_llm::DRY_RUN_SUBCOMMAND, hide = true)]
    DryRunGguf { file: std::path::PathBuf },
}

#[derive(Clone, Copy, ValueEnum)]
enum Library {
    /// From the official wheel, with pip or uv
    Onnxruntime,
    /// The same with the CUDA and TensorRT providers
    OnnxruntimeGpu,
}

/// Runs the command line, and exits. This must be the first thing that the process does.
pub fn main() -> ! {
    process::prepare();
    allocator::allow_huge_pages();
    allocator::limit_glibc_free_memory();
    #[cfg(feature = "llama-cpp")]
    despina_llm::enable_dry_runs();
    dry_run::enable();
    let matches = environment::parse_with_variables(Command::command());
    let outcome = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Serve(flags) => serve::run(*flags),
        Command::Check(flags) => check::run(&flags),
        Command::Install { library: Library::Onnxruntime } => install("onnxruntime"),
        Command::Install { library: Library::OnnxruntimeGpu } => install("onnxruntime-gpu"),
        Command::Models(flags) => call::models::run(&flags),
        Command::Infer(flags) => call::infer::run(&flags),
        Command::Chat(flags) => chat::run(&flags),
        Command::Doctor(flags) => doctor::run(&flags),
        Command::Completions { shell } => print_completions(shell),
        Command::RenderTemplate => process::confine(Sandbox::MEMORY_BYTES, Sandbox::TIME)
            .and_then(|()| despina_openai::render_for_parent()),
        Command::TryGrammar => process::confine(dry_run::MEMORY_BYTES, dry_run::CPU_TIME)
            .and_then(|()| dry_run::run_for_parent()),
        #[cfg(feature = "llama-cpp")]
        Command::DryRunGguf { file } => process::confine(u64::MAX, despina_llm::DRY_RUN_TIME_LIMIT)
            .and_then(|()| despina_llm::dry_run_gguf(&file)),
    };
    despina_telemetry::log::finish(outcome.as_ref().err().map(|error| {
        let note = environment::note_for_error(Command::command(), &matches, error);
        format!("error: {error}\n{note}")
    }));
    process::exit(outcome.is_ok())
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "despina", &mut script);
    print_line(String::from_utf8_lossy(&script));
    Ok(())
}

/// Installs ONNX Runtime from the Python wheel of this name.
fn install(wheel: &str) -> Result<()> {
    print_line(format_args!("Fetching the {wheel} wheel..."));
    let (path, version) = despina_onnx::install(wheel)?;
    print_line(format_args!("Installed ONNX Runtime {version} at {}", path.display()));
    Ok(())
}

/// Prints a line to standard output. Unlike `println!`, it does not panic if the pipe has closed.
fn print_line(line: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{line}");
}
