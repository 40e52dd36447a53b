"""Import hooks that give a model its modules as they were when it was loaded.

Modules in the model's folder come from the server's copy of that folder, though their `__file__` is
still their path in the folder itself. Modules from elsewhere come from the server's memory. So a
restarted worker, or a late import, runs the code that was loaded even if a file has changed since.
"""

from __future__ import annotations

import importlib.machinery as machinery
import importlib.util
import os
import sys
import threading
from pathlib import Path
from types import CodeType, ModuleType

from . import messages, writes
from .errors import to_text


class SnapshotLoader(machinery.SourceFileLoader):
    """Loads the module at `path` from `copy_path`, and uses no cached bytecode.

    Writing bytecode would litter the repository. Reading it could run stale code, since the cache
    survives an edit that keeps the file's size and time.
    """

    def __init__(self, fullname: str, path: str, copy_path: str | None = None) -> None:
        super().__init__(fullname, path)
        self.copy_path = copy_path or path

    def get_data(self, path: str) -> bytes:
        return super().get_data(self.copy_path if path == self.path else path)

    def get_code(self, fullname: str | None) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SnapshotLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class SnapshotFinder(machinery.FileFinder):
    """Finds the modules of one folder in that folder's copy.

    A module that the copy lacks, such as one that the model has generated, comes from the folder.
    """

    def __init__(self, path: str, copy_path: str) -> None:
        super().__init__(path, *LOADERS)
        self.copy_finder = machinery.FileFinder(copy_path, *LOADERS)

    def invalidate_caches(self) -> None:
        super().invalidate_caches()
        self.copy_finder.invalidate_caches()

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = self.copy_finder.find_spec(fullname, target)
        if spec is None or spec.origin is None:
            return super().find_spec(fullname, target) or spec
        original_path = os.path.join(self.path, os.path.relpath(spec.origin, self.copy_finder.path))
        is_package = spec.submodule_search_locations is not None
        search_locations = [os.path.dirname(original_path)] if is_package else None
        if not isinstance(spec.loader, SnapshotLoader):
            # A compiled module is loaded straight from the copy, and has the copy's path.
            spec.submodule_search_locations = search_locations
            return spec
        loader = SnapshotLoader(fullname, original_path, spec.origin)
        return importlib.util.spec_from_file_location(
            fullname, original_path, loader=loader, submodule_search_locations=search_locations
        )


def install_snapshot_hook(import_folders: list[list[str]]) -> None:
    """Redirects imports from each folder to its copy, which may be the folder itself."""
    copies = {Path(os.path.realpath(folder)): copy for folder, copy in import_folders}
    copies |= {Path(os.path.abspath(folder)): copy for folder, copy in import_folders}

    def path_hook(entry: str) -> SnapshotFinder:
        path = Path(os.path.abspath(entry))
        for folder, copy in copies.items():
            if not path.is_relative_to(folder):
                continue
            relative = path.relative_to(folder)
            # An environment in the model's folder is imported as usual, and keeps its bytecode.
            is_installed = "-packages" in str(relative) or "/lib/python" in f"/{relative}"
            if not is_installed and (path.is_dir() or Path(copy, relative).is_dir()):
                return SnapshotFinder(entry, str(Path(copy, relative)))
        # This tells Python to try its next hook.
        raise ImportError

    sys.path_hooks.insert(0, path_hook)


def install_external_source_hook() -> None:
    """Has the server supply the source of modules that are neither installed nor in a copy.

    Those are, for example, helpers that several models share. The server keeps the text that was
    first imported, and gives that same text to each of the model's workers.
    """
    standard_library = os.path.dirname(os.__file__) + os.sep
    default_get_code = machinery.SourceFileLoader.get_code

    def get_code(loader: machinery.SourceFileLoader, fullname: str) -> CodeType | None:
        path = os.fspath(loader.path)
        is_installed = "-packages" in path or path.startswith(standard_library)
        if is_installed:
            return default_get_code(loader, fullname)
        absolute_path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        is_generated = os.path.abspath(path) in writes.generated_modules
        fits_in_json = to_text(absolute_path) == absolute_path
        server = messages.current_server
        if is_generated or not fits_in_json:
            return default_get_code(loader, fullname)
        if not server or threading.get_ident() in server.busy_threads:
            return default_get_code(loader, fullname)
        kept_source = server.ask({"source": absolute_path})
        source = loader.get_data(path) if kept_source is None else kept_source.encode("latin-1")
        return compile(source, path, "exec", dont_inherit=True)

    machinery.SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
