"""Each format as its own reader sees it: a CSV parser, a Markdown parser, pdflatex and a browser."""

import csv
import io
import json
import re
import shlex
import subprocess
from itertools import product
from pathlib import Path

import pytest
from boards import NASTY, flat, program, record, row, save
from markdown_it import MarkdownIt
from scipy import stats


@pytest.fixture
def text(cli):
    for fraction in (0.01, 0.05):
        save(row("low", [30, 32], fraction=fraction), row("high", [9, 100], fraction=fraction))
        save(row(NASTY, [40, 41], fraction=fraction), row("holed", [99], fraction=fraction)[:1])
    save([record("low", "[x]|<b>", 5, domains=["[x]|<b>", "=y"], protocol="other'; rm <i>", data_departure=NASTY)])

    def render(form, *options):
        result = cli("leaderboard", f"--format={form}", *options)
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return render


def test_the_terminal_gets_no_escape_and_no_markup(text):
    assert "\x1b" not in text("table")
    assert "<script>alert(1)</script> a_b 5% x|y *z* [w]" in " ".join(text("table").split())


def test_csv_holds_no_formula(text):
    lines = list(csv.DictReader(io.StringIO(text("csv"))))
    assert not any(value.startswith(("=", "+", "@")) for line in lines for value in line.values())
    nasty = next(line for line in lines if "script" in line["name"])
    assert nasty["name"].startswith("'=1+1 <script>")
    assert (nasty["mean"], nasty["n"], nasty["rank"]) == ("40.5", "2", "2")
    assert [line["mean"] for line in lines if line["name"] == "holed"] == ["99.0", ""] * 2


def test_markdown_keeps_names_as_text(text):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    cells = [
        token.children for token in parser.parse(text("md")) if token.type == "inline" and "script" in token.content
    ]
    assert {child.type for children in cells for child in children} == {"text"}
    assert all(NASTY.replace("\x1b", " ").replace("\n", " ") in children[0].content for children in cells)
    page = parser.render(text("md"))
    assert "<strong>54.5 ± 64.3</strong>" in page
    assert ">40.5 ± 0.7 ~</td>" in page
    assert "<b>" not in page


@pytest.mark.parametrize("packages", ["booktabs", "booktabs,graphicx"])
def test_latex_compiles_and_keeps_names_as_text(text, packages):
    tables = text("latex", "--published", f"--caption={NASTY}", "--label=tab:a_b", f"--rename=art={NASTY}")
    assert r"\textbf{54.5}" in tables
    assert r" 40.5{\scriptsize\,$\pm$0.7}\rlap{$^{\scriptscriptstyle\sim}$}" in tables
    Path("tables.tex").write_text(tables, encoding="utf-8")
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{{packages}}}\begin{{document}}\input{{tables}}\end{{document}}"
    )
    done = subprocess.run(
        [program("pdflatex"), "-halt-on-error", "-no-shell-escape", "paper"],
        capture_output=True,
        stdin=subprocess.DEVNULL,
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert b"Float too large" not in done.stdout
    assert "graphicx" not in packages or b"Overfull" not in done.stdout
    read = subprocess.run([program("pdftotext"), "paper.pdf", "-"], capture_output=True, text=True, check=True).stdout
    assert all(
        part in read.replace(" ", "") for part in ("<script>alert(1)</script>", "5%", "x|y", "\\input{q}", "U+753B")
    )


def test_a_gain_shows_its_interval_and_never_a_standard_deviation(cli):
    save(row("a", [62, 61, 65]), row("no-pretrain", [60, 60, 63]))
    low, high = stats.ttest_1samp([2, 1, 2], 0).confidence_interval()
    for form in ("table", "md", "html", "latex"):
        shown = flat(cli("leaderboard", f"--format={form}")).replace("{\\scriptsize\\,", " ")
        shown = re.sub(r"[\\{}]", "", shown)
        assert f"+1.7 [{low:+.1f}, {high:+.1f}]" in shown, form
        assert not re.search(r"\+1.7 (±|\\u00b1|\$pm)", shown), form


def test_terminal_output_fits_80_columns_and_loses_no_number(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    domains, name = [f"a_long_domain_name_{i}" for i in range(6)], "a method with a very long name " * 3 + "end"
    for i, (method, seed) in enumerate(product([name, "no-pretrain"], range(2))):
        save([record(method, t, 10 * j + i * i, seed, domains=domains) for j, t in enumerate(domains)])
    save([record("mae", t, 5, domains=domains, name="a --b") for t in domains[2:]])
    board, compared = cli("leaderboard").stdout, cli("compare", name, "no-pretrain").stdout
    assert max(map(len, (board + compared).splitlines())) <= 80
    assert all(f"{10 * j + 0.5} ± 0.7" in board and f"{10 * j + 6.5} ± 3.5" in board for j in range(6))
    (command,) = json.loads(cli("leaderboard", "--format=json").stdout)["tables"][0]["commands"]
    assert shlex.split(board[board.index("udg-bench run") :].replace("\\\n", "")) == shlex.split(command)
