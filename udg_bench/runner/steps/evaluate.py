"""One score of one encoder, cached by all that determines it."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from udg_bench import versions
from udg_bench.data.dataset import Shard
from udg_bench.data.subsets import Subset
from udg_bench.evaluation.base import Classes, Evaluator, FineTuning, Validation
from udg_bench.evaluation.measures import accuracy, measures, over_draws
from udg_bench.hashing import digest
from udg_bench.runner.identity.code import new_salt
from udg_bench.runner.method.portable import Portable
from udg_bench.runner.method.resolve import Configured
from udg_bench.runner.steps.checkpointer import CacheCheckpointer, find_checkpoint
from udg_bench.runner.steps.features import FrozenEncoder, encoder_code
from udg_bench.runner.steps.logger import logging
from udg_bench.runner.steps.pretrain import Images, Pretrain
from udg_bench.runner.workspace import Workspace
from udg_bench.settings import stated
from udg_bench.store.cache import Address
from udg_bench.store.predictions import PREDICTIONS_FILE

TRAIN_SAMPLE = 1000  # images, or a few more


@dataclass(frozen=True, eq=False)
class Split:
    """The images of one cell and seed."""

    classes: tuple[str, ...]
    sources: Images  # the diagnostics are of these
    labelled: Subset
    test: Subset
    validation: Subset  # never an image that the classifier is fitted on

    def labels(self, subset: Subset) -> Classes:
        index = {name: i for i, name in enumerate(self.classes)}
        return np.array([index[sample.label] for sample in subset], dtype=np.int64)


@dataclass(frozen=True)
class Fitted:
    """A classifier. Targets that share their sources share one."""

    evaluator: Evaluator
    inputs: Callable[[Subset], Any]
    predict: Callable[[Subset], Classes]
    facts: dict[str, Any]  # for its records


@dataclass(frozen=True, eq=False)
class Evaluate(Portable):
    pretrain: Pretrain
    evaluator: Configured
    split: Split
    title: str
    redrawn: tuple[Split, ...] = ()  # the same cell with further draws of its labels

    @property
    def trains(self) -> bool:
        return bool(self.evaluator.cls.trains)

    @property
    def needs_validation(self) -> bool:
        return bool(self.evaluator.cls.needs_validation(self.evaluator.config))

    @property
    def task(self) -> str:
        return f"fine-tune {self.title}"

    @property
    def steps(self) -> int:
        return int(self.evaluator.cls.steps(self.evaluator.config, len(self.split.labelled)))

    @cached_property
    def train_sample(self) -> Subset:
        """The labelled images whose accuracy is recorded. A fine-tuned encoder would have to embed them all again."""
        labelled = self.split.labelled
        if self.trains and len(labelled) > TRAIN_SAMPLE:
            return labelled.draw(TRAIN_SAMPLE / len(labelled), "train accuracy")
        return labelled

    @property
    def identity(self) -> str:
        """Of its code, with that which extracts the features."""
        machinery = (*versions.EMBEDDING, *versions.TRAINING) if self.trains else versions.EMBEDDING
        own = [self.evaluator.code.identity, encoder_code().identity]
        version = self.evaluator.cls.version_for(len(self.split.classes))
        return versions.identity(own, version, *machinery)

    @property
    def is_edited(self) -> bool:
        """Whether it or its pretraining runs files of udg-bench that are not as shipped."""
        return any(code.is_edited for code in (self.evaluator.code, encoder_code(), self.pretrain.row.code))

    @cached_property
    def _code(self) -> str:
        salt = self.evaluator.code.salt + encoder_code().salt if self.pretrain.init.is_cached else new_salt()
        return self.identity + salt

    def fit_address(self, workspace: Workspace, encoder_id: str) -> Address:
        """Of all that determines the classifier. It names its lock, log and checkpoints."""
        name, job = self.evaluator.name, self.pretrain
        key: list[Any] = [encoder_id, name, self.split.classes, self.split.labelled.sha256]
        key += filter(None, [stated(name, self.evaluator.config)])
        if self.trains:
            key += [job.init.imported, job.seed, workspace.device.precision, job.row.settings.backbone.decoded_size]
        elif self.evaluator.cls.seeded:
            key.append(job.seed)
        if self.needs_validation:
            key.append(self.split.validation.sha256)
        return Address.of_code("fits", digest(key), self._code)

    def address(self, workspace: Workspace, encoder_id: str) -> Address:
        split = self.split
        key = [
            self.fit_address(workspace, encoder_id).key,
            split.test.sha256,
            [(shard.split, len(rows)) for shard, rows in split.test.parts],
            split.validation.sha256,
            [shard.sha256 for shard, _ in split.sources.all.parts],
            len(split.sources.shards),
            *(other.labelled.sha256 for other in self.redrawn),
        ]
        return Address.of_code("scores", digest(key), self._code)

    def feature_needs(self) -> list[Shard]:
        frozen = () if self.trains else (self.split.labelled, self.split.test, self.split.validation)
        return [shard for subset in (self.split.sources.all, *frozen) for shard, rows in subset.parts if rows]

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        backbone, split = self.pretrain.row.settings.backbone, self.split
        subsets = (split.labelled, split.test, split.validation, split.sources.all)
        needs = [(shard, backbone.image_size) for subset in subsets for shard, _ in subset.parts]
        needs += [(shard, backbone.decoded_size) for shard, _ in split.labelled.parts if self.trains]
        return needs if self.pretrain.init.has_weights else []

    def score(self, workspace: Workspace, frozen: FrozenEncoder, fitted: Fitted) -> None:
        """Put its predictions and measures into the cache."""
        address = self.address(workspace, frozen.id)
        workspace.cache.fetch(address, lambda out: self._score(workspace, frozen, fitted, out))

    def fit(self, workspace: Workspace, frozen: FrozenEncoder) -> Fitted:
        chosen, labelled, job = self.evaluator, self.split.labelled, self.pretrain
        backbone, began, facts = job.row.settings.backbone, time.monotonic(), dict[str, Any]()

        def inputs(subset: Subset) -> Any:
            return workspace.pixels.rows(subset, backbone.image_size) if self.trains else frozen.features(subset)

        def new(training: FineTuning | None = None) -> Evaluator:
            evaluator: Evaluator = chosen.cls(chosen.config, len(self.split.classes), job.seed, training)
            return evaluator

        if self.trains:
            address, title = self.fit_address(workspace, frozen.id), self.task
            checkpoint = CacheCheckpointer(workspace, address, self.steps, find_checkpoint(workspace, address))
            log = logging(checkpoint, title, job.row, getattr(chosen.config, "batch", 1))
            with log as logger, workspace.progress.task(title, self.steps) as advance:
                training = FineTuning(frozen.encoder, job.init.imported, workspace.device, advance, checkpoint, logger)
                if self.needs_validation:
                    held_out = self.split.validation
                    training = replace(training, validation=Validation(inputs(held_out), self.split.labels(held_out)))
                evaluator = new(training)
                evaluator.fit(workspace.pixels.rows(labelled, backbone.decoded_size), self.split.labels(labelled))
            facts = {**checkpoint.facts, "seconds": checkpoint.seconds}
        else:
            evaluator = new()
            evaluator.fit(inputs(labelled), self.split.labels(labelled))
        predict = cache(lambda subset: evaluator.predict(inputs(subset)))
        return Fitted(evaluator, inputs, predict, {"seconds": time.monotonic() - began, **facts})

    def _score(self, workspace: Workspace, frozen: FrozenEncoder, fitted: Fitted, out: Path) -> dict[str, Any]:
        """The predictions that are kept are the first draw's."""
        split = self.split
        diagnostics = frozen.diagnostics(split.sources)
        began = time.monotonic()
        predicted, truth = fitted.predict(split.test), split.labels(split.test)
        predictions = {"classes": split.classes, "labels": truth.tolist(), "predictions": predicted.tolist()}
        (out / PREDICTIONS_FILE).write_text(json.dumps(predictions), encoding="utf-8")
        draws = [self._measures(fitted)]
        for other in self.redrawn:
            again = replace(self, split=other)
            draws.append(again._measures(again.fit(workspace, frozen)))
        found = over_draws(draws) | diagnostics
        seconds = round(fitted.facts["seconds"] + time.monotonic() - began, 2)
        return {"measures": found, "steps": self.steps, **fitted.facts, "seconds": seconds, **workspace.environment()}

    def _measures(self, fitted: Fitted) -> dict[str, Any]:
        split = self.split
        truth = split.labels(split.test)
        found = measures(fitted.predict(split.test), truth, split.classes, [s.split == "val" for s in split.test])
        found["metrics"] = fitted.evaluator.metrics(fitted.inputs(split.test), truth)
        for key, subset in (("source_val_accuracy", split.validation), ("train_accuracy", self.train_sample)):
            found[key] = accuracy(fitted.predict(subset) == split.labels(subset)) if len(subset) else None
        return found
