"""What a run says about imported weights: what was taken, and where each fact about them comes from."""

from collections.abc import Collection

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from udg_bench.nn.decoder import StoredDecoder
from udg_bench.nn.encoder import Encoder
from udg_bench.weights.beside import few
from udg_bench.weights.metadata import Description

_POOLINGS = {"token": "class token"}
_TITLES = {"normalization": "normalisation", "image_size": "image size"}


def taken_note(taken: str, reason: str, left_aside: list[str]) -> str:
    if reason:
        taken += f" ({reason})"
    if left_aside:
        taken += f"; left aside: {few(left_aside)}"
    return taken


def fact_notes(encoder: Encoder, described: Description, stated: Collection[str]) -> list[str]:
    """`stated` holds the facts that the settings decide."""
    spec = encoder.spec
    facts = {"heads": str(encoder.heads)} if encoder.is_vit and encoder.heads else {}
    facts["pooling"] = _POOLINGS.get(spec.pooling, spec.pooling)
    facts["normalization"] = statistics_text(spec.mean, spec.std)
    facts["image_size"] = f"{spec.image_size} px"
    sources = described.sources | dict.fromkeys(stated, "from the settings")
    if "image_size" in stated and described.image_size not in (None, spec.image_size):
        sources["image_size"] += f"; their own is {described.image_size}"
    own = "the architecture's own"
    return [f"{_TITLES.get(fact, fact)}: {value} ({sources.get(fact, own)})" for fact, value in facts.items()]


def decoder_note(decoder: StoredDecoder) -> str:
    sizes = "{decoder_width} wide and {decoder_depth} deep, with {decoder_heads} heads".format(**decoder.sizes)
    target = "normalised patches" if decoder.normalize_patches else "plain pixels"
    return f"decoder: {sizes}, for {target} (from config.json, and checked against transformers' output)"


def statistics_text(mean: tuple[float, ...], std: tuple[float, ...]) -> str:
    if (mean, std) == (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD):
        return "ImageNet's mean and deviation"
    means, stds = ("/".join(f"{x:.4g}" for x in (xs if len(set(xs)) > 1 else xs[:1])) for xs in (mean, std))
    return f"mean {means} and deviation {stds}"
