"""Score an encoder: fit an evaluator, predict the test images, and make the record of a cell and seed."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from udg_bench.config import versions
from udg_bench.config.schema import Portable
from udg_bench.config.settings import stated
from udg_bench.data.dataset import Shard
from udg_bench.data.subsets import Subset
from udg_bench.engine.device import Device
from udg_bench.evaluation.base import (
    Classes,
    Evaluator,
    FineTuning,
    Validation,
    accuracy,
    accuracy_fields,
    average_draws,
)
from udg_bench.hashing import digest
from udg_bench.nn.classifier import WEIGHTS_FILE
from udg_bench.protocols.kinds import Cell
from udg_bench.runner.checkpoint import CacheCheckpointer, find_checkpoint, logging
from udg_bench.runner.frozen import FrozenEncoder, encoder_code
from udg_bench.runner.identity import random_id
from udg_bench.runner.pretrain import Images, Pretrain
from udg_bench.runner.rows import Configured
from udg_bench.runner.workspace import Workspace
from udg_bench.store import migrations
from udg_bench.store.cache import Address, Artifact
from udg_bench.store.predictions import PREDICTIONS_FILE, keep_paths
from udg_bench.store.records import Planned, Record

TRAIN_SAMPLE = 300  # images
_FEW_LABELS = 20


@dataclass(frozen=True, eq=False)
class Split:
    """The images of one cell and seed."""

    classes: tuple[str, ...]
    sources: Images  # also the images for the diagnostics
    labeled: Subset
    test: Subset
    validation: Subset  # never an image that the classifier is fitted on

    def labels(self, subset: Subset) -> Classes:
        index = {name: i for i, name in enumerate(self.classes)}
        return np.array([index[sample.label] for sample in subset], dtype=np.int64)


@dataclass(frozen=True)
class Fitted:
    """A fitted classifier. Targets with the same sources share one."""

    evaluator: Evaluator
    inputs: Callable[[Subset], Any]
    predict: Callable[[Subset], Classes]
    facts: dict[str, Any]  # for the records


@dataclass(frozen=True, eq=False)
class Evaluate(Portable):
    """One score of one encoder, cached under everything that determines it."""

    pretrain: Pretrain
    evaluator: Configured
    split: Split
    title: str
    redrawn: tuple[Split, ...] = ()  # the same cell with further draws of its labels
    keeps_classifier: bool = False  # whether the cached score includes the model, for `fit`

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
        return int(self.evaluator.cls.steps(self.evaluator.config, len(self.split.labeled)))

    @property
    def batch_size(self) -> int:
        return int(getattr(self.evaluator.config, "batch", 1))

    @cached_property
    def train_sample(self) -> Subset:
        """The labeled images for the training accuracy."""
        return self.split.labeled.spread(TRAIN_SAMPLE)

    @property
    def identity(self) -> str:
        """The identity of the code that extracts features and evaluates them."""
        return self._identity(self._varies_evenly)

    @property
    def _varies_evenly(self) -> bool:
        """Whether all features have a similar spread. A few can dominate in a pretrained ViT's mean over patches."""
        init = self.pretrain.init
        return init.is_vit and not (init.imported and init.pooling != "token")

    def _identity(self, varies_evenly: bool) -> str:
        machinery = (*versions.EMBEDDING, *versions.TRAINING) if self.trains else versions.EMBEDDING
        version = self.evaluator.cls.version_for(len(self.split.classes), varies_evenly)
        return versions.identity([self.evaluator.code.identity, encoder_code().identity], version, *machinery)

    @property
    def is_edited(self) -> bool:
        """Whether the evaluation or its pretraining runs edited files of udg-bench."""
        return any(code.is_edited for code in (self.evaluator.code, encoder_code(), self.pretrain.row.code))

    @cached_property
    def _code(self) -> str:
        # With very few labels, `linear.min_std` can change a ViT's score too, so earlier ones are not reused.
        identity = self._identity(self._varies_evenly and len(self.split.labeled) >= _FEW_LABELS)
        return identity if self.pretrain.init.is_cached else identity + random_id()

    def device(self, workspace: Workspace, encoder_id: str) -> Device:
        """Return the device to fine-tune on, in the precision of any pretraining."""
        if self.pretrain.row.pretrains:
            return workspace.device_for(self.pretrain.whole.address_in)
        return workspace.device_for(partial(self._fit_address, encoder_id)) if self.trains else workspace.device

    def fit_address(self, workspace: Workspace, encoder_id: str) -> Address:
        """Return the key of the classifier, which names its lock, log and checkpoints."""
        return self._fit_address(encoder_id, self.device(workspace, encoder_id).precision)

    def _fit_address(self, encoder_id: str, precision: str) -> Address:
        name, job = self.evaluator.name, self.pretrain
        key: list[Any] = [encoder_id, name, self.split.classes, self.split.labeled.sha256]
        key += filter(None, [stated(name, self.evaluator.config)])
        if self.trains:
            key += [job.init.imported, job.seed, precision, job.row.settings.backbone.decoded_size]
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
            *(other.labeled.sha256 for other in self.redrawn),
        ]
        if self.keeps_classifier:
            key.append(WEIGHTS_FILE)
        return Address.of_code("scores", digest(key), self._code)

    def feature_needs(self) -> dict[Shard, set[int]]:
        """Return the rows of each shard that the frozen encoder must embed."""
        split, needs = self.split, defaultdict[Shard, set[int]](set)
        subsets = list(split.sources.diagnostic_samples)
        if not self.trains:
            subsets += [split.test, split.validation, *(draw.labeled for draw in (split, *self.redrawn))]
        for shard, rows in (part for subset in subsets for part in subset.parts):
            needs[shard].update(rows)
        return needs

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        backbone, split = self.pretrain.row.settings.backbone, self.split
        subsets = (split.labeled, split.test, split.validation, split.sources.all)
        needs = [(shard, backbone.image_size) for subset in subsets for shard, _ in subset.parts]
        needs += [(shard, backbone.decoded_size) for shard, _ in split.labeled.parts if self.trains]
        return needs if self.pretrain.init.has_weights else []

    def score(self, workspace: Workspace, frozen: FrozenEncoder, fitted: Fitted) -> None:
        """Put the predictions and accuracies into the cache."""
        address = self.address(workspace, frozen.id)
        workspace.cache.fetch(address, lambda out: self._score(workspace, frozen, fitted, out))

    def fit(self, workspace: Workspace, frozen: FrozenEncoder) -> Fitted:
        chosen, labeled, job = self.evaluator, self.split.labeled, self.pretrain
        backbone, began, facts = job.row.settings.backbone, time.monotonic(), dict[str, Any]()

        def inputs(subset: Subset) -> Any:
            return workspace.pixels.rows(subset, backbone.image_size) if self.trains else frozen.features(subset)

        def new(training: FineTuning | None = None) -> Evaluator:
            evaluator: Evaluator = chosen.cls(chosen.config, len(self.split.classes), job.seed, training)
            return evaluator

        if self.trains:
            address, title = self.fit_address(workspace, frozen.id), self.task
            device, compiled = self.device(workspace, frozen.id), workspace.execution.compile
            held_out = self.split.validation
            validation = Validation(inputs(held_out), self.split.labels(held_out)) if self.needs_validation else None
            checkpoint = CacheCheckpointer(workspace, address, self.steps, find_checkpoint(workspace, address))
            log = logging(checkpoint, title, job.row, self.batch_size)
            with log as logger, workspace.progress.task(title, self.steps) as advance:
                training = FineTuning(
                    frozen.encoder, job.init.imported, device, advance, checkpoint, logger, validation, compiled
                )
                evaluator = new(training)
                evaluator.fit(workspace.pixels.rows(labeled, backbone.decoded_size), self.split.labels(labeled))
            facts = {**checkpoint.facts, "seconds": checkpoint.seconds, "precision": device.precision}
            facts["compiled"] = compiled
        else:
            evaluator = new()
            evaluator.fit(inputs(labeled), self.split.labels(labeled))
        predict = cache(lambda subset: evaluator.predict(inputs(subset)))
        return Fitted(evaluator, inputs, predict, {"seconds": time.monotonic() - began, **facts})

    def _score(self, workspace: Workspace, frozen: FrozenEncoder, fitted: Fitted, out: Path) -> dict[str, Any]:
        """Score every label draw, and keep the predictions of the first."""
        split = self.split
        diagnostics = frozen.diagnostics(split.sources)
        began = time.monotonic()
        predicted, truth = fitted.predict(split.test), split.labels(split.test)
        predictions = {"classes": split.classes, "labels": truth.tolist(), "predictions": predicted.tolist()}
        (out / PREDICTIONS_FILE).write_text(json.dumps(predictions), encoding="utf-8")
        if self.keeps_classifier:
            cast(Any, fitted.evaluator).classifier(frozen.encoder, split.classes).save(out / WEIGHTS_FILE)
        draws = [self._measures(fitted)]
        for other in self.redrawn:
            again = replace(self, split=other)
            draws.append(again._measures(again.fit(workspace, frozen)))
        found = average_draws(draws) | diagnostics
        seconds = round(fitted.facts["seconds"] + time.monotonic() - began, 2)
        return {"measures": found, "steps": self.steps, **workspace.environment(), **fitted.facts, "seconds": seconds}

    def _measures(self, fitted: Fitted) -> dict[str, Any]:
        split = self.split
        truth = split.labels(split.test)
        found = accuracy_fields(
            fitted.predict(split.test), truth, split.classes, [s.split == "val" for s in split.test]
        )
        found["metrics"] = fitted.evaluator.metrics(fitted.inputs(split.test), truth)
        for key, subset in (("source_val_accuracy", split.validation), ("train_accuracy", self.train_sample)):
            found[key] = accuracy(fitted.predict(subset) == split.labels(subset)) if len(subset) else None
        return found


