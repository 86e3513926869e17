"""From records to tables. `ranking` and `notes` finish them, once their rows are chosen."""

from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from udg_bench.report.columns import Pooling, chances, pool, poolings, shares, targets_of
from udg_bench.report.holes import Hole
from udg_bench.report.notes import marks
from udg_bench.report.reference import ID_LENGTH
from udg_bench.report.row_identity import CONTROLS, Result, grouped, share_searches
from udg_bench.report.row_names import allow_short_names, described, group_overrides, name_rows, row_title, told_apart
from udg_bench.report.stats import DIFFERENCE, UNBOUNDED
from udg_bench.report.table import GAIN, Group, Panel, Row, Table, TableCell
from udg_bench.report.titles import method_titles
from udg_bench.store.records import Record, with_defaults, with_known_leaks

TOP_1 = "Top-1"


def axis_labels(ablation: dict[str, Any], side: str) -> list[str]:
    """As records name the places along one side of a grid."""
    axis = ablation[side]
    return list(axis["labels"] or map(str, axis["values"])) if axis else [""]


def shown(label: str) -> str:
    """A label's first line, if it has two, is a heading above several columns."""
    return label.rpartition("\n")[2] or TOP_1


class Tabulator:
    """`results` is the folder for commands to name, if not the default one. `reference` holds ids of records."""

    def __init__(self, records: Iterable[Record], results: str = "", reference: Collection[str] = ()) -> None:
        # A copied file is one record.
        distinct = {(record.created, record.id): record for record in with_known_leaks(with_defaults(records))}
        ordered = [Result(distinct[key], key[1][:ID_LENGTH] in reference) for key in sorted(distinct)]
        share_searches(ordered)
        titles = method_titles(result.record for result in ordered)
        for result in ordered:
            result.method_title = titles[result.record.method]
        self._results = results
        self._repeats = {repeats[-1]: repeats for repeats in grouped(ordered, lambda result: result.slot)}
        self._with_reference = {result.table for result in ordered if result.reference}
        controls = grouped((r for r in ordered if r.record.method in CONTROLS), lambda result: result.exam)
        self._controls = {alike[0].exam: alike for alike in controls}

    def tables(self, targets: Sequence[str] = ()) -> list[Table]:
        """`targets` replaces the protocol's. Versions of one data set come in the order of their first records."""
        parts = grouped(self._repeats, lambda result: result.table)
        dated = [(self._table(part, targets), self._repeats[part[0]][0].record.created[:10]) for part in parts]
        dated.sort(key=lambda pair: (pair[0].protocol, pair[0].task, pair[0].preset))
        for twins in grouped(dated, lambda pair: pair[0].title):
            for version, (table, date) in enumerate(twins if len(twins) > 1 else [], 1):
                which = f", version {version} of its data or definition ({date}, data {table.data_sha256[:8]})"
                table.title, table.task = table.title + which, table.task + which
        tables = [table for table, _ in dated]
        allow_short_names(tables)
        return tables

    def _table(self, results: list[Result], targets: Sequence[str]) -> Table:
        first = results[0].record
        name = next(filter(None, (result.record.data_name for result in reversed(results))), None)
        sources = first.sources if any(result.record.sources_chosen for result in results) else None
        task = first.protocol + (" on SYNTHETIC data" if first.synthetic else f" on {name}" if name else "")
        task += f", {'sources' if len(sources) > 1 else 'source'} {' + '.join(sources)}" if sources else ""
        task += f", labels of {first.label_list.name}" if first.label_list else ""
        table = Table(first.protocol, first.preset, first.data_sha256, f"{task}, preset {first.preset}", [], [])
        table.task, table.data_name, table.sources, table.uniform_chance = task, name, sources, 100 / first.n_classes
        table.task_identity = first.task
        if first.ablation:
            self._fill_grids(table, results)
        else:
            self._fill_panels(table, results, targets)
        table.panels.sort(key=lambda panel: panel.order)
        return table

    def _fill_panels(self, table: Table, results: list[Result], targets: Sequence[str]) -> None:
        records, first = [result.record for result in results], results[0].record
        table.targets = list(targets) or targets_of(records)
        pooled = poolings(first.dataset, first.kind, len(table.targets), first.dataset != "pacs")
        table.columns = [*table.targets, *pooled, GAIN]
        names = dict.fromkeys(name for record in records for name in record.metrics)
        metrics = {f"{name} (metric)" if name in table.every_column else name: name for name in names}
        table.columns[-1:-1] = table.metrics = list(metrics)
        table.chance = chances(records, table.targets, pooled)
        for in_panel in grouped(results, lambda result: result.panel):
            panel = _panel(in_panel)
            for members in grouped(in_panel, lambda result: result.ranking):
                rows = [self._row(table, own, pooled, metrics) for own in grouped(members, lambda result: result.row)]
                panel.groups.append(Group(rows, identity=members[0].setting))
            table.panels.append(panel)
        name_rows(table)

    def _row(self, table: Table, results: list[Result], pooled: dict[str, Pooling], metrics: dict[str, str]) -> Row:
        row = self._bare_row("", results)
        for result in results:
            _add(row, result.target, result.record.accuracy, [result.record], {result.target: 1})
        lacking = {
            t: tuple(s for s in row.seeds if s not in row.cells.get(t, TableCell()).by_seed) for t in table.targets
        }
        for targets in grouped(filter(lacking.get, table.targets), lacking.get):
            row.complete = False
            row.holes.append(self._hole(row.results[0], targets, lacking[targets[0]]))
        for of_seed in grouped(results, lambda result: result.seed) if row.complete else []:
            records = [result.record for result in of_seed]
            for column, pooling in pooled.items():
                value = pool(records, pooling)
                if value is not None:
                    _add(row, column, value, records, shares(records, pooling[1]) if pooling[0] == "accuracy" else {})
            for column, key in metrics.items():
                if all(key in record.metrics for record in records):
                    cell = _add(row, column, fmean(record.metrics[key] for record in records), records, {})
                    cell.limits = UNBOUNDED
            controls = [] if row.method in CONTROLS else self._controls_of(of_seed)
            if len(controls) == len(records):
                gain = fmean(r.accuracy for r in records) - fmean(control.accuracy for control in controls)
                cell = _add(row, GAIN, gain, records, shares(records, None))
                cell.limits = DIFFERENCE
                cell.control = TableCell(records=[*(cell.control.records if cell.control else []), *controls])
        return row

    def _controls_of(self, results: Iterable[Result]) -> list[Record]:
        found = (result.control_among(self._controls.get(result.exam, ())) for result in results)
        return [control.record for control in found if control]

    def _hole(self, result: Result, targets: Sequence[str], seeds: Collection[int]) -> Hole:
        """`--missing` would take a reference record for the one that a user's row lacks."""
        missing = result.reference or result.table not in self._with_reference
        return Hole(result, targets, seeds, self._results, missing)

    def _fill_grids(self, table: Table, results: list[Result]) -> None:
        first = results[0].record
        assert first.ablation
        assert first.protocol_definition.ablation
        down, across = (axis_labels(first.protocol_definition.ablation, side) for side in ("rows", "columns"))
        names = _distinct(across)
        table.is_ablation, table.row_heading = True, first.ablation.title
        table.columns, table.targets = list(names.values()), list(names.values())
        if len({result.target for result in results}) == 1:
            chance = chances([result.record for result in results], [first.target], {})
            table.chance = {column: value for value in chance.values() for column in table.columns}
        for in_panel in grouped(results, lambda result: (result.panel, result.target)):
            subjects = grouped(in_panel, lambda result: result.row)
            plainest = [self._plainest(own) for own in subjects]
            ids = told_apart(plainest, [result.name for result in plainest])
            titles = [", ".join(filter(None, [row_title(r), r.tuned, r.unfinished])) for r in plainest]
            titles = told_apart(plainest, titles)
            for own, name, title in zip(subjects, ids, titles, strict=True):
                panel = _panel(own)
                panel.subject = f"{name}, target {own[0].target}"
                panel.subject_title = f"{title}, target {own[0].target}"
                for members in grouped(own, lambda result: result.ranking):
                    rows = self._grid(members, _distinct(down), names)
                    controls = {control.seed: control.accuracy for control in self._controls_of(members)}
                    control = TableCell(controls) if controls else None
                    changes = group_overrides([self._plainest(members)])
                    panel.groups.append(Group(rows, identity=members[0].setting, control=control, changes=changes))
                panel.groups = described(panel.groups)
                table.panels.append(panel)

    def _grid(self, results: list[Result], down: dict[str, str], across: dict[str, str]) -> list[Row]:
        rows, seeds = [], {result.seed for result in results}
        for label, name in down.items():
            own = [result for result in results if result.place[0] == label]
            row = self._bare_row(name, own) if own else Row(name, "", "", {})
            for result in own:
                _add(row, across[result.place[1]], result.record.accuracy, [result.record], {result.target: 1})
            if len(own) < len(across) * len(seeds):
                row.complete = False
                row.holes = [self._hole(results[0], [results[0].target], seeds)]
            rows.append(row)
        return rows

    def _plainest(self, results: Sequence[Result]) -> Result:
        return min((r for result in results for r in self._repeats[result]), key=lambda result: len(result.variant))

    def _bare_row(self, name: str, results: Sequence[Result]) -> Row:
        records, first = [result.record for result in results], results[0].record
        backbone, init = (" or ".join(sorted({getattr(r, key) for r in records})) for key in ("backbone", "init"))
        row = Row(name, backbone, init, {}, first.method, marks(records), tuple(sorted({r.seed for r in records})))
        row.results = sorted(results, key=lambda result: len(result.variant))
        row.replaced = sum(len(self._repeats[result]) - 1 for result in results)
        row.named_by = self._plainest(results)
        return row


def _panel(results: Sequence[Result]) -> Panel:
    first = results[0].record
    count = max(result.record.n_labeled for result in results) if first.label_list else None
    return Panel(first.label_fraction, first.evaluator, first.shots, first.label_list, count)


def _distinct(labels: Sequence[str]) -> dict[str, str]:
    short = [shown(label) for label in labels]
    return dict(zip(labels, short if len(set(short)) == len(short) else labels, strict=True))


def _add(row: Row, column: str, value: float, records: list[Record], weights: dict[str, float]) -> TableCell:
    """One seed's value."""
    cell = row.cells.setdefault(column, TableCell(weights=weights))
    cell.by_seed[records[0].seed] = value
    cell.records += records
    return cell
