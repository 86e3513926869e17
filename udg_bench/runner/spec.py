"""The options of a run. Each is declared once, as a dataclass field, for both the command line and Python."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udg_bench.config import parse
from udg_bench.config.recipes import Protocol
from udg_bench.errors import UserError, require_extra, unknown
from udg_bench.protocols.tuning import MAX_TRIALS, RULES

if TYPE_CHECKING:
    from udg_bench.weights.initialization import Initialization

PRECISIONS = ("auto", "bf16", "fp16", "float32")
LAUNCHERS = ("local", "slurm")
MAX_WORKERS = 64
MAX_NAME_LENGTH = 100


@dataclass(frozen=True)
class Option:
    metavar: str | None  # None for a switch
    help: str
    read: Callable[[Any], Any] = lambda value: value  # converts the user's input to the field's value
    flag: str = ""  # default: the field's name
    type: type = str
    repeats: bool = False


def option(default: Any, metavar: str | None, help: str, **more: Any) -> Any:
    return field(default_factory=lambda: default, metadata={"option": Option(metavar, help, **more)})


def repeated(read: Callable[[Any], Any], metavar: str, help: str, default: Any = (), flag: str = "") -> Any:
    return option(default, metavar, help, read=read, flag=flag, repeats=True)


def switch(help: str) -> Any:
    return option(False, None, help)


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How and where jobs run. None of it identifies a row, and only the precision is part of a cache key."""

    device: str = option("auto", "auto|cpu|cuda[:N]|mps", "The device to run on. [default: auto]")
    precision: str = option("auto", "|".join(PRECISIONS), "The training precision. [default: bf16 where it is faster]")
    accumulate: int = option(1, "N", "Accumulate gradients over N parts of each batch, if that is exact.", type=int)
    compile: bool = switch("Pretrain and fine-tune with torch.compile.")
    memory: float | None = option(None, "GIB", "The memory limit of pretraining. [default: free memory]", type=float)
    checkpoint_every: float | None = option(
        None, "SECONDS", "The time between checkpoints. [default: 120, or more if writing is slow]", type=float
    )
    accept_old_code: bool = switch("Reuse cached results even if the source code has changed.")
    tensorboard: bool = switch("Also log training to TensorBoard, in the cache's logs/.")
    wandb: str | None = option(None, "PROJECT", "Also log training to Weights & Biases.")
    online_knn: int = option(0, "STEPS", "Log kNN accuracy on source images at this interval.", type=int)
    jobs: int | None = option(None, "N", "Parallel jobs on a CPU. [default: one per core, if they are small]", type=int)
    launcher: str | None = option(None, "|".join(LAUNCHERS), "Spread the jobs over this machine's GPUs, or a cluster.")
    devices: tuple[str, ...] = repeated(parse.devices, "cuda:0,cuda:1", "One local worker each. [default: every GPU]")
    slurm: Mapping[str, Any] = repeated(parse.sbatch, "KEY=VALUE", "An sbatch option, such as time=600.", default={})

    def __post_init__(self) -> None:
        if not isinstance(self.accumulate, int) or self.accumulate < 1:
            raise UserError(f"--accumulate takes a whole number of at least 1, not {self.accumulate!r}.")
        if self.memory is not None and not (isinstance(self.memory, int | float) and self.memory > 0):
            raise UserError(f"--memory takes a number of GiB above 0, not {self.memory!r}.")
        if self.precision not in PRECISIONS:
            raise unknown("precision", str(self.precision), PRECISIONS)
        seconds = self.checkpoint_every
        if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
            raise UserError(f"--checkpoint-every takes seconds, at least 0, not {seconds!r}.")
        if type(self.online_knn) is not int or self.online_knn < 0:
            raise UserError(f"--online-knn takes a whole number of steps, not {self.online_knn!r}.")
        if self.wandb is not None:
            if not (isinstance(self.wandb, str) and self.wandb):
                raise UserError(f"--wandb takes the name of a project, not {self.wandb!r}.")
            require_extra("wandb", "wandb", "--wandb")
        if self.tensorboard:
            require_extra("tensorboard", "tensorboard", "--tensorboard")
        self._check_launcher()

    def _check_launcher(self) -> None:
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
        return self.launcher == "local" or bool(self.devices)

    @property
    def is_on_slurm(self) -> bool:
        return self.launcher == "slurm" or bool(self.slurm)

    @property
    def slurm_processes(self) -> int:
        """The number of processes that share one cluster job."""
        return int(self.slurm.get("nodes", 1) * self.slurm.get("ntasks_per_node", 1))


