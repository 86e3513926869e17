"""Build tables from records. `layout` then selects their rows, ranks them and adds their notes."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from udg_bench.config.schema import dotted
from udg_bench.config.settings import PRETRAINING_PREFIXES
from udg_bench.data.datasets import DATASETS
from udg_bench.data.names import canonical
from udg_bench.progress import value_text
from udg_bench.protocols.kinds import kind_of
from udg_bench.report import names
from udg_bench.report.commands import current_defaults
from udg_bench.report.notes import marks
from udg_bench.report.row_identity import CONTROLS, Result, full_key, grouped
from udg_bench.report.stats import DIFFERENCE, UNBOUNDED
from udg_bench.report.table import AVERAGE, GAIN, OVERALL, SOURCE_VAL, Group, MissingCells, Panel, Row, Table, TableCell
from udg_bench.store.records import Record, with_defaults, with_known_leaks


class _Pooled(NamedTuple):
    """A column that averages one field of a record over the targets."""

    value: str
    weight: str | None = None  # the field that weights each target

    def weights(self, records: Sequence[Record]) -> dict[str, float]:
        return {record.target: getattr(record, self.weight) if self.weight else 1 for record in records}

    def shares(self, records: Sequence[Record]) -> dict[str, float]:
        weights = self.weights(records)
        return {target: weight / sum(weights.values()) for target, weight in weights.items()}

    def mean(self, records: Sequence[Record]) -> float:
        weights = self.weights(records)
        return float(sum(getattr(r, self.value) * weights[r.target] for r in records) / sum(weights.values()))


class Tabulator:
    """Groups records into tables. `folder` is the `--results` that printed commands name, if not the default."""

    def __init__(self, records: Iterable[Record], folder: str = "") -> None:
        distinct = {(r.created, r.id, r.reference): r for r in with_defaults(records)}  # a copied file counts once
        ordered = [distinct[key] for key in sorted(distinct)]
        results = list(map(Result, with_known_leaks(ordered)))
        titles = names.method_titles(ordered)
        copies = {(r.task, tuple(r.sources)): r.n_copies for r in ordered if r.n_copies}
        for record, result in zip(ordered, results, strict=True):
            result.method_title = titles[record.method]
            if result.record.target_seen and not record.target_seen:
                result.undetected_copies = copies[record.task, tuple(record.sources)]
        # A control searches evaluator settings and a method its own, yet with equal trials they rank together.
        for alike in grouped((r for r in results if r.tuning), lambda r: (r.table, r.tuning)):
            searched = set().union(*(result.searched for result in alike))
            for result in alike:
                result.searched_by_any = searched
        self._folder = folder
        self._repeats = {repeats[-1]: repeats for repeats in grouped(results, lambda result: result.slot)}
        self._with_reference = {result.table for result in results if result.record.reference}
        self._defaults = {record.method: record.method_defaults for record in ordered if record.method_defaults}
        controls = grouped((r for r in results if r.record.method in CONTROLS), lambda result: result.split)
        self._controls = {alike[0].split: alike for alike in controls}

    def tables(self, targets: Sequence[str] = ()) -> list[Table]:
        """Return new, unranked tables. `targets` replaces the protocol's."""
        parts = grouped(self._repeats, lambda result: result.table)
        dated = [(self._table(part, targets), self._repeats[part[0]][0].record.created[:10]) for part in parts]
        dated.sort(key=lambda pair: (pair[0].protocol, pair[0].task, pair[0].preset))
        for twins in grouped(dated, lambda pair: pair[0].title):
            for version, (table, date) in enumerate(twins if len(twins) > 1 else [], 1):
                suffix = f", version {version} of its data or definition ({date}, data {table.data_sha256[:8]})"
                table.title, table.task = table.title + suffix, table.task + suffix
        tables = [table for table, _ in dated]
        names.drop_ambiguous_names(tables)
        return tables

    def _table(self, results: list[Result], targets: Sequence[str]) -> Table:
        first = results[0].record
        name = next(filter(None, (result.record.data_name for result in reversed(results))), None)
        sources = first.sources if any(result.record.sources_chosen for result in results) else None
        task = first.protocol + (" on SYNTHETIC data" if first.synthetic else f" on {name}" if name else "")
        if sources:
            task += f", {'sources' if len(sources) > 1 else 'source'} {' + '.join(sources)}"
        if first.label_list:
            task += f", labels of {first.label_list.name}"
        table = Table(first.protocol, first.preset, first.data_sha256, f"{task}, preset {first.preset}", [], [])
        table.task, table.task_identity = task, first.task
        table.data_name, table.sources, table.uniform_chance = name, sources, 100 / first.n_classes
        in_grid = [result for result in results if result.record.ablation]  # an ablation's control has no place in it
        if in_grid:
            self._fill_ablation(table, in_grid)
        else:
            self._fill_comparison(table, results, targets)
        table.panels.sort(key=lambda panel: panel.order)
        return table

    def _fill_comparison(self, table: Table, results: list[Result], targets: Sequence[str]) -> None:
        records = [result.record for result in results]
        table.targets = list(targets) or _targets(records)
        pooled = _pooled_columns(records[0], len(table.targets))
        table.columns = [*table.targets, *pooled, GAIN]
        keys = dict.fromkeys(key for record in records for key in record.metrics)
        metrics = {f"{key} (metric)" if key in table.all_columns else key: key for key in keys}
        table.columns[-1:-1] = table.metrics = list(metrics)
        table.chance = _chance_levels(records, table.targets, pooled)
        for in_panel in grouped(results, lambda result: result.panel):
            panel = _panel(in_panel)
            for members in grouped(in_panel, lambda result: result.group):
                rows = [self._row(table, own, pooled, metrics) for own in grouped(members, lambda result: result.row)]
                panel.groups.append(Group(rows, identity=members[0].group_but_evaluator))
            table.panels.append(panel)
        names.name_rows(table)

    def _row(self, table: Table, results: list[Result], pooled: dict[str, _Pooled], metrics: dict[str, str]) -> Row:
        row = self._empty_row("", results)
        for result in results:
            _add_seed(row, result.target, result.record.accuracy, [result.record], {result.target: 1})
        done = {(result.target, result.seed) for result in results}
        lacking = {t: tuple(seed for seed in row.seeds if (t, seed) not in done) for t in table.targets}
        for targets in grouped(filter(lacking.get, table.targets), lacking.get):
            row.complete = False
            row.missing.append(self._missing(row.results[0], targets, lacking[targets[0]]))
        for of_seed in grouped(results, lambda result: result.seed) if row.complete else []:
            records = [result.record for result in of_seed]
            for column, pooling in pooled.items():
                if all(getattr(record, pooling.value) is not None for record in records):
                    shares = pooling.shares(records) if pooling.value == "accuracy" else {}
                    _add_seed(row, column, pooling.mean(records), records, shares)
            for column, key in metrics.items():
                if all(key in record.metrics for record in records):
                    _add_seed(row, column, fmean(r.metrics[key] for r in records), records, {}).limits = UNBOUNDED
            controls = [] if row.is_control else self._controls_of(of_seed)
            if len(controls) == len(records):
                gain = fmean(r.accuracy for r in records) - fmean(control.accuracy for control in controls)
                cell = _add_seed(row, GAIN, gain, records, _Pooled("accuracy").shares(records))
                cell.limits = DIFFERENCE
                cell.control = TableCell(records=[*(cell.control.records if cell.control else []), *controls])
        return row

    def _controls_of(self, results: Iterable[Result]) -> list[Record]:
        found = (result.control_among(self._controls.get(result.split, ())) for result in results)
        return [control.record for control in found if control]

    def _missing(self, result: Result, targets: Sequence[str], seeds: Collection[int]) -> MissingCells:
        # `--missing` would mistake a reference record for the one that a user's row lacks.
        skip_recorded = result.record.reference or result.table not in self._with_reference
        return MissingCells(result.record, targets, seeds, self._folder, skip_recorded)

    def _fill_ablation(self, table: Table, results: list[Result]) -> None:
        first = results[0].record
        assert first.ablation
        assert first.protocol_definition.ablation
        down, across = (axis_headings(first.protocol_definition.ablation[side]) for side in ("rows", "columns"))
        table.is_ablation, table.row_heading = True, first.ablation.title
        table.columns, table.targets = list(across.values()), list(across.values())
        if len({result.target for result in results}) == 1:
            chance = _chance_levels([result.record for result in results], [first.target], {})
            table.chance = {column: value for value in chance.values() for column in table.columns}
        for in_panel in grouped(results, lambda result: (result.panel, result.target)):
            subjects = grouped(in_panel, lambda result: result.row)
            plainest = [self._plainest(own) for own in subjects]
            ids = names.make_distinct(plainest, list(map(names.row_id, plainest)), plainest)
            titles = [", ".join([names.row_title(result), *names.conditions(result)]) for result in plainest]
            for own, name, title in zip(subjects, ids, names.make_distinct(plainest, titles, plainest), strict=True):
                panel = _panel(own)
                panel.subject, panel.subject_title = (f"{text}, target {own[0].target}" for text in (name, title))
                grids = [self._grid(members, down, across) for members in grouped(own, lambda result: result.group)]
                panel.groups = names.describe_groups(grids)
                table.panels.append(panel)

    def _grid(self, results: list[Result], down: dict[str, str], across: dict[str, str]) -> Group:
        rows, seeds = [], {result.seed for result in results}
        for label, name in down.items():
            own = [result for result in results if result.place[0] == label]
            row = self._empty_row(name, own) if own else Row(name, "", "", {})
            for result in own:
                record = result.record
                cell = _add_seed(row, across[result.place[1]], record.accuracy, [record], {record.target: 1})
                cell.is_default = self._is_default(record)
            if len(own) < len(across) * len(seeds):
                row.complete = False
                row.missing = [self._missing(results[0], [results[0].target], seeds)]
            rows.append(row)
        group = Group(rows, identity=results[0].group_but_evaluator)
        group.changes = names.group_overrides([self._plainest(results)])
        for result in sorted(results, key=lambda result: result.place):
            # An ablation of the backbone or the evaluator has a control for each value.
            keys = sorted(key for key in result.varied - result.searched if not key.startswith(PRETRAINING_PREFIXES))
            control = result.control_among(self._controls.get(result.split, ()))
            if control and not control.record.ablation:
                settings = dotted(result.record.settings)
                name = ", ".join(f"{key}={value_text(settings.get(key))}" for key in keys)
                group.controls.setdefault(name, TableCell()).by_seed[result.seed] = control.record.accuracy
        return group

    def _is_default(self, record: Record) -> bool:
        """Return whether an ablation's record has the settings that a plain run of its method would use."""
        assert record.ablation
        stated = getattr(record.ablation, "is_default", None)
        if stated is not None or record.method not in names.built_in_recipes():
            return bool(stated)
        plain_run = dotted({"method": self._defaults.get(record.method, {})}) | current_defaults(record)
        settings = dotted(record.settings)
        return all(
            key in plain_run and plain_run[key] == settings.get(key) for key in map(full_key, record.ablation.keys)
        )

    def _plainest(self, results: Sequence[Result]) -> Result:
        return min((r for result in results for r in self._repeats[result]), key=lambda result: len(result.variant))

    def _empty_row(self, name: str, results: Sequence[Result]) -> Row:
        records = [result.record for result in results]
        backbone, init = (" or ".join(sorted({getattr(r, key) for r in records})) for key in ("backbone", "init"))
        row = Row(name, backbone, init, {}, records[0].method, marks(records), tuple(sorted({r.seed for r in records})))
        row.results = sorted(results, key=lambda result: len(result.variant))
        row.replaced = sum(len(self._repeats[result]) - 1 for result in results)
        row.named_by = self._plainest(results)
        return row


