"""Style augmentations on Fourier amplitudes: DiMAE's style mix and its ablations, and BSS's swap.

Batches are ordered as `Batch` orders them: consecutive groups with one image per domain.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.errors import UserError

Mix = Literal["cp-stylemix", "cp-stylecut", "style-transfer", "mixup", "cutmix", "none"]
Rand = Callable[..., Tensor]  # rand(*shape) returns uniform noise (B, *shape)
_TINY = 1e-18  # its square is still a normal float32


def style_mix(images: Tensor, n_domains: int, rand: Rand, max_lambda: float = 1.0) -> Tensor:
    """Return the images with the styles of the other source domains mixed in (DiMAE's CP-StyleMix).

    In a method's `prepare`: `style_mix(batch.views[0], self.run.n_domains, batch.rand)`.

    Args:
        images: Floats (B, 3, H, W) in [0, 1], where image `i` is from domain `i % n_domains`.
        n_domains: The number of source domains.
        rand: The source of randomness. `rand(k)` returns uniform noise (B, k).
        max_lambda: The mixing strength is uniform in [0, max_lambda]. 0 leaves the images unchanged.
    """
    if n_domains < 2 or len(images) % n_domains:
        raise UserError(
            "style_mix needs at least 2 domains, with equally many images of each. "
            f"It got {len(images)} images and n_domains={n_domains}."
        )
    if not 0 <= max_lambda <= 1:
        raise UserError(f"style_mix needs max_lambda between 0 and 1, not {max_lambda}.")
    return mix_amplitudes(images, max_lambda * rand(n_domains), other_domain_weights(rand(n_domains)))


def other_domain_weights(noise: Tensor) -> Tensor:
    """Turn uniform noise (B, n_domains) into Eq. 2's mu: flat Dirichlet, and 0 for an image's own domain."""
    n_domains = noise.shape[1]
    others = 1 - torch.eye(n_domains, device=noise.device).repeat(len(noise) // n_domains, 1)
    exponential = (-torch.log1p(-noise)).clamp(min=1e-12) * others
    return exponential / exponential.sum(dim=1, keepdim=True)


def mix_amplitudes(images: Tensor, lam: Tensor, mu: Tensor) -> Tensor:
    """Mix into each image the Fourier amplitudes of the other images in its group (DiMAE's Eqs. 1 and 2).

    `lam` and `mu` are (B, n_domains). Every view v_i of Eq. 1 has the phase of x, and the inverse
    transform is linear, so Eq. 2's sum of views is one inverse transform of the amplitude

        (1 - sum_i mu_i lam_i) A(x) + sum_i mu_i lam_i A(aux_i).
    """
    n_domains = lam.shape[1]
    spectrum, amplitude = _spectrum(images)
    weights = (mu * lam).view(-1, n_domains, n_domains)  # (groups, image, donor)
    weights = weights + torch.diag_embed(1 - weights.sum(dim=2))
    mixed = (weights @ amplitude.reshape(len(weights), n_domains, -1)).view_as(amplitude)
    return _with_amplitude(spectrum, amplitude, mixed, images.shape[-2:])


def swap_low_frequencies(images: Tensor, donor: Tensor, area: float) -> Tensor:
    """Give all images the amplitudes of `donor` (3, S, S) in the central square that covers `area` of the spectrum."""
    side, (spectrum, amplitude) = images.shape[-1], _spectrum(images)
    index = torch.arange(side, device=images.device)
    near = torch.minimum(index, side - index) <= side * area**0.5 / 2
    low = near[:, None] & near[: amplitude.shape[-1]]
    swapped = torch.where(low, torch.fft.rfft2(donor).abs(), amplitude)
    return _with_amplitude(spectrum, amplitude, swapped, images.shape[-2:])


def _spectrum(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the transform and its amplitude. A tiny real part defines the phase where the amplitude is zero."""
    spectrum = torch.fft.rfft2(images)
    real, imaginary = torch.view_as_real(spectrum).unbind(dim=-1)
    return spectrum, real.add_(_TINY).square().addcmul_(imaginary, imaginary).sqrt_().clamp_(min=_TINY)


def _with_amplitude(spectrum: Tensor, amplitude: Tensor, new: Tensor, size: torch.Size) -> Tensor:
    view: Tensor = torch.fft.irfft2(spectrum.mul_(new.div_(amplitude)), s=size)
    return view.clamp_(0, 1)


def mix(kind: Mix, images: Tensor, lam: Tensor, mu: Tensor, rand: Rand) -> Tensor:
    """Apply CP-StyleMix or one of the alternatives in DiMAE's Tables 5 and 6.

    The paper does not define the alternatives' weights, so all of them use CP-StyleMix's lambda and mu.
    """
    n_domains = lam.shape[1]
    if kind == "none":
        return images
    if kind == "cp-stylemix":
        return mix_amplitudes(images, lam, mu)
    if kind == "mixup":
        weights = mu * lam
        mixed = images * (1 - weights.sum(dim=1)).view(-1, 1, 1, 1)
        for i in range(n_domains):
            mixed += weights[:, i].view(-1, 1, 1, 1) * _donors(images, i, n_domains)
        return mixed
    if kind == "cutmix":  # a box of each donor, whose area is its Mixup weight
        for i, donor in enumerate([_donors(images, i, n_domains) for i in range(n_domains)]):
            images = torch.where(_box(mu[:, i] * lam[:, i], rand(2), images.shape[-1]), donor, images)
        return images
    # The domain with the largest mu is a uniform choice among the other domains.
    ranked = mu.argsort(dim=1, descending=True)
    view = mix_amplitudes(images, lam, F.one_hot(ranked[:, 0], n_domains).float())  # Eq. 1 alone
    if kind == "cp-stylecut":  # Eq. 2 by CutMix: a box of each further view, of area mu
        for domain in ranked[:, 1:-1].T:
            box = _box(mu.take_along_dim(domain[:, None], dim=1)[:, 0], rand(2), images.shape[-1])
            view = torch.where(box, mix_amplitudes(images, lam, F.one_hot(domain, n_domains).float()), view)
    return view


def _donors(images: Tensor, domain: int, n_domains: int) -> Tensor:
    """Replace each image with the image of `domain` in its group."""
    return images[domain::n_domains].repeat_interleave(n_domains, dim=0)


def _box(area: Tensor, position: Tensor, side: int) -> Tensor:
    """Return masks (B, 1, side, side) of squares that cover the fraction `area` (B,) of the image."""
    length = (side * area.sqrt()).round()[:, None, None]
    start = (position[..., None] * (side - length + 1)).floor()
    offset = torch.arange(side, device=area.device) - start  # (B, 2, side)
    rows, columns = ((offset >= 0) & (offset < length)).unbind(dim=1)
    return (rows[:, :, None] & columns[:, None, :])[:, None]
