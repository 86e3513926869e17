"""The schema of a record: one score, with everything needed to compare and reproduce it.

A field with a default may be absent from a file, and unknown fields are preserved. docs/records.md describes them.
"""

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
# The fields that identify a cell. Optional ones are hashed only if set, so older records keep their cell ids.
_CELL_FIELDS = {
    *("method", "variant", "protocol", "kind", "data_sha256", "preset", "settings", "encoder", "init_sha256"),
    *("sources", "target", "label_fraction", "evaluator"),
}
_OPTIONAL_CELL_FIELDS = {"name", "shots", "label_list", "pretrain_data"}


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="allow", allow_inf_nan=False)

    def dump(self) -> dict[str, Any]:
        """Return the JSON object that is stored on disk."""
        return self.model_dump(mode="json", exclude_unset=True)


class MethodFacts(Stored):
    title: str = ""
    citation: str = ""
    needs_vit: bool = False
    uses_domains: bool = False
    reconstructed: bool
    version: Count = 1


class CodeIdentity(Stored):
    """Digests of the method's and the evaluator's code. They are empty for unmodified built-in code."""

    method: str = ""
    evaluator: str = ""
    edited: bool = False  # udg-bench's own source files were modified


class Place(Stored):
    """A cell's position in an ablation grid, and the settings that the grid varies."""

    keys: list[str]
    title: str
    row: str
    column: str


class ProtocolDefinition(Stored):
    """The protocol's recipe. Only the keys that tables read are declared."""

    sources: list[str]
    targets: list[str]
    classes: list[str] = []
    presets: dict[str, dict[str, Any]]
    ablation: dict[str, Any] | None


class Named(Stored):
    """A user's file or folder, identified by name and content instead of by path."""

    name: str
    sha256: str


class Trial(Stored):
    settings: dict[str, Any]  # keyed as in `--set`
    score: Percent | None  # under the selection rule; None if the trial diverged


class Tuning(Stored):
    """A hyperparameter search and its outcome."""

    rule: str
    trials: Count
    chosen: dict[str, Any]  # the best value of each hyperparameter; None until the search has run
    space: dict[str, dict[str, Any]] = {}  # each hyperparameter's range or list of values
    winner: Count | None = None  # the best trial's position in `history`, counted from 1
    at_edge: list[str] = []  # hyperparameters whose best value is at an end of the range
    n_labels: Natural = 0  # labeled images that the trials were scored on
    history: list[Trial] = []


class Planned(Stored):
    """The fields of a record that are known before training."""

    schema_version: int
    method: str
    name: str | None = None
    code: CodeIdentity | None = None  # None in records from before code was tracked
    variant: dict[str, Any]
    protocol: str
    kind: str
    ablation: Place | None
    dataset: str
    data_name: str | None = None  # the name of the user's folder or CSV file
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
    at_own_size: bool = False  # the image size came from the weights, not from the preset or the user
    pooling: str
    n_parameters: Natural | None = None  # of the encoder; None if unknown
    seed: int
    progress: Annotated[int, Field(ge=1, le=100)] = 100  # percentage of the pretraining completed when it was scored
    sources: list[str]
    sources_chosen: bool = False  # --sources was given
    target: str
    protocol_targets: list[str] | None = None
    target_seen: bool | None = None
    # Exactly one of these three selects the labeled images.
    label_fraction: Annotated[float, Field(gt=0, le=1)] | None
    shots: Count | None = None
    label_list: Named | None = None
    evaluator: str
    n_labeled: Natural
    total: Count
    n_seen: Natural
    n_copies: Natural | None = None  # copies of test images dropped from the sources; None if not checked
    chance: Percent | None = None  # accuracy of always predicting the target's most frequent class
    labels_sha256: str
    test_sha256: str | None = None
    facts: MethodFacts
    settings: dict[str, dict[str, Any]]
    method_defaults: dict[str, Any] = {}  # the defaults of the method's Config, for `with_defaults`
    encoder: dict[str, Any]
    protocol_definition: ProtocolDefinition
    tuning: Tuning | None = None
    # The `run` options that no other field states, keyed by flag and without paths. None in older records.
    # They serve only to print a command: no id, row or cache key depends on them.
    options: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if [self.label_fraction, self.shots, self.label_list].count(None) != 2:
            raise ValueError("it must have just one of label_fraction, shots and label_list")
        missing = {"method", "backbone", "budget", "optimizer", "labels"} - set(self.settings)
        if missing:
            raise ValueError(f"its settings lack {min(missing)}")
        return self

    @cached_property
    def task(self) -> Hashable:
        """A key for the training and test data. A leaderboard has one table per task and preset."""
        definition = self.protocol_definition
        sources = self.sources if self.sources_chosen else definition.sources
        shape = json.dumps([self.kind, sources, definition.classes, definition.ablation])
        return self.protocol, self.data_sha256, shape, self.label_list and self.label_list.sha256

    @cached_property
    def cell(self) -> str:
        """A digest shared by all seeds of a table cell."""
        identity = self.model_dump(mode="json", include=_CELL_FIELDS)
        identity |= self.model_dump(mode="json", include=_OPTIONAL_CELL_FIELDS, exclude_none=True)
        identity |= {"version": self.facts.version} if self.facts.version > 1 else {}
        identity |= {"sources_chosen": True} if self.sources_chosen else {}  # --sources always makes a new table
        if self.code and (self.code.method or self.code.evaluator):
            identity["code"] = [self.code.method, self.code.evaluator]
        if self.n_copies:
            identity["n_copies"] = self.n_copies
        if self.progress < 100:
            identity["progress"] = self.progress
        tuning = self.tuning
        if tuning:  # the digest must be known before the search, so it excludes the tuned values
            settings = {key: value for key, value in dotted(self.settings).items() if key not in tuning.chosen}
            identity |= {"settings": settings, "tuning": [tuning.rule, tuning.trials, tuning.space]}
        return digest([identity, self.ablation.model_dump(include={"row", "column"}) if self.ablation else {}])

    def changed(self, **fields: Any) -> Self:
        """Return a validated copy with some fields replaced."""
        return self.model_validate(self.dump() | fields)


