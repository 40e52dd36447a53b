//! `despina doctor`

use std::path::PathBuf;

use clap::Args;
use despina_cpu::Isa;
use despina_tensor::{Device, Error, Result};

use crate::{loading::available_threads, say};

#[derive(Args)]
pub struct Flags {
    /// The interpreter or environment of Python models [default: the active one]
    #[arg(long, value_name = "PATH", env = "DESPINA_PYTHON")]
    python: Option<PathBuf>,
}

/// All that it looks for is optional, so what is missing is no failure.
pub fn run(flags: &Flags) -> Result<()> {
    let (runtime, gpus) = (despina_onnx::installed(), Device::count());
    let has_cuda = runtime.as_ref().is_ok_and(|it| it.as_ref().is_some_and(|it| it.has_cuda));
    let missing = "none; the built-in engine serves the models that it can run exactly, and `despina install onnxruntime` gets the rest";
    let lines = [
        ("Despina", Ok(env!("CARGO_PKG_VERSION").to_owned())),
        ("CPU", Ok(cpu())),
        (
            "Memory",
            Ok(format!("{:.1} GiB", gibibytes(despina_base::memory::machine_bytes() as u64))),
        ),
        ("Shared memory", shared_memory()),
        (
            "ONNX Runtime",
            runtime.map(|it| {
                it.map_or(missing.to_owned(), |it| format!("{} at {}", it.name, it.path.display()))
            }),
        ),
        ("CUDA", gpus.map(|count| cuda(count, has_cuda))),
        ("Python", despina_python::survey(flags.python.as_deref())),
        ("llama.cpp", Ok(llama_cpp())),
    ];
    for (subject, finding) in lines {
        say(format_args!("{subject:15}{}", finding.unwrap_or_else(|error| error.to_string())));
    }
    Ok(())
}

fn cpu() -> String {
    let kernels = Vec::from_iter(Isa::available().map(Isa::name));
    let advice = match kernels.len() {
        1 => "; language models will be slow without AVX2 or NEON",
        _ => "",
    };
    let (family, threads) = (std::env::consts::ARCH, available_threads());
    format!("{family}, {threads} cores to use; kernels: {}{advice}", kernels.join(", "))
}

fn shared_memory() -> Result<String> {
    let found = rustix::fs::statvfs("/dev/shm")
        .map_err(|error| Error::unavailable(format!("/dev/shm: {error}")))?;
    let free = gibibytes(found.f_bavail * found.f_frsize);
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
    match features.into_iter().find(|feature| feature.1) {
        Some((device, _)) => format!("built in, for {device}"),
        None => "not built in; for language models on a GPU, install with --features cuda or metal"
            .to_owned(),
    }
}

fn gibibytes(byte_size: u64) -> f64 {
    byte_size as f64 / f64::from(1 << 30)
}
