"""NVIDIA's compilers and headers, which tests/setup installs in target/venv-cuda."""

import platform
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from harness import ROOT

CRATE = ROOT / "server/engines/cuda"
SCRIPT = runpy.run_path(str(CRATE / "compile_kernels.py"))
MODULES = list(SCRIPT["MODULES"])

needs_nvrtc = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="NVRTC 12.0 was built only for x86"
)


def installed(path=""):
    return next((ROOT / "target/venv-cuda/lib").glob("*/site-packages")) / path


def committed_ptx(module):
    return (CRATE / f"ptx/{module}.ptx").read_text()


def read_sources():
    return SCRIPT["read_sources"]()


def compile_module(name, sources):
    # NVRTC leaves its thread in the C locale, in which Python reads and writes files as ASCII.
    with (
        mock.patch.object(sys, "path", [str(installed()), *sys.path]),
        ThreadPoolExecutor() as pool,
    ):
        return pool.submit(SCRIPT["compile_module"], name, sources).result()
