"""The table model that every output format renders.

A `Table` covers one protocol, dataset and preset. It has a `Panel` for each evaluator and label budget. A panel has a
`Group` for each set of rows that are comparable, and so are ranked together.
"""

import shlex
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from udg_bench.progress import plural
from udg_bench.report.commands import domain_lists, obstacle, row_command
from udg_bench.report.row_identity import CONTROLS, Result, grouped
from udg_bench.report.stats import ACCURACY, DIFFERENCE, Estimate, ImageNoise, Interval, Scoring, Summary
from udg_bench.store.records import Named, PretrainingWork, Record

AVERAGE, OVERALL, SOURCE_VAL, GAIN = "Avg.", "Overall", "Source val.", "Gain"
BACKBONE, INIT, PARAMS, SEEDS, RANK, COMPUTE = "Backbone", "Init", "Params", "n", "Rank", "Compute"
MEAN, MEAN_RANK = "Mean", "Mean rank"
DATASETS_AXIS, LABELS_AXIS = "datasets", "label budgets"  # what a table of means averages over
TIED, UNTESTED = "~", "?"
SIGNS = {TIED: "not significantly different from the best", UNTESTED: "not tested against the best"}
EVALUATORS = {"linear": "linear probe", "knn": "nearest neighbor", "finetune": "fine-tuned"}


class _Hits(NamedTuple):
    test: str  # the digest of the test images
    images: int
    draws: list[int]  # for each label draw, a bit mask of the correctly classified images


@dataclass
class TableCell:
    by_seed: dict[int, float] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)  # by target, for a mean of target accuracies
    printed: str = ""  # a published number, which has no seeds
    place: int = 0  # 1 for the best of its group, 2 for the second best
    tied: bool | None = None  # not significantly different from the best; None if untested
    sign: str = ""  # a key of SIGNS
    control: "TableCell | None" = None  # for a gain, the records that are subtracted
    limits: Interval = ACCURACY
    parts: "list[TableCell]" = field(default_factory=list)  # for a mean of other cells
    is_default: bool = False  # in an ablation, the method's own setting

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self.by_seed.values())

    @property
    def value(self) -> float:
        return float(self.printed) if self.printed else self.summary.mean

    @cached_property
    def estimate(self) -> Estimate:
        return Estimate(self.summary, self._image_noise(self.control, list(self.by_seed)), limits=self.limits)

    @property
    def interval(self) -> Interval | None:
        """The 95% interval, or None if the seeds give no estimate of their variance."""
        return self.estimate.interval() if self.estimate.is_testable else None

    @property
    def balanced_accuracy(self) -> float | None:
        values = [record.balanced_accuracy for record in self.records if record.balanced_accuracy is not None]
        is_mean = len(set(self.weights.values())) == 1 and not self.control
        return fmean(values) if is_mean and len(values) == len(self.records) else None

    def minus(self, other: "TableCell") -> Estimate | None:
        """Return the difference, paired by seed, and also by image if both cells have per-image results."""
        seeds = sorted(self.by_seed.keys() & other.by_seed.keys())
        if not seeds:
            return None
        gaps = Summary.of([self.by_seed[seed] - other.by_seed[seed] for seed in seeds])
        return Estimate(gaps, self._image_noise(other, seeds), limits=DIFFERENCE)

    def _image_noise(self, other: "TableCell | None", seeds: list[int]) -> ImageNoise | None:
        scorings = self._scorings(other, seeds)
        return ImageNoise.of(scorings, len(seeds)) if scorings else None

    def _scorings(self, other: "TableCell | None", seeds: list[int]) -> list[Scoring]:
        """Return the terms of this cell's mean, minus those of `other`. Empty unless every term is known."""
        found = []
        for position, part in enumerate(self.parts):
            terms = part._scorings(other.parts[position] if other else part.control, seeds)
            if not terms:
                return []
            found += [term._replace(weight=term.weight / len(self.parts)) for term in terms]
        for target, weight in self.weights.items():
            own = [self._hits.get((target, seed)) for seed in seeds]
            theirs = [other._hits.get((target, seed)) for seed in seeds] if other else []
            known = [hits for hits in (*own, *theirs) if hits]
            test_sets = {(hits.test, hits.images, len(hits.draws)) for hits in known}
            if len(known) < len(own) + len(theirs) or len(test_sets) > 1:
                return []
            for position, seed in enumerate(seeds):
                test, images, draws = known[position]
                for draw, correct in enumerate(draws):  # draws are terms of one seed's mean, never extra seeds
                    subtracted = known[len(seeds) + position].draws[draw] if other else 0
                    found.append(Scoring(test, images, seed, 100 * weight / len(draws), correct, subtracted))
        return found

    @cached_property
    def _hits(self) -> dict[tuple[str, int], _Hits]:
        found = {}
        for record in self.records:
            draws = [int.from_bytes(bits) for bits in record.draw_bits]
            if record.test_sha256 and draws:
                found[record.target, record.seed] = _Hits(record.test_sha256, record.total, draws)
        return found


