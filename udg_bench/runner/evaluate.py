"""Score an encoder: extract and cache its features, fit an evaluator, and make the record of a cell and seed."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from safetensors.torch import load_file

from udg_bench.config import versions
from udg_bench.config.schema import Portable
from udg_bench.config.settings import stated
from udg_bench.data.dataset import Shard
from udg_bench.data.subsets import Subset
from udg_bench.engine.device import Device, seeded
from udg_bench.errors import JobError
from udg_bench.evaluation.base import (
    Classes,
    Evaluator,
    FineTuning,
    Validation,
    accuracy,
    accuracy_fields,
    average_draws,
)
from udg_bench.evaluation.diagnostics import domain_accuracy, effective_rank
from udg_bench.evaluation.features import Features, extract
from udg_bench.hashing import digest
from udg_bench.nn.classifier import WEIGHTS_FILE
from udg_bench.nn.encoder import Encoder, ProjectedSpec, saved_seen, saved_spec
from udg_bench.protocols.kinds import Cell
from udg_bench.runner.checkpoint import CacheCheckpointer, find_checkpoint, logging
from udg_bench.runner.identity import Code, code_of, random_id
from udg_bench.runner.pretrain import ENCODER_FILE, Images, Pretrain
from udg_bench.runner.rows import Configured
from udg_bench.runner.workspace import Workspace
from udg_bench.store import migrations
from udg_bench.store.cache import Address, Artifact
from udg_bench.store.files import write_array
from udg_bench.store.predictions import PREDICTIONS_FILE, keep_paths
from udg_bench.store.records import Planned, Record

TRAIN_SAMPLE = 1000  # about this many images give a fine-tuned classifier's training accuracy
_FEW_LABELS = 20


@cache
def encoder_code() -> Code:
    return code_of(Encoder)


def features_address(encoder_id: str, shard: Shard) -> Address:
    code = versions.identity([encoder_code().identity], 1, *versions.EMBEDDING)
    return Address.of_code("features", digest([encoder_id, shard.sha256]), code)


def _repooled_address(job: Pretrain, workspace: Workspace, trained: Artifact) -> Address | None:
    """Return the address of the copy that pools by `backbone.scored_pooling`, or None if none is needed."""
    key = digest([job.address(workspace).key, trained.info["encoder_id"], job.init.scored_spec])
    return Address("encoders", key, trained.code) if job.init.scored_spec != job.init.spec else None


def scored_id(job: Pretrain, workspace: Workspace, trained: Artifact | None) -> str:
    """Return the id of the encoder that is scored, or a unique placeholder while it does not exist yet."""
    if trained is None:
        pending_id = job.address(workspace).key if job.row.pretrains else job.init.identity(job.seed)
        return digest([pending_id, job.init.scored_spec]) if job.init.scored_spec != job.init.spec else pending_id
    address = _repooled_address(job, workspace, trained)
    if address is None:
        return str(trained.info["encoder_id"])
    copy = workspace.cache.find(address)
    return str(copy.info["encoder_id"]) if copy else address.key


class FrozenEncoder:
    """The encoder that evaluators see, and its cached features. Weights are loaded only when a score needs them.

    With `backbone.scored_pooling` it is a cached copy of the pretrained one, so `encoder_id` names what was scored.
    """

    def __init__(self, job: Pretrain, workspace: Workspace, trained: Artifact) -> None:
        def repool(folder: Path) -> dict[str, Any]:
            if isinstance(saved_spec(trained.folder / ENCODER_FILE), ProjectedSpec):
                raise JobError("its projection head was trained on another pooling; drop backbone.scored_pooling")
            with seeded(0):
                encoder = Encoder(job.init.scored_spec)
            encoder.backbone.load_state_dict(load_file(trained.folder / ENCODER_FILE))
            encoder.seen = saved_seen(trained.folder / ENCODER_FILE)
            encoder.save(folder / ENCODER_FILE)
            return {**trained.info, "encoder_id": encoder.identity()}

        self._init, self._workspace, address = job.init, workspace, _repooled_address(job, workspace, trained)
        self.artifact = workspace.cache.fetch(address, repool) if address else trained
        self.id: str = self.artifact.info["encoder_id"]
        self._diagnostics: dict[Images, dict[str, float | None]] = {}

    @cached_property
    def encoder(self) -> Encoder:
        stored = self._init.held is None
        encoder = Encoder.load(self.artifact.folder / ENCODER_FILE) if stored else self._init.encoder(0)
        return encoder.to(self._workspace.device.where)

    def diagnostics(self, images: Images) -> dict[str, float | None]:
        if images not in self._diagnostics:
            by_domain = [self.features(Subset.of(shards)) for shards in images.shards.values()]
            rank = round(effective_rank(np.concatenate(by_domain)), 2)
            self._diagnostics[images] = {"effective_rank": rank, "domain_accuracy": domain_accuracy(by_domain)}
        return self._diagnostics[images]

    def features(self, subset: Subset) -> Features:
        return np.concatenate([self._of_shard(shard)[list(rows)] for shard, rows in subset.parts if rows])

    def fill(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._of_shard(shard)

    def _of_shard(self, shard: Shard) -> Features:
        def build(folder: Path) -> dict[str, Any]:
            write_array(folder / "features.npy", self._extract(shard))
            return {}

        held = self._init.held
        if held is not None:
            return held[shard] if shard in held else held.setdefault(shard, self._extract(shard))
        folder = self._workspace.cache.fetch(features_address(self.id, shard), build).folder
        features: Features = np.load(folder / "features.npy", allow_pickle=False)
        return features

    def _extract(self, shard: Shard) -> Features:
        pixels = self._workspace.pixels.open(shard, self.encoder.image_size)
        with self._workspace.progress.task(f"features of {shard.domain} ({shard.split})", len(shard), True) as advance:
            return extract(self.encoder, pixels, advance)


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
        """The labeled images for the training accuracy. Fine-tuning takes a sample, since it embeds them anew."""
        labeled = self.split.labeled
        if self.trains and len(labeled) > TRAIN_SAMPLE:
            return labeled.draw(TRAIN_SAMPLE / len(labeled), "train accuracy")
        return labeled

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

    def feature_needs(self) -> list[Shard]:
        frozen = () if self.trains else (self.split.labeled, self.split.test, self.split.validation)
        return [shard for subset in (self.split.sources.all, *frozen) for shard, rows in subset.parts if rows]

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
            device = self.device(workspace, frozen.id)
            checkpoint = CacheCheckpointer(workspace, address, self.steps, find_checkpoint(workspace, address))
            log = logging(checkpoint, title, job.row, self.batch_size)
            with log as logger, workspace.progress.task(title, self.steps) as advance:
                training = FineTuning(frozen.encoder, job.init.imported, device, advance, checkpoint, logger)
                if self.needs_validation:
                    held_out = self.split.validation
                    training = replace(training, validation=Validation(inputs(held_out), self.split.labels(held_out)))
                evaluator = new(training)
                evaluator.fit(workspace.pixels.rows(labeled, backbone.decoded_size), self.split.labels(labeled))
            facts = {**checkpoint.facts, "seconds": checkpoint.seconds, "precision": device.precision}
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
