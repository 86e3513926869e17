"""JSON, nested as the tables are, with every seed's value."""

import json
from collections.abc import Sequence
from typing import Any

from udg_bench.report.headline import headline
from udg_bench.report.table import Group, Panel, Row, Table, TableCell

LEADERBOARD_VERSION = 1
_DIGITS = 6  # so that a file does not depend on the last bit of a sum


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, _DIGITS)


def numbers(cell: TableCell | None) -> dict[str, Any]:
    """A published cell has only its mean, and a hole has nothing."""
    found: dict[str, Any] = dict.fromkeys(("mean", "std", "n", "low", "high", "tied_with_best", "balanced_accuracy"))
    if cell is None:
        return found
    if cell.printed:
        return found | {"mean": cell.value}
    low, high = cell.interval or (None, None)
    return found | {
        "mean": _rounded(cell.summary.mean),
        "std": _rounded(cell.summary.std),
        "n": cell.summary.n,
        "low": _rounded(low),
        "high": _rounded(high),
        "tied_with_best": cell.tied,
        "balanced_accuracy": _rounded(cell.balanced_accuracy),
    }


def _target_seen(row: Row) -> bool | None:
    """None if it is not known."""
    seen = {result.record.target_seen for result in row.results}
    if True in seen:
        return True
    return False if seen == {False} else None


def row_facts(row: Row, group: Group) -> dict[str, Any]:
    record = row.results[0].record if row.results else None
    pretrain_data = record.pretrain_data if record else None
    tuning = record.tuning if record else None
    return {
        "name": row.name,
        "title": row.title,
        "method": row.method,
        "marks": row.marks,
        "backbone": row.backbone,
        "image_size": row.image_size or None,
        "init": row.init,
        "pretrain_data": pretrain_data.name if pretrain_data else None,
        "target_seen": _target_seen(row),
        "tuning_rule": tuning.rule if tuning else None,
        "tuning_trials": tuning.trials if tuning else None,
        "upper_bound": row.is_upper_bound,
        "reference": row.is_reference,
        "origin": "published" if group.source else "measured",
        "complete": row.complete,
        "rank": row.rank,
        "mean_rank": _rounded(row.mean_rank),
        "seconds": None if row.seconds is None else round(row.seconds, 1),
        "images_seen": row.images_seen,
        "tflop": _rounded(row.tflop),
        "progress": row.progress,
    }


def label_facts(panel: Panel) -> dict[str, Any]:
    return {"labels": panel.labels, "shots": panel.shots, "label_list": panel.label_list and panel.label_list.name}


def number_columns(table: Table) -> list[str]:
    return [column for column in table.shown() if column in table.columns]


def _cell(cell: TableCell) -> dict[str, Any]:
    if cell.printed:
        return {**numbers(cell), "printed": cell.printed}
    by_seed = {str(seed): round(value, _DIGITS) for seed, value in sorted(cell.by_seed.items())}
    return {**numbers(cell), "place": cell.place or None, "by_seed": by_seed}


def _group(group: Group, table: Table, columns: Sequence[str]) -> dict[str, Any]:
    rows = [
        {
            **row_facts(row, group),
            "cells": {table.heading(column): _cell(row.cells[column]) for column in columns if column in row.cells},
            "records": sorted(result.record.id for result in row.results),
        }
        for row in group.rows
    ]
    return {"setting": group.setting, "source": group.source or None, "rows": rows}


def _table(table: Table) -> dict[str, Any]:
    columns = number_columns(table)
    return {
        **{key: getattr(table, key) for key in ("title", "protocol", "preset", "data_sha256")},
        "guessing": table.uniform_chance,
        "chance": {table.heading(c): _rounded(table.chance[c]) for c in columns if c in table.chance},
        "columns": list(map(table.heading, columns)),
        **{key: getattr(table, key) for key in ("notes", "commands", "data_name", "sources", "comparisons")},
        **{key: getattr(table, key) or None for key in ("caption", "label")},
        "panels": [
            {
                "label_fraction": panel.fraction,
                **label_facts(panel),
                "evaluator": panel.evaluator or None,
                "subject": panel.subject,
                "headline": " ".join(headline(table, panel)).strip(),
                "groups": [_group(group, table, columns) for group in panel.groups],
            }
            for panel in table.panels
        ],
    }


def render(tables: Sequence[Table]) -> str:
    return json.dumps({"schema_version": LEADERBOARD_VERSION, "tables": list(map(_table, tables))}, indent=1) + "\n"
