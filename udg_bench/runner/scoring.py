"""One score of one encoder, cached by all that determines it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from udg_bench.data.dataset import Shard
from udg_bench.data.subsets import Subset
from udg_bench.evaluation import probes
from udg_bench.evaluation.finetune import Classifier, FinetuneJob
from udg_bench.evaluation.probes import Classes
from udg_bench.hashing import digest
from udg_bench.protocols.cells import Cell
from udg_bench.runner.code import scoring_code
from udg_bench.runner.frozen import Frozen
from udg_bench.runner.journal import JobJournal, find_checkpoint
from udg_bench.runner.workspace import Workspace
from udg_bench.settings import Settings
from udg_bench.store.cache import Address, Artifact

Predictor = Callable[[Subset], Classes]
# The classifiers of one encoder, by `fit_key`, with the seconds that each took and facts for its records.
Fitted = dict[str, tuple[Predictor, float, dict[str, Any]]]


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
        return Subset.of(
            shard for domain in self.cell.sources for shard in self.space.dataset.pretraining_shards(domain)
        )

    @cached_property
    def test(self) -> Subset:
        if not self.cell.test_splits:
            return self._split(self.cell.labelled, "train").development_slice()
        return self._split((self.cell.target,), *self.cell.test_splits)

    @cached_property
    def n_seen(self) -> int:
        """Test images that are, byte for byte, also images that pretraining or the classifier sees."""
        if not self.cell.test_splits:
            return 0  # pretraining sees the development slice by design
        seen = {sample.sha256 for subset in (self.pretrained_on, self.labelled) for sample in subset}
        return sum(sample.sha256 in seen for sample in self.test)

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

    def fit_key(self, encoder_id: str) -> str:
        """Of all that determines the classifier."""
        key: list[Any] = [encoder_id, self.cell.evaluator, self.space.dataset.classes, self.labelled.sha256]
        if self.cell.evaluator == "linear":
            key.append(self.settings.linear)
        elif self.cell.evaluator == "finetune":
            job = self.finetune_job
            key += [job.settings, job.imported, job.seed, job.device.precision, self.settings.backbone.decoded_size]
        return digest(key)

    def fit_address(self, encoder_id: str) -> Address:
        """Names the classifier's lock, log and checkpoints. Targets may share a classifier."""
        return Address("fits", self.fit_key(encoder_id), scoring_code())

    @property
    def steps(self) -> int:
        return self.settings.finetune.total_steps(len(self.labelled)) if self.cell.evaluator == "finetune" else 0

    def address(self, encoder_id: str) -> Address:
        sizes = [(shard.split, len(rows)) for shard, rows in self.test.parts]
        sources = [shard.sha256 for shard, _ in self.pretrained_on.parts]  # for the diagnostics
        key = [
            self.fit_key(encoder_id),
            self.test.sha256,
            sizes,
            self.validation.sha256,
            sources,
            len(self.cell.sources),
        ]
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

    def run(self, frozen: Frozen, fitted: Fitted, title: str) -> Artifact:
        address = self.address(frozen.id)
        return self.space.find(address) or self.space.cache.fetch(address, lambda _: self._score(frozen, fitted, title))

    def _classes(self, subset: Subset) -> Classes:
        index = {name: i for i, name in enumerate(self.space.dataset.classes)}
        return np.array([index[sample.label] for sample in subset], dtype=np.int64)

    def _finetune(self, frozen: Frozen, title: str) -> tuple[Predictor, float, dict[str, Any]]:
        space, backbone, address = self.space, self.settings.backbone, self.fit_address(frozen.id)
        journal = JobJournal(space, address, self.steps, find_checkpoint(space, address, space.progress.warn))
        classifier, images = Classifier(frozen.encoder, self.finetune_job), space.pixels.rows
        with journal.logging(title), space.progress.task(title, self.steps) as advance:
            classifier.fit(images(self.labelled, backbone.decoded_size), self._classes(self.labelled), advance, journal)
        predict = cache(lambda subset: classifier.predict(images(subset, backbone.image_size)))
        return predict, journal.seconds, journal.facts

    def _fit(self, frozen: Frozen, title: str) -> tuple[Predictor, float, dict[str, Any]]:
        if self.cell.evaluator == "finetune":
            return self._finetune(frozen, f"fine-tune {title}")
        began, features, labels = time.monotonic(), frozen.features(self.labelled), self._classes(self.labelled)
        if self.cell.evaluator == "linear":
            predict = probes.linear(features, labels, self.settings.linear.c)
        else:
            predict = probes.nearest_neighbour(features, labels)
        return cache(lambda subset: predict(frozen.features(subset))), time.monotonic() - began, {}

    def _score(self, frozen: Frozen, fitted: Fitted, title: str) -> dict[str, Any]:
        diagnostics = frozen.diagnostics
        for shard in self.feature_needs():  # cells share features, so none is timed with them
            frozen.of_shard(shard)
        if (key := self.fit_key(frozen.id)) not in fitted:
            fitted[key] = self._fit(frozen, title)
        predict, fit_seconds, facts = fitted[key]
        began = time.monotonic()

        def accuracy(subset: Subset) -> float | None:
            return 100 * int((predict(subset) == self._classes(subset)).sum()) / len(subset) if len(subset) else None

        hits = predict(self.test) == self._classes(self.test)
        held_out = hits[[sample.split == "val" for sample in self.test]]
        return {
            "measures": {
                "correct": int(hits.sum()),
                "accuracy": 100 * int(hits.sum()) / len(hits),
                "held_out_correct": int(held_out.sum()),
                "held_out_total": len(held_out),
                "held_out_accuracy": 100 * int(held_out.sum()) / len(held_out) if len(held_out) else None,
                "source_val_accuracy": accuracy(self.validation),
                "train_accuracy": accuracy(self.labelled),
                **diagnostics,
            },
            "steps": self.steps,
            **facts,
            "seconds": round(fit_seconds + time.monotonic() - began, 2),
            **self.space.environment(),
        }
