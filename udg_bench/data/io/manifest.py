"""Datasets that are listed in a table: a CSV given as `--data`, or Hugging Face's `metadata.csv` and `metadata.jsonl`.

Values are taken literally. Where one could have two meanings, the run stops and names the flag for each.
"""

import os
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path

from udg_bench.data.io import index
from udg_bench.data.io.folders import Survey, resolve, subfolders
from udg_bench.data.io.index import HELD_OUT, SPLIT_NAMES, Entry, ReadOptions
from udg_bench.data.io.tables import MAX_HEADER_LINE, CsvTable, JsonLinesTable, TextFile, pair_classes
from udg_bench.data.names import canonical, canonical_value, collisions, look_alikes
from udg_bench.errors import UserError, listing, unknown
from udg_bench.progress import Progress, join_names, plural

_METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz", ".zst", ".tzst", ".7z", ".rar")
_BINARY_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet", ".feather", ".arrow")
# What programs and people write for a missing value. Each could also be a name: Na is sodium.
_MISSING = {"-", "-1", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "unlabeled", "unlabelled"}
_RARE = 0.1  # a class with under this share of a similar class's images may be its typo
_MIN_AGREEMENT = 0.75  # of labels with folders, which chance does not reach even with two classes

Table = CsvTable | JsonLinesTable


