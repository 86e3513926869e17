"""What a search tries, and what it refuses."""

import math
from pathlib import Path

import pytest
from helpers import ALL_METHODS, PRETRAINING, refused
from hypothesis import given
from hypothesis import strategies as st

import udg_bench
from udg_bench.config import lookup
from udg_bench.config.recipes import Dimension
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.protocols import tuning
from udg_bench.runner.identity import code_of
from udg_bench.runner.rows import Resolver, method_class


def drawn(written, default, count, key="method.x"):
    space = tuning.resolve({key: Dimension.read(key, written)}, {key: default})
    return space[key], [tuning.trial_settings(space, {key: default}, index)[key] for index in range(count)]


@given(st.floats(1e-6, 10), st.floats(2, 1000), st.text("abc.", min_size=1, max_size=6))
def test_the_default_comes_first_and_the_next_seven_cover_the_range(low, ratio, name):
    interval, (first, *others) = drawn({"range": [low, low * ratio], "log": True}, 0.123456, 8, f"method.{name}")
    sevenths = sorted(7 * math.log(value / low) / math.log(ratio) for value in others)
    assert first == 0.123456
    assert all(low <= value <= low * ratio for value in others)
    assert all(k - 0.06 < seventh < k + 1.06 for k, seventh in enumerate(sevenths))  # values have three digits
    assert interval.is_edge(low)
    assert interval.is_edge(low * ratio)
    assert not interval.is_edge(low * ratio**0.5)


def test_each_kind_of_dimension():
    assert set(drawn({"range": [1, 4]}, 2, 40)[1]) == {1, 2, 3, 4}
    for default, first in (("b", "abc"), ("z", "abcz")):
        values = drawn([*"abc"], default, len(first) + 3)[1]
        assert values[0] == default
        assert sorted(values[:-3]) == [*first]
        assert sorted(values[-3:]) == [*"abc"]
    for written, default, ends in [
        ({"times": [0.2, 5]}, 1e-3, (2e-4, 5e-3)),
        ({"times": [0.2, 5], "from_one": True}, 0.99, (0.95, 0.998)),
        ({"times": [0.5, 2], "range": [0, 0.9]}, 0.6, (0.3, 0.9)),
    ]:
        interval, values = drawn(written, default, 100)
        assert (interval.low, interval.high) == ends == pytest.approx((min(values), max(values)), rel=0.06)
    assert tuning.resolve({"x": Dimension(times=(0.2, 5))}, {"x": 0.0}) == {}
    assert [tuning.Values((1, 2, 3)).is_edge(value) for value in (1, 2, 3)] == [True, False, True]


def test_the_trials_never_change():
    """Or a tuned row could not be reproduced, and a larger budget would reuse nothing."""
    assert drawn({"times": [0.2, 5]}, 1e-3, 4, "optimizer.lr")[1] == [0.001, 0.00323, 0.000495, 0.00294]


def test_the_earliest_of_the_best_wins_and_a_diverged_trial_loses():
    assert tuning.winner([None, 0.0]) == 1
    assert tuning.winner([50, 60, None, 60]) == 1
    assert tuning.winner([None]) is None
    assert tuning.score([40, 60]) == 50
    assert tuning.score([90, None]) is None


@pytest.mark.parametrize("preset", list(lookup.presets()))
def test_every_method_has_a_valid_space_of_the_same_width(preset):
    resolver, widths = Resolver(lookup.preset_chain(preset), {n: code_of(cls) for n, cls in EVALUATORS.items()}), {}
    for name in ALL_METHODS:
        recipe = lookup.built_in_methods()[name]
        for family in ["vit", "resnet"][: 2 - recipe.table.needs_vit]:
            row = resolver.row(recipe, code_of(method_class(recipe)), family, {}, {})
            usual, wanted = row.all_settings(), recipe.table.dimensions()
            space = tuning.resolve(wanted, usual)
            widths[name, family] = len(space)
            for end in (0, -1):
                resolver.row(recipe, row.code, family, {key: one.extremes()[end] for key, one in space.items()}, {})
            ranges = {key: one for key, one in space.items() if isinstance(one, tuning.Interval)}
            assert all(one.low <= usual[key] <= one.high for key, one in ranges.items()), name
    assert widths == {(name, family): 5 * (name in PRETRAINING) for name, family in widths}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("optimizer.lr = 0.1", "search.optimizer.lr takes a list of values, or a table"),
        ("optimizer.lr = []", "either values, or a range"),
        ("optimizer.lr = {}", "either values, or a range"),
        ("optimizer.lr = { range = [1, 0.1] }", "from low to high"),
        ("optimizer.lr = { range = [0.1] }", "a list of 2 values"),
        ("optimizer.lr = { range = [0.1, inf] }", "must be a number"),
        ("optimizer.lr = { range = ['a', 'b'] }", "must be a number"),
        ("optimizer.lr = { range = [0, 1], log = true }", "above 0"),
        ("optimizer.lr = { rnage = [0.1, 1] }", "Did you mean 'search.optimizer.lr.range'"),
        ("mask_ratio = { low = 0.1, high = 0.5 }", "range = [low, high]"),
        ("optimizer.lr = { values = [1], range = [0.1, 1] }", "either values, or a range"),
        ("optimizer.lr = [0.1, nan]", "plain"),
        ("optimizer.lr = [0.1, 2024-01-01]", "plain"),
        ("optimizer.lr = [0.1, 0.2, 0.3, 'fast']", "optimizer.lr must be a number"),
        ("optimizer.lrr = [0.1]", "Did you mean 'optimizer.lr'"),
        ("optimiser.lr = [0.1]", "Did you mean 'optimizer.lr'"),
        ("method.mask_ratio = { range = [0.5, 1.01] }", "method.mask_ratio must be"),
        ("method.mask_ratio = { times = [0.5, 2], range = [0.01, 0.02] }", "no value"),
        ("method.decoder_depth = { range = [1.2, 1.8] }", "no value"),
        ("method.normalize_patches = { times = [0.5, 2] }", "takes values"),
        ("optimizer.name = { range = [0, 1] }", "takes values"),
        ("mask_ratio = [0.5]\nmethod.mask_ratio = [0.6]", "twice"),
        (f"optimizer.lr = {list(range(1, 102))}", "up to 100 values"),
        ("budget.epochs = [1, 100]", "no search may change it"),
    ],
)
def test_an_odd_search_table_gets_one_message(cli, tiny, line, words):
    Path("methods").mkdir()
    Path("methods/odd.toml").write_text(f'class = "udg_bench.methods.mae:MAE"\n[search]\n{line}\n')
    result = cli("run", "--method=odd", "--protocol=folder-cross", "--data", tiny, "--preset=smoke", "--tune=2")
    refused(result, "odd", words)


@pytest.mark.parametrize(
    "search", [["lr"], "optimizer.lr", {1: [2]}, {"x": range(3)}, {"x": [object()]}, {"x": (0.1, 1)}]
)
def test_an_odd_search_keyword_gets_one_message(search):
    with pytest.raises(udg_bench.UserError, match="search"):
        udg_bench.register_method("odd", search=search)
