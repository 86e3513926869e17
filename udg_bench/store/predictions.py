"""Per-image predictions in the cache. A score holds no path, so the paths are a separate entry."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from udg_bench.errors import UserError
from udg_bench.hashing import digest
from udg_bench.store.cache import Address, Cache
from udg_bench.store.records import Record

PREDICTIONS_FILE, _PATHS_FILE = "predictions.json", "paths.json"


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    labels: list[int]
    predictions: list[int]
    paths: list[str]  # relative to the dataset's folder


def keep_paths(cache: Cache, test_sha256: str, paths: Sequence[str]) -> None:
    def build(folder: Path) -> dict[str, Any]:
        (folder / _PATHS_FILE).write_text(json.dumps(paths), encoding="utf-8")
        return {}

    with suppress(UserError):  # a run that needs nothing new works on a read-only cache
        cache.fetch(Address("paths", test_sha256, digest(paths)), build)


def read_predictions(cache: Cache, record: Record) -> Predictions:
    score = cache.find(Address("scores", record.evaluation.key or "none", record.evaluation.code_sha256))
    paths = cache.find_outdated(Address("paths", record.test_sha256 or "none", "none"))
    if not (score and paths and (score.folder / PREDICTIONS_FILE).exists()):
        raise UserError(
            f"The cache {cache.root} holds no predictions of this record. "
            "Give the run's --cache, or repeat the run without --accept-old-code and take its new record."
        )
    fields = json.loads((score.folder / PREDICTIONS_FILE).read_bytes())
    return Predictions(**fields, paths=json.loads((paths.folder / _PATHS_FILE).read_bytes()))
