"""The tables of `run`, `leaderboard` and `compare`, fitted to the terminal's width (80 columns when piped)."""

import itertools
import re
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from udg_bench.progress import one_line, plural, value_text
from udg_bench.protocols.kinds import kind_of
from udg_bench.report.compare import Comparison
from udg_bench.report.formats import text
from udg_bench.report.formats.text import Field
from udg_bench.report.layout import merge_imported_weights
from udg_bench.report.notes import UNITS, label_notes, score_notes
from udg_bench.report.ranking import headline, rank
from udg_bench.report.row_identity import CONTROLS, grouped
from udg_bench.report.stats import Summary, number, span
from udg_bench.report.table import COMPUTE, OVERALL, RANK, SEEDS, SOURCE_VAL, Panel, Table
from udg_bench.report.tabulate import Tabulator
from udg_bench.store.records import Planned, Record

Line = Sequence[Field] | Text  # a field for each column, or a heading that spans them all
_NARROW_NAMES, _WIDEST_COLUMN = 20, 40  # longer texts are wrapped


def _width() -> int:
    return max(shutil.get_terminal_size().columns, 70)


def _break(line: str, width: int, indent: str = "") -> list[str]:
    """Break a line, but not inside short brackets such as an interval's, nor before a footnote mark."""
    glued = re.sub(r"[\[(][^])]{,18}[])]| [†‡§]", lambda found: found[0].replace(" ", "\0"), one_line(line))
    parts = textwrap.wrap(glued, width, subsequent_indent=indent, break_on_hyphens=False)
    return [part.replace("\0", " ") for part in parts]


def _wrap(paragraphs: Iterable[str], style: str = "", indent: str = "  ") -> Text:
    return Text("\n".join(line for paragraph in paragraphs for line in _break(paragraph, _width(), indent)), style)


def _join(parts: Iterable[Text]) -> Text:
    return Text("\n").join(part for part in parts if part.plain)


def _grid(titles: Sequence[str], body: Sequence[Line]) -> Text:
    """Align columns. Those that do not fit continue in further blocks, which repeat the first column."""
    header = [Field(title) for title in titles]
    columns = list(zip(header, *(line for line in body if not isinstance(line, Text)), strict=True))
    gaps = [2 + any(field.sign for field in column) for column in columns]  # with room for a sign
    widths = [max(1, *(cell_len(field.text) for field in column)) for column in columns]
    if sum(gaps) + sum(widths) > _width():  # wrap the headings and the names
        for position, (title, *fields) in enumerate(columns[1:], 1):
            texts = [*title.text.split(), *(field.text for field in fields)]
            widths[position] = min(max(1, *map(cell_len, texts)), _WIDEST_COLUMN)
        widths[0] = min(widths[0], max(_NARROW_NAMES, _width() - sum(gaps) - sum(widths[1:])))
    blocks = [[0]]
    for position in range(1, len(columns)):
        if sum(gaps[other] + widths[other] for other in [*blocks[-1], position]) > _width():
            blocks.append([0])
        blocks[-1].append(position)

    def draw(line: Line, block: list[int]) -> Iterator[Text]:
        if isinstance(line, Text):
            yield line
        elif any(line[position].text for position in block[1:] or block):
            broken = [_break(line[position].text, widths[position]) for position in block]
            for name, *parts in itertools.zip_longest(*broken, fillvalue=""):
                drawn = Text("  " + set_cell_size(name, widths[0]), "dim" if line is header else "")
                for position, part in zip(block[1:], parts, strict=True):
                    drawn.append(" " * (2 + widths[position] - cell_len(part)))
                    drawn.append(part, "bold" if line[position].bold else "")
                    drawn.append((line[position].sign if part else "").ljust(gaps[position] - 2))
                drawn.rstrip()
                yield drawn

    return Text("\n\n").join(Text("\n").join(t for line in (header, *body) for t in draw(line, b)) for b in blocks)


def _count_line(table: Table, columns: Sequence[str], title: str, panels: Sequence[Panel], key: str) -> list[Field]:
    """Return each target's number of test images or labels, where all rows agree on it."""
    rows = [row for panel in panels for group in panel.measured for row in group.rows]
    line = [Field(title)]
    for column in columns:
        cells = [row.cells[column] for row in rows if column in row.cells and column in table.targets]
        counts = {getattr(record, key) for cell in cells for record in cell.records}
        line.append(Field(f"{counts.pop():,}" if len(counts) == 1 else ""))
    return line


