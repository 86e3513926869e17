"""A CSV file that lists images, however its editor saved it."""

import csv
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from udg_bench.data.images import SUFFIXES
from udg_bench.data.io.folders import resolve
from udg_bench.data.names import canonical
from udg_bench.errors import UserError

MAX_CSV_BYTES = 512 << 20
HEADER_WITHIN = 30  # lines
DELIMITERS = ",;\t|"
# Each column, and the headings that people give it.
COLUMNS = {
    "path": ("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path"),
    "domain": ("domain",),
    "label": ("label", "class", "class_name", "category"),
    "split": ("split",),
}
Columns = Mapping[str, Sequence[str]]


def lines_of(text: str) -> Iterator[str]:
    """With their ends, and without a second copy of the text."""
    return (match[0] for match in re.finditer(r".*\n|.+", text))


def cells_of(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line[:10_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def plain_name(cell: str) -> str:
    """Spreadsheets write the class 3 as 3.0, 3,0 or 03."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0{1,2})?", cell)
    return number[1] if number else canonical(cell)


@dataclass(frozen=True)
class CsvFile:
    path: Path
    text: str
    header_line: int
    delimiter: str
    headings: list[str]
    positions: dict[str, int]  # of the columns that are wanted and present

    @staticmethod
    def find(path: Path, text: str, required: Collection[str], columns: Columns = COLUMNS) -> "CsvFile | None":
        """None if no line names the required columns. Titles and notes may come before the header."""
        for number, line in enumerate(islice(lines_of(text), HEADER_WITHIN), 1):
            for delimiter in DELIMITERS:
                headings = [canonical(cell) for cell in cells_of(line, delimiter)]
                if all(set(headings) & set(columns[column]) for column in required):
                    return CsvFile(path, text, number, delimiter, headings, _positions(headings, columns, path))
        return None

    def rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        """Each row's line and its wanted cells, without blank rows, comments and repeats of the header."""
        for line, row in self._records():
            row = [cell.strip() for cell in row]
            if not any(row) or (row[0].startswith("#") and not any(row[1:])) or self._is_header(row):
                continue
            if any(row[len(self.headings) :]):
                raise UserError(
                    f"{self.path}, line {line} has more cells than the header. "
                    f"Put a value that holds {self.delimiter!r} in quotes."
                )
            yield line, {column: row[i] if i < len(row) else "" for column, i in self.positions.items()}

    def has_more_than(self, limit: int, column: str) -> bool:
        """Whether a column has more different values than the limit. It is quick, and looks at no file."""
        if self.text.count("\n") <= limit:
            return False
        position, values = self.positions[column], set()
        for _, row in self._records():
            value = row[position].strip() if position < len(row) and any(row[1:]) else ""
            if value and ("." in value or not self._is_header(row)):
                values.add(hash(value))
                if len(values) > limit:
                    return True
        return False

    def _is_header(self, row: list[str]) -> bool:
        return len(row) == len(self.headings) and all(
            canonical(cell) == heading for cell, heading in zip(row, self.headings, strict=True)
        )

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        taken: list[str] = []  # the lines of the record that is being read

        def lines() -> Iterator[str]:
            for text in islice(lines_of(self.text), self.header_line, None):
                if taken and self._is_row(text):
                    raise UserError(
                        f"{self.path}, line {line}: a quote opens here and takes in the rows below it. "
                        'Close it, or write it as "" inside a quoted cell.'
                    )
                taken.append(text)
                yield text

        line = self.header_line + 1
        try:
            for row in csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=True):
                yield line, row
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line}: {error}.") from None

    def _is_row(self, line: str) -> bool:
        """A note may run over several lines, but not over one that would list an image by itself."""
        cells = cells_of(line, self.delimiter)
        if "path" not in self.positions:
            return len(cells) >= len(self.headings)
        if len(cells) < min(len(self.positions), 2) or len(cells) <= self.positions["path"]:
            return False
        file = resolve(self.path.parent, cells[self.positions["path"]])
        return file.suffix.lower() in SUFFIXES or os.path.isfile(file)  # noqa: PTH113 (any text must be safe to try)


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
