"""The cells of each kind of protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from udg_bench.errors import unknown
from udg_bench.recipes import Protocol

DEVELOPMENT = "development"


@dataclass(frozen=True)
class Cell:
    sources: tuple[str, ...]  # whose train splits pretraining sees
    labelled: tuple[str, ...]  # whose labels the classifier may use
    target: str
    test_splits: tuple[str, ...]  # of the target; none for the development slice
    fraction: float
    evaluator: str


def plan_cells(
    protocol: Protocol, targets: Sequence[str] = (), percents: Sequence[float] = (), evaluator: str | None = None
) -> list[Cell]:
    """Empty choices mean the protocol's own."""
    known = (DEVELOPMENT,) if protocol.kind == "development" else protocol.domains
    for target in targets:
        if target not in known:
            raise unknown("target", target, known)
    cells = []
    for target in (target for target in known if target in (targets or known)):
        splits: tuple[str, ...]
        if protocol.kind == "cross-domain":
            sources = labelled = tuple(domain for domain in protocol.domains if domain != target)
            splits = ("train", "val")
        elif protocol.kind == "in-domain":
            sources, labelled, splits = protocol.domains, (target,), ("val",)
        else:
            sources, labelled, splits = protocol.domains, protocol.domains, ()
        for percent in sorted(set(percents or protocol.fractions)):
            tuned = protocol.finetune_from is not None and percent >= protocol.finetune_from
            fraction = float(Decimal(str(percent)) / 100)
            cells.append(
                Cell(sources, labelled, target, splits, fraction, evaluator or ("finetune" if tuned else "linear"))
            )
    return cells
