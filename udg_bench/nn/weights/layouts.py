"""Finding the backbone's tensors in other projects' checkpoints, and giving them timm's names."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Tensors = dict[str, Tensor]

# In order of preference: DINO and timm evaluate their averaged copy.
_CONTAINERS = ("teacher", "state_dict_ema", "state_dict", "model", "student")
_PREFIXES = ("encoder_q.", "base_encoder.", "backbone.vit.", "backbone.", "encoder.")
_WRAPPERS = re.compile(r"^(?:module\.|_orig_mod\.)+")
# Parts that are no part of the features.
_HEADS = re.compile(
    r"(head|head_dist|fc|classifier|pooler|predictor|pre_logits|decoder\w*)\b|(embeddings\.)?mask_token"
)
# lightly wraps a ResNet's children in a Sequential, which numbers them.
_NUMBERED = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
_TRANSFORMERS = (
    (r"^embeddings\.cls_token", "cls_token"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^layernorm\.", "norm."),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
)


@dataclass(frozen=True)
class Found:
    tensors: Tensors
    # Who saved it, where that matters: "moco-v3", "solo-learn", "lightning" (solo-learn or lightly),
    # "transformers" or "timm".
    origin: str = ""


def find_backbone(checkpoint: dict[str, Any]) -> Found:
    container = next((name for name in _CONTAINERS if isinstance(checkpoint.get(name), dict)), "")
    stored = checkpoint[container] if container else checkpoint
    tensors = {_WRAPPERS.sub("", str(name)): value for name, value in stored.items() if isinstance(value, Tensor)}
    if any(name.endswith("embeddings.patch_embeddings.projection.weight") for name in tensors):
        return Found(_from_transformers(tensors), "transformers")
    prefix = next((prefix for prefix in _PREFIXES if any(name.startswith(prefix) for name in tensors)), "")
    backbone = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
    origin = ""
    if prefix == "base_encoder." or checkpoint.get("arch") == "vit_small":
        origin = "moco-v3"
    elif prefix in ("backbone.", "encoder.") and container not in ("teacher", "student"):
        solo = "classifier.weight" in tensors and "pytorch-lightning_version" in checkpoint  # its online probe
        origin = "solo-learn" if solo or any(n.startswith("momentum_backbone.") for n in tensors) else "lightning"
    elif not prefix and container.startswith("state_dict") and isinstance(checkpoint.get("arch"), str):
        origin = "timm"
    return Found({_unnumbered(name): value for name, value in backbone.items() if not _HEADS.match(name)}, origin)


def _unnumbered(name: str) -> str:
    first, dot, rest = name.partition(".")
    return _NUMBERED.get(first, first) + dot + rest


def _from_transformers(stored: Tensors) -> Tensors:
    tensors = {}
    for name, value in stored.items():
        name = name.removeprefix("vit.").removeprefix("dinov2.")
        if not _HEADS.match(name):
            for pattern, replacement in _TRANSFORMERS:
                name = re.sub(pattern, replacement, name)
            tensors[name] = value
    for name in [name for name in tensors if ".attn.query." in name]:
        parts = [name.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in tensors and tensors[part].shape == tensors[name].shape for part in parts):
            tensors[name.replace(".query.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
