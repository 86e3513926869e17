"""What a reader must know about a table's records."""

from collections.abc import Iterable, Iterator, Sequence

from udg_bench.data.datasets import DATASETS
from udg_bench.progress import enumerated, plural
from udg_bench.report.commands import is_shipped
from udg_bench.report.row_identity import CONTROLS, grouped
from udg_bench.report.searches import search_notes
from udg_bench.report.stats import number
from udg_bench.report.table import AVERAGE, COMPUTE, GAIN, MEAN, MEAN_RANK, OVERALL, TIED, UNTESTED, Group, Row, Table
from udg_bench.store.records import Planned, Record

RECONSTRUCTED, MIXED_CODE, SAW_TARGET = "†", "‡", "§"
_FOOTNOTES = {
    RECONSTRUCTED: "Reconstructed: parts of the method are our guess, unchecked against its paper or code.",
    MIXED_CODE: "Its encoders were pretrained by more than one version of the code.",
    SAW_TARGET: "Its pretraining or its labels included the target, or copies of scored images.",
}
_FITTED = 90  # per cent of the labels


def marks(records: Sequence[Record]) -> str:
    """Of one row. Only the records of releases can mix code in a row, since they did not tell it apart.

    A shipped method's two kinds of digest cannot be compared, and its golden tests vouch for both.
    """
    jobs = [record.pretraining for record in records if record.pretraining.steps and record.code is None]
    kinds = grouped(jobs, lambda job: job.machinery is None and is_shipped(records[0].method))
    mixed = any(len({(job.code_sha256, str(sorted((job.machinery or {}).items()))) for job in k}) > 1 for k in kinds)
    leaked = any(record.target_seen for record in records)
    applies = {RECONSTRUCTED: records[0].facts.reconstructed, MIXED_CODE: mixed, SAW_TARGET: leaked}
    return "".join(mark for mark in applies if applies[mark])


def table_notes(table: Table) -> Iterator[str]:
    """On the rows and columns that it shows."""
    rows, columns = [row for row in table.rows if row.results], table.shown()
    records = [result.record for row in rows for result in row.results]
    if not records:
        yield "Accuracy in per cent."
        return
    sizes = " or ".join(map(str, sorted({row.image_size for row in rows if row.image_size})))
    at_size = f", at {sizes} pixels" if sizes else ""
    yield f"Accuracy in per cent{at_size}: the mean and standard deviation over seeds."
    yield from score_notes(table)
    if table.mean_over:
        yield from _mean_notes(table)
    elif not table.is_ablation and AVERAGE in columns:
        overall = f", and {OVERALL} the accuracy over all their images" if OVERALL in columns else ""
        yield f"{table.heading(AVERAGE)} is the mean over the targets{overall}."
    if is_only_controls(table):
        yield f"No row was pretrained here: these are initial weights, scored under preset {table.preset}."
    if COMPUTE in columns:
        yield _compute(table, records)
    if any(len(panel.measured) > 1 for panel in table.panels):
        yield "Rows are ranked only within their group, which shares its initialisation and its budget."
    if any(_differ_in_seeds(group) for panel in table.panels for group in panel.measured):
        yield "Some rows are ranked together on different seeds, and a seed with easier labels lifts its row's mean."
    replaced = sum(row.replaced for row in rows)
    if replaced:
        yield f"Where two records fill one cell and seed the newer counts: {replaced:,} left out."
    own = [row for row in rows if not row.is_reference]
    if 0 < len(own) < len(rows) and not table.is_ablation:
        names = enumerated(list(dict.fromkeys(row.name for row in own)), 12)
        yield f"Your own runs: {names}. The other measured rows are reference records, which yours never replace."


def _differ_in_seeds(group: Group) -> bool:
    return len({row.seeds for row in group.rows if row.complete}) > 1


def is_only_controls(table: Table) -> bool:
    return all(row.method in CONTROLS for row in table.rows if row.results)


