"""A panel's answer in words: who leads, whether that is beyond noise, and how far above no pretraining."""

from collections.abc import Sequence

from udg_bench.progress import enumerated, plural
from udg_bench.report.notes import SAW_TARGET
from udg_bench.report.row_identity import CONTROLS
from udg_bench.report.stats import Estimate, number, span
from udg_bench.report.table import GAIN, Group, Panel, Row, Table, TableCell

Entry = tuple[str, Row, TableCell]


def _place(table: Table, group: Group, row: Row, column: str) -> str:
    """A cell of an ablation's grid, by name."""
    down = row.title if row.title[:1].isalpha() else f"{table.row_heading} {row.title}".strip()
    if len(table.columns) == 1:
        return down
    return f"{down} ({table.heading(column)})" if len(group.rows) > 1 else table.heading(column)


def _entries(table: Table, group: Group) -> list[Entry]:
    """Best first."""
    if table.is_ablation:
        entries = [(_place(table, group, row, c), row, cell) for row in group.rows for c, cell in row.cells.items()]
        entries = entries if all(row.complete for row in group.rows) else []
    else:
        entries = [(row.title, row, row.cells[table.main]) for row in group.rows if row.complete]
    entries.sort(key=lambda entry: -entry[2].value)
    return [(_in_sentence(title), row, cell) for title, row, cell in entries]


def _in_sentence(title: str) -> str:
    """Without quotes, "DINOv2-S, frozen" would read as two rows, and "No pretraining leads" as none."""
    return f'"{title}"' if "," in title or title.startswith("No ") else title


def headline(table: Table, panel: Panel) -> list[str]:
    """Sentences about the panel's largest group. One that is unfinished, or that the oracle tuned, comes last."""
    every = [(group, _entries(table, group)) for group in panel.measured]
    contests = [(group, entries) for group, entries in every if entries]
    if not contests:
        return ["No row has every score, so none leads."] if panel.measured else []
    contests = [contest for contest in contests if contest[0].rows[0].progress in (100, None)] or contests
    contests = [contest for contest in contests if not contest[0].rows[0].is_upper_bound] or contests
    group, entries = max(contests, key=lambda contest: (len(contest[1]), -contest[0].overrides))
    if len(entries) > 1:
        sentences = [*_lead(entries, _doubt(group, entries)), _margin(table, group, entries[0], entries[0][0])]
        if len(panel.measured) > 1:
            these = f"These are the rows with {group.setting}. " if group.setting else ""
            sentences.append(f"{these}Rows with another setup are ranked apart.")
        return list(filter(None, sentences))
    group, entries = max(contests, key=lambda contest: contest[1][0][2].value)
    name, _, cell = entries[0]
    if len(contests) == 1:
        return [f"{name} scores {number(cell.value)}%.", _margin(table, group, entries[0])]
    return [
        f"{name} is highest, with {number(cell.value)}%.",
        _margin(table, group, entries[0]),
        f"Its setup is {group.setup}.",
        "The rows differ in more than the method, so they are not ranked.",
    ]


def _gain(group: Group, entry: Entry) -> Estimate | None:
    _, row, cell = entry
    if group.control:
        return cell.minus(group.control)
    return row.cells[GAIN].estimate if GAIN in row.cells else None


def _doubt(group: Group, entries: Sequence[Entry]) -> str:
    """The clause for a leader that is not known to beat no pretraining.

    The leader was picked after the fact, so the table's corrected test decides wherever the control took part in it.
    """
    gain = _gain(group, entries[0])
    if not gain:
        return ""
    if gain.seeds.n == 1:
        return ", but one seed cannot tell it from no pretraining"
    is_tied = any(cell.tied for _, row, cell in entries[1:] if row.method in CONTROLS)
    if is_tied or not gain.sign():
        return ", but cannot be told from no pretraining"
    return ""


def _lead(entries: Sequence[Entry], doubt: str) -> list[str]:
    (name, _, best), (second, _, next_best) = entries[:2]
    first, then = number(best.value), number(next_best.value)
    ahead = f"level with {second}" if first == then else f"ahead of {second} with {then}%"
    tied = [other for other, _, cell in entries[1:] if cell.tied]
    untested = [other for other, _, cell in entries[1:] if cell.tied is None]
    if best.tied is None and min(len(best.by_seed), len(next_best.by_seed)) == 1:
        noise = "One seed cannot speak for seed noise, so the lead may not be real."
    elif best.tied is None:
        noise = "The lead cannot be tested: the rows share too few seeds, or their seeds do not differ."
    elif tied:
        seeds = plural(len(best.by_seed), "seed")
        noise = f"The lead is within noise: {seeds} cannot tell {name} from {enumerated(tied)}."
    elif untested:
        noise = (
            f"There are too few seeds to test the lead over {enumerated(untested)}. Over the rest it is beyond noise."
        )
    else:
        noise = "The lead is beyond noise."
    return [f"{name} leads with {first}%, {ahead}{doubt}.", noise]


def _margin(table: Table, group: Group, entry: Entry, subject: str = "That") -> str:
    _, row, cell = entry
    gain = _gain(group, entry)
    parts = []
    if gain:
        interval = gain.interval() if gain.is_testable else None
        bounds = f" (95% interval {span(interval)}, uncorrected)" if interval else ""
        parts.append(f"{_above(gain.seeds.mean)} no pretraining{bounds}")
    if table.main in table.chance:
        parts.append(f"{_above(cell.value - table.chance[table.main])} chance")
    sentences = [f"{subject} is {' and '.join(parts)}."] if parts else []
    if not gain and row.method not in CONTROLS:
        sentences.append("These scores lack its control, which is no-pretrain scored in the same way.")
    if SAW_TARGET in row.marks:
        sentences.append("Its encoder has seen the target.")
    return " ".join(sentences)


def _above(points: float) -> str:
    return f"{number(abs(points))} points {'above' if float(number(points)) >= 0 else 'below'}"
