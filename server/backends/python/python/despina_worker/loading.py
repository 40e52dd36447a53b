"""Imports a model as Triton does."""

from __future__ import annotations

import ast
import importlib
import importlib.machinery as machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from .errors import TritonModelException

# The version folder.
model_dir = ""


class Uncached(machinery.SourceFileLoader):
    """Bytecode would litter the repository, and outlive an edit within the same second."""

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        pass


def load(script: str, package: str) -> Any:
    """`script` is a file's path, or a module of our own that needs `package`."""
    if package:
        require(package)
        return importlib.import_module(script).TritonPythonModel
    file, root = Path(script), os.path.dirname(model_dir)
    finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (Uncached, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def own_files(path: str) -> Any:
        # An environment inside the model's folder keeps its bytecode.
        if (
            Path(path).is_relative_to(root)
            and "-packages" not in path
            and "/lib/python" not in path
        ):
            return finder(path)
        raise ImportError

    sys.path_hooks.insert(0, own_files)
    # A model, unlike a backend, is in its version's package, so relative imports work.
    is_model = file.is_relative_to(root)
    sys.path += map(str, [file.parent, file.parent.parent][: 1 + is_model])
    module = importlib.import_module(f"{file.parent.name}.{file.stem}" if is_model else file.stem)
    if not hasattr(getattr(module, "TritonPythonModel", None), "execute"):
        raise TritonModelException(
            f"{script} needs a class TritonPythonModel with a method execute"
        )
    return module.TritonPythonModel


def check(script: str, package: str) -> bool:
    """Runs none of it. Gives whether it may complete its config."""
    if package:
        require(package)
        return True
    source = Path(script).read_bytes()
    ast.parse(source, script)
    return b"auto_complete_config" in source


def require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise TritonModelException(
            f"this backend needs the package '{package}'; run `{sys.executable} -m pip install "
            f"{package}`, or name another interpreter with --python"
        )
