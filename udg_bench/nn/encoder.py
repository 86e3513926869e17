"""The encoder: a timm backbone with its normalisation and pooling. It is what gets scored."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from udg_bench.errors import UserError, describe
from udg_bench.hashing import digest

ENCODER_VERSION = 1


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed, beside the weights, to compute the same features again."""

    name: str  # what tables call the backbone
    architecture: str  # timm's name for it
    arguments: dict[str, Any]  # for timm.create_model
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    norm_eps: float | None = None  # of a ViT's LayerNorms, where it is not timm's

    @property
    def pooling(self) -> str:
        return "token" if self.arguments.get("global_pool") == "token" else "mean"

    @staticmethod
    def from_json(table: dict[str, Any]) -> "EncoderSpec":
        return EncoderSpec(**{**table, "mean": tuple(table["mean"]), "std": tuple(table["std"])})


class Encoder(nn.Module):
    """Maps images (B, 3, image_size, image_size) in [0, 1] to features (B, width)."""

    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        arguments = dict(spec.arguments)
        if spec.norm_eps is not None:
            arguments["norm_layer"] = partial(nn.LayerNorm, eps=spec.norm_eps)
        backbone: Any = timm.create_model(spec.architecture, num_classes=0, **arguments)
        self.backbone = backbone
        self.width: int = backbone.num_features
        self.image_size = spec.image_size
        self.register_buffer("mean", torch.tensor(spec.mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(1, 3, 1, 1), persistent=False)

    @property
    def is_vit(self) -> bool:
        return isinstance(self.backbone, VisionTransformer)

    @property
    def patch_size(self) -> int:
        return int(self.backbone.patch_embed.patch_size[0])

    @property
    def grid(self) -> int:
        """Patches along one side."""
        return self.image_size // self.patch_size

    def normalize(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(self.normalize(images))
        return features

    def embed(self, images: Tensor) -> Tensor:
        """Features as evaluators see them: float32, in evaluation mode. Takes uint8 too."""
        if images.ndim != 4 or tuple(images.shape[1:]) != (3, self.image_size, self.image_size):
            raise UserError(f"Images must be (B, 3, {self.image_size}, {self.image_size}), not {tuple(images.shape)}.")
        images = images.to(self.mean.device)
        if images.dtype == torch.uint8:
            images = images / 255
        elif len(images) and (images.min() < -0.25 or images.max() > 1.25):  # bicubic resizing overshoots a little
            raise UserError("Images must be uint8, or floats in [0, 1]; the encoder normalises them itself.")
        modes = [(module, module.training) for module in self.modules()]
        self.eval()
        try:
            with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
                features: Tensor = self(images.float())
        finally:
            for module, mode in modes:
                module.training = mode
        return features

    def encode_visible(self, images: Tensor, visible: Tensor) -> Tensor:
        """A ViT's tokens (B, prefix + V, width) from only the patches that `visible` (B, V) lists."""
        vit = self.backbone
        tokens = vit._pos_embed(vit.patch_embed(self.normalize(images)))
        prefix, patches = tokens.split([vit.num_prefix_tokens, self.grid**2], dim=1)
        tokens = torch.cat([prefix, patches.take_along_dim(visible[..., None], dim=1)], dim=1)
        encoded: Tensor = vit.fc_norm(vit.norm(vit.blocks(vit.norm_pre(tokens))))  # one of the norms is the identity
        return encoded

    def weights(self) -> dict[str, Tensor]:
        """The backbone's tensors under timm's names."""
        return {name: tensor.cpu().contiguous() for name, tensor in self.backbone.state_dict().items()}

    def sha256(self) -> str:
        """Of the weights."""
        hasher = hashlib.sha256()
        for name, tensor in sorted(self.weights().items()):
            hasher.update(f"{name}{tuple(tensor.shape)}{tensor.dtype}".encode())
            hasher.update(tensor.numpy().tobytes())
        return hasher.hexdigest()

    def identity(self) -> str:
        """Of all that determines the features."""
        return digest([self.sha256(), self.spec])

    def save(self, path: Path) -> None:
        description = json.dumps({"schema_version": ENCODER_VERSION, **asdict(self.spec)})
        path.write_bytes(save(self.weights(), metadata={"udg_bench": description}))

    @staticmethod
    def load(path: Path) -> "Encoder":
        spec = saved_spec(path)
        if spec is None:
            raise UserError(f"{path} was not saved by udg-bench. Score other weights with `run --init`.")
        with torch.random.fork_rng(devices=[]):
            encoder = Encoder(spec)
        with safe_open(path, "pt") as file:
            encoder.backbone.load_state_dict({name: file.get_tensor(name) for name in list(file.keys())})
        return encoder.eval()


def saved_spec(path: Path) -> EncoderSpec | None:
    """The description in a safetensors file, if `Encoder.save` wrote it."""
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("udg_bench")
        if text is None:
            return None
        table = json.loads(text)
        if (version := table.pop("schema_version")) != ENCODER_VERSION:
            raise UserError(f"{path} is an encoder of format version {version}. Upgrade udg-bench to read it.")
        return EncoderSpec.from_json(table)
    except (OSError, SafetensorError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the weights in {path}: {describe(error)}") from None
