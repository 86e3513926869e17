"""Tables with equal compute, unfinished pretrainings, and several label draws."""

import json
import shlex

import numpy as np
import pytest
from boards import drawn_row, groups, hit_row, row, save, with_work
from scipy import stats


def test_compute_is_the_counted_flops_and_is_left_out_where_none_was_counted(cli, board):
    save(row("old", [40]))
    assert "Compute" not in cli("leaderboard").stdout
    save(row("light", [50], **with_work(1.234)), row("heavy", [60], **with_work(45678.0)))
    lines = {line.split()[0]: line.rstrip() for line in cli("leaderboard").stdout.splitlines() if line.strip()}
    assert lines["light"].endswith(" 1.23 TFLOP")
    assert lines["heavy"].endswith(" 45,700 TFLOP")
    assert lines["old"].endswith(" -")
    assert [own["tflop"] for own in groups(board())[0].values()] == [45678, 1.234, None]


def test_rows_of_equal_compute_are_ranked_together_and_apart_from_rows_of_equal_images(run_tiny, board):
    options = {"results": "results", "targets": None}
    equal_compute = run_tiny(["mae", "byol"], overrides={"budget.tflop": 0.001}, **options)
    assert len({record["pretraining"]["steps"] for record in equal_compute}) > 1
    run_tiny("mae", **options)
    assert sorted(map(len, groups(board()))) == [1, 2]
    assert all(own["rank"] for own in max(groups(board()), key=len).values())


def test_a_score_during_pretraining_replaces_no_finished_one_and_never_leads(cli, board):
    save(row("mae", [50, 51]), row("no-pretrain", [40, 42]))
    save(*(row(name, [90, 93], progress=25, created="2030-01-01T00:00:00+00:00") for name in ("mae", "byol", "dino")))
    (table,) = board()
    finished, early = groups([table])
    assert finished["mae"]["cells"]["Avg."]["mean"] == 50.5
    assert {own["progress"] for own in early.values()} == {25}
    assert early["mae, after 25% of the pretraining"]["cells"]["Gain"]["mean"] == 50.5
    assert "MAE scores 50.5%" in table["panels"][0]["headline"]
    (compared,) = json.loads(cli("compare", "mae", "no-pretrain", "--json").stdout)
    assert compared["differences"][-1]["difference"] == 9.5


def test_the_command_that_fills_a_cell_during_pretraining_scores_that_point(board):
    save(row("mae", [50], progress=25)[:1])
    words = shlex.split(board()[0]["commands"][0])
    assert words[words.index("--score-at") + 1] == "25"


def test_draws_that_agree_narrow_no_interval(board):
    right = np.random.default_rng(0).random((2, 3, 1, 200)) < 0.6
    save(hit_row("once", right[:, :, 0]), drawn_row("repeated", right.repeat(10, axis=2)))
    once, repeated = (groups(board())[0][name]["cells"]["Avg."] for name in ("once", "repeated"))
    assert repeated["n"] == 3
    assert (repeated["low"], repeated["high"]) == pytest.approx((once["low"], once["high"]))


def test_the_image_noise_of_draws_is_that_of_each_images_mean_over_them(cli):
    a, b = np.random.default_rng(0).random((2, 2, 1, 4, 300)) < 0.6
    save(drawn_row("a", a), drawn_row("b", b))
    art = json.loads(cli("compare", "a", "b", "--json").stdout)[0]["differences"][0]
    gaps = 100 * (a[0, 0].mean(axis=0) - b[0, 0].mean(axis=0))
    assert art["interval"] == pytest.approx(stats.norm.interval(0.95, gaps.mean(), stats.sem(gaps, ddof=0)))


def test_the_headline_says_when_the_scores_at_hand_lack_the_control(board):
    save(row("mae", [50, 51]))
    assert "Its gain is unknown" in board()[0]["panels"][0]["headline"]
    save(row("no-pretrain", [40, 42]))
    headline = board()[0]["panels"][0]["headline"]
    assert "gain over no pretraining is +9.5" in headline
    assert "unknown" not in headline


def at(size):
    backbone = {"name": "deit_tiny_patch16_224.fb_in1k", "init": "imagenet", "image_size": size}
    settings = {f"backbone.{key}": value for key, value in backbone.items()}
    return {"preset": "small", "settings": settings, "encoder": {"image_size": size}, "init_sha256": f"{size:x<64}"}


def test_a_heading_gives_the_image_size_once_and_a_digest_only_for_other_weights(cli):
    save(row("a", [50], **at(160)), row("b", [60], **at(128)))
    printed = cli("leaderboard", "--format=md").stdout
    assert ", 160 px*" in printed
    assert ", 128 px*" in printed
    save(row("c", [60], **at(128) | {"init_sha256": 64 * "c"}))
    assert ", 128 px, weights=cccccccc*" in cli("leaderboard", "--format=md").stdout


@pytest.mark.parametrize(("variant", "leader"), [({}, "current"), ({"backbone.image_size": 128}, "former")])
def test_the_headline_is_not_about_a_presets_former_image_size_unless_the_user_set_it(board, variant, leader):
    former = {**at(128), "variant": variant}
    save(row("current", [50], **at(160)), row("former", [60], **former), row("other", [55], **former))
    assert board()[0]["panels"][0]["headline"].startswith(leader)
