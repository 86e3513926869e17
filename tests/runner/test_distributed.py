import json
import re
import shutil
import signal
from pathlib import Path

import pytest
from helpers import PRETRAINING, refused
from processes import SMALL, finish, marks, outcomes, ranks, small_folder, start, wait_for

from udg_bench.engine.group import ALONE

TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)
CELL = [*SMALL, "--targets=art", "--fractions=100", "--evaluator=linear"]
MEETING = """
import os, pathlib, time, torch, udg_bench

@udg_bench.register_evaluator("meet")
def meet(train_features, train_labels, test_features):
    pathlib.Path(f"rank{os.environ.get('RANK', 0)}").touch()
    for _ in range(6000):  # each holds its classifier until the other has taken one
        if len(list(pathlib.Path().glob("rank*"))) == 2:
            break
        time.sleep(0.01)
    return train_labels[torch.cdist(test_features, train_features).argmin(dim=1)]
"""
MEAN_OF_MEANS = """
import udg_bench

@udg_bench.register_method("means")
class Means(udg_bench.LoopMethod):
    def loss(self, batch):
        return batch.gather(self.encoder(batch.views[0]).mean(dim=0, keepdim=True)).mean(dim=0).exp().sum()
"""


@pytest.fixture(autouse=True)
def images(isolated):
    small_folder()


def test_under_torchrun_every_method_has_one_processs_gradient():
    """The two share five images of each domain, so unequally."""
    (out, _), _ = map(finish, ranks(script=Path(__file__).with_name("torchrun_gradients.py")))
    found = json.loads(out)
    assert set(found["evaluation"]) == set(PRETRAINING)
    assert all(found["in step"].values())
    for kind in ("evaluation", "training", "accumulated", "recomputed"):
        assert max(found[kind].values()) < 1e-5, found


def test_a_run_under_torchrun_resumes_survives_a_failed_job_and_scores_each_image_once(cli):
    cli("new-method", "broken")
    options = [*CELL, "--method=moco-v3,broken", "--plugin=broken.py", "--set=budget.steps=40", "--results=r"]
    Path("broken.py").write_text(
        Path("broken.py").read_text().replace("return F.", "return (torch.nan if self.run.steps == 40 else 1) * F.")
    )
    leader, follower = ranks(*options, "--checkpoint-every=0")
    wait_for(lambda: marks("checkpoint"), leader)
    follower.send_signal(signal.SIGTERM)  # either one stops both
    assert all("resumes from here" in finish(process, 128 + signal.SIGTERM)[1] for process in (leader, follower))
    out, err = finish(start("-m", "udg_bench", *options, launcher=TORCHRUN), 1)
    (record,) = json.loads(out)  # one process printed it
    assert "FutureWarning" not in err
    assert err.count("Error: 1 job failed") == 1
    assert "loss is nan at step 1" in err
    assert "2 processes" in err
    assert (record["total"], record["pretraining"]["processes"], len(list(Path("r").rglob("*.json")))) == (11, 2, 1)
    assert record["pretraining"]["resumed_at"] == marks("start", "moco-v3")[1] > 0
    (alone,) = json.loads(cli(*options, "--method=moco-v3", "--cache=alone").stdout)
    first, second = (json.loads(next(Path(c).rglob("losses.json")).read_text()) for c in ("cache", "alone"))
    assert first[:10] == pytest.approx(second[:10], rel=1e-3)
    assert alone["cell_id"] == record["cell_id"]


def test_every_process_scores_and_the_records_are_one_processs(cli):
    Path("meet.py").write_text(MEETING)
    options = [*SMALL, "--method=mae", "--targets=art", "--fractions=50,100", "--plugin=meet.py", "--evaluator=meet"]
    (out, _), (silence, _) = map(
        finish, ranks(*options, "--results=r", "--memory=0.003", "--set=budget.batch_per_domain=16")
    )
    records = json.loads(out)
    assert sorted(path.name for path in Path().glob("rank*")) == ["rank0", "rank1"]
    assert not silence
    assert len(records) == len(list(Path("r").rglob("*.json"))) == 2
    assert records[0]["pretraining"]["accumulate"] > 1
    shutil.rmtree("cache/scores")
    assert outcomes(json.loads(cli(*options, "--set=budget.batch_per_domain=16").stdout)) == outcomes(records)


def test_what_several_processes_would_change_is_refused(cli, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("udg_bench.runner.workspace.join", lambda where: ALONE)
    assert cli(*CELL, "--method=moco-v2", "--set=budget.batch_per_domain=85", "--dry-run").exit_code == 0
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "8")
        refused(cli(*CELL, "--method=mae", "--set=budget.batch_per_domain=5"), "8 processes cannot share 5")
    cli("new-method", "mine")
    assert "yes   it runs on several processes" in cli("check-method", "mine", "--plugin=mine.py").stdout
    uneven = [*CELL, "--method=mine", "--plugin=mine.py", "--set=budget.batch_per_domain=5", "--dry-run"]
    assert cli(*uneven).exit_code == 0
    Path("means.py").write_text(MEAN_OF_MEANS)
    refused(cli(*uneven, "--method=means", "--plugin=means.py"), "needs equal shares")
    Path("mine.py").write_text(re.sub(r"batch.gather\((\w+)\)", r"\1", Path("mine.py").read_text()))
    refused(cli(*CELL, "--method=mine", "--plugin=mine.py"), "cannot run on several processes", "batch.gather")
    result = cli("check-method", "mine", "--plugin=mine.py")
    assert result.exit_code == 0
    assert "no    it runs on several processes" in result.stdout


def test_accumulation_is_the_same_cell_or_is_refused(cli):
    (parts,) = json.loads(cli(*CELL, "--method=dimae", "--accumulate=4").stdout)
    assert parts["pretraining"]["accumulate"] == 4
    assert json.loads(cli(*CELL, "--method=dimae").stdout) == [parts]
    refused(cli(*CELL, "--method=mae,moco-v3", "--accumulate=2"), "would change moco-v3", "compares the images")
    refused(cli(*CELL, "--method=moco-v2", "--backbone=resnet10t", "--accumulate=2"), "BatchNorm")
    refused(cli(*CELL, "--method=mae", "--accumulate=9"), "at most 8")
    refused(cli(*CELL, "--method=mae", "--accumulate=0"), "at least 1")
    cli("new-method", "mine")
    plain = re.sub(r"batch.gather\((\w+)\)", r"\1", Path("mine.py").read_text()).replace("nn.BatchNorm1d(hidden), ", "")
    Path("mine.py").write_text(plain)
    refused(cli(*CELL, "--method=mine", "--plugin=mine.py", "--accumulate=2"), "not that of its parts")


def test_a_trial_gives_a_method_as_many_images_as_it_asks_for(cli):
    options = ["--method=domclp", "--protocol=demo-cross", "--preset=smoke", "--set=method.clusters=[40]"]
    result = cli("run", *options, "--dry-run")
    assert result.exit_code == 0
    assert "leaves out" not in result.stderr
    result = cli("check-method", "domclp", "--set=method.clusters=[40]")
    assert "yes   it runs on several processes" in result.stdout
