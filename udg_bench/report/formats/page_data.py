"""What the HTML page shows, as plain values. Every number, verdict and command is worked out before the page runs."""

from collections.abc import Sequence
from typing import NamedTuple

from udg_bench.progress import one_line
from udg_bench.protocols.kinds import kind_of
from udg_bench.report.formats import lines, page_words
from udg_bench.report.formats.page_rows import Json, Rows, panel_columns, targets_option
from udg_bench.report.headline import headline
from udg_bench.report.means import over_labels, usual_amounts
from udg_bench.report.notes import is_only_controls, row_notes, table_notes
from udg_bench.report.ranking import rank
from udg_bench.report.row_identity import grouped
from udg_bench.report.row_names import group_overrides
from udg_bench.report.stats import number
from udg_bench.report.table import GAIN, LABELS, MEAN, OVERALL, SOURCE_VAL, Group, Panel, Row, Table, TableCell

_MEAN_CHOICE = "mean over the amounts"


class _View(NamedTuple):
    """What one choice of evaluator and labels shows: a panel of `whole`, or the mean of several."""

    whole: Table
    panels: Sequence[Panel]
    table: Table
    panel: Panel

    @staticmethod
    def of(whole: Table, panels: Sequence[Panel]) -> "_View":
        if len(panels) == 1:
            return _View(whole, panels, whole, panels[0])
        mean = over_labels(whole, panels)
        return _View(whole, panels, mean, mean.panels[0])

    @property
    def is_mean(self) -> bool:
        return self.table.mean_over == LABELS


def page_data(tables: Sequence[Table]) -> Json:
    """Tables come in the order of their interest, and so the page opens on the main comparison."""
    page = _Page(sorted(tables, key=_interest, reverse=True))
    shown = [page.table(table) for table in page.tables]
    for alike in grouped(shown, lambda table: (table["task"], table["preset"])):  # a layout may cut several from one
        for count, table in enumerate(alike[1:], 2):
            table["task"] += f", table {count}"
            table["taskTitle"] += f", table {count}"
    return {
        "tables": shown,
        "methods": [[method, facts] for method, facts in page.rows.methods.items()],
        "holesNote": lines.HOLES_NOTE,
    }


def _contest(panel: Panel) -> int:
    """The most seeds that the ranked rows of one group have in all."""
    return max((sum(len(row.seeds) for row in group.rows if row.rank) for group in panel.groups), default=0)


def _interest(table: Table) -> tuple[bool, bool, bool, bool, int]:
    first = next((row.results[0].record for row in table.rows if row.results), None)
    is_real = first is not None and not first.synthetic
    is_cross = first is not None and kind_of(first.kind).IS_TARGET_UNSEEN
    return first is not None, not table.is_ablation, is_real, is_cross, max(map(_contest, table.panels))


