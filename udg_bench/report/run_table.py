"""What a run prints: the leaderboard of its own records, with its encoders' diagnostics and its searches."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from rich.text import Text

from udg_bench.progress import one_line
from udg_bench.protocols.kinds import kind_of
from udg_bench.report.formats.lines import HOLE, name
from udg_bench.report.formats.terminal import Line, aligned, scores
from udg_bench.report.notes import score_notes
from udg_bench.report.ranking import rank
from udg_bench.report.row_identity import CONTROLS, grouped
from udg_bench.report.searches import EDGE, winners
from udg_bench.report.stats import Summary
from udg_bench.report.table import COMPUTE, OVERALL, RANK, Table
from udg_bench.report.tabulate import Tabulator
from udg_bench.store.records import Planned, Record


def report(records: Sequence[Record], planned: Sequence[Planned]) -> Iterator[Text | str]:
    """The parts to print. `planned` also holds the cells whose jobs failed."""
    for table in Tabulator(records).tables(list(dict.fromkeys(record.target for record in planned))):
        table.hidden_columns = _unwanted_columns(table)
        rank(table)
        yield from scores(table)
        if not table.is_ablation:
            yield from _diagnostics(table)
        yield from _searches(table)
        notes = ["Accuracy in per cent: the mean and standard deviation over n seeds.", *score_notes(table)]
        if not table.is_ablation and not any(record.method in CONTROLS for record in (*records, *planned)):
            notes.append("For each row's gain over its initial weights, add no-pretrain to --method.")
        yield "\n".join(map(one_line, notes))


def _unwanted_columns(table: Table) -> list[str]:
    """Only where one classifier serves all targets does its accuracy over all their images mean much."""
    first = next(row.results[0].record for row in table.rows if row.results)
    has_fixed_sources = bool(first.protocol_definition.sources or table.sources)
    if kind_of(first.kind).IS_TARGET_UNSEEN and has_fixed_sources:
        return [RANK, COMPUTE]
    return [RANK, COMPUTE, OVERALL]


def _diagnostics(table: Table) -> Iterator[Text]:
    """The diagnostics of each finished row's frozen encoders, averaged over the source sets."""
    rows = [row for row in table.rows if row.complete and row.progress == 100]
    if not rows:
        return
    sources = len(rows[0].results[0].record.sources)
    invariant = f" (invariant: {100 / sources:.1f})" if sources > 1 else ""
    titles = ["frozen encoder", f"domain accuracy{invariant}", "effective rank (collapsed: 1)"]
    lines: list[Line] = [[Text(title, "dim") for title in titles]]
    for row, *_ in grouped(rows, lambda row: row.name):
        texts = [name(row).text]
        for key in ("domain_accuracy", "effective_rank"):
            values = [[getattr(r.record, key) for r in own] for own in grouped(row.results, lambda r: r.seed)]
            texts.append(HOLE if any(None in own for own in values) else Summary.of([*map(fmean, values)]).text())
        lines.append([Text(text) for text in texts])
    yield aligned(lines)


def _searches(table: Table) -> Iterator[Text | str]:
    searches = list(winners(table))
    if searches:
        yield f"What each search chose, with the scores that it chose by. {EDGE} is at the edge of its range."
    for title, headings, chosen in searches:
        lines: list[Line] = [Text(one_line(title), "bold"), [Text(one_line(text), "dim") for text in headings]]
        lines += [[Text(one_line(text)) for text in line] for line in chosen]
        yield aligned(lines)
