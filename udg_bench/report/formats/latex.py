"""LaTeX with booktabs, laid out like the DiMAE paper's tables: two label fractions side by side."""

import re
import unicodedata
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby

from udg_bench.progress import one_line
from udg_bench.report.formats import text
from udg_bench.report.formats.text import TEXT_COLUMNS, Field, field
from udg_bench.report.row_identity import grouped
from udg_bench.report.table import COMPUTE, PARAMS, RANK, SEEDS, SOURCE_VAL, TIED, UNTESTED, Group, Panel, Row, Table

_LINES_PER_FLOAT = 42
_LINES_PER_CHOSEN_FLOAT = 48  # a table from a layout should stay whole, and may fill its page
_NOTE_CHARACTERS_PER_LINE, _CAPTION_CHARACTERS_PER_LINE = 130, 70
_SIGNS = {
    **{sign: "\\" + sign for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a line break, these would be read as its options
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\texttt{\char18}"},
    **{"±": r"$\pm$", "†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "²": r"\textsuperscript{2}"},
    **{"\N{EN DASH}": r"\textendash{}", "\N{EM DASH}": r"\textemdash{}", "\N{MULTIPLICATION SIGN}": r"$\times$"},
    **{"\N{LEFT SINGLE QUOTATION MARK}": "{`}", "\N{RIGHT SINGLE QUOTATION MARK}": "{'}", "“": "{``}", "”": "{''}"},
}
_SCORE_SIGNS = {TIED: r"$^{\scriptscriptstyle\sim}$", UNTESTED: r"$^{?}$"}
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_PREAMBLE = r"""% Written by udg-bench leaderboard. Needs the package booktabs.
% With graphicx, a wide table shrinks to fit.
\providecommand{\udgfit}[1]{\sbox0{#1}\ifdim\wd0>\linewidth\ifdefined\resizebox
  \resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi\else\usebox0\fi}"""


def _character(sign: str) -> str:
    """Escape one character. One that pdflatex's fonts lack would stop it, so it becomes its code point."""
    if sign in _SIGNS:
        return _SIGNS[sign]
    is_accented = ord(sign) < 0x180 and _ACCENTED.fullmatch(unicodedata.normalize("NFD", sign))
    return sign if sign.isascii() or sign in "ßæÆøØœŒłŁ" or is_accented else f"U+{ord(sign):04X}"


def escape(plain: str) -> str:
    return re.sub(r"-(?=-)", "-{}", "".join(map(_character, unicodedata.normalize("NFC", one_line(plain)))))


def _text(shown: Field) -> str:
    if not shown.cell:
        return "--" if shown.text == text.MISSING else escape(shown.text)
    mean, _, rest = shown.text.partition(" ")
    mean = mean.replace("-", "$-$")
    mean = rf"\textbf{{{mean}}}" if shown.bold else mean
    rest = escape(rest.replace("± ", "±")).replace("-", "$-$")
    spread = rf"{{\scriptsize\,{rest}}}" if rest else ""
    sign = rf"\rlap{{{_SCORE_SIGNS[shown.sign]}}}" if shown.sign else ""  # it takes no width, so numbers line up
    return mean + spread + sign


def _side_by_side(table: Table) -> Iterator[list[Panel]]:
    for panels in grouped(table.panels, lambda panel: (panel.subject, panel.evaluator)):
        yield from (panels[start : start + 2] for start in range(0, len(panels), 2))


def _columns(table: Table, panels: Sequence[Panel]) -> tuple[list[str], list[str], list[str]]:
    """Return the columns before the panels, those of each panel, and those after them."""
    shown = table.shown(*panels)
    if table.preset and not table.chosen_columns:  # a paper's page is narrow
        shown = [c for c in shown if c in table.targets or not (c in (SOURCE_VAL, RANK) or c.endswith(", test split"))]
    before, after = ([c for c in shown if c in side] for side in (TEXT_COLUMNS, (PARAMS, SEEDS, COMPUTE)))
    return before, [column for column in shown if column not in (*before, *after)], after


def _block(table: Table, panels: Sequence[Panel]) -> tuple[str, list[str]]:
    """Return the alignment and the lines of panels that stand side by side."""
    before, columns, after = _columns(table, panels)
    every, left = [*before, *columns * len(panels), *after], 1 + len(before)
    lines = []
    if columns:
        spans = [rf"\multicolumn{{{len(columns)}}}{{c}}{{{escape(panel.title)}}}" for panel in panels]
        starts = [left + 1 + i * len(columns) for i in range(len(panels))]
        lines.append(" & " * left + " & ".join(spans) + r" \\")
        lines.append("".join(rf"\cmidrule(lr){{{start}-{start + len(columns) - 1}}}" for start in starts))
    lines.append(" & ".join(map(escape, text.headings(table, every))) + r" \\")
    groups: dict[Hashable, dict[str, dict[int, Row]]] = {}  # each row in each panel, by its group and its title
    headed: dict[Hashable, Group] = {}
    for side, panel in enumerate(panels):
        for group in text.shown_groups(table, panel):
            key: Hashable = group.source or (group.identity, group.setting)
            headed[key] = group
            for row in group.rows:
                groups.setdefault(key, {}).setdefault(row.title, {})[side] = row
    measured = [key for key in groups if not isinstance(key, str)]
    for key in [*measured, *(key for key in groups if key not in measured)]:
        lines.append(r"\midrule")
        heading = text.group_heading(table, headed[key])
        if heading:
            lines.append(rf"\multicolumn{{{1 + len(every)}}}{{l}}{{\emph{{{escape(heading)}}}}} \\")
        for sides in groups[key].values():
            fullest = max(sides.values(), key=lambda row: len(row.marks))
            texts = [escape(shown.text) for shown in text.fields(table, headed[key], fullest, before)]
            for side in range(len(panels)):
                texts += [_text(field(sides[side], column)) if side in sides else "--" for column in columns]
            texts += [" / ".join(dict.fromkeys(_text(field(row, c)) for row in sides.values())) for c in after]
            lines.append(" & ".join(texts) + r" \\")
        chance = text.chance_line(table, every) if key in measured[-1:] else None
        if chance:
            lines.append(" & ".join(map(_text, chance)) + r" \\")
    return "l" * left + "c" * (1 + len(every) - left), lines


def _height(lines: Sequence[str]) -> float:
    """Return the height in lines of text. A rule takes about half a line."""
    return sum(1 if line.endswith(r"\\") else 0.5 for line in lines)


def _notes(table: Table) -> str:
    missing = ["A dash is a score that has not been measured; its row has no average."] if table.commands else []
    notes = escape(" ".join(filter(None, [text.setup_line(table), *table.notes, *missing])))
    return notes.replace(f"the best. {escape(TIED)}:", r"the best. $\sim$:")


def _floats(table: Table) -> Iterator[str]:
    """Yield a table's floats. Blocks with the same columns share a tabular, so that they line up and shrink alike."""
    pages: list[list[tuple[str, list[str]]]] = [[]]
    room = _LINES_PER_CHOSEN_FLOAT if table.chosen_rows else _LINES_PER_FLOAT
    room -= len(_notes(table)) // _NOTE_CHARACTERS_PER_LINE + len(table.caption) // _CAPTION_CHARACTERS_PER_LINE
    for block in (_block(table, panels) for panels in _side_by_side(table)):
        if pages[-1] and sum(_height(lines) for _, lines in [*pages[-1], block]) > room:
            pages.append([])
        pages[-1].append(block)
    notes = rf"\parbox{{\linewidth}}{{\scriptsize {_notes(table)}}}"
    if table.commands:
        yield "\n".join(f"% To fill missing cells: {one_line(command)}" for command in table.commands)
    for number, page in enumerate(pages):
        continued = " (continued)" if number else ""
        caption = rf"\caption{{{escape(table.caption or f'{table.title}.')}{continued}}}"
        if table.label and not number:
            caption += rf"\label{{{table.label}}}"
        parts = [r"\begin{table*}", r"\centering\small\setlength{\tabcolsep}{4pt}", caption + r"\smallskip"]
        for alignment, alike in groupby(page, key=lambda block: block[0]):
            parts += [r"\udgfit{%", rf"\begin{{tabular}}{{{alignment}}}"]
            parts += [line for _, lines in alike for line in (r"\toprule", *lines)]
            parts += [r"\bottomrule", r"\end{tabular}}\par\medskip"]
        yield "\n".join([*parts, notes, r"\end{table*}"])


def render_latex(tables: Sequence[Table]) -> str:
    return "\n\n".join([_PREAMBLE, *(part for table in tables for part in _floats(table))]) + "\n"
