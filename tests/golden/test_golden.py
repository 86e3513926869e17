"""No number moves unless a declared version is raised. Cache keys and committed records rest on this."""

import json

import pytest
from golden_cases import CASES, VALUES, measure, moved
from pin import pin, versions

from udg_bench.config.versions import MACHINERY
from udg_bench.engine import optim
from udg_bench.runner.identity import PINS, present_pins


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("golden")


@pytest.mark.parametrize("case", CASES)
def test_the_numbers_are_the_pinned_ones(case, tiny, cache):
    pinned = json.loads((VALUES / f"{case}.json").read_text())
    assert pinned["versions"] == versions(case), "A version was raised: run tests/golden/pin.py."
    found = measure(case, tiny, cache)
    advice = f"If this is meant, raise a version and run tests/golden/pin.py. Found {found}."
    assert not moved(case, found, pinned), advice


def test_the_files_of_methods_and_evaluators_are_the_pinned_ones():
    assert present_pins() == json.loads(PINS.read_text()), "Run tests/golden/pin.py, or runs will count as edited."


def test_the_wider_tolerance_of_the_resnet_still_shows_a_changed_learning_rate(tiny, cache, monkeypatch):
    factor = optim.lr_factor
    monkeypatch.setattr(optim, "lr_factor", lambda *arguments: 1.05 * factor(*arguments))
    pinned = json.loads((VALUES / "resnet-sgd.json").read_text())
    assert "features" in moved("resnet-sgd", measure("resnet-sgd", tiny, cache), pinned)


def test_a_small_change_of_the_machinery_cannot_be_pinned_until_its_version_is_raised(
    tiny, cache, tmp_path, monkeypatch
):
    (tmp_path / "mae.json").write_text((VALUES / "mae.json").read_text())
    factor = optim.lr_factor
    monkeypatch.setattr(optim, "lr_factor", lambda *arguments: 1.02 * factor(*arguments))
    assert pin("mae", tiny, cache, tmp_path).startswith("REFUSED: losses")
    monkeypatch.setitem(MACHINERY, "optimizers", MACHINERY["optimizers"] + 1)
    assert pin("mae", tiny, cache, tmp_path) == "pinned"
