"""Charts of leaderboard tables, one column of a paper wide. They plot the tables' own values and 95% intervals."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from udg_bench.errors import UserError, listing
from udg_bench.report.figures import CHARACTER_WIDTH, add_legend, canvas, series_style, wrap
from udg_bench.report.formats.text import shown_groups
from udg_bench.report.notes import MIXED_CODE, RECONSTRUCTED, SAW_TARGET
from udg_bench.report.row_identity import grouped
from udg_bench.report.table import GAIN, Group, Panel, Row, Table, TableCell

COLUMN_WIDTH = 3.25  # inches, like the other sizes
_NAME_WIDTH, _LINE_HEIGHT = 1.4, 0.125  # for the names beside a compute panel
_MAX_PANELS = 6
_MARKS = {RECONSTRUCTED: "Reconstructed.", MIXED_CODE: "Mixed code versions.", SAW_TARGET: "Trained on target images."}
_CONTROL_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--"}
_DEFAULT_RING: dict[str, Any] = {"marker": "o", "markersize": 9, "fillstyle": "none", "color": "0.3", "linestyle": ""}


class Point(NamedTuple):
    x: float
    cell: TableCell


@dataclass
class Chart:
    """The contents of one panel."""

    table_title: str
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[Point]] = field(default_factory=dict)
    ticks: dict[float, str] = field(default_factory=dict)
    controls: set[str] = field(default_factory=set)  # the series that do not pretrain
    omitted: list[str] = field(default_factory=list)  # the rows that lack a point
    baseline: float | None = None  # the control's value, drawn as a horizontal line
    joined: bool = True  # whether a line connects the points of a series


class SeriesNames:
    """Names a table's rows. A figure has no group headings, so a name includes what its heading would say."""

    def __init__(self, table: Table) -> None:
        # A heading says only what differs within its panel, so a row is named by its most detailed one.
        groups = sorted((g for panel in table.panels for g in panel.measured), key=lambda group: len(group.setting))
        rows = {self._key(group, row): (group, row) for group in groups for row in group.rows}
        self._table = table
        # The most common setting is stated once, in the title.
        usual = Counter(group.setting for group, _ in rows.values()).most_common(1)[0][0]
        self.table_title = f"{table.title}, {usual}" if usual else table.title
        if usual and any(group.setting != usual for group, _ in rows.values()):
            self.table_title += " unless stated"
        backbones = {(row.backbone, row.init) for _, row in rows.values() if row.results}
        titles = Counter((row.title, group.setting) for group, row in rows.values())
        self._names = {}
        for key, (group, row) in rows.items():
            heading = "" if group.setting == usual else group.setting or ("" if row.is_control else "default settings")
            # The title of a control already names its backbone.
            if titles[row.title, group.setting] > 1 or (len(backbones) > 1 and not row.is_control):
                heading = group.setup
            self._names[key] = f"{row.title} {row.marks}".strip() + (f" ({heading})" if heading else "")
        for twins in grouped(self._names, self._names.get):
            for number, key in enumerate(twins[1:], 2):
                self._names[key] += f" #{number}"

    @staticmethod
    def _key(group: Group, row: Row) -> Hashable:
        return group.identity, row.name, row.backbone, row.init

    def rows(self, panel: Panel) -> list[tuple[str, Row]]:
        groups = (group for group in shown_groups(self._table, panel) if not group.source)
        return [(self._names[self._key(group, row)], row) for group in groups for row in group.rows]


def label_charts(table: Table) -> Iterator[Chart]:
    """Accuracy against the amount of labels. Scores from different evaluators never share a line."""
    names = SeriesNames(table)
    panels = [panel for panel in table.panels if panel.fraction or panel.shots]
    for column in table.chosen_columns or [table.main]:
        if column not in table.columns or column in (GAIN, *table.metrics):
            raise UserError(f"plot labels draws accuracies, and the column {column} holds none.")
        for alike in grouped(panels, lambda panel: (panel.evaluator, bool(panel.shots))):
            x_label = "Labels per class and source domain" if alike[0].shots else "Label fraction (%)"
            chart = Chart(names.table_title, alike[0].evaluator_title, x_label, f"{table.heading(column)} accuracy (%)")
            for panel in alike:
                x = panel.shots or 100 * (panel.fraction or 0)
                for name, row in names.rows(panel):
                    if column not in row.cells:
                        chart.omitted.append(name)
                        continue
                    chart.series.setdefault(name, []).append(Point(x, row.cells[column]))
                    chart.ticks[x] = f"{x:g}"
                    if row.is_control:
                        chart.controls.add(name)
            yield chart


