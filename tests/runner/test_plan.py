"""One run compares several initial weights or evaluators, and records the options that made it."""

import re

import timm
import torch
from helpers import Told

import udg_bench
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.spec import RunSpec


def export_encoders(cli, run_tiny):
    """Export a narrow and a wide encoder, neither of which has seen any image."""
    for name, backbone in (("narrow", "vit_w16_d1_h2_p8"), ("wide", "vit_w32_d1_h2_p8")):
        cli("export", run_tiny(backbone=backbone)[0]["encoder_id"], f"--out={name}")


def test_repeated_init_scores_each_encoder_as_a_run_of_its_own_does(cli, run_tiny):
    export_encoders(cli, run_tiny)
    together = run_tiny(None, init=["narrow", "wide", "./wide"])
    apart = [run_tiny(init=name, cache="other")[0] for name in ("narrow", "wide")]
    assert [(record["cell_id"], record["hits"]) for record in together] == [(r["cell_id"], r["hits"]) for r in apart]
    for record, name in zip(together, ("narrow", "wide"), strict=True):
        assert record["n_parameters"] == sum(map(torch.numel, udg_bench.load_encoder(name).parameters()))
        assert record["options"]["init"] == name


def test_each_init_gets_its_own_control(cli, run_tiny, tiny):
    export_encoders(cli, run_tiny)
    options = {"preset": "small", "data": tiny, "targets": ("photo",), "fractions": (9,), "device": "cpu"}
    spec = RunSpec(("mae",), "folder-cross", init=("narrow", "wide"), with_control=True, **options)
    plan = make_plan(spec, open_workspace(spec, Told()))
    rows = [(cell.method, cell.options["init"]) for cell in plan.planned]
    assert rows == [("mae", "narrow"), ("no-pretrain", "narrow"), ("mae", "wide"), ("no-pretrain", "wide")]


def test_a_list_of_evaluators_shares_one_pretraining(run_tiny):
    linear, finetune, erm = run_tiny("mae,erm", evaluator="linear,finetune")
    assert "erm is defined by its evaluator" in run_tiny.stderr
    assert [record["evaluator"] for record in (linear, finetune, erm)] == ["linear", "finetune", "finetune"]
    assert linear["encoder_id"] == finetune["encoder_id"]
    assert run_tiny("mae", evaluator=["finetune"], cache="other")[0]["hits"] == finetune["hits"]


def test_a_record_keeps_the_options_that_affect_its_row_and_no_path(run_tiny, tmp_path):
    torch.save(timm.create_model("test_vit", num_classes=0, img_size=32).state_dict(), "mine.pth")
    facts = {"backbone.pooling": "token", "backbone.normalization": "half"}
    mae, control = run_tiny(
        "mae,no-pretrain",
        init=tmp_path / "mine.pth",
        backbone="test_vit",
        overrides=facts | {"mask_ratio": 0.5},
        skip_unreadable=True,
    )
    assert control["options"].items() >= {"init": "mine.pth", "backbone": "test_vit", "skip-unreadable": True}.items()
    assert control["options"]["set"] == facts
    assert mae["options"]["set"] == facts | {"method.mask_ratio": 0.5}


def test_a_vit_and_a_resnet_are_ranked_against_each_other_with_their_sizes(cli, run_tiny, tiny):
    for name, backbone in (("vit", "vit_w16_d1_h2_p8"), ("resnet", "test_resnet")):
        cli("export", run_tiny(backbone=backbone)[0]["encoder_id"], f"--out={name}")
    options = ["--protocol=folder-cross", f"--data={tiny}", "--preset=smoke", "--targets=photo", "--fractions=9"]
    printed = cli("run", *options, "--init=vit", "--init=resnet").stdout
    assert re.search(r"Encoder +Params .* Rank", printed)
    assert " leads with " in printed or " ties with " in printed
    assert "only within their group" not in printed
