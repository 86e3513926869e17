"""The cells of each kind of protocol."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from udg_bench.errors import UserError, unknown
from udg_bench.names import canonical
from udg_bench.recipes import Protocol

DEVELOPMENT = "development"
_CROSS_PERCENTS, _CROSS_FINETUNE_FROM = (1, 5, 10, 100), 10


@dataclass(frozen=True)
class Cell:
    sources: tuple[str, ...]  # what pretraining sees
    labelled: tuple[str, ...]  # whose labels the classifier may use
    target: str
    test_splits: tuple[str, ...]  # of the target; none for the development slice
    fraction: float
    evaluator: str


def _chosen(what: str, names: Iterable[str], known: Sequence[str]) -> tuple[str, ...]:
    """In the data set's order, so that the order of a list changes nothing."""
    wanted = [canonical(name) for name in names]
    for name in wanted:
        if name not in known:
            raise unknown(what, name, known)
    return tuple(name for name in known if name in wanted)


def plan_cells(
    protocol: Protocol,
    domains: Sequence[str],
    labelled_domains: Sequence[str],
    targets: Sequence[str] = (),
    percents: Sequence[float] = (),
    evaluator: str | None = None,
) -> list[Cell]:
    """Empty choices mean the protocol's own."""
    cross = protocol.kind == "cross-domain"
    fixed = _chosen("source", protocol.sources, domains)
    targets = targets or protocol.targets
    if cross and (both := set(fixed) & set(map(canonical, targets))):
        raise UserError(f"{min(both)} is a source of {protocol.name}, so it cannot be an unseen target.")
    possible = [d for d in labelled_domains if not fixed or (d in fixed) != cross]
    if protocol.kind == "development":
        possible = [DEVELOPMENT]
    if not possible:
        raise UserError(f"{protocol.name} leaves no labelled domain to score.")
    percents = sorted(set(percents or protocol.fractions or (_CROSS_PERCENTS if cross else (100,))))
    if not percents[0]:
        raise UserError(f"The fractions of {protocol.name} must be percentages above 0.")
    tune_from = _CROSS_FINETUNE_FROM if cross and protocol.finetune_from is None else protocol.finetune_from
    cells = []
    for target in _chosen("target", targets, possible) or possible:
        sources = fixed or tuple(domain for domain in domains if not (cross and domain == target))
        labelled = (target,) if protocol.kind == "in-domain" else tuple(d for d in sources if d in labelled_domains)
        splits = {"cross-domain": ("train", "val"), "in-domain": ("val",), "development": ()}[protocol.kind]
        for percent in percents:
            own = protocol.evaluator or ("finetune" if tune_from is not None and percent >= tune_from else "linear")
            cells.append(Cell(sources, labelled, target, splits, float(Decimal(str(percent)) / 100), evaluator or own))
    return cells
