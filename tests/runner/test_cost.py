"""The cost that a dry run states, against what the run then does."""

import re
from pathlib import Path

import pytest
from helpers import Told
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from udg_bench.runner import summary
from udg_bench.runner.graph import find_pending
from udg_bench.runner.launch import launch
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.spec import RunSpec


@pytest.fixture
def dry_run(cli, tiny):
    def run(*options):
        usual = ["--method=mae", "--protocol=folder-cross", f"--data={tiny}", "--preset=smoke", "--device=cpu"]
        result = cli("run", *usual, *options, "--dry-run")
        assert result.exit_code == 0, result.stderr
        return result.stdout

    return run


def planned(on_tiny, **options):
    spec = RunSpec.of(**on_tiny | options)
    plan = make_plan(spec, open_workspace(spec, Told()))
    return plan, find_pending(plan.graph, plan.workspace)


@pytest.mark.parametrize(("method", "evaluator"), [("mae", "knn"), ("moco-v3", "knn"), ("mae", "finetune")])
def test_the_stated_flops_and_disk_use_are_those_of_the_run(on_tiny, method, evaluator):
    options = {"backbone": "vit_w48_d8_h2_p8", "fractions": 100, "overrides": {"budget.steps": 3}}
    plan, pending = planned(on_tiny, methods=method, evaluator=evaluator, **options)
    cost, workspace = summary.pending_cost(pending, plan.workspace), plan.workspace

    def disk_bytes():
        return sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file())

    before = disk_bytes()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        assert not launch(plan.graph, pending, "", workspace).failures
    assert cost.flops == pytest.approx(counter.get_total_flops(), rel=0.15)
    assert cost.disk_bytes == pytest.approx(disk_bytes() - before, rel=0.15)


def test_the_time_is_the_flops_over_the_measured_rates(on_tiny, monkeypatch):
    plan, pending = planned(on_tiny, methods="mae")
    monkeypatch.setattr(summary, "measure_rate", lambda init, device, training: 1e6 if training else 4e6)
    cost = summary.pending_cost(pending, plan.workspace)
    assert cost.seconds(plan.workspace) == pytest.approx(cost.training.total() / 1e6 + cost.inference.total() / 4e6)


def test_a_dry_run_counts_every_cell_and_only_the_work_that_is_left(dry_run, run_tiny):
    options = ["--targets=photo", "--fractions=9"]
    assert re.search(r"^cost +\S+ TFLOP; adds about [\d.]+ \w?B to the cache\ntime +about", dry_run(*options), re.M)
    run_tiny("mae")
    assert "cost      nothing to compute" in dry_run(*options)
    assert "8 cells: 7 to run, 1 cached" in dry_run("--fractions=9,50")
    assert "2 cells: 2 to run, 0 cached" in dry_run("--targets=photo", "--fractions=1,2", "--seeds=1")  # equal labels


def test_a_slurm_dry_run_gives_gpu_hours_at_a_stated_rate(dry_run):
    pytest.importorskip("submitit")
    printed = dry_run("--launcher=slurm", "--device=cuda", "--set=budget.tflop=900", "--evaluator=linear")
    assert re.search(r"^cost +3,600 TFLOP", printed, re.M)
    assert "about 0.01 GPU-hours, if a GPU sustains 100 TFLOP/s" in printed


def test_the_plan_fits_80_columns(dry_run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    printed = dry_run("--method=mae,dimae,cyclemae,dismae", "--set=mask_ratio=0.5", "--set=optimizer.lr=0.01")
    assert 60 < max(map(len, printed.splitlines())) <= 80
