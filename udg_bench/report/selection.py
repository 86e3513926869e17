"""An author's choice of tables, rows, columns and names: from the command line, or from a layout file."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import Percent
from udg_bench.config.schema import Count, build, read_recipe
from udg_bench.errors import UserError, unknown
from udg_bench.progress import UPPER_BOUND
from udg_bench.report.commands import is_shipped, weights_file
from udg_bench.report.holes import Hole
from udg_bench.report.notes import table_notes
from udg_bench.report.ranking import rank
from udg_bench.report.reference import REFERENCE
from udg_bench.report.row_names import described
from udg_bench.report.table import EVALUATORS, Group, Panel, Row, Table
from udg_bench.report.titles import method_of, shipped_recipes


@dataclass(frozen=True)
class Choice:
    """Each field is the option of that name. Lists may also be given with commas."""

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
        idle = [name for name, fractions in self.evaluators.items() if not fractions]
        if idle:
            raise UserError(f"evaluators.{idle[0]} lists no fraction.")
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


def aliases(row: Row) -> list[str]:
    """The names that a user may call a row by, the most exact first."""
    name, setups = row.name.removesuffix(REFERENCE), [row.backbone, row.init, *filter(None, [weights_file(row.init)])]
    setups.append(f"{row.backbone}@{row.init}")
    bare = setups if row.name == "no-pretrain" else []
    reference = [name + REFERENCE] if row.is_reference else []
    short = [*row.short_names, *(f"{short}@{setup}" for short in row.short_names for setup in setups)]
    return [row.name, *(f"{row.name}@{setup}" for setup in setups), *bare, *reference, *short]


def _split(texts: Sequence[str], known: Collection[str]) -> list[str]:
    """At the commas that are not part of a known name."""
    names = []
    for parts in (text.split(",") for text in texts):
        while parts:
            length = next((n for n in range(len(parts), 1, -1) if ",".join(parts[:n]).strip() in known), 1)
            names.append(",".join(parts[:length]).strip())
            del parts[:length]
    return list(dict.fromkeys(filter(None, names)))


def renames(assignments: Sequence[str], tables: Sequence[Table]) -> dict[str, str]:
    """Each is `old=new`, and either side may hold an equals sign."""
    known, found = {name for t in tables for row in t.rows for name in aliases(row)}, {}
    for text in assignments:
        cuts = [i for i, sign in enumerate(text) if sign == "="]
        if not cuts:
            raise UserError(f"--rename takes old=new, such as --rename dimae=DiMAE, not {text!r}.")
        cut = next((i for i in reversed(cuts) if text[:i].strip() in known), cuts[0])
        found[text[:cut].strip()] = text[cut + 1 :].strip()
    return found


def protocol_names(choice: Choice) -> list[str]:
    names = _split([choice.protocol, *choice.average], ())
    return list(dict.fromkeys(Path(name).stem if name.endswith(".toml") else name for name in names))


def choose_tables(tables: Sequence[Table], choice: Choice) -> list[Table]:
    protocols, presets = protocol_names(choice), _split([choice.preset], ())
    evaluators = [panel.evaluator for table in tables for panel in table.panels]
    wanted = [*_split([choice.evaluator], ()), *choice.evaluators]
    checks: list[tuple[str, list[str], list[str], Callable[[], Iterator[str]]]] = [
        ("protocol", protocols, [table.protocol for table in tables], lambda: iter(lookup.protocols())),
        ("preset", presets, [table.preset for table in tables], lambda: iter(lookup.presets())),
        ("evaluator", wanted, evaluators, lambda: iter([*EVALUATORS, "retrieval"])),
    ]
    for what, names, recorded, shipped in checks:
        strange = [name for name in names if name not in recorded and name not in shipped()]
        if strange:
            raise unknown(what, strange[0], dict.fromkeys([*recorded, *shipped()]))
    return [t for t in tables if t.protocol in (protocols or [t.protocol]) and t.preset in (presets or [t.preset])]


def _is_at(panel: Panel, percents: Sequence[float]) -> bool:
    return any(math.isclose(100 * (panel.fraction or -1), percent) for percent in percents)


def _is_chosen(panel: Panel, choice: Choice) -> bool:
    if choice.evaluators and not _is_at(panel, choice.evaluators.get(panel.evaluator, ())):
        return False
    labels = _is_at(panel, choice.fractions) or panel.shots in choice.shots or not (choice.fractions or choice.shots)
    return labels and panel.evaluator in (_split([choice.evaluator], ()) or [panel.evaluator])


def lay_out(tables: Sequence[Table], choice: Choice, results: str = "") -> list[Table]:
    """The finished tables. Ranks, bold and notes are those of the rows that stay."""
    rows = dict.fromkeys(name for table in tables for row in table.rows for name in aliases(row))
    names = dict.fromkeys(row.name for table in tables for row in table.rows)
    columns = dict.fromkeys(column for table in tables for column in table.every_column)
    wanted_rows, wanted_columns = _split(choice.rows, rows), _split(choice.columns, columns)
    for what, wanted, known, offered in (
        ("row", wanted_rows, rows, names),
        ("column", wanted_columns, columns, columns),
        ("row or column", list(choice.rename), rows | columns, names | columns),
    ):
        strange = [n for n in wanted if n not in known and (what == "column" or not is_shipped(n))]
        if strange:
            raise unknown(what, strange[0], offered)
    for table in tables:
        table.panels = [panel for panel in table.panels if _is_chosen(panel, choice)]
        table.chosen_columns = [column for column in wanted_columns if column in table.every_column]
        if wanted_rows:
            _choose_rows(table, wanted_rows, choice.rename, results)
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


def _choose_rows(table: Table, wanted: Sequence[str], rename: dict[str, str], results: str) -> None:
    """A published row is also chosen by its method's id, and by the name that a measured one is given."""
    table.chosen_rows = True
    places = {name: place for place, name in enumerate(wanted)}
    printed = {rename[name]: place for name, place in places.items() if name in rename} | places

    def place(row: Row, group: Group) -> int:
        known = printed if group.source else places
        names = [*aliases(row), method_of(row.name)] if group.source else aliases(row)
        return min((known[name] for name in names if name in known), default=len(wanted))

    never_run = [name for name in wanted if is_shipped(name) and not any(name in aliases(row) for row in table.rows)]
    for panel in table.panels:
        for group in panel.groups:
            group.rows = [row for row in group.rows if place(row, group) < len(wanted)]
        panel.groups = [group for group in panel.groups if group.rows]
        if panel.measured and not table.is_ablation:
            described(panel.measured)  # anew, since a heading need not set its group apart from one that is gone
            largest = max(panel.measured, key=lambda group: len(group.rows))
            largest.rows += [_not_run(name, largest.rows[0], table, results) for name in never_run]
        for group in panel.groups:
            group.rows.sort(key=lambda row: place(row, group))
        panel.groups.sort(key=lambda group: (bool(group.source), place(group.rows[0], group)))
    table.panels = [panel for panel in table.panels if panel.groups]