@dataclass(frozen=True)
class MissingCells:
    """The targets and seeds that a row lacks in one panel."""

    template: Record  # a record with the row's settings
    targets: Sequence[str]
    seeds: Collection[int]
    results: str  # the results folder, if not the default
    skip_recorded: bool  # whether the command may pass --missing
    method: str = ""  # replaces the template's method

    def command(self, fractions: Sequence[float]) -> str:
        words = [word for text in domain_lists(self.targets, self.template) for word in ("--targets", text)]
        words += ["--seeds", ",".join(map(str, sorted(self.seeds)))]
        if self.results:
            words += ["--results", self.results]
        if self.skip_recorded:
            words.append("--missing")
        return f"{row_command(Result(self.template), self.method, fractions)} {shlex.join(words)}"


@dataclass
class Row:
    name: str  # the id that commands take
    backbone: str
    init: str
    cells: dict[str, TableCell]  # by column; a missing score has no entry
    method: str = ""
    marks: str = ""  # footnote symbols
    seeds: tuple[int, ...] = ()
    rank: int | None = None
    complete: bool = True
    results: list[Result] = field(default_factory=list)  # empty if the row is published or has not been run
    replaced: int = 0  # how many records were superseded by newer ones
    missing: list[MissingCells] = field(default_factory=list)
    title: str = ""  # the name that readers see
    short_names: list[str] = field(default_factory=list)  # further names that commands accept
    named_by: Result | None = None  # see `plainest`
    parts: "dict[str, Row]" = field(default_factory=dict)  # in a table of means, the row behind each column
    mean_rank: float | None = None

    def __post_init__(self) -> None:
        self.title = self.title or self.name

    @property
    def plainest(self) -> Result:
        """The result with the fewest overrides. It names the row, so filling a cell with `--set` renames nothing."""
        return self.named_by or self.results[0]

    @property
    def pretrainings(self) -> list[PretrainingWork]:
        """The distinct pretraining jobs. Targets may share one."""
        return list({(r.record.encoder_id, r.seed): r.record.pretraining for r in self.results}.values())

    @property
    def tflop(self) -> float | None:
        """The mean compute of one pretraining, or None if one of them was not counted."""
        counts = [job.tflop if job.steps else 0.0 for job in self.pretrainings]
        known = [count for count in counts if count is not None]
        return fmean(known) if known and len(known) == len(counts) else None

    @property
    def n_parameters(self) -> int | None:
        return next(filter(None, (result.record.n_parameters for result in self.results)), None)

    @property
    def image_size(self) -> int | None:
        sizes = {result.record.encoder.get("image_size") for result in self.results}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def progress(self) -> int | None:
        return self.results[0].record.progress if self.results else None

    @property
    def is_control(self) -> bool:
        return self.method in CONTROLS

    @property
    def is_reference(self) -> bool:
        return bool(self.results) and self.results[0].record.reference

    @property
    def is_upper_bound(self) -> bool:
        return bool(self.results) and self.results[0].is_upper_bound


@dataclass
class Group:
    rows: list[Row]
    setting: str = ""  # the settings that set it apart from a plain run or from the panel's other groups
    setup: str = ""  # backbone, initial weights, image size and `setting`, for readers
    source: str = ""  # the paper, for published rows
    identity: Hashable = None  # equal across panels for the same initial weights and budget
    controls: dict[str, TableCell] = field(default_factory=dict)  # in an ablation, by the varied settings they use
    changes: dict[str, Any] = field(default_factory=dict)  # the `--set` overrides that its heading names
    compares_weights: bool = False  # its rows are different initial weights, none of them pretrained here

    @property
    def control(self) -> TableCell | None:
        """An ablation's score without pretraining, if one control serves the whole grid."""
        return self.controls.get("")

    @property
    def first(self) -> Result:
        return next(row.plainest for row in self.rows if row.results)

    def shared(self, column: str) -> str:
        """Return the BACKBONE or INIT of all its rows, or an empty string if they differ."""
        values = {row.backbone if column == BACKBONE else row.init for row in self.rows if row.backbone}
        return values.pop() if len(values) == 1 else ""


