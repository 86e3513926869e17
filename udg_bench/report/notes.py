"""Footnote marks, and the notes under a table."""

from collections.abc import Iterable, Iterator, Sequence

from udg_bench.data.datasets import DATASETS
from udg_bench.progress import join_names, plural
from udg_bench.report.names import built_in_recipes
from udg_bench.report.row_identity import grouped
from udg_bench.report.stats import number
from udg_bench.report.table import (
    AVERAGE,
    COMPUTE,
    GAIN,
    MEAN,
    MEAN_RANK,
    OVERALL,
    SIGNS,
    TIED,
    UNTESTED,
    Row,
    Table,
)
from udg_bench.store.records import Planned, Record

RECONSTRUCTED, MIXED_CODE, SAW_TARGET = "†", "‡", "§"
UNITS = "Accuracy (%), mean ± SD over seeds"
_MIN_TRAIN_ACCURACY = 90  # below this, fine-tuning has underfit


def marks(records: Sequence[Record]) -> str:
    """Return the footnote marks of one row."""
    # Only records without a code identity can mix code in a row. Their two kinds of digest cannot be compared,
    # but for a built-in method the golden tests vouch for both.
    jobs = [record.pretraining for record in records if record.pretraining.steps and record.code is None]
    kinds = grouped(jobs, lambda job: job.machinery is None and records[0].method in built_in_recipes())
    mixed = any(len({(job.code_sha256, str(sorted((job.machinery or {}).items()))) for job in k}) > 1 for k in kinds)
    leaked = any(record.target_seen for record in records)
    applies = {RECONSTRUCTED: records[0].facts.reconstructed, MIXED_CODE: mixed, SAW_TARGET: leaked}
    return "".join(mark for mark in applies if applies[mark])


def _titles(rows: Iterable[Row]) -> str:
    titles = dict.fromkeys(row.title for row in rows)
    return join_names([f"“{title}”" if "," in title else title for title in titles], 12)


def table_notes(table: Table) -> Iterator[str]:
    """Yield all notes on the rows and columns that a leaderboard's table shows."""
    rows, columns = table.measured_rows, table.shown()
    if not rows:
        yield "Accuracy (%)."
        return
    yield f"{UNITS}."
    yield from _chance(table)
    yield from score_notes(table)
    if table.mean_over:
        yield from _mean_notes(table)
    elif not table.is_ablation and AVERAGE in columns:
        overall = f", and {OVERALL} the accuracy over all their images" if OVERALL in columns else ""
        yield f"{table.heading(AVERAGE)} is the mean over the targets{overall}."
    if all(row.is_control for row in rows):
        yield "No row was pretrained here: these are the scores of initial weights."
    if COMPUTE in columns:
        yield f"{table.heading(COMPUTE)} counts one pretraining, without evaluation or other tuning trials."
    if any(len(panel.measured) > 1 for panel in table.panels):
        yield "Rows are ranked only within their group."
    yield from label_notes(rows)
    replaced = sum(row.replaced for row in rows)
    if replaced:
        yield f"Where two records share a cell and a seed, the newer counts: {replaced:,} left out."
    own = [row for row in rows if not row.is_reference]
    if 0 < len(own) < len(rows) and not table.is_ablation:
        yield f"Your own runs: {_titles(own)}. The other measured rows are reference records."


def _chance(table: Table) -> Iterator[str]:
    if table.main in table.chance:
        yield f"Chance is {number(table.chance[table.main])}: always predicting a target's majority class."
    elif table.chance:
        known = join_names([f"{number(value)} on {table.heading(target)}" for target, value in table.chance.items()])
        yield f"Chance is {known}: always predicting a target's majority class."
    elif table.uniform_chance:
        yield f"Chance is {number(table.uniform_chance)} for a random guess; the majority class may give more."