def _not_run(method: str, beside: Row, table: Table, results: str) -> Row:
    """An empty row keeps a paper's table in shape until its runs are done."""
    row = Row(method, "", "", {}, method, complete=False, title=shipped_recipes()[method].title)
    runs = [part for part in beside.parts.values() if part.complete] if table.mean_over else [beside]
    for run in runs:
        targets = list(dict.fromkeys(result.target for result in run.results)) if table.mean_over else table.targets
        row.holes.append(Hole(run.results[0], targets, run.seeds, results, missing=True, method=method))
    return row


def _renamed(row: Row, name: str) -> Row:
    """A row that was tuned on the target says so under any name."""
    if row.is_upper_bound and "upper bound" not in name:
        name += f", {UPPER_BOUND}"
    return replace(row, name=name, title=name)


def _rename(table: Table, rename: dict[str, str]) -> None:
    table.column_names = {column: rename[column] for column in table.every_column if column in rename}
    for panel in table.panels if rename else ():
        for group in panel.groups:
            for position, row in enumerate(group.rows):
                new = [rename[name] for name in aliases(row) if name in rename]
                if new:
                    group.rows[position] = _renamed(row, new[0])
            headings = list(map(table.heading, table.every_column))
            for names in ([row.name for row in group.rows], [row.title for row in group.rows], headings):
                twice = [name for name in rename.values() if names.count(name) > 1]
                if twice:
                    raise UserError(f"Two rows or two columns of {table.title} would both be named {twice[0]!r}.")
