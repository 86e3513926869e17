"""Reading `--labels` lists, whose paths may have been written on another machine or for another layout."""

import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from pathlib import Path

from udg_bench.data.dataset import Dataset, Sample
from udg_bench.data.io.index import SPLIT_NAMES
from udg_bench.data.io.tables import COLUMNS, DELIMITERS, CsvTable, TextFile, pair_classes
from udg_bench.data.names import canonical, canonical_value
from udg_bench.errors import UserError, listing

Parts = tuple[str, ...]
Lookup = dict[Parts, list[tuple[Parts, Sample]]]  # normalized path -> the samples under it, with their exact paths
_OPTIONAL_LEVELS = frozenset(("images", "full", "all", *SPLIT_NAMES))  # folders that only some layouts have
_SEPARATOR = re.compile(rf"[\s{DELIMITERS}]+")
_folder_name = lru_cache(maxsize=4096)(canonical)


def read_label_list(path: Path, dataset: Dataset) -> list[Sample]:
    """Return the images that a list names, once each and in its order. A line has a path and an optional label."""
    file = TextFile.read(Path(path).expanduser())
    file.refuse_json("an image's path on each line, or a CSV with a path column")
    listed = list(_read_rows(file, _PathMatcher(dataset)))
    if not listed:
        raise UserError(f"{path} lists no image.")
    missing = [place for place, found, _ in listed if not found]
    file.check_encoding(missing)
    rows = [(place, found[0], canonical_value(label)) for place, found, label in listed if len(found) == 1]
    problems = {
        f"These name no image of {dataset.name}": missing,
        "These fit several images, so give their domain and class folders too": [
            f"{place} (such as {found[0].path} and {found[1].path})" for place, found, _ in listed if len(found) > 1
        ],
        "These images have no label in the dataset": [place for place, sample, _ in rows if not sample.label],
        "These labels contradict the dataset": _contradictions([row for row in rows if row[1].label]),
    }
    if any(problems.values()):
        details = "".join(f"\n{what}:{listing(places, 10)}" for what, places in problems.items() if places)
        raise UserError(f"Cannot use the label list {path}.{details}")
    return list(dict.fromkeys(sample for _, sample, _ in rows))


def match_paths(paths: Sequence[str], dataset: Dataset) -> list[list[Sample]]:
    """Return the images that each path could name: none, one, or several if it is ambiguous."""
    return list(map(_PathMatcher(dataset), paths))


class _PathMatcher:
    """A path names an image if it ends with the image's path in the dataset, or that path ends with it.

    A common ending alone is not enough: `photo/dog/1.jpg` must never match `sketch/dog/1.jpg`.
    """

    def __init__(self, dataset: Dataset) -> None:
        paths = [_split_path(os.path.abspath(sample.path)) for sample in dataset.samples]  # noqa: PTH100 (keeps links)
        levels = zip(*{parts[:-1] for parts in paths}, strict=False)
        root = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
        self._relative = [(parts[root:], sample) for parts, sample in zip(paths, dataset.samples, strict=True)]
        self._whole = self._lookup(lambda parts, sample: [parts])

    @cached_property
    def _endings(self) -> Lookup:
        return self._lookup(lambda parts, sample: [parts[start:] for start in range(1, len(parts))])

    @cached_property
    def _other_layouts(self) -> Lookup:
        return self._lookup(lambda parts, sample: {_essential(parts), (sample.domain, sample.label, parts[-1])})

    def _lookup(self, keys: Callable[[Parts, Sample], Iterable[Parts]]) -> Lookup:
        lookup = defaultdict(list)
        for parts, sample in self._relative:
            for key in keys(_normalized(parts), sample):
                lookup[key].append((parts, sample))
        return lookup

    def __call__(self, path: str) -> list[Sample]:
        exact = _split_path(path)
        normalized = _normalized(exact)
        found = _longest_ending(self._whole, normalized) or self._endings.get(normalized)
        found = found or _longest_ending(self._other_layouts, _essential(normalized))
        # Among names that differ only in case, the exact spelling wins.
        same_spelling = [sample for parts, sample in found if parts[-len(exact) :] == exact[-len(parts) :]]
        return same_spelling or [sample for _, sample in found]


def _split_path(path: str) -> Parts:
    return tuple(posixpath.normpath(unicodedata.normalize("NFC", path).replace("\\", "/")).strip("/").split("/"))


def _normalized(parts: Parts) -> Parts:
    return (*map(_folder_name, parts[:-1]), parts[-1].casefold())


def _essential(parts: Parts) -> Parts:
    """Drop the optional levels. The image's own folder stays, since a class may be called `train`."""
    return (*(part for part in parts[:-2] if part not in _OPTIONAL_LEVELS), *parts[-2:])


def _longest_ending(lookup: Lookup, parts: Parts) -> list[tuple[Parts, Sample]]:
    return next((lookup[parts[start:]] for start in range(len(parts)) if parts[start:] in lookup), [])


def _read_rows(file: TextFile, match: _PathMatcher) -> Iterator[tuple[str, list[Sample], str]]:
    """Yield each row's place in the file, the images that it could name, and its label."""
    columns = {column: COLUMNS[column] for column in ("path", "domain", "label")}
    table = CsvTable.find(file, ("path", "label"), columns) or CsvTable.find(file, ("path",), columns)
    if table:
        for number, cells in table.rows():
            found = match(cells["path"])
            if len(found) > 1 and (domain := cells.get("domain")):
                found = [sample for sample in found if sample.domain in (domain, canonical_value(domain))]
            yield f"line {number}: {cells['path'][:200]}", found, cells.get("label", "")
        return
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line.strip(DELIMITERS):
            matches = ((match(path), rest) for path, rest in _split_line(line[:4096]))
            found, rest = next(((found, rest) for found, rest in matches if found), ([], ""))
            if found or not line.startswith("#"):
                yield f"line {number}: {line[:200]}", found, _label(rest, found[0]) if found else ""


def _split_line(line: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a line into a path and the rest, longest path first. Either may hold spaces."""
    yield line.strip("\"'"), ""
    for gap in reversed(list(_SEPARATOR.finditer(line))):
        yield line[: gap.start()].strip("\"'"), line[gap.end() :]


def _label(rest: str, sample: Sample) -> str:
    """Return the first field after the path, or after the domain. DomCLP's lists end with a domain number."""
    fields = _SEPARATOR.split(rest) if re.fullmatch(r"[\d\s]+", rest) else re.split(f"[{DELIMITERS}]", rest)
    fields = [field for field in (field.strip("\"' ") for field in fields) if field] or [""]
    return fields[len(fields) > 1 and canonical_value(fields[0]) == sample.domain]


def _contradictions(rows: Sequence[tuple[str, Sample, str]]) -> list[str]:
    """A label must be the class's name, or a number that pairs with the class."""
    number_of = pair_classes((sample.label, label) for _, sample, label in rows if label.isdigit())
    return [
        f"{place} (the dataset says {sample.label})"
        for place, sample, label in rows
        if label and label != (number_of.get(sample.label) if label.isdigit() else canonical_value(sample.label))
    ]
