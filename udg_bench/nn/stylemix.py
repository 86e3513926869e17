"""DiMAE's content-preserved style mix (Eqs. 1 and 2 of the paper)."""

import torch
from torch import Tensor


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
    spectrum = torch.fft.rfft2(images)
    amplitude = spectrum.abs()
    weights = (mu * lam).view(-1, n_domains, n_domains)  # (groups, image, donor)
    weights = weights + torch.diag_embed(1 - weights.sum(dim=2))
    mixed = (weights @ amplitude.reshape(len(weights), n_domains, -1)).view_as(amplitude)
    # Where the amplitude is zero, as in a flat image, the phase counts as zero.
    present = amplitude > 1e-20
    phase = torch.where(present, spectrum, 1) * torch.where(present, amplitude, 1).reciprocal()
    view: Tensor = torch.fft.irfft2(mixed * phase, s=images.shape[-2:])
    return view.clamp_(0, 1)