@dataclass(frozen=True, eq=False)
class PlannedCell:
    """One cell of one row and seed: the planned part of its record, and the evaluation that gives the rest."""

    cell: Cell
    planned: Planned
    evaluate: Evaluate
    paths: list[str]  # of the test images, relative to the dataset's folder
    is_trial: bool = False  # its record goes to the search, and is not stored

    def divergence_address(self, workspace: Workspace) -> Address:
        encoder = self.evaluate.pretrain.address(workspace)
        fit = self.evaluate.fit_address(workspace, digest([encoder.key, self.planned.encoder]))
        return Address("diverged", fit.key, digest([encoder.code, fit.code]))

    def note_divergence(self, workspace: Workspace, message: str) -> None:
        """Remember that a tuning trial diverged. Any other job is tried again by the next run."""
        if self.is_trial:
            workspace.cache.fetch(self.divergence_address(workspace), lambda folder: {"message": message})

    def record(self, workspace: Workspace, encoder: Artifact, score: Artifact) -> Record:
        planned, test = self.planned, self.evaluate.split.test
        score_address = self.evaluate.address(workspace, encoder.info["encoder_id"])
        made = {"encoder": (encoder, self.evaluate.pretrain.address(workspace)), "score": (score, score_address)}
        older = [
            name
            for name, (used, now) in made.items()
            if not now.matches_code(used.code) or used.info.get("resumed_older_code")
        ]
        accuracy = score.info["measures"]["accuracy"]  # part of the id, since another kind of CPU can give another
        fields = {
            **planned.dump(),
            **migrations.complete_measures(score.info["measures"]),
            "encoder_sha256": encoder.info["encoder_sha256"],
            "encoder_id": encoder.info["encoder_id"],
            "pretraining": _work(encoder, ("encoder_id", "encoder_sha256")),
            "evaluation": {**_work(score, ("measures",)), "key": score_address.key},
            "older_code": older,
            "created": max(encoder.created, score.created),
            "cell_id": planned.cell,
            "id": digest([planned.cell, planned.seed, score_address.key, encoder.code, score.code, older, accuracy]),
        }
        if planned.options is not None and (self.evaluate.pretrain.row.pretrains or self.evaluate.trains):
            device = self.evaluate.device(workspace, encoder.info["encoder_id"])  # known only to the worker
            fields["options"] = planned.options | {"precision": device.precision}
        record = Record.model_validate(fields)
        if self.is_trial:
            return record
        keep_paths(workspace.cache, test.sha256, self.paths)
        workspace.cache.touch(encoder)
        workspace.cache.touch(score)
        return workspace.results.write(record) if workspace.results else record


def _work(artifact: Artifact, lifted: tuple[str, ...]) -> dict[str, Any]:
    return {**{key: value for key, value in artifact.info.items() if key not in lifted}, "code_sha256": artifact.code}
