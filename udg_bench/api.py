"""The Python API: the main commands as functions."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import pandas as pd
from torch import nn

from udg_bench.errors import UserError
from udg_bench.nn.classifier import Classifier
from udg_bench.nn.encoder import Encoder
from udg_bench.report.console import Terminal
from udg_bench.runner.run import run_spec
from udg_bench.runner.spec import RunSpec
from udg_bench.store.cache import Cache
from udg_bench.tools import fit as fitting
from udg_bench.tools.export import find_encoder
from udg_bench.weights.external import ExternalModule
from udg_bench.weights.feature_file import GivenFeatures

_FIRST_COLUMNS = [
    "method",
    "variant",
    "target",
    "label_fraction",
    "evaluator",
    "seed",
    "accuracy",
    "source_val_accuracy",
]


def run(
    method: str | Iterable[str] | None, protocol: str | Path, *, quiet: bool = False, **options: Any
) -> pd.DataFrame:
    """Run a benchmark as `udg-bench run` does, and return one row per record.

    Each option of the command is a keyword, such as `preset`, `seeds` or `skip_unreadable`. `fractions` are
    percentages, `overrides` is `--set`, and `plugins` is `--plugin`. `quiet` leaves only warnings on standard error.

    Bad input raises `UserError`. So does a job that failed, once the others have finished and are cached.
    """
    return _run_to_frame(RunSpec.of(methods=method, protocol=protocol, **options), quiet)


def _run_to_frame(spec: RunSpec, quiet: bool) -> pd.DataFrame:
    outcome = run_spec(spec, Terminal(quiet))
    outcome.raise_failures()
    frame = pd.DataFrame(outcome.dump())
    return frame.reindex(columns=[*_FIRST_COLUMNS, *(name for name in frame.columns if name not in _FIRST_COLUMNS)])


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
    """Score an encoder without pretraining it. The other keywords and the result are as for `run`.

    Args:
        model: A module that maps normalized images (B, 3, image_size, image_size) to features (B, D), or the path
            of a feature file such as `udg-bench embed` writes. The module is copied, never changed.
        name: The row's name in tables.
        mean, std: The normalization of pixels in [0, 1], as one number or three each. Required unless `model`
            itself is a timm model or an `Encoder`. `mean=0, std=1` passes raw pixels.
    """
    unused = [key for key in ("method", "backbone", "init", "pretrain_data") if key in options]
    if unused:
        raise UserError(f"evaluate scores the model that it is given, so it takes no {unused[0]}.")
    given: Any
    if isinstance(model, str | os.PathLike):
        if mean is not None or std is not None:
            raise UserError("mean and std apply to a module, not to a feature file.")
        given = GivenFeatures(Path(model).expanduser())
    elif image_size or isinstance(model, Encoder):
        size = image_size or cast(Encoder, model).image_size
        given = ExternalModule(model, size, mean, std)
    else:
        raise UserError("Pass image_size, the side of the square images that the model takes.")
    spec = RunSpec.of(methods="no-pretrain", protocol=protocol, name=name, **options)
    return _run_to_frame(replace(spec, given=given), quiet)


def fit(method: str, data: str | Path | None, out: str | Path, *, quiet: bool = False, **options: Any) -> Classifier:
    """Train a classifier on every domain of `data` as `udg-bench fit` does, write it to `out` and return it.

    The keywords are as for `run`. The result's `validation_accuracy` is on held-out images of the training domains.
    """
    if options.get("dry_run"):
        raise UserError("udg_bench.fit has no dry run. Use `udg-bench fit --dry-run`.")
    model, _ = fitting.fit(RunSpec.of(methods=method, data=data, **options), Path(out).expanduser(), Terminal(quiet))
    return cast(Classifier, model)


def load_classifier(model: str | Path) -> Classifier:
    """Load a folder that `fit` wrote, on the CPU. Its `predict` and `predict_proba` take files or PIL images."""
    return Classifier.load(Path(model).expanduser())


def load_encoder(source: str | Path, *, cache: str | Path | None = None, results: str | Path | None = None) -> Encoder:
    """Load an encoder on the CPU from an exported folder, or from a record's file, `id` or `encoder_id`."""
    return find_encoder(source, Cache(cache), results, Terminal(only_warnings=True))
