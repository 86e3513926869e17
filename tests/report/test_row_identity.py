"""How a record's fields decide its table, its row and its command."""

import csv
import io
import re
from pathlib import Path

import pytest
from boards import DOMAINS, SAMPLE, groups, record, row, save
from helpers import refused

from udg_bench.data.datasets import DATASETS
from udg_bench.report.formats.terminal import report
from udg_bench.store.records import Record
from udg_bench.store.results import write_packed

NEW_CODE = SAMPLE["pretraining"] | {"code_sha256": "new", "machinery": {"loop": 1}}


def named(name, digit="a"):
    return {"name": name, "sha256": digit * 64}


def tuned(method, score, key, rule="source", trials=8):
    """Each target chose another value."""
    return [
        record(method, t, score, settings={key: value}, tuning={"rule": rule, "trials": trials, "chosen": {key: value}})
        for t, value in zip(DOMAINS, (0.25, 0.5), strict=True)
    ]


def test_labels_sources_and_datasets_are_called_what_they_are(board):
    save(row("a", [50], fraction=None, shots=3), row("a", [51], fraction=None, shots=1), row("a", [52]))
    save([record("a", "art", 53, fraction=None, label_list=named("few.txt"), n_labeled=21)])
    save([record("a", "art", 5, sources_chosen=True, protocol_targets=["art"])])
    for name, digit, created in (("birds", "9", "2031-02-01"), ("birds", "1", "2031-03-01"), ("cars", "5", "2031")):
        save(row("a", [60], data_name=name, data_sha256=digit * 64, created=created))
    tables = board()
    assert [table["title"] for table in tables] == [
        "folder-cross, preset laptop",
        "folder-cross on birds, preset laptop, version 1 of its data or definition (2031-02-01, data 99999999)",
        "folder-cross on birds, preset laptop, version 2 of its data or definition (2031-03-01, data 11111111)",
        "folder-cross on cars, preset laptop",
        "folder-cross, labels of few.txt, preset laptop",
        "folder-cross, source photo, preset laptop",
    ]
    assert [(panel["labels"], panel["label_fraction"]) for panel in tables[0]["panels"]] == [
        *(("1 shot", None), ("3 shots", None), ("5% of labels", 0.05)),
    ]
    assert tables[4]["panels"][0]["labels"] == "21 labels of few.txt"
    assert tables[4]["commands"] == []
    assert [panel["shots"] for table in board("--shots=3") for panel in table["panels"]] == [3]


def test_names_versions_and_other_pretraining_data_make_rows_of_their_own(board):
    save(row("a", [50]), row("a", [51], name="mine"), row("a", [52], facts=SAMPLE["facts"] | {"version": 2}))
    save(row("a", [70], pretrain_data=named("web")), row("no-pretrain", [40]))
    plain, transferred = groups(board())
    assert list(plain) == ["a, version 2", "mine", "a", "no-pretrain"]
    assert transferred["a, pretrained on web"]["cells"]["Gain"]["mean"] == 30


def test_a_later_version_goes_by_its_bare_name_unless_another_has_its_setup(cli, board):
    second = SAMPLE["facts"] | {"version": 2}
    save(row("byol", [60], facts=second), row("mae", [50]), row("byol", [30], settings={"budget.steps": 7}))
    (table,) = board("--rows=byol,mae")
    means = [{name: own["cells"]["Avg."]["mean"] for name, own in rows.items()} for rows in groups([table])]
    assert {"byol": 60, "mae": 50} in means
    assert "+10.0" in cli("compare", "byol", "mae").stdout

    save(row("byol", [40], fraction=0.1))  # a figure joins the label fractions by name
    assert [list(rows) for rows in groups(board()) if "mae" in rows] == [["byol, version 2", "mae"]]


def test_a_method_that_was_only_tuned_goes_by_its_bare_name(board):
    save(tuned("mae", 70, "optimizer.lr"), tuned("mine", 60, "optimizer.lr"), tuned("dimae", 65, "optimizer.lr"))
    (table,) = board("--rows=mine,mae", "--rename=mae=Masked")
    (rows,) = groups([table])
    means = {name: own["cells"]["Avg."]["mean"] for name, own in rows.items()}
    assert means == {"mine, tuned (source, 8 trials)": 60, "Masked": 70}
    assert not table["commands"]


def test_only_a_setting_in_the_heading_may_be_left_out_of_a_rows_id(run_tiny, cli):
    run_tiny(["mae", "dimae"], overrides={"budget.steps": 2}, results="short")
    assert "mae" in cli("compare", "dimae", "mae", "--results=short").stdout
    run_tiny("mae", overrides={"method.mask_ratio": 0.5}, results="masked")
    run_tiny("dimae", results="masked")
    assert "Unknown row 'mae'" in cli("compare", "dimae", "mae", "--results=masked").stderr


