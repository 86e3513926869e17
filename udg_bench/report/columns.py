"""The columns of a protocol's table, and the chance level of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache

from udg_bench.data.datasets import DATASETS
from udg_bench.data.names import canonical
from udg_bench.protocols.kinds import kind_of
from udg_bench.report.table import AVERAGE, OVERALL, SOURCE_VAL
from udg_bench.store.records import Record

Pooling = tuple[str, str | None]  # the field to average over targets, and the field that weights it


def targets_of(records: Sequence[Record]) -> list[str]:
    """Those that the protocol scores, whether or not they have been run, and any others that have."""
    first, definition = records[0], records[0].protocol_definition
    seen = sorted({record.target for record in records})
    known = DATASETS[first.dataset].domains if first.dataset in DATASETS else ()
    domains = list(known) or sorted({*seen, *(domain for record in records for domain in record.sources)})
    own = next((record.protocol_targets for record in records if record.protocol_targets), None)
    if first.label_list:  # it names images of the other domains, so they cannot be targets
        own = seen
    elif own is None:  # an early record does not list them
        sources = first.sources if first.sources_chosen else definition.sources
        others = kind_of(first.kind).possible_targets(domains, list(map(canonical, sources)))
        own = list(map(canonical, definition.targets)) or others
    return [target for target in dict.fromkeys([*domains, *own, *seen]) if target in own or target in seen]


def poolings(dataset: str, kind: str, n_targets: int, pooled: bool) -> dict[str, Pooling]:
    """The columns that follow the targets'. `pooled` adds the accuracy over all their images together."""
    columns: dict[str, Pooling] = {}
    if n_targets > 1:
        columns |= {OVERALL: ("accuracy", "total")} if pooled else {}
        columns[AVERAGE] = ("accuracy", None)
    is_unseen = kind_of(kind).IS_TARGET_UNSEEN
    if dataset == "domainnet" and is_unseen:
        columns[f"{OVERALL}, test split"] = ("held_out_accuracy", "held_out_total")
        columns[f"{AVERAGE}, test split"] = ("held_out_accuracy", None)
    if is_unseen:  # in-domain, the validation splits are the test set
        columns[SOURCE_VAL] = ("source_val_accuracy", None)
    return columns


def pool(records: Sequence[Record], pooling: Pooling) -> float | None:
    """Over one seed's record of each target."""
    value, weight = pooling
    if any(getattr(record, value) is None for record in records):
        return None
    weights = [getattr(record, weight) if weight else 1 for record in records]
    return float(sum(getattr(record, value) * w for record, w in zip(records, weights, strict=True)) / sum(weights))


def shares(records: Sequence[Record], weight: str | None) -> dict[str, float]:
    """Of each target in a pooled column."""
    weights = {record.target: getattr(record, weight) if weight else 1 for record in records}
    return {target: own / sum(weights.values()) for target, own in weights.items()}


@cache
def _class_counts(dataset: str, classes: tuple[str, ...], kind: str) -> dict[str, Counter[str]]:
    """Of the scored images of each target, as far as the data set's definition knows them."""
    outline = DATASETS[dataset].outline if dataset in DATASETS else None
    counts: dict[str, Counter[str]] = {}
    for sample in outline(()).samples if outline else ():
        if sample.split in kind_of(kind).SCORED_SPLITS and sample.label in (classes or [sample.label]):
            counts.setdefault(sample.domain, Counter())[sample.label] += 1
    return counts


def _chance(record: Record) -> float | None:
    if record.chance is not None:
        return record.chance
    classes = tuple(map(canonical, record.protocol_definition.classes))
    known = _class_counts(record.dataset, classes, record.kind).get(record.target)
    return 100 * max(known.values()) / record.total if known and known.total() == record.total else None


def chances(records: Sequence[Record], targets: Sequence[str], pooled: Mapping[str, Pooling]) -> dict[str, float]:
    """The accuracy of always answering each target's commonest class, in the columns where it is known."""
    newest = {r.target: r for r in sorted(records, key=lambda record: record.chance is not None)}
    each = {target: _chance(newest[target]) for target in targets if target in newest}
    found = {target: chance for target, chance in each.items() if chance is not None}
    for column, (value, weight) in pooled.items() if len(found) == len(targets) else ():
        if value == "accuracy":
            found[column] = sum(share * found[t] for t, share in shares(list(newest.values()), weight).items())
    return found
