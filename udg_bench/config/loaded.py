"""The source that this process really loaded. A file may have been edited since, and a cache key must not follow it."""

import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

SOURCES: dict[Path, list[bytes]] = {}  # several, if a module was reloaded
DIGESTED: dict[Path, bytes] = {}  # users' files, as they were when a plug-in imported them or an identity was taken


def file_of(module: object) -> Path | None:
    """Of a module that is written in Python."""
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name).resolve() if isinstance(name, str) and name.endswith(".py") else None


def is_installed(file: Path) -> bool:
    """Whether it is of the standard library or lies in site-packages."""
    return any(map(file.is_relative_to, _library_folders())) or "site-packages" in file.parts


@cache
def _library_folders() -> list[Path]:
    folders = [*(sysconfig.get_path(name) for name in ("stdlib", "platstdlib")), *site.getsitepackages()]
    return [Path(folder).resolve() for folder in folders]


class _Remembering(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """From the bytes, since cached bytecode misses an edit made within the same second."""
        source = self.get_data(self.path)
        SOURCES.setdefault(Path(self.path).resolve(), []).append(source)
        return self.source_to_code(source, self.path)


def remember_sources(folders: Iterable[str]) -> None:
    """For the modules of one package, given its `__path__`."""
    for folder in folders:
        sys.path_importer_cache[folder] = FileFinder(folder, (_Remembering, [".py"]))
