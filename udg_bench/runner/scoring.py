"""One score of one encoder, cached by all that determines it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from udg_bench.data.dataset import Shard
from udg_bench.data.pixels import ImageRows
from udg_bench.data.subsets import Subset
from udg_bench.evaluation import probes
from udg_bench.evaluation.features import Features, effective_rank, extract
from udg_bench.evaluation.finetune import Classifier, FinetuneJob
from udg_bench.evaluation.probes import Classes
from udg_bench.hashing import digest
from udg_bench.nn.encoder import Encoder
from udg_bench.protocols.cells import Cell
from udg_bench.runner.code import features_code, scoring_code
from udg_bench.runner.pretraining import ENCODER_FILE
from udg_bench.runner.workspace import Workspace
from udg_bench.settings import Settings
from udg_bench.store.cache import Address, Artifact


def features_address(encoder_id: str, shard: Shard) -> Address:
    return Address("features", digest([encoder_id, shard.sha256]), features_code())


class Frozen:
    """A pretrained encoder, loaded only if some score needs it, and its cached features."""

    def __init__(self, space: Workspace, artifact: Artifact) -> None:
        self._space, self._artifact = space, artifact
        self.id: str = artifact.info["encoder_id"]

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.load(self._artifact.folder / ENCODER_FILE).to(self._space.device.where)

    def features(self, subset: Subset) -> Features:
        return np.concatenate([self._of_shard(shard)[list(rows)] for shard, rows in subset.parts if rows])

    def _of_shard(self, shard: Shard) -> Features:
        def build(folder: Path) -> dict[str, Any]:
            pixels = self._space.pixels.open(shard, self.encoder.image_size)
            with self._space.progress.task(
                f"features of {shard.domain} ({shard.split})", len(shard), quiet=True
            ) as advance:
                np.save(folder / "features.npy", extract(self.encoder, pixels, advance))
            return {}

        folder = self._space.cache.fetch(features_address(self.id, shard), build).folder
        features: Features = np.load(folder / "features.npy", allow_pickle=False)
        return features


@dataclass(frozen=True, eq=False)
class Scoring:
    space: Workspace
    settings: Settings
    cell: Cell
    seed: int

    def _split(self, domains: tuple[str, ...], *splits: str) -> Subset:
        return Subset.of(self.space.dataset.shard(domain, split) for domain in domains for split in splits)

    @cached_property
    def pretrained_on(self) -> Subset:
        return self._split(self.cell.sources, "train")

    @cached_property
    def test(self) -> Subset:
        if not self.cell.test_splits:
            return self.pretrained_on.development_slice()
        return self._split((self.cell.target,), *self.cell.test_splits)

    @cached_property
    def labelled(self) -> Subset:
        pool = self._split(self.cell.labelled, self.settings.labels.split)
        return pool.without(self.test).draw(self.cell.fraction, self.seed)

    @cached_property
    def validation(self) -> Subset:
        """Never an image that the classifier was fitted on, and none at all while tuning."""
        return self._split(self.cell.labelled if self.cell.test_splits else (), "val").without(self.labelled)

    @cached_property
    def finetune_job(self) -> FinetuneJob:
        space = self.space
        return FinetuneJob(
            self.settings.finetune, space.start.imported, len(space.dataset.classes), self.seed, space.device
        )

    def address(self, encoder_id: str) -> Address:
        key: list[Any] = [encoder_id, self.cell.evaluator, self.space.dataset.classes]
        key += [subset.sha256 for subset in (self.labelled, self.test, self.validation, self.pretrained_on)]
        if self.cell.evaluator == "linear":
            key.append(self.settings.linear)
        elif self.cell.evaluator == "finetune":
            job = self.finetune_job
            key += [job.settings, job.imported, job.seed, job.device.precision, self.settings.backbone.decoded_size]
        return Address("scores", digest(key), scoring_code())

    def feature_needs(self) -> list[Shard]:
        frozen = () if self.cell.evaluator == "finetune" else (self.labelled, self.test, self.validation)
        return [shard for subset in (self.pretrained_on, *frozen) for shard, rows in subset.parts if rows]

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        backbone = self.settings.backbone
        subsets = (self.labelled, self.test, self.validation, self.pretrained_on)
        needs = [(shard, backbone.image_size) for subset in subsets for shard, _ in subset.parts]
        if self.cell.evaluator == "finetune":
            needs += [(shard, backbone.decoded_size) for shard, _ in self.labelled.parts]
        return needs

    def run(self, frozen: Frozen, title: str) -> Artifact:
        address = self.address(frozen.id)
        return self.space.find(address) or self.space.cache.fetch(address, lambda _: self._score(frozen, title))

    def _classes(self, subset: Subset) -> Classes:
        index = {name: i for i, name in enumerate(self.space.dataset.classes)}
        return np.array([index[sample.label] for sample in subset], dtype=np.int64)

    def _images(self, subset: Subset, size: int) -> ImageRows:
        return ImageRows([(self.space.pixels.open(shard, size), rows) for shard, rows in subset.parts])

    def _fit(self, frozen: Frozen, title: str) -> Callable[[Subset], Classes]:
        labels, backbone = self._classes(self.labelled), self.settings.backbone
        if self.cell.evaluator == "finetune":
            classifier = Classifier(frozen.encoder, self.finetune_job)
            with self.space.progress.task(
                f"fine-tune {title}", self.settings.finetune.total_steps(len(labels))
            ) as advance:
                classifier.fit(self._images(self.labelled, backbone.decoded_size), labels, advance)
            return lambda subset: classifier.predict(self._images(subset, backbone.image_size))
        features = frozen.features(self.labelled)
        if self.cell.evaluator == "linear":
            predict = probes.linear(features, labels, self.settings.linear.c)
        else:
            predict = probes.nearest_neighbour(features, labels)
        return lambda subset: predict(frozen.features(subset))

    def _score(self, frozen: Frozen, title: str) -> dict[str, Any]:
        rank = effective_rank(frozen.features(self.pretrained_on))
        began = time.monotonic()
        predict = self._fit(frozen, title)

        def correct(subset: Subset) -> int:
            return int((predict(subset) == self._classes(subset)).sum())

        def accuracy(subset: Subset) -> float | None:
            return 100 * correct(subset) / len(subset) if len(subset) else None

        tuned = self.cell.evaluator == "finetune"
        return {
            "correct": correct(self.test),
            "source_val_accuracy": accuracy(self.validation),
            "train_accuracy": accuracy(self.labelled),
            "effective_rank": round(rank, 2),
            "steps": self.settings.finetune.total_steps(len(self.labelled)) if tuned else 0,
            "seconds": round(time.monotonic() - began, 2),
            **self.space.environment(),
        }
