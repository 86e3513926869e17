"""The command line's main verbs, as Python functions."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from udg_bench.cli.terminal import Terminal
from udg_bench.nn.encoder import Encoder
from udg_bench.runner import request as parse
from udg_bench.runner.running import run_request
from udg_bench.runner.transfer import find_encoder
from udg_bench.store.cache import Cache

# The fields that are read most often come first in a table.
_FIRST = ["method", "variant", "target", "label_fraction", "evaluator", "seed", "accuracy", "source_val_accuracy"]


def run(
    method: str | Iterable[str],
    protocol: str | Path,
    *,
    preset: str | None = None,
    seeds: int | Iterable[int] = 0,
    targets: str | Iterable[str] | None = None,
    fractions: float | Iterable[float] | None = None,
    evaluator: str | None = None,
    backbone: str | None = None,
    init: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: str | Path | None = None,
    cache: str | Path | None = None,
    results: str | Path | None = None,
    plugins: str | Path | Iterable[str | Path] = (),
    device: str = "auto",
    skip_unreadable: bool = False,
    missing: bool = False,
    accept_old_code: bool = False,
    quiet: bool = False,
    accumulate: int = 1,
    checkpoint_every: float = parse.CHECKPOINT_EVERY,
    tensorboard: bool = False,
    compile: bool = False,
) -> pd.DataFrame:
    """`udg-bench run`, with one row for each record. `fractions` are in per cent, and `overrides` is `--set`.

    `quiet` leaves only warnings on standard error. Bad input raises `UserError`. So does a job
    that failed, once the others have finished and are cached.
    """
    request = parse.Request(
        methods=parse.names(method, "methods"),
        protocol=str(protocol),
        preset=preset,
        seeds=parse.seeds(seeds),
        targets=parse.names(targets, "targets"),
        percents=parse.percents(fractions),
        evaluator=evaluator,
        backbone=backbone,
        init=None if init is None else str(init),
        overrides=dict(overrides or {}),
        data=data,
        cache=cache,
        results=results,
        plugins=(plugins,) if isinstance(plugins, str | Path) else tuple(plugins),
        device=device,
        skip_unreadable=skip_unreadable,
        missing=missing,
        accept_old_code=accept_old_code,
        execution=parse.Execution(accumulate, checkpoint_every, tensorboard, compile),
    )
    outcome = run_request(request, Terminal(quiet))
    outcome.raise_failures()
    frame = pd.DataFrame(outcome.records)
    return frame.reindex(columns=[*_FIRST, *(name for name in frame.columns if name not in _FIRST)])


def load_encoder(source: str | Path, *, cache: str | Path | None = None) -> Encoder:
    """An encoder on the CPU, from an exported folder, a record's file or a record's `encoder_id`."""
    return find_encoder(source, Cache(cache))
