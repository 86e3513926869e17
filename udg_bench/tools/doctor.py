"""Check that this machine trains correctly, and how fast, without data. The report names no path, user or host."""

import getpass
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.data.sampler import Sources
from udg_bench.engine import driver
from udg_bench.engine.device import CPU
from udg_bench.engine.loop import Checkpointer
from udg_bench.engine.memory import available
from udg_bench.errors import UserError, describe
from udg_bench.methods.base import Method
from udg_bench.progress import Progress
from udg_bench.runner.plan import Plan, make_plan, open_workspace
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import build_method, pretrain
from udg_bench.store.checkpoints import Checkpoint, newest_checkpoint, write_checkpoint
from udg_bench.tools.speed import Speed, speeds

REPORT_VERSION = 1
_STEPS, _CHUNKS, _IMAGES = 4, 4, 32
_TOLERANCES = {"float32": 0.01, "bf16": 0.1, "fp16": 0.1}  # relative to the loss, or absolute if that is below 1
_RESUMED_STEPS, _RESUMED_AT = 16, 12  # fp16 skips the first few steps, while the loss scale falls
_RESUMED_TOLERANCE = 0.05  # relative to the change of the weights; a GPU sums in no fixed order
_SECONDS = 1.0  # of timing per method


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    gap: float | None = None  # the deviation from the expected value
    tolerance: float | None = None
    problem: str = ""


@dataclass(frozen=True)
class Report:
    schema_version: int
    machine: dict[str, Any]
    problems: list[str]
    checks: list[Check]
    preset: str  # the preset that was timed
    speeds: list[Speed]

    @property
    def passed(self) -> bool:
        return not (self.problems or any(s.problem for s in self.speeds)) and all(c.passed for c in self.checks)


def examine(spec: RunSpec, progress: Progress) -> Report:
    """Check and time the methods of `spec`, on its device and preset."""
    progress.note("Building each method ...")
    with TemporaryDirectory() as folder:
        spec = replace(spec, cache=folder, scratch=Path(folder), init=("scratch",), dry_run=True)
        plan, small = _plan(spec), _plan(replace(spec, preset="smoke", targets=("photo",), fractions=(1,)))
        machine, jobs = _machine(plan), [b.pretrain for b in small.graph.jobs if b.pretrain.row.pretrains]
        checks = []
        with progress.task("checking each method", len(jobs), quiet=True) as advance:
            for job in jobs:
                checks.append(_checked(f"{job.row.name} has the CPU's losses", _Steps(job, small).losses))
                advance(len(checks), job.row.name)
        for job in [job for job in jobs if job.row.name == "moco-v2"] or jobs[:1]:  # it has a queue and a momentum copy
            checks.append(_checked(f"{job.row.name} resumes from a checkpoint", _Steps(job, small).resumed))
        timed = speeds(plan.graph, replace(plan.workspace, progress=progress), _SECONDS)
        timed = [replace(speed, problem=anonymous(speed.problem)) for speed in timed]
    problems = [plan.workspace.device.caveat] if plan.workspace.device.caveat else []
    return Report(REPORT_VERSION, machine, problems, checks, plan.preset, timed)


def _plan(spec: RunSpec) -> Plan:
    """Plan from PACS's known image counts, whether or not the user has a copy."""
    data = os.environ.pop("UDG_BENCH_DATA", None)
    try:
        return make_plan(spec, open_workspace(spec, Progress()))
    finally:
        os.environ.update({} if data is None else {"UDG_BENCH_DATA": data})


def _machine(plan: Plan) -> dict[str, Any]:
    device, environment = plan.workspace.device, plan.workspace.environment()
    cuda = {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()} if device.is_cuda else {}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "versions": environment["versions"] | {"torch": str(torch.__version__)} | cuda,
        "gpus": [{"name": name, "driver": version} for name, version in driver.installed_gpus()],
        "cuda_devices": torch.cuda.device_count(),
        "mps": torch.backends.mps.is_available(),
        **environment["hardware"],
        "precision": device.precision,
        "memory_bytes": int(available(device.where)),
    }


def anonymous(text: str) -> str:
    """Remove paths, and the names of the user and the host, from a library's message."""
    text = text.replace(str(Path.home()), "~") if len(Path.home().parts) > 1 else text
    text = re.sub(r"""(?<![\w.])(?:[A-Za-z]:\\|\\\\|~?/|\.{1,2}/)[^'",)\n]*""", "<path>", text)
    names = [platform.node(), platform.node().partition(".")[0]]
    with suppress(OSError, KeyError):  # a container's user may have no name
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
    return text


def _checked(name: str, measure: Callable[[], tuple[float, float]]) -> Check:
    try:
        gap, tolerance = measure()
    except Exception as error:
        return Check(name, False, problem=anonymous(str(error) if isinstance(error, UserError) else describe(error)))
    return Check(name, gap <= tolerance, gap, tolerance)


class _Files(Checkpointer):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self) -> bytes:
        found = newest_checkpoint(self._folder, lambda warning: None)
        return found.tensors if found else b""

    def is_due(self, step: int) -> bool:
        return step == _RESUMED_AT

    def save(self, step: int, capture: Callable[[], bytes]) -> None:
        write_checkpoint(self._folder, Checkpoint(step, 0.0, False, capture()))


class _Steps:
    """A few steps of a small model on smooth noise. Each check returns a gap and its tolerance."""

    def __init__(self, job: Pretrain, plan: Plan) -> None:
        self._job, self._device = job, plan.workspace.device
        self._run = replace(job.training(plan.workspace), domain_sizes=(_IMAGES,) * len(job.sources), steps=_STEPS)
        if self._device.precision == "fp16":  # so that the updates which the loss scaler skips matter little
            self._run = replace(self._run, optimizer=replace(self._run.optimizer, lr=self._run.optimizer.lr / 10))

    def losses(self) -> tuple[float, float]:
        """Compare the losses, with and without gradient caching, to the CPU's plain steps in float32."""
        expected = torch.tensor(self._trained(device=CPU).losses)
        ways = [_CHUNKS] if self._device == CPU else [0, _CHUNKS]
        found = torch.tensor([self._trained(recompute=chunks).losses for chunks in ways])
        gaps = (found - expected).abs() / expected.abs().clamp(min=1)
        return float(gaps.max()), _TOLERANCES[self._device.precision]

    def resumed(self) -> tuple[float, float]:
        with TemporaryDirectory() as folder:
            unbroken, resumed = (self._trained(steps=_RESUMED_STEPS, checkpoint=_Files(Path(folder))) for _ in range(2))
            if not _Files(Path(folder)).load():
                raise UserError("the checkpoint cannot be read back")
        start, end, again = map(_weights, (self._job.init.encoder(0), unbroken.encoder, resumed.encoder))
        moved = float((end - start).norm())
        if not moved:
            raise UserError("training left the weights unchanged")
        return float((again - end).norm()) / moved, 0.0 if self._device.where.type == "cpu" else _RESUMED_TOLERANCE

    def _trained(self, **changes: Any) -> Method:
        method = build_method(self._job.row, self._job.init.encoder(0), replace(self._run, **changes))
        pretrain(method, Sources(list(self._images())))
        return method

    def _images(self) -> Iterator[Any]:
        generator, size = torch.Generator().manual_seed(0), self._job.row.settings.backbone.decoded_size
        for count in self._run.domain_sizes:
            coarse = torch.rand(count, 3, 6, 6, generator=generator)
            yield (255 * F.interpolate(coarse, size, mode="bilinear")).byte().numpy()


def _weights(model: torch.nn.Module) -> Tensor:
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])
