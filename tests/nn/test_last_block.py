"""Leaving the patches out of a ViT's last block, against timm's own forward pass."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from udg_bench.config.settings import Backbone
from udg_bench.evaluation.features import extract
from udg_bench.nn.architectures import specify
from udg_bench.nn.last_block import class_token_only
from udg_bench.nn.scratch import random_encoder
from udg_bench.weights.external import ExternalModule

TINY = "vit_w32_d2_h2_p8"


def vit(**own):
    encoder = random_encoder(specify(TINY, Backbone(TINY, "scratch", 32), {"global_pool": "token", **own}), 0)
    generator = torch.Generator().manual_seed(0)
    for parameter in encoder.parameters():
        parameter.data += 0.2 * torch.randn(parameter.shape, generator=generator)
    return encoder


def step(encoder):
    """The features, the gradients, and the work that they took."""
    torch.manual_seed(0)
    images, direction = torch.rand(3, 3, 32, 32), torch.randn(32)
    with FlopCounterMode(display=False) as counter:
        features = encoder(images)
        gradients = torch.autograd.grad((features @ direction).sum(), list(encoder.parameters()))
    return features, gradients, counter.get_total_flops()


@pytest.mark.parametrize(
    ("own", "is_shortened"),
    [
        ({}, True),
        ({"init_values": 0.5}, True),
        ({"reg_tokens": 2, "no_embed_class": True}, True),
        ({"pre_norm": True, "act_layer": "quick_gelu"}, True),
        ({"global_pool": "avg"}, False),
        ({"qk_norm": True}, False),
        ({"qkv_bias": False}, False),
        ({"attn_drop_rate": 0.3}, False),
        ({"proj_drop_rate": 0.3}, False),
        ({"drop_path_rate": 0.5}, False),
    ],
)
def test_the_features_and_the_gradients_are_the_whole_blocks(own, is_shortened):
    encoder = vit(**own)
    names = list(encoder.state_dict())
    *expected, whole_work = step(encoder)
    with class_token_only(encoder):
        *found, work = step(encoder)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert (work < 0.8 * whole_work) == is_shortened
    assert list(encoder.state_dict()) == names


def test_the_hooks_of_a_users_module_still_run():
    module = vit().backbone
    module.blocks[-1].register_forward_hook(lambda block, inputs, tokens: tokens.flip(1))
    images = np.random.default_rng(0).integers(0, 256, (4, 3, 32, 32), dtype=np.uint8)
    features = extract(ExternalModule(module, 32, mean=0, std=1).encoder(0), images)
    np.testing.assert_allclose(features, module(torch.from_numpy(images) / 255).detach(), atol=1e-5)
