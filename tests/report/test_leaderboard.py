import re
import shlex
import shutil
from pathlib import Path

import pytest
from boards import SAMPLE, flat, groups, record, row, save
from helpers import refused


def test_cells_give_the_mean_the_sample_standard_deviation_and_n(cli, board):
    save(row("a", [70, 72, 74]), row("b", [80]), row("no-pretrain", [60, 61]))
    (rows,) = groups(board())
    assert [(name, r["rank"]) for name, r in rows.items()] == [("b", 1), ("a", 2), ("no-pretrain", 3)]
    assert (
        rows["a"]["cells"]["art"].items()
        >= {
            "mean": 72,
            "std": 2,
            "n": 3,
            "place": 2,
            "by_seed": {"0": 70, "1": 72, "2": 74},
        }.items()
    )
    assert (rows["b"]["cells"]["art"]["std"], rows["b"]["cells"]["art"]["n"]) == (None, 1)
    assert rows["a"]["cells"]["Gain"]["by_seed"] == {"0": 10, "1": 11}
    text = flat(cli("leaderboard"))
    assert re.search(r"a 72.0 ± 2.0 .* \+10.5 \[\+4.1, \+16.9\] \(n=2\) 3 2 ", text)
    assert f"Chance is {100 / SAMPLE['n_classes']:.1f} for a random guess" in text


def test_the_mean_and_the_pooled_accuracy_are_each_named(board):
    save([record("a", "art", 10, total=10), record("a", "photo", 0, total=90)])
    cells = groups(board())[0]["a"]["cells"]
    assert (cells["Avg."]["mean"], cells["Overall"]["mean"]) == (50, 10)


def test_compute_counts_a_shared_encoder_once(board):
    job = SAMPLE["pretraining"] | {"seconds": 100, "images_seen": 7, "processes": 2}
    save(row("a", [1, 2], pretraining=job, encoder_id="one", evaluation=SAMPLE["evaluation"] | {"seconds": 5}))
    assert [groups(board())[0]["a"][key] for key in ("seconds", "images_seen")] == [205, 7]


def test_a_row_with_missing_cells_has_no_average_no_rank_and_no_mark(board):
    save(row("a", [50, 52]), row("b", [40, 41]), row("c", [90, 91])[:3], row("d", [95])[:1])
    (table,) = board()
    (rows,) = groups([table])
    for name in "cd":
        assert rows[name]["rank"] is None
        assert not {"Avg.", "Overall", "Gain"} & set(rows[name]["cells"])
        assert rows[name]["cells"]["art"]["place"] is None
    assert rows["a"]["rank"] == rows["a"]["cells"]["art"]["place"] == 1
    assert [command.partition("--targets ")[2] for command in table["commands"]] == [
        "photo --seeds 1 --missing",
        "photo --seeds 0 --missing",
    ]


def test_incomplete_rows_share_a_command_only_if_they_lack_the_same_cells(board):
    save(row("a", [50], fraction=0.005)[:1], row("a", [50], fraction=0.1)[:1], row("a", [50], fraction=1.0)[1:])
    assert [command.partition("--fractions ")[2] for command in board()[0]["commands"]] == [
        "0.5%,10 --targets photo --seeds 0 --missing",
        "100 --targets art --seeds 0 --missing",
    ]


def test_a_table_says_where_a_fraction_is_only_one_label_of_each_class(board):
    save(row("a", [50], fraction=0.05, n_classes=31, n_labeled=40))
    assert "rounded up" not in str(board()[0]["notes"])
    save(row("a", [40], fraction=0.01, n_classes=31, n_labeled=31))
    assert "each class and source: 31 labels at 1%." in str(board()[0]["notes"])


def test_a_table_says_where_it_ranks_rows_on_different_seeds(board):
    save(row("a", [55, 50]), row("b", [40, 35]), row("unranked", [60])[:1])
    assert "different seeds" not in str(board()[0]["notes"])
    save(row("c", [54]))
    assert "different seeds" in str(board()[0]["notes"])


def test_a_table_says_where_its_pretrainings_differ_in_precision(board):
    def trained(precision, steps=2):
        return {"pretraining": SAMPLE["pretraining"] | {"precision": precision, "steps": steps}}

    save(row("a", [50], **trained("bf16")), row("no-pretrain", [40], **trained("float32", steps=0)))
    assert "precision" not in str(board()[0]["notes"])
    save(row("a", [0, 52], **trained("float32"))[2:], row("b", [30], **trained("float32")))
    assert "Pretraining precision differs: bf16 in a; float32 in a and b." in board()[0]["notes"]


