"""Save memory by recomputing activations in the backward pass. The loss still sees the whole batch.

Only networks run twice. Augmentation, the loss, queues and momentum updates run once, as in a plain step.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from udg_bench.nn.decoder import Decoder
from udg_bench.nn.edges import EdgeNetwork
from udg_bench.nn.encoder import Encoder

BY_BLOCKS = 1


@contextmanager
def recomputing(model: nn.Module, chunks: int) -> Iterator[None]:
    """Apply recomputation to one forward pass. 0 `chunks` turns it off.

    `BY_BLOCKS` is activation checkpointing: each block keeps only its input, and sees the whole batch. More chunks
    give gradient caching: each network keeps only its output, and runs forward and backward on one chunk at a time.
    That needs networks that treat each image independently, so no BatchNorm.
    """
    if not chunks:
        yield
        return
    places = [(block, "forward") for block in _blocks(model)] if chunks == BY_BLOCKS else _networks(model)
    recomputer = _Recomputer(chunks)
    with ExitStack() as stack:
        for module, name in dict.fromkeys(places):
            if name not in vars(module):
                vars(module)[name] = partial(recomputer.call, module, getattr(module, name))
                stack.callback(vars(module).pop, name)
        yield


def _networks(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yield the calls whose arguments and result all have a row for each image."""
    for module in model.modules():
        if isinstance(module, Encoder):
            yield module, "pooled"
            if module.is_vit:
                yield module.backbone.blocks, "forward"
        elif isinstance(module, Decoder | EdgeNetwork):
            yield module, "features" if isinstance(module, Decoder) else "forward"


def _blocks(model: nn.Module) -> list[nn.Module]:
    """Return the innermost members of module lists and sequences that have layers of their own."""
    found = []
    for child in model.children():
        has_layers = any(list(layer.parameters()) for layer in child.children())
        inner = _blocks(child)
        if inner:
            found += inner
        elif has_layers and isinstance(model, nn.Sequential | nn.ModuleList):
            found.append(child)
    return found


class _Recomputer:
    def __init__(self, chunks: int) -> None:
        self._chunks, self._inside = chunks, False

    def call(self, module: nn.Module, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._inside:  # an encoder's own blocks
            return function(*args, **kwargs)
        if self._chunks == BY_BLOCKS or kwargs or not all(isinstance(arg, Tensor) for arg in args):
            return self._checkpointed(module, partial(function, **kwargs), *args)
        chunks = zip(*(arg.chunk(self._chunks) for arg in args), strict=True)
        return torch.cat([self._checkpointed(module, function, *chunk) for chunk in chunks])

    def _checkpointed(self, module: nn.Module, function: Callable[..., Any], *args: Any) -> Any:
        """Checkpoint one call. torch repeats random draws and autocast; the second pass updates copies of buffers."""
        is_repeat = False

        def run(*args: Any) -> Any:
            nonlocal is_repeat
            with ExitStack() as stack:
                for owner in module.modules() if is_repeat else ():
                    for name, buffer in list(owner.named_buffers(recurse=False)):
                        stack.callback(setattr, owner, name, buffer)
                        setattr(owner, name, buffer.clone())
                # With autocast's cache, the gradients of a weight's chunks would add up in half precision.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
                stack.callback(setattr, self, "_inside", False)
                self._inside = is_repeat = True
                return function(*args)

        return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
