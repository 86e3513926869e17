"""What a leaderboard holds, whatever its format.

A table is one protocol, data set and preset. It has a panel for each evaluator and set of labels, and a
panel has a group for each set of rows that may be ranked together.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from udg_bench.progress import plural
from udg_bench.report.holes import Hole, fill_commands
from udg_bench.report.row_identity import CONTROLS, Result, grouped
from udg_bench.report.stats import ACCURACY, DIFFERENCE, Estimate, ImageNoise, Interval, Scoring, Summary
from udg_bench.report.titles import backbone_title, init_title
from udg_bench.store.records import Named, PretrainingWork, Record

AVERAGE, OVERALL, SOURCE_VAL, GAIN = "Avg.", "Overall", "Source val.", "Gain"
BACKBONE, INIT, SEEDS, RANK, COMPUTE = "Backbone", "Init", "n", "Rank", "Compute"  # these describe a row
MEAN, MEAN_RANK = "Mean", "Mean rank"
DATA_SETS, LABELS = "data sets", "amounts of labels"  # what the columns of a table of means are
TIED, UNTESTED = "~", "?"  # the signs of a score that is not the best, and is not known to be beaten
EVALUATORS = {"linear": "linear probe", "knn": "nearest neighbour", "finetune": "fine-tuned"}


class _Hits(NamedTuple):
    test: str  # the digest of the scored images
    images: int
    draws: list[int]  # for each draw of labels, a bit for each image that was right


@dataclass
class TableCell:
    by_seed: dict[int, float] = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    weights: dict[str, float] = field(default_factory=dict)  # of the targets, if it is a mean of their accuracies
    printed: str = ""  # a published number, which has no seeds
    place: int = 0  # 1 or 2 for the highest and the second highest of its group
    tied: bool | None = None  # whether it cannot be told from the highest; none if it was not tested
    sign: str = ""  # TIED or UNTESTED
    control: "TableCell | None" = None  # to be subtracted from `records`, in a gain
    limits: Interval = ACCURACY
    is_default: bool = False
    parts: "list[TableCell]" = field(default_factory=list)  # if it is the mean of other cells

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
        """The 95% interval, where it can cover the noise of seeds."""
        return self.estimate.interval() if self.estimate.is_testable else None

    @property
    def balanced_accuracy(self) -> float | None:
        values = [record.balanced_accuracy for record in self.records if record.balanced_accuracy is not None]
        is_mean = len(set(self.weights.values())) == 1 and not self.control
        return fmean(values) if is_mean and len(values) == len(self.records) else None

    def minus(self, other: "TableCell") -> Estimate | None:
        """Paired by seed, and by image where all their records say which of the same images were right."""
        seeds = sorted(self.by_seed.keys() & other.by_seed.keys())
        if not seeds:
            return None
        gaps = Summary.of([self.by_seed[seed] - other.by_seed[seed] for seed in seeds])
        return Estimate(gaps, self._image_noise(other, seeds), limits=DIFFERENCE)

    def _image_noise(self, other: "TableCell | None", seeds: list[int]) -> ImageNoise | None:
        scorings = self._scorings(other, seeds)
        return ImageNoise.of(scorings, len(seeds)) if scorings else None

    def _scorings(self, other: "TableCell | None", seeds: list[int]) -> list[Scoring]:
        """The terms of this cell, or of its gap to another. There are none unless all of them are known."""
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
            exams = {(hits.test, hits.images, len(hits.draws)) for hits in known}
            if len(known) < len(own) + len(theirs) or len(exams) > 1:
                return []
            for position, seed in enumerate(seeds):
                test, images, draws = known[position]
                for draw, right in enumerate(draws):  # they are terms of one seed's mean, and no seeds themselves
                    subtracted = known[len(seeds) + position].draws[draw] if other else 0
                    found.append(Scoring(test, images, seed, 100 * weight / len(draws), right, subtracted))
        return found

    @cached_property
    def _hits(self) -> dict[tuple[str, int], _Hits]:
        """By target and seed."""
        found = {}
        for record in self.records:
            draws = [int.from_bytes(bits) for bits in record.draw_bits]
            if record.test_sha256 and draws:
                found[record.target, record.seed] = _Hits(record.test_sha256, record.total, draws)
        return found


@dataclass
class Row:
    name: str  # its id, by which commands choose it
    backbone: str
    init: str
    cells: dict[str, TableCell]  # by column; a hole has none
    method: str = ""
    marks: str = ""  # the signs of its footnotes
    seeds: tuple[int, ...] = ()
    rank: int | None = None
    complete: bool = True
    results: list[Result] = field(default_factory=list)  # none if it is published, or has not been run
    replaced: int = 0  # records that newer ones stand in for
    holes: list[Hole] = field(default_factory=list)
    title: str = ""  # what readers see; without one, its name
    short_id: str = ""  # its name, without what the heading of its group says
    short_names: list[str] = field(default_factory=list)  # that commands take beside its name
    named_by: Result | None = None  # see `plainest`
    parts: "dict[str, Row]" = field(default_factory=dict)  # in a table of means, the row behind each column
    mean_rank: float | None = None  # over those columns

    def __post_init__(self) -> None:
        self.title = self.title or self.name

    @property
    def plainest(self) -> Result:
        """The result that names a measured row, even if it was replaced: a hole filled with `--set` renames nothing."""
        return self.named_by or self.results[0]

    @property
    def _pretrainings(self) -> list[PretrainingWork]:
        """Targets may share an encoder."""
        return list({(r.record.encoder_id, r.seed): r.record.pretraining for r in self.results}.values())

    @property
    def tflop(self) -> float | None:
        """The mean work of its pretrainings, unless one of them was not counted."""
        counts = [job.tflop if job.steps else 0.0 for job in self._pretrainings]
        known = [count for count in counts if count is not None]
        return fmean(known) if known and len(known) == len(counts) else None

    @property
    def progress(self) -> int | None:
        return self.results[0].record.progress if self.results else None

    @property
    def seconds(self) -> float | None:
        """The time of one seed. Targets may share a classifier."""
        if not self.results:
            return None
        fits = grouped(
            self.results, lambda result: (result.record.encoder_id, result.seed, result.record.labels_sha256)
        )
        seconds = sum(job.seconds * job.processes for job in self._pretrainings)
        seconds += sum(max(result.record.evaluation.seconds for result in fit) for fit in fits)
        return seconds / len(self.seeds)

    @property
    def images_seen(self) -> int | None:
        """The images that one seed saw in pretraining."""
        return round(sum(job.images_seen for job in self._pretrainings) / len(self.seeds)) if self.results else None

    @property
    def is_control(self) -> bool:
        return self.method in CONTROLS

    @property
    def is_reference(self) -> bool:
        return bool(self.results) and self.results[0].reference

    @property
    def is_upper_bound(self) -> bool:
        return bool(self.results) and self.results[0].is_upper_bound

    @property
    def image_size(self) -> int | None:
        sizes = {result.record.encoder.get("image_size") for result in self.results}
        return sizes.pop() if len(sizes) == 1 else None


@dataclass
class Group:
    rows: list[Row]
    setting: str = ""  # what its rows share beside backbone and initialisation, and a plain run or a neighbour lacks
    source: str = ""  # of published rows
    identity: Hashable = None  # the same in every panel that has this initialisation and budget
    control: TableCell | None = None  # of an ablation
    changes: dict[str, Any] = field(default_factory=dict)  # the `--set` keys that its heading names

    @property
    def overrides(self) -> int:
        """The fewest `--set` keys that one of its rows has."""
        return min((len(row.results[0].variant) for row in self.rows if row.results), default=0)

    def shared(self, column: str) -> str:
        """The BACKBONE or INIT of all its rows. It is empty if they differ."""
        values = {row.backbone if column == BACKBONE else row.init for row in self.rows if row.backbone}
        return values.pop() if len(values) == 1 else ""

    @property
    def setup(self) -> str:
        """All that its measured rows share, in words."""
        parts = [backbone_title(self.shared(BACKBONE))]
        if self.shared(INIT):
            parts.append(init_title(self.shared(INIT)))
        sizes = {row.image_size for row in self.rows if row.results}
        if len(sizes) == 1 and all(sizes):
            parts.append(f"{sizes.pop()} px")
        return ", ".join(filter(None, [*parts, self.setting]))


@dataclass
class Panel:
    fraction: float | None
    evaluator: str  # empty if a paper does not say
    shots: int | None = None
    label_list: Named | None = None
    n_labeled: int | None = None  # of the label list
    groups: list[Group] = field(default_factory=list)
    subject: str = ""  # of an ablation: the method and the target
    subject_title: str = ""  # the same for readers
    mean_of: str = ""  # the amounts of labels, if it is their mean

    @property
    def amount(self) -> str:
        return self.labels.removesuffix(" of labels")

    @property
    def labels(self) -> str:
        if self.mean_of:
            return self.mean_of
        if self.label_list:
            return f"{plural(self.n_labeled or 0, 'label')} of {self.label_list.name}"
        return plural(self.shots, "shot") if self.shots else f"{100 * (self.fraction or 0):g}% of labels"

    @property
    def how(self) -> str:
        return EVALUATORS.get(self.evaluator, self.evaluator or "evaluator not stated")

    @property
    def title(self) -> str:
        return ", ".join(filter(None, [self.subject_title, self.labels, self.how]))

    @property
    def order(self) -> tuple[str, int, str, float, int, str]:
        known = [*EVALUATORS, self.evaluator].index(self.evaluator)
        return self.subject, known, self.how, self.fraction or 0, self.shots or 0, self.labels

    @property
    def measured(self) -> list[Group]:
        return [group for group in self.groups if not group.source]


@dataclass
class Table:
    protocol: str
    preset: str  # empty if it holds only published rows
    data_sha256: str
    title: str
    columns: list[str]  # those that have cells
    targets: list[str]  # the columns that come straight from records
    metrics: list[str] = field(default_factory=list)  # the columns that some evaluator brings
    data_name: str | None = None
    sources: list[str] | None = None  # if the user chose them
    task: str = ""  # the title without the preset
    task_identity: Hashable = None  # the same for every preset
    row_heading: str = "Method"
    is_ablation: bool = False
    mean_over: str = ""  # DATA_SETS or LABELS, if its `targets` are the main columns of other panels
    uniform_chance: float | None = None  # of a random answer
    chance: dict[str, float] = field(default_factory=dict)  # of the commonest class, by column
    comparisons: int = 0  # that its tests are corrected for
    panels: list[Panel] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # those of its notes that are about its files, and not its rows
    published_notes: dict[str, set[str]] = field(default_factory=dict)  # each with the sources that it is about
    hidden_columns: list[str] = field(default_factory=list)
    # An author's choices.
    chosen_rows: bool = False
    chosen_columns: list[str] = field(default_factory=list)
    column_names: dict[str, str] = field(default_factory=dict)
    caption: str = ""
    label: str = ""

    @property
    def main(self) -> str:
        """The column that rows are ranked, compared and plotted by."""
        if self.mean_over:
            return MEAN
        return AVERAGE if AVERAGE in self.columns else (self.targets or self.columns)[0]

    @property
    def setup(self) -> str:
        """What all its measured rows share. It is empty if its groups differ, and then each has a heading."""
        setups = {group.setup for panel in self.panels for group in panel.measured}
        return setups.pop() if len(setups) == 1 else ""

    @property
    def is_as_published(self) -> bool:
        """Whether its sources and its draw of labels are the protocol's own, as in papers."""
        return not self.sources and not any(panel.label_list for panel in self.panels)

    @property
    def rows(self) -> Iterator[Row]:
        return (row for panel in self.panels for group in panel.groups for row in group.rows)

    @property
    def commands(self) -> list[str]:
        """That fill its holes."""
        return fill_commands(hole for row in self.rows for hole in row.holes)

    @property
    def every_column(self) -> list[str]:
        ranks = [] if self.is_ablation else [RANK]
        if self.mean_over == DATA_SETS:
            ranks.append(MEAN_RANK)
        trailing = [SEEDS, *ranks, COMPUTE] if self.preset else []
        return [BACKBONE, INIT, *self.columns, *trailing]

    def shown(self, *panels: Panel) -> list[str]:
        """The columns after the row's name, without those that say nothing in these panels."""
        groups = [group for panel in panels or self.panels for group in panel.groups]
        used = {column for group in groups for row in group.rows for column in row.cells}
        idle = [*self.hidden_columns, *(column for column in self.metrics if column not in used)]
        if not self.chosen_columns:
            idle += [column for column in (BACKBONE, INIT) if all(group.shared(column) for group in groups)]
            if not any(row.tflop for group in groups for row in group.rows):
                idle.append(COMPUTE)
            if panels and GAIN not in used:
                idle.append(GAIN)
        return [column for column in self.chosen_columns or self.every_column if column not in idle]

    def heading(self, column: str) -> str:
        return self.column_names.get(column, column)
