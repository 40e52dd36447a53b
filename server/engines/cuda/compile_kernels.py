#!/usr/bin/env python3
"""Compiles the CUDA C in kernels/ to the PTX in ptx/, which the server embeds.

It needs the package nvidia-cuda-nvrtc-cu12 12.0.140, which the tests' environment has, and no GPU.
That version writes PTX 8.0, which is the newest that driver 525 takes.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
NVRTC_VERSION = "12.0.140"
# Without --fmad=false the compiler would choose where to round, and might choose differently in two
# kernels that must give the same bits.
OPTIONS = ("--gpu-architecture=compute_80", "--std=c++17", "--fmad=false", "-default-device")
QUANTIZED_FORMATS = ("int8", "int6", "uint5", "int4", "uint4", "int3", "uint2", "fp8", "fp4")


@dataclass(frozen=True)
class Module:
    """A source file, and the macros that it is compiled with."""

    source: str
    macros: tuple[str, ...] = ()


MODULES = {
    **{
        name: Module(f"{name}.cu")
        for name in ("attention", "draw", "experts", "heads", "recurrent", "rows")
    },
    "matmul_f16": Module("matmul.cu", ("FORMAT=f16",)),
    **{
        f"matmul_{name}": Module("matmul.cu", (f"FORMAT={name}", "IS_QUANTIZED"))
        for name in QUANTIZED_FORMATS
    },
}


def read_sources() -> dict[str, str]:
    """Returns the text of each source file and header, by its name."""
    return {path.name: path.read_text("utf-8") for path in (FOLDER / "kernels").glob("*.cu*")}


def load_nvrtc() -> ctypes.CDLL:
    package = distribution("nvidia-cuda-nvrtc-cu12")
    if package.version != NVRTC_VERSION:
        raise SystemExit(
            f"NVRTC is {package.version}, and must be {NVRTC_VERSION}; run tests/setup"
        )
    folder = Path(str(package.locate_file("nvidia/cuda_nvrtc/lib")))
    # NVRTC looks for this library by name, and finds it once it is loaded.
    ctypes.CDLL(str(folder / "libnvrtc-builtins.so.12.0"))
    return ctypes.CDLL(str(folder / "libnvrtc.so.12"))


def c_strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def compile_module(name: str, sources: Mapping[str, str]) -> str:
    """Returns the PTX of one of MODULES. A warning counts as an error."""
    nvrtc = load_nvrtc()
    module = MODULES[name]
    headers = [header for header in sources if header.endswith(".cuh")]
    program = ctypes.c_void_p()
    if nvrtc.nvrtcCreateProgram(
        ctypes.byref(program),
        sources[module.source].encode(),
        module.source.encode(),
        len(headers),
        c_strings([sources[header] for header in headers]),
        c_strings(headers),
    ):
        raise RuntimeError("NVRTC cannot start")

    def text_of(what: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value.decode()

    try:
        options = [*OPTIONS, *(f"--define-macro={macro}" for macro in module.macros)]
        status = nvrtc.nvrtcCompileProgram(program, len(options), c_strings(options))
        if (log := text_of("ProgramLog")) or status:
            raise RuntimeError(f"{name} does not compile cleanly:\n{log}")
        # Comments and empty lines are a quarter of the text.
        lines = (line.strip() for line in text_of("PTX").splitlines())
        return "".join(f"{line}\n" for line in lines if line and not line.startswith("//"))
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def main() -> None:
    sources = read_sources()
    for name in MODULES:
        path = FOLDER / "ptx" / f"{name}.ptx"
        ptx = compile_module(name, sources)
        if not path.exists() or path.read_text("utf-8") != ptx:
            path.write_text(ptx, "utf-8")
            print(f"Wrote {path.name}")


if __name__ == "__main__":
    main()
