"""The keys that decide which records share a table, a group or a row, and which control a record is paired with."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeVar

from udg_bench.config.schema import dotted
from udg_bench.progress import value_text
from udg_bench.store.records import CodeIdentity, Record

T = TypeVar("T")
Values = frozenset[tuple[str, str]]  # settings, as pairs of full key and value
CONTROLS = ("no-pretrain", "erm")
_sections: dict[tuple[str, str], Values] = {}  # memoized, because thousands of records share a few sections


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def full_key(key: str) -> str:
    return key if "." in key else f"method.{key}"


def _without(values: Values, keys: Collection[str]) -> Values:
    return frozenset(pair for pair in values if pair[0] not in keys) if keys else values


def _section(name: str, settings: dict[str, Any]) -> Values:
    key = (name, repr(settings))
    if key not in _sections:
        _sections[key] = frozenset((f"{name}.{k}", value_text(v)) for k, v in settings.items() if v is not None)
    return _sections[key]


def _range_text(space: dict[str, Any]) -> str:
    scale = " on a log scale" if space.get("log") else ""
    return value_text(space.get("values", f"{space.get('low')} to {space.get('high')}{scale}"))


class Result:
    """A record with its grouping keys. Keys come from settings, not `cell_id`, so records of all releases merge."""

    def __init__(self, record: Record) -> None:
        self.record, self.seed, self.target = record, record.seed, record.target
        self.code = record.code or CodeIdentity()
        self.tuning = (record.tuning.rule, record.tuning.trials) if record.tuning else None
        self.searched = set(map(full_key, record.tuning.chosen if record.tuning else ()))
        self.varied = set(map(full_key, record.ablation.keys if record.ablation else ())) | self.searched
        self.variant = {key: value for key, value in record.variant.items() if key not in self.varied}
        self.place = (record.ablation.row, record.ablation.column) if record.ablation else ("", "")
        # These depend on the other records, so `Tabulator` sets them.
        self.method_title = record.method
        self.searched_by_any = self.searched  # the keys searched by any row with the same rule and number of trials
        self.undetected_copies = 0  # copies of test images that a later run found in the same sources

    def _values(self, *sections: str) -> Values:
        """Return the fixed settings of some sections. Edited code counts as a setting of its method or evaluator."""
        codes = {"method": self.code.method, self.record.evaluator: self.code.evaluator}
        values = [_section(name, self.record.settings.get(name, {})) for name in sections]
        values += [frozenset([(f"{name}.code_id", codes[name][:8])]) for name in sections if codes.get(name)]
        return _without(frozenset().union(*values), self.varied)

    @property
    def is_upper_bound(self) -> bool:
        return self.tuning is not None and self.tuning[0] == "oracle"

    @property
    def is_imported_control(self) -> bool:
        """Whether it scores weights from elsewhere without pretraining them."""
        return self.record.method == "no-pretrain" and self.record.init != "scratch"

    @property
    def table(self) -> Hashable:
        return self.record.task, self.record.preset

    @cached_property
    def panel(self) -> Hashable:
        record = self.record
        return record.label_fraction, record.shots, record.label_list and record.label_list.sha256, record.evaluator

    @cached_property
    def initialization(self) -> Values:
        """The initial encoder and the evaluation settings: what a row shares with its control."""
        record = self.record
        values = self._values("backbone", "labels", record.evaluator)
        if any(key.startswith("backbone.") for key in self.varied - self.searched):
            return values
        values |= {("backbone.name", record.backbone), ("backbone.init", record.init)}
        pooling = [] if any(key.endswith("pooling") for key in self.searched) else [("pooling", record.pooling)]
        return values | {("weights", str(record.init_sha256)[:8]), *pooling}

    @cached_property
    def shared(self) -> Values:
        """The settings that all rows of a group have in common."""
        return _without(self.initialization | self._values("budget"), self.searched_by_any)

    @property
    def uses_shipped_probe(self) -> bool:
        """Whether the evaluator is the unedited linear probe, whose version depends on the encoder."""
        return self.record.evaluator == "linear" and not self.code.edited

    def has_same_evaluator_code(self, other: "Result") -> bool:
        """Return whether the evaluators' code is the same, apart from a version that follows from the encoder."""
        mine, theirs = ((r.backbone, r.init, r.pooling) for r in (self.record, other.record))
        if mine != theirs and self.uses_shipped_probe and other.uses_shipped_probe:
            return True
        return self.code.evaluator == other.code.evaluator

    @property
    def shared_but_encoder(self) -> Values:
        """The group's settings without those that follow from the encoder."""
        prefixes = ("backbone.", "pooling", "weights", *(["linear.code_id"] if self.uses_shipped_probe else []))
        return frozenset(pair for pair in self.shared if not pair[0].startswith(prefixes))

    @cached_property
    def conditions(self) -> Hashable:
        """The tuning, pretraining data and pretraining progress, which separate groups as settings do."""
        return self.tuning, self.record.pretrain_data and self.record.pretrain_data.sha256, self.record.progress

    @property
    def group(self) -> Hashable:
        return self.shared, self.conditions

    @property
    def group_but_evaluator(self) -> Hashable:
        return self.shared - self._values(self.record.evaluator), self.conditions

    @cached_property
    def own(self) -> Values:
        """The settings that may differ within a group, whether they come from a recipe or from `--set`."""
        own = frozenset() if self.record.method in CONTROLS else self._values("method", "optimizer")
        tuning = self.record.tuning
        if not tuning:
            return own
        ranges = {(f"search.{key}", _range_text(space)) for key, space in tuning.space.items()}
        return own | ranges | ((self.initialization | self._values("budget")) - self.shared)

    @cached_property
    def row(self) -> Hashable:
        record = self.record
        return record.method, record.facts.version, record.name, self.own, self.conditions, record.reference

    @property
    def slot(self) -> Hashable:
        """Two records with the same slot are repeats of one measurement."""
        return self.table, self.panel, self.group, self.row, self.place, self.target, self.seed

    @cached_property
    def split(self) -> Hashable:
        """The labeled images and the test images."""
        record = self.record
        cell = record.kind, tuple(record.sources), self.target, record.labels_sha256, self.panel
        return record.data_sha256, cell, self.seed

    def _has_ablated_values_of(self, control: "Result") -> bool:
        keys = (self.varied - self.searched) & {key for key, _ in control.initialization}
        own, theirs = dotted(self.record.settings), dotted(control.record.settings)
        return bool(keys) and all(own.get(key) == theirs.get(key) for key in keys)

    def control_among(self, controls: Sequence["Result"]) -> "Result | None":
        """Return the newest matching control, preferring one tuned the same way. `controls` are oldest first."""

        def matches(control: Result) -> bool:
            searched = self.searched | control.searched
            own, theirs = _without(self.initialization, searched), _without(control.initialization, searched)
            # In an ablation, `initialization` omits the varied settings, so those are compared one by one.
            same = own == theirs or (own < theirs and self._has_ablated_values_of(control))
            return same and control.tuning in (None, self.tuning)

        def closeness(control: Result) -> tuple[bool, bool]:
            return control.tuning == self.tuning, control.record.reference == self.record.reference

        return max(filter(matches, reversed(controls)), key=closeness, default=None)