@dataclass
class Panel:
    fraction: float | None
    evaluator: str  # empty if a paper does not say
    shots: int | None = None
    label_list: Named | None = None
    label_counts: tuple[int, ...] = ()  # from the label list, whose share differs between targets
    groups: list[Group] = field(default_factory=list)
    subject: str = ""  # in an ablation, the method's id and the target
    subject_title: str = ""
    mean_of: str = ""  # the label budgets, for a mean over them

    @property
    def labels(self) -> str:
        if self.mean_of:
            return self.mean_of
        if self.label_list:
            fewest, most = min(self.label_counts), max(self.label_counts)
            count = plural(most, "label") if fewest == most else f"{fewest:,} to {most:,} labels"
            return f"{count} of {self.label_list.name}"
        return plural(self.shots, "shot") if self.shots else f"{100 * (self.fraction or 0):g}% of labels"

    @property
    def amount(self) -> str:
        return self.labels.removesuffix(" of labels")

    @property
    def evaluator_title(self) -> str:
        return EVALUATORS.get(self.evaluator, self.evaluator or "evaluator not stated")

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.subject_title, self.labels, self.evaluator_title]))

    @property
    def order(self) -> tuple[str, int, str, float, int, str]:
        position = [*EVALUATORS, self.evaluator].index(self.evaluator)
        return self.subject, position, self.evaluator_title, self.fraction or 0, self.shots or 0, self.labels

    @property
    def measured(self) -> list[Group]:
        return [group for group in self.groups if not group.source]


@dataclass
class Table:
    protocol: str
    preset: str  # empty if it has only published rows
    data_sha256: str
    title: str
    columns: list[str]  # the columns that have cells
    targets: list[str]  # the columns that come straight from records
    metrics: list[str] = field(default_factory=list)  # the columns that an evaluator adds
    data_name: str | None = None
    sources: list[str] | None = None  # if the user chose them
    task: str = ""  # the title without the preset
    task_identity: Hashable = None  # equal across presets
    row_heading: str = "Method"
    is_ablation: bool = False
    mean_over: str = ""  # DATASETS_AXIS or LABELS_AXIS, if its `targets` are the main columns of other panels
    uniform_chance: float | None = None  # the accuracy of a random guess
    chance: dict[str, float] = field(default_factory=dict)  # the majority-class accuracy, by column
    comparisons: int = 0  # how many its tests are corrected for
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # the notes about unreadable files
    published_notes: dict[str, set[str]] = field(default_factory=dict)  # each note, with the papers it is about
    hidden_columns: list[str] = field(default_factory=list)
    # Set by a layout.
    chosen_rows: bool = False
    chosen_columns: list[str] = field(default_factory=list)
    column_names: dict[str, str] = field(default_factory=dict)
    caption: str = ""
    label: str = ""

    @property
    def main(self) -> str:
        """The column by which rows are ranked, compared and plotted."""
        if self.mean_over:
            return MEAN
        return AVERAGE if AVERAGE in self.columns else (self.targets or self.columns)[0]

    @property
    def setup(self) -> str:
        """The setup of all measured groups, or an empty string if they differ."""
        setups = {group.setup for panel in self.panels for group in panel.measured}
        return setups.pop() if len(setups) == 1 else ""

    @property
    def is_as_published(self) -> bool:
        """Whether it uses the protocol's own sources and label draws, as papers do."""
        return not self.sources and not any(panel.label_list for panel in self.panels)

    @property
    def rows(self) -> Iterator[Row]:
        return (row for panel in self.panels for group in panel.groups for row in group.rows)

    @property
    def measured_rows(self) -> list[Row]:
        return [row for row in self.rows if row.results]

    @property
    def commands(self) -> list[str]:
        """The commands that compute its missing cells. Cells that differ only in label fraction share one."""
        fillable = [cells for row in self.rows for cells in row.missing if not obstacle(cells.template)]
        return [
            alike[0].command(sorted(filter(None, {cells.template.label_fraction for cells in alike})))
            for alike in grouped(fillable, lambda cells: cells.command(fractions=[]))
        ]

    @property
    def all_columns(self) -> list[str]:
        ranks = [] if self.is_ablation else [RANK]
        if self.mean_over == DATASETS_AXIS:
            ranks.append(MEAN_RANK)
        trailing = [SEEDS, *ranks, COMPUTE] if self.preset else []
        return [BACKBONE, INIT, PARAMS, *self.columns, *trailing]

    def shown(self, *panels: Panel) -> list[str]:
        """Return the columns after the row's name, without those that carry no information in these panels."""
        groups = [group for panel in panels or self.panels for group in panel.groups]
        used = {column for group in groups for row in group.rows for column in row.cells}
        hidden = [*self.hidden_columns, *(column for column in self.metrics if column not in used)]
        if not self.chosen_columns:
            hidden += [c for c in (BACKBONE, INIT) if all(g.shared(c) or g.compares_weights for g in groups)]
            if not any(row.n_parameters for group in groups if group.compares_weights for row in group.rows):
                hidden.append(PARAMS)
            if not any(row.tflop for group in groups for row in group.rows):
                hidden.append(COMPUTE)
            if panels and GAIN not in used:
                hidden.append(GAIN)
        return [column for column in self.chosen_columns or self.all_columns if column not in hidden]

    def heading(self, column: str) -> str:
        return self.column_names.get(column, column)
