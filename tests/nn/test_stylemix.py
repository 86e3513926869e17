import numpy as np
import pytest
import torch
from helpers import make_method
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from udg_bench.errors import UserError
from udg_bench.nn.stylemix import mix, mix_amplitudes, other_domain_weights, style_mix


def literal_style_mix(images, lam, mu):
    """Eqs. 1 and 2 as printed: a full transform and an inverse for each image and style."""
    n = lam.shape[1]
    mixed = np.zeros_like(images)
    for position, x in enumerate(images):
        for i in range(n):
            if i == position % n:
                continue
            aux = images[position - position % n + i]
            amplitude = lam[position, i] * np.abs(np.fft.fft2(aux)) + (1 - lam[position, i]) * np.abs(np.fft.fft2(x))
            v_i = np.fft.ifft2(amplitude * np.exp(1j * np.angle(np.fft.fft2(x)))).real
            mixed[position] += mu[position, i] * v_i
    return mixed.clip(0, 1)


@given(st.integers(2, 6), st.integers(1, 3), st.integers(4, 17), st.integers(4, 17), st.integers(0, 999))
def test_folded_mix_equals_the_literal_equations(n_domains, groups, height, width, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(groups * n_domains, 3, height, width, generator=generator)
    lam = torch.rand(len(images), n_domains, generator=generator)
    mu = other_domain_weights(torch.rand(len(images), n_domains, generator=generator))
    expected = literal_style_mix(images.double().numpy(), lam.numpy(), mu.numpy())
    np.testing.assert_allclose(mix_amplitudes(images, lam, mu), expected, atol=1e-5)
    assert np.abs(expected - images.numpy()).max() > 1e-3


def test_the_public_function_gives_dimaes_view():
    method, sources = make_method("dimae", overrides={"max_lambda": 0.7})
    expected = method.batch(sources, 0).views[1]
    method.prepare = lambda batch: None
    batch = method.batch(sources, 0)
    before = batch.views[0].clone()
    assert torch.equal(style_mix(batch.views[0], 3, batch.rand, max_lambda=0.7), expected)
    assert torch.equal(batch.views[0], before)
    for n_domains, max_lambda in ((1, 1), (4, 1), (3, 2)):
        with pytest.raises(UserError, match="style_mix needs"):
            style_mix(before, n_domains, batch.rand, max_lambda)


def test_mu_is_flat_dirichlet_over_the_other_domains():
    mu = other_domain_weights(torch.rand(4000, 4, generator=torch.Generator().manual_seed(0)))
    assert torch.allclose(mu.sum(dim=1), torch.ones(4000))
    assert all((mu[d::4, d] == 0).all() for d in range(4))
    assert stats.kstest(mu[0::4, 2], stats.beta(1, 2).cdf).pvalue > 0.01


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_flat_images_stay_finite(level):
    images = torch.cat([torch.full((1, 3, 8, 8), level), torch.rand(1, 3, 8, 8)])
    mixed = mix_amplitudes(images, torch.full((2, 2), 0.5), other_domain_weights(torch.zeros(2, 2)))
    np.testing.assert_allclose(
        mixed, literal_style_mix(images.double().numpy(), np.full((2, 2), 0.5), 1 - np.eye(2)), atol=1e-5
    )


def mixed(kind, n_domains=4, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape):
        return torch.rand(2 * n_domains, *shape, generator=generator)

    images, lam, mu = rand(3, 32, 32), rand(n_domains), other_domain_weights(rand(n_domains))
    return mix(kind, images, lam, mu, rand).numpy(), images.double().numpy(), lam.numpy(), mu.numpy()


def single_views(images, lam):
    """(domain, B, 3, H, W): Eq. 1's v_i. An image's own domain gives zeros."""
    return np.stack([literal_style_mix(images, lam, np.tile(row, (len(images), 1))) for row in np.eye(lam.shape[1])])


def test_mixup_mixes_pixels_with_the_style_mixs_weights():
    view, images, lam, mu = mixed("mixup")
    for position, x in enumerate(images):
        group = images[position - position % 4 :][:4]
        expected = sum(mu[position, i] * (lam[position, i] * group[i] + (1 - lam[position, i]) * x) for i in range(4))
        np.testing.assert_allclose(view[position], expected, atol=1e-6)
    assert np.array_equal(*mixed("none")[:2])


def test_style_transfer_is_one_view_of_another_domain():
    view, images, lam, mu = mixed("style-transfer")
    np.testing.assert_allclose(view, single_views(images, lam)[mu.argmax(axis=1), range(8)], atol=1e-5)


def test_stylecut_pastes_boxes_of_the_style_views():
    view, images, lam, mu = mixed("cp-stylecut", n_domains=3)
    origin = np.abs(single_views(images, lam) - view).max(axis=2) < 1e-5  # (domain, B, H, W)
    assert origin.any(axis=0).all()
    np.testing.assert_allclose(origin.mean(axis=(2, 3)).T, mu, atol=0.04)


def test_cutmix_pastes_a_square_of_the_donor():
    view, images, lam, mu = mixed("cutmix", n_domains=2)
    for position, x in enumerate(images):
        pasted = (view[position] == images[position ^ 1]).all(axis=0)
        assert (view[position] == x).all(axis=0)[~pasted].all()
        assert pasted.sum() == pasted.any(axis=0).sum() ** 2 == round(32 * (mu * lam)[position].sum() ** 0.5) ** 2
