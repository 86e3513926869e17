"""Each way of saving memory gives the plain step, and a run chooses among them by itself."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ACCUMULATING, PRETRAINING, make_method, refused

from udg_bench.engine.group import ALONE
from udg_bench.engine.loop import differentiating
from udg_bench.engine.memory import TensorMeter
from udg_bench.engine.recompute import BY_BLOCKS
from udg_bench.engine.snapshot import tensors_of

CHUNKS = 4  # of 15 images, so they are unequal


def step(name, change=lambda method: None, request=None, **saving):
    """The loss, every gradient, the state after the step, and the next random number."""
    method, sources = make_method(name, per_domain=5, **request or {})
    method.run = replace(method.run, **saving)
    change(method)
    torch.manual_seed(0)
    with torch.no_grad():
        method.train().setup(sources)
        method.before_step(sources, 0)
    with differentiating(method, ALONE) as backward:
        loss = backward(method._parts(sources, 2))["loss"]
    with torch.no_grad():
        method.after_step(0.5)
    gradients = {name: p.grad for name, p in method.named_parameters() if p.grad is not None}
    return loss, gradients, tensors_of(method), torch.rand(())


def same_step(found, plain):
    largest = max(gradient.abs().max().item() for gradient in plain[1].values())
    torch.testing.assert_close(found[1], plain[1], rtol=0, atol=1e-4 * largest)
    torch.testing.assert_close((found[0], *found[2:]), (plain[0], *plain[2:]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", PRETRAINING)
def test_every_way_gives_the_gradients_queues_and_statistics_of_the_plain_step(name):
    request = {"overrides": {"head_batch_norm": False} if name == "brad" else {}}  # as at `paper`
    plain = step(name, request=request)
    for saving in [{"recompute": CHUNKS}, {"recompute": BY_BLOCKS}] + [{"accumulate": 3}] * (name in ACCUMULATING):
        same_step(step(name, request=request, **saving), plain)


@pytest.mark.parametrize("name", ["byol", "moco-v2"])
def test_checkpointing_a_resnet_updates_batch_norm_once(name):
    request = {"backbone": "resnet10t"}
    same_step(step(name, request=request, recompute=BY_BLOCKS), step(name, request=request))


def test_checkpointing_repeats_dropouts_draws():
    def drop(method):
        method.encoder.backbone.blocks[0].mlp.drop1.p = 0.5

    plain = step("simclr-v2", drop)
    assert plain[0] != step("simclr-v2")[0]
    same_step(step("simclr-v2", drop, recompute=BY_BLOCKS), plain)


def test_the_meter_counts_what_lives_and_no_view_twice():
    with TensorMeter() as meter:
        first = torch.zeros(1000)
        views, second = first.chunk(2), first.add_(1) * 2
        del first, views
        third = torch.zeros(10)
    assert (meter.peak, meter.held) == (8000, second.nbytes + third.nbytes)


def test_recomputing_holds_less():
    peaks = []
    for chunks in (0, BY_BLOCKS, 8):
        method, sources = make_method("simclr-v2", per_domain=16, backbone="vit_w32_d6_h2_p4")
        method.run = replace(method.run, recompute=chunks)
        with TensorMeter() as meter:
            method.loss_at(sources, 0).backward()
        peaks.append(meter.peak)
    assert peaks[0] / 3 > peaks[1] > peaks[2]


@pytest.fixture
def run(cli, tiny):
    options = ["run", "--protocol=folder-cross", f"--data={tiny}", "--preset=smoke", "--device=cpu", "--json"]
    options += ["--targets=art", "--fractions=9", "--set=budget.steps=2"]
    return lambda *more, batch=32: cli(*options, *more, f"--set=budget.batch_per_domain={batch}")


def losses(cache):
    return json.loads(next(Path(cache).rglob("losses.json")).read_text())


@pytest.mark.parametrize(
    ("options", "gib", "way", "facts"),
    [
        (["--method=dimae"], 0.008, "accumulation over", lambda work: work["accumulate"] > 1),
        (["--method=moco-v3"], 0.04, "gradient caching", lambda work: work["recompute"] > BY_BLOCKS),
    ],
)
def test_a_run_fits_itself_and_stays_the_same_cell_and_cache_entry(run, options, gib, way, facts):
    options = [*options, "--backbone=vit_w32_d4_h2_p4"]
    result = run(*options, f"--memory={gib}")
    (fitted,), (plain,) = json.loads(result.stdout), json.loads(run(*options, "--cache=plain").stdout)
    assert way in result.stderr
    assert facts(fitted["pretraining"])
    assert not facts(plain["pretraining"])
    assert fitted["cell_id"] == plain["cell_id"]
    assert losses("cache") == pytest.approx(losses("plain"), rel=1e-4)
    assert json.loads(run(*options).stdout) == [fitted]


def test_what_cannot_fit_is_refused_and_its_advice_works(run):
    options = ["--method=byol", "--backbone=resnet10t", "--memory=0.2"]
    refused(result := run(*options, batch=256), "even with activation checkpointing")
    assert not Path("cache/encoders").exists()
    assert "--accumulate" not in result.stderr
    smaller = re.search(r"--set budget.batch_per_domain=(\d+)", result.stderr)[1]
    assert run(*options, batch=smaller).exit_code == 0
    refused(run("--method=mae", "--memory=0"), "--memory")


OWN_LOOP = """
import udg_bench

@udg_bench.register_method("own")
class Own(udg_bench.Method):
    def pretrain(self, sources):
        self.details["precision"] = self.run.device.precision
        next(self.encoder.parameters()).data.add_(1)
        return self.encoder
"""


def test_only_the_shared_loop_trains_in_fp16_since_it_scales_the_loss(run):
    Path("own.py").write_text(OWN_LOOP)
    own, mae = json.loads(run("--method=own,mae", "--plugin=own.py", "--precision=fp16", batch=2).stdout)
    assert own["pretraining"]["details"]["precision"] == own["pretraining"]["precision"] == "float32"
    (plain,) = json.loads(run("--method=mae", batch=2).stdout)
    assert (mae["pretraining"]["precision"], plain["pretraining"]["precision"]) == ("fp16", "float32")
    assert mae["cell_id"] == plain["cell_id"]
