"""Figures from records: what is drawn is what the table holds, and it can be read."""

import json
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
from boards import NASTY, SAMPLE, groups, record, row, save, with_work
from helpers import refused
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

SCORES = {"mae": [60, 63, 62], "dimae": [50, 52, 54], "no-pretrain": [30, 32, 33]}
WORK = {"mae": 2.0, "dimae": 8.0, "no-pretrain": 0.0}


@pytest.fixture
def plot(cli, monkeypatch):
    """Runs `udg-bench plot`, and returns the figure that it saved."""
    saved, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda own, *args, **kw: saved.append(own) or savefig(own, *args, **kw))

    def run(*arguments):
        result = cli("plot", *arguments, "--out=figure.png")
        assert result.exit_code == 0, result.stderr
        return saved[-1]

    return run


def save_scores():
    for fraction, more in ((0.01, 0), (0.05, 4)):
        for name, scores in SCORES.items():
            save(row(name, [score + more for score in scores], fraction=fraction, **with_work(WORK[name])))


def points(axes):
    return sorted({(line.get_xdata()[0], line.get_ydata()[0]) for line in axes.lines if len(line.get_xdata()) == 1})


def intervals(axes):
    return sorted(tuple(bars.get_segments()[0][:, 1].round(1)) for bars in axes.collections)


def texts(figure):
    return [" ".join(text.get_text().split()) for text in figure.findobj(Text)]


def test_labels_draws_the_tables_means_and_intervals_in_one_column(cli, plot):
    save_scores()
    figure = plot("labels", "--rename=dimae=Ours")
    (axes,) = figure.axes
    assert sorted(round(y, 1) for _, y in points(axes)) == [31.7, 35.7, 52, 56, 61.7, 65.7]
    tables = json.loads(cli("leaderboard", "--format=json", "--no-published").stdout)["tables"]
    cells = [one["cells"]["Avg."] for group in groups(tables) for one in group.values()]
    assert intervals(axes) == sorted((round(cell["low"], 1), round(cell["high"], 1)) for cell in cells)
    assert {"Ours", "MAE"} <= set(texts(figure))
    assert "DiMAE" not in texts(figure)
    assert figure.get_figwidth() == 3.25
    assert Image.open("figure.png").width == 3.25 * 300
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert len(points(plot("labels", "--rows=mae").axes[0])) == 2


def test_a_row_has_one_name_in_every_panel_and_the_control_is_drawn_once(plot):
    save_scores()
    save(row("mae", [70], evaluator="finetune"))
    save(row("mae", [40], variant={"budget.steps": 7}, settings={"budget.steps": 7}))
    figure = plot("labels")
    names = [" ".join(text.get_text().split()) for text in figure.legends[0].texts]
    assert [name.partition(" (ViT")[0] for name in names] == ["MAE", "DiMAE", "No pretraining", "MAE (budget.steps=7)"]


def test_compute_draws_each_gain_at_its_flops_with_the_controls_line(plot):
    save_scores()
    (axes,) = plot("compute", "--fractions=5").axes
    assert points(axes) == [(2, pytest.approx(30)), (8, pytest.approx(20.33, abs=0.01))]
    assert {note.get_text(): note.xy[0] for note in axes.texts} == {"MAE": 2, "DiMAE": 8}
    assert [list(line.get_ydata()) for line in axes.lines if line.get_linestyle() == "--"] == [[0, 0]]
    assert len(intervals(axes)) == 2


@pytest.mark.filterwarnings("ignore:Glyph")
def test_twenty_long_names_neither_overlap_nor_leave_the_figure(plot):
    save(row("no-pretrain", [30, 31]))
    for i in range(20):
        save(row(f"a method with a rather long name, number {i}" if i else NASTY, [50, 51 + i % 2], **with_work(1.0)))
    figure = plot("compute")
    figure.draw_without_rendering()
    boxes = [Text.get_window_extent(note) for note in figure.axes[0].texts]
    assert len(boxes) == 20
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    assert max(box.x1 for box in boxes) <= figure.bbox.x1


def test_ablation_draws_the_settings_in_order_and_rings_the_methods_own(cli, plot):
    grid = {"rows": {"key": "method.depth", "title": "Depth", "values": [1, 2, 12], "labels": []}, "columns": None}
    protocol = {"protocol": "depth", "protocol_definition": SAMPLE["protocol_definition"] | {"ablation": grid}}
    for depth, score in ((12, 44), (1, 40), (2, 47)):
        place = {"keys": ["method.depth"], "title": "Depth", "row": str(depth), "column": "", "is_default": depth == 2}
        save([record("dimae", "art", score, ablation=place, **protocol)])
    (axes,) = plot("ablation").axes
    assert points(axes) == [(0, 40), (1, 47), (2, 44)]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "2", "12"]
    assert [line.get_ydata()[0] for line in axes.lines if line.get_fillstyle() == "none"] == [47]
    refused(cli("plot", "labels"), "Use plot ablation")


def test_a_figure_that_cannot_be_drawn_says_what_is_missing(cli):
    save(row("mae", [50], **with_work(1.0)))
    refused(cli("plot", "compute"), "no-pretrain scores")
    refused(cli("plot", "ablation"), "not from an ablation")
    save(row("mae", [50], preset="small"))
    refused(cli("plot", "labels"), "--protocol folder-cross --preset small")


def test_figures_from_records_do_not_import_torch():
    save_scores()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "udg_bench", "plot", "labels"], capture_output=True
    )
    assert done.returncode == 0
    assert b" matplotlib\n" in done.stderr
    assert b" torch\n" not in done.stderr
