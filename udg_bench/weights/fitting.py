"""A described timm backbone, and the tensors of a checkpoint in it."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from udg_bench.config.settings import MAX_IMAGE_SIZE, Backbone
from udg_bench.errors import UserError
from udg_bench.nn.architectures import check_name, is_plain_vit, native_size, own_pooling, specify
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.scratch import build, random_encoder
from udg_bench.weights.metadata import Description
from udg_bench.weights.parts import Part, find_parts


def at_own_size(settings: Backbone, described: Description, sized: bool) -> Backbone:
    """`sized` says that the settings' size stands. While the weights' is unknown, the architecture's stands in."""
    if sized:
        return settings
    size = described.image_size or native_size(described.name)
    if size > MAX_IMAGE_SIZE:
        raise UserError(
            f"These weights are for images of {size} pixels, past the limit of {MAX_IMAGE_SIZE}. "
            "Give a size with --set backbone.image_size=N."
        )
    return replace(settings, image_size=size)


def parts_of(stored: Mapping[str, Tensor], described: Description, settings: Backbone) -> tuple[list[Part], Encoder]:
    """The parts, those that fit best first; and the backbone's layers, without memory for their weights."""
    with torch.device("meta"):
        template = build(_specify(described, settings, fc_norm=False))
    return find_parts(stored, template), template


def filled(part: Part, described: Description, settings: Backbone) -> Encoder:
    encoder = random_encoder(_specify(described, settings, part.fc_norm), seed=0)
    counters = {name: value for name, value in encoder.weights().items() if name.endswith("num_batches_tracked")}
    encoder.backbone.load_state_dict(counters | part.tensors)
    return encoder


def _specify(described: Description, settings: Backbone, fc_norm: bool) -> EncoderSpec:
    name, arguments = described.name, described.arguments
    check_name(name)
    if is_plain_vit(name):
        pooling = arguments.get("global_pool") or ("avg" if fc_norm else own_pooling(name))
        if pooling not in ("avg", "token", "map", "max", "avgmax"):
            raise UserError(f"{name} pools by {pooling!r}, which gives no single feature vector for an image.")
        arguments = arguments | {"global_pool": pooling, "fc_norm": fc_norm}
    return specify(name, settings, arguments, described.mean, described.std, described.norm_eps)
