"""Functions that run in every training step never make the host wait for the device."""

import pytest
import torch
from lightly.loss import NTXentLoss
from torch.overrides import TorchFunctionMode

from udg_bench.nn.contrastive import nt_xent
from udg_bench.nn.homography import random_homography, warp
from udg_bench.nn.patches import interpolate


class NoHostTensors(TorchFunctionMode):
    """Fails on a copy from the host. A read from the device fails by itself, since meta tensors have no data."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        assert function not in (torch.tensor, torch.Tensor.new_tensor)
        result = function(*arguments, **keywords or {})
        assert not isinstance(result, torch.Tensor) or result.is_meta
        return result


def on_device(*shape):
    return torch.empty(shape, device="meta")


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (lambda: interpolate(on_device(16, 8), 6), (36, 8)),
        (lambda: warp(on_device(2, 3, 8, 8), random_homography(on_device(2, 10), 0.2, 0.1)), (2, 3, 8, 8)),
        (lambda: nt_xent(on_device(4, 8), on_device(4, 8), 0.1), ()),
    ],
)
def test_no_tensor_moves_between_host_and_device(step, shape):
    with NoHostTensors():
        assert step().shape == shape


@pytest.mark.parametrize("count", [2, 7, 96])
def test_nt_xent_and_its_gradients_are_lightlys(count):
    views = torch.randn(2, count, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
    actual, expected = nt_xent(*views, 0.1), NTXentLoss(0.1)(*views)
    assert torch.equal(actual, expected)
    assert torch.equal(*(torch.autograd.grad(loss, views)[0] for loss in (actual, expected)))
