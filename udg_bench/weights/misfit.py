"""Weights that do not fit their backbone: what they look like, and advice that leads somewhere."""

import re
from collections.abc import Mapping

import timm
from torch import Tensor

from udg_bench.errors import UserError
from udg_bench.nn.architectures import native_size
from udg_bench.nn.encoder import Encoder
from udg_bench.weights.layouts import RESNETS, is_stem
from udg_bench.weights.metadata import AS_A_MODULE
from udg_bench.weights.parts import Part

_VIT_SIZES = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1280: "huge", 1536: "giant"}


def misfit(source: str, stored: Mapping[str, Tensor], nearest: Part, template: Encoder, configured: bool) -> UserError:
    """`configured` says that the weights came with a configuration, so that --backbone cannot help."""
    spec = template.spec
    sized = not template.is_vit and "img_size" in spec.arguments and spec.image_size != native_size(spec.name)
    if sized and nearest.matched > len(nearest.misshapen) and not (nearest.missing or nearest.left_over):
        advice = (
            "Some of this model's tensors depend on the image size. Give the size that it was trained at, "
            f"usually with --set backbone.image_size={native_size(spec.name)}."
        )
    elif any(value.ndim == 4 for value in stored.values()) and not any(map(is_stem, stored.values())):
        advice = f"No layer of theirs takes the three channels of RGB, as none does in a model of one. {AS_A_MODULE}"
    elif nearest.matched > 10 * len(nearest.misshapen) and not (nearest.missing or nearest.left_over):
        advice = f"They are of a variant with other layers, such as a smaller stem. {AS_A_MODULE}"
    elif configured:
        advice = f"They are not the weights that their configuration describes. {AS_A_MODULE}"
    else:
        advice = (
            "If they are another timm model, or a plain ViT such as vit_w384_d12_h6_p14, name it with --backbone. "
            f"Otherwise their layers are not the usual ones. {AS_A_MODULE}"
        )
    where = "" if nearest.path == "." else f"in {nearest.path}, "
    return UserError(f"The weights {source} do not fit the backbone {spec.name}: {where}{nearest.faults()}. {advice}")


def resembled(stored: Mapping[str, Tensor]) -> list[str]:
    """The common ViTs or ResNet that have such tensors. Shapes do not settle an architecture, so it is only advice."""
    stem = next((value for value in stored.values() if is_stem(value)), None)
    names = "\n".join(stored)
    if stem is None:
        return []
    width, _, patch, _ = stem.shape
    if "cls_token" in names and width in _VIT_SIZES:
        vits = (f"vit_{_VIT_SIZES[width]}_patch{patch}_{ending}" for ending in ("224", "dinov2", "reg4_dinov2"))
        return list(filter(timm.is_model, vits))
    depths = tuple(
        len(set(re.findall(rf"(?:layer{stage}|\b{stage + 3})\.(\d+)\.conv1", names))) for stage in range(1, 5)
    )
    resnet = RESNETS.get((depths, "bottleneck" if ".conv3." in names else "basic"))
    return [resnet] if resnet else []
