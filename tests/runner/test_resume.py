import errno
import json
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import refused
from processes import SMALL, Forked, finish, logs, marks, outcomes, small_folder, wait_for

import udg_bench
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.errors import InvalidWeightsError
from udg_bench.store import checkpoints

CELLS = [*SMALL, "--targets=art", "--fractions=50", "--set=budget.steps=10", "--set=finetune.min_steps=11"]


@pytest.fixture(autouse=True)
def images(isolated):
    small_folder()


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def interrupt(monkeypatch):
    """Arms a signal for the given update of a training that has `steps` in all. No trial has so many."""

    def arm(number, at, steps=10):
        original = ScheduledOptimizer.step

        def step(self, step, scaler):
            original(self, step, scaler)
            if (step + 1, self._steps) == (at, steps):
                monkeypatch.setattr(ScheduledOptimizer, "step", original)
                signal.raise_signal(number)

        monkeypatch.setattr(ScheduledOptimizer, "step", step)

    return arm


def final_state(cache):
    (manifest,) = Path(cache).glob("encoders/*/*/artifact.json")
    return json.loads(manifest.read_text())["files"]


def same_as_unbroken(cli, options, resumed):
    whole = cli(*options, "--cache=whole")
    assert outcomes(json.loads(resumed)) == outcomes(json.loads(whole.stdout))
    assert final_state("cache") == final_state("whole")
    assert not list(Path("cache").glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("diul", []),
        ("domclp", []),
        ("byol", ["--set=optimizer.heads_first=0.5"]),
        ("moco-v2", ["--backbone=vitc_w32_d1_h2_p8", "--set=optimizer.name=lars"]),
    ],
)
def test_signals_write_a_checkpoint_and_the_same_command_ends_as_an_unbroken_one(cli, interrupt, method, more):
    options = [*CELLS, f"--method={method}", "--set=finetune.batch=4", *more]
    for number, at, steps in ((signal.SIGINT, 3, 10), (signal.SIGTERM, 6, 10), (signal.SIGTERM, 4, 11)):
        interrupt(number, at, steps)
        result = cli(*options)
        assert result.exit_code == 128 + number
        assert "resumes from here" in result.stderr
        assert f"step {at} of {steps}" in cli("status").stdout
    resumed = cli(*options).stdout
    assert (marks("start", "pretrain"), marks("start", "fine-tune")) == ([0, 3, 6], [0, 4])
    assert [json.loads(resumed)[0][job]["resumed_at"] for job in ("pretraining", "evaluation")] == [6, 4]
    same_as_unbroken(cli, options, resumed)


def test_a_programs_own_handler_still_decides_what_a_signal_does(interrupt):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(marks("checkpoint")))
    try:
        interrupt(signal.SIGTERM, 3)
        options = {"preset": "smoke", "targets": "art", "fractions": 5, "overrides": {"budget.steps": 10}}
        assert len(udg_bench.run("mae", "folder-cross", data="images", **options)) == 1
        assert seen == [[3]]
    finally:
        signal.signal(signal.SIGTERM, before)


def test_sigkill_costs_at_most_one_interval(cli, one_thread):
    options = [*SMALL, "--method=moco-v2", "--targets=art", "--fractions=50", "--checkpoint-every=0"]
    options += ["--set=budget.steps=60", "--set=finetune.min_steps=60", "--set=finetune.batch=4"]
    for title, step in (("pretrain", 5), ("pretrain", 25), ("fine-tune", 5)):
        process = Forked(*options)
        wait_for(lambda: max(marks("checkpoint", title), default=0) >= step, process)  # noqa: B023
        assert "1 running" in cli("status").stdout
        process.kill()
        finish(process, -signal.SIGKILL)
        assert "1 interrupted" in cli("status").stdout
    resumed = cli(*options).stdout
    for log in logs():
        assert 60 <= sum("loss" in event for event in log) <= 62
    same_as_unbroken(cli, options, resumed)


@pytest.mark.parametrize(
    "spoil", [lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1]), lambda data: b""]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, interrupt, spoil):
    options = [*CELLS, "--method=mae", "--evaluator=linear", "--checkpoint-every=0"]
    interrupt(signal.SIGINT, 5)
    cli(*options)
    before, newest = sorted(Path("cache").rglob("*.checkpoint"))
    newest.write_bytes(spoil(newest.read_bytes()))
    result = cli(*options)
    assert f"{newest.name} is damaged" in result.stderr
    assert marks("start") == [0, int(before.stem)] == [0, 4]
    same_as_unbroken(cli, options, result.stdout)


