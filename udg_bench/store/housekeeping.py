"""Measure and prune the cache."""

import re
import shutil
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from udg_bench.errors import UserError
from udg_bench.store.cache import MANIFEST, Cache

# Each folder of the cache, and what removing it costs.
KINDS = {
    "encoders": "pretraining again",
    "checkpoints": "the progress of unfinished trainings",
    "scores": "scoring and fine-tuning again",
    "diverged": "running diverged trials again",
    "paths": "the names of the images in `predictions`, until the run is repeated",
    "features": "embedding images again",
    "pixels": "decoding images again",
    "scans": "checking images again",
    "datasets": "downloading again",
    "downloads": "the progress of unfinished downloads",
    "reruns": "the progress of unfinished reruns",
    "logs": "the metrics of past trainings",
    "sweeps": "what `status` shows, and the output of cluster jobs",
}
TENSORBOARD = "tensorboard"  # within logs/, where runs have readable names
_KEY = re.compile(r"[0-9a-f]{32}")
_LEFTOVER = ".partial"


@dataclass(frozen=True)
class Item:
    kind: str
    path: Path
    size: int  # bytes
    changed: float  # when it was written, or last gave a record
    superseded: bool  # other code has computed the same thing, and was run since

    @property
    def is_leftover(self) -> bool:
        return self.path.suffix == _LEFTOVER


def _measure(path: Path) -> tuple[int, float]:
    stats = []
    for file in path.rglob("*") if path.is_dir() else [path]:
        try:
            if not file.is_dir():
                stats.append(file.lstat())
        except OSError:  # a run has just renamed it
            continue
    return sum(stat.st_size for stat in stats), max((stat.st_mtime for stat in stats), default=0.0)


def _is_entry(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path.suffix == _LEFTOVER and path.with_suffix(".lock").exists())


def _is_download(cache: Cache, top: Path) -> bool:
    return (cache.root / "datasets" / top.name).is_dir() and any(top.glob("[0-9]/data"))


def _siblings(cache: Cache, kind: str) -> Iterator[list[Path]]:
    """Yield the entries under each key. Only the cache's own names count, since its folder may hold other files."""
    for top in sorted((cache.root / kind).glob("*")):
        if top.is_symlink():
            continue
        if (kind, top.name) == ("logs", TENSORBOARD):
            yield from ([run] for run in sorted(top.glob("*/*")))
        elif kind == "datasets":  # named by no key, so known by what the cache puts in or beside them
            yield [path for path in top.glob("*") if _is_entry(path)]
        elif _is_download(cache, top) if kind == "downloads" else _KEY.fullmatch(top.name):
            yield (
                [top]
                if kind in ("sweeps", "downloads", "reruns")
                else [path for path in top.glob("*") if path.is_dir()]
            )


def items(cache: Cache) -> Iterator[Item]:
    for kind in KINDS:
        for paths in _siblings(cache, kind):
            sizes = {path: _measure(path) for path in paths}
            newest = max((changed for path, (_, changed) in sizes.items() if path.suffix != _LEFTOVER), default=0.0)
            yield from (Item(kind, path, size, changed, changed < newest) for path, (size, changed) in sizes.items())


def choose(cache: Cache, kinds: Collection[str], days: float | None, old_code: bool) -> list[Item]:
    """Select the leftovers of killed runs, and the items that meet every given condition.

    Age or old code alone never selects a dataset, which may no longer be available for download.
    """
    asked = bool(kinds or days is not None or old_code)
    return [
        item
        for item in items(cache)
        if item.is_leftover
        or (
            asked
            and (item.kind in kinds if kinds else item.kind != "datasets")
            and (days is None or time.time() - item.changed > 86400 * days)
            and (not old_code or item.superseded)
        )
    ]


def remove(cache: Cache, chosen: Collection[Item]) -> None:
    if cache.is_in_use():
        raise UserError(f"A run is using the cache {cache.root}. Prune it when `udg-bench status` shows none running.")
    with cache.writing():
        for item in chosen:
            if item.path.is_dir():
                shutil.rmtree(item.path)
            else:
                item.path.unlink()
