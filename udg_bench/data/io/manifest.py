"""Users' own images, listed in a CSV of path, domain and label."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from udg_bench.config.schema import read_text
from udg_bench.data.io import index
from udg_bench.data.io.class_folders import Listed, check_against_folders
from udg_bench.data.io.folders import resolve, same_name
from udg_bench.data.io.index import SPLIT_NAMES, Entry
from udg_bench.data.io.survey import Survey
from udg_bench.data.io.tables import HEADER_WITHIN, MAX_CSV_BYTES, CsvFile, plain_name
from udg_bench.data.names import canonical
from udg_bench.errors import UserError, unknown
from udg_bench.progress import Progress

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz", ".zst", ".tzst", ".7z", ".rar")
_OTHER_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".feather", ".arrow")
_BLANKS = frozenset(("", "-", "-1", "?", "n/a", "#n/a"))
# No label either, but each could be a domain's name: NA is North America.
_WORDS = frozenset(("na", "nan", "null", "unlabeled", "unlabelled"))


def _name(cell: str, missing: frozenset[str] = _BLANKS | _WORDS) -> str:
    return "" if cell.casefold() in missing or re.fullmatch(r"-1[.,]0+", cell) else plain_name(cell)


def _entries(table: CsvFile, progress: Progress) -> list[Entry]:
    path = table.path
    seen: dict[Path, tuple[int, Entry]] = {}
    spellings: dict[tuple[str, str], dict[str, Path]] = defaultdict(dict)  # of a class, each with a folder that has it
    for line, cells in table.rows():
        where = f"{path}, line {line}"
        domain, split = _name(cells["domain"], _BLANKS), _name(cells.get("split", ""))
        if not cells["path"] or not domain:
            row = table.delimiter.join(cells.values())
            raise UserError(f"{where} has no {'domain' if cells['path'] else 'path'}: {row[:80]!r}.")
        if split and split not in SPLIT_NAMES:
            raise UserError(f"{where}: {unknown('split', split, SPLIT_NAMES)}")
        entry = Entry(resolve(path.parent, cells["path"]), domain, _name(cells["label"]), SPLIT_NAMES.get(split, ""))
        earlier, first = seen.setdefault(entry.path, (line, entry))
        if first != entry:
            raise UserError(f"{where} and line {earlier} disagree about {cells['path']}.")
        if first is entry and entry.label == canonical(cells["label"]) != "":
            spellings[domain, entry.label].setdefault(cells["label"], entry.path.parent)
    _review_spellings(spellings, path, progress)
    if not any(entry.label for _, entry in seen.values()):
        raise UserError(f"{path} lists no labelled image.")
    check_against_folders(_with_folders(list(seen.values())), path)
    for domain in sorted({entry.domain for _, entry in seen.values()} & _WORDS):
        progress.note(f"In {path}, {domain!r} is read as the name of a domain, not as a missing value.")
    return [entry for _, entry in seen.values()]


def _with_folders(rows: Sequence[tuple[int, Entry]]) -> list[Listed]:
    """The folders that all the images share say nothing about one of them."""
    parents = {entry.path.parent for _, entry in rows}
    shared = len(Path(os.path.commonpath([parent.absolute() for parent in parents])).parts)
    folders = {parent: tuple(map(canonical, parent.absolute().parts[shared:])) for parent in parents}
    return [Listed(f"line {line}", folders[entry.path.parent], entry.domain, entry.label) for line, entry in rows]


def _review_spellings(spellings: Mapping[tuple[str, str], dict[str, Path]], path: Path, progress: Progress) -> None:
    """`Dog` and `dog` may be loose typing, but not if each has a folder of its own. `A` and `a` may be two."""
    merged = {}
    for (domain, label), folders in spellings.items():
        own = {folder for folder in folders.values() if canonical(folder.name) == label}
        if len(own) > 1:
            same_name(sorted(own))
        if len(folders) > 1:
            merged[label] = f"{' and '.join(map(repr, sorted(folders)))} in {domain}"
            if any(len(word) <= 2 for word in _words_in_two_cases(folders)):
                raise UserError(
                    f"In {path}, the labels {merged[label]} would be read as one, since names ignore case. "
                    "Spell them alike, or rename one."
                )
    if merged:
        progress.note(
            f"In {path}, labels that differ only in case or spacing are read as one class: "
            f"{'; '.join(list(merged.values())[:10])}. If they are different classes, rename one."
        )


def _words_in_two_cases(spellings: Iterable[str]) -> set[str]:
    words = {word for spelling in spellings for word in re.split(r"[\s_-]+", spelling)}
    return {word for word in words for other in words if word != other and word.casefold() == other.casefold()}


def _survey(path: Path, entries: Iterable[Entry]) -> Survey:
    """The CSV's folder may hold much else, so only the parts of it that have listed images are looked at."""
    home = Path(os.path.abspath(path.parent))  # noqa: PTH100 (links stay as they are named)
    trees, folders = set(), set()
    for parent in {entry.path.parent for entry in entries}:
        folder = Path(os.path.abspath(parent))  # noqa: PTH100
        if home in folder.parents:
            trees.add(path.parent / folder.relative_to(home).parts[0])
        else:
            folders.add(path.parent if folder == home else folder)
    trees, folders = ({place for place in places if os.path.isdir(place)} for places in (trees, folders))  # noqa: PTH112
    return Survey(sorted(trees), sorted(folders), {}, f"not listed in {path.name}", f"without a label in {path.name}")


def read_manifest(path: Path, progress: Progress) -> tuple[list[Entry], Survey]:
    """Paths are relative to the CSV's folder."""
    if path.suffix.lower() in _ARCHIVES:
        raise UserError(f"{path} is an archive. Unpack it, and give its folder or the CSV in it.")
    if path.suffix.lower() in _OTHER_TABLES:
        raise UserError(f"{path} is neither a folder nor a CSV. Save it as CSV.")
    table = CsvFile.find(path, read_text(path, MAX_CSV_BYTES), ("path", "domain", "label"))
    if not table:
        raise UserError(
            f"{path} has no header with the columns path, domain and label in its first {HEADER_WITHIN} lines."
        )
    if table.has_more_than(index.MAX_IMAGES, "path"):
        raise index.too_many(path)
    entries = _entries(table, progress)
    survey = _survey(path, entries)
    survey.reasons |= {entry.path: index.HELD_OUT for entry in entries if not entry.label and entry.split == "val"}
    return [entry for entry in entries if entry.path not in survey.reasons], survey
