"""Holds the stand-in's `mma` and `ldmatrix` to CuTe's tables of which lane has which element.

A kernel and the stand-in could share one misreading of those layouts. They would then agree with
each other and not with a GPU. As in CuTe's own code, a fragment's registers hold its values in
order.
"""

import json
import subprocess

import numpy as np
import pytest
import stand_in
from cuda_tools import installed
from harness import ROOT

INCLUDES = [
    "cutlass_library/source/include",
    "nvidia/cuda_cccl/include",
    "nvidia/cuda_nvcc/include",
    "nvidia/cuda_runtime/include",
]
# Each lane loads 16 bytes from each of three arrays, and stores its %r0 to %r3 in the third.
KERNEL = """.version 8.0 .target sm_80 .address_size 64
.entry run(.param .u64 first, .param .u64 second, .param .u64 third) {
    .reg .b32 %r<14>; .reg .b64 %rd<4>; .shared .align 16 .b8 rows[512];
    mov.u32 %r12, %tid.x; mul.wide.u32 %rd0, %r12, 16;
    ld.param.u64 %rd1, [first]; add.s64 %rd1, %rd1, %rd0;
    ld.param.u64 %rd2, [second]; add.s64 %rd2, %rd2, %rd0;
    ld.param.u64 %rd3, [third]; add.s64 %rd3, %rd3, %rd0;
    ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%rd1];
    ld.global.v4.b32 {%r8, %r9, %r10, %r11}, [%rd2];
    ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd3];
    BODY
    st.global.v4.b32 [%rd3], {%r0, %r1, %r2, %r3};
}"""
PRODUCT = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32
    {%r0, %r1, %r2, %r3}, {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r0, %r1, %r2, %r3};"""
# Each lane stores a row at the offset in its %r8, and then points to that row.
LOAD = """mov.u32 %r13, rows; add.s32 %r13, %r13, %r8;
    st.shared.v4.b32 [%r13], {%r4, %r5, %r6, %r7}; bar.sync 0;
    ldmatrix.sync.aligned.m8n8.x4MODIFIER.shared.b16 {%r0, %r1, %r2, %r3}, [%r13];"""


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    program = tmp_path_factory.mktemp("cute") / "fragment_layouts"
    includes = [f"-I{installed(folder)}" for folder in INCLUDES]
    source = ROOT / "tests/fixtures/fragment_layouts.cpp"
    subprocess.run(["g++", "-std=c++17", "-w", *includes, source, "-o", program], check=True)
    printed = json.loads(subprocess.check_output([program]))
    return {name: np.array(table) for name, table in printed.items()}


def run(folder, body, *arrays):
    gpu = stand_in.Gpu(stand_in.build(folder))
    addresses = [gpu.upload(np.ascontiguousarray(array)) for array in arrays]
    gpu.launch(gpu.function(KERNEL.replace("BODY", body), "run"), *addresses)
    return gpu.download(addresses[2], arrays[2].size, arrays[2].dtype).reshape(32, -1)


def test_mma_has_the_layouts_of_cute(tmp_path, tables):
    def fragments(matrix, table, dtype):
        return matrix.flatten(order="F")[tables[table]].astype(dtype)

    random = np.random.default_rng(0)
    # Sums of such integers are exact in any order.
    a, b, c = (random.integers(-99, 99, shape) for shape in [(16, 16), (8, 16), (16, 8)])
    padded_b = np.pad(fragments(b, "b", np.float16), [(0, 0), (0, 4)])
    sums = run(
        tmp_path, PRODUCT, fragments(a, "a", np.float16), padded_b, fragments(c, "c", np.float32)
    )
    np.testing.assert_array_equal(sums, fragments(a @ b.T + c, "c", np.float32))


@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_ldmatrix_has_the_layouts_of_cute(tmp_path, tables, modifier):
    # Each element is its own index in CuTe's numbering, and the rows lie in no order.
    rows = tables[f"source{modifier}"].astype(np.uint16)
    offsets = np.zeros((32, 4), np.uint32)
    offsets[:, 0] = 16 * np.random.default_rng(0).permutation(32)
    loaded = run(tmp_path, LOAD.replace("MODIFIER", modifier), rows, offsets, np.zeros_like(rows))
    np.testing.assert_array_equal(loaded, tables[f"target{modifier}"])
