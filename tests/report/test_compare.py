import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from boards import DOMAINS, SAMPLE, flat, groups, hit_row, record, row, save
from helpers import refused
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from udg_bench.report.stats import Estimate, ImageNoise, PooledNoise, Scoring, Summary


@given(st.lists(st.integers(0, 1000), min_size=2, max_size=30).filter(lambda values: len(set(values)) > 1))
def test_summaries_are_scipys(values):
    summary = Summary.of([value / 10 for value in values])
    sample = np.array(values) / 10
    assert (summary.mean, summary.std) == pytest.approx((stats.tmean(sample), stats.tstd(sample)))
    assert Estimate(summary).interval() == pytest.approx(tuple(stats.ttest_1samp(sample, 0).confidence_interval()))


@pytest.mark.parametrize("world", ["seeds dominate", "images dominate"])
def test_intervals_cover_the_truth_and_equal_methods_stay_tied(world):
    """A short run of the benchmark: 300 draws measure 95% to within 4."""
    simulation = runpy.run_path(Path(__file__).parents[2] / "benchmarks/interval_coverage.py")
    simulation["TARGETS"].update(a=100, b=100, c=100, d=200)
    ours, seeds_alone = simulation["coverage"](simulation["WORLDS"][world], 5, 300)
    assert 91 < ours < 99
    assert 91 < simulation["coverage"](simulation["WORLDS"][world], 5, 300, draws=3)[0] < 99
    assert (seeds_alone < 70) == (world == "images dominate")
    assert simulation["false_alarms"](simulation["WORLDS"][world], 3, 60, 4, 1) < 11


@pytest.mark.parametrize("amounts", [1, 2])
def test_image_noise_is_that_of_resampling_the_images(amounts):
    """Each of three seeds scores the images once for each amount of labels."""
    rng, scorings, drawn, shared = np.random.default_rng(0), [], 0, 0
    for weight, images in ((30, 40), (70, 90)):
        a, b = rng.random((2, 3, amounts, images)) < rng.beta(0.3, 0.3, (2, 1, 1, images))
        gaps = (a.astype(int) - b).mean(axis=1)
        drawn += weight * gaps.mean(0)[rng.integers(0, images, (20000, images))].mean(1)
        shared += weight**2 * np.cov(gaps, ddof=0)[np.triu_indices(3, 1)].mean() / images
        for seed, amount in np.ndindex(3, amounts):
            bits = [int.from_bytes(np.packbits(side[seed, amount])) for side in (a, b)]
            scorings.append(Scoring(f"target of {images}", images, seed, weight / amounts, *bits))
    noise = ImageNoise.of(scorings, seeds=3)
    assert noise.total == pytest.approx(drawn.var(), rel=0.03)
    assert noise.shared == pytest.approx(shared)


def test_an_interval_holds_only_what_can_be_true(board):
    save(row("a", [9, 90], metrics={"loss": 5.0})[:2], row("a", [9, 90], metrics={"loss": 95.0})[2:])
    save(row("no-pretrain", [20, 25]))
    cells = groups(board())[0]["a"]["cells"]
    assert [(cells[column]["low"], cells[column]["high"]) for column in ("art", "Avg.")] == [(0, 100)] * 2
    assert (cells["Gain"]["low"], cells["Gain"]["high"]) == (-100, 100)
    assert cells["loss"]["high"] > 100  # its scale is the evaluator's own


def test_images_are_paired_only_where_records_say_which_were_right(cli):
    first = np.arange(100) < 50
    second = (np.arange(100) >= 20) & (np.arange(100) < 68)  # it loses 20 images and gains 18
    a, b = (np.tile(hits, (2, 3, 1)) for hits in (first, second))
    a[:, 0, 99] = True
    save(hit_row("a", a), hit_row("b", b), hit_row("moved", b, test_sha256="other"), hit_row("old", b, hits=None))
    save(hit_row("once", b[:, :1]))
    found = {name: json.loads(cli("compare", "a", name, "--json").stdout)[0] for name in ("b", "moved", "old", "once")}
    paired, moved, old, once = (own["differences"][-1] for own in found.values())
    assert [d["noise"] for d in (paired, moved, old, once)] == ["seeds and images", "seeds", "seeds", "images"]
    assert moved["interval"] == old["interval"] == pytest.approx(stats.ttest_1samp([3, 2, 2], 0).confidence_interval())
    images = 100 * stats.norm.ppf(0.975) * np.std(first.astype(int) - second) / np.sqrt(200)
    assert paired["interval"][1] - paired["difference"] == pytest.approx(
        np.hypot(images, old["interval"][1] - 7 / 3), 0.01
    )
    assert "More seeds would not settle it" in found["b"]["conclusion"]
    assert paired["seeds_to_settle"] is None
    assert once["verdict"] == "untested"


