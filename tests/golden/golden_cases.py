"""The golden cases: a few losses, features and scores of every method and evaluator, on a fixed tiny problem."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from tiny import image

import udg_bench
from udg_bench.evaluation.evaluators import EVALUATORS

VALUES = Path(__file__).with_name("values")
METHODS = sorted(path.stem for path in (Path(__file__).parents[2] / "methods").glob("*.toml"))
SIZES, FINETUNE = {"backbone.oversample": 1.125}, {"finetune.batch": 16, "finetune.min_steps": 8}
GENTLE = {"optimizer.heads_first": 0.4, "optimizer.encoder_rate": 0.5}
CASES = {
    **{name: {"method": name} for name in METHODS},
    # The phase of a frequency that an image lacks is rounding, so BSS swaps only low ones here.
    "bss": {"method": "bss", "overrides": {"method.max_area": 0.1}},
    **{f"evaluator-{name}": {"method": "no-pretrain", "evaluator": name} for name in EVALUATORS},
    "erm": {"method": "erm", "overrides": FINETUNE},
    "evaluator-finetune": {"method": "no-pretrain", "evaluator": "finetune", "overrides": FINETUNE},
    "optimizer-lars": {"method": "byol", "overrides": {"optimizer.name": "lars", "optimizer.lr": 1.0}},
    "optimizer-heads-first": {"method": "mae", "overrides": GENTLE},
    "conv-stem": {"method": "mae", "backbone": "vitc_w32_d1_h2_p8"},
    "resnet-sgd": {
        "method": "moco-v2",
        "backbone": "resnet10t",
        "overrides": {"optimizer.name": "sgd", "linear.min_std": 0},
    },
    "resnet-probe": {"method": "no-pretrain", "backbone": "resnet10t"},  # some features are below `linear.min_std`
}


def measure(case, data, cache):
    """A case's numbers. `cache` keeps the decoded images from case to case, and nothing else."""
    for folder in Path(cache).glob("*/"):
        if folder.name != "pixels":
            shutil.rmtree(folder)
    options = {**CASES[case], "overrides": SIZES | CASES[case].get("overrides", {})}
    table = udg_bench.run(
        protocol="folder-cross", preset="smoke", device="cpu", targets="photo", fractions=9, data=data, cache=cache,
        precision="float32", quiet=True, **options,
    )  # fmt: skip
    (record,) = table.to_dict("records")
    lines = [line for log in Path(cache).glob("logs/*/*/metrics.jsonl") for line in log.read_text().splitlines()]
    pixels = torch.from_numpy(np.stack([image(3, label, 0)[:32, :32] for label in range(2)])).permute(0, 3, 1, 2)
    first, second = udg_bench.load_encoder(record["encoder_id"], cache=cache).embed(pixels)[:, :8]
    return {
        "losses": [round(event["loss"], 6) for event in map(json.loads, lines) if "loss" in event],
        # A difference, since Adam turns rounding into an offset of any bias that BatchNorm cancels.
        "features": [round(value, 6) for value in (first - second).tolist()],
        "effective_rank": record["effective_rank"],
        "correct": record["correct"],
        "labels_sha256": record["labels_sha256"],
    }


def moved(case, found, pinned):
    """The names of the numbers that differ by more than another CPU's rounding explains."""
    # Noise in the last bit of the weights moves the ResNet's features by 0.005, and the other cases' by under 0.0005.
    features = 8e-3 if case == "resnet-sgd" else 2e-3
    tolerances = {"losses": 1e-3, "features": features, "effective_rank": 0.03, "correct": 1}
    names = [
        name
        for name, tolerance in tolerances.items()
        if np.shape(found[name]) != np.shape(pinned[name]) or not np.allclose(found[name], pinned[name], 0, tolerance)
    ]
    return names + ["labels_sha256"] * (found["labels_sha256"] != pinned["labels_sha256"])
