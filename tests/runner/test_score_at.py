"""Scoring a pretraining along its way."""

import json
import signal
from pathlib import Path

import pytest
from helpers import refused
from processes import SMALL, Forked, finish, marks, small_folder, wait_for

CELL = [*SMALL, "--targets=art", "--fractions=50", "--evaluator=linear"]
FLAT = ["--set=optimizer.schedule=constant", "--set=optimizer.warmup=0"]


@pytest.fixture(autouse=True)
def images(isolated):
    small_folder()


def weights(text):
    return {record["progress"]: record["encoder_sha256"] for record in json.loads(text)}


def test_a_point_on_the_way_is_a_shorter_training_and_the_end_is_unchanged(cli):
    """With a constant rate, the first steps of a long training are a short one."""
    options = [*CELL, *FLAT, "--method=mae"]
    result = cli(*options, "--set=budget.steps=8", "--score-at=25,50,100", "--results=r")
    assert marks("start", "pretrain") == [0]
    assert "pretrain  1 to run" in result.stderr
    for progress, steps in ((25, 2), (50, 4), (100, 8)):
        plain = cli(*options, f"--set=budget.steps={steps}", "--cache=plain")
        assert weights(result.stdout)[progress] == weights(plain.stdout)[100]
    end, quarter, _ = (record["pretraining"] for record in json.loads(result.stdout))
    assert (quarter["steps"], quarter["tflop"]) == (2, pytest.approx(end["tflop"] / 4, rel=0.01))
    file = next(path for path in Path("r").rglob("*.json") if json.loads(path.read_text())["progress"] == 25)
    assert "the same score, from the same weights" in cli("rerun", file, "--data=images").stdout


def test_a_teacher_is_scored_along_the_way_where_it_is_at_the_end(cli):
    options = [*CELL, "--method=dino", "--score-at=60"]
    still = weights(cli(*options, "--set=momentum=0.9999999", "--set=scored=student").stdout)
    teacher = weights(cli(*options, "--set=momentum=0.9999999").stdout)
    assert teacher[60] != still[60]


def test_after_a_kill_and_after_a_finished_run_the_weights_are_the_same():
    options = [*CELL, "--method=moco-v2", "--set=budget.steps=40"]
    plain = weights(finish(Forked(*options, "--cache=plain"))[0])
    later = weights(finish(Forked(*options, "--cache=plain", "--score-at=5,95"))[0])
    killed = Forked(*options, "--score-at=5,95", "--checkpoint-every=0")
    wait_for(lambda: len(marks("checkpoint")) > 2, killed)
    killed.kill()
    finish(killed, -signal.SIGKILL)
    assert weights(finish(Forked(*options, "--score-at=5,95"))[0]) == later
    assert marks("start", "pretrain")[1] > 2
    assert later[100] == plain[100]


def test_mistakes(cli):
    refused(cli(*CELL, "--method=mae", "--score-at=0.5"), "whole percentages")
    refused(cli(*CELL, "--method=mae", "--score-at=50", "--tune=2"), "--tune")
    refused(cli(*CELL, "--method=no-pretrain", "--score-at=50"), "has none")
