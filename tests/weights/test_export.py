"""Taking encoders and features out."""

from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import ONE_CELL, logistic_regression, png_bytes, refused
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import udg_bench


@pytest.mark.parametrize("options", [["--method=dimae"], ["--method=byol", "--backbone=test_resnet"]])
def test_export_then_timm_alone_gives_the_reported_number(cli, records, demo_data, options):
    scoring = ("--targets=neon", "--fractions=100", "--evaluator=linear", "--set=linear.min_std=0")  # as in sklearn
    (record,) = records(*options, *scoring, "--results=out")
    assert cli("export", next(Path("out").rglob("*.json")), "--out=exported").exit_code == 0
    model = timm.create_model("local-dir:exported", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def features(samples):
        with torch.no_grad():
            return model(torch.stack([transform(Image.open(s.path)) for s in samples])).double().numpy(), [
                s.label for s in samples
            ]

    probe = make_pipeline(StandardScaler(), logistic_regression(0.1, tol=1e-9, max_iter=5000))
    probe.fit(*features([s for s in demo_data.samples if s.domain != "neon" and s.split == "train"]))
    assert (
        round(375 * probe.score(*features([s for s in demo_data.samples if s.domain == "neon"]))) == record["correct"]
    )
    (again,) = records("--method=no-pretrain", "--init=exported", "--cache=other", *scoring)
    assert all(again[key] == record[key] for key in ("correct", "encoder_id", "backbone"))
    refused(cli("export", record["encoder_id"][:8], "--out=exported"), "already exists")


def test_embed_writes_features_and_paths_for_any_folder(cli, records):
    (record,) = records(*ONE_CELL)
    names = ["a b/é.PNG", "a b/deep/x.jpg", "top.png"]
    for seed, name in enumerate([*names, ".hidden/y.png"]):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).write_bytes(png_bytes(seed, 32))
    Path("images/notes.txt").write_text("Taken on Tuesday.")
    assert cli("embed", record["encoder_sha256"][:10], "images", "--out=out.npz").exit_code == 0
    with np.load("out.npz") as saved:
        assert sorted(saved["paths"]) == sorted(names)
        pixels = torch.tensor(np.stack([Image.open(Path("images", path)) for path in saved["paths"]])).permute(
            0, 3, 1, 2
        )
        np.testing.assert_allclose(
            saved["features"], udg_bench.load_encoder(record["encoder_id"]).embed(pixels), atol=1e-4
        )
    Path("images/empty.png").touch()
    refused(cli("embed", record["encoder_id"], "images", "--out=other.npz"), "empty.png: empty file")
    refused(cli("embed", "abcdef12", "images", "--out=other.npz"), "has no encoder")
    assert not Path("other.npz").exists()
