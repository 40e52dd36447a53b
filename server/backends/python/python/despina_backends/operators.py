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

# This maps a namespace of operators to the module that registers them, and to that module's
# package. Triton has the operators of torchvision and Torch-TensorRT built in, so models use them.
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
# This captures an operator's namespace and name. TorchScript and exported programs write them as
# `ops.namespace.name`, and AOTInductor's packages as `"namespace::name`.
OPERATOR_PATTERN = re.compile(rb'(?:\b(?:ops|classes)\.|"(?=\w+::))(\w+)(?:\.|::)(\w+)')


def load_libraries(names: list[str]) -> None:
    """Loads the libraries of `op_library_filename`.

    A relative path is tried in the version's folder, and then in the model's folder.
    """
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
    """Imports the packages whose operators the model uses, and no others, since each is costly.

    Returns advice about each package that did not help, to show if the model then fails to load.
    """
    advice = {}
    for namespace, name in sorted(used_operators(file)):
        if namespace not in PROVIDERS or is_registered(namespace, name):
            continue
        module, package = PROVIDERS[namespace]
        if package in advice:
            continue
        if problem := import_provider(module, package, namespace, name):
            advice[package] = f"the operator {namespace}::{name} {problem}"
    return list(advice.values())


def import_provider(module: str, package: str, namespace: str, name: str) -> str | None:
    """Imports a module. Returns why that has not registered the operator, or None if it has."""
    install = f"`{sys.executable} -m pip install {package}`"
    if importlib.util.find_spec(module) is None:
        return f"needs the package '{package}'; run {install}"
    try:
        importlib.import_module(module)
        reason = "lacks it"
    except Exception as error:
        reason = f"fails to import ({error})"
    if is_registered(namespace, name):
        return None
    return (
        f"is from '{package}', which {reason}; install the version that fits "
        f"PyTorch {torch.__version__} and the model, as with {install}"
    )


def used_operators(file: str) -> set[tuple[str, str]]:
    """Returns the namespace and name of each operator and custom class in the model's code."""
    found = set()
    with zipfile.ZipFile(file) as archive:
        for member in archive.namelist():
            if member.endswith((".py", ".json")):
                found.update(OPERATOR_PATTERN.findall(archive.read(member)))
    return {(namespace.decode(), name.decode()) for namespace, name in found}


def is_registered(namespace: str, name: str) -> bool:
    """Returns whether PyTorch already has an operator or a custom class.

    If it has, the provider must not be imported, since a second registration ends the process.
    """
    for registry in (torch.ops, torch.classes):
        try:
            getattr(getattr(registry, namespace), name)
        except (AttributeError, RuntimeError):
            continue
        return True
    return False