def _mean_notes(table: Table) -> Iterator[str]:
    rows = table.measured_rows
    yield f"Each column is a mean over targets. {table.heading(MEAN)} weights the {table.mean_over} equally."
    if MEAN_RANK in table.shown():
        yield f"{table.heading(MEAN_RANK)} is a row's average rank in those columns, among the complete rows."
    cut = [row for row in rows if row.complete and any(part.seeds != row.seeds for part in row.parts.values())]
    if cut:
        yield f"A seed that one column lacks is left out of the whole row, in: {_titles(cut)}."
    unpaired = [row for row in rows if not row.complete and len(row.cells) == len(table.targets)]
    if unpaired:
        yield f"The mean is taken seed by seed, and the columns share no seed in: {_titles(unpaired)}."


def score_notes(table: Table) -> Iterator[str]:
    """Yield the notes that a run's table has too."""
    rows, columns = table.measured_rows, table.shown()
    cells = [cell for row in rows for cell in row.cells.values()]
    groups = [(panel, group) for panel in table.panels for group in panel.measured]
    if any(cell.tied is not None for cell in cells):
        test = f"paired test at 5%, corrected for {plural(table.comparisons, 'comparison')}"
        yield f"Bold: the best. {TIED}: {SIGNS[TIED]} ({test})."
    elif table.comparisons:
        yield "Bold: the highest mean. A significance test needs two shared seeds whose scores differ."
    if any(cell.sign == UNTESTED for cell in cells):
        yield f"{UNTESTED}: {SIGNS[UNTESTED]}, for lack of a complete row or of two shared seeds whose scores differ."
    if GAIN in columns and any(GAIN in row.cells for row in rows):
        control = " (ERM, if fine-tuned)" if any(row.method == "erm" for row in rows) else ""
        yield f"{table.heading(GAIN)}: points over no pretraining{control}, paired by seed, with the 95% interval."
    if any(len({row.seeds for row in group.rows if row.complete}) > 1 for _, group in groups):
        yield "Some rows are ranked on different seeds, and a seed with easier labels raises its row's mean."
    metrics = [table.heading(column) for column in table.metrics if column in columns]
    if metrics:
        yield f"The evaluator's own metrics are means over the targets: {', '.join(metrics)}."
    for panel, group in groups:
        for setting, cell in group.controls.items():
            where = ", ".join(filter(None, [panel.title if len(table.panels) > 1 else "", setting]))
            score = f"No pretraining scores {cell.summary.text()} over {plural(cell.summary.n, 'seed')}"
            yield f"{score} ({where})." if where else f"{score}."
    yield from row_notes(rows)


def footnotes(rows: Sequence[Row]) -> Iterator[str]:
    """Explain the marks that these rows have."""
    if any(RECONSTRUCTED in row.marks for row in rows):
        yield f"{RECONSTRUCTED} Reconstructed: parts of the method are unchecked against its paper or code."
    if any(MIXED_CODE in row.marks for row in rows):
        yield f"{MIXED_CODE} Pretrained with more than one version of the code."
    leaks = [result for row in rows for result in row.results if result.record.target_seen]
    if any(not result.undetected_copies for result in leaks):
        yield f"{SAW_TARGET} Its training data included the target domain, or copies of test images."
    copies = max((result.undetected_copies for result in leaks), default=0)
    if copies:
        images = plural(copies, "test image")
        yield f"{SAW_TARGET} Measured before runs checked for duplicates: its sources held copies of up to {images}."


def row_notes(rows: Sequence[Row]) -> Iterator[str]:
    """Yield the caveats that go with these rows in any table."""
    records = [result.record for row in rows for result in row.results]
    yield from footnotes(rows)
    if any(row.progress != 100 for row in rows):
        yield "A score during pretraining is not that of a shorter run: the learning rate had not decayed yet."
    yield from _precisions(rows)
    yield from _data_notes(records)
    if records[0].preset == "smoke":
        yield "The smoke preset barely trains, so its scores rank nothing."
    else:
        fit = min((record.train_accuracy for record in records if record.evaluator == "finetune"), default=100)
        if fit < _MIN_TRAIN_ACCURACY:
            yield f"Fine-tuning underfits: training accuracy is as low as {fit:.0f}%, so the budget limits its scores."
    inits = sorted({record.init for record in records if record.target_seen is None and record.init != "scratch"})
    if inits:
        yield f"The training data of these initial weights is unknown, and may hold target images: {join_names(inits)}."
    if any(record.older_code for record in records):
        yield "Some results were computed by older code (--accept-old-code)."
    yield from _tuning_notes([record for record in records if record.tuning])