class Hardware(Stored):
    device: str
    name: str
    threads: int


class Work(Stored):
    """The cost and the environment of a pretraining or an evaluation."""

    steps: Natural
    seconds: Annotated[float, Field(ge=0)]
    versions: dict[str, Any]
    hardware: Hardware
    precision: str
    code_sha256: str
    machinery: dict[str, int] | None = None  # versions of the shared code; if None, code_sha256 covers it


class PretrainingWork(Work):
    images_seen: Natural
    tflop: Annotated[float, Field(ge=0)] | None = None  # None if the compute was not counted
    details: Any = None
    processes: Count = 1
    accumulate: Count = 1
    recompute: Natural = 0  # 1 is activation checkpointing; n > 1 is gradient caching in n chunks


class EvaluationWork(Work):
    key: str | None = None  # the cache key of the predictions


class Record(Planned):
    """A finished record. Accuracies are means over the label draws; counts and `hits` are from the first draw."""

    correct: Natural
    accuracy: Percent
    draws: list[Percent] = []  # the accuracy of each label draw
    balanced_accuracy: Percent | None = None
    per_class: dict[str, Annotated[list[Natural], Field(min_length=2, max_length=2)]] | None = None
    hits: str | None = None  # see `pack`
    later_hits: list[str] = []  # `hits` for the remaining draws
    metrics: dict[str, float] = {}  # extra metrics of the evaluator, such as precision at 5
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
    reference: bool = Field(default=False, exclude=True)  # set when it is read from a packed file; never stored

    def changed(self, **fields: Any) -> Self:
        return super().changed(**{"reference": self.reference, **fields})

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
        draws = self.draws or [self.accuracy]
        if not math.isclose(draws[0] * self.total, 100 * self.correct):
            raise ValueError(f"{self.correct} of {self.total} is not {draws[0]}%")
        if not math.isclose(self.accuracy, math.fsum(draws) / len(draws)):
            raise ValueError(f"{self.accuracy}% is not the mean of its draws")
        if self.per_class and list(map(sum, zip(*self.per_class.values(), strict=True))) != [self.correct, self.total]:
            raise ValueError(f"its classes do not add up to {self.correct} of {self.total}")
        if self.hits is not None and len(self.draw_bits) != len(draws):
            raise ValueError("its hits and its draws differ in number")
        for bits, accuracy in zip(self.draw_bits, draws, strict=False):
            correct = round(accuracy * self.total / 100)
            if len(bits) != -(-self.total // 8) or int.from_bytes(bits).bit_count() != correct:
                raise ValueError(f"its hits are not {correct} of {self.total}")
        return self

    @property
    def draw_bits(self) -> list[bytes]:
        """The hits of each draw, for `numpy.unpackbits` with `count=total`. Empty if the record has no hits."""
        packed = [] if self.hits is None else [self.hits, *self.later_hits]
        return [base64.b64decode(text, b"-_", validate=True) for text in packed]


def pack(hits: Sequence[bool]) -> str:
    """Encode one bit per test image, set if it was classified correctly, as URL-safe base64."""
    padded = "".join("01"[bool(hit)] for hit in hits) + "0" * (-len(hits) % 8)
    return base64.urlsafe_b64encode(int(padded, 2).to_bytes(len(padded) // 8)).decode()


P = TypeVar("P", bound=Planned)


def with_defaults(records: Iterable[P], others: Iterable[Planned] = ()) -> list[P]:
    """Fill in method settings that were added after a record was made, using the defaults that newer records list.

    A new setting's default reproduces the earlier behavior, so old and new records belong in one row.
    """
    records, known = list(records), dict[tuple[str, int], dict[str, Any]]()
    for record in itertools.chain[Planned](others, records):
        defaults = known.setdefault((record.method, record.facts.version), {})
        defaults |= {key: value for key, value in record.method_defaults.items() if key not in defaults}

    def filled(record: P) -> P:
        defaults, stated = known[record.method, record.facts.version], record.settings["method"]
        if defaults.keys() <= stated.keys():
            return record
        return record.changed(settings=record.settings | {"method": defaults | stated})

    return list(map(filled, records))


def with_known_leaks(records: Sequence[Record]) -> list[Record]:
    """Set `target_seen` on records never checked for copies, if another run found copies in the same sources."""
    leaky = {(record.task, tuple(record.sources)) for record in records if record.n_copies}
    return [
        record.changed(target_seen=True)
        if record.n_copies is None and (record.task, tuple(record.sources)) in leaky
        else record
        for record in records
    ]
