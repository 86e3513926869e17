"""One pretraining, cached by all that determines its weights."""

import json
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import save

from udg_bench.data.dataset import Shard
from udg_bench.data.sampler import Sources
from udg_bench.data.subsets import Subset
from udg_bench.engine.group import ALONE
from udg_bench.engine.snapshot import tensors_of
from udg_bench.errors import JobError
from udg_bench.hashing import digest
from udg_bench.methods.base import Method, Training
from udg_bench.runner.building import NOT_PLAIN, build_method, is_plain, pretrain, uses_shared_loop
from udg_bench.runner.invariance import Trials
from udg_bench.runner.journal import JobJournal, discard_checkpoints, find_checkpoint
from udg_bench.runner.resolve import Row
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Artifact
from udg_bench.store.checkpoints import Checkpoint

ENCODER_FILE, METHOD_FILE, LOSSES_FILE = "encoder.safetensors", "method.safetensors", "losses.json"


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
        run = Training(sizes, steps, settings.budget.batch_per_domain, self.seed, settings.optimizer, self.space.device)
        return replace(run, accumulate=self.space.execution.accumulate, compile=self.space.execution.compile)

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
                "optimizer": row.settings.stated()["optimizer"],
                "budget": [run.steps, run.batch_per_domain],
                "precision": run.device.precision,
                "seed": self.seed,
            }
            if not row.is_built_in:
                # Two users' classes may share a name, and are not each other's older code.
                key["name"] = row.recipe.name
        return Address("encoders", digest(key), row.code)

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        size = self.row.settings.backbone.decoded_size
        return [(shard, size) for shards in self.shards for shard in shards if self.row.pretrains]

    def run(self) -> Artifact:
        if found := self.space.find(self.address):
            return found
        artifact = self.space.cache.fetch(self.address, self._make)
        discard_checkpoints(self.space.cache, self.address)
        return artifact

    def train(self, run: Training) -> Method:
        """This process's part of it."""
        space, size = self.space, self.row.settings.backbone.decoded_size
        sources = Sources([space.pixels.rows(Subset.of(shards), size) for shards in self.shards])
        if space.device.has_room_for(3 * size * size * len(sources)):
            sources.keep_on(space.device.where)
        method = build_method(self.row, space.start.encoder(self.seed), run)
        pretrain(method, sources)
        return method

    def _checkpoint(self) -> Checkpoint | None:
        """State outside parameters and buffers is in no checkpoint, so a user's method must show that it has none."""
        found = find_checkpoint(self.space, self.address, self.space.progress.warn)
        trusted = self.row.is_built_in
        if found and not trusted and (problem := Trials(self.row, self.space.start, self.training).resuming()):
            self.space.progress.warn(f"{self.title} starts over, although it has a checkpoint: {problem}.")
            return None
        return found

    def _make(self, folder: Path) -> dict[str, Any]:
        space, run = self.space, self.training
        if self.row.pretrains:
            method, facts = self._lead()
            encoder = method.encoder
            if not all(tensor.float().isfinite().all() for tensor in encoder.weights().values()):
                raise JobError(f"the weights are not finite after step {run.steps}; try a lower rate")
            if encoder.identity() == space.start.identity(self.seed):
                raise JobError("pretraining left the encoder unchanged; `udg-bench check-method` may tell why")
            if not is_plain(encoder):
                raise JobError(NOT_PLAIN)
            (folder / METHOD_FILE).write_bytes(save(tensors_of(method)))
            (folder / LOSSES_FILE).write_text(json.dumps([float(loss) for loss in method.losses]), encoding="utf-8")
        else:
            encoder, facts = space.start.encoder(self.seed), {"seconds": 0.0, "details": {}}
        encoder.save(folder / ENCODER_FILE)
        return {
            "encoder_id": encoder.identity(),
            "encoder_sha256": encoder.sha256(),
            "steps": run.steps,
            "batch_size": run.batch_size if run.steps else 0,
            "images_seen": run.steps * run.batch_size,
            **facts,
            **space.environment(),
        }

    def _lead(self) -> tuple[Method, dict[str, Any]]:
        space, run, shared = self.space, self.training, uses_shared_loop(self.row.cls)
        title = f"pretrain {self.title}"
        journal = JobJournal(space, self.address, run.steps, self._checkpoint())
        with (
            journal.logging(title),
            space.progress.task(title, run.steps) as advance,
            space.crew.working_on(self.address.key) if shared else nullcontext(ALONE) as group,
        ):
            run = replace(run, advance=advance, group=group, journal=journal if shared else run.journal)
            method = self.train(run)
        return method, {
            "seconds": round(journal.seconds, 2),
            "details": json.loads(json.dumps(method.details, default=str), parse_constant=str),  # whatever it holds
            "processes": group.size,
            "accumulate": run.accumulate,
            "compiled": run.compile,
            **journal.facts,
        }
