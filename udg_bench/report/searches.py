"""What the searches behind some records chose."""

from collections.abc import Iterator, Sequence

from udg_bench.progress import enumerated, plural, value_text
from udg_bench.report.row_identity import grouped
from udg_bench.report.stats import number
from udg_bench.report.table import Row, Table
from udg_bench.store.records import Record

EDGE = "*"
_HEADINGS = ("search", "best trial", "its score", "default's score")


def winners(table: Table) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """For each tuned row: its name, some headings, and a line for each of its searches."""
    panels = sorted(table.panels, key=lambda panel: (panel.fraction or 0, panel.shots or 0))
    placed = [(row, panel) for panel in panels for group in panel.groups for row in group.rows if row.results]
    for same in grouped(placed, lambda pair: (pair[1].subject, pair[0].name)):
        searches = []
        for row, panel in same:
            for first, *_ in grouped(row.results, lambda result: (result.target, result.place)):
                tuning = first.record.tuning
                if tuning and tuning.winner:
                    searches.append((panel.amount, first.place[1] or first.target, tuning))
        keys, lines = list(dict.fromkeys(key for *_, tuning in searches for key in tuning.chosen)), []
        for labels, target, tuning in searches:
            scores = [trial.score for trial in tuning.history]
            shown = ["diverged" if s is None else number(s) for s in (scores[(tuning.winner or 1) - 1], scores[0])]
            chosen = {key: value_text(value) for key, value in tuning.chosen.items()}
            chosen |= {key: chosen[key] + EDGE for key in tuning.at_edge if key in chosen}
            lines.append([f"{target}, {labels}", str(tuning.winner), *shown, *(chosen.get(key, "") for key in keys)])
        if lines:
            name = ", ".join(filter(None, [same[0][1].subject, same[0][0].name]))
            yield name, [*_HEADINGS, *keys], lines


def search_notes(rows: Sequence[Row]) -> Iterator[str]:
    tuned = [result.record for row in rows for result in row.results if result.record.tuning]
    for same in grouped(sorted(tuned, key=_rule), _rule):
        most = max(record.tuning.n_labels for record in same if record.tuning)
        rule = _rule(same[0])
        if rule == "oracle":
            yield "The oracle rule chose settings on the target: its rows are an upper bound, not a result."
        elif most:
            fewest = min(record.n_labeled for record in same)
            more = f", although a classifier here learns from as few as {fewest:,}" if fewest < most else ""
            yield f"The {rule} rule chose settings with up to {plural(most, 'label')} of the sources{more}."
    searches = {record.cell_id: record.tuning for record in tuned if record.tuning}.values()
    edges = [tuning.at_edge for tuning in searches if tuning.at_edge]
    if edges:
        keys = enumerated(list(dict.fromkeys(key for own in edges for key in own)))
        yield f"Searches whose winner is at the edge of a range: {len(edges):,} of {len(searches):,}, in {keys}."
    lost = sum(trial.score is None for tuning in searches for trial in tuning.history)
    if lost:
        yield f"Trials that diverged, and so lost: {lost:,} of {sum(tuning.trials for tuning in searches):,}."


def _rule(record: Record) -> str:
    return record.tuning.rule if record.tuning else ""
