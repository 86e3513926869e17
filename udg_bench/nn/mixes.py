"""The ways of mixing other domains into an image that DiMAE's Tables 5 and 6 compare.

All take images (B, 3, H, W) in consecutive groups of one image per domain, and lambda and mu
(B, n_domains) as `style_mix` does. The paper names the alternatives to CP-StyleMix without
defining their weights; here they all use its lambda and mu.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from udg_bench.nn.stylemix import style_mix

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