def test_another_seed_rate_or_source_set_never_resumes(cli, interrupt):
    options = [*CELLS, "--method=mae", "--evaluator=linear"]
    interrupt(signal.SIGINT, 5)
    cli(*options)
    for change in ("--seeds=1", "--set=optimizer.lr=0.01", "--targets=neon"):
        assert cli(*options, change).exit_code == 0
    assert marks("start") == [0] * 4
    (path,) = Path("cache").rglob("*.checkpoint")
    path.write_bytes(path.read_bytes().replace(b'"schema_version": 1', b'"schema_version": 2'))
    assert "Upgrade udg-bench" in cli(*options).stderr
    assert path.exists()


def test_older_code_and_hidden_state_do_not_resume_unnoticed(cli, interrupt):
    options = [*CELLS, "--method=mine", "--plugin=mine.py", "--evaluator=linear"]
    cli("new-method", "mine")
    source = Path("mine.py").read_text()
    interrupt(signal.SIGINT, 5)
    cli(*options)
    Path("mine.py").write_text(source + "\nEDITED = 1\n")
    interrupt(signal.SIGINT, 2)
    assert "Source code changed since the checkpoint at step 5" in cli(*options).stderr
    Path("mine.py").write_text(source + "\nEDITED = 2\n")
    (record,) = json.loads(cli(*options, "--accept-old-code").stdout)
    assert (record["older_code"], record["pretraining"]["resumed_at"]) == (["encoder"], 5)
    counter = "self.calls = getattr(self, 'calls', 0) + 1\n        return self.calls**2 * F.cross"
    Path("mine.py").write_text(source.replace("return F.cross", counter))
    interrupt(signal.SIGINT, 5)
    cli(*options, "--seeds=1")
    result = cli(*options, "--seeds=1")
    assert "starts over" in result.stderr
    assert json.loads(result.stdout)[0]["pretraining"]["resumed_at"] is None


def test_a_full_disk_is_one_message_and_keeps_the_last_checkpoint(cli, monkeypatch):
    options, original = [*CELLS, "--method=mae", "--evaluator=linear", "--checkpoint-every=0"], checkpoints.write_atomic

    def write(path, *pieces, durable):
        with monkeypatch.context() as patch:
            if int(path.stem) == 4:
                patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(errno.ENOSPC, "No space left")))
            original(path, *pieces, durable=durable)

    monkeypatch.setattr(checkpoints, "write_atomic", write)
    refused(cli(*options), "Cannot write to the cache", "No space left")
    assert not list(Path("cache").rglob("*.partial"))
    monkeypatch.setattr(checkpoints, "write_atomic", original)
    result = cli(*options)
    assert marks("start") == [0, 3]
    same_as_unbroken(cli, options, result.stdout)


def test_metrics_go_to_a_file_and_to_tensorboard(cli):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert cli(*CELLS, "--method=mae", "--evaluator=linear", "--tensorboard").exit_code == 0
    losses = json.loads(next(Path("cache").rglob("losses.json")).read_text())
    assert [(e["step"], e["loss"]) for e in logs()[0] if "lr" in e] == list(enumerate(losses, 1))
    board = reader.EventAccumulator(str(next(Path("cache").rglob("events.out*")).parent)).Reload()
    assert [(e.step, e.value) for e in board.Scalars("loss")] == list(enumerate(losses, 1))


def test_the_checkpoint_of_a_job_that_failed_its_checks_is_never_resumed(cli, monkeypatch):
    def refuse(method, shared):
        raise InvalidWeightsError("the method changed the encoder's layers")

    options = [*CELLS, "--method=mae", "--evaluator=linear", "--checkpoint-every=0"]
    with monkeypatch.context() as patch:  # as when several GPUs have changed a layer
        patch.setattr("udg_bench.runner.train.scored_encoder", refuse)
        assert "changed the encoder's layers" in cli(*options).stderr
    assert marks("checkpoint")
    assert cli(*options).exit_code == 0
    assert marks("start") == [0, 0]
