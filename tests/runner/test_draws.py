"""Several draws of labels for one encoder."""

import json
from statistics import fmean

import pytest

from udg_bench.progress import Progress
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.spec import RunSpec
from udg_bench.store.records import Record


def test_each_draw_scores_as_a_list_of_its_labels_would(run_tiny, tiny, tmp_path):
    (record,) = run_tiny(overrides={"labels.draws": 3})
    assert record["accuracy"] == pytest.approx(fmean(record["draws"]))
    assert record["draws"][0] == run_tiny()[0]["accuracy"]
    options = {"preset": "smoke", "data": tiny, "targets": "photo", "fractions": 9, "seeds": [0, 1]}
    spec = RunSpec.of(methods="no-pretrain,mae", protocol="folder-cross", overrides={"labels.draws": 3}, **options)
    cells = make_plan(spec, open_workspace(spec, Progress())).graph.cells
    drawn = [[split.labeled for split in (cell.evaluate.split, *cell.evaluate.redrawn)] for cell in cells]
    assert drawn[:2] == drawn[2:]  # for every method
    assert len({labels.sha256 for seed in drawn[:2] for labels in seed}) == 6
    for labels, accuracy in zip(drawn[0], record["draws"], strict=True):
        (tmp_path / "labels.txt").write_text("\n".join(str(sample.path) for sample in labels))
        assert run_tiny(labels="labels.txt")[0]["accuracy"] == pytest.approx(accuracy)


def test_fine_tuning_and_all_of_the_labels_have_one_draw(run_tiny):
    tuned, _ = run_tiny(fractions=[50, 100], overrides={"labels.draws": 3})
    (whole,) = run_tiny(fractions=100, evaluator="linear", overrides={"labels.draws": 3})
    assert len(tuned["draws"]) == len(whole["draws"]) == 1


@pytest.mark.parametrize("change", [{"accuracy": 1.0}, {"later_hits": []}, {"draws": [50.0]}])
def test_a_record_whose_draws_do_not_add_up_is_refused(records, change):
    (record,) = records("--targets=neon", "--fractions=1", "--method=no-pretrain", "--set=labels.draws=2")
    Record.model_validate_json(json.dumps(record))
    with pytest.raises(ValueError, match=r"is not|are not|differ in number"):
        Record.model_validate_json(json.dumps(record | change))
