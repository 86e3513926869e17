"""Text files that list images: CSV in any dialect, JSON Lines and plain lists."""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from udg_bench.config.schema import decode_file
from udg_bench.data.images import SUFFIXES
from udg_bench.data.io.folders import resolve
from udg_bench.data.names import canonical
from udg_bench.errors import UserError

MAX_LIST_BYTES = 512 << 20
MAX_HEADER_LINE = 30
DELIMITERS = ",;\t|"
# Each column, with the headings that it may have.
COLUMNS = {
    "path": ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path"),
    "domain": ("domain",),
    "label": ("label", "class", "class_name", "category"),
    "split": ("split",),
}
Columns = Mapping[str, Sequence[str]]
Rows = Iterator[tuple[int, dict[str, str]]]  # each row's line number, and its cells by column


@dataclass(frozen=True)
class TextFile:
    path: Path
    text: str
    encoding: str

    @staticmethod
    def read(path: Path, max_bytes: int = MAX_LIST_BYTES) -> "TextFile":
        return TextFile(path, *decode_file(path, max_bytes))

    def lines(self) -> Iterator[str]:
        """Yield the lines with their ends, without copying the whole text."""
        return (match[0] for match in re.finditer(r".*\n|.+", self.text))

    def refuse_json(self, expected: str) -> None:
        if self.text[:100].lstrip().startswith(("[", "{")):
            for text in (next(filter(str.strip, self.lines())), self.text):  # JSON Lines, or one document
                with suppress(ValueError, RecursionError):
                    json.loads(text)
                    raise UserError(f"{self.path} is JSON. Expected {expected}.")

    def check_encoding(self, missing_paths: Iterable[str]) -> None:
        """Blame the encoding for paths that were not found, since any but UTF-8 had to be guessed."""
        suspects = (path for path in missing_paths if not path.isascii())
        if self.encoding != "utf-8" and (example := next(suspects, None)):
            raise UserError(
                f"{self.path} is not UTF-8. Read as {self.encoding}, it names images that are not found, such as "
                f"{example[:200]!r}. Save it as UTF-8."
            )


@dataclass(frozen=True)
class CsvTable:
    file: TextFile
    header_line: int
    delimiter: str
    headings: list[str]
    columns: dict[str, int]  # the position of each known column that is present

    @staticmethod
    def find(file: TextFile, required: Collection[str], columns: Columns = COLUMNS) -> "CsvTable | None":
        """Find the header that has the required columns. Titles and notes may come before it."""
        for number, line in enumerate(islice(file.lines(), MAX_HEADER_LINE), 1):
            for delimiter in DELIMITERS:
                headings = [canonical(cell) for cell in _cells(line, delimiter)]
                if all(set(headings) & set(columns[column]) for column in required):
                    return CsvTable(file, number, delimiter, headings, _positions(headings, columns, file.path))
        return None

    def rows(self) -> Rows:
        """Yield the rows, without blank ones, comments and repeats of the header."""
        for line, row in self._records():
            row = [cell.strip() for cell in row]
            if not any(row) or (row[0].startswith("#") and not any(row[1:])) or self._is_header(row):
                continue
            if any(row[len(self.headings) :]):
                raise UserError(
                    f"{self.file.path}, line {line} has more cells than the header. "
                    f"Put a value that holds {self.delimiter!r} in quotes."
                )
            yield line, {column: row[i] if i < len(row) else "" for column, i in self.columns.items()}

    def _is_header(self, row: list[str]) -> bool:
        return len(row) == len(self.headings) and all(
            canonical(cell) == heading for cell, heading in zip(row, self.headings, strict=True)
        )

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        current: list[str] = []  # the lines of the record being read

        def lines() -> Iterator[str]:
            for text in islice(self.file.lines(), self.header_line, None):
                # A quoted note may span lines, but must not swallow a row.
                if current and self._is_row(text):
                    raise UserError(
                        f"{self.file.path}, line {line}: a quote opens here and takes in the rows below it. "
                        'Close it, or write it as "" inside a quoted cell.'
                    )
                current.append(text)
                yield text

        line = self.header_line + 1
        try:
            for row in csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True):
                yield line, row
                line += len(current)
                current.clear()
        except csv.Error as error:
            raise UserError(f"{self.file.path}, line {line}: {error}.") from None

    def _is_row(self, line: str) -> bool:
        cells = _cells(line, self.delimiter)
        if "path" not in self.columns:
            return len(cells) >= len(self.headings)
        if len(cells) < min(len(self.columns), 2) or len(cells) <= self.columns["path"]:
            return False
        image = resolve(self.file.path.parent, cells[self.columns["path"]])
        return image.suffix.lower() in SUFFIXES or os.path.isfile(image)  # noqa: PTH113 (it never raises)


@dataclass(frozen=True)
class JsonLinesTable:
    """A JSON Lines file, whose keys are the headings. A missing key or `null` is an empty cell."""

    file: TextFile

    @cached_property
    def columns(self) -> dict[str, str]:
        """The key of each known column that is present."""
        keys = list(dict.fromkeys(key for _, item in self._objects() for key in item))
        positions = _positions([canonical(key) for key in keys], COLUMNS, self.file.path)
        return {column: keys[position] for column, position in positions.items()}

    def rows(self) -> Rows:
        for line, item in self._objects():
            cells = {}
            for column, key in self.columns.items():
                value = item.get(key)
                if isinstance(value, list | dict):
                    raise UserError(f"{self.file.path}, line {line}: {key} must be one string or number.")
                cells[column] = "" if value is None else str(value).strip()
            yield line, cells

    def _objects(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(self.file.lines(), 1):
            if not text.strip():
                continue
            try:
                item = json.loads(text)
            except (ValueError, RecursionError):
                item = None
            if not isinstance(item, dict):
                raise UserError(f"{self.file.path}, line {line} is not a JSON object. Write one object a line.")
            yield line, item


def _cells(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def _positions(headings: list[str], columns: Columns, path: Path) -> dict[str, int]:
    positions = {}
    for column, spellings in columns.items():
        wanted = (column,) if column in headings else spellings
        found = [i for i, heading in enumerate(headings) if heading in wanted]
        if len(found) > 1:
            choices = " and ".join(f"{i + 1} ({headings[i]})" for i in found)
            raise UserError(f"In {path}, columns {choices} could each be the {column}. Call exactly one {column!r}.")
        if found:
            positions[column] = found[0]
    return positions


def pair_classes(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Match class names with a list's labels one to one, taking the most frequent (name, label) pairs first.

    A list may number its classes in any way, so only this pairing can be checked.
    """
    label_of: dict[str, str] = {}
    taken: set[str] = set()
    for (name, label), _ in Counter(pairs).most_common():
        if name not in label_of and label not in taken:
            label_of[name] = label
            taken.add(label)
    return label_of