def test_a_search_is_one_row_for_its_rule_and_budget(cli, board):
    save(tuned("a", 70, "optimizer.lr"), tuned("b", 60, "method.mask_ratio"), tuned("no-pretrain", 45, "linear.c"))
    save(row("a", [50]), row("no-pretrain", [40]), tuned("a", 71, "optimizer.lr", trials=16))
    save(tuned("a", 99, "optimizer.lr", "oracle"), tuned("b", 98, "optimizer.lr", "oracle"))
    (table,) = board()
    gains = [{name: own["cells"].get("Gain", {}).get("mean") for name, own in g.items()} for g in groups([table])]
    bound, eight = "tuned (oracle, 8 trials), an upper bound", "tuned (source, 8 trials)"
    assert gains == [
        {"a": 10, "no-pretrain": None},
        {f"a, {bound}": 59, f"b, {bound}": 58},
        {"a, tuned (source, 16 trials)": 31},
        {f"a, {eight}": 25, f"b, {eight}": 15, f"no-pretrain, {eight}": None},
    ]
    assert "oracle" not in table["panels"][0]["headline"]
    assert not table["commands"]
    assert list(groups(board(f"--rows=b, {eight},a, {eight}"))[0]) == [f"b, {eight}", f"a, {eight}"]
    assert "differ in more than the method" in cli("compare", f"a, {eight}", "a").stdout


def test_a_leak_is_marked_and_unknown_training_data_is_mentioned_once(board):
    public = {"init": "imagenet", "init_sha256": "1" * 64}
    save(row("a", [50], **public), row("b", [50], **public), row("c", [50], init="file:clean@1", target_seen=False))
    save([record("d", t, 90, init="file:leaky@2", target_seen=t == "art") for t in DOMAINS])
    (table,) = board()
    rows = {name: (own["marks"], own["target_seen"]) for g in groups([table]) for name, own in g.items()}
    assert rows == {"a": ("", None), "b": ("", None), "c": ("", False), "d": ("§", True)}
    assert [note.rpartition(": ")[2] for note in table["notes"] if "unknown" in note] == ["imagenet."]


@pytest.mark.parametrize(
    ("method", "jobs", "marks"),
    [
        ("mae", [SAMPLE["pretraining"], NEW_CODE], ""),
        ("mae", [NEW_CODE, NEW_CODE | {"code_sha256": "newer"}], "‡"),
        ("mae", [NEW_CODE, NEW_CODE | {"machinery": {"loop": 2}}], "‡"),
        ("plug-in", [SAMPLE["pretraining"], NEW_CODE], "‡"),
    ],
)
def test_digests_of_code_are_compared_within_their_kind(board, method, jobs, marks):
    save([record(method, target, 50, pretraining=job) for target, job in zip(DOMAINS, jobs, strict=True)])
    assert groups(board())[0][method]["marks"] == marks


def test_any_evaluator_brings_its_metrics_and_balanced_accuracy_is_kept(cli, board):
    own = [{"metrics": {"precision_at_5": p}, "balanced_accuracy": p + 1} for p in (20.0, 30.0)]
    save([record("a", t, 50, evaluator="mine", **fields) for t, fields in zip(DOMAINS, own, strict=True)])
    save(row("a", [50]))
    cells = groups(board("--evaluator=mine"))[0]["a"]["cells"]
    assert (cells["precision_at_5"]["mean"], cells["Avg."]["balanced_accuracy"]) == (25, 26)
    assert "precision" not in cli("leaderboard", "--evaluator=linear").stdout
    lines = csv.DictReader(io.StringIO(cli("leaderboard", "--evaluator=mine", "--format=csv").stdout))
    assert [line["balanced_accuracy"] for line in lines if line["column"] in DOMAINS] == ["21.0", "31.0"]
    refused(cli("leaderboard", "--evaluator=mien"), "Did you mean 'mine'")


def test_chance_is_the_majority_class(board):
    pacs, where = DATASETS["pacs"], {"protocol": "pacs-cross", "dataset": "pacs"}
    where["protocol_definition"] = SAMPLE["protocol_definition"] | {"classes": [], "sources": [], "targets": []}
    save([record("a", t, 1, total=n, domains=pacs.domains, **where) for t, n in pacs.counts.items()])
    save([record("a", "art", 1, total=10, chance=60.0), record("a", "photo", 1, total=90, chance=20.0)])
    mine, known = board()
    assert mine["chance"] == {"art": 60, "photo": 20, "Overall": 24, "Avg.": 40}
    assert known["chance"]["photo"] == pytest.approx(100 * 432 / 1670)
    assert round(known["chance"]["Avg."], 1) == 22.0
    assert known["guessing"] == 100 / SAMPLE["n_classes"]


