"""The encoder: a backbone with its normalization and pooling. Methods train it, and evaluators score it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import timm
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from timm.layers import PatchEmbed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.data.images import as_rgb, resize
from udg_bench.errors import UserError, describe
from udg_bench.hashing import digest
from udg_bench.nn.backbones import TRANSFORMERS, TransformersBackbone
from udg_bench.nn.conv_stem import ARCHITECTURE, conv_stem_vit
from udg_bench.nn.information import mlp
from udg_bench.nn.patches import interpolate, patchify, rows_of, zero_masked_patches

# An encoder is saved in the lowest format version that supports it.
ENCODER_VERSION, _PROJECTED_VERSION, _TRANSFORMERS_VERSION = 1, 2, 3
_SPEC_KEY, _SEEN_KEY, _HEAD_KEY = "udg_bench", "udg_bench_seen", "udg_bench_head"  # in a safetensors file's metadata


@dataclass(frozen=True)
class EncoderSpec:
    """Everything but the weights that determines an encoder's features. The field names are part of cache keys."""

    name: str  # the backbone's name in tables
    architecture: str  # a timm model name, unless `has_conv_stem` or `is_transformers`
    arguments: dict[str, Any]  # keyword arguments of timm.create_model
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    norm_eps: float | None = None  # a ViT's LayerNorm epsilon, if not timm's default

    @property
    def pooling(self) -> str:
        """Return `mean`, `token`, `attention`, or another of timm's `global_pool` values."""
        pooling = str(self.arguments.get("global_pool", "avg"))
        return {"avg": "mean", "map": "attention"}.get(pooling, pooling)

    @property
    def has_conv_stem(self) -> bool:
        return self.architecture == ARCHITECTURE

    @property
    def is_transformers(self) -> bool:
        return self.architecture == TRANSFORMERS

    @property
    def format_version(self) -> int:
        if self.is_transformers:
            return _TRANSFORMERS_VERSION
        return _PROJECTED_VERSION if isinstance(self, ProjectedSpec) else ENCODER_VERSION

    @staticmethod
    def from_json(table: dict[str, Any]) -> "EncoderSpec":
        kind = ProjectedSpec if "output_width" in table else EncoderSpec
        return kind(**{**table, "mean": tuple(table["mean"]), "std": tuple(table["std"])})


@dataclass(frozen=True, kw_only=True)
class ProjectedSpec(EncoderSpec):
    """The spec of an encoder that ends in a two-layer projection head."""

    hidden_width: int
    output_width: int


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, and restore each submodule's mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    model.train().eval()  # models such as LeViT cache values in eval mode until `train` is called
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def _create_backbone(spec: EncoderSpec) -> Any:
    if spec.is_transformers:
        return TransformersBackbone(**spec.arguments)
    arguments = dict(spec.arguments)
    if spec.norm_eps is not None:
        arguments["norm_layer"] = partial(nn.LayerNorm, eps=spec.norm_eps)
    create: Any = conv_stem_vit if spec.has_conv_stem else partial(timm.create_model, spec.architecture)
    backbone = create(num_classes=0, **arguments)
    backbone.pretrained_cfg = backbone.pretrained_cfg | {"mean": spec.mean, "std": spec.std}
    return backbone


