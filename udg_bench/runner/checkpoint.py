"""What a training writes while it runs: checkpoints, and metrics for the cache, TensorBoard and Weights & Biases."""

import json
import re
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from torch import nn

from udg_bench.config.versions import machinery_source
from udg_bench.data.subsets import Subset
from udg_bench.engine.loop import Checkpointer, Logger
from udg_bench.errors import InvalidWeightsError, UserError, describe
from udg_bench.evaluation.diagnostics import OnlineKNN
from udg_bench.nn.encoder import Encoder
from udg_bench.progress import row_name
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Cache
from udg_bench.store.checkpoints import Checkpoint, newest_checkpoint, write_checkpoint
from udg_bench.store.housekeeping import TENSORBOARD

Send = Callable[[int, dict[str, float]], None]  # sends one step's metrics to a dashboard
_INTERVAL = 120.0  # seconds between checkpoints, unless they are slow to write
_MAX_OVERHEAD = 0.015  # the share of a training's time that checkpoints may take
_SPEED_STEPS = 20  # a GPU runs behind the host, so the speed is averaged over several steps


def _checkpoints(job: Address) -> Address:
    return replace(job, kind="checkpoints")


def discard_checkpoints(cache: Cache, job: Address) -> None:
    """Delete a training's checkpoints, once its results are in the cache."""
    for folder in cache.folders(_checkpoints(job)):
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):
            folder.parent.rmdir()


@contextmanager
def discard_on_invalid_weights(cache: Cache, job: Address) -> Iterator[None]:
    """Delete the checkpoints if the weights fail a check, which they might pass by accident when resumed elsewhere."""
    try:
        yield
    except InvalidWeightsError:
        discard_checkpoints(cache, job)
        raise


def checkpointed_steps(cache: Cache, job: Address) -> int:
    """Return the step of the newest checkpoint, from its file name."""
    names = [path.stem for folder in cache.folders(_checkpoints(job)) for path in folder.glob("*.checkpoint")]
    return max((int(name) for name in names if name.isdecimal()), default=0)


def find_checkpoint(workspace: Workspace, job: Address) -> Checkpoint | None:
    warn = workspace.progress.warn
    folders = workspace.cache.folders(_checkpoints(job))
    found = next(filter(None, (newest_checkpoint(folder, warn) for folder in folders)), None)
    if found:
        if found.machinery_source != machinery_source():
            workspace.progress.note(
                "Shared code has changed since the checkpoint, but not its version, so it is reused."
            )
        return found
    others = [newest_checkpoint(folder, warn) for folder in workspace.cache.other_code_folders(_checkpoints(job))]
    older = max(filter(None, others), key=lambda checkpoint: checkpoint.step, default=None)
    if not older:
        return None
    if not workspace.execution.accept_old_code:
        warn(f"Source code changed since the checkpoint at step {older.step:,}. --accept-old-code would use it.")
        return None
    return replace(older, older_code=True)


