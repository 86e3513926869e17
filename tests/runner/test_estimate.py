"""The estimate of a run's time, on a clock that the tests move."""

from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, Told

from udg_bench.engine.device import Device
from udg_bench.progress import RESUMED, Stretch
from udg_bench.runner import preflight as estimate
from udg_bench.runner import preflight as forecast
from udg_bench.runner import trial
from udg_bench.runner.graph import find_pending
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.spec import RunSpec


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    monkeypatch.setattr(trial, "time", clock)
    monkeypatch.setattr(forecast, "time", clock)
    return clock


def training(clock, seconds):
    def run(batch, watch):
        clock.now += 30  # building the model
        for step in range(1, 1000):
            clock.now += seconds(batch, step)
            if watch.is_over(step):
                return

    return run


def test_a_gpu_is_timed_at_the_real_batch_without_building_and_warming_up(clock, monkeypatch):
    monkeypatch.setattr(Device, "synchronize", lambda self: None)
    run = training(clock, lambda batch, step: 0.04 + 0.001 * batch + 5 * (step < 3))
    assert estimate._step_seconds(run, 256, 3 * 224**2, Device(torch.device("cuda"))) == pytest.approx(0.296)


def test_a_busy_cpu_has_neither_its_overhead_scaled_nor_a_pause_counted(clock):
    run = training(clock, lambda batch, step: 0.4 + 0.01 * batch + 3 * (step == 2))
    assert estimate._step_seconds(run, 16, 3 * 32**2, CPU) == pytest.approx(0.56)


def test_a_large_step_on_a_cpu_is_scaled_from_a_small_one(clock):
    assert estimate._step_seconds(training(clock, lambda batch, step: batch), 256, 3 * 224**2, CPU) == 256
    assert clock.now < 60


@pytest.mark.parametrize(("pace", "said"), [(1.1, []), (3.0, ["about 2.5 h left"]), (0.1, ["about 5 min left"])])
def test_the_whole_runs_time_is_corrected_once_when_it_is_far_off(clock, pace, said):
    told = Told()
    progress = forecast.Forecast(told)
    progress.expect([Stretch("a", "mae", 1000, 1.0), Stretch("b", "mae", 1000, 1.0), Stretch("c", "byol", 500, 2.0)], 0)
    with progress.task("a", 1500) as advance:
        advance(500, RESUMED)
        clock.now += 50  # setting up
        for step in range(501, 1501):
            clock.now += pace
            advance(step, "")
    assert [line.partition("has ")[2].rstrip(".") for line in told.lines] == said
    assert progress.seconds_left() == pytest.approx(2000 * pace)


@pytest.mark.parametrize(("backbone", "is_short"), [("vit_w32_d2_h2_p8", True), ("resnet50", False)])
def test_the_same_few_pixels_through_a_large_network_are_worth_an_estimate(backbone, is_short):
    options = {"backbone": backbone, "init": "scratch", "overrides": {"backbone.image_size": 32}, "dry_run": True}
    spec = RunSpec.of(methods="no-pretrain", protocol="pacs-cross", preset="smoke", fractions="1", **options)
    plan = make_plan(spec, open_workspace(spec, Told()))
    assert estimate.is_short(find_pending(plan.graph, plan.workspace)) == is_short
