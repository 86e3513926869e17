import getpass
import json
import platform
from pathlib import Path

import pytest

from udg_bench.data.datasets import DATASETS
from udg_bench.engine import recompute, snapshot
from udg_bench.tools import doctor

QUICK = ["doctor", "--method=moco-v2", "--preset=smoke", "--device=cpu"]


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(doctor, "_SECONDS", 0)


def test_it_needs_no_data_and_gives_the_time_of_pacs_cross(cli, monkeypatch):
    monkeypatch.setenv("UDG_BENCH_DATA", "absent")
    result = cli(*QUICK, "--json", "--precision=bf16")
    report = json.loads(result.stdout)
    (losses, resume), (speed,) = report["checks"], report["speeds"]
    assert result.exit_code == 0
    assert report["passed"]
    assert report["machine"]["precision"] == "bf16"
    assert 0 < losses["gap"] < losses["tolerance"]
    assert resume["gap"] == 0
    assert speed["pretraining_seconds"] * speed["images_per_second"] == pytest.approx(
        len(DATASETS["pacs"].domains) * 5 * 24
    )
    assert not list(Path().iterdir())


def test_wrong_losses_and_a_wrong_resume_fail(cli, monkeypatch):
    call, restore = recompute._Recomputer.call, snapshot.restore
    monkeypatch.setattr(recompute._Recomputer, "call", lambda *args: call(*args).flip(0) ** 2)
    monkeypatch.setattr(
        snapshot, "restore", lambda kept, model, optimizers, scaler: restore(kept, model, optimizers)[:-1]
    )
    result = cli(*QUICK)
    assert result.exit_code == 1
    assert result.stdout.count("FAIL") == 2
    assert "trains correctly" not in result.stdout


def test_the_report_names_no_path_user_or_host(cli, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example")

    def fail(*args):
        raise OSError(r"ada on engine lacks '/srv/My Files/x.so', C:\Users\Lovelace\y.dll, and adapts 1/2")

    monkeypatch.setattr("udg_bench.engine.optim.ScheduledOptimizer.step", fail)
    result = cli(*QUICK, "--json")
    report = json.loads(result.stdout)
    assert report["checks"][0]["problem"] == "OSError: <name> on <name> lacks '<path>', <path>, and adapts 1/2"
    assert not report["passed"]
    assert report["speeds"][0]["problem"]
    assert __file__ not in result.stdout
    assert not any(word in result.stdout for word in ("srv", "Files", "Lovelace", "engine", "test_doctor"))
