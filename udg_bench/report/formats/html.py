"""A self-contained HTML page. Python computes every number, sentence and command, and the scripts only draw them."""

import base64
import gzip
import hashlib
import json
import shlex
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from udg_bench.config import lookup
from udg_bench.config.schema import dotted
from udg_bench.data.datasets import DATASETS
from udg_bench.progress import join_names, one_line, value_text
from udg_bench.protocols.kinds import kind_of
from udg_bench.report.commands import domain_lists, obstacle, row_command
from udg_bench.report.formats import text
from udg_bench.report.layout import merge_imported_weights
from udg_bench.report.means import over_labels, usual_label_budgets
from udg_bench.report.names import built_in_recipes, group_overrides, method_id
from udg_bench.report.notes import row_notes, table_notes
from udg_bench.report.ranking import compute_headline, headline, rank
from udg_bench.report.row_identity import Result, grouped
from udg_bench.report.stats import number
from udg_bench.report.table import COMPUTE, GAIN, LABELS_AXIS, RANK, SIGNS, Group, Panel, Row, Table
from udg_bench.store.records import Record

Json = dict[str, Any]
_FOLDER = Path(__file__).parent / "page"
_SCRIPTS = ("view.js", "table.js", "charts.js", "details.js", "page.js")
_DEFAULT_PRESET = "small"  # what `run` uses without a GPU
# For each kind of protocol, the words after the dataset's name, and a description of the task.
_TASKS = {
    "cross-domain": (
        "across domains",
        "A method pretrains an image encoder on the unlabeled source domains. A classifier then trains on a fraction "
        "of their labels, and is scored on a target domain that neither has seen.",
    ),
    "in-domain": (
        "within domains",
        "A method pretrains an image encoder on all domains, without labels. For each domain, a classifier then "
        "trains on its labels and is scored on its held-out images.",
    ),
}


def render_html(tables: Sequence[Table]) -> str:
    page = _Page(sorted(tables, key=_prominence, reverse=True))  # the page opens on the first
    board = {"tables": page.tables(), "methods": page.methods, "signs": SIGNS, "missingNote": text.MISSING_NOTE}
    details = gzip.compress(json.dumps(page.details).encode(), mtime=0)  # most of the data, needed only on a click
    script = '"use strict";\n' + "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = Environment(
        loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined, keep_trailing_newline=True
    )
    return environment.get_template("page.html").render(
        board=Markup(json.dumps(board, separators=(",", ":")).replace("<", "\\u003c")),  # it cannot end its element
        details=base64.b64encode(details).decode(),
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup((_FOLDER / "page.css").read_text(encoding="utf-8")),
    )


def _ranked_runs(panel: Panel) -> int:
    return max((sum(len(row.seeds) for row in group.rows if row.rank) for group in panel.groups), default=0)


def _prominence(table: Table) -> tuple[int, ...]:
    if not table.measured_rows:
        return ()
    first = table.measured_rows[0].plainest.record
    is_main_task = not table.is_ablation, not first.synthetic, kind_of(first.kind).is_target_unseen
    return *is_main_task, table.preset == _DEFAULT_PRESET, max(map(_ranked_runs, table.panels))


def _view(table: Table, panels: Sequence[Panel]) -> tuple[Table, Panel]:
    """Return what one choice of evaluator and labels shows: a single panel, or the mean of several."""
    if len(panels) == 1:
        return table, panels[0]
    mean = over_labels(table, panels)
    merge_imported_weights(mean)
    rank(mean)
    return mean, mean.panels[0]


