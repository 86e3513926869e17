"""One pretraining, cached by all that determines its weights."""

import json
import time
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from udg_bench.data.dataset import Shard
from udg_bench.data.sampler import Sources
from udg_bench.data.subsets import Subset
from udg_bench.engine.device import seeded
from udg_bench.errors import JobError
from udg_bench.hashing import digest
from udg_bench.methods.base import Method, Training
from udg_bench.nn.encoder import Encoder
from udg_bench.runner.resolve import Row
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Artifact

ENCODER_FILE, METHOD_FILE, LOSSES_FILE = "encoder.safetensors", "method.safetensors", "losses.json"
NOT_PLAIN = "the method changed the encoder's layers or forward pass, but only its weights are saved and scored"
_METHOD_STREAM = 0x3779B9  # added to the seed, so that heads do not repeat the backbone's random numbers


def build_method(row: Row, encoder: Encoder, run: Training) -> Method:
    with seeded(_METHOD_STREAM + run.seed):
        return row.cls(row.config, encoder, run).to(run.device.where)


def pretrain(method: Method, sources: Sources) -> Encoder:
    with seeded(2 * _METHOD_STREAM + method.run.seed):
        encoder = method.pretrain(sources)
    if encoder is not method.encoder or not isinstance(encoder, Encoder):
        raise TypeError("pretrain must return self.encoder")
    return encoder


def is_plain(encoder: Encoder) -> bool:
    """Whether the encoder's weights alone, in a new backbone, give its features."""
    with seeded(0):
        rebuilt = Encoder(encoder.spec).to(encoder.mean.device)
        images = torch.rand(2, 3, encoder.image_size, encoder.image_size)
        try:
            rebuilt.backbone.load_state_dict(encoder.weights())
        except RuntimeError:
            return False
        return torch.allclose(rebuilt.embed(images), encoder.embed(images), rtol=1e-3, atol=1e-4, equal_nan=True)


@dataclass(frozen=True, eq=False)
class Pretraining:
    space: Workspace
    row: Row
    sources: tuple[str, ...]
    seed: int

    @property
    def title(self) -> str:
        return f"{self.row.recipe.name} on {', '.join(self.sources)}, seed {self.seed}"

    @property
    def shards(self) -> list[list[Shard]]:
        """Of each source domain."""
        return [self.space.dataset.pretraining_shards(domain) for domain in self.sources]

    @cached_property
    def training(self) -> Training:
        settings, sizes = self.row.settings, tuple(sum(map(len, shards)) for shards in self.shards)
        steps = settings.budget.total_steps(sum(sizes), len(sizes)) if self.row.pretrains else 0
        return Training(
            sizes, steps, settings.budget.batch_per_domain, self.seed, settings.optimizer, self.space.device
        )

    @cached_property
    def address(self) -> Address:
        row, run = self.row, self.training
        key: dict[str, Any] = {"start": self.space.start.identity(self.seed)}
        if row.pretrains:
            key |= {
                "method": row.cls.__qualname__,
                "config": row.config,
                "images": [[shard.sha256 for shard in shards] for shards in self.shards],
                "decoded_size": row.settings.backbone.decoded_size,
                "optimizer": run.optimizer,
                "budget": [run.steps, run.batch_per_domain],
                "precision": run.device.precision,
                "seed": self.seed,
            }
            if not row.cls.__module__.startswith("udg_bench."):
                key["name"] = (
                    row.recipe.name
                )  # two users' classes may share a name, and are not each other's older code
        return Address("encoders", digest(key), row.code)

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        size = self.row.settings.backbone.decoded_size
        return [(shard, size) for shards in self.shards for shard in shards if self.row.pretrains]

    def run(self) -> Artifact:
        return self.space.find(self.address) or self.space.cache.fetch(self.address, self._train)

    def _train(self, folder: Path) -> dict[str, Any]:
        space, run, began = self.space, self.training, time.monotonic()
        encoder, details = space.start.encoder(self.seed), {}
        if self.row.pretrains:
            size = self.row.settings.backbone.decoded_size
            sources = Sources([space.pixels.rows(Subset.of(shards), size) for shards in self.shards])
            with space.progress.task(f"pretrain {self.title}", run.steps) as advance:
                method = build_method(self.row, encoder, replace(run, advance=advance))
                encoder = pretrain(method, sources)
                if not all(tensor.float().isfinite().all() for tensor in encoder.weights().values()):
                    raise JobError(f"the weights are not finite after step {run.steps}; try a lower rate")
            if encoder.identity() == space.start.identity(self.seed):
                raise JobError("pretraining left the encoder unchanged; `udg-bench check-method` may tell why")
            if not is_plain(encoder):
                raise JobError(NOT_PLAIN)
            state = {
                name: value.cpu().contiguous().clone()
                for name, value in method.state_dict().items()
                if isinstance(value, torch.Tensor)
            }
            (folder / METHOD_FILE).write_bytes(save(state))
            (folder / LOSSES_FILE).write_text(json.dumps([float(loss) for loss in method.losses]), encoding="utf-8")
            details = json.loads(json.dumps(method.details, default=str), parse_constant=str)  # whatever it holds
        encoder.save(folder / ENCODER_FILE)
        return {
            "encoder_id": encoder.identity(),
            "encoder_sha256": encoder.sha256(),
            "steps": run.steps,
            "batch_size": run.batch_size if run.steps else 0,
            "images_seen": run.steps * run.batch_size,
            "seconds": round(time.monotonic() - began, 2) if run.steps else 0.0,
            "details": details,
            **space.environment(),
        }
