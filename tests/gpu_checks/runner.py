"""Runs the parts, each in its own process and under a time limit, and sums up their results."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .results import FAILED, PASSED, SKIPPED

TESTS = Path(__file__).resolve().parent.parent
MODELS = ("numpy", "ml_dtypes", "safetensors", "tokenizers")
TORCH = (*MODELS, "torch", "transformers")


@dataclass
class Part:
    summary: str
    packages: tuple[str, ...] = ()


PARTS = {
    "doctor": Part("runs the engine's self-check of every op and weight format"),
    "families": Part("compares a tiny model of each family with transformers", TORCH),
    "encoders": Part("compares tiny encoders with sentence-transformers' results", MODELS),
    "invariance": Part("checks that no answer depends on its batch", MODELS),
    "large": Part("does both for models with the shapes of Llama 1B and 8B", TORCH),
    "speed": Part("prints the table of speed targets; a missed target is no failure", TORCH),
    "ipc": Part("checks CUDA shared memory, and times it against in-band tensors", ("numpy",)),
    "sanitizer": Part("runs the self-check under compute-sanitizer"),
}
# The parts of a stage run side by side. Each stage has a share of the time, and also gets what the
# earlier ones have left. The first fills the driver's cache of compiled kernels. The last three run
# alone, since they measure time or free memory, or would hold up other work on the GPU.
STAGES = [
    (["doctor"], 0.15),
    (["families", "encoders", "invariance", "large"], 0.23),
    (["speed"], 0.32),
    (["ipc"], 0.15),
    (["sanitizer"], 0.13),
]
STAND_IN_NOTICE = (
    "This is the stand-in driver. It shows nothing about a GPU, and its figures mean nothing."
)


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="tests/gpu",
        description="Checks a built Despina on a real GPU, and measures it. It needs no network.",
        epilog="parts:\n" + "\n".join(f"  {name:12}{part.summary}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("binary", nargs="?", default=TESTS.parent / "target/release/despina")
    parser.add_argument("--parts", help="the parts to run, with commas between them")
    parser.add_argument("--minutes", type=float, default=10, help="the time limit (default: 10)")
    parser.add_argument(
        "--stand-in", action="store_true", help="try these checks without a GPU, on tiny shapes"
    )
    options = parser.parse_args()
    options.parts = options.parts.split(",") if options.parts else list(PARTS)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if not (binary := shutil.which(options.binary)):
        parser.error(f"{options.binary} is no program; build it with `cargo build --release`")
    options.binary = os.path.abspath(binary)
    return options


def start_part(name, setup, log):
    command = [sys.executable, "-u", "-m", f"{__package__}.part", name, json.dumps(setup)]
    paths = [TESTS, TESTS.parent / "benches", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TMPDIR": setup["folder"],
        "no_proxy": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    with log.open("wb") as output:
        return subprocess.Popen(
            [*command, *PARTS[name].packages],
            stdout=output,
            stderr=output,
            env=environment,
            start_new_session=True,
        )


def end_part(process):
    """Ends a part together with the servers that it has started, which are in its process group."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_stage(names, setup, folder):
    """Yields the name and the output of each part."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for name in names:
            own = stack.enter_context(tempfile.TemporaryDirectory(dir=folder))
            processes[name] = start_part(name, setup | {"folder": own}, folder / f"{name}.log")
            stack.callback(end_part, processes[name])
        for name, process in processes.items():
            try:
                status = process.wait(max(0, setup["deadline"] - time.monotonic()))
                ending = f"{FAILED}{name} ended with status {status}\n" if status else ""
            except subprocess.TimeoutExpired:
                ending = f"{FAILED}{name} ran out of time; --minutes gives it more\n"
            end_part(process)
            output = (folder / f"{name}.log").read_text(errors="replace")
            yield name, f"{output.rstrip()}\n{ending}"


def run_parts(options, folder):
    """Prints each part's output, and returns all of their lines."""
    setup = {"binary": options.binary, "stand_in": {}}
    if options.stand_in:
        import stand_in

        setup["stand_in"] = stand_in.build(folder, devices=1, memory_bytes=16 << 30)
    stages = [([name for name in names if name in options.parts], share) for names, share in STAGES]
    stages = [(names, share) for names, share in stages if names]
    # Stages that are left out give their shares to the others.
    scale = sum(share for _, share in STAGES) / sum(share for _, share in stages)
    began = deadline = time.monotonic()
    lines = []
    for names, share in stages:
        deadline += 60 * options.minutes * share * scale
        for name, output in run_stage(names, setup | {"deadline": deadline}, folder):
            print(f"\n## {name} (after {time.monotonic() - began:.0f} s)\n\n{output}", end="")
            lines += output.splitlines()
    return lines


def main():
    options = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    # The parts and the folder are then cleaned up as they are after Ctrl-C.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("tests/gpu was stopped"))
    with tempfile.TemporaryDirectory(prefix="despina-gpu-") as folder:
        lines = run_parts(options, Path(folder))
    passed, failed, skipped = (
        [line for line in lines if line.startswith(result)] for result in (PASSED, FAILED, SKIPPED)
    )
    print("\n## Summary\n", *skipped, *failed, sep="\n")
    print(f"{len(passed)} passed, {len(failed)} failed, {len(skipped)} skipped")
    if options.stand_in:
        print(STAND_IN_NOTICE)
    return 0 if passed and not failed else 1