def test_a_note_quotes_a_title_that_has_a_comma(board):
    def trained(precision):
        return {"pretraining": SAMPLE["pretraining"] | {"precision": precision, "steps": 2}}

    save(row("deepall-mi-aet", [50], **trained("bf16")), row("b", [40], **trained("bf16")))
    save(row("c", [30], **trained("float32")))
    assert "Pretraining precision differs: bf16 in “DeepAll+MI, AET” and b; float32 in c." in board()[0]["notes"]


def test_a_note_counts_copies_once_for_the_targets_that_share_their_sources(board):
    domains = ["cartoon", "sketch", "photo"]
    save([record("a", target, 50, sources=domains, n_copies=2) for target in domains])
    assert "Copies of test images left out of the sources: 2 for cartoon, photo and sketch." in board()[0]["notes"]


def test_a_row_that_mixes_fine_tuning_precisions_has_a_note(board):
    def fine_tuned(precision):
        return {"evaluator": "finetune", "evaluation": SAMPLE["evaluation"] | {"precision": precision, "steps": 5}}

    save(row("a", [50], **fine_tuned("bf16")), row("a", [40]))  # a probe always runs in float32
    assert "precision" not in str(board()[0]["notes"])
    save(row("a", [0, 52], **fine_tuned("float32"))[2:])
    assert "Fine-tuning precision differs: bf16 in a; float32 in a." in board()[0]["notes"]


@pytest.mark.parametrize(
    "options",
    [
        ["--fractions=25", "--targets=neon", "--set=mask_ratio=0.5", "--backbone=vit_w16_d1_h1_p8", "--evaluator=knn"],
        ["--protocol=grid.toml"],
    ],
)
def test_the_printed_command_fills_the_missing_cells(cli, records, board, tiny, monkeypatch, options):
    monkeypatch.setenv("UDG_BENCH_DATA", str(tiny))
    Path("grid.toml").write_text(
        'targets = ["neon"]\nfractions = [5]\n[ablation.rows]\nkey = "mix"\nvalues = ["none","mixup"]'
    )
    records("--protocol=folder-cross", "--results=my results", "--set=budget.steps=2", *options)
    if "--protocol=grid.toml" in options:
        next(Path("my results").rglob("*.json")).unlink()
    (command,) = board("--results=my results")[0]["commands"]
    assert cli(*shlex.split(command)[1:]).exit_code == 0
    (table,) = board("--results=my results")
    (rows,) = groups([table])
    assert table["commands"] == []
    assert "left out" not in str(table["notes"])
    assert [len(r["records"]) for r in rows.values()] in ([4], [1, 1])


@pytest.mark.parametrize(
    ("changes", "mark"),
    [
        ({"preset": "paper"}, "preset paper"),
        ({"evaluator": "knn"}, "nearest neighbor"),
        ({"data_sha256": "f" * 64}, "data ffffffff"),
        ({"backbone": "resnet18", "settings": {"backbone.name": "resnet18"}}, "resnet18"),
        ({"init": "imagenet", "init_sha256": "1" * 64, "settings": {"backbone.init": "imagenet"}}, "from ImageNet"),
        ({"init_sha256": "2" * 64}, "weights=22222222"),
        ({"pooling": "token"}, "pooling=token"),
        ({"settings": {"backbone.image_size": 64}}, "backbone.image_size=64"),
        ({"settings": {"budget.steps": 999}}, "budget.steps=999"),
        ({"settings": {"linear.c": 5.0}}, "linear.c=5.0"),
        ({"settings": {"labels.split": "val"}}, "labels.split=val"),
    ],
)
def test_rows_that_are_not_comparable_are_not_ranked_together(cli, board, changes, mark):
    save(row("no-pretrain", [50]), row("b", [60], **changes))
    found = groups(board())
    assert sorted(map(list, found)) == [["b"], ["no-pretrain"]]
    (other,) = (rows["b"] for rows in found if "b" in rows)
    assert other["rank"] is None
    assert ("Gain" in other["cells"]) == (mark in ("budget.steps=999", "preset paper"))
    for form in ("table", "md", "latex"):
        assert mark in flat(cli("leaderboard", f"--format={form}")).replace("\\", "")


