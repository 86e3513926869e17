"""Prints how each method's step fits simulated cards of 80, 24 and 16 GiB. Its arguments are a preset and methods."""

import gc
import json
import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import simulated_card
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import ACCUMULATING

from udg_bench.data.augment import View
from udg_bench.data.sampler import Sources
from udg_bench.progress import Progress
from udg_bench.runner import checks, cost, plan
from udg_bench.runner.identity import Code
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import Equivalence

card = simulated_card.install()
checks.check_builds = lambda jobs, workspace: None
Code.check_unpatched = lambda self: None  # the augmentation is replaced below
# These need values, and test_memory.py covers them.
Equivalence.accumulating = lambda self: "" if self._row.name in ACCUMULATING and self._init.is_vit else "no"
Equivalence.recomputing = lambda self, chunks: "" if chunks == 1 else "no"
os.environ.pop("UDG_BENCH_DATA", None)
Sources.interleaved = lambda self, rows: torch.empty(rows.size, 3, 224, 224, dtype=torch.uint8)


def augment_once(view, images, size, draws, real=View.__call__, seen=set()):  # noqa: B006
    """Every pipeline runs on the card, but only once, since its random shapes are slow to simulate."""
    if view in seen:
        return images.new_empty(len(images), 3, view.size or size, view.size or size)
    seen.add(view)
    return real(view, images, size, draws)


View.__call__ = augment_once


def peak_bytes(row, init, run, limit, real=cost.peak_bytes, known={}):  # noqa: B006
    """A step that fitted a larger card is not simulated again."""
    key = row, run.batch_per_domain, run.recompute
    if known.get(key, math.inf) == math.inf:
        known[key] = real(row, init, run, limit)
    peaks.append(known[key])
    return known[key]


cost.peak_bytes, peaks = peak_bytes, []


def trainings(*methods, **options):
    """For the largest sources of PACS, which are known without its images."""
    with TemporaryDirectory() as cache:
        request = RunSpec(methods, "pacs-cross", init=("scratch",), targets=("photo",), fractions=(1,), cache=cache)
        request = replace(request, dry_run=True, **options)
        made = plan.make_plan(request, plan.open_workspace(request, Progress()))
    assert made.preset == (options.get("preset") or "paper")
    jobs = [job.pretrain for job in made.graph.jobs if job.pretrain.row.pretrains]
    return {job.row.name: (job.row, job.init, job.training(made.workspace)) for job in jobs}


def fitted(training):
    gc.freeze()
    try:
        with card:
            strategy = cost.fit_into_memory(*training)
    except cost.TooLargeError as error:
        return {"refusal": str(error)}
    return {"way": str(strategy), "gib": round(peaks[-1] / simulated_card.GIB, 1)}


def on_each_card(training):
    found = {}
    for card.gib in (80, 24, 16):
        found[card.gib] = fitted(training)
    return found


every = trainings(*sys.argv[2:] or ["all"], preset=(sys.argv[1:] or [None])[0])
found = {"fits": {name: on_each_card(training) for name, training in every.items()}}
found["on an H100"], card.products, card.capability = sorted(map(str, card.products)), set(), (7, 5)
found["mae on a T4"] = fitted(trainings("mae")["mae"])
found["on a T4"] = sorted(map(str, card.products))
large = trainings("simclr-v2", backbone="resnet10t", overrides={"budget.batch_per_domain": 512})["simclr-v2"]
print(json.dumps(found | {"too large": fitted(large), "left behind": card.held}, indent=1))
