"""Checks CUDA shared memory and references on a real GPU, and times them against in-band tensors.

It needs libcudart. Checks that need PyTorch, tritonclient[grpc] or ONNX Runtime's CUDA provider say
so if they are skipped.
"""

from ..results import SKIPPED


def run(setup):
    if setup.stand_in:
        print(f"{SKIPPED}ipc, because libcudart needs a real driver; test_cuda.py tests IPC here")
        return
    # Importing the checks opens the GPU.
    from .checks import run_all

    run_all(setup)