@dataclass(frozen=True)
class RunSpec(Execution):
    """The options of a run, validated as far as possible without torch."""

    methods: tuple[str, ...] = repeated(
        partial(parse.names, what="methods"),
        "NAME[,NAME...]|all",
        "See `udg-bench list methods`. Ablations have a default.",
        flag="--method",
    )
    protocol: str | Path | Protocol = option("", "NAME|FILE", "See `udg-bench list protocols`.")
    _: KW_ONLY
    preset: str | None = option(
        None, "small|mae-base|laptop|paper|...", "The model size and budget. [default: paper on CUDA, else small]"
    )
    seeds: tuple[int, ...] = repeated(
        parse.seeds, "0,1,2", "A seed fixes the initial weights, data order and labels. [default: 0]", default=(0,)
    )
    targets: tuple[str, ...] = repeated(
        partial(parse.domains, what="targets"), "A,B", "The domains to score. [default: the protocol's]"
    )
    sources: tuple[str, ...] = repeated(
        partial(parse.domains, what="sources"), "A,B", "The domains to train on. [default: the protocol's]"
    )
    backbone: str | None = option(None, "NAME", "Any timm model, or a sized ViT such as vit_w96_d3_h3_p8.")
    init: tuple[str, ...] = repeated(
        parse.literals, "scratch|imagenet|FILE|hf-hub:ID", "The initial weights. Repeat it to compare several."
    )
    overrides: Mapping[str, Any] = repeated(
        parse.overrides, "KEY=VALUE", "Change a setting; `udg-bench settings` lists them.", default={}, flag="--set"
    )
    data: str | Path | None = option(None, "DIR", "The dataset, or a folder that holds it. [default: $UDG_BENCH_DATA]")
    pretrain_data: str | Path | None = option(None, "DIR", "Pretrain on these images, and score on --data.")
    cache: str | Path | None = option(
        None, "DIR", "The folder for finished work. [default: $UDG_BENCH_CACHE, or the user's cache folder]"
    )
    plugins: tuple[str | Path, ...] = repeated(
        parse.files, "FILE", "A Python file that registers a method or an evaluator.", flag="--plugin"
    )
    unlabeled: tuple[str, ...] = repeated(parse.literals, "VALUE", "In a CSV, treat this label as no label.")
    literal_names: bool = switch("In a CSV, treat NA, -1 and names that look alike as real names.")
    skip_unreadable: bool = switch("Leave out images that cannot be read, and record how many.")
    allow_seen_target: bool = switch("Allow pretraining on the target or on copies of its images, in a marked row.")

    fractions: tuple[float, ...] = repeated(
        parse.percents, "1,5", "Label fractions in percent; below 1, write 0.5%. [default: the protocol's]"
    )
    shots: tuple[int, ...] = repeated(parse.shots, "1,3", "Labels per class and source domain, instead of --fractions.")
    labels: tuple[str | Path, ...] = repeated(
        parse.files, "FILE", "Label the listed images. Repeat it to join lists; each cell leaves out its target's."
    )
    evaluator: tuple[str, ...] = repeated(
        partial(parse.names, what="evaluators"), "A,B", "See `udg-bench list evaluators`. [default: the protocol's]"
    )
    score_at: tuple[int, ...] = repeated(parse.marks, "25,50", "Also score at these percentages of each pretraining.")
    tune: int | None = option(None, "N", "Search hyperparameters with N trials per method and target.", type=int)
    select: str | None = option(None, "|".join(RULES), "The model selection rule of --tune. [default: source]")

    name: str | None = option(None, "ROW", "The row's name in tables. [default: the method's]")
    results: str | Path | None = option(None, "DIR", "Where records go. [default: ./results; none for smoke and demo]")
    missing: bool = switch("Skip the cells that already have a record.")
    dry_run: bool = switch("Show what would run and what it would cost.")

    # Set by commands, not by users.
    given: "Initialization | None" = None  # the user's own module or features, instead of a backbone
    verbatim: bool = False  # the overrides hold every setting, and no preset or recipe is read
    scratch: Path | None = None  # a temporary cache for all but downloads; the run then keeps no records
    with_control: bool = False  # add a no-pretrain row if the preset or an ablation calls for one

    @staticmethod
    def of(**options: Any) -> "RunSpec":
        """Parse options as a user gives them. `None` means the default."""
        for key in options:
            if key not in OPTIONS:
                raise TypeError(str(unknown("option", key, OPTIONS)))
        return RunSpec(**{key: OPTIONS[key].read(value) for key, value in options.items() if value is not None})

    def __post_init__(self) -> None:
        super().__post_init__()
        label_flags = [f"--{name}" for name in ("fractions", "shots", "labels") if getattr(self, name)]
        if len(label_flags) > 1:
            raise UserError(f"{label_flags[0]} and {label_flags[1]} both say which images are labeled. Give one.")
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
            if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
                raise UserError(f"--name takes one line of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.200}.")
            if len(self.methods) > 1 or "all" in self.methods or len(self.init) > 1:
                raise UserError("--name names one row, so it goes with one method and one --init.")

    @property
    def execution(self) -> Execution:
        """The options that jobs may see."""
        return Execution(**{field.name: getattr(self, field.name) for field in fields(Execution)})


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(RunSpec) if field.metadata}
