"""Augmentation pairs shared by several methods."""

from dataclasses import replace

from udg_bench.data.augment import View


def _scaled(strengths: tuple[float, float, float, float], colour: float) -> tuple[float, float, float, float]:
    brightness, contrast, saturation, hue = (colour * strength for strength in strengths)
    return brightness, contrast, saturation, hue


def moco_views(min_crop: float, colour: float) -> list[View]:
    """Return MoCo v2's two augmentations. `colour` scales the jitter; 2 gives SimCLR's."""
    strength = _scaled((0.4, 0.4, 0.4, 0.1), colour)
    return 2 * [View(min_crop=min_crop, jitter=0.8, jitter_strength=strength, grey=0.2, blur=0.5)]


def byol_views(min_crop: float, colour: float) -> list[View]:
    """Return BYOL's asymmetric augmentations, which MoCo v3 also uses."""
    shared = View(min_crop=min_crop, jitter=0.8, jitter_strength=_scaled((0.4, 0.4, 0.2, 0.1), colour), grey=0.2)
    return [replace(shared, blur=1.0), replace(shared, blur=0.1, solarize=0.2)]
