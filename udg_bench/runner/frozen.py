"""A pretrained encoder with its cached features and diagnostics."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from udg_bench.data.dataset import Shard
from udg_bench.data.subsets import Subset
from udg_bench.evaluation.diagnostics import domain_accuracy, effective_rank
from udg_bench.evaluation.features import Features, extract
from udg_bench.hashing import digest
from udg_bench.nn.encoder import Encoder
from udg_bench.runner.code import features_code
from udg_bench.runner.pretraining import ENCODER_FILE
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Artifact


def features_address(encoder_id: str, shard: Shard) -> Address:
    return Address("features", digest([encoder_id, shard.sha256]), features_code())


class Frozen:
    """The weights are loaded only if some score needs them."""

    def __init__(self, space: Workspace, artifact: Artifact, sources: tuple[str, ...]) -> None:
        self._space, self._artifact, self._sources = space, artifact, sources
        self.id: str = artifact.info["encoder_id"]

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder.load(self._artifact.folder / ENCODER_FILE).to(self._space.device.where)

    @cached_property
    def diagnostics(self) -> dict[str, float | None]:
        """On the images that it was pretrained on."""
        by_domain = [self.features(Subset.of(self._space.dataset.pretraining_shards(d))) for d in self._sources]
        rank = round(effective_rank(np.concatenate(by_domain)), 2)
        return {"effective_rank": rank, "domain_accuracy": domain_accuracy(by_domain)}

    def features(self, subset: Subset) -> Features:
        return np.concatenate([self.of_shard(shard)[list(rows)] for shard, rows in subset.parts if rows])

    def of_shard(self, shard: Shard) -> Features:
        def build(folder: Path) -> dict[str, Any]:
            pixels = self._space.pixels.open(shard, self.encoder.image_size)
            title = f"features of {shard.domain} ({shard.split})"
            with self._space.progress.task(title, len(shard), quiet=True) as advance:
                np.save(folder / "features.npy", extract(self.encoder, pixels, advance))
            return {}

        folder = self._space.cache.fetch(features_address(self.id, shard), build).folder
        features: Features = np.load(folder / "features.npy", allow_pickle=False)
        return features
