"""The rows of the HTML page, each with the records and the command behind it."""

import shlex
from collections.abc import Sequence
from typing import Any

from udg_bench.config.schema import dotted
from udg_bench.progress import one_line, value_text
from udg_bench.report.commands import obstacle, row_command
from udg_bench.report.formats import lines
from udg_bench.report.reference import ID_LENGTH
from udg_bench.report.row_identity import CONTROLS
from udg_bench.report.stats import number
from udg_bench.report.table import COMPUTE, GAIN, RANK, SEEDS, Group, Panel, Row, Table
from udg_bench.report.titles import method_of, shipped_recipes
from udg_bench.store.records import Record

Json = dict[str, Any]


class Rows:
    def __init__(self) -> None:
        self.methods: dict[str, Json] = {}  # those of the rows so far, among which the reader picks

    def measured(self, table: Table, panel: Panel, group: Group, row: Row, with_setup: bool = False) -> Json:
        columns = dict.fromkeys([*panel_columns(table, panel), table.main])
        shown = self._row(table, row, [_cell(row, column) for column in columns], group.setup if with_setup else "")
        return shown | {"rank": row.rank, "setting": one_line(group.setting)}

    def unranked(self, table: Table, group: Group, row: Row) -> Json:
        """A row from another table, without the marks that it has there."""
        columns = [column for column in (*table.columns, SEEDS, COMPUTE) if column != GAIN]
        return self._row(table, row, [_cell(row, column, with_marks=False) for column in columns], group.setup)

    def published(self, row: Row) -> Json:
        method = method_of(row.name)
        self._add_method(method, row.name)
        return {
            "name": lines.name(row).text,
            "method": one_line(method),
            "setup": one_line(f"backbone {row.backbone}, init {row.init}"),
            "cells": [_cell(row, column) for column in (*row.cells, *lines.WORDS)],
        }

    def _row(self, table: Table, row: Row, cells: Sequence[list[Any]], setup: str) -> Json:
        method = row.method
        if row.results:
            method = row.plainest.record.name or method
            self._add_method(method, row.plainest.record.name or row.plainest.method_title)
        elif method:
            self._add_method(method, row.title)
        parts = row.parts or {"": row}
        return {
            "name": lines.name(row).text,
            "method": one_line(method),
            "setup": one_line(setup),
            "cells": list(filter(None, cells)),
            "tflop": row.tflop,
            "compute": lines.field(row, COMPUTE).text,
            "isReference": row.is_reference,
            "origins": [[column, _origin(table, part)] for column, part in parts.items() if part.results],
        }

    def _add_method(self, method: str, title: str) -> None:
        recipe = shipped_recipes().get(method)
        facts = {"title": recipe.title, "citation": recipe.citation, "url": recipe.url} if recipe else {}
        self.methods.setdefault(one_line(method), facts or {"title": one_line(title)})


def panel_columns(table: Table, panel: Panel) -> list[str]:
    """The answer comes first, so that a phone shows it. Headings say what groups share."""
    if table.chosen_columns:
        return table.shown(panel)
    first = [] if table.is_ablation else [table.main, GAIN]
    shown = [column for column in table.shown(panel) if column not in (*lines.WORDS, RANK)]
    return [*(c for c in first if c in shown), *(c for c in shown if c not in first)]


def _origin(table: Table, row: Row) -> Json:
    first = row.results[0]
    unused = ("method", "optimizer", "budget") if row.method in CONTROLS else ()
    sections = ("method", "optimizer", "backbone", "budget", "labels", first.record.evaluator)
    values = dotted({name: first.record.settings.get(name, {}) for name in sections if name not in unused})
    searched = first.searched | (first.varied if table.is_ablation else set())
    pairs = [[key, value_text(value)] for key, value in values.items() if value is not None and key not in searched]
    columns = {result.record.id: result.target for result in row.results}
    if table.is_ablation:
        columns = {record.id: column for column, cell in row.cells.items() for record in cell.records}
    results = sorted(row.results, key=lambda result: (result.seed, columns[result.record.id]))
    return {
        "settings": pairs,
        "obstacle": obstacle(first.record),
        "command": "" if obstacle(first.record) else one_line(row_command(first)),
        "targets": targets_option(list(dict.fromkeys(result.target for result in results))),
        "runs": [_run(result.record, columns[result.record.id], searched) for result in results],
    }


def targets_option(names: Sequence[str]) -> str:
    """A name that holds a comma needs an option of its own."""
    lists = names if any("," in name for name in names) else [",".join(names)]
    return one_line(shlex.join(word for text in lists for word in ("--targets", text)))


def _cell(row: Row, column: str, with_marks: bool = True) -> list[Any]:
    """In the order of `CELL` in view.js. A hole is empty."""
    field = lines.field(row, column)
    if field.text == lines.HOLE:
        return []
    value = None if field.value is None else round(field.value, 2)
    cell = field.cell
    if not cell or not cell.by_seed:
        return [column, field.text, value]
    mark = "best" if field.bold else field.sign
    seeds = sorted(cell.by_seed)
    scores = [_as_shown(cell.by_seed[seed]) for seed in seeds]
    shown: list[Any] = [column, field.text, value, mark if with_marks else "", seeds, scores]
    if cell.interval:
        shown += [list(map(_as_shown, cell.interval)), int(cell.estimate.images is not None)]
    return shown


def _run(record: Record, column: str, searched: set[str]) -> list[Any]:
    """In the order of `RUN` in details.js."""
    own = {key: value for key, value in dotted(record.settings).items() if key in searched} if searched else {}
    own |= record.tuning.chosen if record.tuning else {}
    means = [len(record.draws), _as_shown(record.accuracy), _as_shown(record.held_out_accuracy)]
    return [
        *(column, record.seed, record.correct, record.total, record.held_out_correct, record.held_out_total),
        *(_as_shown(record.balanced_accuracy), _as_shown(record.source_val_accuracy), record.n_labeled),
        record.id[:ID_LENGTH],
        ", ".join(f"{key}={value_text(value)}" for key, value in own.items()),
        *(means if len(record.draws) > 1 else []),
    ]


def _as_shown(value: float | None) -> float | None:
    """Rounded once, and as in every other format."""
    return None if value is None else float(number(value))
