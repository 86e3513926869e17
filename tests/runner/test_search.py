"""Searches from end to end."""

import json
import pickle
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from boards import flat
from helpers import refused
from PIL import Image

import udg_bench
from udg_bench.progress import Progress
from udg_bench.report.commands import row_command
from udg_bench.report.formats import FORMATS
from udg_bench.report.row_identity import Result
from udg_bench.runner.checkpoint import CacheCheckpointer
from udg_bench.runner.graph import Graph
from udg_bench.runner.launch.worker import Worker
from udg_bench.runner.plan import open_workspace
from udg_bench.runner.run import plan_run, run_spec
from udg_bench.runner.spec import RunSpec
from udg_bench.store.results import read_record

ROOT = Path(__file__).parents[2]
FRAGILE = """
from dataclasses import dataclass
from pathlib import Path
import torch
import udg_bench

@udg_bench.register_method("fragile", search={"state": STATES})
class Fragile(udg_bench.LoopMethod):
    @dataclass(frozen=True)
    class Config:
        state: str = "diverges"

        def __post_init__(self):
            if self.state == "invalid":
                raise ValueError("no such state")

    def loss(self, batch):
        if self.config.state == "hungry" and not Path("more-memory").exists():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.encoder(batch.views[0]).square().mean() * (torch.nan if self.config.state == "diverges" else 1)
"""
STILL = """
import udg_bench
from udg_bench.methods.no_pretrain import NoPretrain

udg_bench.register_method("still", search={"dial.level": {"range": [0, 1]}})(NoPretrain)
"""
DIAL = """
import udg_bench

@udg_bench.register_evaluator("dial")
def dial(train_features, train_labels, test_features, level=0.5):
    nearest = train_labels[(test_features[:, None] - train_features).norm(dim=2).argmin(1)]
    return nearest if level > 6 / 7 else 0 * nearest
"""


@pytest.fixture
def usual(tiny):
    return ["--protocol=folder-cross", f"--data={tiny}", "--preset=smoke", "--targets=neon", "--fractions=5"]


def fragile(*states):
    Path("fragile.py").write_text(FRAGILE.replace("STATES", repr(list(states))))
    return "--method=fragile", "--plugin=fragile.py"


def trainings(cache="cache"):
    return sum(path.read_text().count('"start"') for path in Path(cache).glob("logs/*/*/metrics.jsonl"))


def outcome(record):
    return record["tuning"], record["encoder_sha256"], record["correct"]


@pytest.mark.parametrize("rule", ["source", "leave-one-out", "oracle"])
def test_only_the_oracle_reads_the_target(tiny, rule):
    noisy, rng = shutil.copytree(tiny, "noisy"), np.random.default_rng(0)
    for path in Path(noisy, "neon").rglob("*.ppm"):
        Image.fromarray(rng.integers(0, 256, (40, 40, 3), dtype=np.uint8)).save(path)
    asked = {
        "preset": "smoke",
        "targets": "neon",
        "fractions": 9,
        "tune": 2 if rule == "leave-one-out" else 3,
        "select": rule,
        "quiet": True,
    }
    real, noise = (
        udg_bench.run("mae", "folder-cross", data=data, cache=f"cache{k}", **asked).iloc[0]
        for k, data in enumerate((tiny, noisy))
    )
    assert real["test_sha256"] != noise["test_sha256"]
    if rule == "oracle":
        assert real["tuning"]["history"] != noise["tuning"]["history"]
        for record in (real, noise):
            assert max(trial["score"] for trial in record["tuning"]["history"]) == record["accuracy"]
    else:
        assert (real["tuning"], real["encoder_sha256"]) == (noise["tuning"], noise["encoder_sha256"])
    assert real["tuning"]["n_labels"] == {"source": 27, "leave-one-out": 99, "oracle": 36}[rule]


