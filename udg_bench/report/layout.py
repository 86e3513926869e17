"""Load records, and select, rename and finish their tables as the options or a layout file ask."""

import math
import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import Percent
from udg_bench.config.schema import Count, build, read_recipe
from udg_bench.errors import UserError, listing, unknown
from udg_bench.progress import UPPER_BOUND, plural
from udg_bench.report.means import over_datasets
from udg_bench.report.names import aliases, built_in_recipes, describe_groups, method_id
from udg_bench.report.notes import table_notes
from udg_bench.report.published import add_published, all_published
from udg_bench.report.ranking import rank
from udg_bench.report.row_identity import grouped
from udg_bench.report.table import EVALUATORS, Group, MissingCells, Panel, Row, Table
from udg_bench.report.tabulate import Tabulator
from udg_bench.store.results import Results


@dataclass(frozen=True)
class Choice:
    """The layout of one table. Each field is the option of that name, and lists may be comma-separated."""

    protocol: str = ""
    average: tuple[str, ...] = ()  # protocols, which become the columns of one table
    preset: str = ""
    fractions: tuple[Percent, ...] = ()
    shots: tuple[Count, ...] = ()
    evaluator: str = ""
    evaluators: dict[str, tuple[Percent, ...]] = field(default_factory=dict)  # only in a layout: each one's fractions
    rows: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    rename: dict[str, str] = field(default_factory=dict)
    caption: str = ""
    label: str = ""
    published: bool | None = None
    file: str = "leaderboard"  # in --out, without its suffix

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w:./+-]*", self.label, re.ASCII):
            raise UserError(f"A label has only letters, digits and : . / + - _, unlike {self.label!r}.")
        if not re.fullmatch(r"\w[\w-]{0,99}", self.file):
            raise UserError(f"file is a name such as table-4, without a folder or a suffix, not {self.file!r}.")
        empty = [name for name, new in self.rename.items() if not new.strip()]
        if empty:
            raise UserError(f"The new name of {empty[0]!r} is empty.")
        unused = [name for name, fractions in self.evaluators.items() if not fractions]
        if unused:
            raise UserError(f"evaluators.{unused[0]} lists no fraction.")
        if self.average and self.protocol:
            raise UserError("--average names the protocols itself. Leave out --protocol.")
        if self.average and self.published:
            raise UserError("Published numbers are never averaged. Leave out --published, or --average.")


@dataclass(frozen=True)
class Layout:
    tables: tuple[dict[str, Any], ...]


def read_layout(path: Path) -> tuple[Choice, ...]:
    table = read_recipe(path)
    try:
        choices = tuple(build(Choice, own) for own in build(Layout, table).tables)
        if not choices:
            raise UserError("It has no [[tables]].")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return choices


class Leaderboard:
    """The records of some results folders. `printed_folder` is the `--results` that printed commands name."""

    def __init__(self, folders: Sequence[Path], skip_unreadable: bool = False, printed_folder: str = "") -> None:
        self.problems: dict[Path, str] = {}
        self._records = [record for folder in folders for record in Results(folder).read(self.problems)]
        if self.problems and not skip_unreadable:
            count, lines = plural(len(self.problems), "file"), listing(list(self.problems.values()))
            raise UserError(f"Cannot read {count}. Restore or remove them, or pass --skip-unreadable:{lines}")
        self._folders, self._printed_folder = folders, printed_folder
        self._tabulator = Tabulator(self._records, printed_folder)

    def tables(self, choice: Choice, rename: Sequence[str] = ()) -> list[Table]:
        """Return the finished tables. `rename` holds further `old=new` assignments."""
        protocols = _split([choice.protocol, *choice.average])
        protocols = list(dict.fromkeys(Path(name).stem if name.endswith(".toml") else name for name in protocols))
        tables = _select_tables(self._tabulator.tables(), protocols, choice)
        if choice.average:
            tables = over_datasets(tables, protocols, self._printed_folder)
        if choice.published:
            add_published(tables, all_published(self._folders), protocols)
        if tables:
            choice = replace(choice, rename=choice.rename | _parse_renames(rename, tables))
            tables = _lay_out(tables, choice, self._printed_folder)
        if not tables:
            which = "that match these options " if self._records else ""
            raise UserError(
                f"There are no records {which}in {', '.join(map(str, self._folders))}. "
                "`udg-bench run` writes them, but for smoke and demo runs only with --results."
            )
        for table in tables if self.problems else ():
            table.warnings = [f"Unreadable files left out: {', '.join(path.name for path in self.problems)}."]
            table.notes += table.warnings
        return tables


