"""Imports a model's modules from the server's copy of its folder, as they were at the load.

They still get the paths that they have in the folder itself.
"""

from __future__ import annotations

import importlib.machinery as machinery
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import CodeType, ModuleType

from . import side, writes
from .errors import text


class Uncached(machinery.SourceFileLoader):
    """Neither writes bytecode, which would litter the repository, nor reads it, since it outlives
    an edit that keeps the file's size and time."""

    def __init__(self, fullname: str, path: str, copy: str | None = None) -> None:
        super().__init__(fullname, path)
        self.copy = copy or path

    def get_data(self, path: str) -> bytes:
        return super().get_data(self.copy if path == self.path else path)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (Uncached, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class Finder(machinery.FileFinder):
    """For one folder. What the copy lacks, such as a module that the model has generated, comes
    from the folder itself."""

    def __init__(self, path: str, copy: str) -> None:
        super().__init__(path, *LOADERS)
        self.copy = machinery.FileFinder(copy, *LOADERS)

    def invalidate_caches(self) -> None:
        super().invalidate_caches()
        self.copy.invalidate_caches()

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = self.copy.find_spec(fullname, target)
        if spec is None or spec.origin is None:
            return super().find_spec(fullname, target) or spec
        origin = os.path.join(self.path, os.path.relpath(spec.origin, self.copy.path))
        inside = None if spec.submodule_search_locations is None else [os.path.dirname(origin)]
        if not isinstance(spec.loader, Uncached):
            spec.submodule_search_locations = inside
            return spec
        loader = Uncached(fullname, origin, spec.origin)
        return importlib.util.spec_from_file_location(
            fullname, origin, loader=loader, submodule_search_locations=inside
        )


def install(folders: list[list[str]]) -> None:
    """Takes each folder with its copy, which may be the folder itself."""
    copies = {Path(os.path.realpath(folder)): copy for folder, copy in folders}
    copies |= {Path(os.path.abspath(folder)): copy for folder, copy in folders}

    def finder(entry: str) -> Finder:
        path = Path(os.path.abspath(entry))
        for folder, copy in copies.items():
            if path.is_relative_to(folder):
                inside = path.relative_to(folder)
                # An environment in the model's folder keeps its bytecode.
                is_installed = "-packages" in str(inside) or "/lib/python" in f"/{inside}"
                if not is_installed and (path.is_dir() or Path(copy, inside).is_dir()):
                    return Finder(entry, str(Path(copy, inside)))
        raise ImportError

    sys.path_hooks.insert(0, finder)


def keep_other_sources() -> None:
    """Covers modules that are neither installed nor found in a copy, such as those that models
    share. The server gives each of the model's workers the same text for one."""
    library = os.path.dirname(os.__file__) + os.sep
    usual = machinery.SourceFileLoader.get_code

    def get_code(loader: machinery.SourceFileLoader, fullname: str) -> CodeType | None:
        path = os.fspath(loader.path)
        if "-packages" in path or path.startswith(library):
            return usual(loader, fullname)
        server, whole = side.current, path
        if not os.path.isabs(path):
            whole = os.path.join(os.getcwd(), path)
        is_own = os.path.abspath(path) in writes.generated
        if not server or threading.get_ident() in server.busy or is_own or text(whole) != whole:
            return usual(loader, fullname)
        kept = server.ask({"source": whole})
        source = loader.get_data(path) if kept is None else kept.encode("latin-1")
        return compile(source, path, "exec", dont_inherit=True)

    machinery.SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