class _Page:
    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self._detail_ids: dict[Hashable, int] = {}
        self.details: list[Json] = []  # the records, settings and commands behind each row
        self.methods: list[Json] = [
            {"id": name, "title": recipe.title, "citation": recipe.citation, "url": recipe.url}
            for name, recipe in built_in_recipes().items()
        ]

    def tables(self) -> list[Json]:
        shown = list(map(self._table, self._tables))
        for twins in grouped(
            shown, lambda table: (table["task"], table["preset"])
        ):  # a layout may cut several from one
            for count, table in enumerate(twins[1:], 2):
                table["task"] += f", table {count}"
                table["taskTitle"] += f", table {count}"
        return shown

    def _table(self, table: Table) -> Json:
        choices = [] if table.chosen_columns else list(usual_label_budgets(table))
        choices += [[panel] for panel in table.panels if panel.measured]
        panels = [self._panel(table, own) for own in choices]
        measured = {panel.labels for panel in table.panels if panel.measured}
        for panel, *_ in grouped((p for p in table.panels if p.labels not in measured), lambda panel: panel.labels):
            panels.append(self._panel(table, [panel]) | {"evaluator": "published", "evaluatorTitle": "as published"})
        return {
            "task": one_line(table.task),
            "taskTitle": one_line(_task_title(table)),
            "preset": table.preset,
            "kind": "Published only" if not table.preset else "Ablations" if table.is_ablation else "Comparisons",
            "about": one_line(_about(table)),
            "caption": table.caption,
            "isAblation": table.is_ablation,
            "keepsOrder": table.chosen_rows or table.is_ablation,
            "rowHeading": one_line(table.row_heading),
            "notes": [one_line(note) for note in table.notes if note not in table.published_notes],
            "commands": list(map(one_line, table.commands)),
            "panels": panels,
        }

    def _panel(self, whole: Table, panels: Sequence[Panel]) -> Json:
        table, panel = _view(whole, panels)
        is_mean = table.mean_over == LABELS_AXIS
        unit = "%" if panels[0].fraction else "shots" if panels[0].shots else ""
        labels = one_line(", ".join(filter(None, [panel.labels, panel.subject_title])))
        columns = table.shown(panel)
        if not table.chosen_columns:  # the main score comes first, so that a phone shows it
            columns = [column for column in columns if column not in (*text.TEXT_COLUMNS, RANK)]
            columns.sort(key=lambda column: table.is_ablation or column not in (table.main, GAIN))
        groups = [group for group in text.shown_groups(table, panel) if not group.source]

        def is_variant(group: Group) -> bool:
            """Return whether it repeats the main group's encoder with another budget or tuning."""
            return group is not groups[0] and group.first.initialization == groups[0].first.initialization

        return {
            "labels": labels,
            "choice": f"mean over {'fractions' if unit == '%' else 'shots'}" if is_mean else labels,
            "evaluator": panel.evaluator,
            "evaluatorTitle": one_line(panel.evaluator_title),
            "amount": 100 * panel.fraction if panel.fraction else panel.shots,
            "unit": unit,
            "isRanked": _ranked_runs(panel) > 0,
            "main": table.main,
            "chance": table.chance.get(table.main),
            "headline": list(map(one_line, headline(table, panel))),
            "computeHeadline": one_line(compute_headline(table, panel)),
            "notes": list(map(one_line, [*table_notes(table), *whole.warnings])) if is_mean else None,
            "columns": [_column(table, column) for column in columns],
            "groups": [
                {
                    "heading": one_line(group.setup),
                    "isVariant": is_variant(group) and not table.chosen_rows,
                    "rows": [self._row(table, group, row, [*columns, table.main]) for row in group.rows],
                }
                for group in groups
            ],
            "published": self._published(whole, panels),
            "frozen": self._frozen(whole, panels),
        }

    def _row(self, table: Table, group: Group, row: Row, columns: Sequence[str], is_aside: bool = False) -> Json:
        """Return a measured row. A row from another preset `is_aside`, and loses its rank and marks."""
        method, title = row.method, row.title
        if row.results and not (is_aside or group.compares_weights):  # imported weights are picked one by one
            name = row.plainest.record.name
            method, title = name or method, name or row.plainest.method_title
        elif row.results:
            method = title
        cells = {column: _cell(row, column, with_mark=not is_aside) for column in columns}
        return {
            "name": text.row_label(row),
            "method": self._method(method, title),
            "isControl": row.is_control,
            "isReference": row.is_reference,
            "rank": None if is_aside else row.rank,
            "tflop": row.tflop and round(row.tflop, 6),
            "cells": [cell for cell in cells.values() if cell],
            "details": [
                self._detail_id(table, part, column)
                for column, part in (row.parts or {"": row}).items()
                if part.results
            ],
        }

    def _method(self, method: str, title: str) -> str:
        if all(known["id"] != one_line(method) for known in self.methods):
            self.methods.append({"id": one_line(method), "title": one_line(title)})
        return one_line(method)

    def _detail_id(self, table: Table, row: Row, part: str) -> tuple[str, int]:
        key = tuple(map(id, row.results))
        if key not in self._detail_ids:
            self._detail_ids[key] = len(self.details)
            self.details.append(_details(table, row))
        return part, self._detail_ids[key]

    def _published(self, whole: Table, panels: Sequence[Panel]) -> list[Json]:
        """Return the papers' groups for these labels, from any table of the protocol, this evaluator's first."""
        placed = [
            (table, panel, group)
            for table in self._tables
            for panel in table.panels
            for group in panel.groups
            if group.source and table.protocol == whole.protocol and panel.labels in [own.labels for own in panels]
        ]
        placed.sort(key=lambda place: place[1].evaluator != panels[0].evaluator)
        found = []
        for alike in grouped(
            placed if whole.is_as_published else [], lambda place: (place[2].source, place[1].evaluator)
        ):
            rows: dict[str, Json] = {}
            for table, panel, group in alike:
                for row in group.rows:
                    method = self._method(method_id(row.name), row.name)
                    setup = one_line(f"backbone {row.backbone}, init {row.init}")
                    shown = rows.setdefault(
                        row.name, {"name": text.row_label(row), "method": method, "setup": setup, "cells": []}
                    )
                    if len(panels) == 1:
                        shown["cells"] += [_cell(row, column) for column in (*row.cells, *text.TEXT_COLUMNS)]
                    elif (
                        table.main in row.cells
                    ):  # beside our mean, each printed main score goes under its label budget
                        shown["cells"].append([panel.amount, *_cell(row, table.main)[1:]])
            table, panel, group = alike[0]
            heading = one_line(f"Published, not measured here: {group.source}, {panel.evaluator_title}")
            notes = [one_line(note) for note, sources in table.published_notes.items() if group.source in sources]
            found.append({"heading": heading, "rows": [row for row in rows.values() if row["cells"]], "notes": notes})
        return found

    def _frozen(self, whole: Table, panels: Sequence[Panel]) -> Json | None:
        """Return the frozen weights that other presets scored with the same task, labels and evaluator."""
        if whole.is_ablation or whole.mean_over or whole.chosen_rows or panels[0].evaluator == "finetune":
            return None
        if all(row.is_control for row in whole.measured_rows):
            return None
        wanted = [(panel.labels, panel.evaluator) for panel in panels]
        controls = {row.plainest.initialization for row in whole.measured_rows if row.is_control}
        found: dict[str, tuple[Row, Json]] = {}
        for other in self._tables:
            same = [panel for panel in other.panels if (panel.labels, panel.evaluator) in wanted]
            if other.preset == whole.preset or other.task_identity != whole.task_identity or len(same) < len(wanted):
                continue
            table, panel = _view(other, same)
            for group in panel.measured:
                for row in group.rows:
                    if _is_plain_frozen(row) and row.title not in found and row.plainest.initialization not in controls:
                        found[row.title] = row, self._row(table, group, row, table.all_columns, is_aside=True)
        if not found:
            return None
        return {
            "heading": "For reference, not ranked: public weights, frozen",
            "rows": [shown for _, shown in found.values()],
            "notes": list(map(one_line, row_notes([row for row, _ in found.values()]))),
        }