def _split(texts: Sequence[str], known: Collection[str] = ()) -> list[str]:
    """Split lists at the commas that are not part of a known name."""
    names = []
    for parts in (text.split(",") for text in texts):
        while parts:
            length = next((n for n in range(len(parts), 1, -1) if ",".join(parts[:n]).strip() in known), 1)
            names.append(",".join(parts[:length]).strip())
            del parts[:length]
    return list(dict.fromkeys(filter(None, names)))


def _parse_renames(assignments: Sequence[str], tables: Sequence[Table]) -> dict[str, str]:
    """Parse `old=new`, where either side may itself contain an equals sign."""
    known, found = {name for table in tables for row in table.rows for name in aliases(row)}, {}
    for text in assignments:
        cuts = [i for i, sign in enumerate(text) if sign == "="]
        if not cuts:
            raise UserError(f"--rename takes old=new, such as --rename dimae=DiMAE, not {text!r}.")
        cut = next((i for i in reversed(cuts) if text[:i].strip() in known), cuts[0])
        found[text[:cut].strip()] = text[cut + 1 :].strip()
    return found


def _check_known(what: str, names: Collection[str], known: Collection[str], offered: Collection[str] = ()) -> None:
    for name in names:
        if name not in known:
            raise unknown(what, name, dict.fromkeys(offered or known))


def _select_tables(tables: Sequence[Table], protocols: Sequence[str], choice: Choice) -> list[Table]:
    presets, evaluators = _split([choice.preset]), _split([choice.evaluator, *choice.evaluators])
    recorded = [panel.evaluator for table in tables for panel in table.panels]
    _check_known("protocol", protocols, [*(table.protocol for table in tables), *lookup.protocols()])
    _check_known("preset", presets, [*(table.preset for table in tables), *lookup.presets()])
    _check_known("evaluator", evaluators, [*recorded, *EVALUATORS, "retrieval"])
    return [t for t in tables if t.protocol in (protocols or [t.protocol]) and t.preset in (presets or [t.preset])]


def _is_selected(panel: Panel, choice: Choice) -> bool:
    def is_at(percents: Sequence[float]) -> bool:
        return any(math.isclose(100 * (panel.fraction or -1), percent) for percent in percents)

    if choice.evaluators and not is_at(choice.evaluators.get(panel.evaluator, ())):
        return False
    has_labels = is_at(choice.fractions) or panel.shots in choice.shots or not (choice.fractions or choice.shots)
    return has_labels and panel.evaluator in (_split([choice.evaluator]) or [panel.evaluator])


def _lay_out(tables: Sequence[Table], choice: Choice, folder: str) -> list[Table]:
    """Apply a layout. Ranks, marks and notes are computed afterward, from the rows that remain."""
    ids = [row.name for table in tables for row in table.rows]
    rows = {*built_in_recipes(), *(name for table in tables for row in table.rows for name in aliases(row))}
    columns = [column for table in tables for column in table.all_columns]
    wanted_rows, wanted_columns = _split(choice.rows, rows), _split(choice.columns, columns)
    _check_known("row", wanted_rows, rows, ids)
    _check_known("column", wanted_columns, columns)
    _check_known("row or column", choice.rename, {*rows, *columns}, [*ids, *columns])
    for table in tables:
        table.panels = [panel for panel in table.panels if _is_selected(panel, choice)]
        table.chosen_columns = [column for column in wanted_columns if column in table.all_columns]
        merge_imported_weights(table)
        if wanted_rows:
            _select_rows(table, wanted_rows, choice.rename, folder)
    tables = [table for table in tables if table.panels and (table.chosen_columns or not wanted_columns)]
    for number, table in enumerate(tables, 1):
        rank(table)
        _rename(table, choice.rename)
        sources = {group.source for panel in table.panels for group in panel.groups}
        table.notes = [*table_notes(table), *(note for note, of in table.published_notes.items() if of & sources)]
        table.caption, table.label = choice.caption, choice.label
        if choice.caption and len(tables) > 1:
            table.caption += f" ({table.title})"
        if choice.label and len(tables) > 1:
            table.label += f"-{number}"
    return tables


