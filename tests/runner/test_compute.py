"""The counted work of a pretraining, and a budget of it."""

import pytest
from helpers import refused

import udg_bench

WIDTH, DEPTH, PATCH, SIZE, STEPS, BATCH = 48, 2, 4, 32, 4, 6
SETTINGS = {"budget.steps": STEPS, "budget.batch_per_domain": BATCH // 3}
BACKBONE = f"vit_w{WIDTH}_d{DEPTH}_h2_p{PATCH}"
PATCHES, PIXELS = (SIZE // PATCH) ** 2, 3 * PATCH**2


def block(tokens, width, queries=None):
    """Multiplications of a transformer block: keys and values; queries, output and MLP; and attention."""
    queries = queries or tokens
    return 2 * tokens * width**2 + 10 * queries * width**2 + 2 * queries * tokens * width


def tflop(trained, first_layer=0):
    """A multiplication and its addition are two. The backward pass does twice the work, but once in the first layer."""
    return 2 * (3 * trained + 2 * first_layer) * BATCH * STEPS / 1e12


def test_maes_work_agrees_with_a_formula_and_is_less_while_the_encoder_waits(run_tiny):
    visible, masked, narrow = PATCHES // 4, 3 * PATCHES // 4, 64
    encoder, embedding = DEPTH * block(1 + visible, WIDTH), visible * PIXELS * WIDTH
    decoder = (1 + visible) * WIDTH * narrow + block(1 + PATCHES, narrow, masked) + masked * narrow * PIXELS
    (record,) = run_tiny("mae", backbone=BACKBONE, overrides=SETTINGS)
    assert record["pretraining"]["tflop"] == pytest.approx(tflop(encoder + decoder, embedding), rel=0.05)
    (record,) = run_tiny("mae", backbone=BACKBONE, overrides=SETTINGS | {"optimizer.heads_first": 0.5})
    assert record["pretraining"]["tflop"] == pytest.approx(tflop(2 / 3 * encoder + decoder, embedding), rel=0.05)


def test_simclrs_work_agrees_with_a_formula(run_tiny):
    view = DEPTH * block(1 + PATCHES, WIDTH) + WIDTH * 256 + 256 * 256 + 256 * 128
    (record,) = run_tiny("simclr-v2", backbone=BACKBONE, overrides=SETTINGS)
    assert record["pretraining"]["tflop"] == pytest.approx(tflop(2 * view, 2 * PATCHES * PIXELS * WIDTH), rel=0.05)


def test_a_budget_of_work_gives_each_method_its_own_steps(run_tiny):
    mae, byol, control = run_tiny(["mae", "byol", "no-pretrain"], overrides={"budget.tflop": 0.002})
    assert mae["pretraining"]["steps"] > byol["pretraining"]["steps"] > 5
    assert mae["pretraining"]["tflop"] == pytest.approx(0.002, rel=0.05)
    assert byol["pretraining"]["tflop"] == pytest.approx(0.002, rel=0.05)
    assert control["pretraining"]["tflop"] == 0


def test_a_loop_of_its_own_has_no_count(cli, run_tiny, tiny):
    @udg_bench.register_method("own")
    class Own(udg_bench.Method):
        def pretrain(self, sources):
            self.encoder.backbone.pos_embed.data += 1
            return self.encoder

    assert run_tiny("own")[0]["pretraining"]["tflop"] is None
    run = ["run", "--method=own", "--protocol=folder-cross", f"--data={tiny}", "--preset=smoke"]
    refused(cli(*run, "--set=budget.tflop=1"), "cannot be counted")
    refused(cli(*run, "--score-at=50"), "its own training loop")
