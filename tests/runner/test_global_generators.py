"""Plugins that draw from NumPy's or Python's generator repeat, as those that draw from torch's do."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import interrupted_after_step

PLUGIN = """
import random
import numpy as np
import torch
import udg_bench

def draw():
    return float(np.random.rand() * random.random())

@udg_bench.register_method("drawing")
class Drawing(udg_bench.LoopMethod):
    def build(self):
        self.register_buffer("goal", torch.tensor(draw()))

    def loss(self, batch):
        return (self.encoder(batch.views[0])[:, 0] - self.goal - draw()).square().mean()

@udg_bench.register_evaluator("guess")
def guess(train_features, train_labels, test_features):
    return [int(3 * draw()) for _ in test_features]
"""


@pytest.fixture
def outcome(run_tiny):
    Path("drawing.py").write_text(PLUGIN)

    def run(**options):
        (record,) = run_tiny("drawing", plugins="drawing.py", evaluator="guess", **options)
        return record["encoder_sha256"], record["hits"]

    return run


def test_the_seed_decides_and_the_callers_generators_are_left_alone(outcome):
    found = []
    for callers_seed in (1, 2):
        random.seed(callers_seed)
        np.random.seed(callers_seed)
        found.append(outcome(cache=f"cache{callers_seed}"))
        assert np.random.rand() == np.random.RandomState(callers_seed).rand()
    assert found[0] == found[1]
    assert all(a != b for a, b in zip(found[0], outcome(seeds=1), strict=True))


def test_a_resumed_training_repeats_the_draws(outcome, run_tiny):
    with interrupted_after_step(3):
        outcome()
    resumed = outcome()
    assert "1 from a checkpoint" in run_tiny.stderr
    assert "starts over" not in run_tiny.stderr
    assert resumed == outcome(cache="unbroken")