def _panel(results: Sequence[Result]) -> Panel:
    first = results[0].record
    counts = tuple(result.record.n_labeled for result in results)
    return Panel(first.label_fraction, first.evaluator, first.shots, first.label_list, counts)


def _add_seed(row: Row, column: str, value: float, records: list[Record], weights: dict[str, float]) -> TableCell:
    cell = row.cells.setdefault(column, TableCell(weights=weights))
    cell.by_seed[records[0].seed] = value
    cell.records += records
    return cell


def axis_headings(axis: dict[str, Any] | None) -> dict[str, str]:
    """Map the labels along an ablation's axis to headings. The first of two lines in a label spans several columns."""
    labels = list(axis["labels"] or map(str, axis["values"])) if axis else [""]
    short = [label.rpartition("\n")[2] or "Top-1" for label in labels]
    return dict(zip(labels, short if len(set(short)) == len(short) else labels, strict=True))


def _targets(records: Sequence[Record]) -> list[str]:
    """Return the protocol's targets, run or not, and any others that have records."""
    first, definition = records[0], records[0].protocol_definition
    scored = sorted({record.target for record in records})
    known = DATASETS[first.dataset].domains if first.dataset in DATASETS else ()
    domains = list(known) or sorted({*scored, *(domain for record in records for domain in record.sources)})
    own = next((record.protocol_targets for record in records if record.protocol_targets), None)
    if first.label_list:  # a list may name images of the other domains, which then cannot be targets
        own = scored
    elif own is None:  # the first release did not record them
        sources = first.sources if first.sources_chosen else definition.sources
        possible = kind_of(first.kind).possible_targets(domains, list(map(canonical, sources)))
        own = list(map(canonical, definition.targets)) or possible
    return [target for target in dict.fromkeys([*domains, *own, *scored]) if target in own or target in scored]