def merge_imported_weights(table: Table) -> None:
    """Merge groups that only score imported weights, with equal settings, so that encoders rank against each other."""

    def key(group: Group) -> Hashable:
        if all(row.results and row.plainest.is_imported_control for row in group.rows):
            return group.first.shared_but_encoder, group.first.conditions
        return id(group)

    def merged(groups: Sequence[Group]) -> Group:
        titles = [row.title for group in groups for row in group.rows]
        rows = [
            row if titles.count(row.title) == 1 else replace(row, title=f"{row.title} [{group.setup}]")
            for group in groups
            for row in group.rows
        ]
        changes = {k: v for group in groups for k, v in group.changes.items() if not k.startswith("backbone.")}
        return Group(rows, identity=key(groups[0]), changes=changes, compares_weights=True)

    for panel in table.panels if not table.is_ablation else ():
        measured = [own[0] if len(own) == 1 else merged(own) for own in grouped(panel.measured, key)]
        if len(measured) < len(panel.measured):
            panel.groups = [*describe_groups(measured), *(group for group in panel.groups if group.source)]


def _select_rows(table: Table, wanted: Sequence[str], rename: dict[str, str], folder: str) -> None:
    """Keep the wanted rows, in order. A published row also matches its method's id and a measured row's new name."""
    table.chosen_rows = True
    places = {name: place for place, name in enumerate(wanted)}
    printed = {rename[name]: place for name, place in places.items() if name in rename} | places

    def place(row: Row, group: Group) -> int:
        known = printed if group.source else places
        names = [*aliases(row), method_id(row.name)] if group.source else aliases(row)
        return min((known[name] for name in names if name in known), default=len(wanted))

    present = {name for row in table.rows for name in aliases(row)}
    never_run = [name for name in wanted if name in built_in_recipes() and name not in present]
    for panel in table.panels:
        for group in panel.groups:
            group.rows = [row for row in group.rows if place(row, group) < len(wanted)]
        panel.groups = [group for group in panel.groups if group.rows]
        if panel.measured and not table.is_ablation:
            describe_groups(panel.measured)  # a heading need not set its group apart from a group that is gone
            largest = max(panel.measured, key=lambda group: len(group.rows))
            largest.rows += [_placeholder(name, largest.rows[0], table, folder) for name in never_run]
        for group in panel.groups:
            group.rows.sort(key=lambda row: place(row, group))
        panel.groups.sort(key=lambda group: (bool(group.source), place(group.rows[0], group)))
    table.panels = [panel for panel in table.panels if panel.groups]


def _placeholder(method: str, neighbor: Row, table: Table, folder: str) -> Row:
    """Return an empty row, which keeps a paper's table in shape until the method has been run."""
    row = Row(method, "", "", {}, method, complete=False, title=built_in_recipes()[method].title)
    for run in [part for part in neighbor.parts.values() if part.complete] if table.mean_over else [neighbor]:
        targets = list(dict.fromkeys(result.target for result in run.results)) if table.mean_over else table.targets
        row.missing.append(MissingCells(run.results[0].record, targets, run.seeds, folder, True, method))
    return row


def _rename(table: Table, rename: dict[str, str]) -> None:
    table.column_names = {column: rename[column] for column in table.all_columns if column in rename}
    headings = list(map(table.heading, table.all_columns))
    for group in (group for panel in table.panels for group in panel.groups if rename):
        for position, row in enumerate(group.rows):
            new = next((rename[name] for name in aliases(row) if name in rename), None)
            if new:
                if row.is_upper_bound and "upper bound" not in new:  # it must say so under any name
                    new += f", {UPPER_BOUND}"
                group.rows[position] = replace(row, name=new, title=new)
        for names in ([row.name for row in group.rows], [row.title for row in group.rows], headings):
            twice = [name for name in rename.values() if names.count(name) > 1]
            if twice:
                raise UserError(f"Two rows or two columns of {table.title} would both be named {twice[0]!r}.")