class Encoder(nn.Module):
    """Maps images (B, 3, image_size, image_size) in [0, 1] to features (B, width).

    For a timm backbone, `timm.create_model(spec.architecture, num_classes=0, **spec.arguments)` loads `weights()`.
    It gives the same features of images normalized by `spec.mean` and `spec.std`, unless `spec.norm_eps` is set.
    """

    mean: Tensor
    std: Tensor
    seen: str | None = None  # the serialized list of pretraining images, if known; not part of the identity
    stored_decoder: Any = None  # the `StoredDecoder` of the initial weights, which is never saved

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        backbone = _create_backbone(spec)
        self.backbone = backbone
        self.width: int = backbone.head_hidden_size  # includes layers after the pooling, as in MobileNet
        self.image_size = spec.image_size
        self.register_buffer("mean", torch.tensor(spec.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(1, 3, 1, 1), persistent=False)
        if isinstance(spec, ProjectedSpec):
            self.end_with(mlp(self.width, spec.hidden_width, spec.output_width))

    def end_with(self, head: nn.Sequential) -> None:
        """Append an `mlp` projection head. It is attached to the backbone, so that `weights()` includes it."""
        self.backbone.scored_projection = head
        self.width, hidden = cast(nn.Linear, head[-1]).weight.shape
        self.spec = ProjectedSpec(**{**vars(self.spec), "hidden_width": hidden, "output_width": self.width})

    @property
    def is_vit(self) -> bool:
        """True for a plain ViT, with or without our convolutional stem. False for Swin and timm's hybrids."""
        return isinstance(self.backbone, VisionTransformer) and isinstance(self.backbone.patch_embed, PatchEmbed)

    @property
    def patch_size(self) -> int:
        return int(self.backbone.patch_embed.patch_size[0])

    @property
    def heads(self) -> int:
        """The number of attention heads of a ViT, or 0 if its blocks do not expose it."""
        layers = self.backbone.blocks[0].modules()
        return next((int(layer.num_heads) for layer in layers if hasattr(layer, "num_heads")), 0)

    @property
    def grid(self) -> int:
        """The number of patches along one side."""
        return self.image_size // self.patch_size

    def normalize(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        """Compute features. Other square sizes work too: for a ViT, any multiple of the patch size."""
        features = self.pooled(images)
        return self.backbone.scored_projection(features) if isinstance(self.spec, ProjectedSpec) else features

    def pooled(self, images: Tensor) -> Tensor:
        """Compute the backbone's features, before any projection head."""
        backbone, images = self.backbone, self.normalize(images)
        is_native_size = images.shape[2:] == (self.image_size, self.image_size)
        if not is_native_size and not self.is_vit and "img_size" in self.spec.arguments:
            raise UserError(
                f"{self.spec.name} is built for one image size, {self.image_size}, and cannot take views of "
                f"{images.shape[2]} x {images.shape[3]}. Choose a plain ViT or a convolutional network."
            )
        # Convolutions are faster in channels-last, but a CPU's BatchNorm then gives less exact float32 gradients.
        if not self.is_vit and (not self.training or torch.is_autocast_enabled(images.device.type)):
            images = images.contiguous(memory_format=torch.channels_last)
        if is_native_size or not self.is_vit:
            features: Tensor = backbone(images)
            return features
        prefix, positions = self._prefix_and_positions(images)
        tokens = backbone.patch_embed.norm(backbone.patch_embed.proj(images).flatten(2).mT) + positions
        tokens = backbone.norm_pre(torch.cat([prefix.expand(len(images), -1, -1), tokens], dim=1))
        pooled: Tensor = backbone.forward_head(backbone.norm(backbone.blocks(tokens)))
        return pooled

    def embed(self, images: Tensor | Image.Image | Sequence[Image.Image]) -> Tensor:
        """Compute features (B, width) as evaluators do: in float32, in eval mode and without gradients.

        `images` is a float or uint8 tensor, or one or more PIL images of any size and mode.
        """
        if not isinstance(images, Tensor):
            images = _pil_to_tensor([images] if isinstance(images, Image.Image) else images, self.image_size)
        if images.ndim != 4 or tuple(images.shape[1:]) != (3, self.image_size, self.image_size):
            raise UserError(f"Images must be (B, 3, {self.image_size}, {self.image_size}), not {tuple(images.shape)}.")
        images = images.to(self.mean.device)
        if images.dtype == torch.uint8:
            images = images / 255
        elif len(images) and (images.min() < -0.25 or images.max() > 1.25):  # bicubic resizing overshoots a little
            raise UserError("Images must be uint8, or floats in [0, 1]; the encoder normalizes them itself.")
        with evaluating(self), torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            features: Tensor = self(images.float())
        return features

    def patches(self, images: Tensor, chosen: Tensor) -> Tensor:
        """Return the normalized pixels (B, M, 3 * patch * patch) of the patches with indices `chosen` (B, M)."""
        patches: Tensor = rows_of(patchify(images, self.patch_size), chosen).unflatten(2, (3, -1))
        return patches.sub_(self.mean.view(3, 1)).div_(self.std.view(3, 1)).flatten(2)

    def _prefix_and_positions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return a ViT's class and register tokens, and its position embeddings at these images' size."""
        height, side = images.shape[2:]
        if height != side or side % self.patch_size:
            raise UserError(
                f"{self.spec.name} takes square images whose side is a multiple of its patch size "
                f"{self.patch_size}, not {height} x {side}."
            )
        vit, grid = self.backbone, (self.grid, self.grid) if self.backbone.dynamic_img_size else (self.grid**2,)
        # On all-zero patches, timm returns just the prefix tokens and positions, however the model stores them.
        prefix, positions = vit._pos_embed(images.new_zeros(1, *grid, self.width))[0].tensor_split(
            [vit.num_prefix_tokens]
        )
        return prefix, positions if side == self.image_size else interpolate(positions, side // self.patch_size)

    def embed_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """Embed the patches with indices `visible` (B, V) as the first block's input (B, prefix + V, width)."""
        vit, (prefix, positions) = self.backbone, self._prefix_and_positions(images)
        project = vit.patch_embed.proj
        if self.spec.has_conv_stem:  # its filters overlap neighboring patches, so masked ones are zeroed first
            zeroed = zero_masked_patches(self.normalize(images), visible, self.patch_size)
            tokens = rows_of(project(zeroed).flatten(2).mT, visible)
        else:
            tokens = F.linear(self.patches(images, visible), project.weight.flatten(1), project.bias)
        tokens = vit.patch_embed.norm(tokens)
        tokens = torch.cat([prefix.expand(len(images), -1, -1), tokens + F.embedding(visible, positions)], dim=1)
        embedded: Tensor = vit.norm_pre(tokens)
        return embedded

    def final_norm(self, tokens: Tensor) -> Tensor:
        normed: Tensor = self.backbone.fc_norm(self.backbone.norm(tokens))  # one of the two is the identity
        return normed

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """Encode only the patches with indices `visible` (B, V) into tokens (B, prefix + V, width)."""
        return self.final_norm(self.backbone.blocks(self.embed_visible(images, visible)))

    def weights(self) -> dict[str, Tensor]:
        """Return the backbone's state dict on the CPU."""
        return {name: tensor.cpu().contiguous() for name, tensor in self.backbone.state_dict().items()}

    def sha256(self) -> str:
        """Return the SHA-256 of the weights."""
        hasher = hashlib.sha256()
        for name, tensor in sorted(self.weights().items()):
            hasher.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
            hasher.update(tensor.numpy().tobytes())
        return hasher.hexdigest()

    def identity(self) -> str:
        """Return a digest of the weights and the spec, which together determine the features."""
        return digest([self.sha256(), self.spec])

    def save(self, path: Path, head: dict[str, Tensor] | None = None, facts: dict[str, str] | None = None) -> None:
        """Write a safetensors file. A classifier adds the tensors of its `head`, and its `facts` to the metadata."""
        metadata = {_SPEC_KEY: json.dumps({"schema_version": self.spec.format_version, **asdict(self.spec)})}
        if head:
            metadata |= {_HEAD_KEY: json.dumps(sorted(head)), **(facts or {})}
        if self.seen is not None:
            metadata[_SEEN_KEY] = self.seen
        # safetensors refuses tensors that share memory, as those of CoaT's shared layers do.
        content = save(
            {name: value.clone() for name, value in (self.weights() | (head or {})).items()}, metadata=metadata
        )
        # It also orders the metadata at random. Rewrite the header so that the file is reproducible.
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.dumps(json.loads(content[8:end]) | {"__metadata__": metadata}).encode()
        header += b" " * (-len(header) % 8)
        path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])

    @staticmethod
    def load(path: Path) -> "Encoder":
        spec = saved_spec(path)
        if spec is None:
            raise UserError(f"{path} was not saved by udg-bench. Score other weights with `run --init`.")
        with torch.random.fork_rng(devices=[]):
            encoder = Encoder(spec)
        with safe_open(path, "pt") as file:
            head = json.loads(file.metadata().get(_HEAD_KEY, "[]"))
            tensors = {name: file.get_tensor(name) for name in list(file.keys()) if name not in head}
        if spec.is_transformers and tensors.keys() != encoder.backbone.state_dict().keys():
            tensors = encoder.backbone.rename_keys(tensors)
        encoder.backbone.load_state_dict(tensors)
        encoder.seen = saved_seen(path)
        return encoder.eval()