@pytest.mark.parametrize(
    ("protocol", "rule", "labels"),
    [
        ("folder-cross", "source", {"fractions": (5, 100)}),
        ("folder-cross", "leave-one-out", {"shots": (2,)}),
        ("folder-in-domain", "source", {}),
    ],
)
def test_a_trial_is_scored_on_images_that_neither_it_learns_from_nor_the_run_scores(tiny, protocol, rule, labels):
    request = RunSpec(("mae",), protocol, preset="smoke", data=tiny, tune=2, select=rule, device="cpu", **labels)
    searches = plan_run(request, open_workspace(request, Progress())).searches
    assert len(searches) >= 4
    for cell, search in searches.items():
        for folds in search.trials.values():
            for job in (fold.evaluate for fold in folds):
                scored, seen = set(job.split.test), {*job.split.labeled, *job.pretrain.images.all}
                assert scored
                assert {sample.split for sample in scored} == {"train"}
                assert not scored & set(job.split.labeled)
                assert not (scored | seen) & set(cell.evaluate.split.test)
                assert rule == "source" or not {s.domain for s in scored} & {s.domain for s in seen}
            assert len(folds) == (1 if rule == "source" else 3)


def test_a_search_that_is_stopped_half_way_or_extended_ends_as_a_whole_one(records, usual, monkeypatch):
    whole = records(*usual, "--tune=4", "--seeds=0,1", "--cache=whole")
    assert whole[0]["tuning"] == whole[1]["tuning"]
    assert len({t["score"] for t in whole[0]["tuning"]["history"]}) > 1
    (two,) = records(*usual, "--tune=2")
    assert two["tuning"]["history"] == whole[0]["tuning"]["history"][:2]

    def stop_at_step_3(self, step):
        if step == 3:
            raise KeyboardInterrupt
        return True

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(CacheCheckpointer, "is_due", stop_at_step_3)
        records(*usual, "--tune=4")
    resumed = records(*usual, "--tune=4", "--seeds=0,1")
    assert "(trial 3) on art, ink, photo, seed 0: resuming after step 2" in records.stderr
    assert list(map(outcome, resumed)) == list(map(outcome, whole))
    assert trainings() == trainings("whole") + 1


def test_the_winner_is_the_run_of_its_settings_and_the_first_trial_the_default(records, usual):
    (tuned,) = records(*usual, "--tune=4", "--select=oracle", "--targets=ink", "--fractions=100")
    tuning, same = tuned["tuning"], [*usual, "--targets=ink", "--fractions=100", "--cache=other"]
    assert tuning["winner"] > 1
    assert "finetune.lr_scratch" in tuning["chosen"]
    assert tuned["variant"] == {}
    (plain,), (by_hand,) = records(*same), records(*same, *(f"--set={k}={v}" for k, v in tuning["chosen"].items()))
    assert plain["accuracy"] == tuning["history"][0]["score"] < tuned["accuracy"]
    assert all(by_hand[key] == tuned[key] for key in ("settings", "encoder_sha256", "hits"))


def test_controls_tune_their_evaluator_and_what_is_set_stays_fixed(records, usual):
    found = records(*usual, "--method=no-pretrain,erm,mae", "--tune=2", "--set=mask_ratio=0.6", "--dry-run")
    assert [list(record["tuning"]["chosen"]) for record in found] == [
        ["linear.c"],
        ["finetune.lr_scratch"],
        ["optimizer.lr", "method.min_crop", "method.normalize_patches", "linear.c"],
    ]
    assert "3 cells and 6 trial scores" in records.stderr
    assert trainings() == 0


def test_a_diverged_trial_loses_once_and_for_all(records, cli, usual):
    options = [*usual, *fragile("works"), "--tune=2"]
    (record,) = records(*options)
    assert "the loss is nan" in records.stderr
    assert record["tuning"]["winner"] == 2
    assert record["tuning"]["history"][0]["score"] is None
    assert "Trials that diverged, and so lost: 1 of 2." in cli("run", *options).stdout
    assert trainings() == 2
    Path("late.py").write_text(FRAGILE.replace('str = "diverges"', 'str = "works"').replace("STATES", "['diverges']"))
    (split,) = records(*usual, "--method=fragile", "--plugin=late.py", "--tune=2", "--accumulate=2")
    assert split["tuning"]["history"][1]["score"] is None
    assert cli("plot", "tuning", *options).exit_code == 0
    result = cli("run", *usual, *fragile("diverges"), "--tune=2")
    assert result.exit_code == 1
    assert "every trial diverged" in result.stderr
    assert not result.stdout