def printed(records):
    """Return what a run prints, and the cells of each line of its table."""
    valid = [Record.model_validate(one) for one in records]
    parts = list(report(valid, valid))
    return parts, [re.split(r" {2,}", line.strip()) for line in parts[1].plain.splitlines() if line]


def test_a_runs_table_has_bold_gain_and_chance_and_says_what_is_missing(monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    rows = row("a", [70, 72, 74], chance=30.0) + row("no-pretrain", [10, 12, 15], chance=30.0)
    parts, lines = printed(rows + row("partial", [50], chance=30.0)[:1])
    assert lines == [
        ["Method", "art", "photo", "Avg.", "Source val.", "Gain", "n"],
        ["a", *["72.0 ± 2.0"] * 3, "76.7 ± 0.0", "+59.7 [+58.2, +61.1]", "3"],
        ["No pretraining", *["12.3 ± 2.5"] * 3, "76.7 ± 0.0", "-", "3"],
        ["partial", "50.0?", "-", "-", "-", "-", "1"],
        ["chance", "30.0", "30.0", "30.0"],
        ["test images", "100", "100"],
        ["labels, 5%", "12", "12"],
    ]
    assert [parts[1].plain[span.start : span.end] for span in parts[1].spans if span.style == "bold"] == [
        "72.0 ± 2.0"
    ] * 3


def test_a_run_with_several_evaluators_prints_one_table_with_gains_where_the_evaluators_match():
    records = row("dimae", [60]) + row("dimae", [70], fraction=0.1, evaluator="finetune")
    records += row("no-pretrain", [55]) + row("no-pretrain", [58], fraction=0.1)
    _, (header, *lines) = printed(records)
    assert [(line[0], *line[header.index("Gain") :]) for line in lines[:7]] == [
        *(("5% of labels, linear probe",), ("DiMAE", "+5.0"), ("No pretraining", "-")),
        *(("10% of labels, linear probe",), ("No pretraining", "-")),
        *(("10% of labels, fine-tuned",), ("DiMAE", "-")),
    ]


def test_a_first_run_prints_one_small_table_and_what_it_shows(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    scores = {"dimae": [70, 72, 69], "no-pretrain": [69, 73, 69], "mae": [50, 58, 41]}
    parts, lines = printed([one for name, own in scores.items() for one in row(name, own, preset="quickstart")])
    assert [line[0] for line in lines] == ["Method", "DiMAE", "No pretraining", "MAE"]
    title, _, headline, notes = (" ".join(part.plain.split()) for part in parts)
    assert "Accuracy (%), mean ± SD over 3 seeds." in title
    assert headline.endswith("Its gain over no pretraining is +0.0 [-2.5, +2.5]: not significant.")
    assert len(notes) < 240


def test_commands_name_all_that_made_a_row(board):
    own = {"name": "my row", "sources_chosen": True, "pretrain_data": named("web"), "protocol_targets": DOMAINS}
    save([record("mae", "art", 5, fraction=None, shots=3, **own)], tuned("dimae", 5, "optimizer.lr")[:1])
    save(row("mae", [5, 6], fraction=None, label_list=named("few.txt"), options={"labels": ["few.txt"]})[:3])
    save([record("no-pretrain", "art", 5, name="mine", init="features:f.npz@1234")])
    save([record("mae", "art", 5, facts=SAMPLE["facts"] | {"version": 99})])
    searched, listed, chosen = (command for table in board() for command in table["commands"])
    assert "--labels few.txt" in listed
    assert "--fractions" not in listed + chosen
    assert "--tune 8 --select source" in searched
    assert "optimizer.lr=" not in searched
    assert all(part in chosen for part in ("--name 'my row'", "--sources photo --pretrain-data web", "--shots 3"))


def test_a_users_records_stand_beside_the_reference(cli, board):
    Path("results/runs").mkdir(parents=True)
    write_packed(
        Path("results/runs/ours.jsonl"), [*map(Record.model_validate, row("a", [50, 51]) + row("b", [40, 42]))]
    )
    before = groups(board())[0]
    save([record("a", "art", 70, created="2099")])
    (table,) = board()
    (rows,) = groups([table])
    assert list(rows) == ["a (reference)", "b", "a"]
    assert rows["a (reference)"]["cells"] == before["a"]["cells"]
    assert [own["reference"] for own in rows.values()] == [True, True, False]
    assert "Your own runs: a." in str(table)
    assert table["commands"][0].endswith("--targets photo --seeds 0")  # --missing would find the reference's record
    assert groups(board("--results=results/runs")) == [rows]
    assert "a has missing cells" in cli("compare", "a", "b").stdout
    assert "+9.5" in cli("compare", "a (reference)", "b").stdout
