"""Compatibility with what earlier releases stored. Nothing here is needed for a fresh cache."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from udg_bench.config.schema import build, read_recipe
from udg_bench.errors import UserError
from udg_bench.hashing import digest, plain
from udg_bench.store.records import Record

# The first two releases named a cache entry's folder after a digest of the source code. These are the digests of their
# built-in methods, evaluators and feature extraction, which all compute what is now declared as version 1.
_SOURCE_DIGESTS = """
05ed20ae5da96078 3f52c5192d0fdc17 4cf42fce73fb0487 5367fe184c61c14a 72d2f57283da3de2 aa97a8660cca9c14 ab94327aeac18c79
b721e2ffcbf3f930 b9c171a770cc1312 ba955cf8facb78b0 c56cafa83b2ced7d ca40f7d4ea72aa4b cdaea92820ad1c50 d31147e806840760
e83ad598b1130f58 f7e60fe4d1f0f7b0 0b7af93226b332a1 113730b6054e9ac2 1dbe07a9511584a3 1e0e19383883b16c 209edf523570be77
2858476bca2c4862 32eca16920f35b8a 46a5fa2e7f2f8a75 6b38eb40a3ddd434 7b309f73a7439fd8 7b73eb0ab90c74a7 84182c833ea6895e
8d60b80c0bac2733 92e15510ac5aeda5 9b50966da149751f a73a2929862e1bf3 ab00ede09cbfb9ef dcf14002e319a8f4 e95f87dad131a656
fc66c290e9932a39 9a60c2f612028115 aefcbc08ac5306a0 c3a4b541489969c8 e249495446408df2 ae6c548e0a18bf33
"""
RELEASED_CODE = frozenset(_SOURCE_DIGESTS.split())


def code_aliases(identity: str) -> frozenset[str]:
    """Return the folder names under which earlier releases cached the results of the same code."""
    return frozenset() if identity else RELEASED_CODE


def checkpoint_aliases(aliases: frozenset[str], has_fused_batch_norm: bool) -> frozenset[str]:
    """Return the aliases whose checkpoints are safe to resume.

    On several GPUs, those releases dropped the activation that timm fuses into some BatchNorm layers.
    """
    return frozenset() if has_fused_batch_norm else aliases


def former_encoder_keys(key: dict[str, Any], defaults: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys that a pretraining had before its Config gained adjacent fields, now at their defaults."""
    config = key.get("config", {})
    names = [name for name, value in config.items() if name in defaults and plain(defaults[name]) == value]
    for first, end in itertools.combinations(range(len(names) + 1), 2):
        yield digest(key | {"config": {name: config[name] for name in config if name not in names[first:end]}})


def complete_measures(measures: dict[str, Any]) -> dict[str, Any]:
    """Fill in the fields that a score cached by an earlier release lacks."""
    return {"balanced_accuracy": None, "per_class": None, "hits": None, "draws": [measures["accuracy"]], **measures}


def recorded_options(record: Record) -> dict[str, Any]:
    """Return a record's `options`. For a record from before they were stored, derive them from its other fields."""
    if record.options is not None:
        return dict(record.options)
    trainings = [work for work in (record.pretraining, record.evaluation) if work.steps]
    return {
        "set": record.variant,
        "labels": [record.label_list.name] if record.label_list else [],
        "skip-unreadable": bool(record.n_skipped),
        "allow-seen-target": bool(record.target_seen),
        "precision": trainings[0].precision if trainings else None,
    }


def is_truncated(path: Path) -> bool:
    """Return whether a file is an array cut short by a full disk. Earlier releases kept it, with a valid digest."""
    if path.suffix != ".npy":
        return False
    import numpy as np  # too slow to import for commands that only list the cache

    try:
        np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError):
        return True
    return False


@dataclass(frozen=True)
class _ReferenceList:
    ids: tuple[str, ...]


def listed_reference_ids(folder: Path) -> set[str]:
    """Return the 12-digit record ids in the `reference.toml` that earlier releases kept beside `runs/`."""
    folder = folder.absolute()
    roots = [folder, *(part.parent for part in (folder, *folder.parents) if part.name == "runs")]
    ids: set[str] = set()
    for path in filter(Path.is_file, (root / "reference.toml" for root in roots)):
        table = read_recipe(path)
        try:
            ids.update(record_id[:12] for record_id in build(_ReferenceList, table).ids)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None
    return ids
