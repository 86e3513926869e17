import json

import pytest

SMALL = ["--preset=resnet18", "--protocol=folder-cross", "--device=cpu", "--targets=art", "--fractions=9"]


@pytest.mark.parametrize(("sources", "batch"), [("ink,neon,photo", 255), ("ink,neon", 256)])
def test_the_batch_is_256_in_all_however_many_sources_share_it(cli, tiny, sources, batch):
    result = cli("run", *SMALL, f"--data={tiny}", f"--sources={sources}", "--method=moco-v2,erm", "--dry-run", "--json")
    cells = json.loads(result.stdout)
    assert f"steps of {batch} images each" in result.stderr
    assert "resnet18, 224 px" in result.stderr
    assert [(cell["method"], cell["evaluator"], cell["init"]) for cell in cells] == [
        ("moco-v2", "linear", "scratch"),
        ("moco-v2", "knn", "scratch"),
        ("erm", "finetune", "scratch"),
    ]


def test_the_users_evaluator_and_batch_replace_the_presets(cli, tiny):
    small = ["--set=backbone.image_size=16", "--set=budget.steps=1", "--set=budget.batch_per_domain=2"]
    result = cli("run", *SMALL, f"--data={tiny}", "--method=simclr-v2", "--evaluator=knn", *small, "--json")
    (record,) = json.loads(result.stdout)
    assert record["pretraining"]["images_seen"] == 6
    assert "batch" not in record["settings"]["budget"]