def test_variants_and_changed_recipes_keep_rows_of_their_own(board):
    varied = row("a", [70], variant={"method.mask_ratio": 0.1}, settings={"method.mask_ratio": 0.1})
    save(row("a", [50], settings={"optimizer.lr": 1.0}), row("a", [60], settings={"optimizer.lr": 2.0}), varied)
    assert list(groups(board())[0]) == ["a [method.mask_ratio=0.1]", "a (optimizer.lr=2.0)", "a (optimizer.lr=1.0)"]


def test_folders_merge_by_copying_and_the_newer_record_counts(board):
    save(row("a", [50, 51]))
    newer = record("a", "art", 70, created="2099", pretraining=SAMPLE["pretraining"] | {"code_sha256": "other"})
    save(row("a", [50, 51]), row("b", [55]), [newer], folder="laptop")
    together = board("--results=results", "--results=laptop")[0]
    shutil.copytree("laptop", "results/laptop")
    Path("results/laptop/runs/._junk.json").write_bytes(b"\0\5")
    Path("results/package.json").write_text("{}")
    assert board() == [together]
    rows = groups([together])[0]
    assert rows["a"]["cells"]["art"]["by_seed"] == {"0": 70, "1": 51}
    assert (rows["a"]["marks"], rows["b"]["marks"]) == ("‡", "")
    assert "the newer counts: 1 left out" in str(together["notes"])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:200], "not a whole JSON"),
        (lambda text: "", "not a whole JSON"),
        (lambda text: '{"loss": 1}', "not a udg-bench record"),
        (lambda text: text.replace('"schema_version": 1', '"schema_version": 2'), "Upgrade"),
        (lambda text: text.replace('"accuracy": 50.0', '"accuracy": "50"'), "accuracy"),
        (lambda text: text.replace('"accuracy": 50.0', '"accuracy": NaN'), "NaN"),
        (lambda text: text.replace('"accuracy": 50.0', '"accuracy": 99.0'), "contradicts"),
        (lambda text: text.replace('"hardware"', '"gone"'), "pretraining.hardware"),
    ],
)
def test_a_bad_record_is_named_and_never_silently_left_out(cli, spoil, cause):
    path = save(row("a", [50]), row("b", [60]))[0]
    path.write_text(spoil(path.read_text()))
    for command in (["leaderboard"], ["leaderboard", "--out=out"], ["compare", "a", "b"]):
        refused(cli(*command), path.name, cause)
    refused(cli("rerun", path), path.name, cause)
    assert not Path("out").exists()


def test_every_format_names_the_files_that_it_left_out(cli):
    path = save(row("a", [50]), row("b", [60]))[0]
    path.write_text("")
    for form in ("table", "md", "json", "html", "latex"):
        assert path.name in cli("leaderboard", "--skip-unreadable", f"--format={form}").stdout


def test_out_writes_every_format_and_check_notices_any_change(cli):
    save(row("a", [50]))
    refused(cli("leaderboard", "--check"), "leaderboard.md")
    assert cli("leaderboard", "--out=results").exit_code == 0
    assert sorted(path.suffix for path in Path("results").glob("*.*")) == [".csv", ".html", ".json", ".md", ".tex"]
    page = Path("results/leaderboard.md")
    page.write_bytes(page.read_bytes().replace(b"\n", b"\r\n"))
    shutil.copytree("results", "elsewhere")
    assert (
        cli("leaderboard", "--check").exit_code == cli("leaderboard", "--check", "--results=elsewhere").exit_code == 0
    )
    page.write_bytes(page.read_bytes().replace(b"50.0", b"59.0"))
    refused(cli("leaderboard", "--check"), "leaderboard.md")
    assert b"59.0" in page.read_bytes()
    save(row("b", [60]), folder="elsewhere")
    refused(cli("leaderboard", "--check", "--results=elsewhere"), "leaderboard.tex", "leaderboard.html")
    assert (
        cli("leaderboard", "--out=brief", "--format=md").exit_code
        == cli("leaderboard", "--check", "--out=brief").exit_code
        == 0
    )


def test_mistakes_in_the_options(cli):
    refused(cli("leaderboard"), "no records in results")
    refused(cli("leaderboard", "--results=nowhere"), "nowhere")
    save(row("a", [50]))
    refused(cli("leaderboard", "--protocol=folder-cros"), "Did you mean 'folder-cross'")
    refused(cli("leaderboard", "--protocol=pacs-cross"), "match these options")
    Path("file").touch()
    refused(cli("leaderboard", "--out=file"), "Cannot write")
