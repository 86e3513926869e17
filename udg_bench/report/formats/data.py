"""The machine-readable formats: nested JSON with every seed's value, and CSV with one line for each cell."""

import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from udg_bench.progress import one_line
from udg_bench.report.ranking import headline
from udg_bench.report.row_identity import grouped
from udg_bench.report.table import Group, Panel, Row, Table, TableCell

LEADERBOARD_VERSION = 1
Json = dict[str, Any]


def _round(value: float | None, digits: int = 6) -> float | None:
    """Round a value, so that a file does not depend on the last bit of a sum."""
    return None if value is None else round(value, digits)


def _cell_fields(cell: TableCell | None) -> Json:
    empty: Json = dict.fromkeys(("mean", "std", "n", "low", "high", "tied_with_best", "balanced_accuracy"))
    if cell is None or cell.printed:
        return empty | {"mean": cell and cell.value}
    low, high = cell.interval or (None, None)
    return {
        "mean": _round(cell.summary.mean),
        "std": _round(cell.summary.std),
        "n": cell.summary.n,
        "low": _round(low),
        "high": _round(high),
        "tied_with_best": cell.tied,
        "balanced_accuracy": _round(cell.balanced_accuracy),
    }


def _seconds_per_seed(row: Row) -> float:
    """Count each pretraining and each classifier once, even if several targets share it."""
    fits = grouped(row.results, lambda result: (result.record.encoder_id, result.seed, result.record.labels_sha256))
    seconds = sum(job.seconds * job.processes for job in row.pretrainings)
    seconds += sum(max(result.record.evaluation.seconds for result in fit) for fit in fits)
    return seconds / len(row.seeds)


def _row_fields(row: Row, group: Group) -> Json:
    record = row.results[0].record if row.results else None
    tuning = record and record.tuning
    seen = {result.record.target_seen for result in row.results}  # None where it is unknown
    return {
        "name": row.name,
        "title": row.title,
        "method": row.method,
        "marks": row.marks,
        "backbone": row.backbone,
        "image_size": row.image_size or None,
        "init": row.init,
        "pretrain_data": record and record.pretrain_data and record.pretrain_data.name,
        "target_seen": True in seen or (False if seen == {False} else None),
        "tuning_rule": tuning and tuning.rule,
        "tuning_trials": tuning and tuning.trials,
        "upper_bound": row.is_upper_bound,
        "reference": row.is_reference,
        "origin": "published" if group.source else "measured",
        "complete": row.complete,
        "rank": row.rank,
        "mean_rank": _round(row.mean_rank),
        "seconds": record and round(_seconds_per_seed(row), 1),
        "images_seen": record and round(sum(job.images_seen for job in row.pretrainings) / len(row.seeds)),
        "tflop": _round(row.tflop),
        "progress": row.progress,
    }


def _label_fields(panel: Panel) -> Json:
    label_list = panel.label_list and panel.label_list.name
    return {"label_fraction": panel.fraction, "labels": panel.labels, "shots": panel.shots, "label_list": label_list}


def _json_cell(cell: TableCell) -> Json:
    if cell.printed:
        return _cell_fields(cell) | {"printed": cell.printed}
    by_seed = {str(seed): _round(value) for seed, value in sorted(cell.by_seed.items())}
    default = {"default": True} if cell.is_default else {}
    return _cell_fields(cell) | {"place": cell.place or None, "by_seed": by_seed} | default


def _json_table(table: Table) -> Json:
    columns = [column for column in table.shown() if column in table.columns]

    def json_group(group: Group) -> Json:
        rows = [
            {
                **_row_fields(row, group),
                "n_parameters": row.n_parameters,
                "cells": {table.heading(c): _json_cell(row.cells[c]) for c in columns if c in row.cells},
                "records": sorted(result.record.id for result in row.results),
            }
            for row in group.rows
        ]
        return {"setting": group.setting, "source": group.source or None, "rows": rows}

    return {
        **{key: getattr(table, key) for key in ("title", "protocol", "preset", "data_sha256")},
        "guessing": table.uniform_chance,
        "chance": {table.heading(c): _round(table.chance[c]) for c in columns if c in table.chance},
        "columns": list(map(table.heading, columns)),
        **{key: getattr(table, key) for key in ("notes", "commands", "data_name", "sources", "comparisons")},
        **{key: getattr(table, key) or None for key in ("caption", "label")},
        "panels": [
            {
                **_label_fields(panel),
                "evaluator": panel.evaluator or None,
                "subject": panel.subject,
                "headline": " ".join(headline(table, panel)),
                "groups": list(map(json_group, panel.groups)),
            }
            for panel in table.panels
        ],
    }


def render_json(tables: Sequence[Table]) -> str:
    return json.dumps({"schema_version": LEADERBOARD_VERSION, "tables": [*map(_json_table, tables)]}, indent=1) + "\n"


def _csv_lines(table: Table) -> Iterator[Json]:
    """Yield a line for each cell. A missing target has a line without numbers."""
    columns = [column for column in table.shown() if column in table.columns]
    for panel in table.panels:
        for number, group in enumerate(panel.groups, 1):
            for row, column in itertools.product(group.rows, columns):
                if column in row.cells or column in table.targets:
                    yield {
                        "protocol": table.protocol,
                        "preset": table.preset,
                        "data": table.data_sha256[:8],
                        "data_name": table.data_name,
                        "sources": " ".join(table.sources or ()),
                        "caption": table.caption,
                        "label": table.label,
                        "subject": panel.subject,
                        "evaluator": panel.evaluator,
                        **_label_fields(panel),
                        "group": number,
                        "setting": group.setting,
                        "source": group.source,
                        **_row_fields(row, group),
                        "column": table.heading(column),
                        **_cell_fields(row.cells.get(column)),
                        "chance": _round(table.chance.get(column), 2),
                        "guessing": _round(table.uniform_chance, 2),
                    }


def _as_text(value: Any) -> Any:
    """Quote text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = one_line(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def render_csv(tables: Sequence[Table]) -> str:
    lines, text = [line for table in tables for line in _csv_lines(table)], io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([*map(list, lines[:1]), *(map(_as_text, line.values()) for line in lines)])
    return text.getvalue()
