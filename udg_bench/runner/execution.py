"""How and where the work is done. None of it is part of a row's identity, and only the precision is in a cache key."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from udg_bench.errors import UserError, unknown
from udg_bench.runner import parse
from udg_bench.runner.option import option, switch

PRECISIONS = ("auto", "bf16", "fp16", "float32")
LAUNCHERS = ("local", "slurm")
MAX_WORKERS = 64


def _devices(value: parse.Several) -> tuple[str, ...]:
    """One may be named twice, as in cpu,cpu."""
    return tuple(name.strip() for text in parse.domains(value, "devices") for name in text.split(",") if name.strip())


@dataclass(frozen=True, kw_only=True)
class Execution:
    device: str = option("auto", "auto|cpu|cuda[:N]|mps", "Where to compute. [default: auto]")
    precision: str = option("auto", "|".join(PRECISIONS), "Of training. [default: auto]")
    accumulate: int = option(1, "N", "Split each batch in N parts, if exact.", type=int)
    compile: bool = switch("Run the pretraining loss through torch.compile.")
    memory: float | None = option(
        None, "GIB", "The most that a pretraining may take. [default: what is free]", type=float
    )
    checkpoint_every: float | None = option(
        None, "SECONDS", "Between checkpoints. [default: 120, or more if writing is slow]", type=float
    )
    accept_old_code: bool = switch("Reuse cached results even if source code changed since.")
    tensorboard: bool = switch("Also log each training for TensorBoard, under the cache's logs/.")
    wandb: str | None = option(None, "PROJECT", "Also log each training to Weights & Biases.")
    online_knn: int = option(0, "STEPS", "Log a kNN score on source images this often.", type=int)
    jobs: int | None = option(None, "N", "Side by side on a CPU. [default: one a core, if they are small]", type=int)
    launcher: str | None = option(None, "|".join(LAUNCHERS), "Spread the jobs over this machine's GPUs, or a cluster.")
    devices: tuple[str, ...] = option(
        (), "cuda:0,cuda:1", "One local worker for each. [default: every GPU]", _devices, repeats=True
    )
    slurm: Mapping[str, Any] = option(
        {}, "KEY=VALUE", "For sbatch, such as partition=gpu or time=600.", parse.sbatch, repeats=True
    )

    def __post_init__(self) -> None:
        if not isinstance(self.accumulate, int) or self.accumulate < 1:
            raise UserError(f"--accumulate takes a whole number of at least 1, not {self.accumulate!r}.")
        if self.memory is not None and not (isinstance(self.memory, int | float) and self.memory > 0):
            raise UserError(f"--memory takes a number of GiB above 0, not {self.memory!r}.")
        if self.precision not in PRECISIONS:
            raise unknown("precision", str(self.precision), PRECISIONS)
        every = self.checkpoint_every
        if every is not None and not (isinstance(every, int | float) and every >= 0):
            raise UserError(f"--checkpoint-every takes seconds, at least 0, not {self.checkpoint_every!r}.")
        if type(self.online_knn) is not int or self.online_knn < 0:
            raise UserError(f"--online-knn takes a whole number of steps, not {self.online_knn!r}.")
        if self.wandb is not None:
            if not (isinstance(self.wandb, str) and self.wandb):
                raise UserError(f"--wandb takes the name of a project, not {self.wandb!r}.")
            require_extra("wandb", "wandb", "--wandb")
        if self.tensorboard:
            require_extra("tensorboard", "tensorboard", "--tensorboard")
        self._check_spreading()

    def _check_spreading(self) -> None:
        if self.jobs is not None and not (type(self.jobs) is int and 1 <= self.jobs <= MAX_WORKERS):
            raise UserError(f"--jobs takes a whole number from 1 to {MAX_WORKERS}, not {self.jobs!r}.")
        if len(self.devices) > MAX_WORKERS:
            raise UserError(f"--devices names {len(self.devices)} workers, and the limit is {MAX_WORKERS}.")
        if self.launcher is not None and self.launcher not in LAUNCHERS:
            raise unknown("launcher", str(self.launcher), LAUNCHERS)
        if self.is_local and self.is_on_slurm:
            raise UserError("--devices goes with --launcher local, and --slurm with --launcher slurm.")
        if self.jobs and (self.is_local or self.is_on_slurm):
            raise UserError("--jobs and --launcher both say how the work is spread. Give one.")
        if self.is_on_slurm:
            require_extra("submitit", "slurm", "--launcher slurm")

    @property
    def is_local(self) -> bool:
        """Whether each of some devices of this machine gets a worker."""
        return self.launcher == "local" or bool(self.devices)

    @property
    def is_on_slurm(self) -> bool:
        return self.launcher == "slurm" or bool(self.slurm)

    @property
    def slurm_processes(self) -> int:
        """The processes that share one job on the cluster."""
        return int(self.slurm.get("nodes", 1) * self.slurm.get("ntasks_per_node", 1))


def require_extra(module: str, extra: str, option: str) -> None:
    if not find_spec(module):
        raise UserError(f"{option} needs {module}. Install the extra: pip install '.[{extra}]' in udg-bench's folder.")
