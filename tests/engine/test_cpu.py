"""A CPU's default precision, and the shortcuts of feature extraction against the plain computation."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import interrupted_after_step, make_method

import udg_bench
from udg_bench.engine import device
from udg_bench.engine.device import Device
from udg_bench.evaluation.features import extract


@pytest.fixture
def bf16_cpu(monkeypatch):
    monkeypatch.setattr(device, "_cpu_precision", lambda: "bf16")


@pytest.mark.parametrize(
    ("kernels", "has_bf16", "precision"),
    [("AVX512", True, "bf16"), ("AVX512", False, "float32"), ("AVX2", True, "float32"), ("DEFAULT", False, "float32")],
)
def test_the_flags_choose_the_precision(monkeypatch, kernels, has_bf16, precision):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: kernels)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert Device.choose("cpu").precision == precision


def precisions(records):
    return [(r["method"], r["options"].get("precision"), r["evaluation"]["precision"]) for r in records]


def test_training_is_in_bf16_and_frozen_features_are_not(bf16_cpu, run_tiny):
    found = run_tiny(["mae", "no-pretrain"], evaluator="linear,finetune")
    assert precisions(found) == [
        ("mae", "bf16", "float32"),
        ("mae", "bf16", "bf16"),
        ("no-pretrain", None, "float32"),
        ("no-pretrain", "bf16", "bf16"),
    ]
    plain = run_tiny(["mae", "no-pretrain"], evaluator="linear,finetune", precision="float32", cache="plain")
    assert found[0]["encoder_id"] != plain[0]["encoder_id"]
    assert (found[2]["hits"], found[2]["effective_rank"]) == (plain[2]["hits"], plain[2]["effective_rank"])


def test_cached_float32_work_is_reused_and_only_new_jobs_take_bf16(bf16_cpu, run_tiny):
    before = run_tiny(["mae", "erm"], fractions=50, precision="float32")
    assert run_tiny(["mae", "erm"], fractions=50) == before
    assert "nothing to compute" in run_tiny.stderr
    assert precisions(run_tiny(["mae", "dimae", "erm"], fractions=[50, 100])) == [
        *2 * [("mae", "float32", "float32")],  # fine-tuning follows its pretraining, so one command repeats both
        *2 * [("dimae", "bf16", "bf16")],
        ("erm", "float32", "float32"),
        ("erm", "bf16", "bf16"),
    ]
    assert precisions(run_tiny("mae", fractions=50, precision="bf16")) == [("mae", "bf16", "bf16")]
    assert precisions(run_tiny("mae", fractions=50)) == [("mae", "bf16", "bf16")]


def test_an_interrupted_float32_training_resumes_in_float32(bf16_cpu, run_tiny):
    with interrupted_after_step(3):
        run_tiny("mae", precision="float32")
    shutil.rmtree(Path("cache/logs"))
    (record,) = run_tiny("mae")
    assert (record["pretraining"]["resumed_at"], record["pretraining"]["precision"]) == (3, "float32")


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="this torch has no MKL to avoid")
@pytest.mark.parametrize("backbone", ["vit_w32_d2_h2_p8", "vitc_w32_d1_h2_p8", "resnet10t", "test_convnext"])
def test_onednn_and_channels_last_give_timms_features(monkeypatch, backbone):
    encoder = make_method("no-pretrain", backbone=backbone)[0].encoder.eval()
    pixels = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), dtype=np.uint8)
    with torch.no_grad():
        expected = encoder.backbone(encoder.normalize(torch.from_numpy(pixels) / 255))
    monkeypatch.setattr(device, "_uses_avx512", lambda: True)
    monkeypatch.setattr(device, "_processor", lambda: "AMD EPYC with AVX512 kernels")
    with torch.profiler.profile() as profile:
        np.testing.assert_allclose(extract(encoder, pixels), expected, atol=1e-4)
    assert any(event.name == "aten::mkldnn_linear" for event in profile.events()) == (backbone != "resnet10t")


def test_a_loss_that_cannot_run_in_bf16_is_told_the_way_out(bf16_cpu, run_tiny):
    @udg_bench.register_method("numpy")
    class WithNumpy(udg_bench.LoopMethod):
        def build(self):
            self.head = torch.nn.Linear(self.encoder.width, 2)

        def loss(self, batch):
            outputs = self.head(self.encoder(batch.views[0]))
            return (outputs - outputs.detach().numpy().max()).square().mean()

    with pytest.raises(udg_bench.UserError, match="--precision float32"):
        run_tiny("numpy")
    assert run_tiny("numpy", precision="float32")