def _pil_to_tensor(images: Sequence[Image.Image], size: int) -> Tensor:
    """Convert PIL images to uint8 (B, 3, size, size), the way image files are decoded."""
    if not isinstance(images, Sequence) or not all(isinstance(image, Image.Image) for image in images):
        raise UserError(
            f"Images must be a tensor, a PIL image or a list of PIL images, not this {type(images).__name__}."
        )
    pixels = np.empty((len(images), 3, size, size), np.uint8)
    for row, image in zip(pixels, images, strict=True):
        row[:] = resize(as_rgb(image), size)
    return torch.from_numpy(pixels)


def saved_seen(path: Path) -> str | None:
    """Read `Encoder.seen` from a safetensors file."""
    with safe_open(path, "pt") as file:
        seen: str | None = (file.metadata() or {}).get(_SEEN_KEY)
    return seen


def saved_spec(path: Path) -> EncoderSpec | None:
    """Read the spec from a safetensors file, or return None if `Encoder.save` did not write the file."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(_SPEC_KEY)
        if text is None:
            return None
        table = json.loads(text)
        version = table.pop("schema_version")
        if version not in (ENCODER_VERSION, _PROJECTED_VERSION, _TRANSFORMERS_VERSION):
            raise UserError(f"{path} is an encoder of format version {version}. Upgrade udg-bench to read it.")
        return EncoderSpec.from_json(table)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or cannot be read: {describe(error)}") from None
