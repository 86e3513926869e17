import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import udg_bench
from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError
from udg_bench.nn.architectures import specify
from udg_bench.nn.patches import patchify, random_mask, unpatchify
from udg_bench.nn.scratch import random_encoder

SMALL = "vitc_w32_d1_h2_p8"


def built(name=SMALL, size=32):
    return random_encoder(specify(name, Backbone(name, "scratch", size)), 0)


@given(st.sampled_from([4, 8, 16]), st.integers(2, 4), st.floats(0, 0.99), st.booleans(), st.integers(0, 99))
def test_no_hidden_pixel_reaches_a_token_or_the_running_statistics(patch, grid, share, training, seed):
    """Any arithmetic on a NaN gives one, so finite results cannot have used a hidden pixel."""
    encoder, random = built(f"vitc_w32_d1_h2_p{patch}", 32).train(training), torch.Generator().manual_seed(seed)
    visible, masked = random_mask(torch.rand(3, grid**2, generator=random), 1 + int(share * (grid**2 - 1)))
    patches = torch.rand(3, grid**2, 3 * patch**2, generator=random)
    patches[torch.arange(3)[:, None], masked] = torch.nan
    images = unpatchify(patches, patch).requires_grad_()
    tokens = encoder.encode_visible(images, visible)
    (tokens * torch.rand(tokens.shape, generator=random)).sum().backward()
    assert tokens.isfinite().all()
    assert all(value.isfinite().all() for value in encoder.weights().values())
    reached = patchify(images.grad, patch).ne(0).any(dim=2)
    assert reached.gather(1, visible).all()
    assert not reached.gather(1, masked).any()


def test_with_every_patch_visible_the_tokens_are_those_of_the_whole_image():
    encoder, images = built().eval(), torch.rand(2, 3, 32, 32)
    order = torch.rand(2, 16).argsort(dim=1)
    whole = encoder.backbone.forward_features(encoder.normalize(images))[:, 1:]
    expected = whole[torch.arange(2)[:, None], order]
    torch.testing.assert_close(encoder.encode_visible(images, order)[:, 1:], expected, atol=1e-4, rtol=1e-4)


def test_the_stem_is_convolutions_that_halve_the_side_and_double_the_channels():
    encoder, images = built(), torch.rand(4, 3, 32, 32)
    weights, cells = [value for value in encoder.weights().values() if value.ndim == 4], images
    for weight in weights:
        cells = F.batch_norm(F.conv2d(cells, weight, stride=2, padding=1), None, None, training=True).relu()
    assert [tuple(weight.shape) for weight in weights] == [(8, 3, 3, 3), (16, 8, 3, 3), (32, 16, 3, 3)]
    torch.testing.assert_close(encoder.backbone.patch_embed(images), cells.flatten(2).mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vitc_w32_d1_h2_p6", "vitc_w32_d1_h2_p1", "vitc_w34_d1_h2_p8"])
def test_a_size_that_no_stem_has_is_refused(name):
    with pytest.raises(UserError, match="power of 2"):
        built(name, 48)


def test_an_exported_encoder_loads_and_scores_the_same_as_initial_weights(run_tiny, cli):
    (trained,) = run_tiny("mae", backbone=SMALL)
    assert "udg_bench.load_encoder('out')" in cli("export", trained["encoder_id"], "--out=out").stdout
    (again,) = run_tiny(init="out")
    assert udg_bench.load_encoder("out").identity() == trained["encoder_id"] == again["encoder_id"]
    assert (again["backbone"], again["correct"]) == (SMALL, trained["correct"])