def test_a_trial_that_ran_out_of_memory_decides_nothing(records, cli, usual):
    options = [*usual, *fragile("works", "hungry"), "--tune=3", "--results=r"]
    result = cli("run", *options)
    assert result.exit_code == 1
    assert "out of memory" in result.stderr
    assert not list(Path("r").rglob("*.json"))
    Path("more-memory").touch()
    assert [trial["score"] is None for trial in records(*options)[0]["tuning"]["history"]] == [True, False, False]


def test_workers_share_the_trials_and_one_that_is_killed_decides_nothing(tiny, monkeypatch):
    pytest.importorskip("submitit")
    killed, sizes = [2], []

    def run_array(graph, workspace, sweep):
        """As SLURM does: each job travels to a worker of its own. Those that are killed leave no word."""
        sizes.append(len(graph.jobs))
        for number, job in enumerate(graph.jobs):
            if number not in killed:
                pickle.loads(pickle.dumps(Worker.of(Graph.of([job]), workspace, sweep, "cpu"))).run(Progress())

    monkeypatch.setattr("udg_bench.runner.launch.slurm.run_array", run_array)
    monkeypatch.setattr("shutil.which", lambda name: name)
    fragile("works", "too")
    asked = {"preset": "smoke", "data": tiny, "targets": ("neon",), "fractions": (5,), "seeds": (0, 1), "tune": 3}
    spec = RunSpec(("fragile",), "folder-cross", plugins=("fragile.py",), device="cpu", **asked)
    stopped = run_spec(replace(spec, launcher="slurm"), Progress())
    assert not stopped.records
    assert len(stopped.failures) == 1
    assert "stopped early" in stopped.failures[0]
    killed.clear()
    spread = run_spec(replace(spec, launcher="slurm"), Progress())
    alone = run_spec(replace(spec, cache="one"), Progress())
    assert sizes == [3, 1, 2]
    assert not spread.failures
    assert len(alone.records) == 2
    assert list(map(outcome, spread.dump())) == list(map(outcome, alone.dump()))


def test_a_users_evaluator_is_searched_and_a_winner_at_the_edge_is_reported(records, cli, usual):
    Path("dial.py").write_text(DIAL)
    Path("still.py").write_text(STILL)
    options = [*usual, "--method=still", "--plugin=dial.py", "--plugin=still.py", "--evaluator=dial"]
    options += ["--tune=8", "--results=r"]
    tuning = records(*options)[0]["tuning"]
    assert tuning["chosen"]["dial.level"] > 6 / 7
    assert tuning["at_edge"] == ["dial.level"]
    shown = cli("run", *options).stdout
    assert f"{tuning['chosen']['dial.level']}*" in shown
    assert "edge of a range: 1 of 1, in dial.level." in shown
    Path("still.py").write_text(STILL.replace("[0, 1]", "[0, 9]"))
    records(*options)
    shown = flat(cli("leaderboard", "--results=r"))
    assert "(search.dial.level=0.0 to 1.0)" in shown
    assert "(search.dial.level=0.0 to 9.0)" in shown


