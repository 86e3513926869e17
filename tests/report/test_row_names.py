"""What readers see as the names of rows, and what goes in the headings above them."""

import pytest
from boards import SAMPLE, flat, groups, record, row, save

from udg_bench.report.names import backbone_title, weights_title


def titles(tables):
    return [{name: own["title"] for name, own in group.items()} for group in groups(tables)]


@pytest.mark.parametrize(
    ("backbone", "init", "weights", "model"),
    [
        ("vit_w384_d12_h6_p14", "hf-hub:facebook/dinov2-small", "DINOv2-S", "ViT-S/14"),
        ("vit_w384_d12_h6_p14", "hf-hub:someone/dinov2-small", "someone/dinov2-small", "ViT-S/14"),
        ("deit_tiny_patch16_224.fb_in1k", "imagenet", "DeiT-Ti", "DeiT-Ti (deit_tiny_patch16_224.fb_in1k)"),
        ("resnet50d", "imagenet", "resnet50d", "resnet50d"),
        ("vit_w384_d12_h12_p16", "file:my.pth@1234", "my.pth", "ViT (width 384, depth 12, heads 12, patch 16)"),
    ],
)
def test_weights_and_backbones_go_by_their_usual_names(backbone, init, weights, model):
    assert (weights_title(backbone, init), backbone_title(backbone)) == (weights, model)


def test_rows_have_titles_and_answer_to_them(cli, board):
    public = {"backbone": "resnet18.a1_in1k", "init": "imagenet"}
    save(row("moco-v3", [60], **public), row("no-pretrain", [50], **public))
    save(row("no-pretrain", [40], evaluator="finetune", **public))
    for method, title, score in (("mine", "My Method", 30), ("heir", "MoCo v3", 20)):
        save(row(method, [score], facts=SAMPLE["facts"] | {"title": title}, **public))
    assert titles(board()) == [
        {"moco-v3": "MoCo v3", "no-pretrain": "No pretraining (ResNet-18, 16 px)", "mine": "My Method", "heir": "heir"},
        {"no-pretrain": "No pretraining (ResNet-18, 16 px)"},
    ]
    assert list(groups(board("--rows=No pretraining (ResNet-18, 16 px),MoCo v3"))[0]) == ["no-pretrain", "moco-v3"]
    assert "+10.0" in cli("compare", "MoCo v3", "No pretraining").stdout


def test_settings_that_all_rows_share_are_said_once(cli, board):
    shared = {"budget.steps": 77, "optimizer.lr": 0.25, "linear.c": 3.0}
    own = shared | {"method.mask_ratio": 0.125}
    for method, variant in (("mae", own), ("dimae", shared), ("no-pretrain", shared)):
        save(row(method, [50], variant=variant, settings=variant))
    assert list(titles(board())[0].values()) == ["DiMAE", "MAE [method.mask_ratio=0.125]", "No pretraining"]
    for form in ("table", "md", "latex"):
        text = flat(cli("leaderboard", f"--format={form}"))
        assert text.count("budget.steps=77, linear.c=3.0, optimizer.lr=0.25") == text.count("optimizer.lr") == 1
        assert "Backbone" not in text


def test_rows_of_other_settings_never_share_a_line_of_latex(cli):
    save(
        row("mae", [11], fraction=0.01, settings={"optimizer.lr": 1.0}),
        row("mae", [22], settings={"optimizer.lr": 2.0}),
    )
    lines = [line for line in cli("leaderboard", "--format=latex").stdout.splitlines() if line.startswith("MAE")]
    assert [line.partition(" &")[0] for line in lines] == ["MAE (optimizer.lr=1.0)", "MAE (optimizer.lr=2.0)"]


def test_the_control_has_one_name_and_one_line(cli):
    public = {"backbone": "deit_tiny_patch16_224.fb_in1k", "init": "imagenet"}
    for budget in ({}, {"budget.steps": 99}, {"budget.tflop": 5.0}):
        changed = {"variant": budget, "settings": budget, **public}
        save(row("mae", [50, 53], **changed), row("no-pretrain", [40, 42], **changed))
    lines = cli("leaderboard", "--format=md").stdout.splitlines()
    names = [line.split(" | ")[0][2:] for line in lines if "±" in line and line.startswith("|")]
    assert names == ["MAE", "No pretraining (DeiT-Ti, 16 px)", "MAE", "MAE"]
    assert "frozen" not in str(lines)
    assert "equal compute (5.0 TFLOP)" in str(lines)


@pytest.mark.parametrize(
    ("method", "stated", "headline"),
    [
        (
            "dimae",
            False,
            "The default, cp-stylemix, scores 41.5%. Its gain over none is +11.0 [+4.6, +17.4]: significant.",
        ),
        (
            "plugin",
            True,
            "The default, cp-stylemix, scores 41.5%. Its gain over none is +11.0 [+4.6, +17.4]: significant.",
        ),
        ("plugin", False, "mixup leads with 51.0%"),  # its recipe is unknown, so nothing is marked
    ],
)
def test_an_ablation_marks_the_default_and_compares_it_with_the_part_turned_off(cli, board, method, stated, headline):
    scores = {"mixup": [50, 52], "cp-stylemix": [40, 43], "none": [29.5, 31.5]}
    grid = {"rows": {"key": "method.mix", "values": list(scores), "labels": []}, "columns": None}
    shared = {
        "protocol_definition": SAMPLE["protocol_definition"] | {"ablation": grid},
        "preset": "laptop",
        "total": 200,
    }
    for mix, own in scores.items():
        place = {"keys": ["method.mix"], "title": "Mix", "row": mix, "column": ""}
        place |= {"is_default": mix == "cp-stylemix"} if stated else {}
        fields = {"ablation": place, "settings": {"method.mix": mix}, "method_defaults": {"mix": "cp-stylemix"}}
        save([record(method, "art", int(2 * score), seed, **shared, **fields) for seed, score in enumerate(own)])
    save([record("no-pretrain", "art", 40, seed, **shared) for seed in range(2)])
    (table,) = board()
    assert table["panels"][0]["headline"].startswith(headline)
    assert list(groups([table])[0]) == list(scores)
    assert "No pretraining scores 20.0" in str(table["notes"])
    assert ("41.5 ± 2.1 (default)" in flat(cli("leaderboard"))) == ("default" in headline)


def test_an_ablation_of_the_evaluator_has_a_control_for_each_value(board):
    grid = {"rows": {"key": "linear.c", "values": [1.0, 9.0], "labels": []}, "columns": None}
    shared = {"protocol_definition": SAMPLE["protocol_definition"] | {"ablation": grid}}
    for c in (1.0, 9.0):
        place = {"keys": ["linear.c"], "title": "C", "row": str(c), "column": ""}
        save([record("mae", "art", 50, ablation=place, settings={"linear.c": c}, **shared)])
        save([record("no-pretrain", "art", 20 + int(c), settings={"linear.c": c}, **shared)])
    notes = [note for note in board()[0]["notes"] if note.startswith("No pretraining")]
    assert [(note.split()[3], note.split()[-1]) for note in notes] == [
        ("21.0", "(linear.c=1.0)."),
        ("29.0", "(linear.c=9.0)."),
    ]
