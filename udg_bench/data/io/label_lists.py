"""Lists of a data set's images that were written elsewhere: on another machine, or for another layout."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from udg_bench.config.schema import read_text
from udg_bench.data.dataset import Dataset, Sample
from udg_bench.data.io.index import SPLIT_NAMES
from udg_bench.data.io.tables import COLUMNS, DELIMITERS, MAX_CSV_BYTES, CsvFile, plain_name
from udg_bench.data.names import canonical
from udg_bench.errors import UserError, listing

Parts = tuple[str, ...]
_LEVELS = frozenset(("images", "full", "all", *SPLIT_NAMES))  # folders that one layout has and another lacks
_SEPARATOR = re.compile(rf"[\s{DELIMITERS}]+")
_folder_name = lru_cache(maxsize=4096)(canonical)


def _spelt(path: str) -> Parts:
    return tuple(posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).strip("/").split("/"))


def _folded(parts: Parts) -> Parts:
    return (*map(_folder_name, parts[:-1]), parts[-1].casefold())


def _bare(parts: Parts) -> Parts:
    """Without the folders that name no domain or class. The image's own folder stays: a class may be `train`."""
    return (*(part for part in parts[:-2] if part not in _LEVELS), *parts[-2:])


class _Matcher:
    """A path names an image if either ends with the whole of the other, counted from the data set's folder.

    A common ending alone is not enough: `photo/dog/1.jpg` must never be taken for `sketch/dog/1.jpg`.
    """

    def __init__(self, dataset: Dataset) -> None:
        paths = [_spelt(os.path.abspath(sample.path)) for sample in dataset.samples]  # noqa: PTH100 (keeps links)
        levels = zip(*{parts[:-1] for parts in paths}, strict=False)
        root = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        self._relative = [(parts[root:], sample) for parts, sample in zip(paths, dataset.samples, strict=True)]
        self._whole: dict[Parts, list[tuple[Parts, Sample]]] = defaultdict(list)
        for parts, sample in self._relative:
            self._whole[_folded(parts)].append((parts, sample))

    @cached_property
    def _endings(self) -> dict[Parts, list[tuple[Parts, Sample]]]:
        endings = defaultdict(list)
        for parts, sample in self._relative:
            folded = _folded(parts)
            for start in range(1, len(parts)):
                endings[folded[start:]].append((parts, sample))
        return endings

    @cached_property
    def _other_layouts(self) -> dict[Parts, list[tuple[Parts, Sample]]]:
        keys = defaultdict(list)
        for parts, sample in self._relative:
            folded = _folded(parts)
            for key in {_bare(folded), (sample.domain, sample.label, folded[-1])}:
                keys[key].append((parts, sample))
        return keys

    def __call__(self, path: str) -> list[Sample]:
        spelt = _spelt(path)
        folded = _folded(spelt)
        found = _longest(self._whole, folded) or self._endings.get(folded)
        found = found or _longest(self._other_layouts, _bare(folded))
        # Where names differ only in case, the one that is spelt alike is meant.
        alike = [sample for parts, sample in found if parts[-len(spelt) :] == spelt[-len(parts) :]]
        return alike or [sample for _, sample in found]


def _longest(table: dict[Parts, list[tuple[Parts, Sample]]], parts: Parts) -> list[tuple[Parts, Sample]]:
    return next((table[parts[start:]] for start in range(len(parts)) if parts[start:] in table), [])


def match_paths(paths: Sequence[str], dataset: Dataset) -> list[list[Sample]]:
    """For each path, the images that it could name: none, one, or several if it says too little."""
    return list(map(_Matcher(dataset), paths))


def _readings(line: str) -> Iterator[tuple[str, str]]:
    """The ways to part a line into a path and the rest, longest path first. Either may hold spaces."""
    yield line.strip("\"'"), ""
    for gap in reversed(list(_SEPARATOR.finditer(line))):
        yield line[: gap.start()].strip("\"'"), line[gap.end() :]


def _label(rest: str, sample: Sample) -> str:
    """The first thing after the path, or after its domain. DomCLP's lists add the domain's number after it."""
    fields = _SEPARATOR.split(rest) if re.fullmatch(r"[\d\s]+", rest) else re.split(f"[{DELIMITERS}]", rest)
    fields = [field for field in (field.strip("\"' ") for field in fields) if field] or [""]
    return fields[len(fields) > 1 and plain_name(fields[0]) == sample.domain]


def _listed(path: Path, match: _Matcher) -> Iterator[tuple[str, list[Sample], str]]:
    """Each row's place in the file, its candidates and its label."""
    text = read_text(path, MAX_CSV_BYTES)
    columns = {column: COLUMNS[column] for column in ("path", "domain", "label")}
    table = CsvFile.find(path, text, ("path", "label"), columns) or CsvFile.find(path, text, ("path",), columns)
    if table:
        for number, cells in table.rows():
            found = match(cells["path"])
            if len(found) > 1 and cells.get("domain"):
                found = [sample for sample in found if sample.domain == plain_name(cells["domain"])]
            yield f"line {number}: {cells['path'][:200]}", found, cells.get("label", "")
        return
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.strip(DELIMITERS):
            matches = ((match(name), rest) for name, rest in _readings(line[:4096]))
            readings = ((found, rest) for found, rest in matches if found)
            found, rest = next(readings, ([], ""))
            if found or not line.startswith("#"):
                yield f"line {number}: {line[:200]}", found, _label(rest, found[0]) if found else ""


def _contradictions(rows: Sequence[tuple[str, Sample, str]]) -> list[str]:
    """A name must be the class's. Numbers may count from anywhere, but must pair with the classes one to one."""
    numbers = Counter((sample.label, label) for _, sample, label in rows if label.isdigit())
    number_of: dict[str, str] = {}
    for (name, number), _ in numbers.most_common():
        if name not in number_of and number not in number_of.values():
            number_of[name] = number
    return [
        f"{place} (the data set says {sample.label})"
        for place, sample, label in rows
        if label and label != (number_of.get(sample.label) if label.isdigit() else sample.label)
    ]


def read_label_list(path: Path, dataset: Dataset) -> list[Sample]:
    """The labelled images that a list names, once each and in its order: a path a line, and a label may follow."""
    path = Path(path).expanduser()
    listed = list(_listed(path, _Matcher(dataset)))
    if not listed:
        raise UserError(f"{path} lists no image.")
    rows = [(place, found[0], plain_name(label)) for place, found, label in listed if len(found) == 1]
    problems = {
        f"These name no image of {dataset.name}": [place for place, found, _ in listed if not found],
        "These fit several images, so give their domain and class folders too": [
            f"{place} (such as {found[0].path} and {found[1].path})" for place, found, _ in listed if len(found) > 1
        ],
        "These images have no label in the data set": [place for place, sample, _ in rows if not sample.label],
        "These labels contradict the data set": _contradictions([row for row in rows if row[1].label]),
    }
    if any(problems.values()):
        told = "".join(f"\n{what}:{listing(places, 10)}" for what, places in problems.items() if places)
        raise UserError(f"Cannot use the label list {path}.{told}")
    return list(dict.fromkeys(sample for _, sample, _ in rows))
