"""Published numbers, as printed. They form groups of their own, and are never averaged or ranked."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from udg_bench.config import lookup
from udg_bench.config.schema import build, read_recipe
from udg_bench.data.datasets import DATASETS
from udg_bench.errors import UserError
from udg_bench.report.table import AVERAGE, OVERALL, Group, Panel, Row, Table, TableCell

NOT_STATED = "not stated"


@dataclass(frozen=True)
class Setup:
    backbone: str | None = None
    init: str | None = None


@dataclass(frozen=True)
class Block:
    percent: Annotated[float, Field(ge=0, le=100)]
    rows: dict[str, tuple[Any, ...]]  # in quotes, a number keeps its trailing zeros; "" is a blank
    evaluator: str | None = None


@dataclass(frozen=True)
class Published:
    source: str
    protocols: tuple[str, ...]
    columns: tuple[str, ...]
    blocks: tuple[Block, ...]
    backbone: str = NOT_STATED
    init: str = NOT_STATED
    methods: dict[str, Setup] = field(default_factory=dict)  # methods with another backbone or init
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.source.strip():
            raise UserError("The source is empty. Name the paper and its table.")
        if len(set(self.columns)) < len(self.columns):
            raise UserError("Two columns have the same name.")
        for name, values in (row for block in self.blocks for row in block.rows.items()):
            if len(values) != len(self.columns):
                raise UserError(f"The row {name!r} has {len(values)} numbers for {len(self.columns)} columns.")
            for value in values:
                if not re.fullmatch(r"|100(\.0*)?|\d{1,2}(\.\d+)?", str(value), re.ASCII):
                    raise UserError(f"The row {name!r} holds {value!r}, which is not a percentage such as 34.20.")


def read_published(path: Path) -> Published:
    table = read_recipe(path)
    try:
        return build(Published, table)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def all_published(folders: Iterable[Path]) -> list[Published]:
    """Read the tables that ship with udg-bench, and those in the `published/` of each results folder."""
    own = (path for folder in folders for path in sorted(folder.glob("published/[!.]*.toml")))
    found = [read_published(path) for path in (*lookup.shipped("results/published"), *own)]
    return [paper for i, paper in enumerate(found) if paper not in found[:i]]


def add_published(tables: list[Table], papers: Sequence[Published], protocols: Sequence[str]) -> None:
    """Add each paper to its protocol's table at the `paper` preset, or else to its last table or a new one."""
    wanted = [(paper, name) for paper in papers for name in paper.protocols if name in protocols or not protocols]
    for paper, name in wanted:
        own = [table for table in tables if table.protocol == name and table.is_as_published]
        own.sort(key=lambda table: table.preset == "paper")
        if not own:
            tables.append(_empty_table(name, paper))
        _add(own[-1] if own else tables[-1], paper)
    tables.sort(key=lambda table: (not table.preset, table.protocol))


def _empty_table(name: str, paper: Published) -> Table:
    protocol = lookup.protocol(name) if name in lookup.protocols() else None
    table = Table(name, "", "", f"{name}, published only", list(paper.columns), [], task=name)
    if protocol and protocol.ablation:
        table.is_ablation, table.row_heading = True, protocol.ablation.rows.title if protocol.ablation.rows else ""
    elif protocol and DATASETS[protocol.dataset].domains:
        domains = DATASETS[protocol.dataset].domains
        targets = [domain for domain in domains if domain not in protocol.sources]
        table.columns = [column for column in paper.columns if column in (*targets, OVERALL, AVERAGE)]
    return table


def _add(table: Table, paper: Published) -> None:
    if not set(paper.columns) & set(table.columns):
        raise UserError(f"No column of {paper.source} is one of {table.protocol}'s: {', '.join(table.columns)}.")
    for block in paper.blocks:
        rows = []
        for name, values in block.rows.items():
            setup, printed = paper.methods.get(name, Setup()), dict(zip(paper.columns, map(str, values), strict=True))
            cells = {column: TableCell(printed=printed[column]) for column in table.columns if printed.get(column)}
            rows.append(Row(name, setup.backbone or paper.backbone, setup.init or paper.init, cells, name))
        new = Panel(block.percent / 100, block.evaluator or "")
        panel = next((p for p in table.panels if (p.labels, p.evaluator) == (new.labels, new.evaluator)), new)
        panel.groups.append(Group(rows, source=paper.source))
        if panel is new:
            table.panels.append(new)
    table.panels.sort(key=lambda panel: panel.order)
    caveat = "Published rows are as printed, and not ranked. Their models and budgets differ from those measured here."
    remarks = [f"On {paper.source}: {' '.join(paper.notes)}"] if paper.notes else []
    for note in (caveat, *remarks):
        table.published_notes.setdefault(note, set()).add(paper.source)