def compute_charts(table: Table) -> Iterator[Chart]:
    """Gain over the control against the compute of one pretraining."""
    names = SeriesNames(table)
    for panel in table.panels:
        chart = Chart(names.table_title, panel.title, "Pretraining compute (TFLOP)", "Gain (points)", baseline=0)
        for name, row in names.rows(panel):
            if row.tflop and GAIN in row.cells:
                chart.series[name] = [Point(row.tflop, row.cells[GAIN])]
            elif not row.is_control:
                chart.omitted.append(name)
        yield chart


def ablation_charts(table: Table) -> Iterator[Chart]:
    """Accuracy against the varied setting. In a two-way grid, each column is a series."""
    columns = [column for column in table.chosen_columns or table.columns if column in table.columns]
    for panel in table.panels:
        for group in panel.measured:
            grid = next(result for row in group.rows for result in row.results).record.protocol_definition.ablation
            assert grid
            varied = grid["rows"] or grid["columns"]
            title = ", ".join(filter(None, [panel.title, group.setting if table.setup else group.setup]))
            chart = Chart(table.title, title, varied["title"] or varied["key"], "Accuracy (%)")
            chart.joined = all(type(value) in (int, float) for value in varied["values"])
            chart.baseline = group.control.value if group.control else None
            for i, row in enumerate(group.rows):
                for j, column in enumerate(columns):
                    x, tick = (i, row.title) if grid["rows"] else (j, table.heading(column))
                    name = table.heading(column) if grid["rows"] and grid["columns"] else ""
                    chart.ticks[x] = tick
                    if column in row.cells:
                        chart.series.setdefault(name, []).append(Point(x, row.cells[column]))
            yield chart


# For each kind of figure, its charts and what a row needs to appear in them.
_KINDS = {
    "labels": (label_charts, "a score for every target and seed, at a label fraction or a number of shots"),
    "compute": (compute_charts, "counted compute, and no-pretrain scores for the same targets and seeds"),
    "ablation": (ablation_charts, "a score"),
}


def make_charts(kind: str, tables: Sequence[Table], first_only: bool = False) -> list[Chart]:
    """Return the panels of a figure. With `first_only`, each table gets one panel."""
    tables = [table for table in tables if table.is_ablation == (kind == "ablation")]
    if not tables:
        problem = "are not from an ablation" if kind == "ablation" else "are from an ablation. Use plot ablation"
        raise UserError(f"The records that match these options {problem}.")
    choices = list(dict.fromkeys(f"--protocol {table.protocol} --preset {table.preset}" for table in tables))
    if len(choices) > 1:
        raise UserError(f"A figure shows one protocol and preset. Choose one of:{listing(choices)}")
    charts_of, requirement = _KINDS[kind]
    charts = []
    for table in tables:
        drawable = [chart for chart in charts_of(table) if chart.series]
        charts += drawable[:1] if first_only else drawable
    if not charts:
        raise UserError(f"There is nothing to draw. For plot {kind}, a row needs {requirement}.")
    if len(charts) > _MAX_PANELS:
        raise UserError(f"A figure has room for {_MAX_PANELS} panels, not {len(charts)}. Narrow the filters.")
    return charts


