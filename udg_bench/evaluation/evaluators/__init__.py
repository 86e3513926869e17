"""Built-in evaluators, one per module. `list evaluators` shows the first line of each module's docstring."""

from typing import TYPE_CHECKING

from udg_bench.config.registry import Registry

if TYPE_CHECKING:
    from udg_bench.evaluation.base import Evaluator

EVALUATORS: "Registry[type[Evaluator]]" = Registry.of_modules("evaluator", __name__, "EVALUATOR")
