"""The ways of mixing other domains into an image that DiMAE's Tables 5 and 6 compare.

All take images (B, 3, H, W) in consecutive groups of one image per domain, and lambda and mu
(B, n_domains) as `style_mix` does. The paper names the alternatives to CP-StyleMix without
defining their weights; here they all use its lambda and mu.

Changing an image's style through its Fourier amplitude: DiMAE's mix (Eqs. 1 and 2), and BSS's swap.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

_TINY = 1e-18  # its square is still a normal float32


def other_domain_weights(noise: Tensor) -> Tensor:
    """Eq. 2's mu from uniform noise (B, n_domains): flat Dirichlet, and 0 for an image's own domain."""
    n_domains = noise.shape[1]
    others = 1 - torch.eye(n_domains, device=noise.device).repeat(len(noise) // n_domains, 1)
    exponential = (-torch.log1p(-noise)).clamp(min=1e-12) * others
    return exponential / exponential.sum(dim=1, keepdim=True)


def style_mix(images: Tensor, lam: Tensor, mu: Tensor) -> Tensor:
    """Mix into each image the Fourier amplitudes of its group's images from the other domains.

    `images` is (B, 3, H, W) float32, in consecutive groups of one image per domain. `lam` and `mu`
    are (B, n_domains). Every view v_i of Eq. 1 has the phase of x, and the inverse transform is
    linear, so Eq. 2's sum of views is one inverse transform of the amplitude

        (1 - sum_i mu_i lam_i) A(x) + sum_i mu_i lam_i A(aux_i).
    """
    n_domains = lam.shape[1]
    spectrum, amplitude = _spectrum(images)
    weights = (mu * lam).view(-1, n_domains, n_domains)  # (groups, image, donor)
    weights = weights + torch.diag_embed(1 - weights.sum(dim=2))
    mixed = (weights @ amplitude.reshape(len(weights), n_domains, -1)).view_as(amplitude)
    return _with_amplitude(spectrum, amplitude, mixed, images.shape[-2:])


def swap_low_frequencies(images: Tensor, donor: Tensor, area: float) -> Tensor:
    """Give all images the amplitudes of `donor` (3, S, S), in the central square that is `area` of the spectrum."""
    side, (spectrum, amplitude) = images.shape[-1], _spectrum(images)
    index = torch.arange(side, device=images.device)
    near = torch.minimum(index, side - index) <= side * area**0.5 / 2
    low = near[:, None] & near[: amplitude.shape[-1]]
    swapped = torch.where(low, torch.fft.rfft2(donor).abs(), amplitude)
    return _with_amplitude(spectrum, amplitude, swapped, images.shape[-2:])


def _spectrum(images: Tensor) -> tuple[Tensor, Tensor]:
    """The transform and its amplitude. Where that is zero, as in a flat image, a tiny real part fixes the phase."""
    spectrum = torch.fft.rfft2(images)
    real, imaginary = torch.view_as_real(spectrum).unbind(dim=-1)
    return spectrum, real.add_(_TINY).square().addcmul_(imaginary, imaginary).sqrt_().clamp_(min=_TINY)


def _with_amplitude(spectrum: Tensor, amplitude: Tensor, new: Tensor, size: torch.Size) -> Tensor:
    view: Tensor = torch.fft.irfft2(spectrum.mul_(new.div_(amplitude)), s=size)
    return view.clamp_(0, 1)


Mix = Literal["cp-stylemix", "cp-stylecut", "style-transfer", "mixup", "cutmix", "none"]
Rand = Callable[..., Tensor]  # rand(*shape) is (B, *shape), uniform


def mix(kind: Mix, images: Tensor, lam: Tensor, mu: Tensor, rand: Rand) -> Tensor:
    n_domains = lam.shape[1]
    if kind == "none":
        return images
    if kind == "cp-stylemix":
        return style_mix(images, lam, mu)
    if kind == "mixup":
        shares = mu * lam
        mixed = images * (1 - shares.sum(dim=1)).view(-1, 1, 1, 1)
        for i in range(n_domains):
            mixed += shares[:, i].view(-1, 1, 1, 1) * _donors(images, i, n_domains)
        return mixed
    if kind == "cutmix":  # a box of each donor, as large as its share in Mixup
        for i, donor in enumerate([_donors(images, i, n_domains) for i in range(n_domains)]):
            images = torch.where(_box(mu[:, i] * lam[:, i], rand(2), images.shape[-1]), donor, images)
        return images
    # The domain with the largest mu is a uniform choice among the other domains.
    ranked = mu.argsort(dim=1, descending=True)
    view = style_mix(images, lam, F.one_hot(ranked[:, 0], n_domains).float())  # Eq. 1 alone
    if kind == "cp-stylecut":  # Eq. 2 by CutMix: a box of each further view, of area mu
        for domain in ranked[:, 1:-1].T:
            box = _box(mu.take_along_dim(domain[:, None], dim=1)[:, 0], rand(2), images.shape[-1])
            view = torch.where(box, style_mix(images, lam, F.one_hot(domain, n_domains).float()), view)
    return view


def _donors(images: Tensor, domain: int, n_domains: int) -> Tensor:
    """For each image, its group's image from one domain."""
    return images[domain::n_domains].repeat_interleave(n_domains, dim=0)


def _box(area: Tensor, place: Tensor, side: int) -> Tensor:
    """(B, 1, side, side) masks of squares that cover the share `area` (B,), anywhere inside the image."""
    length = (side * area.sqrt()).round()[:, None, None]
    offset = torch.arange(side, device=area.device) - (place[..., None] * (side - length + 1)).floor()  # (B, 2, side)
    rows, columns = ((offset >= 0) & (offset < length)).unbind(dim=1)
    return (rows[:, :, None] & columns[:, None, :])[:, None]