def _is_plain_frozen(row: Row) -> bool:
    if not row.results or not row.complete:
        return False
    result = row.plainest
    is_changed = result.tuning or result.record.evaluation.steps or group_overrides([result])
    return result.is_imported_control and not is_changed


def _task_title(table: Table) -> str:
    """Return a title such as "PACS across domains". A user's own protocol keeps its name."""
    if table.mean_over or table.protocol not in lookup.protocols():
        return table.task
    protocol = lookup.protocol(table.protocol)
    variant = table.protocol.removeprefix(f"{protocol.dataset}-")
    if protocol.dataset == "folder" or variant == table.protocol:
        return table.task
    words = _TASKS[protocol.kind][0] if variant in ("cross", "in-domain") else variant.replace("-", ": ", 1)
    return f"{DATASETS[protocol.dataset].title} {words}{table.task.removeprefix(table.protocol)}"


def _about(table: Table) -> str:
    if not table.measured_rows:
        return "These numbers are copied from the papers that their headings name."
    first = table.measured_rows[0].plainest.record
    sentences = [_TASKS[first.kind][1]] if first.kind in _TASKS else []
    if table.is_ablation:
        sentences.append("This ablation varies one method's settings.")
    elif not table.mean_over:
        sentences.append(f"There are {first.n_classes} classes, and the targets are {join_names(table.targets, 8)}.")
    if table.protocol not in lookup.protocols() and not table.mean_over:
        sentences.append(str(first.protocol_definition.dump().get("description") or ""))
    if all(row.is_control for row in table.measured_rows):
        sentences.append("Nothing was pretrained under this preset.")
    return " ".join(sentences)