def test_tuned_records_in_every_table_and_tool(records, cli, usual, tiny):
    for tuning in ([], ["--tune=2"], ["--tune=3"], ["--tune=2", "--select=oracle"]):
        records(*usual, "--targets=art,ink,neon,photo", "--method=no-pretrain", "--results=r", *tuning)
    (table,) = json.loads(cli("leaderboard", "--results=r", "--format=json").stdout)["tables"]
    rows = [[(r["name"], r["complete"]) for r in group["rows"]] for group in table["panels"][0]["groups"]]
    oracle = "no-pretrain, tuned (oracle, 2 trials), an upper bound"
    names = ["no-pretrain", oracle, *(f"no-pretrain, tuned (source, {n} trials)" for n in (2, 3))]
    assert rows == [[(name, True)] for name in names]
    for form in ("table", *FORMATS):
        shown = cli("leaderboard", "--results=r", f"--format={form}", f"--rename={oracle}=Ours")
        assert "Ours, an upper bound" in flat(shown), form
        assert "tuned (source, 3 trials)" in flat(shown), form
    assert len(records(*usual, "--method=no-pretrain", "--results=r", "--tune=3", "--missing")) == 1
    assert "0 cells" in records.stderr
    bound = next(path for path in Path("r").rglob("neon-*.json") if '"oracle"' in path.read_text())
    for command in (["export", bound], ["predictions", bound], ["embed", bound, tiny / "ink"]):
        assert "upper bound" in cli(*command, f"--out={command[0]}").stderr
    refused(cli("run", *usual, "--method=no-pretrain", "--init=export"), "--allow-seen-target")

    records(*usual, "--tune=2", "--targets=ink", "--results=one")
    (path,) = Path("one").rglob("*.json")
    record = read_record(path)
    assert record.tuning.winner == 2
    again = cli(*shlex.split(row_command(Result(record)))[1:], "--data", tiny, "--targets=ink", "--json")
    assert json.loads(again.stdout) == [record.dump()]
    said = cli("rerun", path, "--data", tiny).stdout
    assert "the same weights" in said
    assert "not the search" in said
    assert cli("predictions", path, "--out=p.csv").exit_code == cli("export", path, "--out=e").exit_code == 0
    assert udg_bench.load_encoder("e").sha256() == record.encoder_sha256
    before = trainings()
    assert cli("plot", "confusion", *usual, "--tune=2", "--targets=ink").exit_code == 0
    assert trainings() == before


def test_mistakes(cli, usual):
    for options, words in [
        (["--tune=0"], "from 1 to 100"),
        (["--select=oracle"], "goes with --tune"),
        (["--tune=2", "--select=sorce"], "Did you mean 'source'"),
        (["--tune=2", "--select=leave-one-out", "--protocol=folder-in-domain"], "cross-domain"),
        (["--tune=2", "--select=leave-one-out", "--sources=art,ink"], "needs two source domains"),
        (["--tune=2", "--method=no-pretrain", "--set=linear.c=1"], "nothing to vary"),
    ]:
        refused(cli("run", "--method=dimae", *usual, *options), words)
    refused(cli("run", *usual, *fragile("works", "invalid"), "--tune=2"), "search space of fragile", "no such state")
    refused(cli("plot", "tuning", *usual), "--tune N")


def test_the_page_on_tuning(cli, records, usual):
    page = (ROOT / "docs" / "protocols.md").read_text(encoding="utf-8").partition("## Tuning")[2]
    commands, recipe = (re.search(rf"```{language}\n(.*?)```", page, re.S)[1] for language in ("sh", "toml"))
    search, draw = (shlex.split(line)[1:] for line in commands.splitlines())
    run, plot = cli(*search, *usual, "--results=r"), cli(*draw, *usual)
    assert "mae, tuned (source, 8 trials)" in cli("compare", "dimae", "mae", "--results=r").stdout
    assert "dimae, tuned (source, 8 trials)" in run.stdout
    assert "What each search chose" in run.stdout
    assert "nothing to compute" in plot.stderr
    assert Image.open("tuning.png").width > 1000
    Path("methods").mkdir()
    Path("methods/mine.toml").write_text(recipe)
    (record,) = records(*usual, "--method=mine", "--tune=8", "--dry-run")
    assert len(record["tuning"]["chosen"]) == 5
    assert all(f"`{key}`" in page for key in (*record["tuning"], "history"))
