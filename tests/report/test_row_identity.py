"""What the newer fields of a record do to its table, its row and its command."""

import csv
import io
import re
import shlex
import shutil
from pathlib import Path

import pytest
from boards import DOMAINS, SAMPLE, groups, record, row, save
from helpers import refused

from udg_bench.config.schema import defaults, dotted
from udg_bench.data.datasets import DATASETS
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.report.commands import EVALUATOR_DEFAULTS
from udg_bench.report.run_table import report
from udg_bench.store.records import Record

STORED = Path(__file__).parents[1] / "stored"
NEW_CODE = SAMPLE["pretraining"] | {"code_sha256": "new", "machinery": {"loop": 1}}


def named(name, digit="a"):
    return {"name": name, "sha256": digit * 64}


def tuned(method, score, key, rule="source", trials=8):
    """Each target chose another value."""
    return [
        record(method, t, score, settings={key: value}, tuning={"rule": rule, "trials": trials, "chosen": {key: value}})
        for t, value in zip(DOMAINS, (0.25, 0.5), strict=True)
    ]


def test_labels_sources_and_data_sets_are_called_what_they_are(board):
    save(row("a", [50], fraction=None, shots=3), row("a", [51], fraction=None, shots=1), row("a", [52]))
    save([record("a", "art", 53, fraction=None, label_list=named("few.txt"), n_labeled=21)])
    save([record("a", "art", 5, sources_chosen=True, protocol_targets=["art"])])
    for name, digit, created in (("birds", "9", "2031-02-01"), ("birds", "1", "2031-03-01"), ("cars", "5", "2031")):
        save(row("a", [60], data_name=name, data_sha256=digit * 64, created=created))
    tables = board()
    assert [table["title"] for table in tables] == [
        "folder-cross, preset cpu",
        "folder-cross on birds, preset cpu, version 1 of its data or definition (2031-02-01, data 99999999)",
        "folder-cross on birds, preset cpu, version 2 of its data or definition (2031-03-01, data 11111111)",
        "folder-cross on cars, preset cpu",
        "folder-cross, labels of few.txt, preset cpu",
        "folder-cross, source photo, preset cpu",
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


def test_chance_is_the_commonest_class(board):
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
    """A run's parts, and the cells of each line of its panels."""
    valid = [Record.model_validate(one) for one in records]
    parts = list(report(valid, valid))
    panels = [str(part).splitlines()[2:] for part in parts if "of labels" in str(part).partition("\n")[0]]
    return parts, [[re.split(r" {2,}", line.strip()) for line in panel] for panel in panels]


def test_a_runs_table_has_bold_gain_and_chance_and_says_what_is_missing():
    rows = row("a", [70, 72, 74], chance=30.0) + row("no-pretrain", [10, 12, 15], chance=30.0)
    parts, (lines,) = printed(rows + row("holed", [50], chance=30.0)[:1])
    assert lines == [
        ["Method", "art", "photo", "Avg.", "Source val.", "Gain", "n"],
        ["scored images", "100", "100"],
        ["labels", "12", "12"],
        ["a", *["72.0 ± 2.0"] * 3, "76.7 ± 0.0", "+59.7 ± 0.6", "3"],
        ["No pretraining", *["12.3 ± 2.5"] * 3, "76.7 ± 0.0", "-", "3"],
        ["holed", "50.0?", "-", "-", "-", "-", "1"],
        ["chance", "30.0", "30.0", "30.0"],
    ]
    bold = [parts[1].plain[span.start : span.end].strip() for span in parts[1].spans if span.style == "bold"]
    assert bold[1:] == ["72.0 ± 2.0"] * 3


def test_a_run_shows_a_frozen_control_and_gains_only_where_the_evaluators_match():
    public = {"backbone": "deit_tiny_patch16_224.fb_in1k", "init": "imagenet"}
    records = row("dimae", [60], **public) + row("dimae", [70], fraction=0.1, evaluator="finetune", **public)
    records += row("no-pretrain", [55], **public) + row("no-pretrain", [58], fraction=0.1, **public)
    _, (probed, control_alone, fine_tuned) = printed(records)
    gain = probed[0].index("Gain")
    assert [(line[0], line[gain]) for line in probed[3:]] == [("DiMAE", "+5.0"), ("DeiT-Ti, frozen", "-")]
    assert control_alone[3][:2] == ["DeiT-Ti, frozen", "58.0"]
    assert "Gain" not in fine_tuned[0]


def test_commands_name_all_that_made_a_row(board):
    own = {"name": "my row", "sources_chosen": True, "pretrain_data": named("web"), "protocol_targets": DOMAINS}
    save([record("mae", "art", 5, fraction=None, shots=3, **own)], tuned("dimae", 5, "optimizer.lr")[:1])
    save(row("mae", [5, 6], fraction=None, label_list=named("few.txt"))[:3])
    save([record("no-pretrain", "art", 5, name="mine", init="features:f.npz@1234")])
    save([record("mae", "art", 5, facts=SAMPLE["facts"] | {"version": 99})])
    searched, listed, chosen = (command for table in board() for command in table["commands"])
    assert "--labels few.txt" in listed
    assert "--fractions" not in listed + chosen
    assert "--tune 8 --select source" in searched
    assert "optimizer.lr=" not in searched
    assert all(part in chosen for part in ("--name 'my row'", "--sources photo --pretrain-data web", "--shots 3"))


def test_commands_know_the_evaluators_defaults():
    assert (
        dotted({name: defaults(cls.Config) for name, cls in EVALUATORS.items()}).items() >= EVALUATOR_DEFAULTS.items()
    )


def test_the_command_restores_what_a_recipe_has_changed_since_and_the_row_keeps_its_name(cli, records, board, tiny):
    folder = ["--protocol=folder-cross", f"--data={tiny}", "--results=results"]
    changed = ["--set=optimizer.lr=0.0123", "--set=mask_ratio=0.5", "--set=budget.steps=2", "--set=linear.c=3"]
    target = min(path.name for path in tiny.iterdir() if path.is_dir())
    (made,) = records(*folder[:2], *changed, f"--targets={target}", "--shots=1")
    save([made | {"variant": {}}])  # as if the recipe and the preset had said so
    (command,) = board()[0]["commands"]
    assert sorted(word for word in shlex.split(command) if "=" in word) == sorted(
        ["optimizer.lr=0.0123", "method.mask_ratio=0.5", "budget.steps=2", "linear.c=3.0"]
    )
    assert cli(*shlex.split(command)[1:], *folder[1:]).exit_code == 0
    assert [(name, own["complete"]) for g in groups(board()) for name, own in g.items()] == [("dimae", True)]


def test_a_users_records_stand_beside_the_reference(cli, board):
    save([one | {"id": f"{i:012}"} for i, one in enumerate(row("a", [50, 51]) + row("b", [40, 42]))])
    shutil.copy(STORED / "v1/reference.toml", "results")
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
    assert "a has a hole" in cli("compare", "a", "b").stdout
    assert "+9.5" in cli("compare", "a (reference)", "b").stdout