def _scores(table: Table, panels: Sequence[Panel], with_counts: bool = True) -> Text:
    """Return one grid for some panels. If there are several, each gets a heading inside it."""
    columns, body = table.shown(*panels), list[Line]()
    with_counts = with_counts and not table.is_ablation and not table.mean_over
    for panel in panels:
        if len(panels) > 1:
            body.append(_wrap([panel.title], "bold"))
        for group in text.shown_groups(table, panel):
            if text.group_heading(table, group):
                body.append(_wrap([text.group_heading(table, group)], "italic"))
            body += [text.fields(table, group, row, columns) for row in group.rows]
    footer = [text.chance_line(table, columns)]
    if with_counts:
        counts = [(f"labels, {own[0].amount}", own, "n_labeled") for own in grouped(panels, lambda p: p.labels)]
        footer += [_count_line(table, columns, *count) for count in [("test images", panels, "total"), *counts]]
    if any(panel.measured for panel in panels) and any(footer):
        if len(panels) > 1 or len(panels[0].groups) > 1:
            body.append(Text())
        body += filter(None, footer)
    return _grid(text.headings(table, columns), body)


def _title(table: Table, *lines: str) -> Text:
    return _join([_wrap([table.caption or table.title], "bold"), _wrap([text.setup_line(table), *lines])])


def _command(command: str) -> str:
    """Break a command between its options, so that it still runs when pasted into a shell."""
    lines = [" "]
    for option in re.findall(r"(?:'[^']*'|[^'])+?(?= --|$)", one_line(command)):  # never inside quotes
        if len(lines[-1]) + len(option) + 3 > _width():
            lines.append("   ")
        lines[-1] += f" {option.strip()}"
    return " \\\n".join(lines)


def leaderboard(tables: Sequence[Table]) -> Iterator[Text]:
    for table in tables:
        yield _title(table)
        for panel in table.panels:
            answer = _wrap([" ".join(headline(table, panel))], indent="")
            yield _join([_wrap([panel.title], "bold"), answer, _scores(table, [panel])])
        commands = [Text(_command(command)) for command in table.commands]
        yield _join([_wrap([*table.notes, text.MISSING_NOTE if commands else ""]), *commands])


def report(records: Sequence[Record], planned: Sequence[Planned]) -> Iterator[Text]:
    """Yield what a run prints: a title, one table of scores, what they show, and diagnostics.

    `planned` also has the cells whose jobs failed.
    """
    for table in Tabulator(records).tables(list(dict.fromkeys(record.target for record in planned))):
        merge_imported_weights(table)
        rows, first = table.measured_rows, table.measured_rows[0].plainest.record
        is_brief = table.preset == "quickstart"  # a first run shows only the scores
        seed_counts = {len(row.seeds) for row in rows}
        table.hidden_columns = [COMPUTE]
        if not any(group.compares_weights for panel in table.panels for group in panel.groups):
            table.hidden_columns.append(RANK)
        # Accuracy over all targets' images means little unless one classifier serves them all.
        has_fixed_sources = first.protocol_definition.sources or table.sources
        if is_brief or not (kind_of(first.kind).is_target_unseen and has_fixed_sources):
            table.hidden_columns.append(OVERALL)
        units = UNITS
        if is_brief:
            table.hidden_columns.append(SOURCE_VAL)
        if len(seed_counts) == 1 and not table.is_ablation:
            table.hidden_columns.append(SEEDS)
            count = seed_counts.pop()
            units = UNITS.replace("seeds", f"{count} seeds") if count > 1 else "Accuracy (%), one seed"
        rank(table)

        yield _title(table, f"{table.panels[0].title}." if len(table.panels) == 1 else "", f"{units}.")
        yield _scores(table, table.panels, with_counts=not is_brief)
        yield from _headlines(table)
        if not is_brief and not table.is_ablation:
            yield from _diagnostics(table)
        yield from _searches(table)
        fine_tuned = {record.method for record in planned if record.evaluator == "finetune"}
        notes = [*score_notes(table), *([] if is_brief else label_notes(rows))]
        if not table.is_ablation and not any(record.method in CONTROLS for record in (*records, *planned)):
            notes.append("To see each row's gain, add no-pretrain to --method.")
        elif not table.is_ablation and fine_tuned and fine_tuned.isdisjoint(CONTROLS):
            notes.append("To see the gain of a fine-tuned row, add erm to --method.")
        if notes:
            yield _wrap(notes)


