"""The pairs of views that several methods share."""

from dataclasses import replace

from udg_bench.data.augment import View


def _scaled(strengths: tuple[float, float, float, float], colour: float) -> tuple[float, float, float, float]:
    brightness, contrast, saturation, hue = (colour * strength for strength in strengths)
    return brightness, contrast, saturation, hue


def moco_views(min_crop: float, colour: float) -> list[View]:
    """MoCo v2's. `colour` scales the jitter; at 2 these are SimCLR's."""
    strength = _scaled((0.4, 0.4, 0.4, 0.1), colour)
    return 2 * [View(min_crop=min_crop, jitter=0.8, jitter_strength=strength, grey=0.2, blur=0.5)]


def byol_views(min_crop: float, colour: float) -> list[View]:
    """BYOL's unequal pair, which MoCo v3 adopted."""
    shared = View(min_crop=min_crop, jitter=0.8, jitter_strength=_scaled((0.4, 0.4, 0.2, 0.1), colour), grey=0.2)
    return [replace(shared, blur=1.0), replace(shared, blur=0.1, solarize=0.2)]
