import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from udg_bench.data import transforms as image_ops
from udg_bench.data.augment import View, crop_boxes
from udg_bench.data.sampler import Draws
from udg_bench.errors import UserError


def images(seed=0, side=20):
    batch = torch.rand(5, 3, side, side, generator=torch.Generator().manual_seed(seed))
    batch[0] = batch[0, :1]  # grey
    batch[1, 1] = batch[1, 0]  # two channels tie
    return batch


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, torch.stack(theirs), atol=2e-5, rtol=0)


@given(st.integers(8, 40), st.integers(8, 40), st.integers(0, 999))
def test_crop_and_flip_equal_torchvisions(side, size, seed):
    batch, boxes, flips = images(seed, side), crop_boxes(side, 0.08, Draws(seed, 0, 5)), torch.arange(5) % 2 == 1
    crops = [
        tv.resized_crop(x, *map(int, box), [size, size], InterpolationMode.BICUBIC)
        for x, box in zip(batch, boxes, strict=True)
    ]
    expected = [(tv.horizontal_flip(x) if flip else x).clamp(0, 1) for x, flip in zip(crops, flips, strict=True)]
    assert_same(image_ops.resized_crop(batch, boxes, flips, size), expected)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("brightness", 0.2, 1.8), ("contrast", 0.2, 1.8), ("saturation", 0.2, 1.8), ("hue", -0.5, 0.5)],
)
def test_jitter_equals_torchvisions(name, low, high):
    amounts = torch.linspace(low, high, 5).roll(2)
    expected = [getattr(tv, f"adjust_{name}")(x, float(a)) for x, a in zip(images(), amounts, strict=True)]
    assert_same(getattr(image_ops, name)(images(), amounts), expected)


def test_grey_blur_and_solarize_equal_torchvisions():
    sigmas = torch.linspace(0.1, 2, 5)
    assert_same(image_ops.grey(images()), [tv.rgb_to_grayscale(x) for x in images()])
    assert_same(image_ops.solarize(images()), [tv.solarize(x, 0.5) for x in images()])
    blurred = [tv.gaussian_blur(x, [9, 9], float(sigma)) for x, sigma in zip(images(), sigmas, strict=True)]
    assert_same(image_ops.gaussian_blur(images(), sigmas, 4), blurred)


@pytest.mark.parametrize(("low", "high"), [(0.2, 1), (0.05, 0.4)])
def test_crop_boxes_are_distributed_as_torchvisions(low, high):
    torch.manual_seed(0)
    theirs = torch.tensor(
        [RandomResizedCrop.get_params(torch.empty(3, 64, 64), (low, high), (3 / 4, 4 / 3)) for _ in range(1500)]
    )
    ours = crop_boxes(64, low, Draws(0, 0, 3000), high)
    assert all(stats.ks_2samp(ours[:, i], theirs[:, i]).pvalue > 0.001 for i in range(4))
    assert (ours[:, :2] + ours[:, 2:]).max() == 64


def test_a_view_leaves_its_input_alone_and_depends_only_on_seed_step_and_position():
    view, batch = View(jitter=0.8, grey=0.3, blur=0.5, solarize=0.3), images()
    first = view(batch, 16, Draws(1, 7, 5))
    assert torch.equal(batch, images())
    assert first.min() >= 0
    assert first.max() <= 1
    torch.testing.assert_close(view(batch[:3], 16, Draws(1, 7, 3)), first[:3])
    assert not torch.allclose(view(batch, 16, Draws(1, 8, 5)), first)
    assert not torch.allclose(view(batch, 16, Draws(2, 7, 5)), first)


@pytest.mark.parametrize("name", ["flip", "jitter", "grey", "solarize"])
def test_each_probability_is_the_share_of_images_changed(name):
    batch = images(side=8)[2:3].expand(2000, -1, -1, -1)
    changed = View(**{"min_crop": 1, "flip": 0, name: 0.3})(batch, 8, Draws(0, 0, 2000)) - batch
    assert (changed.abs().flatten(1).amax(dim=1) > 1e-4).float().mean() == pytest.approx(0.3, abs=0.04)


def test_a_crop_stays_in_its_range_when_no_try_fits():
    areas = crop_boxes(200, 0.9, Draws(0, 0, 2000), 0.92)[:, 2:].prod(dim=1) / 200**2
    assert areas.min() > 0.89
    assert areas.max() < 0.93


@pytest.mark.parametrize("size", [2, 12])
def test_a_view_of_its_own_size_is_blurred_by_as_many_pixels_as_a_full_one(size):
    plain, draws = View(size=size, min_crop=0.05, max_crop=0.4)(images(), 224, Draws(0, 0, 5)), Draws(0, 0, 5)
    assert plain.shape == (5, 3, size, size)
    View(size=size)(images(), 224, draws)  # the draws of the crop and the flip
    sigmas, kernel = draws.uniform(low=0.1, high=2.0), min(13, 2 * size - 1)
    expected = [tv.gaussian_blur(x, [kernel] * 2, float(sigma)) for x, sigma in zip(plain, sigmas, strict=True)]
    assert_same(View(size=size, min_crop=0.05, max_crop=0.4, blur=1)(images(), 224, Draws(0, 0, 5)), expected)


def test_the_released_fields_keep_their_places():
    fields = {"min_crop": 0.1, "flip": 0.2, "jitter": 0.3, "jitter_strength": (0, 0, 0, 0), "grey": 0.4, "blur": 0.5}
    fields |= {"solarize": 0.6, "rand_augment": 7}
    assert View(*fields.values()) == View(**fields)


@pytest.mark.parametrize(
    "bad",
    [{"size": 0}, {"size": 0.5}, {"size": (96, 96)}, {"size": 10**5}, {"max_crop": 0.1}, {"max_crop": 40},
     {"max_crop": 0, "min_crop": 0}, {"min_crop": (0.05, 0.4)}, {"min_crop": float("nan")}, {"jitter": 80},
     {"rand_augment": -1}],
)  # fmt: skip
def test_a_bad_view_is_refused_by_the_name_of_its_field(bad):
    with pytest.raises(UserError, match=f"View's {next(iter(bad))}"):
        View(**bad)