def _mean_notes(table: Table) -> Iterator[str]:
    rows = [row for row in table.rows if row.results]
    columns = enumerated(list(map(table.heading, table.targets)), len(table.targets))
    yield (
        f"Each of {columns} is a mean over its targets. {table.heading(MEAN)} weighs these {table.mean_over} equally, "
        "and a row that lacks one has no mean."
    )
    if MEAN_RANK in table.shown():
        yield f"{table.heading(MEAN_RANK)} is a row's mean place in those columns, among the rows that have them all."
    cut = [row.title for row in rows if row.complete and any(part.seeds != row.seeds for part in row.parts.values())]
    if cut:
        names = enumerated(list(dict.fromkeys(cut)), 12)
        yield f"A seed that one column lacks is left out of the whole row, in: {names}."
    unpaired = [row.title for row in rows if not row.complete and len(row.cells) == len(table.targets)]
    if unpaired:
        names = enumerated(list(dict.fromkeys(unpaired)), 12)
        yield f"A mean is taken seed by seed, and the columns share no seed in: {names}."


def score_notes(table: Table) -> Iterator[str]:
    """Those that a run's table has too."""
    rows = [row for row in table.rows if row.results]
    records = [result.record for row in rows for result in row.results]
    yield from _chance(table)
    yield from _bold(table)
    if GAIN in table.shown() and any(GAIN in row.cells for row in rows):
        tuned = ", and tuned alike where that has been run" if any(record.tuning for record in records) else ""
        yield f"{table.heading(GAIN)} is over no-pretrain from the same initialisation, paired by seed{tuned}."
    metrics = [table.heading(column) for column in table.metrics if column in table.shown()]
    if metrics:
        yield f"The evaluator's own measures are means over the targets: {', '.join(metrics)}."
    for panel in table.panels:
        for control in filter(None, (group.control for group in panel.groups)):
            score = f"{control.summary.text()} over {plural(len(control.by_seed), 'seed')}"
            yield f"From the same initialisation as {panel.title}, no-pretrain gives {score}."
    yield from row_notes(rows)


def row_notes(rows: Sequence[Row]) -> Iterator[str]:
    """The notes that go with these measured rows, in whichever table they stand."""
    yield from (f"{mark} {text}" for mark, text in _FOOTNOTES.items() if any(mark in row.marks for row in rows))
    records = [result.record for row in rows for result in row.results]
    yield from _draws(records)
    yield from _fewest_labels(records)
    if any(row.progress != 100 for row in rows):
        yield "A score from within a pretraining is not that of a shorter run: the learning rate had not come down."
    yield from _caveats(records)
    yield from _precisions(rows)
    yield from search_notes(rows)


def _precisions(rows: Sequence[Row]) -> Iterator[str]:
    """Precisions share rows and groups, so only this note shows that they differ."""
    titles: dict[str, list[str]] = {}
    for row in rows:
        for result in row.results:
            if result.record.pretraining.steps:
                titles.setdefault(result.record.pretraining.precision, []).append(row.title)
    if len(titles) > 1:
        parts = [f"{precision} in {enumerated(sorted(set(titles[precision])), 12)}" for precision in sorted(titles)]
        yield f"The pretrainings differ in precision: {'; '.join(parts)}."


def _draws(records: Sequence[Record]) -> Iterator[str]:
    counts = sorted({len(record.draws) for record in records if len(record.draws) > 1})
    if counts:
        draws = " or ".join(map(str, counts))
        yield f"Where a frozen encoder gets only some of the labels, a seed's score is the mean over {draws} draws."


def _fewest_labels(records: Sequence[Record]) -> Iterator[str]:
    """Small classes get far more labels than the fraction in the heading says."""
    counts: dict[float, set[int]] = {}
    for record in records:
        fraction = record.label_fraction
        if fraction and fraction < 1 and record.n_labeled == record.n_classes * len(record.sources):
            counts.setdefault(fraction, set()).add(record.n_labeled)
    if counts:
        parts = [f"{' or '.join(map(str, sorted(counts[f])))} labels at {100 * f:g}%" for f in sorted(counts)]
        yield f"A fraction is rounded up, so some scores have one label of each class and source: {enumerated(parts)}."


