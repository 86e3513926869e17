"""A training's metrics: in the cache, and on the dashboards that the user asked for.

Sending a training's metrics to TensorBoard and to Weights & Biases, under a name that a person can read.
"""

import json
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from torch import nn

from udg_bench.data.subsets import Subset
from udg_bench.engine.loop import Logger
from udg_bench.errors import UserError, describe
from udg_bench.evaluation.diagnostics import OnlineKNN
from udg_bench.nn.encoder import Encoder
from udg_bench.progress import row_name
from udg_bench.runner import logger as dashboards
from udg_bench.runner.checkpoint import CacheCheckpointer
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.store.cache import Address, Cache
from udg_bench.store.housekeeping import TENSORBOARD

Send = Callable[[int, dict[str, float]], None]


@dataclass(frozen=True)
class Run:
    row: str  # as tables name it
    title: str
    settings: dict[str, Any]
    folder: Path  # of its log: logs/<key>/<code>
    first_step: int

    @property
    def tag(self) -> str:
        """Tells apart runs that differ in what their titles leave out, such as the preset."""
        return self.folder.parent.name[:6] + self.folder.name[:2]


@contextmanager
def tensorboard(run: Run) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    row, title = (re.sub(r"[^\w ,=%\[\]().+-]|^\.", "_", text, flags=re.ASCII)[:150] for text in (run.row, run.title))
    folder = run.folder.parents[1] / TENSORBOARD / row / f"{title} ({run.tag})"
    with SummaryWriter(folder, purge_step=run.first_step + 1) as writer:

        def send(step: int, metrics: dict[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)

        yield send


@contextmanager
def weights_and_biases(run: Run, project: str) -> Iterator[Send]:
    """A resumed training carries on its run. It repeats the steps since its checkpoint, so `step` is a metric."""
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


_SPEED_STEPS = 20  # a GPU runs behind the host, so one step's time says little


def log_file(cache: Cache, job: Address) -> Path:
    return cache.folder(replace(job, kind="logs")) / "metrics.jsonl"


@dataclass
class CacheLogger(Logger):
    file: IO[str]
    checkpoint: CacheCheckpointer
    batch_size: int
    sends: Sequence[dashboards.Send]
    online: OnlineKNN | None

    def __post_init__(self) -> None:
        self._times = deque([self.checkpoint.seconds], _SPEED_STEPS + 1)
        self._watched: dict[int, dict[str, float]] = {}  # by step, until its loss is read

    def watch(self, step: int, model: nn.Module) -> None:
        self._times.append(self.checkpoint.seconds)
        speed = self.batch_size * (len(self._times) - 1) / max(self._times[-1] - self._times[0], 1e-9)
        self._watched[step] = {"images_per_second": round(speed, 1)}
        if self.online and (
            step % self.checkpoint.workspace.execution.online_knn == 0 or step == self.checkpoint.steps
        ):
            assert isinstance(model.encoder, Encoder)
            with self.checkpoint.untimed():
                self._watched[step]["online_knn"] = self.online.accuracy(model.encoder)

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
) -> Iterator[Logger]:
    """For the training that `checkpoint` belongs to. A pretraining gives its `sources`, for the online score."""
    workspace, first, steps = checkpoint.workspace, checkpoint.first_step, checkpoint.steps
    path, asked, online = log_file(workspace.cache, checkpoint.job), workspace.execution, None
    settings = {key: value for key, value in row.all_settings().items() if key != "backbone.init"}  # never a path
    run = dashboards.Run(row_name(row.name, row.variant), title, settings, path.parent, first)
    with workspace.cache.writing(), ExitStack() as stack:
        path.parent.mkdir(parents=True, exist_ok=True)
        with checkpoint.untimed():
            sends = [stack.enter_context(dashboards.tensorboard(run))] if asked.tensorboard else []
            sends += [stack.enter_context(dashboards.weights_and_biases(run, asked.wandb))] if asked.wandb else []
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