class CacheCheckpointer(Checkpointer):
    def __init__(self, workspace: Workspace, job: Address, steps: int, start: Checkpoint | None) -> None:
        self.workspace, self.job, self.steps = workspace, job, steps
        self._tensors, self.first_step = (start.tensors, start.step) if start else (b"", 0)
        self._older_code = bool(start and start.older_code)
        self._saved_at = time.monotonic()
        self._began = self._saved_at - (start.seconds if start else 0)
        self._has_checkpoint, self._cost = start is not None, 0.0
        self.on_save: Callable[[int], None] = lambda step: None

    @property
    def facts(self) -> dict[str, Any]:
        """The record's facts about resuming."""
        return {"resumed_at": self.first_step or None, "resumed_older_code": self._older_code}

    @property
    def seconds(self) -> float:
        """The training time so far, including earlier attempts up to their checkpoints."""
        return time.monotonic() - self._began

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Exclude the block, such as monitoring, from the training time."""
        began = time.monotonic()
        yield
        self._began += time.monotonic() - began

    def load(self) -> bytes:
        tensors, self._tensors = self._tensors, b""
        return tensors

    def is_due(self, step: int) -> bool:
        """Return whether to save now. A long training also saves its last step, in case what follows is killed."""
        asked = self.workspace.execution.checkpoint_every
        interval = max(_INTERVAL, self._cost / _MAX_OVERHEAD) if asked is None else asked
        late = time.monotonic() - self._saved_at >= interval
        return late or (step == self.steps and self._has_checkpoint)

    def save(self, step: int, capture: Callable[[], bytes]) -> None:
        began = time.monotonic()
        checkpoint = Checkpoint(step, round(self.seconds, 2), self._older_code, capture(), machinery_source())
        with self.workspace.cache.writing():
            write_checkpoint(self.workspace.cache.folder(_checkpoints(self.job)), checkpoint)
        self.on_save(step)
        self._saved_at, self._has_checkpoint = time.monotonic(), True
        self._cost = self._saved_at - began


@dataclass(frozen=True)
class DashboardRun:
    row: str  # as tables name it
    title: str
    settings: dict[str, Any]
    folder: Path  # logs/<key>/<code> in the cache
    first_step: int

    @property
    def tag(self) -> str:
        """A suffix that tells apart runs with the same title, such as those of two presets."""
        return self.folder.parent.name[:6] + self.folder.name[:2]


@contextmanager
def tensorboard(run: DashboardRun) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    row, title = (re.sub(r"[^\w ,=%\[\]().+-]|^\.", "_", text, flags=re.ASCII)[:150] for text in (run.row, run.title))
    folder = run.folder.parents[1] / TENSORBOARD / row / f"{title} ({run.tag})"
    with SummaryWriter(folder, purge_step=run.first_step + 1) as writer:

        def send(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield send


@contextmanager
def weights_and_biases(run: DashboardRun, project: str) -> Iterator[Send]:
    """Log to W&B. A resumed training continues its run and repeats some steps, so `step` is a metric."""
    import wandb

    if not (run.first_step and (run.folder / "wandb-id").exists()):
        (run.folder / "wandb-id").write_text(uuid.uuid4().hex, encoding="ascii")
    try:
        remote = wandb.init(
            project=project,
            name=f"{run.title} ({run.tag})",
            group=run.row[:128],
            id=(run.folder / "wandb-id").read_text(encoding="ascii"),
            resume="allow" if run.first_step else None,
            config=run.settings,
            dir=run.folder,
            reinit="create_new",  # beside any run of the user's own
            settings=wandb.Settings(console="off", silent=True),
        )
    except (wandb.Error, ValueError) as error:
        raise UserError(
            f"Weights & Biases cannot begin a run: {describe(error)} WANDB_MODE=offline needs no account."
        ) from None
    with remote:
        remote.define_metric("*", step_metric="step")
        yield lambda step, metrics: remote.log({"step": step, **metrics})


def log_file(cache: Cache, job: Address) -> Path:
    return cache.folder(replace(job, kind="logs")) / "metrics.jsonl"


@dataclass
class CacheLogger(Logger):
    file: IO[str]
    checkpoint: CacheCheckpointer
    batch_size: int
    sends: Sequence[Send]
    online: OnlineKNN | None
    on_step: Callable[[int, nn.Module], None] = lambda step, model: None

    def __post_init__(self) -> None:
        self._times = deque([self.checkpoint.seconds], _SPEED_STEPS + 1)
        self._watched: dict[int, dict[str, float]] = {}  # by step, until its loss is read

    def watch(self, step: int, model: nn.Module) -> None:
        self._times.append(self.checkpoint.seconds)
        speed = self.batch_size * (len(self._times) - 1) / max(self._times[-1] - self._times[0], 1e-9)
        self._watched[step] = {"images_per_second": round(speed, 1)}
        interval = self.checkpoint.workspace.execution.online_knn
        if self.online and (step % interval == 0 or step == self.checkpoint.steps):
            assert isinstance(model.encoder, Encoder)
            with self.checkpoint.untimed():
                self._watched[step]["online_knn"] = self.online.accuracy(model.encoder)
        self.on_step(step, model)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        metrics = metrics | self._watched.pop(step, {})
        self.write(step=step, **metrics)
        for send in self.sends:
            send(step, metrics)

    def write(self, **fields: Any) -> None:
        self.file.write(json.dumps({**fields, "seconds": round(self.checkpoint.seconds, 3)}) + "\n")


@contextmanager
def logging(
    checkpoint: CacheCheckpointer, title: str, row: ResolvedMethod, batch_size: int, sources: Subset | None = None
) -> Iterator[CacheLogger]:
    """Yield the logger of the training that `checkpoint` belongs to. `sources` are the images for online kNN."""
    workspace, first, steps = checkpoint.workspace, checkpoint.first_step, checkpoint.steps
    path, asked, online = log_file(workspace.cache, checkpoint.job), workspace.execution, None
    settings = {key: value for key, value in row.all_settings().items() if key != "backbone.init"}  # never a path
    run = DashboardRun(row_name(row.name, row.variant), title, settings, path.parent, first)
    with workspace.cache.writing(), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        with checkpoint.untimed():
            sends = [stack.enter_context(tensorboard(run))] if asked.tensorboard else []
            sends += [stack.enter_context(weights_and_biases(run, asked.wandb))] if asked.wandb else []
            if sources and asked.online_knn:
                online = OnlineKNN(sources, workspace.pixels, row.settings.backbone.decoded_size)
        if online and not online.is_possible:
            workspace.progress.warn(f"{title} has no online kNN score, since its images lack labels of two classes.")
            online = None
        file = stack.enter_context(path.open("a", encoding="utf-8", buffering=1))
        logger = CacheLogger(file, checkpoint, batch_size, sends, online)
        logger.write(event="start", step=first, steps=steps, title=title)
        checkpoint.on_save = lambda step: logger.write(event="checkpoint", step=step)
        if first:
            workspace.progress.note(f"{title}: resuming after step {first:,} of {steps:,}")
        yield logger
