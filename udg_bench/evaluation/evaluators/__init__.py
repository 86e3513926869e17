"""The evaluators, a file each. The first line of its docstring is what `list evaluators` shows."""

from typing import TYPE_CHECKING

from udg_bench.config.loaded import remember_sources
from udg_bench.config.registry import Registry

if TYPE_CHECKING:
    from udg_bench.evaluation.base import Evaluator

remember_sources(__path__)
EVALUATORS: "Registry[type[Evaluator]]" = Registry.of_modules("evaluator", __name__, "EVALUATOR")