def _precisions(rows: Sequence[Row]) -> Iterator[str]:
    """Precision does not split rows or groups, so only this note shows that it differs."""
    for stage, title in (("pretraining", "Pretraining"), ("evaluation", "Fine-tuning")):
        by_precision: dict[str, list[Row]] = {}
        for row in rows:
            for job in (getattr(result.record, stage) for result in row.results):
                if job.steps:
                    by_precision.setdefault(job.precision, []).append(row)
        if len(by_precision) > 1:
            parts = [f"{precision} in {_titles(own)}" for precision, own in sorted(by_precision.items())]
            yield f"{title} precision differs: {'; '.join(parts)}."


def label_notes(rows: Sequence[Row]) -> Iterator[str]:
    records = [result.record for row in rows for result in row.results]
    draws = sorted({len(record.draws) for record in records if len(record.draws) > 1})
    if draws:
        yield f"A frozen encoder's score on a subset of labels averages {' or '.join(map(str, draws))} draws per seed."
    rounded_up = {
        (record.label_fraction, record.n_labeled)
        for record in records
        if record.label_fraction not in (None, 1) and record.n_labeled == record.n_classes * len(record.sources)
    }
    if rounded_up:
        counts = join_names([f"{count} labels at {100 * (fraction or 0):g}%" for fraction, count in sorted(rounded_up)])
        yield f"Fractions are rounded up, here to one label for each class and source: {counts}."


def _data_notes(records: Sequence[Record]) -> Iterator[str]:
    datasets = [own[0] for own in grouped(records, lambda record: record.data_sha256)]
    for record in datasets:
        if record.synthetic:
            which = f" of {record.protocol}" if len(datasets) > 1 else ""
            yield f"The images{which} are synthetic, so these scores say nothing about real data."
        if record.dataset in DATASETS and DATASETS[record.dataset].remark:
            yield DATASETS[record.dataset].remark
        if record.data_departure:
            yield f"Not the official {record.dataset}: {record.data_departure}."
    skipped = sum(record.n_skipped for record in datasets)
    if skipped:
        yield f"Unreadable images left out: {skipped:,}."
    seen = {record.target: record.n_seen for record in records if record.n_seen}
    if seen:
        yield f"Test images that are also source images: {', '.join(f'{n:,} of {t}' for t, n in seen.items())}."
    if copies_text(records):
        yield f"Copies of test images left out of the sources: {copies_text(records)}."


def copies_text(records: Iterable[Planned]) -> str:
    """Say how many copies were left out, once for all targets that share their sources."""
    counts = []
    for sharing in grouped((record for record in records if record.n_copies), lambda record: tuple(record.sources)):
        targets = join_names(sorted({record.target for record in sharing}))
        counts.append(f"{sharing[0].n_copies:,} for {targets}")
    return "; ".join(counts)


def _tuning_notes(records: Sequence[Record]) -> Iterator[str]:
    searches = list({record.cell_id: record.tuning for record in records if record.tuning}.values())
    for rule in sorted({search.rule for search in searches}):
        most = max(search.n_labels for search in searches if search.rule == rule)
        fewest = min(record.n_labeled for record in records if record.tuning and record.tuning.rule == rule)
        if rule == "oracle":
            yield "The oracle rule tuned on the target, so its rows are an upper bound."
        elif most:
            caveat = f", although a classifier here trains on as few as {fewest:,}" if fewest < most else ""
            yield f"The {rule} rule chose hyperparameters with up to {plural(most, 'source label')}{caveat}."
    edges = [search.at_edge for search in searches if search.at_edge]
    if edges:
        keys = join_names(list(dict.fromkeys(key for own in edges for key in own)))
        yield f"Best trials at the edge of a range: {len(edges):,} of {len(searches):,}, in {keys}."
    diverged = sum(trial.score is None for search in searches for trial in search.history)
    if diverged:
        yield f"Trials that diverged, and so lost: {diverged:,} of {sum(search.trials for search in searches):,}."
