"""The record of one score. A field that has a default may be absent from a file, and unknown fields are kept."""

import base64
import itertools
import json
import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from udg_bench.config.schema import dotted
from udg_bench.hashing import digest

RECORD_VERSION = 1
Percent = Annotated[float, Field(ge=0, le=100)]
Natural = Annotated[int, Field(ge=0)]
Count = Annotated[int, Field(ge=1)]
_CELL = {
    *("method", "variant", "protocol", "kind", "data_sha256", "preset", "settings", "encoder", "init_sha256"),
    *("sources", "target", "label_fraction", "evaluator"),
}
_CELL_WHERE_SET = {"name", "shots", "label_list", "pretrain_data"}


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="allow", allow_inf_nan=False)

    def dump(self) -> dict[str, Any]:
        """As its file holds it."""
        return self.model_dump(mode="json", exclude_unset=True)


class MethodFacts(Stored):
    title: str = ""
    citation: str = ""
    needs_vit: bool = False
    uses_domains: bool = False
    reconstructed: bool
    version: Count = 1


class CodeIdentity(Stored):
    """A digest for each of the two, which is empty for built-in code as it was first shipped."""

    method: str = ""
    evaluator: str = ""
    edited: bool = False  # files of udg-bench itself were not as shipped


class Place(Stored):
    """In an ablation's grid."""

    keys: list[str]
    title: str
    row: str
    column: str


class ProtocolDefinition(Stored):
    """The protocol's recipe. These are the keys that tables read."""

    sources: list[str]
    targets: list[str]
    classes: list[str] = []
    presets: dict[str, dict[str, Any]]
    ablation: dict[str, Any] | None


class Named(Stored):
    """A file or folder of the user's, without its path."""

    name: str
    sha256: str


class Trial(Stored):
    settings: dict[str, Any]  # by their full keys
    score: Percent | None  # by the selection rule; none if it diverged


class Tuning(Stored):
    rule: str
    trials: Count
    chosen: dict[str, Any]  # the value of every key that was searched; nulls in a plan
    space: dict[str, dict[str, Any]] = {}  # the range or the values of each
    winner: Count | None = None  # its place in the history, from 1
    at_edge: list[str] = []  # the keys whose chosen value lies at an end of its range
    n_labels: Natural = 0  # that the trials were scored on
    history: list[Trial] = []


class Planned(Stored):
    """What is known of a record before anything runs."""

    schema_version: int
    method: str
    name: str | None = None
    code: CodeIdentity | None = None  # none in the records of releases, which did not tell code apart
    variant: dict[str, Any]
    protocol: str
    kind: str
    ablation: Place | None
    dataset: str
    data_name: str | None = None  # of the user's own folder or CSV
    synthetic: bool
    data_sha256: str
    data_departure: str
    n_skipped: Natural
    n_classes: Count
    pretrain_data: Named | None = None
    preset: str
    backbone: str
    init: str
    init_sha256: str | None
    at_own_size: bool = False  # the weights chose the image size, and neither the preset nor the user
    pooling: str
    seed: int
    progress: Annotated[int, Field(ge=1, le=100)] = 100  # the per cent of its pretraining at which it was scored
    sources: list[str]
    sources_chosen: bool = False  # with --sources
    target: str
    protocol_targets: list[str] | None = None
    target_seen: bool | None = None
    # One of these three says which images were labelled.
    label_fraction: Annotated[float, Field(gt=0, le=1)] | None
    shots: Count | None = None
    label_list: Named | None = None
    evaluator: str
    n_labeled: Natural
    total: Count
    n_seen: Natural
    n_copies: Natural | None = None  # of scored images, left out of the sources; none if they were not looked for
    chance: Percent | None = None  # the accuracy of always answering the target's commonest class
    labels_sha256: str
    test_sha256: str | None = None
    facts: MethodFacts
    settings: dict[str, dict[str, Any]]
    method_defaults: dict[str, Any] = {}  # of its Config, for `with_defaults`
    encoder: dict[str, Any]
    protocol_definition: ProtocolDefinition
    tuning: Tuning | None = None
    options: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if [self.label_fraction, self.shots, self.label_list].count(None) != 2:
            raise ValueError("it must have just one of label_fraction, shots and label_list")
        lacking = {"method", "backbone", "budget", "optimizer", "labels"} - set(self.settings)
        if lacking:
            raise ValueError(f"its settings lack {min(lacking)}")
        return self

    @cached_property
    def task(self) -> Hashable:
        """What is learnt from and scored on. A leaderboard has a table for each task and preset."""
        definition = self.protocol_definition
        sources = self.sources if self.sources_chosen else definition.sources
        shape = json.dumps([self.kind, sources, definition.classes, definition.ablation])
        return self.protocol, self.data_sha256, shape, self.label_list and self.label_list.sha256

    @cached_property
    def cell(self) -> str:
        """A digest that is the same for every seed of a cell."""
        identity = self.model_dump(mode="json", include=_CELL)
        identity |= self.model_dump(mode="json", include=_CELL_WHERE_SET, exclude_none=True)
        identity |= {"version": self.facts.version} if self.facts.version > 1 else {}
        identity |= {"sources_chosen": True} if self.sources_chosen else {}  # even the usual ones: another table
        if self.code and (self.code.method or self.code.evaluator):
            identity["code"] = [self.code.method, self.code.evaluator]
        if self.n_copies:
            identity["n_copies"] = self.n_copies
        if self.progress < 100:
            identity["progress"] = self.progress
        tuning = self.tuning
        if tuning:  # it is known before the search, whichever trial wins
            settings = {key: value for key, value in dotted(self.settings).items() if key not in tuning.chosen}
            identity |= {"settings": settings, "tuning": [tuning.rule, tuning.trials, tuning.space]}
        return digest([identity, self.ablation.model_dump(include={"row", "column"}) if self.ablation else {}])

    def changed(self, **fields: Any) -> Self:
        return self.model_validate(self.dump() | fields)