class _Page:
    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        self.rows = Rows()

    def table(self, table: Table) -> Json:
        views = [_View.of(table, panels) for panels in usual_amounts(table) if not table.chosen_columns]
        for view in views:
            rank(view.table)
        views += [_View.of(table, [panel]) for panel in table.panels if panel.measured]
        panels = list(map(self._panel, views))
        amounts = [view.panel.labels for view in views]
        for panel in table.panels:  # labels that only papers have used
            if panel.labels not in amounts:
                amounts.append(panel.labels)
                panels.append(self._panel(_View.of(table, [panel])) | {"evaluator": "published", "how": "as published"})
        return {
            "task": one_line(table.task),
            "taskTitle": page_words.task_title(table),
            "preset": table.preset,
            "presetTitle": page_words.preset_title(table),
            "kind": page_words.kind(table),
            "about": page_words.about(table),
            "caption": table.caption,
            "isAblation": table.is_ablation,
            "keepsOrder": table.chosen_rows or table.is_ablation,
            "rowHeading": one_line(table.row_heading),
            "notes": [one_line(note) for note in table.notes if note not in table.published_notes],
            "commands": list(map(one_line, table.commands)),
            "panels": panels,
        }

    def _panel(self, view: _View) -> Json:
        table, panel = view.table, view.panel
        labels = choice = one_line(", ".join(filter(None, [panel.labels, panel.subject_title])))
        cells = [cell for group in panel.measured for row in group.rows for cell in row.cells.values()]
        unit = ""
        if view.panels[0].fraction:
            unit = "%"
        elif view.panels[0].shots:
            unit = "shots"
        if view.is_mean:
            choice = _MEAN_CHOICE if unit == "%" else f"{_MEAN_CHOICE} of shots"
        return {
            "labels": labels,
            "choice": choice,
            "evaluator": panel.evaluator,
            "how": one_line(panel.how),
            "isMean": view.is_mean,
            "amount": 100 * panel.fraction if panel.fraction else panel.shots,
            "unit": unit,
            "contest": _contest(panel),
            "isTested": any(cell.tied is not None for cell in cells),
            "main": table.main,
            "chance": table.chance.get(table.main),
            "headline": [one_line(sentence) for sentence in headline(table, panel) if sentence],
            "notes": _mean_notes(view) if view.is_mean else None,
            "columns": [_column(table, name) for name in panel_columns(table, panel)],
            "groups": self._measured(table, panel),
            "published": self._published(view),
            "frozen": self._frozen(view),
        }

    def _measured(self, table: Table, panel: Panel) -> list[Json]:
        """Rows that are each alone in their group form one list, in which they can be sorted."""
        groups = panel.measured if table.chosen_rows else sorted(panel.measured, key=lambda group: group.overrides)
        alone = [group for group in groups if len(group.rows) == 1]
        if len(alone) < 2 or table.is_ablation or table.chosen_rows:
            alone = []
        found = []
        for group in groups:
            if len(group.rows) > 1 or not alone:
                rows = [self.rows.measured(table, panel, group, row) for row in group.rows]
                found.append({"heading": one_line(group.setup), "rows": rows})
        if alone:
            rows = [self.rows.measured(table, panel, group, group.rows[0], with_setup=True) for group in alone]
            found.append({"heading": "Not ranked: each row has a setup of its own", "rows": rows})
        return found

    def _published(self, view: _View) -> list[Json]:
        """The papers' groups for these labels, wherever the protocol holds them. Those of this evaluator go first."""
        if not view.whole.is_as_published:
            return []
        amounts = [panel.labels for panel in view.panels]
        placed = [
            (table, panel, group)
            for table in self.tables
            for panel in table.panels
            for group in panel.groups
            if group.source and table.protocol == view.whole.protocol and panel.labels in amounts
        ]
        placed.sort(key=lambda place: place[1].evaluator != view.panel.evaluator)
        found = []
        for alike in grouped(placed, lambda place: (place[2].source, place[1].evaluator)):
            table, panel, group = alike[0]
            rows = _by_amount(alike) if view.is_mean else group.rows
            notes = [note for note, sources in table.published_notes.items() if group.source in sources]
            aside = {
                "heading": one_line(f"Published, not measured here: {group.source}, {panel.how}"),
                "rows": [self.rows.published(row) for row in rows],
                "notes": list(map(one_line, [*notes, page_words.OTHER_SETUPS])),
            }
            found.append(aside)
        return found

    def _frozen(self, view: _View) -> Json | None:
        """The frozen weights that other presets scored on the same task, labels and evaluator."""
        whole = view.whole
        if whole.is_ablation or whole.mean_over or whole.chosen_rows or is_only_controls(whole):
            return None
        wanted = [(panel.labels, panel.evaluator) for panel in view.panels]
        found: dict[tuple[str, str], tuple[Row, Json]] = {}
        for other in self.tables:
            panels = [panel for panel in other.panels if (panel.labels, panel.evaluator) in wanted]
            if other.preset == whole.preset or other.task_identity != whole.task_identity or len(panels) < len(wanted):
                continue
            there = _View.of(other, panels)
            for group in there.panel.measured:
                for row in filter(_is_plainly_frozen, group.rows):
                    found.setdefault((row.title, group.setup), (row, self.rows.unranked(there.table, group, row)))
        if not found:
            return None
        rows = [row for row, _ in found.values()]
        best = max(rows, key=lambda row: row.cells[view.table.main].value)
        score = number(best.cells[view.table.main].value)
        return {
            "heading": "For reference, not ranked: frozen weights that were trained elsewhere, each in its own setup",
            "rows": [shown for _, shown in found.values()],
            "notes": list(map(one_line, row_notes(rows))),
            "sentence": one_line(f"For reference, the best frozen weights score {score}%: {lines.name(best).text}."),
        }


def _is_plainly_frozen(row: Row) -> bool:
    if not row.results or not row.complete:
        return False
    result = row.plainest
    return result.is_imported_control and result.is_frozen and not result.tuning and not group_overrides([result])


def _by_amount(placed: Sequence[tuple[Table, Panel, Group]]) -> list[Row]:
    """A paper's rows with its printed main score for each amount of labels. They get no mean of ours."""
    cells: dict[str, dict[str, TableCell]] = {}
    rows: dict[str, Row] = {}
    for table, panel, group in placed:
        for row in group.rows:
            if table.main in row.cells:
                rows[row.name] = row
                cells.setdefault(row.name, {})[panel.amount] = row.cells[table.main]
    return [Row(row.name, row.backbone, row.init, cells[row.name], row.method) for row in rows.values()]


def _mean_notes(view: _View) -> list[str]:
    return list(map(one_line, [*table_notes(view.table), *view.whole.warnings]))


def _counts(table: Table, name: str) -> str:
    """Which numbers of a record stand behind a column: a key of `COUNTS` in details.js."""
    if name in (*table.targets, table.main, OVERALL, MEAN):
        return "target"
    if name.endswith(", test split"):
        return "heldOut"
    return {SOURCE_VAL: "source", GAIN: "gain"}.get(name, "")


def _column(table: Table, name: str) -> Json:
    is_of_one_target = name in table.targets and not table.mean_over
    return {
        "name": name,
        "heading": one_line(table.heading(name)),
        "meaning": page_words.meaning(table, name),
        "chance": None if table.is_ablation else table.chance.get(name),
        "counts": _counts(table, name),
        "isScore": name in table.targets,  # it is shown even where it is empty
        "isOfOneTarget": is_of_one_target,
        "targets": targets_option([name]) if is_of_one_target and not table.is_ablation else "",
    }
