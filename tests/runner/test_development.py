"""The `small` preset is what its development scores choose."""

import runpy
from pathlib import Path

from udg_bench.config import lookup
from udg_bench.config.resolve import resolve

RESULTS = Path(__file__).parents[2] / "results"


def test_each_method_has_its_best_rate_and_the_page_is_current():
    development = runpy.run_path(RESULTS / "development.py")
    chosen = development["chosen_rates"](development["read_scores"]())
    assert set(chosen) == set(development["METHODS"])
    for method, rate in chosen.items():
        settings = resolve(lookup.preset_chain("small"), lookup.built_in_methods()[method].table, "vit", {})
        assert settings["optimizer"]["encoder_rate"] == rate, method
    assert development["page"]() == (RESULTS / "development.md").read_text(encoding="utf-8")
