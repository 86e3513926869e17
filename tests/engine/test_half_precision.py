"""bf16 on a CPU, where attention is plain matrix products, against float32 with torch's fused attention."""

from dataclasses import replace

import pytest
import torch
from helpers import make_method
from torch.utils._python_dispatch import TorchDispatchMode

from udg_bench.config.settings import Optimizer
from udg_bench.engine.device import Device
from udg_bench.engine.recompute import BY_BLOCKS


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **kwargs or {})


def one_step(precision, recompute=0):
    """How far a step of SGD moves the attention's weights, and whether it used the fused attention."""
    method, sources = make_method("mae", steps=1)
    device = Device.choose("cpu").in_precision(precision)
    sgd = Optimizer(name="sgd", lr=1.0, lr_batch=0, weight_decay=0.0, warmup=0.0)
    method.run = replace(method.run, device=device, recompute=recompute, optimizer=sgd)
    weight = method.encoder.backbone.blocks[0].attn.qkv.weight
    before = weight.detach().clone()
    with Operations() as seen:
        method.pretrain(sources)
    return weight.detach() - before, any("flash_attention" in name for name in seen.names)


@pytest.mark.parametrize("recompute", [0, BY_BLOCKS])
def test_plain_attention_in_bf16_has_the_gradient_of_the_fused_one_in_float32(recompute):
    found, is_fused = one_step("bf16", recompute)
    expected, is_fused_in_float32 = one_step("float32")
    assert (is_fused, is_fused_in_float32) == (False, True)
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