def _headlines(table: Table) -> Iterator[Text]:
    """Yield the headline of each panel that compares something. A lone score needs no sentence."""
    panels = [p for p in table.panels if table.is_ablation or sum(len(group.rows) for group in p.measured) > 1]
    if len(table.panels) > 1 and panels:
        yield _wrap(" ".join([f"{panel.title}:", *headline(table, panel)]) for panel in panels)
    elif panels:
        yield _wrap([" ".join(headline(table, panels[0]))], indent="")


def _diagnostics(table: Table) -> Iterator[Text]:
    """Yield the diagnostics of each finished row's frozen encoders, averaged over the targets."""
    rows = [row for row in table.rows if row.complete and row.progress == 100]
    if not rows:
        return
    sources = len(rows[0].plainest.record.sources)
    invariant = f", chance {100 / sources:.1f}" if sources > 1 else ""
    lines = []
    for row, *_ in grouped(rows, lambda row: (row.name, row.title)):
        line = [text.row_label(row)]
        for key in ("domain_accuracy", "effective_rank"):
            values = [[getattr(r.record, key) for r in own] for own in grouped(row.results, lambda r: r.seed)]
            line.append(
                text.MISSING if any(None in own for own in values) else Summary.of([*map(fmean, values)]).text()
            )
        lines.append(list(map(Field, line)))
    yield _grid(["Frozen features", f"Domain accuracy{invariant}", "Effective rank"], lines)


def _searches(table: Table) -> Iterator[Text]:
    """Yield, for each tuned row, the best trial of each of its searches."""
    searches = [
        (", ".join(filter(None, [panel.subject, row.name])), f"{own[0].place[1] or own[0].target}, {panel.amount}", t)
        for panel in sorted(table.panels, key=lambda panel: (panel.fraction or 0, panel.shots or 0))
        for group in panel.groups
        for row in group.rows
        for own in grouped(row.results, lambda result: (result.target, result.place))
        if (t := own[0].record.tuning) and t.winner
    ]
    if searches:
        yield _wrap(["What each search chose, and its selection score. * is at the edge of its range."])
    for of_row in grouped(searches, lambda search: search[0]):
        keys, lines = list(dict.fromkeys(key for *_, tuning in of_row for key in tuning.chosen)), []
        for _, where, tuning in of_row:
            scores = [tuning.history[trial - 1].score for trial in (tuning.winner or 1, 1)]
            chosen = {key: value_text(value) + "*" * (key in tuning.at_edge) for key, value in tuning.chosen.items()}
            line = [where, str(tuning.winner), *("diverged" if score is None else number(score) for score in scores)]
            lines.append([Field(part) for part in (*line, *(chosen.get(key, "") for key in keys))])
        yield _join([_wrap([of_row[0][0]], "bold"), _grid(["Search", "Best trial", "Score", "Default", *keys], lines)])


def comparisons(found: Sequence[Comparison]) -> Iterator[Text]:
    for comparison in found:
        lines = []
        for d in comparison.differences:
            interval = span(d.corrected_interval) if d.corrected_interval else text.MISSING
            verdict = d.verdict
            if verdict.endswith(" is better"):
                verdict = "A is better" if d.difference > 0 else "B is better"
            level = f"{100 - float(f'{100 - d.corrected_level:.2g}'):g}%"
            line = [d.column, number(d.a), number(d.b), number(d.difference, True), interval, level, str(len(d.seeds))]
            lines.append([Field(part) for part in (*line, verdict)])
        grid = _grid(["", "A", "B", "A-B", "Interval", "Level", "n", "Verdict"], lines) if lines else Text()
        names = _wrap([f"A: {comparison.a}", f"B: {comparison.b}"])
        yield _join([_wrap([comparison.title], "bold"), names, grid, _wrap([comparison.caveat, comparison.conclusion])])
    noises = {d.noise for comparison in found for d in comparison.differences}
    coverage = {
        "seeds and images": "Intervals cover the variance from seeds and from test images.",
        "images": "With one seed, an interval covers only the test images.",
        "seeds": "Where rows cannot be paired by image, the interval is Student's, over seeds.",
    }
    correction = f"Intervals are corrected for the {plural(found[0].comparisons, 'comparison')} above."
    if len({d.corrected_level for comparison in found for d in comparison.differences}) > 1:
        correction += " The main column has a lower level than the others, so a smaller gap is significant there."
    yield _wrap(
        ["Differences are in points, paired by seed.", *(coverage[n] for n in coverage if n in noises), correction]
    )
