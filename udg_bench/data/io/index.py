"""Building a dataset from a reader's list of files: size limit, digests, and the default split."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from udg_bench.data.dataset import UNLABELED, UNUSED_CLASS, Dataset, FileGroup, Sample, resolve_classes
from udg_bench.data.images import UnreadableImageError, is_high_depth, read_file
from udg_bench.data.io.folders import UNREADABLE, Survey
from udg_bench.errors import UserError

MAX_IMAGES = 2_000_000
HELD_OUT = "held out but without a label"
VALIDATION_SHARE = 0.1
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "crossval", "test", "testing"), "val"),
}


@dataclass(frozen=True)
class ReadOptions:
    """How the user wants names and labels to be read."""

    unlabeled: Collection[str] = ()  # --unlabeled
    literal_names: bool = False  # --literal-names
    needs_labels: bool = True  # false for --pretrain-data


@dataclass(frozen=True, slots=True)
class Entry:
    """An image that a reader has found, before its file is read."""

    path: Path
    domain: str
    label: str = ""  # empty if unlabeled
    split: str = ""  # empty for the default split


def check_count(count: int, where: Path) -> None:
    if count > MAX_IMAGES:
        raise UserError(f"{where} holds more than the limit of {MAX_IMAGES:,} images.")


def collect(entries: Iterable[Entry], where: Path) -> list[Entry]:
    """List the entries, and stop as soon as there are too many."""
    found = list(islice(entries, MAX_IMAGES + 1))
    check_count(len(found), where)
    return found


def read_sample(entry: Entry) -> Sample:
    """Hash an image file. Every run does this again, since a modification time does not prove a file unchanged."""
    data = read_file(entry.path)
    sha256 = hashlib.sha256(data).hexdigest()
    return Sample(sha256, entry.label, entry.domain, entry.split, entry.path, is_high_depth(data))


def build_dataset(
    name: str, entries: Sequence[Entry], survey: Survey, domains: Iterable[str] = (), classes: Collection[str] = ()
) -> Dataset:
    """Index the entries. Every file that the survey finds ends up in `samples`, `unreadable` or `left_out`."""
    labels = {entry.label for entry in entries} - {""}
    kept = (resolve_classes(classes, labels) or labels) | {""}
    problems = []
    groups: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for entry in entries:
        try:
            if entry.label in kept:
                groups[entry.domain, entry.label].append(read_sample(entry))
        except UnreadableImageError as error:
            problems.append(f"{entry.path}: {error}")

    samples = []
    for (_, label), group in groups.items():
        held_out = _validation_digests({sample.sha256 for sample in group if not sample.split})
        for sample in group:
            split = (sample.split or ("val" if sample.sha256 in held_out else "train")) if label else UNLABELED
            samples.append(sample if split == sample.split else replace(sample, split=split))

    others = survey.left_out(entry.path for entry in entries)
    problems += [f"{path}: {files.reason}" for files in others if files.reason in UNREADABLE for path in files.paths]
    unused = FileGroup.of(UNUSED_CLASS, [entry.path for entry in entries if entry.label not in kept])
    return Dataset(
        name,
        tuple(domains or sorted({entry.domain for entry in entries})),
        samples,
        unreadable=problems,
        left_out=(*(files for files in others if files.reason not in UNREADABLE), *unused),
        unlabeled=FileGroup.of(survey.unlabeled_reason, [entry.path for entry in entries if not entry.label]),
    )


def _validation_digests(digests: set[str]) -> set[str]:
    """Choose a tenth of a class by content, so that duplicates of an image stay in one split."""
    count = max(int(VALIDATION_SHARE * len(digests) + 0.5), 1) if len(digests) > 1 else 0
    return set(sorted(digests, key=lambda sha256: hashlib.sha256(f"split:{sha256}".encode()).digest())[:count])
