"""The kinds of protocol, each a module; and the cells that a protocol's recipe gives with its kind."""

import typing
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from udg_bench.config.recipes import Protocol
from udg_bench.errors import UserError, unknown
from udg_bench.protocols import cross_domain, development, development_across, in_domain
from udg_bench.protocols.cells import Amount, Cell, chosen


class Kind(typing.Protocol):
    """What such a module declares. `fixed_sources` are the recipe's or the user's, and may be none."""

    PERCENTS: tuple[float, ...]  # of the labels, unless the recipe or the user names others
    FINETUNE_FROM: float | None  # the per cent from which the encoder is fine-tuned, and below which it is probed
    SCORED_SPLITS: tuple[str, ...]  # of a target; none for the development slice
    IS_TARGET_UNSEEN: bool  # then the sources' validation splits are free to report on, or to take labels from
    IS_HELD_OUT: bool  # whether pretraining is kept from the scored images
    KEEPS_RECORDS: bool

    def possible_targets(self, domains: Sequence[str], fixed_sources: Sequence[str]) -> list[str]: ...

    def check_targets(self, protocol: str, targets: Sequence[str], fixed_sources: Sequence[str]) -> None: ...

    def usual_sources(self, target: str, domains: Sequence[str]) -> tuple[str, ...]: ...

    def label_domains(self, target: str, labelled_sources: tuple[str, ...]) -> tuple[str, ...]: ...


_KINDS: dict[str, Kind] = {
    "cross-domain": cross_domain,
    "in-domain": in_domain,
    "development": development,
    "development-across": development_across,
}


def kind_of(name: str) -> Kind:
    if name not in _KINDS:
        raise unknown("kind of protocol", name, _KINDS)
    return _KINDS[name]


def with_sources(protocol: Protocol, sources: Sequence[str], domains: Sequence[str]) -> Protocol:
    """With the sources that the user chose, and those of its own targets that they leave."""
    if not sources:
        return protocol
    kind, fixed = kind_of(protocol.kind), chosen("source", sources, domains)
    own = chosen("target", protocol.targets, [*domains, *kind.possible_targets((), ())])
    possible = kind.possible_targets(domains, fixed)
    return replace(protocol, sources=fixed, targets=tuple(target for target in own if target in possible))


def plan_cells(
    protocol: Protocol,
    domains: Sequence[str],
    labelled_domains: Sequence[str],
    targets: Sequence[str] = (),
    percents: Sequence[float] = (),
    evaluator: str | None = None,
    amounts: Sequence[Amount] = (),
) -> list[Cell]:
    """Empty choices mean the protocol's own. `amounts` replace the fractions, and are never fine-tuned unasked."""
    kind, fixed = kind_of(protocol.kind), chosen("source", protocol.sources, domains)
    possible = kind.possible_targets(labelled_domains, fixed)
    asked = chosen("target", targets or protocol.targets, list(dict.fromkeys([*domains, *possible])))
    kind.check_targets(protocol.name, asked, fixed)
    if not possible:
        raise UserError(f"{protocol.name} leaves no labelled domain to score.")
    evaluators = dict.fromkeys(amounts, "linear") or _evaluators(protocol, kind, percents)
    cells = []
    for target in chosen("target", asked, possible) or possible:
        sources = fixed or kind.usual_sources(target, domains)
        labelled = kind.label_domains(target, tuple(domain for domain in sources if domain in labelled_domains))
        for amount, usual in evaluators.items():
            name = evaluator or protocol.evaluator or usual
            cells.append(Cell(sources, labelled, target, kind.SCORED_SPLITS, amount, name, kind.IS_HELD_OUT))
    return cells


def _evaluators(protocol: Protocol, kind: Kind, percents: Sequence[float]) -> dict[Amount, str]:
    """The usual one for each fraction of the labels."""
    finetune_from = kind.FINETUNE_FROM if protocol.finetune_from is None else protocol.finetune_from
    evaluators = {}
    for percent in sorted(set(percents or protocol.fractions or kind.PERCENTS)):
        if not percent:
            raise UserError(f"The fractions of {protocol.name} must be percentages above 0.")
        is_tuned = finetune_from is not None and percent >= finetune_from
        evaluators[Amount(float(Decimal(str(percent)) / 100))] = "finetune" if is_tuned else "linear"
    return evaluators
