"""`leaderboard --average`: one table over several datasets."""

import csv
import io
import shlex
from pathlib import Path

import numpy as np
import pytest
from boards import SAMPLE, groups, hit_row, row, save
from helpers import refused
from scipy import stats

BOTH = "--average=birds,cars"
BIRDS = {"protocol": "birds", "data_sha256": "b" * 64, "chance": 10.0}
CARS = {"protocol": "cars", "data_sha256": "c" * 64, "chance": 20.0}


def means(rows, column):
    return {name: own["cells"].get(column, {}).get("mean") for name, own in rows.items()}


def test_each_dataset_is_a_column_beside_the_mean_and_the_mean_rank(cli, board):
    scores = {"mae": ([90, 92], [20, 24]), "dimae": ([50, 52], [40, 40]), "no-pretrain": ([50, 52], [30, 32])}
    for name, (birds, cars) in scores.items():
        save(row(name, birds, **BIRDS), row(name, cars, **CARS, data_departure="it lacks a class"))
    save(row("byol", [99, 98], **BIRDS), row("dino", [97], **BIRDS), row("dino", [97], **CARS)[:1])
    (table,) = board(BOTH)
    (rows,) = groups([table])
    assert table["columns"] == ["birds", "cars", "Mean", "Gain"]
    assert means(rows, "birds") == {"mae": 91, "dimae": 51, "no-pretrain": 51, "byol": 98.5, "dino": 97}
    assert means(rows, "Mean") == {"mae": 56.5, "dimae": 45.5, "no-pretrain": 41, "byol": None, "dino": None}
    assert rows["mae"]["cells"]["Mean"]["by_seed"] == {"0": 55, "1": 58}
    assert rows["mae"]["cells"]["Gain"]["mean"] == 15.5
    ranks = stats.rankdata([[-91, -22], [-51, -40], [-51, -31]], axis=0).mean(axis=1)
    assert [own["mean_rank"] for own in rows.values()] == [*ranks, None, None]
    assert table["chance"] == {"birds": 10, "cars": 20, "Mean": 15}
    assert "it lacks a class" in str(table["notes"])
    assert [own["mean_rank"] for own in groups(board(BOTH, "--rows=mae,dimae"))[0].values()] == [1.5, 1.5]
    assert cli("leaderboard", BOTH, "--out=out").exit_code == 0
    for suffix in ("md", "tex", "html"):
        assert "1.75" in Path(f"out/leaderboard.{suffix}").read_text("utf-8")
    lines = csv.DictReader(io.StringIO(Path("out/leaderboard.csv").read_text("utf-8")))
    assert [line["mean"] for line in lines if line["name"] == "byol"] == ["98.5", ""]


@pytest.mark.parametrize("other", [{"optimizer.lr": 9.0}, {"budget.steps": 999}, {"linear.c": 9.0}])
def test_rows_of_other_settings_are_not_averaged(board, other):
    save(row("a", [50], **BIRDS), row("a", [60], **CARS, settings=other))
    rows = [own for group in groups(board(BOTH)) for own in group.values()]
    assert sorted(list(own["cells"]) for own in rows) == [["birds"], ["cars"]]


def test_a_rows_columns_keep_only_the_seeds_that_its_mean_has(board):
    save(row("a", [10, 20, 90], **BIRDS), row("a", [30, 40], **CARS))
    save(row("b", [10], **BIRDS), row("b", [0, 30], **CARS)[2:])
    (table,) = board(BOTH)
    (rows,) = groups([table])
    assert [means(rows, column) for column in ("birds", "cars", "Mean")] == [
        *({"a": 15, "b": 10}, {"a": 35, "b": 30}, {"a": 25, "b": None}),
    ]
    assert "left out of the whole row, in: a." in str(table["notes"])
    assert "share no seed in: b." in str(table["notes"])


def test_the_means_interval_covers_the_images_of_every_dataset(board):
    right = np.tile(np.arange(100) < 50, (2, 2, 1))
    for dataset in (BIRDS, CARS):
        records = hit_row("a", right, **dataset)
        save([one | {"test_sha256": one["protocol"] + one["target"]} for one in records])
    cell = groups(board(BOTH))[0]["a"]["cells"]["Mean"]
    assert cell["high"] - 50 == pytest.approx(stats.norm.ppf(0.975) * 50 / np.sqrt(400))


def test_the_printed_command_runs_a_row_on_the_dataset_that_it_lacks(cli, records, board, tiny, monkeypatch):
    monkeypatch.setenv("UDG_BENCH_DATA", str(tiny))
    Path("inked.toml").write_text('targets = ["ink"]')
    Path("lit.toml").write_text('targets = ["neon"]')
    shared = ("--results=r", "--evaluator=knn", "--fractions=50,100", "--seeds=1", "--set=budget.steps=2")
    records("--protocol=inked.toml", "--method=mae", "--set=mask_ratio=0.5", *shared)
    records("--protocol=lit.toml", "--method=no-pretrain", *shared)
    both = ("--results=r", "--average=inked,lit")
    commands = board(*both)[0]["commands"]
    assert len(commands) == 2  # each has both fractions
    for command in commands:
        assert cli.verbatim(*shlex.split(command)[1:]).exit_code == 0
    (table,) = board(*both)
    assert table["commands"] == []
    seeds = [list(own["cells"]["Mean"]["by_seed"]) for rows in groups([table]) for own in rows.values()]
    assert seeds == [["1"]] * 4


def test_what_cannot_be_averaged(cli):
    save(row("a", [50], **BIRDS), row("a", [50], **CARS, preset="paper"))
    refused(cli("leaderboard", BOTH), "at one preset", "birds: laptop", "cars: paper")
    refused(cli("leaderboard", "--average=birds,car"), "Did you mean 'cars'")
    refused(cli("leaderboard", "--average=birds"), "two or more")
    refused(cli("leaderboard", BOTH, "--protocol=birds"), "Leave out --protocol")
    refused(cli("leaderboard", BOTH, "--published"), "never averaged")
    save(row("a", [50], **CARS), row("a", [50], **CARS | {"data_sha256": SAMPLE["data_sha256"]}))
    refused(cli("leaderboard", BOTH), "2 versions of cars")
