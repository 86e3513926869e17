"""From a list of files to a data set: limits, digests, and a split for the files that have none."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from udg_bench.data.dataset import OTHER_CLASS, UNLABELLED, Dataset, Files, Sample, of_classes
from udg_bench.data.images import UnreadableImageError, is_deep, read_file
from udg_bench.data.io.survey import UNREADABLE, Survey
from udg_bench.errors import UserError

MAX_IMAGES = 2_000_000
HELD_OUT = "held out but without a label"
VALIDATION_SHARE = 0.1
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "test", "testing"), "val"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    domain: str
    label: str = ""  # empty: unlabelled
    split: str = ""  # empty: ours to choose


def too_many(where: Path) -> UserError:
    return UserError(f"{where} holds more than the limit of {MAX_IMAGES:,} images.")


def limited(entries: Iterable[Entry], where: Path) -> list[Entry]:
    found = list(islice(entries, MAX_IMAGES + 1))
    if len(found) > MAX_IMAGES:
        raise too_many(where)
    return found


def sample_of(entry: Entry) -> Sample:
    """Files are read afresh on every run: a modification time does not prove that one is unchanged."""
    data = read_file(entry.path)
    return Sample(hashlib.sha256(data).hexdigest(), entry.label, entry.domain, entry.split, entry.path, is_deep(data))


def index(
    name: str, entries: Sequence[Entry], survey: Survey, domains: Iterable[str] = (), classes: Collection[str] = ()
) -> Dataset:
    """Every file that the survey finds ends in the data set's `samples`, `unreadable` or `left_out`."""
    problems = []
    groups: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for entry in of_classes(entries, classes):
        try:
            groups[entry.domain, entry.label].append(sample_of(entry))
        except UnreadableImageError as error:
            problems.append(f"{entry.path}: {error}")
    for (_, label), group in groups.items():
        held_out = _validation_digests({sample.sha256 for sample in group if not sample.split})
        for i, sample in enumerate(group):
            split = (sample.split or ("val" if sample.sha256 in held_out else "train")) if label else UNLABELLED
            group[i] = sample if split == sample.split else replace(sample, split=split)
    others = [entry.path for entry in entries if classes and entry.label and entry.label not in classes]
    left_out = survey.left_out(entry.path for entry in entries)
    problems += [f"{path}: {files.reason}" for files in left_out if files.reason in UNREADABLE for path in files.paths]
    return Dataset(
        name,
        domains or sorted({entry.domain for entry in entries}),
        chain.from_iterable(groups.values()),
        unreadable=problems,
        left_out=[*(files for files in left_out if files.reason not in UNREADABLE), *Files.of(OTHER_CLASS, others)],
        unlabelled=Files.of(survey.unlabelled, [entry.path for entry in entries if not entry.label]),
    )


def _validation_digests(digests: set[str]) -> set[str]:
    """A tenth of a class, chosen by content: copies of an image stay on one side."""
    count = max(int(VALIDATION_SHARE * len(digests) + 0.5), 1) if len(digests) > 1 else 0
    return set(sorted(digests, key=lambda sha256: hashlib.sha256(f"split:{sha256}".encode()).digest())[:count])
