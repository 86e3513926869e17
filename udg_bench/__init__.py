"""A benchmark harness for self-supervised learning under domain shift.

The names in `__all__` are the public API. They load on first use, so that importing the
package does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from udg_bench.api import evaluate, fit, load_classifier, load_encoder, run
    from udg_bench.config.lookup import method_class
    from udg_bench.config.plugins import register_method
    from udg_bench.config.settings import Optimizer
    from udg_bench.data.augment import View
    from udg_bench.data.sampler import Sources
    from udg_bench.errors import UserError
    from udg_bench.evaluation.plugin import register_evaluator
    from udg_bench.methods.base import Batch, LoopMethod, Method
    from udg_bench.nn.encoder import Encoder
    from udg_bench.nn.stylemix import style_mix

__all__ = [
    "Batch",
    "Encoder",
    "LoopMethod",
    "Method",
    "Optimizer",
    "Sources",
    "UserError",
    "View",
    "evaluate",
    "fit",
    "load_classifier",
    "load_encoder",
    "method_class",
    "register_evaluator",
    "register_method",
    "run",
    "style_mix",
]

_HOMES = {
    "api": ("evaluate", "fit", "load_classifier", "load_encoder", "run"),
    "data.augment": ("View",),
    "data.sampler": ("Sources",),
    "errors": ("UserError",),
    "evaluation.plugin": ("register_evaluator",),
    "config.lookup": ("method_class",),
    "methods.base": ("Batch", "LoopMethod", "Method"),
    "nn.encoder": ("Encoder",),
    "nn.stylemix": ("style_mix",),
    "config.plugins": ("register_method",),
    "config.settings": ("Optimizer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
