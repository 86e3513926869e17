"""What a user asks for. Each option is declared here or in `Execution`, once for the command and for Python."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from udg_bench.errors import UserError, unknown
from udg_bench.recipes import Protocol
from udg_bench.runner import parse
from udg_bench.runner.execution import Execution
from udg_bench.runner.option import Option, option, switch
from udg_bench.tuning.rules import MAX_TRIALS, RULES

if TYPE_CHECKING:
    from udg_bench.runner.method.initialization import Initialization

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
