"""What a user asks for. Each option is declared here or in `Execution`, once for the command and for Python.

How and where the work is done. None of it is part of a row's identity, and only the precision is in a cache key.

An option of a run: one field of a dataclass, from which both the command and Python take it.
"""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udg_bench.config import parse
from udg_bench.config.recipes import Protocol
from udg_bench.errors import UserError, unknown
from udg_bench.protocols.tuning import MAX_TRIALS, RULES


@dataclass(frozen=True)
class Option:
    metavar: str | None  # none for a flag
    help: str
    read: Callable[[Any], Any]  # from what a user gave to the field's value
    flag: str = ""  # where it is not the field's name
    type: type = str  # of what is typed
    repeats: bool = False  # each repeat of the flag adds to it


def option(default: Any, metavar: str | None, help: str, read: Callable[[Any], Any] = lambda v: v, **more: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"option": Option(metavar, help, read, **more)})


def switch(help: str) -> Any:
    return option(False, None, help)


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


if TYPE_CHECKING:
    from udg_bench.weights.initialization import Initialization

MAX_NAME = 100  # characters


@dataclass(frozen=True)
class RunSpec(Execution):
    """Checked as far as it can be without torch."""

    methods: tuple[str, ...] = option(
        (),
        "NAME[,NAME...]|all",
        "See `udg-bench list methods`. Ablations name their own.",
        partial(parse.names, what="methods"),
        flag="--method",
        repeats=True,
    )
    protocol: str | Path | Protocol = option("", "NAME|FILE", "See `udg-bench list protocols`.")
    _: KW_ONLY
    preset: str | None = option(
        None, "small|laptop|resnet18|paper", "Model size and budget. [default: paper on CUDA, else small]"
    )
    seeds: tuple[int, ...] = option(
        (0,),
        "0,1,2",
        "A seed fixes the weights, the order of images and the labels. [default: 0]",
        parse.seeds,
        repeats=True,
    )
    targets: tuple[str, ...] = option(
        (),
        "A,B",
        "The domains to score. [default: the protocol's]",
        partial(parse.domains, what="targets"),
        repeats=True,
    )
    sources: tuple[str, ...] = option(
        (),
        "A,B",
        "The domains to learn from. [default: the protocol's, or every domain but the target]",
        partial(parse.domains, what="sources"),
        repeats=True,
    )
    backbone: str | None = option(None, "NAME", "Any timm model, or a sized ViT such as vit_w96_d3_h3_p8.")
    init: str | None = option(
        None, "scratch|imagenet|FILE|hf-hub:ID", "The weights that every method starts from.", str
    )
    overrides: Mapping[str, Any] = option(
        {},
        "KEY=VALUE",
        "Change a setting; `udg-bench settings` lists them.",
        parse.overrides,
        flag="--set",
        repeats=True,
    )
    data: str | Path | None = option(None, "DIR", "The data set, or a folder that holds it. [default: $UDG_BENCH_DATA]")
    pretrain_data: str | Path | None = option(None, "DIR", "Pretrain on every domain there, and score on --data.")
    cache: str | Path | None = option(
        None, "DIR", "Keeps finished work. [default: $UDG_BENCH_CACHE, or the user's cache folder]"
    )
    plugins: tuple[str | Path, ...] = option(
        (), "FILE", "A Python file that registers a method or an evaluator.", parse.files, flag="--plugin", repeats=True
    )
    unlabeled: tuple[str, ...] = option(
        (), "VALUE", "In a CSV, treat this label as no label.", parse.literals, repeats=True
    )
    literal_names: bool = switch("In a CSV, treat NA, -1 and names that look alike as real names.")
    skip_unreadable: bool = switch("Leave out images that cannot be read, and record how many.")
    allow_seen_target: bool = switch("Score an encoder that was pretrained on the target, in a marked row.")

    fractions: tuple[float, ...] = option(
        (), "1,5", "Labels, in per cent; below 1, as 0.5%. [default: the protocol's]", parse.percents, repeats=True
    )
    shots: tuple[int, ...] = option(
        (), "1,3", "Labels for each class and source domain, instead of --fractions.", parse.shots, repeats=True
    )
    labels: str | Path | None = option(None, "FILE", "Exactly these labelled images: a path a line.")
    evaluator: str | None = option(None, "NAME", "Instead of the protocol's; see `udg-bench list evaluators`.")
    score_at: tuple[int, ...] = option(
        (), "25,50", "Also score at these per cents of each pretraining.", parse.marks, repeats=True
    )
    tune: int | None = option(None, "N", "Try N settings of each method for each target; take the best.", type=int)
    select: str | None = option(None, "|".join(RULES), "What chooses among the trials. [default: source]")

    name: str | None = option(None, "ROW", "The row's name in tables. [default: the method's]")
    results: str | Path | None = option(None, "DIR", "For the records. [default: ./results; none for smoke and demo]")
    missing: bool = switch("Skip the cells that already have a record.")
    dry_run: bool = switch("Show what would run and how long it would take.")

    # Commands set these for themselves.
    given: "Initialization | None" = None  # the user's own module or features, in place of a backbone
    verbatim: bool = False  # the overrides are all the settings, and no preset or recipe adds to them
    scratch: Path | None = None  # a cache for all but downloads. A run that has one keeps no records
    with_control: bool = False  # where the preset asks for it, the frozen initial weights get a row too

    @staticmethod
    def of(**given: Any) -> "RunSpec":
        """From options as a user gives them. `None` stands for the default."""
        strange = [key for key in given if key not in OPTIONS]
        if strange:
            raise TypeError(str(unknown("option", strange[0], OPTIONS)))
        return RunSpec(**{key: OPTIONS[key].read(value) for key, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        super().__post_init__()
        ways = {"--fractions": self.fractions, "--shots": self.shots, "--labels": self.labels}
        given = [flag for flag, value in ways.items() if value]
        if len(given) > 1:
            raise UserError(f"{given[0]} and {given[1]} both say which images are labelled. Give one.")
        if self.tune is not None and not (type(self.tune) is int and 1 <= self.tune <= MAX_TRIALS):
            raise UserError(f"--tune takes a number of trials from 1 to {MAX_TRIALS}, not {self.tune!r:.200}.")
        if self.select is not None and self.select not in RULES:
            raise unknown("selection rule", str(self.select), RULES)
        if self.select and not self.tune:
            raise UserError("--select chooses among trials, so it goes with --tune N.")
        if self.score_at and self.tune:
            raise UserError("--score-at does not go with --tune. Give the winner's settings with --set.")
        name = self.name
        if name is not None:
            if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME):
                raise UserError(f"--name takes one line of 1 to {MAX_NAME} characters, not {name!r:.200}.")
            if len(self.methods) > 1 or "all" in self.methods:
                raise UserError("--name names one row, so it goes with one method.")

    @property
    def execution(self) -> Execution:
        """The part of it that jobs may know."""
        return Execution(**{field.name: getattr(self, field.name) for field in fields(Execution)})


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(RunSpec) if field.metadata}
