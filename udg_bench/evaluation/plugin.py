"""Registering a user's function as an evaluator."""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, field, make_dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch

from udg_bench.config import plugins
from udg_bench.config.schema import field_names
from udg_bench.config.settings import Settings
from udg_bench.engine.device import seeded
from udg_bench.errors import JobError, UserError
from udg_bench.evaluation.base import Classes, Evaluator
from udg_bench.evaluation.features import Features

F = TypeVar("F", bound=Callable[..., Any])


class FunctionEvaluator(Evaluator):
    function: ClassVar[Callable[..., Any]]
    seeded = True

    def fit(self, inputs: Features, labels: Classes) -> None:
        self._train_set = inputs, labels

    def predict(self, inputs: Features) -> Classes:
        """Call the function on copies, since it may modify its arguments and is called once per set of images."""
        with seeded(self.seed), torch.enable_grad():
            output = type(self).function(*map(torch.tensor, (*self._train_set, inputs)), **asdict(self.config))
        classes = np.asarray(output.detach().cpu() if isinstance(output, torch.Tensor) else output)
        if classes.shape != (len(inputs),) or classes.dtype.kind not in "iufb":
            raise JobError(f"the evaluator must return {len(inputs)} labels, not {classes.dtype} {classes.shape}")
        invalid = classes[~np.isin(classes, range(self.n_classes))].tolist()
        if invalid:
            raise JobError(f"the evaluator returned {invalid[0]}, and the labels are 0 to {self.n_classes - 1}")
        return classes.astype(np.int64)


def register_evaluator(name: str) -> Callable[[F], F]:
    """Return a decorator that registers a function as `--evaluator name`.

    The function takes the tensors `train_features`, `train_labels` and `test_features`, and returns one label
    per test feature. Other parameters with an int, float, bool or str default become `--set name.parameter=...`.
    """
    reserved = ("method", *field_names(Settings))
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_+-]{0,63}", name) or name in reserved:
        raise UserError(
            f"{name!r} cannot name an evaluator: use up to 64 lower-case letters, digits and - _ +, "
            f"and none of {', '.join(reserved)}."
        )
    caller = sys._getframe(1).f_globals

    def register(function: F) -> F:
        try:
            signature = inspect.signature(function)
            signature.bind(None, None, None)
        except TypeError:
            raise UserError(f"The evaluator {name!r} must take train_features, train_labels, test_features.") from None
        parameters = [p for p in list(signature.parameters.values())[3:] if type(p.default) in (int, float, bool, str)]
        fields = [(p.name, type(p.default), field(default=p.default)) for p in parameters]
        members = {
            "function": function,
            "Config": make_dataclass("Config", fields, frozen=True),
            "cached": inspect.isfunction(function) and "<locals>" not in function.__qualname__,
            "__module__": getattr(function, "__module__", None) or caller.get("__name__"),
            "__doc__": inspect.getdoc(function),
        }
        cls = type(getattr(function, "__name__", name), (FunctionEvaluator,), members)
        plugins.register("evaluator", name, cls, cls.__name__, caller)
        return function

    return register
