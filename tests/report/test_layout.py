"""An author's choice of rows, columns, names, caption and label."""

import csv
import json
import re
from pathlib import Path

import pytest
from boards import groups, row, save
from helpers import refused

ROOT = Path(__file__).parents[2]
LAYOUT = ROOT / "tests/stored/v1/layout.toml"


@pytest.fixture
def scores():
    for fraction in (0.01, 0.05):
        save(*(row(name, [s, s + 2], fraction=fraction) for name, s in (("low", 30), ("high", 60), ("top", 90))))


def test_a_layout_file_and_the_options_make_the_same_table_in_every_format(cli, scores):
    chosen = ["--fractions=5", "--rows=low,high", "--columns=Avg.,art", "--rename=high=Ours", "--rename=art=Art"]
    chosen += ["--caption=Ours & theirs", "--label=tab:main", "--no-published"]
    assert cli("leaderboard", *chosen, "--out=a").exit_code == 0
    assert cli("leaderboard", f"--layout={LAYOUT}", "--out=b").exit_code == 0
    files = {path.suffix: path.read_text("utf-8") for path in Path("a").iterdir()}
    assert files == {path.suffix: path.read_text("utf-8") for path in Path("b").glob("main.*")}
    assert len(files) == 5
    assert "top" in Path("b/few.md").read_text("utf-8")
    (table,) = json.loads(files[".json"])["tables"]
    assert [(name, own["rank"], list(own["cells"])) for name, own in groups([table])[0].items()] == [
        ("low", 2, ["Avg.", "Art"]),
        ("Ours", 1, ["Avg.", "Art"]),
    ]
    lines = [(line["name"], line["column"], line["label"]) for line in csv.DictReader(files[".csv"].splitlines())]
    assert lines == [(name, column, "tab:main") for name in ("low", "Ours") for column in ("Avg.", "Art")]
    assert "## Ours &amp; theirs" in files[".md"]
    assert "| Method | Avg. | Art |\n" in files[".md"]
    assert r"\caption{Ours \& theirs}\label{tab:main}" in files[".tex"]
    assert r"Method & Avg. & Art \\" in files[".tex"]
    assert cli("leaderboard", f"--layout={LAYOUT}", "--out=b", "--check").exit_code == 0


def test_names_may_hold_commas_and_equals_signs(board):
    variant = {"method.mask_ratio": 0.1, "optimizer.lr": 2.0}
    save(row("a", [1]), row("b", [2]), row("a", [3], variant=variant, settings=variant))
    name = "a [method.mask_ratio=0.1, optimizer.lr=2.0]"
    assert list(groups(board(f"--rows=a, {name}", f"--rename={name}=r=0.1"))[0]) == ["a", "r=0.1"]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--rows=hihg", "Did you mean 'high'"),
        ("--rows=,", "empty"),
        ("--columns=avg", "Did you mean 'Avg.'"),
        ("--rename=high", "old=new"),
        ("--rename=high=", "empty"),
        ("--rename=hihg=Ours", "Did you mean 'high'"),
        ("--rename=high=low", "both be named 'low'"),
        ("--label=a}b", "only letters"),
        ("--layout=absent.toml", "Cannot read"),
    ],
)
def test_mistaken_choices(cli, scores, option, cause):
    refused(cli("leaderboard", option), cause)


def test_mistaken_layouts(cli, scores):
    for text, cause in (
        ('captoin = "a"', "caption"),
        ('file = "../a"', "without a folder"),
        ("rows = 3", "a list"),
        ("evaluators = { knn = [] }", "no fraction"),
        ('evaluators = { 1 = "knn" }', "a list"),
    ):
        Path("paper.toml").write_text(f"[[tables]]\n{text}")
        refused(cli("leaderboard", "--layout=paper.toml"), "paper.toml", cause)


def test_a_heading_does_not_set_its_rows_apart_from_rows_that_are_left_out(board):
    def settings(*options):
        return [group["setting"] for group in board(*options)[0]["panels"][0]["groups"]]

    save(row("usual", [50]), row("long", [60], settings={"budget.steps": 999}))
    assert all("budget.steps=" in setting for setting in settings())
    assert settings("--rows=usual") == [""]


def test_the_shipped_layout_is_the_papers_table_4(cli):
    results = f"--results={ROOT / 'results/runs/pacs-cross'}"
    text = cli("leaderboard", results, f"--layout={ROOT / 'results/table-4.toml'}", "--format=latex").stdout
    methods = ["MoCo V2", "SimCLR V2", "BYOL", "AdCo", "MAE", "DIUL", "DiMAE"]
    assert re.findall(r"^(\w[\w ]*\w)(?: \\dag\{\})? &", text, re.M) == ["Method", *methods, *methods] * 2
    assert text.count("Method" + " & Photo & Art. & Cartoon & Sketch & Avg." * 2 + r" \\") == 2
    assert re.findall(r"\{c\}\{(\d+)\\%", text) == ["1", "5", "10", "100"]
    assert text.count(r"\begin{table*}") == text.count(r"\begin{tabular}") == 1
    assert re.findall(r"of labels, ([\w -]+)\}", text) == ["linear probe"] * 2 + ["fine-tuned"] * 2
    assert text.count(r"\textbf") == 4 * 5  # one in each column
    assert "DiMAE & 48.86 & 31.73" in text
