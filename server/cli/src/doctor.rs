//! The `despina doctor` command, which reports what this machine and this build offer.

use std::path::PathBuf;

use clap::Args;
use despina_cpu::Isa;
use despina_tensor::{Device, Error, Result};

use crate::{loading::available_threads, print_line};

#[derive(Args)]
pub struct Flags {
    /// The interpreter or environment of Python models [default: the active one]
    #[arg(long, value_name = "PATH", env = "DESPINA_PYTHON")]
    python: Option<PathBuf>,
}

/// Prints one line for each subject. All of them are optional, so the command succeeds even if one
/// is missing.
pub fn run(flags: &Flags) -> Result<()> {
    const NO_ONNX_RUNTIME: &str = "none; the built-in engine serves the models that it can run \
        exactly, and `despina install onnxruntime` gets the rest";
    let onnx_runtime = despina_onnx::installed();
    let gpus = Device::count();
    let has_cuda_provider = matches!(&onnx_runtime, Ok(Some(library)) if library.has_cuda);
    let onnx_runtime = onnx_runtime.map(|installed| match installed {
        Some(library) => format!("{} at {}", library.name, library.path.display()),
        None => NO_ONNX_RUNTIME.to_owned(),
    });
    let memory = gibibytes(despina_base::memory::machine_bytes() as u64);
    let findings = [
        ("Despina", Ok(env!("CARGO_PKG_VERSION").to_owned())),
        ("CPU", Ok(cpu())),
        ("Memory", Ok(format!("{memory:.1} GiB"))),
        ("Shared memory", shared_memory()),
        ("ONNX Runtime", onnx_runtime),
        ("CUDA", gpus.map(|count| cuda(count, has_cuda_provider))),
        ("Python", despina_python::describe_interpreter(flags.python.as_deref())),
        ("llama.cpp", Ok(llama_cpp())),
    ];
    for (subject, finding) in findings {
        print_line(format_args!(
            "{subject:15}{}",
            finding.unwrap_or_else(|error| error.to_string())
        ));
    }
    Ok(())
}

fn cpu() -> String {
    let kernels: Vec<_> = Isa::available().map(Isa::name).collect();
    let has_only_portable = kernels.len() == 1;
    let advice =
        if has_only_portable { "; language models will be slow without AVX2 or NEON" } else { "" };
    let architecture = std::env::consts::ARCH;
    let threads = available_threads();
    format!("{architecture}, {threads} cores to use; kernels: {}{advice}", kernels.join(", "))
}

fn shared_memory() -> Result<String> {
    let file_system = rustix::fs::statvfs("/dev/shm")
        .map_err(|error| Error::unavailable(format!("/dev/shm: {error}")))?;
    let free = gibibytes(file_system.f_bavail * file_system.f_frsize);
    let advice =
        if free < 0.25 { "; for clients' regions, give a container --ipc=host" } else { "" };
    Ok(format!("{free:.1} GiB free in /dev/shm{advice}"))
}

fn cuda(gpus: u32, has_provider: bool) -> String {
    match (gpus, has_provider) {
        (0, _) => "the driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES".to_owned(),
        (_, true) => format!("GPUs: {gpus}, and ONNX Runtime has its CUDA provider"),
        _ => format!(
            "GPUs: {gpus}; for ONNX models to use them, run `despina install onnxruntime-gpu`"
        ),
    }
}

fn llama_cpp() -> String {
    let features = [
        ("cuda", cfg!(feature = "cuda")),
        ("metal", cfg!(feature = "metal")),
        ("the CPU", cfg!(feature = "llama-cpp")),
    ];
    match features.into_iter().find(|&(_, is_built)| is_built) {
        Some((device, _)) => format!("built in, for {device}"),
        None => "not built in; for language models on a GPU, install with --features cuda or metal"
            .to_owned(),
    }
}

fn gibibytes(byte_size: u64) -> f64 {
    byte_size as f64 / f64::from(1 << 30)
}
