"""`--score-at`: keeping the encoder at some steps of a pretraining, which goes on as it would without.

One pretraining as a value, with its address in the cache: a digest of all that determines its weights.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from udg_bench.config import versions
from udg_bench.config.schema import Portable, defaults
from udg_bench.config.settings import stated
from udg_bench.data.dataset import Shard
from udg_bench.data.sampler import Sources
from udg_bench.data.subsets import Subset
from udg_bench.engine.device import Device
from udg_bench.engine.loop import Logger
from udg_bench.hashing import digest, plain
from udg_bench.methods.base import Method, Training
from udg_bench.runner.cost import TERA, StepFlops, UncountableError, step_flops
from udg_bench.runner.memory import Fitter, Saving
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.trial import uses_shared_loop
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address
from udg_bench.weights.initialization import Initialization
from udg_bench.weights.seen import Seen

ENCODER_FILE = "encoder.safetensors"


@dataclass(frozen=True, eq=False)
class Images:
    """All that a pretraining may see."""

    shards: dict[str, list[Shard]]  # of each source domain
    dataset: str

    @property
    def every_shard(self) -> list[Shard]:
        return [shard for shards in self.shards.values() for shard in shards]

    @cached_property
    def all(self) -> Subset:
        return Subset.of(self.every_shard)


@dataclass(frozen=True, eq=False)
class Pretrain(Portable):
    row: ResolvedMethod
    init: Initialization
    images: Images
    seed: int
    marks: tuple[int, ...] = ()  # the per cents of its steps at which its encoder is scored too
    progress: int = 100  # one of the marks, if it stands for the encoder at that point

    @property
    def whole(self) -> "Pretrain":
        """The training that gives this encoder."""
        return self if self.progress == 100 else replace(self, progress=100)

    @property
    def snapshots(self) -> list["Pretrain"]:
        return [replace(self, progress=mark) for mark in self.marks]

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.images.shards)

    @property
    def title(self) -> str:
        return f"{self.row.title} on {', '.join(self.sources)}, seed {self.seed}"

    @property
    def task(self) -> str:
        return f"pretrain {self.title}"

    @property
    def steps(self) -> int:
        if not self.row.pretrains:
            return 0
        budget = self.row.settings.budget
        if budget.tflop:
            return self.step_flops.steps_within(budget.tflop)
        return budget.total_steps(len(self.images.all), len(self.sources))

    @property
    def steps_done(self) -> int:
        """At its `progress`."""
        return math.ceil(self.steps * self.progress / 100)

    @property
    def domain_sizes(self) -> tuple[int, ...]:
        return tuple(sum(map(len, shards)) for shards in self.images.shards.values())

    @cached_property
    def step_flops(self) -> StepFlops:
        return step_flops(self.row, self.init, self.domain_sizes)

    @property
    def tflop(self) -> float | None:
        """The work up to its `progress`, unless it cannot be counted."""
        if not self.row.pretrains:
            return 0.0
        try:
            return float(f"{self.step_flops.until(self.steps_done, self.steps) / TERA:.4g}")
        except UncountableError:
            return None

    @property
    def batch_per_domain(self) -> int:
        return self.row.settings.budget.per_domain(len(self.sources))

    @property
    def batch_size(self) -> int:
        return self.batch_per_domain * len(self.sources)

    def seen(self, workspace: Workspace) -> Seen:
        if not self.row.pretrains:
            return self.init.seen
        return self.init.seen | Seen.of(
            self.images.every_shard, self.images.dataset, workspace.cache, workspace.progress
        )

    def device(self, workspace: Workspace) -> Device:
        """A loop of the method's own does not scale its loss, as fp16 needs."""
        unscaled = workspace.device.precision == "fp16" and self.row.pretrains and not uses_shared_loop(self.row.cls)
        return workspace.device.in_precision("float32" if unscaled else "auto")

    def training(self, workspace: Workspace) -> Training:
        """As it was asked for, before it is fitted into memory."""
        settings, sizes = self.row.settings, self.domain_sizes
        run = Training(sizes, self.steps, self.batch_per_domain, self.seed, settings.optimizer, self.device(workspace))
        return replace(run, accumulate=workspace.execution.accumulate, compile=workspace.execution.compile)

    def saving(self, workspace: Workspace) -> Saving:
        """How its steps fit into the device's memory."""
        kind = self.row.untried or self.row, digest(plain(self.row.config)), len(self.sources)
        if kind not in workspace.savings:
            processes = workspace.processes.size if uses_shared_loop(self.row.cls) else 1
            fitter = Fitter(self.row, self.init, self.training(workspace), processes, workspace.execution.memory)
            workspace.savings[kind] = fitter.fit()
        saving: Saving = workspace.savings[kind]
        return saving

    @cached_property
    def _key(self) -> dict[str, Any]:
        row = self.row
        key: dict[str, Any] = {"start": self.init.identity(self.seed)}
        if row.pretrains:
            key |= {
                "method": row.cls.__qualname__,
                "config": plain(row.config),
                "images": [[shard.sha256 for shard in shards] for shards in self.images.shards.values()],
                "decoded_size": row.settings.backbone.decoded_size,
                "optimizer": stated("optimizer", row.settings.optimizer),
                "budget": [self.steps, self.batch_per_domain],
                "seed": self.seed,
            }
            if self.progress < 100:
                key["progress"] = self.progress
            if not row.is_built_in:
                key["name"] = row.name  # two users' classes may share a name, and are not each other's older code
        return key

    def address(self, workspace: Workspace) -> Address:
        key = self._key | ({"precision": self.device(workspace).precision} if self.row.pretrains else {})
        code = self.identity + self.row.code.salt if self.row.pretrains else ""
        return Address.of_code("encoders", digest(key), code, lambda: self._former_keys(key))

    @property
    def identity(self) -> str:
        """Of its code."""
        if not self.row.pretrains:
            return ""
        return versions.identity([self.row.code.identity], self.row.table.version, *versions.TRAINING)

    def _former_keys(self, key: dict[str, Any]) -> Iterator[str]:
        """From before its Config gained some neighbouring fields, which are at their defaults."""
        config, usual = key.get("config", {}), plain(defaults(self.row.cls.Config))
        names = [name for name, value in config.items() if name in usual and usual[name] == value]
        for first, end in itertools.combinations(range(len(names) + 1), 2):
            yield digest(key | {"config": {name: config[name] for name in config if name not in names[first:end]}})

    def pixel_needs(self) -> list[tuple[Shard, int]]:
        size = self.row.settings.backbone.decoded_size
        return [(shard, size) for shard, _ in self.images.all.parts if self.row.pretrains]

    def place(self, sources: Sources, workspace: Workspace) -> None:
        if workspace.device.has_room_for(3 * self.row.settings.backbone.decoded_size**2 * len(sources)):
            sources.keep_on(workspace.device.where)


class Snapshots(Logger):
    """Passes everything on to `logger`. A step is watched before its checkpoint is written, so no kill loses one."""

    def __init__(self, logger: Logger, wanted: Sequence[Pretrain], keep: Callable[[Pretrain, Method], None]) -> None:
        self._logger, self._wanted, self._keep = logger, wanted, keep

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._logger.log(step, metrics)

    def watch(self, step: int, model: nn.Module) -> None:
        self._logger.watch(step, model)
        assert isinstance(model, Method)
        for snapshot in self._wanted:
            if snapshot.steps_done == step:
                self._keep(snapshot, model)