@dataclass(slots=True)
class Row:
    file: Path
    line: int
    path: Path
    domain: str
    label: str
    split: str
    folders: tuple[str, ...] = ()  # the normalized folders of `path`, below those that all rows share

    @property
    def place(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def folder(self) -> str:
        return self.folders[-1] if self.folders else ""


def read_manifest(path: Path, options: ReadOptions, progress: Progress) -> tuple[list[Entry], Survey]:
    """Read a table that is given as the dataset. Its paths are relative to its folder."""
    if path.suffix.lower() in _ARCHIVES:
        raise UserError(f"{path} is an archive. Unpack it, and give its folder or the CSV in it.")
    required = ("path", "domain", "label") if options.needs_labels else ("path",)
    table = _open_table(path, required)
    if not table:
        raise UserError(
            f"{path} has no header with the columns {join_names(required)} in its first {MAX_HEADER_LINE} lines."
        )
    rows = _read_rows(table, default_domain=path.stem)
    return _entries(rows, path, _survey_listed_folders(path, rows), options, progress)


def read_metadata(root: Path, options: ReadOptions, progress: Progress) -> tuple[list[Entry], Survey] | None:
    """Read a folder in Hugging Face's imagefolder layout. Return None if the folders should give the labels.

    There is one metadata file for the dataset, or one in each folder of a split or a domain.
    """
    files = _find_metadata(root)
    if not files:
        return None
    top = Path(os.path.commonpath([file.parent for file in files]))
    rows = []
    for file in files:
        folders = file.parent.relative_to(top).parts
        domain = next((folder for folder in folders if canonical(folder) not in SPLIT_NAMES), "")
        table = _open_table(file, ("path", "domain", "label")) or _open_table(file, ("path",))
        missing = ["domain"] if not (table and (domain or "domain" in table.columns)) else []
        missing += ["label"] if options.needs_labels and not (table and "label" in table.columns) else []
        if missing or not table:
            _check_folders_suffice(file, table, missing, options, progress)
            return None
        rows += _read_rows(table, domain)

    if not any(row.split for row in rows):
        splits = [_split_folder(row, top) for row in rows]
        if set(splits) == {"train", "val"}:
            for row, split in zip(rows, splits, strict=True):
                row.split = split
    progress.note(f"Reading the images that {join_names([str(file) for file in files])} lists.")
    return _entries(rows, files[0] if len(files) == 1 else root, Survey([root]), options, progress)


def _find_metadata(root: Path) -> list[Path]:
    """Return the metadata files of the highest level that has any, at most two levels below the root."""
    level = [root]
    for depth in range(3):
        level = [child for folder in level for child in subfolders(folder)] if depth else level
        files = [folder / name for folder in level for name in _METADATA if os.path.isfile(folder / name)]  # noqa: PTH113
        for one, other in pairwise(files):
            if one.parent == other.parent:
                raise UserError(f"{one} and {other} both describe the images. Give one of them in place of the folder.")
        if files:
            return files
    return []


def _check_folders_suffice(
    file: Path, table: Table | None, missing: Sequence[str], options: ReadOptions, progress: Progress
) -> None:
    """Ignore an incomplete metadata file only if it says nothing about domains and classes that the folders do not."""
    problem = f"{file} has no {join_names(missing if table else ['file_name', *missing])} column"
    if table and options.needs_labels and not options.literal_names:
        rows = _read_rows(table, "") if "label" in table.columns else []
        if "domain" in table.columns or any(canonical(row.label) != canonical(row.path.parent.name) for row in rows):
            raise UserError(
                f"{problem}. Add it; or add --literal-names to ignore the file and take the folders' names as the "
                "domains and classes."
            )
    progress.warn(f"{problem}, so the folders' names are the domains and classes.")


def _split_folder(row: Row, top: Path) -> str:
    """Return the split that a row's top folder or its metadata file's folder names, if any."""
    first = row.path.relative_to(row.file.parent).parts[:1] if row.path.is_relative_to(row.file.parent) else ()
    names = map(canonical, (*row.file.parent.relative_to(top).parts, *first))
    return next((SPLIT_NAMES[name] for name in names if name in SPLIT_NAMES), "")


def _open_table(path: Path, required: Sequence[str]) -> Table | None:
    """Return None if the table lacks a required column."""
    if path.suffix.lower() in _BINARY_TABLES:
        raise UserError(f"{path} is neither a folder nor a CSV. Save it as CSV, and give that file.")
    file = TextFile.read(path)
    if path.suffix.lower() == ".jsonl":
        table = JsonLinesTable(file)
        return table if set(required) <= table.columns.keys() else None
    file.refuse_json(f"a CSV, or a .jsonl file of one object a line, with {join_names(required)}")
    return CsvTable.find(file, required)


def _read_rows(table: Table, default_domain: str) -> list[Row]:
    file = table.file
    if file.text.count("\n") > index.MAX_IMAGES:  # before the slow search for each file
        index.check_count(len({cells["path"] for _, cells in table.rows()}), file.path)
    rows = []
    for line, cells in table.rows():
        for column in ("path", "domain"):
            if cells.get(column) == "":
                raise UserError(f"{file.path}, line {line} has no {column}: {','.join(cells.values())[:80]!r}.")
        split = canonical_value(cells.get("split", ""))
        if split and split not in _MISSING and split not in SPLIT_NAMES:
            raise UserError(f"{file.path}, line {line}: {unknown('split', split, SPLIT_NAMES)}")
        path = resolve(file.path.parent, cells["path"])
        domain = unicodedata.normalize("NFC", cells.get("domain", default_domain))
        label = unicodedata.normalize("NFC", cells.get("label", ""))
        rows.append(Row(file.path, line, path, domain, label, SPLIT_NAMES.get(split, "")))
    file.check_encoding(os.path.relpath(row.path, file.path.parent) for row in rows if not os.path.lexists(row.path))
    return rows


def _survey_listed_folders(path: Path, rows: Iterable[Row]) -> Survey:
    """Survey only the folders that have listed images, since the CSV's folder may hold much else."""
    home = Path(os.path.abspath(path.parent))  # noqa: PTH100 (it keeps symbolic links as they are named)
    trees, folders = set(), set()
    for folder in map(Path, map(os.path.abspath, {row.path.parent for row in rows})):
        if home in folder.parents:
            trees.add(path.parent / folder.relative_to(home).parts[0])
        else:
            folders.add(path.parent if folder == home else folder)
    return Survey(sorted(filter(os.path.isdir, trees)), sorted(filter(os.path.isdir, folders)))


def _entries(
    rows: Sequence[Row], where: Path, survey: Survey, options: ReadOptions, progress: Progress
) -> tuple[list[Entry], Survey]:
    _clear_missing_labels(rows, where, options)
    if not any(row.label or not options.needs_labels for row in rows):
        raise UserError(f"{where} lists no {'labeled ' if options.needs_labels else ''}image.")
    _set_folders(rows)
    _normalize_names(rows, "domain", options)
    _normalize_names(rows, "label", options)
    for domain in sorted({row.domain for row in rows} & _MISSING):
        progress.note(f"In {where}, {domain!r} is read as the name of a domain, not as a missing value.")

    first: dict[Path, Row] = {}
    for row in rows:
        other = first.setdefault(row.path, row)
        if (row.domain, row.label, row.split) != (other.domain, other.label, other.split):
            raise UserError(f"{row.place} and line {other.line} disagree about {row.path}.")
    rows = list(first.values())
    index.check_count(len(rows), where)

    conflicts = listing(list(_folder_conflicts(rows)), 10)
    if conflicts and not options.literal_names:
        raise UserError(
            "These rows contradict their images' folders. Correct them, with one label for each class in every domain; "
            f"or add --literal-names if they are right:{conflicts}"
        )
    if conflicts:
        progress.warn(f"These rows contradict their images' folders, and are read as written:{conflicts}")

    survey.default_reason, survey.unlabeled_reason = f"not listed in {where}", f"without a label in {where}"
    survey.reasons |= {row.path: HELD_OUT for row in rows if not row.label and row.split == "val"}
    return [Entry(row.path, row.domain, row.label, row.split) for row in rows if row.path not in survey.reasons], survey


def _clear_missing_labels(rows: Sequence[Row], where: Path, options: ReadOptions) -> None:
    """Empty the labels that `--unlabeled` names, and stop at any other that could mean "no label"."""
    examples = {row.label: row for row in reversed(rows) if row.label}
    missing = set()
    for value in options.unlabeled:
        # Case counts, since NA may be missing where Na is a class. -1 also matches -1.0.
        matches = {label for label in examples if value.strip() in (label, re.sub(r"[.,]0+$", "", label))}
        if value and not matches and options.needs_labels:
            raise UserError(f"--unlabeled matches no row of {where}. {unknown('label', value, sorted(examples))}")
        missing |= matches
    ambiguous = sorted(label for label in examples.keys() - missing if canonical_value(label) in _MISSING)
    if not options.needs_labels:  # pretraining ignores labels, so there is nothing to ask
        missing.update(ambiguous)
    elif ambiguous and not options.literal_names:
        flags = " ".join(f"--unlabeled={shlex.quote(label)}" for label in ambiguous)
        raise UserError(
            f'{examples[ambiguous[0]].place}: {join_names([*map(repr, ambiguous)])} could mean "no label" or be a '
            f"class. Add {flags} for no label, or --literal-names for a class."
        )
    for row in rows:
        if row.label in missing:
            row.label = ""


def _set_folders(rows: Sequence[Row]) -> None:
    parents = {row.path.parent for row in rows}
    shared = len(Path(os.path.commonpath([parent.absolute() for parent in parents])).parts)
    folders = {parent: tuple(map(canonical, parent.absolute().parts[shared:])) for parent in parents}
    for row in rows:
        row.folders = folders[row.path.parent]


def _normalize_names(rows: Sequence[Row], column: str, options: ReadOptions) -> None:
    """Normalize the domains or the labels, unless that would merge two spellings.

    Different domains may spell one class differently, as their folders often do.
    """
    rows_of: dict[str, list[Row]] = defaultdict(list)  # by spelling
    spellings: dict[str, set[str]] = defaultdict(set)  # in each domain; or in the whole table, of the domains
    for row in rows:
        if spelling := getattr(row, column):
            rows_of[spelling].append(row)
            spellings[row.domain if column == "label" else ""].add(spelling)
    colliding = [pair for group in spellings.values() for pair in collisions(sorted(group), canonical_value)]

    for pair in () if options.literal_names else chain(colliding, _likely_typos(rows_of, column)):
        one, other = (f"{name!r} ({rows_of[name][0].place}; {plural(len(rows_of[name]), 'row')})" for name in pair)
        raise UserError(
            f"The {column}s {one} and {other} look like one name. Spell them alike, or add --literal-names if they "
            "are different."
        )
    kept_apart = {canonical_value(one) for one, _ in colliding}
    for spelling, group in rows_of.items():
        name = spelling if canonical_value(spelling) in kept_apart else canonical_value(spelling)
        for row in group:
            setattr(row, column, name)


def _likely_typos(rows_of: dict[str, list[Row]], column: str) -> Iterator[tuple[str, str]]:
    """Yield the look-alike values, unless both are the names of their images' folders.

    A mistyped domain would put target images in a source, so any pair counts. Real classes are often alike, such as
    horse and house, so one of them must also be rare, be in one domain only, or differ only in punctuation.
    """
    by_name: dict[str, list[Row]] = defaultdict(list)
    for spelling, rows in rows_of.items():
        by_name[canonical_value(spelling)] += rows
    one_spelling = {canonical_value(spelling): spelling for spelling in rows_of}
    n_domains = len({row.domain for rows in rows_of.values() for row in rows})
    for pair in look_alikes(one_spelling.values()):
        rarer, commoner = sorted(map(canonical_value, pair), key=lambda name: len(by_name[name]))
        if all(name in by_name[name][0].folders for name in (rarer, commoner)):
            continue
        is_rare = len(by_name[rarer]) < _RARE * len(by_name[commoner])
        is_local = len({row.domain for row in by_name[rarer]}) == 1 < n_domains
        has_same_letters = re.sub(r"[\W_]", "", rarer) == re.sub(r"[\W_]", "", commoner)
        if column == "domain" or is_rare or is_local or has_same_letters:
            yield pair


def _folder_conflicts(rows: Sequence[Row]) -> Iterator[str]:
    """Describe the rows whose domain or label contradicts the folders that their image is in."""
    labeled = [row for row in rows if row.label]
    domains, labels = {canonical(row.domain) for row in rows}, {canonical(row.label) for row in labeled}
    for column, group, names in (("domain", rows, domains - labels), ("label", labeled, labels - domains)):
        names = {name for name in names if not name.isdecimal() and name not in SPLIT_NAMES}
        for row in group:
            named = [folder for folder in row.folders if folder in names]
            if named and canonical(getattr(row, column)) not in row.folders:
                yield f"{row.place}: {column} {getattr(row, column)} in {named[-1]}/"
    if _are_in_class_folders(labeled):
        label_of = pair_classes((row.folder, row.label) for row in labeled)
        for row in labeled:
            if label_of.get(row.folder) != row.label and canonical(row.label) != row.folder:
                yield f"{row.place}: label {row.label} in {row.folder}/"


def _are_in_class_folders(rows: Sequence[Row]) -> bool:
    """Tell class folders from others, such as one for each patient or upload."""
    folders, labels = {row.folder for row in rows}, {row.label for row in rows}
    by_domain = defaultdict(list)
    for row in rows:
        by_domain[row.domain].append(row)
    if not 1 < len(folders) <= len(labels) or folders & {"", *by_domain} or folders <= set(SPLIT_NAMES):
        return False
    # Class folders recur in every domain, even if each domain numbers them differently.
    complete = [group for group in by_domain.values() if {row.folder for row in group} == folders]
    for group in (rows, *complete):
        label_of = pair_classes((row.folder, row.label) for row in group)
        agreeing = sum(label_of.get(row.folder) == row.label for row in group)
        if len(label_of) == len(folders) and agreeing >= _MIN_AGREEMENT * len(group):
            return True
    are_words = not any(re.search(r"\d|(^|_).$", folder) for folder in folders)  # unlike batch_2 or part_b
    return len(complete) > 1 and len(folders) == len(labels) and are_words and all(map(str.isdecimal, labels))