def _chance(table: Table) -> Iterator[str]:
    if table.main in table.chance:
        yield f"Chance is {number(table.chance[table.main])}: always answering a target's commonest class."
    elif table.chance:
        known = enumerated([f"{number(value)} on {table.heading(target)}" for target, value in table.chance.items()])
        yield f"Chance is {known}: always answering a target's commonest class."
    elif table.uniform_chance:
        yield f"Chance is {number(table.uniform_chance)} for a random answer; the commonest class may give more."


def _bold(table: Table) -> Iterator[str]:
    rows = [row for row in table.rows if row.results]
    tested = [cell for row in rows for cell in row.cells.values() if cell.tied is not None]
    field = "grid" if table.is_ablation else "column and group"
    if tested:
        older = sum(any(record.hits is None for record in cell.records) for cell in tested)
        pairing = "seed" if older == len(tested) else "seed and by image"
        if 0 < older < len(tested):
            pairing += " where records allow"
        yield (
            f"Bold is the highest mean of its {field}. Beside it, {TIED} marks a score that cannot be told from it, "
            f"and a lower one without a sign is beaten: paired by {pairing}, at 95%, corrected for the table's "
            f"{plural(table.comparisons, 'comparison')}."
        )
    elif table.comparisons:
        yield f"Bold is the highest mean of its {field}. No gap could be tested, so no score is known to be beaten."
    if any(cell.sign == UNTESTED for row in rows for cell in row.cells.values()):
        yield (
            f"{UNTESTED} marks a score that was not tested: its row has a hole, or shares fewer than two seeds with "
            "the highest, or their seeds do not differ."
        )
    if any(len(row.seeds) == 1 for row in rows):
        yield "One seed cannot speak for seed noise: a row that has only one is never told apart from another."


def _caveats(records: Sequence[Record]) -> Iterator[str]:
    first = records[0]
    data_sets = [own[0] for own in grouped(records, lambda record: record.data_sha256)]
    synthetic = [record.protocol for record in data_sets if record.synthetic]
    if synthetic:
        which = f" of {enumerated(synthetic)}" if len(data_sets) > 1 else ""
        yield f"The images{which} are synthetic: these numbers say nothing about real data."
    if first.preset == "smoke":
        yield "The smoke preset barely trains: it tests the plumbing and ranks nothing."
    fits = [record.train_accuracy for record in records if record.evaluator == "finetune"]
    if fits and min(fits) < _FITTED and first.preset != "smoke":
        yield f"Fine-tuning got as few as {min(fits):.0f}% of its own labels right: the budget limits those scores."
    for record in data_sets:
        if record.dataset in DATASETS and DATASETS[record.dataset].remark:
            yield DATASETS[record.dataset].remark
        if record.data_departure:
            yield f"Not the official {record.dataset}: {record.data_departure}."
    skipped = sum(record.n_skipped for record in data_sets)
    if skipped:
        yield f"Unreadable images left out: {skipped:,}."
    seen = {record.target: record.n_seen for record in records if record.n_seen}
    if seen:
        yield f"Scored images that are also source images: {', '.join(f'{n:,} of {t}' for t, n in seen.items())}."
    copies = copies_text(records)
    if copies:
        yield f"Copies of scored images that were left out of the sources: {copies}."
    inits = sorted({record.init for record in records if record.target_seen is None and record.init != "scratch"})
    if inits:
        yield f"The training data of these initial weights is unknown, and may hold target images: {enumerated(inits)}."
    if any(record.older_code for record in records):
        yield "Some results were computed by older code (--accept-old-code)."


def copies_text(records: Iterable[Planned]) -> str:
    """How many were left out, once for all the targets that share their sources."""
    counts = []
    for sharing in grouped((record for record in records if record.n_copies), lambda record: tuple(record.sources)):
        targets = " and ".join(dict.fromkeys(record.target for record in sharing))
        counts.append(f"{sharing[0].n_copies:,} for {targets}")
    return "; ".join(counts)


def _compute(table: Table, records: Sequence[Record]) -> str:
    search = " or the trials that lost a search" if any(record.tuning for record in records) else ""
    return f"{table.heading(COMPUTE)} is the counted work of one pretraining, without its scoring{search}."
