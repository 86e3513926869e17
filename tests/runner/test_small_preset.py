"""The default without a GPU, on tiny weights that stand in for DeiT's."""

import json
import re

import pytest
from helpers import make_method

from udg_bench.progress import Progress
from udg_bench.runner.run import run_spec
from udg_bench.runner.spec import RunSpec

SHORT = ["--set=budget.steps=4", "--set=budget.batch=6", "--set=finetune.min_steps=2"]


@pytest.fixture
def run(cli, run_tiny, tiny):
    cli("export", run_tiny()[0]["encoder_id"], "--out=weights")
    usual = ["--protocol=folder-cross", f"--data={tiny}", "--targets=photo", "--init=weights", "--device=cpu"]
    return lambda *options: cli("run", *usual, "--fractions=9,100", *SHORT, *options)


def test_a_printed_table_gains_the_frozen_control_and_json_does_not(run):
    printed = run("--method=mae", "--name=mine")
    assert "small (the default without CUDA)" in printed.stderr
    assert "methods   mine" in printed.stderr
    assert re.search(r"score +4 cells: 4 to run, 0 cached; 3 linear, 1 finetune", printed.stderr)
    assert "paired by seed" in printed.stdout
    asked = json.loads(run("--method=mae", "--json").stdout)
    assert [(record["method"], len(record["draws"])) for record in asked] == [("mae", 10), ("mae", 1)]


@pytest.mark.parametrize(("methods", "cells"), [("erm", 2), ("mae,no-pretrain", 4)])
def test_no_control_is_added_where_it_would_say_nothing(run, methods, cells):
    assert f"score     {cells} cells" in run(f"--method={methods}", "--dry-run").stdout


def test_the_frozen_part_of_a_table_is_shown_first_and_the_longest_fine_tuning_comes_next(tiny):
    events = []

    class Listener(Progress):
        def scored(self, records, planned):
            events.append(sorted({(record.label_fraction, record.target) for record in records}))

        def task(self, title, total, quiet=False):
            events.extend(re.findall(r"^fine-tune .* at (\d+%)", title))
            return super().task(title, total, quiet)

    options = {"preset": "smoke", "data": tiny, "targets": "art,ink", "fractions": "5,50,100", "device": "cpu"}
    run_spec(RunSpec.of(methods="mae", protocol="folder-cross", **options), Listener())
    frozen, whole = ([(fraction, "art"), (fraction, "ink")] for fraction in (0.05, 1.0))
    assert events == [frozen, "100%", "100%", whole, "50%", "50%"]


def test_from_scratch_the_encoder_is_not_held_back_unless_the_user_says_so():
    def optimizer(**overrides):
        options = {"backbone": "vit_w8_d1_h2_p16", "init": "scratch", "overrides": overrides}
        return make_method("mae", preset="small", **options)[0].run.optimizer

    assert (optimizer().heads_first, optimizer().encoder_rate) == (0, 1)
    assert optimizer(**{"optimizer.encoder_rate": 0.5}).encoder_rate == 0.5
