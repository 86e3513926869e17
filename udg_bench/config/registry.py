"""Things of one kind by name: methods, evaluators, data sets, protocols or presets.

Each built-in one is a file, which is read when it is first asked for. So adding one is adding its file.
"""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, TypeVar

from udg_bench.errors import unknown

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self, what: str, loaders: Mapping[str, Callable[[], T]]) -> None:
        self.what, self._loaders = what, dict(loaders)
        self._loaded: dict[str, T] = {}

    @staticmethod
    def of_files(what: str, files: Iterable[Path], read: Callable[[Path], T]) -> "Registry[T]":
        return Registry(what, {path.stem: partial(read, path) for path in files})

    @staticmethod
    def of_modules(what: str, package: str, attribute: str) -> "Registry[Any]":
        """Each module of a package defines one, as `attribute`. `office_home` is named `office-home`.

        A module whose name begins with an underscore defines none.
        """

        def load(module: str) -> Any:
            return getattr(import_module(f"{package}.{module}"), attribute)

        modules = [found.name for found in pkgutil.iter_modules(import_module(package).__path__)]
        return Registry(what, {name.replace("_", "-"): partial(load, name) for name in modules if name[0] != "_"})

    def __getitem__(self, name: str) -> T:
        if name not in self._loaders:
            raise unknown(self.what, str(name), self)
        if name not in self._loaded:
            self._loaded[name] = self._loaders[name]()
        return self._loaded[name]

    def __setitem__(self, name: str, item: T) -> None:
        self._loaders[name], self._loaded[name] = lambda: item, item

    def __contains__(self, name: object) -> bool:
        return name in self._loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self._loaders)

    def get(self, name: str) -> T | None:
        return self[name] if name in self else None  # noqa: SIM401

    def items(self) -> list[tuple[str, T]]:
        return [(name, self[name]) for name in self]

    def values(self) -> list[T]:
        return [self[name] for name in self]

    def copy(self) -> "Registry[T]":
        """For one run's plug-ins to add to."""
        return Registry(self.what, {name: partial(self.__getitem__, name) for name in self})
