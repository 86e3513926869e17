"""Refusing a data set in which a slip of the keyboard has made one domain or class into two."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import combinations

from udg_bench.data.dataset import Dataset
from udg_bench.data.names import bare, is_slip
from udg_bench.errors import UserError

_RARE = 0.1  # of the images of the class whose name it resembles


def check_spelling(dataset: Dataset, official_classes: Collection[str] = ()) -> None:
    """A slip in a domain's name would make images of the target a source."""
    for one, other in _similar(dataset.domains):
        raise _refusal("domains", one, other, dataset)

    counts = Counter(sample.label for sample in dataset.samples)
    domains = defaultdict(set)
    for sample in dataset.samples:
        domains[sample.label].add(sample.domain)
    for pair in _similar(dataset.classes):
        rarer, commoner = sorted(pair, key=counts.__getitem__)
        if rarer in official_classes and commoner in official_classes:
            continue
        # Real classes may differ by a letter too, as horse and house do. Those are both common, in several domains.
        is_local = len(domains[rarer]) == 1 < len(dataset.labelled_domains)
        if bare(rarer) == bare(commoner) or is_local or counts[rarer] < _RARE * counts[commoner]:
            raise _refusal("classes", commoner, rarer, dataset)


def _similar(names: Collection[str]) -> Iterator[tuple[str, str]]:
    """Only names that become equal by losing a letter or an ending are compared, since there may be thousands."""
    by_remainder = defaultdict(list)
    for name in names:
        word = bare(name)
        for remainder in {word, word.removesuffix("es"), *(word[:i] + word[i + 1 :] for i in range(len(word)))}:
            by_remainder[remainder].append(name)
    for remainder in sorted(by_remainder):
        yield from (pair for pair in combinations(by_remainder[remainder], 2) if is_slip(*pair))


def _refusal(what: str, one: str, other: str, dataset: Dataset) -> UserError:
    def described(name: str) -> str:
        paths = [s.path for s in dataset.samples if name == (s.domain if what == "domains" else s.label)]
        return f"{name!r} ({len(paths):,} images, such as {min(paths)})" if paths else repr(name)

    return UserError(
        f"The {what} {described(one)} and {described(other)} look like one name, mistyped. "
        "Correct it; or, if they are different, give one a name that differs more."
    )
