"""Synthetic records with chosen scores, built from the stored sample."""

import copy
import json
import os
import shutil
from pathlib import Path

import pytest

from udg_bench.hashing import digest
from udg_bench.store.files import write_atomic
from udg_bench.store.records import Record, pack
from udg_bench.store.results import Results

SAMPLE = json.loads((Path(__file__).parent / "stored/v1/record.json").read_text())
DOMAINS = ["art", "photo"]
NASTY = "=1+1 <script>alert(1)</script> a_b 5% x|y *z* [w] \\input{q} $m$ & #~^ é 画\x1b[2J\n--end"


def program(*names):
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        assert not os.environ.get("CI"), f"{names[0]} must be installed in CI"
        pytest.skip(f"needs {names[0]}")
    return found


def record(method, target, correct, seed=0, total=100, fraction=0.05, domains=DOMAINS, settings=None, **changes):
    made = copy.deepcopy(SAMPLE)
    made["protocol_definition"] |= {"name": "folder-cross", "dataset": "folder", "sources": [], "targets": []}
    for key, value in (settings or {}).items():
        section, name = key.split(".")
        made["settings"][section][name] = value
    made["facts"]["title"] = ""
    made |= {"method": method, "variant": {}, "protocol": "folder-cross", "dataset": "mine", "synthetic": False}
    made |= {"target": target, "sources": [d for d in domains if d != target], "seed": seed, "preset": "laptop"}
    made |= {"correct": correct, "total": total, "accuracy": 100 * correct / total, "label_fraction": fraction}
    made |= {"options": {}, "evaluator": "linear", "encoder_id": digest([method, target, seed]), **changes}
    return made | {"id": digest(made)}


def row(method, scores, **changes):
    """Return a row's records. `scores` has one score for each seed, used for every target."""
    return [record(method, t, score, seed, **changes) for seed, score in enumerate(scores) for t in DOMAINS]


def hit_row(method, right, **changes):
    """Return a row's records. `right` is a boolean array of shape (targets, seeds, images)."""
    return [
        record(method, t, int(sum(own)), seed, len(own), **{"hits": pack(own), "test_sha256": t, **changes})
        for t, of_target in zip(DOMAINS, right, strict=True)
        for seed, own in enumerate(of_target)
    ]


def drawn_row(method, right, **changes):
    """Like `hit_row`, with an array of shape (targets, seeds, label draws, images)."""
    made = hit_row(method, right[:, :, 0], **changes)
    for one, draws in zip(made, right.reshape(-1, *right.shape[2:]), strict=True):
        one["draws"] = [100 * int(hits.sum()) / len(hits) for hits in draws]
        one["accuracy"] = sum(one["draws"]) / len(draws)
        one["later_hits"] = [pack(hits) for hits in draws[1:]]
    return made


def with_work(tflop):
    return {"pretraining": SAMPLE["pretraining"] | {"tflop": tflop}}


def groups(tables):
    """Return the groups of a leaderboard's JSON, each as a dict of rows by name."""
    return [{r["name"]: r for r in g["rows"]} for table in tables for panel in table["panels"] for g in panel["groups"]]


def flat(result):
    """Return a command's output on one line, undoing the terminal's wrapping."""
    return " ".join(result.stdout.split())


def save(*rows, folder="results"):
    results, paths = Results(Path(folder)), []
    for record in (Record.model_validate(one) for records in rows for one in records):
        paths.append(results.path(record))
        write_atomic(paths[-1], json.dumps(record.dump(), indent=1).encode())  # with its own date, as if copied there
    return paths