def test_the_seeds_that_compare_asks_for_settle_the_gap_four_times_in_five():
    needed = Estimate(Summary(1.0, 2.0, 3)).seeds_to_settle()
    gaps = np.random.default_rng(0).normal(1, 2, (4000, needed))
    assert np.mean(stats.ttest_1samp(gaps, 0, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.04)


def test_only_the_best_is_bold_and_signs_say_who_is_not_beaten(cli, board):
    save(row("best", [80, 82, 81, 83, 84]), row("near", [79, 80, 78, 82, 80]), row("far", [20, 23, 21, 22, 25]))
    save(row("once", [5]))
    (table,) = board()
    tied = {name: own["cells"]["Avg."]["tied_with_best"] for name, own in groups([table])[0].items()}
    assert tied == {"best": True, "near": True, "far": False, "once": None}
    assert table["comparisons"] == 4 * 6
    assert stats.ttest_1samp([1, 2, 3, 1, 4], 0).pvalue < 0.04  # alone, the gap to `near` would count
    assert "best leads with 82.0% but is not significantly ahead of near with 79.8%." in table["panels"][0]["headline"]
    lines = [line.split(" | ") for line in cli("leaderboard", "--format=md").stdout.splitlines() if "|" in line]
    averages = [line[lines[0].index("Avg.")] for line in lines[2:]]
    assert averages == ["**82.0 ± 1.6**", "79.8 ± 1.5 \\~", "22.2 ± 1.9", "5.0 ?"]
    assert "82.0%, significantly ahead of far" in flat(cli("leaderboard", "--rows=best,far"))
    text = cli("leaderboard", "--rows=best,once", "--format=md").stdout
    assert "A significance test needs two shared seeds" in text
    assert "these seeds cannot test its lead over once" in text


@pytest.mark.parametrize(("score", "seeds"), [(5, [0]), (79, [0]), (5, [2, 7]), (79, [7, 8])])
def test_a_row_that_cannot_be_tested_is_neither_bold_nor_called_worse(cli, score, seeds):
    save(row("best", [80, 82, 81]), row("far", [20, 23, 21]))
    save([record for record in row("few", [score] * 9) if record["seed"] in seeds])
    text = cli("leaderboard", "--format=md").stdout
    assert {line.split()[1] for line in text.splitlines() if line.startswith("|") and "**" in line} == {"best"}
    assert "these seeds cannot test its lead over few" in text
    assert f"{score}.0{' ± 0.0' if len(seeds) > 1 else ''} ? |" in text
    assert "?" not in cli("leaderboard", "--rows=best,far", "--format=md").stdout


@pytest.mark.parametrize(
    ("control", "ending"),
    [
        ([20, 23, 21], "+59.7 [+58.2, +61.1]: significant."),
        ([78, 81, 77], "+2.3 [-1.5, +6.1]: not significant."),
        ([78, 81, 79], "+1.7 [+0.2, +3.1]: not significant after correction."),
        ([20], "+60.0: one seed, untested."),
    ],
)
def test_the_headline_says_when_the_leader_is_not_known_to_beat_no_pretraining(board, control, ending):
    save(row("best", [80, 82, 81]), row("no-pretrain", control))
    save(row("best", [80, 82, 81], fraction=1.0), row("no-pretrain", control, fraction=1.0))
    assert board()[0]["panels"][0]["headline"] == f"best scores 81.0%. Its gain over no pretraining is {ending}"


@pytest.mark.parametrize("control", [[50], [50, 53]])
def test_with_unequal_seeds_the_leader_is_never_both_ahead_of_and_below_the_control(board, control):
    save(row("lucky", [48, 50, 90]), row("no-pretrain", control), row("other", [10, 12, 11]))
    headline = board()[0]["panels"][0]["headline"]
    assert "highest mean, 62.7%, only because its seeds differ" in headline
    assert f"its gain over no pretraining is {np.mean(np.subtract([48, 50][: len(control)], control)):.1f}" in headline
    assert "ahead" not in headline
    assert "leads" not in headline


@pytest.mark.parametrize(("rows", "seeds"), [(2, 3), (2, 5), (6, 3), (19, 3), (7, 5)])
def test_pooled_noise_is_the_residual_of_a_regression_on_rows_and_seeds(rows, seeds):
    rng = np.random.default_rng(rows)
    scores = rng.normal(50, 9, (rows, 1)) + rng.normal(0, 5, seeds) + rng.normal(0, 1, (rows, seeds))
    design = np.hstack([np.repeat(np.eye(rows), seeds, axis=0), np.tile(np.eye(seeds), (rows, 1))])
    fitted, _, parameters, _ = np.linalg.lstsq(design, scores.ravel(), rcond=None)
    degrees = scores.size - parameters
    pooled = PooledNoise.of(scores.tolist())
    assert pooled.std**2 == pytest.approx(2 * np.sum((scores.ravel() - design @ fitted) ** 2) / degrees)
    assert pooled.degrees == min(degrees, seeds + 3)


def test_three_seeds_rank_a_large_table(cli, board):
    """Two rows alone would leave two degrees of freedom, and nothing short of 50 points would count."""
    rng = np.random.default_rng(0)
    means = {"best": 60, "near": 59, **{f"far{i}": 50 - i for i in range(10)}}
    for name, mean in means.items():
        save(row(name, (mean + rng.integers(-1, 2, 3)).tolist()))
    save(row("once", [5]), row("two", [58, 57]))

    def tied():
        return {name for name, own in groups(board())[0].items() if own["cells"]["Avg."]["tied_with_best"]}

    assert tied() == {"best", "near", "two"}  # far3 is 13 behind at every seed
    save(row("unsteady", [44, 51, 58]))  # the others' steadiness is no evidence about this one
    assert "unsteady" in tied()


def test_an_interval_ends_where_two_accuracies_can_differ_no_more(cli):
    save(row("a", [90, 30]), row("b", [20, 25]))
    assert stats.ttest_1samp([70, 5], 0).confidence_interval().low < -300
    assert "[-100.0, +100.0] over 2 seeds" in flat(cli("compare", "a", "b"))
    (found,) = json.loads(cli("compare", "a", "b", "--json").stdout)
    assert {tuple(gap[key]) for gap in found["differences"] for key in ("interval", "corrected_interval")} == {
        (-100, 100)
    }


def test_two_frozen_encoders_are_compared(cli):
    for name, scores in (("resnet18", [50, 52, 51]), ("resnet50", [70, 73, 71])):
        save(row("no-pretrain", scores, backbone=name, init="imagenet", settings={"backbone.name": name}))
    save(row("no-pretrain", [90, 91, 93], name="mine", init="module:Net@1234", preset="paper"))
    assert "resnet50 is better than no-pretrain@resnet18" in cli("compare", "no-pretrain@resnet18", "resnet50").stdout
    text = flat(cli("compare", "mine", "resnet18"))
    assert "mine is better than resnet18" in text
    assert "more than the method: preset paper" in text
    refused(cli("compare", "no-pretrain", "no-pretrain"), "NAME@BACKBONE")


@pytest.mark.parametrize(
    ("backbone", "edited", "is_compared"),
    [("deit_tiny_patch16_224", False, True), ("deit_tiny_patch16_224", True, False), ("resnet50", False, False)],
)
def test_the_probes_version_may_differ_only_with_the_encoder(cli, backbone, edited, is_compared):
    code = {"method": "", "evaluator": "f" * 16, "edited": edited}
    save(row("mae", [70, 73, 71], backbone="resnet50", code=code))
    save(row("dimae", [50, 52, 51], backbone=backbone))
    result = cli("compare", "mae, edited" if edited else "mae", "dimae")
    if is_compared:
        assert "mae is better than dimae" in result.stdout
    else:
        refused(result, "counts as another")


def test_compare_pairs_by_seed_as_scipy_does(cli):
    rng = np.random.default_rng(0)
    scores = rng.integers(30, 70, (5, 2)) + rng.integers(0, 3, (2, 5, 2)) + np.array([4, 0])[:, None, None]
    for method, own, seeds in zip("ab", scores, (range(5), range(1, 5)), strict=True):
        save([record(method, target, int(own[seed, t]), seed) for seed in seeds for t, target in enumerate(DOMAINS)])
    (found,) = json.loads(cli("compare", "a", "b", "--json").stdout)
    a, b = (np.column_stack([own[1:], own[1:].mean(axis=1), own[1:].mean(axis=1)]) for own in scores)
    assert [d["column"] for d in found["differences"]] == ["art", "photo", "Overall", "Avg."]
    for column, difference in enumerate(found["differences"]):
        expected = stats.ttest_rel(a[:, column], b[:, column]).confidence_interval()
        assert difference["interval"] == pytest.approx(tuple(expected))
        assert difference["seeds"] == [1, 2, 3, 4]
    assert "a is better than b" in cli("compare", "a", "b").stdout
    assert "a is better than b" in cli("compare", "b", "a").stdout


def test_compare_says_why_a_difference_is_not_significant(cli):
    save(row("a", [50, 60, 55]), row("b", [52, 55, 56]), row("c", [10]), row("d", [40, 50, 45]), row("e", [1, 2])[:3])
    save(row("long", [70, 82, 76], settings={"budget.steps": 99}), row("far", [9], fraction=1.0))
    low, high = stats.ttest_1samp([-2, 5, -1], 0).confidence_interval(1 - 0.04)  # Avg. has four fifths of the 5%
    text = flat(cli("compare", "a", "b"))
    assert f"The difference is not significant: [{low:+.1f}, {high:+.1f}] over 3 seeds." in text
    assert "seeds in all would settle it" in text
    assert "only one seed" in cli("compare", "a", "c").stdout
    assert "the seeds do not differ" in cli("compare", "a", "d").stdout
    assert "e has missing cells" in cli("compare", "a", "e").stdout
    assert "differ in more than the method" in cli("compare", "long", "a").stdout
    refused(cli("compare", "a", "far"), "in common")
    refused(cli("compare", "a", "lon"), "Did you mean 'long'")
    refused(cli("compare", "a", "a"), "twice")


def test_equal_gaps_with_opposite_verdicts_show_the_intervals_that_differ(cli):
    save(row("a", [60, 62, 64]), row("b", [54, 55, 56]))
    text = flat(cli("compare", "a", "b"))
    for column, level, verdict in (("art", 1 - 0.01 / 3, "not significant"), ("Avg.", 0.96, "A is better")):
        low, high = stats.ttest_1samp([6, 7, 8], 0).confidence_interval(level)
        assert f"{column} 62.0 55.0 +7.0 [{low:+.1f}, {high:+.1f}] {round(100 * level, 2):g}% 3 {verdict}" in text


def test_two_evaluators_are_compared(cli):
    save(row("mae", [50, 52, 55]), row("mae", [70, 73, 74], evaluator="finetune"), row("byol", [1, 2, 3]))
    save(row("no-pretrain", [40, 41, 45]), row("erm", [42, 40, 46], evaluator="finetune"))
    save(row("mae", [99, 98, 97], evaluator="finetune", settings={"budget.steps": 999}))

    def gaps(a, b):
        found = json.loads(cli("compare", a, b, "--json").stdout)
        return {(one["a"], one["b"]): one["differences"][-1]["interval"] for one in found}

    expected = pytest.approx(tuple(stats.ttest_rel([70, 73, 74], [50, 52, 55]).confidence_interval()))
    assert gaps("mae@finetune", "mae@linear") == {("mae@finetune", "mae@linear"): expected}
    every_row = gaps("finetune", "linear")
    assert list(every_row) == [("MAE@finetune", "MAE@linear"), ("ERM@finetune", "No pretraining@linear")]
    assert every_row["MAE@finetune", "MAE@linear"] == expected
    refused(cli("compare", "erm", "byol"), "To compare evaluators")


def test_imported_weights_are_ranked_against_each_other_with_their_sizes(cli, board):
    def frozen(name, scores, size, **settings):
        encoder = SAMPLE["encoder"] | {"image_size": settings.get("backbone.image_size", 224)}
        facts = {"backbone": name, "init": "imagenet", "encoder": encoder, "n_parameters": size}
        return row("no-pretrain", scores, settings={"backbone.name": name, **settings}, **facts)

    save(frozen("resnet18", [50, 52, 51], 11_176_512), frozen("resnet50", [70, 73, 71], 23_508_032))
    save(frozen("resnet50", [60, 61, 63], 23_508_032, **{"backbone.image_size": 128}))
    save(frozen("resnet18", [99, 98, 97], 11_176_512, **{"linear.c": 9.0}))
    ranked, apart = board()[0]["panels"][0]["groups"]
    assert [(own["title"], own["rank"]) for own in ranked["rows"]] == [
        ("ResNet-50 (224 px)", 1),
        ("ResNet-50 (128 px)", 2),
        ("ResNet-18 (224 px)", 3),
    ]
    assert [own["rank"] for own in apart["rows"]] == [None]
    assert "ResNet-50 (224 px) 23.5M 71.3" in flat(cli("leaderboard"))