def _column(table: Table, name: str) -> Json:
    is_score = name in table.targets
    return {
        "name": name,
        "heading": one_line(table.heading(name)),
        "chance": None if table.is_ablation else table.chance.get(name),
        "isScore": is_score,  # shown even if empty
        "isOneTarget": is_score and not table.mean_over,
        "isMetric": name in table.metrics,
    }


def _round(value: float | None) -> float | None:
    """Round once, exactly as the other formats do."""
    return None if value is None else float(number(value))


def _cell(row: Row, column: str, with_mark: bool = True) -> list[Any]:
    """Return the values that `CELL` in view.js names, or nothing for a missing cell."""
    field = text.field(row, column)
    if field.text == text.MISSING or (column == COMPUTE and row.is_control):
        return []
    shown: list[Any] = [column, field.text, None if field.value is None else round(field.value, 2)]
    if field.cell and field.cell.by_seed:
        mark = "best" if field.bold else field.sign
        scores = {seed: _round(value) for seed, value in field.cell.by_seed.items()}
        shown += [mark if with_mark else "", scores, field.cell.interval and list(map(_round, field.cell.interval))]
    return shown


def _targets_option(targets: Sequence[str], record: Record) -> str:
    return one_line(shlex.join(word for names in domain_lists(targets, record) for word in ("--targets", names)))


def _details(table: Table, row: Row) -> Json:
    """Return what an opened cell shows: the settings, and the records with their commands."""
    first = row.results[0]
    sections = ["backbone", "labels", first.record.evaluator]
    if not row.is_control:
        sections = ["method", "optimizer", "budget", *sections]
    settings = dotted({name: first.record.settings.get(name, {}) for name in sections})
    columns = {
        id(record): column for column in table.targets if column in row.cells for record in row.cells[column].records
    }

    def run(result: Result) -> Json:
        record = result.record
        varied = {key: value for key, value in dotted(record.settings).items() if key in result.varied}
        varied |= record.tuning.chosen if record.tuning else {}
        return {
            "column": columns[id(record)] if table.is_ablation else record.target,
            "seed": record.seed,
            "command": "" if obstacle(record) else one_line(row_command(result)),  # precision may differ within a row
            "obstacle": obstacle(record),
            "targets": _targets_option([record.target], record),
            "counts": [record.correct, record.total, record.held_out_correct, record.held_out_total],
            "accuracies": [
                *map(
                    _round,
                    [record.accuracy, record.held_out_accuracy, record.source_val_accuracy, record.balanced_accuracy],
                )
            ],
            "draws": len(record.draws),
            "labels": record.n_labeled,
            "varied": ", ".join(f"{key}={value_text(value)}" for key, value in varied.items()),
            "id": record.id[:12],
        }

    results = sorted(row.results, key=lambda result: (result.seed, result.target))
    return {
        "settings": [[k, value_text(v)] for k, v in settings.items() if v is not None and k not in first.varied],
        "allTargets": _targets_option(list(dict.fromkeys(result.target for result in results)), first.record),
        "runs": list(map(run, results)),
    }
