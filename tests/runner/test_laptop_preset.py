import math

from udg_bench import lookup


def test_every_method_runs_on_the_laptop_backbone(run_tiny):
    few = {"budget.steps": 2, "budget.batch_per_domain": 4, "finetune.min_steps": 2, "finetune.epochs": 1}
    records = run_tiny("all", preset="laptop", overrides=few | {"method.clusters": [2, 3]})
    assert {record["method"] for record in records} == set(lookup.built_in_methods())
    assert all(record["backbone"].startswith("vitc_") and math.isfinite(record["effective_rank"]) for record in records)
    assert len({record["encoder_id"] for record in records}) == len(records) - 1  # ERM's is the initial one


def test_a_run_at_cpu_ends_by_naming_laptop(cli):
    run = ["run", "--method=no-pretrain", "--protocol=demo-cross", "--targets=neon", "--fractions=1", "--device=cpu"]
    assert "--preset laptop" in cli(*run, "--preset=cpu").stdout.splitlines()[-1]
    assert "--preset laptop" not in cli(*run, "--preset=laptop").stdout
