"""Check the linear table of frozen weights on `pacs-cross` against their makers' library and scikit-learn alone.

    python benchmarks/frozen_reference.py --data DIR [--cache DIR] [--dinov2]

It checks ResNet-18 at 224 pixels against timm, or DINOv2-S at 84 pixels against transformers.
The reference shares only the choice of labeled files with udg-bench. The exit status is 1 if
any cell differs by more than half a point.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torchvision import transforms
from transformers import AutoModel

from udg_bench.report.console import Terminal
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.run import run_spec
from udg_bench.runner.spec import RunSpec

RESNET, DINOV2, TOLERANCE, BATCH = "resnet18.a1_in1k", "facebook/dinov2-small", 0.5, 8
C, MIN_STD = 0.1, 0.1  # the linear probe's defaults
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of both models


def resnet_features(paths: list) -> dict:
    model = timm.create_model(RESNET, pretrained=True, num_classes=0).eval().to(memory_format=torch.channels_last)
    return embed(model, 224, paths)


def dinov2_features(paths: list) -> dict:
    model = AutoModel.from_pretrained(DINOV2).eval()
    return embed(lambda images: model(images).pooler_output, 84, paths)


@torch.no_grad()
def embed(model: Callable, size: int, paths: list) -> dict:
    resize = transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC)
    view = transforms.Compose([resize, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    batches = (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))
    features = [model(torch.stack([view(Image.open(path).convert("RGB")) for path in batch])) for batch in batches]
    return dict(zip(paths, torch.cat(features).double().numpy(), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--cache")
    parser.add_argument("--dinov2", action="store_true")
    given = parser.parse_args()
    options = {"preset": "paper", "seeds": range(5), "backbone": RESNET, "init": "imagenet"}
    if given.dinov2:
        options = {"preset": "laptop", "init": f"hf-hub:{DINOV2}", "overrides": {"backbone.image_size": 84}}
    spec = RunSpec.of(
        methods="no-pretrain", protocol="pacs-cross", evaluator="linear", data=given.data, cache=given.cache, **options
    )
    plan = make_plan(spec, open_workspace(spec, Terminal()))
    reference_features = dinov2_features if given.dinov2 else resnet_features
    features = reference_features([sample.path for sample in plan.dataset.samples])
    with TemporaryDirectory() as results:
        outcome = run_spec(replace(spec, results=results), Terminal())
    outcome.raise_failures()

    def arrays(paths: list) -> tuple:
        return np.array([features[path] for path in paths]), [path.parent.name.lower() for path in paths]

    pairs: dict[float, list] = {}
    for cell, record in zip(plan.graph.cells, outcome.records, strict=True):
        features_of_labeled, labels = arrays([sample.path for sample in cell.evaluate.split.labeled])
        scaler = StandardScaler().fit(features_of_labeled)
        scaler.scale_ = np.maximum(np.sqrt(scaler.var_), MIN_STD * np.sqrt(scaler.var_.mean()))
        probe = LogisticRegression(tol=1e-6, max_iter=5000)
        probe.fit(scaler.transform(features_of_labeled), labels, sample_weight=np.full(len(labels), C))
        test, truth = arrays([path for path in features if path.parent.parent.name.lower() == record.target])
        reference = 100 * probe.score(scaler.transform(test), truth)
        pairs.setdefault(record.label_fraction, []).append((record.accuracy, reference))
    print("labels  udg-bench  reference  largest gap in a cell")
    gaps = {fraction: np.abs(np.diff(cells)).max() for fraction, cells in pairs.items()}
    for fraction, cells in pairs.items():
        ours, theirs = np.mean(cells, axis=0)
        print(f"{fraction:>6.0%}  {ours:9.2f}  {theirs:9.2f}  {gaps[fraction]:.2f}")
    return int(max(gaps.values()) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
