"""A lazy mapping from names to methods, evaluators, datasets, protocols or presets."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from udg_bench.errors import unknown

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Loads each item on first use. An unknown name raises a `UserError` that suggests the closest one."""

    def __init__(self, kind: str, loaders: Mapping[str, Callable[[], T]]) -> None:
        self.kind = kind
        self._loaders = dict(loaders)
        self._loaded: dict[str, T] = {}

    @staticmethod
    def of_files(kind: str, files: Iterable[Path], read: Callable[[Path], T]) -> "Registry[T]":
        return Registry(kind, {path.stem: partial(read, path) for path in files})

    @staticmethod
    def of_modules(kind: str, package: str, attribute: str) -> "Registry[Any]":
        """Register `attribute` of each public module in a package. `office_home.py` is named `office-home`."""

        def load(module: str) -> Any:
            return getattr(import_module(f"{package}.{module}"), attribute)

        modules = [found.name for found in pkgutil.iter_modules(import_module(package).__path__)]
        return Registry(kind, {name.replace("_", "-"): partial(load, name) for name in modules if name[0] != "_"})

    def __getitem__(self, name: str) -> T:
        if name not in self._loaders:
            raise unknown(self.kind, str(name), self)
        if name not in self._loaded:
            self._loaded[name] = self._loaders[name]()
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
