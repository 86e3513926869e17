import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refused
from matplotlib.figure import Figure
from PIL import Image

from udg_bench.nn.patches import patchify, unpatchify
from udg_bench.report import figures
from udg_bench.tools import plot as plotting

SMOKE = ("--protocol=demo-cross", "--preset=smoke", "--device=cpu", "--targets=neon")
TWO_TERMS = """
import udg_bench

@udg_bench.register_method("two")
class Two(udg_bench.LoopMethod):
    def loss(self, batch):
        features = self.encoder(batch.views[0])
        return {"first": features[:, 0].square().mean(), "second": features[:, 1].abs().mean()}
"""


@pytest.fixture
def drawn(monkeypatch):
    """The arguments of each figure that gets drawn."""
    calls = []
    monkeypatch.setattr(plotting, "_TSNE_POINTS", 90)
    for name in ("image_grid", "scatter_grid", "curves", "progress", "confusion_grid", "trials_grid"):
        draw = getattr(figures, name)
        monkeypatch.setattr(figures, name, lambda *args, draw=draw: calls.append(args) or draw(*args))
    return calls


@pytest.mark.parametrize("kind", plotting.KINDS)
def test_each_figure_is_a_png_and_a_pdf_marked_synthetic(cli, drawn, kind):
    needed = {"tuning": ["--tune=1"], "progress": ["--score-at=50", "--fractions=1"]}.get(kind, [])
    assert cli("plot", kind, *SMOKE, "--out=figures/v1.2", *needed).exit_code == 0
    assert np.asarray(Image.open("figures/v1.2.png").convert("L")).std() > 10
    assert Path("figures/v1.2.pdf").read_bytes().startswith(b"%PDF")
    assert "SYNTHETIC" in drawn[0][-2]


def test_a_reconstruction_reuses_the_runs_encoder_and_shows_each_decoder(cli, records, drawn):
    records(*SMOKE, "--fractions=1")
    assert "pretrain" not in cli("plot", "reconstruction", *SMOKE).stderr
    (_, original), _, *decoded = drawn[0][1]
    assert [heading.split()[-1] for heading, _ in decoded] == ["poster", "pencil", "mosaic"]
    for _, images in decoded:
        same = np.abs(patchify(torch.tensor(images - original), 8).numpy()).max(axis=2) < 1e-5
        assert (same.sum(axis=1) == 4).all()
    assert not np.allclose(decoded[0][1], decoded[1][1], atol=0.01)


def test_progress_draws_the_runs_scores_against_its_work(cli, records, drawn):
    options = (*SMOKE, "--method=mae,no-pretrain", "--fractions=1", "--score-at=50")
    end, half, control = records(*options)
    assert cli("plot", "progress", *options).exit_code == 0
    (lines,) = drawn[0][0].values()
    assert [point.accuracy.mean for point in lines["mae"]] == [half["accuracy"], end["accuracy"]]
    assert [point.tflop for point in lines["mae"]] == [half["pretraining"]["tflop"], end["pretraining"]["tflop"]]
    assert [(point.epochs, point.accuracy.mean) for point in lines["no-pretrain"]] == [(0, control["accuracy"])]


def test_progress_counts_the_epochs_of_the_images_that_were_pretrained_on(cli, drawn, tiny):
    options = (*SMOKE, "--method=mae", "--fractions=1", "--score-at=40", "--set=budget.epochs=5")
    shutil.copytree(tiny, "other", ignore=shutil.ignore_patterns("neon"))
    assert cli("plot", "progress", *options, "--pretrain-data=other").exit_code == 0
    ((points,),) = (lines.values() for lines in drawn[0][0].values())
    assert [point.epochs for point in points] == pytest.approx([2, 5], abs=0.3)


def test_figures_that_a_method_cannot_give_are_refused(cli):
    refused(cli("plot", "reconstruction", *SMOKE, "--method=byol"), "masked autoencoder")
    refused(cli("plot", "curves", *SMOKE, "--method=no-pretrain"), "pretraining")
    refused(cli("plot", "progress", *SMOKE), "--score-at")


def test_unpatchify_undoes_patchify():
    images = torch.rand(2, 3, 12, 12)
    assert torch.equal(unpatchify(patchify(images, 4), 4), images)


def test_tsne_shows_the_target_beside_the_sources(cli, drawn):
    assert cli("plot", "tsne", *SMOKE).exit_code == 0
    assert set(drawn[0][1]["domain"]) == {"poster", "pencil", "mosaic", "neon (target)"}


def test_curves_shows_a_methods_named_terms_which_add_up_to_its_loss(cli, drawn):
    Path("two.py").write_text(TWO_TERMS)
    assert cli("plot", "curves", *SMOKE, "--method=two", "--plugin=two.py").exit_code == 0
    curves = {name: np.array(list(runs["without neon, seed 0"].values())) for name, runs in drawn[0][0].items()}
    assert list(curves) == ["two: loss", "two: loss/first", "two: loss/second"]
    assert curves["two: loss"] == pytest.approx(curves["two: loss/first"] + curves["two: loss/second"], abs=1e-4)


def test_panel_titles_with_settings_do_not_overprint(cli, monkeypatch):
    saved, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda own, *args, **kw: saved.append(own) or savefig(own, *args, **kw))
    options = ["--method=mae,dimae,cyclemae", "--set=mask_ratio=0.5", "--set=optimizer.weight_decay=0.01"]
    assert cli("plot", "curves", *SMOKE, *options).exit_code == 0
    saved[0].draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in saved[0].axes if axes.get_title()]
    assert len(boxes) >= 3
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
