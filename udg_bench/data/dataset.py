"""The index of a data set: which images exist, and their domain, class and split."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from udg_bench.hashing import digest

SPLITS = ("train", "val")


@dataclass(frozen=True, order=True)
class Sample:
    """Samples sort by content, so that no order depends on a path, a listing or a label."""

    sha256: str
    label: str
    domain: str
    split: str
    path: Path


@dataclass(frozen=True, eq=False)
class Shard:
    """One split of one domain: the unit in which pixels and features are cached."""

    domain: str
    split: str
    samples: tuple[Sample, ...]

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def sha256(self) -> str:
        """Of the images alone, without their labels."""
        return digest([sample.sha256 for sample in self.samples])


class Dataset:
    def __init__(
        self, name: str, domains: Iterable[str], samples: Iterable[Sample], synthetic: bool = False, departure: str = ""
    ) -> None:
        self.name, self.domains, self.synthetic = name, tuple(domains), synthetic
        self.departure = departure  # how this copy differs from the official one
        self.samples = tuple(sorted(samples))
        self.classes = tuple(sorted({sample.label for sample in self.samples}))
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.domain, sample.split].append(sample)
        self._shards = {(d, s): Shard(d, s, tuple(groups[d, s])) for d in self.domains for s in SPLITS}

    def shard(self, domain: str, split: str) -> Shard:
        return self._shards[domain, split]

    @cached_property
    def sha256(self) -> str:
        return digest([(s.sha256, s.label, s.domain, s.split) for s in self.samples])
