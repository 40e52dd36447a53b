"""Registers the operators that a saved PyTorch model uses and PyTorch itself lacks."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
import zipfile

import torch
import triton_python_backend_utils as pb_utils

# For each namespace of operators, the module that registers them and the package that has it.
# Triton links the libraries of torchvision and Torch-TensorRT.
PROVIDERS = {
    "torchvision": ("torchvision", "torchvision"),
    "image": ("torchvision", "torchvision"),
    "tensorrt": ("torch_tensorrt", "torch-tensorrt"),
    "torchaudio": ("torchaudio", "torchaudio"),
    "torchtext": ("torchtext", "torchtext"),
    "torchao": ("torchao", "torchao"),
    "fbgemm": ("fbgemm_gpu", "fbgemm-gpu"),
    "torch_cluster": ("torch_cluster", "torch-cluster"),
    "torch_scatter": ("torch_scatter", "torch-scatter"),
    "torch_sparse": ("torch_sparse", "torch-sparse"),
}
# As TorchScript and exported programs write a use of one, and as AOTInductor's packages do.
USE = re.compile(rb'(?:\b(?:ops|classes)\.|"(?=\w+::))(\w+)(?:\.|::)(\w+)')


def load_libraries(names: list[str]) -> None:
    """Those of `op_library_filename`. A relative path begins in the version's or model's folder."""
    version_folder = pb_utils.get_model_dir()
    for name in names:
        folders = (version_folder, os.path.dirname(version_folder))
        paths = [os.path.join(folder, name) for folder in folders]
        path = next(filter(os.path.isfile, paths), None)
        if path is None:
            raise pb_utils.TritonModelException(
                f"op_library_filename {paths[0]} does not exist; put the library there"
            )
        try:
            torch.ops.load_library(path)
        except OSError as error:
            raise pb_utils.TritonModelException(
                f"op_library_filename {path} does not load ({error.__cause__ or error}); "
                f"build it for PyTorch {torch.__version__}"
            ) from None


def import_providers(file: str) -> list[str]:
    """Imports only what the model uses, since each package costs time and memory.

    Gives advice about each package that did not help, in case the model then fails to load.
    """
    advice = {}
    for namespace, name in sorted(uses(file)):
        if namespace not in PROVIDERS or is_registered(namespace, name):
            continue
        module, package = PROVIDERS[namespace]
        if package in advice:
            continue
        install = f"`{sys.executable} -m pip install {package}`"
        problem = None
        if importlib.util.find_spec(module) is None:
            problem = f"needs the package '{package}'; run {install}"
        else:
            try:
                importlib.import_module(module)
                reason = "lacks it"
            except Exception as error:
                reason = f"fails to import ({error})"
            if not is_registered(namespace, name):
                problem = (
                    f"is from '{package}', which {reason}; install the version that fits "
                    f"PyTorch {torch.__version__} and the model, as with {install}"
                )
        if problem:
            advice[package] = f"the operator {namespace}::{name} {problem}"
    return list(advice.values())


def uses(file: str) -> set[tuple[str, str]]:
    """The namespace and name of each operator and custom class in the model's code."""
    found = set()
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.endswith((".py", ".json")):
                found.update(USE.findall(archive.read(member)))
    return {(namespace.decode(), name.decode()) for namespace, name in found}


def is_registered(namespace: str, name: str) -> bool:
    """A second registration would end the process, so a library that has it comes first."""
    for registry in (torch.ops, torch.classes):
        try:
            getattr(getattr(registry, namespace), name)
        except (AttributeError, RuntimeError):
            continue
        return True
    return False
