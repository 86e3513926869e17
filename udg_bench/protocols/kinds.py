"""The kinds of protocol, and the cells that a protocol gives on a dataset."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

from udg_bench.config.recipes import Protocol
from udg_bench.errors import UserError, unknown
from udg_bench.protocols.cells import Amount, Cell, chosen


class Kind:
    """The rules of one kind of protocol. `fixed_sources` are the sources named by the recipe or the user, if any."""

    PERCENTS: tuple[float, ...] = (100,)  # default label fractions
    FINETUNE_FROM: float | None = None  # label fraction (%) from which the default evaluator is fine-tuning
    SCORED_SPLITS: tuple[str, ...] = ("train", "val")  # the target's test set; empty for the development slice
    IS_TARGET_UNSEEN = False  # if so, the sources' validation splits may supply labels or validation accuracy
    IS_HELD_OUT = True  # whether the test set is excluded from pretraining
    KEEPS_RECORDS = True

    def possible_targets(self, domains: Sequence[str], fixed_sources: Sequence[str]) -> list[str]:
        return list(domains)

    def default_sources(self, target: str, domains: Sequence[str]) -> tuple[str, ...]:
        return tuple(domain for domain in domains if domain != target or not self.IS_TARGET_UNSEEN)

    def label_domains(self, target: str, labeled_sources: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(domain for domain in labeled_sources if domain != target)


class CrossDomain(Kind):
    """Pretrain and take labels on the sources, and score every image of an unseen target."""

    PERCENTS = (1, 5, 10, 100)
    FINETUNE_FROM = 10
    IS_TARGET_UNSEEN = True

    def possible_targets(self, domains: Sequence[str], fixed_sources: Sequence[str]) -> list[str]:
        return [domain for domain in domains if domain not in fixed_sources]


class InDomain(Kind):
    """Pretrain once on all sources, and score each on its validation split with its own labels."""

    SCORED_SPLITS = ("val",)

    def possible_targets(self, domains: Sequence[str], fixed_sources: Sequence[str]) -> list[str]:
        return [domain for domain in domains if domain in fixed_sources or not fixed_sources]

    def label_domains(self, target: str, labeled_sources: tuple[str, ...]) -> tuple[str, ...]:
        return (target,)


class Development(Kind):
    """Score a slice of the sources' train splits, to choose hyperparameters without any validation image."""

    SCORED_SPLITS = ()
    IS_HELD_OUT = False

    def possible_targets(self, domains: Sequence[str], fixed_sources: Sequence[str]) -> list[str]:
        return ["development"]

    def label_domains(self, target: str, labeled_sources: tuple[str, ...]) -> tuple[str, ...]:
        return labeled_sources


class DevelopmentAcross(Kind):
    """Pretrain on every domain, and score each with the labels of the others.

    Pretraining sees the test images, so the scores serve only to choose hyperparameters and no record is kept.
    """

    PERCENTS = (2, 10, 100)
    IS_HELD_OUT = False
    KEEPS_RECORDS = False


_KINDS: dict[str, Kind] = {
    "cross-domain": CrossDomain(),
    "in-domain": InDomain(),
    "development": Development(),
    "development-across": DevelopmentAcross(),
}


def kind_of(name: str) -> Kind:
    if name not in _KINDS:
        raise unknown("kind of protocol", name, _KINDS)
    return _KINDS[name]


def with_sources(protocol: Protocol, sources: Sequence[str], domains: Sequence[str]) -> Protocol:
    """Replace the protocol's sources, and drop the targets that the new sources rule out."""
    if not sources:
        return protocol
    kind, fixed = kind_of(protocol.kind), chosen("source", sources, domains)
    own = chosen("target", protocol.targets, [*domains, *kind.possible_targets((), ())])
    possible = kind.possible_targets(domains, fixed)
    return replace(protocol, sources=fixed, targets=tuple(target for target in own if target in possible))


def plan_cells(
    protocol: Protocol,
    domains: Sequence[str],
    labeled_domains: Sequence[str],
    targets: Sequence[str] = (),
    percents: Sequence[float] = (),
    evaluator: str | None = None,
    amounts: Sequence[Amount] = (),
) -> list[Cell]:
    """List the protocol's cells. Empty arguments take its defaults.

    `amounts` replace the label fractions, and default to the linear probe.
    """
    kind, fixed = kind_of(protocol.kind), chosen("source", protocol.sources, domains)
    possible = kind.possible_targets(labeled_domains, fixed)
    requested = chosen("target", targets or protocol.targets, list(dict.fromkeys([*domains, *possible])))
    both = set(requested) & set(fixed)
    if both and kind.IS_TARGET_UNSEEN:
        raise UserError(f"{min(both)} is a source of {protocol.name}, so it cannot be an unseen target.")
    if not possible:
        raise UserError(f"{protocol.name} leaves no labeled domain to score.")
    evaluators = dict.fromkeys(amounts, "linear") or _evaluators(protocol, kind, percents)
    cells = []
    for target in chosen("target", requested, possible) or possible:
        sources = fixed or kind.default_sources(target, domains)
        labeled = kind.label_domains(target, tuple(domain for domain in sources if domain in labeled_domains))
        for amount, default in evaluators.items():
            name = evaluator or protocol.evaluator or default
            cells.append(Cell(sources, labeled, target, kind.SCORED_SPLITS, amount, name, kind.IS_HELD_OUT))
    return cells


def _evaluators(protocol: Protocol, kind: Kind, percents: Sequence[float]) -> dict[Amount, str]:
    """Return the default evaluator for each label fraction."""
    finetune_from = kind.FINETUNE_FROM if protocol.finetune_from is None else protocol.finetune_from
    evaluators = {}
    for percent in sorted(set(percents or protocol.fractions or kind.PERCENTS)):
        if not percent:
            raise UserError(f"The fractions of {protocol.name} must be percentages above 0.")
        finetunes = finetune_from is not None and percent >= finetune_from
        evaluators[Amount(float(Decimal(str(percent)) / 100))] = "finetune" if finetunes else "linear"
    return evaluators
