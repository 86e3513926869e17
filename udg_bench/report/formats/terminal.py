"""For the terminal: the tables of `leaderboard`, `run` and `compare`."""

from collections.abc import Collection, Iterator, Sequence

from rich.text import Text

from udg_bench.progress import one_line, plural
from udg_bench.report.compare import Comparison
from udg_bench.report.formats.lines import HOLES_NOTE, WORDS, Field, blocks, headings, setup_line
from udg_bench.report.headline import headline
from udg_bench.report.stats import number, span
from udg_bench.report.table import Panel, Table

Line = Sequence[Text] | Text  # a text for each column, or one that spans them all


def aligned(lines: Sequence[Line], left: Collection[int] = (0,)) -> Text:
    """Columns, with lines between them that span all. rich's tables have no such lines, and are slow when long."""
    widths = [
        max(text.cell_len for text in column)
        for column in zip(*(c for c in lines if not isinstance(c, Text)), strict=True)
    ]
    out = []
    for line in lines:
        if not isinstance(line, Text):
            pads = [" " * (width - text.cell_len) for text, width in zip(line, widths, strict=True)]
            pairs = [
                (text, pad) if i in left else (pad, text) for i, (text, pad) in enumerate(zip(line, pads, strict=True))
            ]
            line = Text.assemble(*(piece for pair in pairs for piece in ("  ", *pair)))
            line.rstrip()
        out.append(line)
    return Text("\n").join(out)


def _counts(table: Table, panel: Panel, columns: Sequence[str]) -> Iterator[list[Field]]:
    """The lines that give each target's numbers of scored images and of labels, where all rows agree on them."""
    rows = [row for group in panel.measured for row in group.rows]
    for title, key in (("scored images", "total"), ("labels", "n_labeled")):
        texts = []
        for column in columns:
            cells = [row.cells[column] for row in rows if column in row.cells and column in table.targets]
            counts = {getattr(record, key) for cell in cells for record in cell.records}
            texts.append(f"{counts.pop():,}" if len(counts) == 1 else "")
        if any(texts):
            yield [Field(text) for text in (title, *texts)]


def _panel(table: Table, panel: Panel) -> Text:
    columns = table.shown(panel)
    groups = list(blocks(table, panel))
    signed = {position for _, own in groups for line in own for position, field in enumerate(line) if field.sign}

    def texts(line: Sequence[Field], style: str = "") -> list[Text]:
        """A column in which some score has a sign leaves room for one in every line."""
        return [
            Text(field.text + field.sign.ljust(1 if position in signed else 0), "bold" if field.bold else style)
            for position, field in enumerate(line)
        ]

    lines: list[Line] = [Text(one_line(panel.title), "bold")]
    answer = " ".join(headline(table, panel)).strip()
    if answer:
        lines.append(Text(one_line(answer)))
    lines.append(texts([Field(text) for text in headings(table, columns)], "dim"))
    if not table.mean_over:
        lines += [texts(line, "dim") for line in _counts(table, panel, columns)]
    for heading, own in groups:
        if heading:
            lines.append(Text(f"  -- {heading}", "italic"))
        lines += map(texts, own)
    return aligned(lines, {0, *(position for position, column in enumerate(columns, 1) if column in WORDS)})


def scores(table: Table) -> Iterator[Text]:
    """A table's title and its panels."""
    title = Text.assemble((one_line(table.caption or table.title), "bold"))
    if table.setup:
        title.append(f"\n{setup_line(table)}")
    yield title
    for panel in table.panels:
        yield _panel(table, panel)


def leaderboard(tables: Sequence[Table]) -> Iterator[Text | str]:
    for table in tables:
        yield from scores(table)
        holes = [HOLES_NOTE, *(f"  {command}" for command in table.commands)] if table.commands else []
        yield "\n".join(map(one_line, [*table.notes, *holes]))


def comparisons(found: Sequence[Comparison]) -> Iterator[Text | str]:
    for comparison in found:
        lines: list[Line] = [Text(one_line(comparison.title), "bold")]
        titles = ["", comparison.a, comparison.b, "difference", "95% interval", "corrected", "n", ""]
        lines.append([Text(one_line(title), "dim") for title in titles])
        for d in comparison.differences:
            intervals = (span(interval) if interval else "-" for interval in (d.interval, d.corrected_interval))
            texts = [d.column, number(d.a), number(d.b), number(d.difference, True), *intervals, str(len(d.seeds))]
            lines.append([Text(one_line(text)) for text in (*texts, d.verdict)])
        lines += [Text(one_line(text)) for text in (comparison.caveat, comparison.conclusion) if text]
        yield aligned(lines)
    noises = {d.noise for comparison in found for d in comparison.differences}
    covered = {
        "seeds and images": "Intervals cover the noise of seeds and of test images, both paired.",
        "images": "With one seed, an interval covers the test images alone.",
        "seeds": "Where records do not say which of the same images were right, an interval is Student's, over seeds.",
    }
    notes = [
        "Differences are in points, paired by seed.",
        *(text for noise, text in covered.items() if noise in noises),
        f"Verdicts go by the interval that is corrected for the {plural(found[0].comparisons, 'comparison')} above.",
    ]
    yield "\n".join(notes)
