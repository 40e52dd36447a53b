"""Plants errors in the kernels' source, and expects the self-check on the stand-in to fail.

The GPU engine's other tests pass on the same stand-in. These show that they could have failed.
"""

import os
import re

import pytest
import stand_in
from cuda_tools import committed_ptx, compile_module, needs_nvrtc, read_sources
from harness import despina

pytestmark = needs_nvrtc

FILES = {"matmul_f16": "matmul.cu", "attention": "attention.cu"}
BARRIER = re.compile(r"__sync(threads|warp)\(\);")
# Each barrier in those files, by the number of its line.
BARRIERS = [
    (module, number)
    for module, file in FILES.items()
    for number, line in enumerate(read_sources()[file].splitlines(), 1)
    if BARRIER.search(line)
]


def doctor(folder, modules, sources, **settings):
    """Runs the self-check with these modules compiled from `sources`."""
    env = stand_in.build(folder, devices=1, log=1, **settings)
    for module in modules:
        stand_in.replace_module(env, committed_ptx(module), compile_module(module, sources))
    done = despina("doctor", env=os.environ | env)
    assert stand_in.counters(env)["replaced_module"] == len(modules)
    return done


def check_fails(done, cause):
    assert (done.returncode, "self-check failed" in done.stdout) == (1, True), done.stdout
    assert re.search(cause, done.stdout + done.stderr), done.stdout + done.stderr


def edited(file, old, new):
    sources = read_sources()
    assert sources[file].count(old) == 1
    return sources | {file: sources[file].replace(old, new)}


def test_the_source_as_it_is_passes_with_every_block_checked_for_races(tmp_path):
    done = doctor(tmp_path, FILES, read_sources(), race_blocks=1 << 30, global_races=1)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "self-check passed" in done.stdout


@pytest.mark.parametrize(("module", "number"), BARRIERS)
def test_a_missing_barrier_is_a_race(tmp_path, module, number):
    sources = read_sources()
    lines = sources[FILES[module]].splitlines()
    lines[number - 1] = BARRIER.sub(";", lines[number - 1])
    check_fails(doctor(tmp_path, [module], sources | {FILES[module]: "\n".join(lines)}), "a race")


@pytest.mark.parametrize("module", FILES)
def test_a_wait_for_too_few_copies_is_a_race(tmp_path, module):
    sources = edited("instructions.cuh", '"n"(PENDING)', '"n"(PENDING + 1)')
    check_fails(doctor(tmp_path, [module], sources), "has waited for its cp.async")


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("matmul_f16", '"r"(a.y), "r"(a.z)', '"r"(a.z), "r"(a.y)'),
        ("attention", '"r"(b_low), "r"(b_high)', '"r"(b_high), "r"(b_low)'),
        ("attention", ".x4.trans.", ".x4."),
    ],
    ids=["tiles of A", "tiles of B", "transposition"],
)
def test_a_wrong_fragment_layout_gives_wrong_numbers(tmp_path, module, old, new):
    done = doctor(tmp_path, [module], edited("instructions.cuh", old, new))
    check_fails(done, "in place of|differ from the CPU")
    assert "stand-in CUDA driver:" not in done.stderr
