"""What a training logs, and what a method may keep in its details."""

import json
from pathlib import Path

import pytest
from processes import logs

from udg_bench.runner.checkpoint import CacheCheckpointer

PLUGIN = """
from udg_bench import LoopMethod, register_method

@register_method("mine")
class Mine(LoopMethod):
    def loss(self, batch):
        z = self.encoder(batch.views[0])
        return {"first": z[:, 0].square().mean(), "second": 2 * z[:, 1].abs().mean()}

    def after_step(self, progress):
        self.details.setdefault("progress", []).append(progress)
"""


def test_named_terms_are_summed_and_logged_under_a_readable_name(run_tiny):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    Path("mine.py").write_text(PLUGIN)
    run_tiny("mine", plugins="mine.py", tensorboard=True, online_knn=2, overrides={"optimizer.lr": 0.01})
    steps = [line for line in logs()[0] if "loss" in line]
    assert [line["loss"] for line in steps] == pytest.approx(
        [line["loss/first"] + line["loss/second"] for line in steps]
    )
    assert [line["step"] for line in steps if "online_knn" in line] == [2, 4, 5]
    (folder,) = Path("cache/logs/tensorboard").glob("*/*")
    assert (
        folder.as_posix()
        .split("/", 3)[3]
        .startswith("mine [optimizer.lr=0.01]/pretrain mine on art, ink, neon, seed 0")
    )
    board = reader.EventAccumulator(str(folder)).Reload()
    assert set(board.Tags()["scalars"]) == {
        "loss",
        "loss/first",
        "loss/second",
        "lr",
        "images_per_second",
        "online_knn",
    }


def test_the_online_score_changes_no_weight(run_tiny):
    options = {"backbone": "resnet10t", "overrides": {"budget.steps": 2, "budget.batch_per_domain": 2}}
    (plain,), (watched,) = run_tiny("byol", **options), run_tiny("byol", online_knn=1, cache="other", **options)
    assert watched["id"] == plain["id"]
    assert watched["encoder_sha256"] == plain["encoder_sha256"]
    assert sum("online_knn" in line for line in logs("other")[0]) == 2


def test_weights_and_biases_gets_every_step_offline(run_tiny, monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
        "CONFIG_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    try:
        run_tiny("mae", wandb="a-project")
    finally:
        wandb.teardown()
    written = next(Path("cache/logs").rglob("*.wandb")).read_bytes()
    assert b"a-project" in written
    assert b"pretrain mae on art, ink, neon, seed 0" in written
    assert b"mask_ratio" in written
    assert all(repr(line["loss"]).encode() in written for line in logs()[0] if "loss" in line)


def test_details_survive_a_resume_and_large_ones_stay_out_of_the_record(run_tiny, monkeypatch):
    def save_and_stop(self, step, capture):
        save(self, step, capture)
        if step == 3:
            raise KeyboardInterrupt

    Path("mine.py").write_text(PLUGIN + "        self.details['large'] = 'x' * 1_100_000\n")
    save = CacheCheckpointer.save
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(CacheCheckpointer, "save", save_and_stop)
        run_tiny("mine", plugins="mine.py", checkpoint_every=0)
    (record,) = run_tiny("mine", plugins="mine.py", results="r")
    assert (record["pretraining"]["resumed_at"], record["pretraining"]["details"]) == (
        3,
        {"progress": [0, 0.2, 0.4, 0.6, 0.8]},
    )
    assert "too large for a record" in run_tiny.stderr
    assert next(Path("r").rglob("*.json")).stat().st_size < 10_000
    assert len(json.loads(next(Path("cache").rglob("details.json")).read_text())["large"]) == 1_100_000
