"""Serialize everything that a training needs to resume, as a safetensors file.

Data order, random draws and the schedule are functions of the seed and the step, so they need no state.
"""

import io
import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.amp import GradScaler

from udg_bench.engine.optim import ScheduledOptimizer


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's state as separate copies on the CPU."""
    state = model.state_dict()
    return {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def details_of(model: nn.Module) -> Any:
    """Return a method's `details` after a round trip through JSON."""
    return json.loads(json.dumps(getattr(model, "details", {}), default=str, skipkeys=True), parse_constant=str)


def capture(
    model: nn.Module, optimizers: Sequence[ScheduledOptimizer], scaler: GradScaler, losses: Sequence[float]
) -> bytes:
    tensors = {f"model/{name}": value for name, value in model.state_dict().items() if isinstance(value, Tensor)}
    for number, scheduled in enumerate(optimizers):
        for index, state in scheduled.optimizer.state_dict()["state"].items():
            for name, value in state.items():
                if value is not None:
                    tensors[f"optimizer/{number}/{index}/{name}"] = value
    for name, facts in {"details": details_of(model), "loss_scaler": scaler.state_dict()}.items():
        if facts:
            tensors[name] = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
    return _serialize({**tensors, "losses": torch.tensor(losses, dtype=torch.float64)})


def _serialize(tensors: dict[str, Tensor]) -> bytes:
    """Serialize as safetensors' `save` does, but with one copy in host memory instead of two or three."""
    header, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):  # so that each one is aligned
        value = tensors[name]
        header[name] = {
            "dtype": _name(value.dtype),
            "shape": value.shape,
            "data_offsets": [end, end + value.nbytes],
        }
        end += value.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file = io.BytesIO()
    file.write(len(text).to_bytes(8, "little") + text)
    for name in header:
        value = tensors[name].detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        file.write(value.view(-1).view(torch.uint8).numpy().data)
    return file.getvalue()


@cache
def _name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"": torch.empty(0, dtype=dtype)})[8:])[""]["dtype"])


def restore(
    snapshot: bytes, model: nn.Module, optimizers: Sequence[ScheduledOptimizer], scaler: GradScaler | None = None
) -> list[float]:
    """Load a snapshot into a model and its optimizers, and return the loss of every step so far."""
    tensors = load(snapshot)
    weights = {name.removeprefix("model/"): value for name, value in tensors.items() if name.startswith("model/")}
    model.load_state_dict({**model.state_dict(), **weights})
    if "details" in tensors:  # what `build` and `setup` have made again keeps its own types
        kept, made = json.loads(tensors["details"].numpy().tobytes()), details_of(model)
        vars(model)["details"].update({key: value for key, value in kept.items() if made.get(key) != value})
    if scaler and "loss_scaler" in tensors:
        scaler.load_state_dict(json.loads(tensors["loss_scaler"].numpy().tobytes()))
    states: list[dict[int, dict[str, Tensor]]] = [{} for _ in optimizers]
    for path, value in tensors.items():
        if path.startswith("optimizer/"):
            _, number, index, name = path.split("/")
            states[int(number)].setdefault(int(index), {})[name] = value.clone()
    for scheduled, state in zip(optimizers, states, strict=True):
        scheduled.optimizer.load_state_dict({**scheduled.optimizer.state_dict(), "state": state})
    return [float(loss) for loss in tensors["losses"].tolist()]