def _pooled_columns(record: Record, n_targets: int) -> dict[str, _Pooled]:
    columns = {}
    if n_targets > 1:
        if record.dataset != "pacs":  # papers report only the mean for PACS
            columns[OVERALL] = _Pooled("accuracy", "total")
        columns[AVERAGE] = _Pooled("accuracy")
    if kind_of(record.kind).is_target_unseen:  # in-domain, the validation splits are the test set
        if record.dataset == "domainnet":
            columns[f"{OVERALL}, test split"] = _Pooled("held_out_accuracy", "held_out_total")
            columns[f"{AVERAGE}, test split"] = _Pooled("held_out_accuracy")
        columns[SOURCE_VAL] = _Pooled("source_val_accuracy")
    return columns


@cache
def _class_counts(dataset: str, classes: tuple[str, ...], kind: str) -> dict[str, Counter[str]]:
    """Count each target's test images by class, as far as the dataset's definition lists them."""
    outline = DATASETS[dataset].outline if dataset in DATASETS else None
    counts: dict[str, Counter[str]] = {}
    for sample in outline(()).samples if outline else ():
        if sample.split in kind_of(kind).test_splits and sample.label in (classes or [sample.label]):
            counts.setdefault(sample.domain, Counter())[sample.label] += 1
    return counts


def _chance(record: Record) -> float | None:
    if record.chance is not None:
        return record.chance
    classes = tuple(map(canonical, record.protocol_definition.classes))
    known = _class_counts(record.dataset, classes, record.kind).get(record.target)
    return 100 * max(known.values()) / record.total if known and known.total() == record.total else None


def _chance_levels(records: Sequence[Record], targets: Sequence[str], pooled: dict[str, _Pooled]) -> dict[str, float]:
    """Return the majority-class accuracy of each column for which it is known."""
    newest = {r.target: r for r in sorted(records, key=lambda record: record.chance is not None)}
    each = {target: _chance(newest[target]) for target in targets if target in newest}
    found = {target: chance for target, chance in each.items() if chance is not None}
    for column, pooling in pooled.items() if len(found) == len(targets) else ():
        if pooling.value == "accuracy":
            found[column] = sum(share * found[t] for t, share in pooling.shares(list(newest.values())).items())
    return found