class Hardware(Stored):
    device: str
    name: str
    threads: int


class Work(Stored):
    """How a pretraining or an evaluation was computed."""

    steps: Natural
    seconds: Annotated[float, Field(ge=0)]
    versions: dict[str, Any]
    hardware: Hardware
    precision: str
    code_sha256: str
    machinery: dict[str, int] | None = None  # the declared versions; without them, code_sha256 covers all shared code


class PretrainingWork(Work):
    images_seen: Natural
    tflop: Annotated[float, Field(ge=0)] | None = None  # its counted work, where that is known
    details: Any = None
    processes: Count = 1
    accumulate: Count = 1
    recompute: Natural = 0  # 1: activation checkpointing; more: gradient caching in so many chunks


class EvaluationWork(Work):
    key: str | None = None  # of the cache entry that holds its predictions


class Record(Planned):
    """With several draws of labels, every accuracy is their mean, and the counts and `hits` are the first draw's."""

    correct: Natural
    accuracy: Percent
    draws: list[Percent] = []  # each one's accuracy
    balanced_accuracy: Percent | None = None
    per_class: dict[str, Annotated[list[Natural], Field(min_length=2, max_length=2)]] | None = None
    hits: str | None = None  # see `pack`
    later_hits: list[str] = []  # of each draw after the first
    metrics: dict[str, float] = {}  # the evaluator's own, such as precision at 5
    held_out_correct: Natural = 0
    held_out_total: Natural
    held_out_accuracy: Percent | None
    source_val_accuracy: Percent | None
    train_accuracy: Percent
    effective_rank: float
    domain_accuracy: Percent | None
    encoder_sha256: str
    encoder_id: str
    pretraining: PretrainingWork
    evaluation: EvaluationWork
    older_code: list[str]
    created: str
    cell_id: str
    id: str
    reference: bool = Field(default=False, exclude=True)

    def changed(self, **fields: Any) -> Self:
        return super().changed(**{"reference": self.reference, **fields})

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        draws = self.draws or [self.accuracy]
        if not math.isclose(draws[0] * self.total, 100 * self.correct):
            raise ValueError(f"{self.correct} of {self.total} is not {draws[0]} per cent")
        if not math.isclose(self.accuracy, math.fsum(draws) / len(draws)):
            raise ValueError(f"{self.accuracy} per cent is not the mean of its draws")
        if self.per_class and list(map(sum, zip(*self.per_class.values(), strict=True))) != [self.correct, self.total]:
            raise ValueError(f"its classes do not add up to {self.correct} of {self.total}")
        if self.hits is not None and len(self.draw_bits) != len(draws):
            raise ValueError("its hits are not those of its draws")
        for bits, accuracy in zip(self.draw_bits, draws, strict=False):
            right = round(accuracy * self.total / 100)
            if len(bits) != -(-self.total // 8) or int.from_bytes(bits).bit_count() != right:
                raise ValueError(f"its hits are not {right} of {self.total}")
        return self

    @property
    def draw_bits(self) -> list[bytes]:
        """Each draw's hits, for `numpy.unpackbits` with `count=total`. There are none if the record has no hits."""
        packed = [] if self.hits is None else [self.hits, *self.later_hits]
        return [base64.b64decode(text, b"-_", validate=True) for text in packed]


def pack(hits: Sequence[bool]) -> str:
    """Which scored images were right: a bit each, in URL-safe base64. `test_sha256` fixes their order."""
    padded = "".join("01"[bool(hit)] for hit in hits) + "0" * (-len(hits) % 8)
    return base64.urlsafe_b64encode(int(padded, 2).to_bytes(len(padded) // 8)).decode()


P = TypeVar("P", bound=Planned)


def with_defaults(records: Iterable[P], others: Iterable[Planned] = ()) -> list[P]:
    """Each record with the fields that its method's `Config` gained after it, as the other records know them.

    A new field's default is what the method did without it, so both stay one row.
    """
    records, known = list(records), dict[tuple[str, int], dict[str, Any]]()
    for record in itertools.chain[Planned](others, records):
        own = known.setdefault((record.method, record.facts.version), {})
        own |= {key: value for key, value in record.method_defaults.items() if key not in own}

    def filled(record: P) -> P:
        defaults, own = known[record.method, record.facts.version], record.settings["method"]
        if defaults.keys() <= own.keys():
            return record
        return record.changed(settings=record.settings | {"method": defaults | own})

    return list(map(filled, records))


def with_known_leaks(records: Sequence[Record]) -> list[Record]:
    """A record whose run did not look for copies has seen its target, if another run found some in its sources."""
    leaky = {(record.task, tuple(record.sources)) for record in records if record.n_copies}
    return [
        record.changed(target_seen=True)
        if record.n_copies is None and (record.task, tuple(record.sources)) in leaky
        else record
        for record in records
    ]
