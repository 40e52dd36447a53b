//! The `despina doctor` command, which reports what this machine and this build offer.

use std::path::PathBuf;

use clap::Args;
use despina_cpu::Isa;
use despina_cuda::{Gpu, self_check};
use despina_tensor::{Device, Error, ErrorKind, Result};

use crate::{loading::available_threads, print_line};

#[derive(Args)]
pub struct Flags {
    /// The interpreter or environment of Python models [default: the active one]
    #[arg(long, value_name = "PATH", env = "DESPINA_PYTHON")]
    python: Option<PathBuf>,
}

/// Prints one line for each subject, and then for each GPU. All of them are optional, so the command
/// succeeds even if one is missing. It fails only if a GPU fails its self-check.
pub fn run(flags: &Flags) -> Result<()> {
    const NO_ONNX_RUNTIME: &str = "none; the built-in engine serves the models that it can run \
        exactly, and `despina install onnxruntime` gets the rest";
    let onnx_runtime = despina_onnx::installed();
    let gpus = Device::count();
    let gpu_count = gpus.clone().unwrap_or(0);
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
    let failed = (0..gpu_count).filter(|&ordinal| !report_gpu(ordinal)).count();
    if failed > 0 {
        return Err(Error::internal(format!("{failed} of {gpu_count} GPUs failed the self-check")));
    }
    Ok(())
}

/// Prints what the CUDA engine makes of a GPU. Returns false if the GPU fails the self-check.
fn report_gpu(ordinal: u32) -> bool {
    let subject = format!("GPU {ordinal}");
    let opened = Gpu::open(ordinal).and_then(|gpu| Ok((gpu.memory()?, gpu)));
    let (memory, gpu) = match opened {
        Ok(opened) => opened,
        Err(error) => {
            print_line(format_args!(
                "{subject:15}language models and encoders cannot use it: {error}"
            ));
            return true;
        }
    };
    let outcome = self_check::everything(&gpu);
    let verdict = match &outcome {
        Ok(()) => "the self-check passed".to_owned(),
        Err(error) => error.to_string(),
    };
    print_line(format_args!(
        "{subject:15}{}, {}, {:.1} of {:.1} GiB free; {verdict}",
        gpu.name(),
        gpu.architecture(),
        gibibytes(memory.free_bytes as u64),
        gibibytes(memory.total_bytes as u64),
    ));
    // A GPU that others have filled cannot run the check, and is not at fault.
    outcome.err().is_none_or(|error| error.kind() == ErrorKind::Unavailable)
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
        None => "not built in; for Apple's GPUs or NVIDIA's before Ampere, install with --features metal or cuda"
            .to_owned(),
    }
}

fn gibibytes(byte_size: u64) -> f64 {
    byte_size as f64 / f64::from(1 << 30)
}
