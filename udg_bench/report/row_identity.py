"""Which records belong together: in one table, one ranking, one row, or one pair with their control."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from udg_bench.progress import row_name, tuned, value_text
from udg_bench.store.records import CodeIdentity, Record

T = TypeVar("T")
Values = frozenset[tuple[str, str]]  # settings by their full keys
CONTROLS = ("no-pretrain", "erm")
_SHIPPED = CodeIdentity()
NAMED_IN_COLUMNS = ("backbone.name", "backbone.init")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _full(keys: Iterable[str]) -> set[str]:
    return {key if "." in key else f"method.{key}" for key in keys}


def _without(values: Values, keys: Collection[str]) -> Values:
    return frozenset(pair for pair in values if pair[0] not in keys) if keys else values


_sections: dict[tuple[str, str], Values] = {}  # thousands of records have the same few


def _section(name: str, settings: dict[str, Any]) -> Values:
    key = (name, repr(settings))
    if key not in _sections:
        _sections[key] = frozenset((f"{name}.{k}", value_text(v)) for k, v in settings.items() if v is not None)
    return _sections[key]


def _range_text(tried: dict[str, Any]) -> str:
    ends = f"{tried.get('low')} to {tried.get('high')}"
    if tried.get("log"):
        ends += " on a log scale"
    return value_text(tried.get("values", ends))


class Result:
    """A record with its keys. They come from its settings, not its `cell_id`, so that any release's records merge."""

    def __init__(self, record: Record, reference: bool = False) -> None:
        self.record, self.reference = record, reference
        self.seed, self.target = record.seed, record.target
        self.method_title = record.method  # until all records are known: see `titles.method_titles`
        self.code = record.code or _SHIPPED
        self.tuning = (record.tuning.rule, record.tuning.trials) if record.tuning else None
        self.searched = _full(record.tuning.chosen if record.tuning else ())
        self.searched_by_any = self.searched  # of the rows that were tuned as it was: see `share_searches`
        self.varied = _full(record.ablation.keys if record.ablation else ()) | self.searched

    def _values(self, *sections: str) -> Values:
        """Code other than the shipped counts as one more setting of its method or evaluator."""
        codes = {"method": self.code.method, self.record.evaluator: self.code.evaluator}
        values = [_section(name, self.record.settings.get(name, {})) for name in sections]
        values += [frozenset([(f"{name}.code_id", codes[name][:8])]) for name in sections if codes.get(name)]
        return _without(frozenset().union(*values), self.varied)

    @cached_property
    def variant(self) -> dict[str, Any]:
        """Without what an ablation or a search varies."""
        return {key: value for key, value in self.record.variant.items() if key not in self.varied}

    @property
    def tuned(self) -> str:
        return tuned(*self.tuning) if self.tuning else ""

    @property
    def unfinished(self) -> str:
        progress = self.record.progress
        return f"after {progress}% of the pretraining" if progress < 100 else ""

    @property
    def is_upper_bound(self) -> bool:
        return self.tuning is not None and self.tuning[0] == "oracle"

    @property
    def is_imported_control(self) -> bool:
        """Whether it scores weights from elsewhere, without pretraining them."""
        return self.record.method == "no-pretrain" and self.record.init != "scratch"

    @property
    def is_frozen(self) -> bool:
        """Whether its evaluator left the encoder as it was."""
        return self.record.evaluator != "finetune" and not self.record.evaluation.steps

    @property
    def code_remarks(self) -> list[str]:
        remarks = ["edited"] if self.code.edited else []
        if self.record.facts.version > 1:
            remarks.append(f"version {self.record.facts.version}")
        return remarks

    @property
    def name(self) -> str:
        record, data = self.record, self.record.pretrain_data
        parts = [
            record.name or row_name(record.method, self.variant),
            *self.code_remarks,
            f"pretrained on {data.name}" if data and record.method not in CONTROLS else "",
            self.tuned,
            self.unfinished,
        ]
        return ", ".join(filter(None, parts))

    @property
    def table(self) -> Hashable:
        return self.record.task, self.record.preset

    @cached_property
    def panel(self) -> Hashable:
        record = self.record
        return record.label_fraction, record.shots, record.label_list and record.label_list.sha256, record.evaluator

    @cached_property
    def initialisation(self) -> Values:
        """The initial encoder and how encoders are scored: all that a row shares with its control."""
        record = self.record
        values = self._values("backbone", "labels", record.evaluator)
        if any(key.startswith("backbone.") for key in self.varied - self.searched):
            return values
        values |= {("backbone.name", record.backbone), ("backbone.init", record.init)}
        pooling = [] if any(key.endswith("pooling") for key in self.searched) else [("pooling", record.pooling)]
        return values | {("weights", str(record.init_sha256)[:8]), *pooling}

    @cached_property
    def shared(self) -> Values:
        """The settings that the rows of one ranking have in common."""
        return _without(self.initialisation | self._values("budget"), self.searched_by_any)

    @cached_property
    def circumstances(self) -> Hashable:
        """What sets it apart beside those settings: a search, other images to pretrain on, or an unfinished run."""
        return self.tuning, self.record.pretrain_data and self.record.pretrain_data.sha256, self.record.progress

    @property
    def ranking(self) -> Hashable:
        return self.shared, self.circumstances

    @property
    def setting(self) -> Hashable:
        """`ranking` without the evaluator's part."""
        return self.shared - self._values(self.record.evaluator), self.circumstances

    @cached_property
    def own(self) -> Values:
        """The settings that are the row's own. Whether a recipe or `--set` gave them makes no difference."""
        own = frozenset() if self.record.method in CONTROLS else self._values("method", "optimizer")
        tuning = self.record.tuning
        if not tuning:
            return own
        ranges = {(f"search.{key}", _range_text(tried)) for key, tried in tuning.space.items()}
        return own | ranges | ((self.initialisation | self._values("budget")) - self.shared)

    @cached_property
    def row(self) -> Hashable:
        record = self.record
        return record.method, record.facts.version, record.name, self.own, self.circumstances, self.reference

    @cached_property
    def place(self) -> tuple[str, str]:
        """In an ablation's grid."""
        place = self.record.ablation
        return (place.row, place.column) if place else ("", "")

    @property
    def slot(self) -> Hashable:
        """Two records in one slot are one measurement made twice."""
        return self.table, self.panel, self.ranking, self.row, self.place, self.target, self.seed

    @cached_property
    def exam(self) -> Hashable:
        """The labels and the scored images."""
        record = self.record
        cell = record.kind, tuple(record.sources), self.target, record.labels_sha256, self.panel
        return record.data_sha256, cell, self.seed

    def control_among(self, controls: Sequence["Result"]) -> "Result | None":
        """Of those that had its exam, oldest first. One that was tuned as it was goes before an untuned one."""

        def fits(control: Result) -> bool:
            searched = self.searched | control.searched
            same = _without(self.initialisation, searched) == _without(control.initialisation, searched)
            return same and control.tuning in (None, self.tuning)

        def nearness(control: Result) -> tuple[bool, bool]:
            return control.tuning == self.tuning, control.reference == self.reference

        return max(filter(fits, reversed(controls)), key=nearness, default=None)


def share_searches(results: Iterable[Result]) -> None:
    """A control searches its evaluator's settings and a method its own. With one budget, they are one ranking."""
    for alike in grouped((r for r in results if r.tuning), lambda r: (r.table, r.tuning)):
        searched = set().union(*(result.searched for result in alike))
        for result in alike:
            result.searched_by_any = searched


def differences(sets: Sequence[Values]) -> list[str]:
    """For each set of settings, those that not all the others share."""
    common = frozenset.intersection(*sets)
    own = [sorted(_without(values - common, NAMED_IN_COLUMNS)) for values in sets]
    return [", ".join(f"{key}={value}" for key, value in pairs) for pairs in own]
