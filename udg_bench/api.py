"""The command line's main verbs, as Python functions."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
from torch import nn

from udg_bench.errors import UserError
from udg_bench.nn.encoder import Encoder
from udg_bench.runner.run import run_spec
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.terminal import Terminal
from udg_bench.store.cache import Cache
from udg_bench.tools.export import find_encoder
from udg_bench.weights.feature_file import GivenFeatures
from udg_bench.weights.module import GivenModule

# The fields that are read most often come first in a table.
_FIRST = ["method", "variant", "target", "label_fraction", "evaluator", "seed", "accuracy", "source_val_accuracy"]


def run(
    method: str | Iterable[str] | None, protocol: str | Path, *, quiet: bool = False, **options: Any
) -> pd.DataFrame:
    """`udg-bench run`, with one row for each record.

    Each option of the command is a keyword, such as `preset`, `seeds` or `skip_unreadable`. `fractions` are in per
    cent, `overrides` is `--set`, and `plugins` is `--plugin`. `quiet` leaves only warnings on standard error.

    Bad input raises `UserError`. So does a job that failed, once the others have finished and are cached.
    """
    return _table(RunSpec.of(methods=method, protocol=protocol, **options), quiet)


def _table(spec: RunSpec, quiet: bool) -> pd.DataFrame:
    outcome = run_spec(spec, Terminal(quiet))
    outcome.raise_failures()
    frame = pd.DataFrame(outcome.dump())
    return frame.reindex(columns=[*_FIRST, *(name for name in frame.columns if name not in _FIRST)])


def evaluate(
    model: nn.Module | str | Path,
    protocol: str | Path,
    *,
    name: str,
    image_size: int | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    quiet: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Score an encoder as it is, in the row `name`. The other keywords and the result are `run`'s.

    `model` maps images (B, 3, image_size, image_size) in [0, 1] to features (B, D), and is left unchanged.
    The images are first normalised by `mean` and `std`, or else as a timm model in it declares.
    It may also be the path of a file of features, as `udg-bench embed` writes it.
    """
    idle = [key for key in ("method", "backbone", "init", "pretrain_data") if key in options]
    if idle:
        raise UserError(f"evaluate scores the model that it is given, so it takes no {idle[0]}.")
    given: Any
    if isinstance(model, str | os.PathLike):
        if mean is not None or std is not None:
            raise UserError("mean and std normalise a module's images, and a file of features has none.")
        given = GivenFeatures(Path(model).expanduser())
    elif image_size or isinstance(model, Encoder):
        size = image_size or cast(Encoder, model).image_size
        given = GivenModule(model, size, mean, std)
    else:
        raise UserError("Give image_size, the side of the square images that the model takes.")
    spec = RunSpec.of(methods="no-pretrain", protocol=protocol, name=name, **options)
    return _table(replace(spec, given=given), quiet)


def load_encoder(source: str | Path, *, cache: str | Path | None = None) -> Encoder:
    """An encoder on the CPU, from an exported folder, a record's file or a record's `encoder_id`."""
    return find_encoder(source, Cache(cache))
