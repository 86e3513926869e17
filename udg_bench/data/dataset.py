"""The index of a dataset: its images, each with a domain, a class and a split."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import ClassVar

from udg_bench.data.names import canonical
from udg_bench.errors import unknown
from udg_bench.hashing import digest

UNLABELED = "unlabelled"  # this spelling is part of dataset digests
SPLITS = ("train", "val", UNLABELED)
UNUSED_CLASS = "class not used by the protocol"
ValueRange = tuple[float, float]  # the pixel values that map to black and to white


def image_digest(file_sha256: str, value_range: ValueRange | None) -> str:
    """Return a digest of everything that determines an image's decoded pixels."""
    return digest([file_sha256, value_range]) if value_range else file_sha256


@dataclass(frozen=True, slots=True)
class Sample:
    sha256: str  # see `image_digest`
    label: str  # empty if unlabeled
    domain: str
    split: str
    path: Path
    high_depth: bool = False  # more than 8 bits per channel
    value_range: ValueRange | None = None  # set if a high-depth image does not use its type's default range
    allow_truncated: bool = False  # decode a JPEG even if it ends early


@dataclass(frozen=True)
class FileGroup:
    """Files that are left out, or unlabeled, for one reason."""

    MAX_PATHS: ClassVar[int] = 1000

    reason: str
    count: int
    paths: tuple[str, ...]  # the first `MAX_PATHS`

    @staticmethod
    def of(reason: str, paths: Sequence[Path]) -> tuple["FileGroup", ...]:
        """Return one group, or none if there are no paths."""
        first = tuple(sorted(map(str, paths))[: FileGroup.MAX_PATHS])
        return (FileGroup(reason, len(paths), first),) if paths else ()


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
        """Digest of the images, without their labels."""
        return digest([sample.sha256 for sample in self.samples])


def resolve_classes(requested: Collection[str], labels: Collection[str]) -> set[str]:
    """Return the labels that a protocol's `classes` name. An exact spelling wins over a normalized one."""
    classes = {name if name in labels else canonical(name) for name in requested}
    for name in sorted(classes):
        if name not in labels:
            raise unknown("class", name, sorted(labels))
    return classes


@dataclass(eq=False, repr=False)
class Dataset:
    """Samples are sorted by content, so that no order depends on paths, directory listings or labels."""

    name: str
    domains: tuple[str, ...]
    samples: Sequence[Sample]
    synthetic: bool = False
    departure: str = ""  # how this copy differs from the official dataset
    unreadable: Sequence[str] = ()  # "path: reason" for each file that should be a sample
    left_out: tuple[FileGroup, ...] = ()  # all other files found among the samples
    unlabeled: tuple[FileGroup, ...] = ()  # the samples without a label
    is_outline: bool = False  # the counts of a dataset that is not downloaded yet, without images

    def __post_init__(self) -> None:
        self.domains = tuple(self.domains)
        self.samples = tuple(sorted(self.samples, key=attrgetter("sha256", "label", "domain", "split")))
        self.classes = tuple(sorted({sample.label for sample in self.samples} - {""}))
        groups = defaultdict(list)
        for sample in self.samples:
            groups[sample.domain, sample.split].append(sample)
        self._shards = {(d, s): Shard(d, s, tuple(groups[d, s])) for d in self.domains for s in SPLITS}

    def with_samples(self, samples: Sequence[Sample]) -> "Dataset":
        """Return a dataset with other samples, the same classes, and the same objects for unchanged shards."""
        other = replace(self, samples=samples)
        other.classes = self.classes
        for key, shard in self._shards.items():
            if shard.samples == other._shards[key].samples:
                other._shards[key] = shard
        return other

    def of_classes(self, classes: Collection[str]) -> "Dataset":
        """Keep the samples of these classes, and the unlabeled ones. No classes means all."""
        if not classes:
            return self
        kept = resolve_classes(classes, self.classes) | {""}
        unused = FileGroup.of(UNUSED_CLASS, [sample.path for sample in self.samples if sample.label not in kept])
        samples = [sample for sample in self.samples if sample.label in kept]
        return replace(self, samples=samples, left_out=self.left_out + unused)

    @property
    def shards(self) -> list[Shard]:
        return list(self._shards.values())

    def shard(self, domain: str, split: str) -> Shard:
        return self._shards[domain, split]

    def pretraining_shards(self, domain: str) -> list[Shard]:
        """Return the shards of a source domain that pretraining may see."""
        shards = (self.shard(domain, "train"), self.shard(domain, UNLABELED))
        return [shard for shard in shards if len(shard)]

    @cached_property
    def labeled_domains(self) -> tuple[str, ...]:
        return tuple(d for d in self.domains if len(self.shard(d, "train")) or len(self.shard(d, "val")))

    def gaps(self) -> dict[str, list[str]]:
        """Return the missing classes of each labeled domain that lacks any."""
        present = {(sample.domain, sample.label) for sample in self.samples}
        missing = {d: [c for c in self.classes if (d, c) not in present] for d in self.labeled_domains}
        return {domain: labels for domain, labels in missing.items() if labels}

    @cached_property
    def sha256(self) -> str:
        return digest([(s.sha256, s.label, s.domain, s.split) for s in self.samples])
