"""Encoders with random weights."""

import torch
from torch import nn

from udg_bench.errors import UserError, describe
from udg_bench.nn.decoder import xavier_init
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.positions import sincos


def random_encoder(spec: EncoderSpec, seed: int) -> Encoder:
    """The seed alone fixes the weights. A ViT starts as MAE's does; a ResNet as timm's."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        try:
            encoder = Encoder(spec)
        except (AssertionError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"Cannot build the backbone {spec.name} with these settings: {describe(error)}") from None
        if encoder.is_vit:
            _check_vit(encoder)
            vit = encoder.backbone
            vit.blocks.apply(xavier_init)
            nn.init.xavier_uniform_(vit.patch_embed.proj.weight.view(encoder.width, -1))
            if vit.pos_embed is not None:
                vit.pos_embed.zero_()
                vit.pos_embed[0, -(encoder.grid**2) :] = sincos(encoder.grid, encoder.width)
    return encoder


def _check_vit(encoder: Encoder) -> None:
    size, patch = encoder.image_size, encoder.patch_size
    if size % patch:
        raise UserError(
            f"The image size {size} is not a multiple of {encoder.spec.name}'s patch size {patch}. "
            f"Add --set backbone.image_size={-(-size // patch) * patch}."
        )
