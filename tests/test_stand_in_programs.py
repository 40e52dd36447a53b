"""Runs what NVRTC makes of ordinary CUDA C on the stand-in, and compares it with Python. NVIDIA's
maths functions depend on exact rounding and bit tricks, so they test many instructions at once."""

import math

import numpy as np
import pytest
import stand_in
from cuda_tools import compile_module, needs_nvrtc

pytestmark = needs_nvrtc

THREADS = 256


def run(folder, body, values):
    """`body` sets `x`, which is at first the thread's value."""
    c_type = {"float32": "float", "uint64": "unsigned long long"}[values.dtype.name]
    source = f"""extern "C" __global__ void run({c_type} *values) {{
        {c_type} x = values[threadIdx.x]; {body}; values[threadIdx.x] = x; }}"""
    gpu = stand_in.Gpu(stand_in.build(folder))
    address = gpu.upload(values)
    # The source takes the place of one module's, to be compiled with the same options.
    function = gpu.function(compile_module("rows", {"rows.cu": source}), "run")
    gpu.launch(function, address, threads=THREADS)
    return gpu.download(address, THREADS, values.dtype)


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("expf(x)", math.exp),
        ("logf(fabsf(x))", lambda x: math.log(abs(x))),
        ("log1pf(x * x)", lambda x: math.log1p(x * x)),
        ("powf(fabsf(x), 2.5f)", lambda x: abs(x) ** 2.5),
        ("erff(x)", math.erf),
        ("tanhf(x)", math.tanh),
        ("sinpif(x)", lambda x: math.sin(math.pi * x)),
        # Such large angles are reduced with a table in global memory and an array in local memory.
        ("cosf(x * 1048576.0f)", lambda x: math.cos(x * 1048576)),
        ("exp((double)x)", math.exp),
    ],
)
def test_nvidias_maths_functions_give_their_values(tmp_path, expression, reference):
    values = np.random.default_rng(0).normal(0, 3, THREADS).astype(np.float32)
    expected = [reference(value) for value in values.tolist()]
    np.testing.assert_allclose(run(tmp_path, f"x = {expression}", values), expected, rtol=4e-7)


def test_lanes_meet_again_after_loops_of_different_lengths(tmp_path):
    body = """unsigned steps = 0;
        for (; x != 1; steps++) {
            if (x % 2) x = 3 * x + 1;
            else while (x % 2 == 0) x /= 2;
        }
        x = steps * 1000ull + __shfl_xor_sync(~0u, steps, 1)"""

    def steps(x):
        return 0 if x == 1 else 1 + steps(3 * x + 1 if x % 2 else x // (x & -x))

    values = np.random.default_rng(0).integers(1, 1 << 40, THREADS, np.uint64)
    counts = [steps(value) for value in values.tolist()]
    expected = [1000 * counts[thread] + counts[thread ^ 1] for thread in range(THREADS)]
    assert run(tmp_path, body, values).tolist() == expected