def draw(kind: str, charts: Sequence[Chart], out: Path) -> None:
    """Draw charts one above the other, with a shared legend."""
    names = list(dict.fromkeys(name for chart in charts for name in chart.series))
    styles = {name: series_style(index) for index, name in enumerate(names)}
    for chart in charts:
        if len(chart.controls) == 1:  # several frozen encoders are being compared, and need their colors
            styles[min(chart.controls)] |= _CONTROL_STYLE
    one_table = len({chart.table_title for chart in charts}) == 1
    lines = [sum(_name_lines(chart.series)) if kind == "compute" else 0.7 * len(chart.series) for chart in charts]
    heights = [max(1.7, _LINE_HEIGHT * count) for count in lines]

    handles: dict[str, Any] = {}
    with canvas(COLUMN_WIDTH, sum(heights), charts[0].table_title if one_table else "", out, dpi=300) as figure:
        grid = figure.subplots(len(charts), squeeze=False, height_ratios=heights)
        for axes, chart in zip(grid[:, 0], charts, strict=True):
            axes.set_title(chart.title if one_table else f"{chart.table_title}\n{chart.title}")
            axes.set(xlabel=wrap(chart.x_label, 2.5), ylabel=wrap(chart.y_label, 1.8))
            axes.spines[["top", "right"]].set_visible(False)
            _draw_series(axes, chart, kind, styles)
            if kind == "compute":
                _name_points(axes, chart, styles)
            else:
                line: dict[str, Any] = {} if chart.joined else {"linestyle": ""}
                handles |= {name: Line2D([], [], **styles[name] | line) for name in chart.series if name}
            if chart.baseline is not None:
                handles["No pretraining"] = axes.axhline(chart.baseline, **_CONTROL_STYLE)
            (_category_axis if kind == "ablation" else _log_axis)(axes, chart.ticks)

        cells = [cell for chart in charts for points in chart.series.values() for _, cell in points]
        if any(cell.is_default for cell in cells):
            handles["Default setting"] = Line2D([], [], **_DEFAULT_RING)
        notes = ["Bars: 95% intervals."] if any(cell.interval for cell in cells) else []
        if any(len(cell.by_seed) == 1 for cell in cells):
            notes.append("Hollow markers: one seed.")
        notes += [f"{mark}{note}" for mark, note in _MARKS.items() if any(mark in name for name in names)]
        add_legend(figure, handles, " ".join(notes))


def _draw_series(axes: Axes, chart: Chart, kind: str, styles: dict[str, dict[str, Any]]) -> None:
    # Series with the same x values are shifted a little, so that their intervals do not cover each other.
    spread = 0 if kind == "compute" else min(0.025 * (len(chart.series) - 1), 0.12)
    shifts = np.linspace(-spread, spread, len(chart.series))
    for (name, points), shift in zip(chart.series.items(), shifts, strict=True):
        style = styles[name]
        xs = [x + 2 * shift if kind == "ablation" else x * math.exp(shift) for x, _ in points]
        if chart.joined:
            axes.plot(xs, [cell.value for _, cell in points], **style, markevery=[])
        for x, (_, cell) in zip(xs, points, strict=True):
            fill = "white" if len(cell.by_seed) == 1 else style["color"]
            axes.plot(x, cell.value, **style, markerfacecolor=fill, markeredgewidth=0.7, zorder=3)
            if cell.interval:
                axes.vlines(x, *cell.interval, color=style["color"], linewidth=0.7)
            if cell.is_default:
                axes.plot(x, cell.value, **_DEFAULT_RING)


def _category_axis(axes: Axes, ticks: dict[float, str]) -> None:
    """Turn the tick labels upright if a word is wider than its share of the axis."""
    room = 2.6 / len(ticks)
    fits = all(len(word) * CHARACTER_WIDTH <= room for tick in ticks.values() for word in re.split(r"[\s-]", tick))
    labels = [wrap(tick, room if fits else 1.5) for tick in ticks.values()]
    axes.set_xticks(list(ticks), labels, rotation=0 if fits else 90)
    axes.set_xlim(-0.5, len(ticks) - 0.5)


def _log_axis(axes: Axes, ticks: dict[float, str]) -> None:
    axes.set_xscale("log")
    axes.minorticks_off()
    low, high = axes.get_xlim()
    if not ticks:
        axes.set_xlim(low / 1.6, high * 1.6)  # wide enough for a round number
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 30 * low else (1,)))
        axes.xaxis.set_major_formatter("{x:g}")
        return
    spaced: list[float] = []
    for x in sorted(ticks):
        if not spaced or x > spaced[-1] * (high / low) ** 0.08:  # closer labels would overlap
            spaced.append(x)
    axes.set_xticks(spaced, [ticks[x] for x in spaced])


def _name_lines(names: Iterable[str]) -> list[int]:
    return [len(wrap(name, _NAME_WIDTH).splitlines()) for name in names]


def _name_points(axes: Axes, chart: Chart, styles: dict[str, dict[str, Any]]) -> None:
    """List the names beside the panel in the order of their values, where they cannot overlap, with leader lines."""
    names = sorted(chart.series, key=lambda name: chart.series[name][0].cell.value)
    lines = np.array(_name_lines(names))
    for name, y in zip(names, (lines.cumsum() - lines / 2) / lines.sum(), strict=True):
        ((x, cell),) = chart.series[name]
        leader = {"arrowstyle": "-", "color": styles[name]["color"], "linewidth": 0.3, "relpos": (0, 0.5)}
        text = wrap(name, _NAME_WIDTH)
        axes.annotate(text, (x, cell.value), (1.03, y), textcoords="axes fraction", va="center", arrowprops=leader)
