import torch
from torch import nn

from udg_bench.errors import UserError, describe
from udg_bench.nn.architectures import is_plain_vit, is_resnet, native_size
from udg_bench.nn.decoder import xavier_init
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.patches import sincos

# timm has no exception of its own for arguments or images that a model cannot take.
_TIMM_ERRORS = (AssertionError, TypeError, ValueError, RuntimeError, ZeroDivisionError, IndexError)


def random_encoder(spec: EncoderSpec, seed: int) -> Encoder:
    """Build an encoder with seeded random weights: MAE's initialization for a plain ViT, otherwise timm's."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        encoder = build_encoder(spec)
        if encoder.is_vit:
            vit = encoder.backbone
            vit.blocks.apply(xavier_init)
            if not spec.has_conv_stem:
                nn.init.xavier_uniform_(vit.patch_embed.proj.weight.view(encoder.width, -1))
            if vit.pos_embed is not None:
                vit.pos_embed.zero_()
                vit.pos_embed[0, -(encoder.grid**2) :] = sincos(encoder.grid, encoder.width)
        elif spec.arguments or not is_resnet(spec.architecture):  # a ResNet takes every size
            _check_forward(encoder)
    return encoder


def build_encoder(spec: EncoderSpec) -> Encoder:
    """Build an encoder, turning timm's errors into a `UserError`."""
    try:
        encoder = Encoder(spec)
    except _TIMM_ERRORS as error:
        if is_plain_vit(spec.name) or spec.image_size == native_size(spec.name):
            raise UserError(f"Cannot build the backbone {spec.name} with these settings: {describe(error)}") from None
        raise _image_size_error(spec, error) from None
    patch = encoder.patch_size if encoder.is_vit else 1
    if spec.image_size % patch:
        raise UserError(
            f"The image size {spec.image_size} is not a multiple of {spec.name}'s patch size {patch}. "
            f"Add --set backbone.image_size={-(-spec.image_size // patch) * patch}."
        )
    return encoder


def _check_forward(encoder: Encoder) -> None:
    """Run a forward pass, the only way to learn whether a model accepts the image size."""
    spec = encoder.spec
    try:
        features = encoder.embed(torch.zeros(1, 3, spec.image_size, spec.image_size))
    except _TIMM_ERRORS as error:
        raise _image_size_error(spec, error) from None
    if features.shape != (1, encoder.width):
        raise UserError(
            f"The backbone {spec.name} gives {tuple(features.shape[1:])} for an image, not {encoder.width} features."
        )
    encoder.train()  # clears what timm cached in eval mode


def _image_size_error(spec: EncoderSpec, error: Exception) -> UserError:
    return UserError(
        f"The backbone {spec.name} cannot take images of {spec.image_size} pixels ({describe(error)}). "
        f"It was made for {native_size(spec.name)}: add --set backbone.image_size={native_size(spec.name)}."
    )
