"""An encoder from a model that transformers loads.

Methods that mask patches need timm's ViT, and all methods of a run must start from one encoder. So where timm has the
same network, the weights move into it, provided that it then gives transformers' features. Any other model stays
with transformers.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError, describe
from udg_bench.hashing import plain
from udg_bench.nn import transformers_backbone
from udg_bench.nn.architectures import is_known, is_sized, sized_vit
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.transformers_backbone import features_of, network_table, pooling_of
from udg_bench.weights.beside import beside_names
from udg_bench.weights.choice import ignoring
from udg_bench.weights.fitting import at_own_size, filled, parts_of
from udg_bench.weights.layouts import RESNETS
from udg_bench.weights.metadata import AS_A_MODULE, Description, Wish, open_facts, renamed, saved_by_us, stop_if_open
from udg_bench.weights.notes import taken_note
from udg_bench.weights.transformers_decoder import converted_decoder
from udg_bench.weights.transformers_folder import Loaded, load_folder

_VITS = ("vit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "clip_vision_model")
_TOLERANCE = 1e-4  # of the converted features' distance from transformers', as a share of their length


def from_transformers(folder: Path, wish: Wish) -> tuple[Encoder, Description, str]:
    """The encoder, what its files say of it, and a note on what was taken."""
    if wish.part not in (None, "."):
        raise UserError(f"{wish.source} is a transformers model, whose only part is {wish.source}#.")
    loaded = load_folder(folder, wish.source)
    beside, described = beside_names(loaded.unused), _describe(loaded)
    questions = [ignoring(beside.unknown, wish.source, ".")] if beside.unknown and wish.part is None else []
    stop_if_open(wish.source, [*questions, *open_facts(described, wish.settings, wish.sized)])

    settings = at_own_size(wish.settings, described, wish.sized)
    taken = f"{len(loaded.model.state_dict())} tensors from transformers' {type(loaded.model).__name__}"
    if loaded.has_adapter:
        taken += " with its adapter merged in"
    encoder = _converted(loaded.model, described, settings, wish)
    if encoder:
        how = "converted for timm, and checked against transformers' features"
    else:
        encoder, how = _kept(loaded.model, described, settings, wish), "run by transformers"
    left_aside = {*beside.left, *beside.unknown}
    if loaded.decoder is not None and encoder.is_vit and wish.part is None:
        encoder.stored_decoder = converted_decoder(loaded.decoder, encoder)
    if encoder.stored_decoder:
        left_aside.remove("decoder")
    return encoder, described, taken_note(taken, how, sorted(left_aside))


def from_saved_encoder(path: Path, wish: Wish) -> tuple[Encoder, Description, str]:
    """Of one that udg-bench saved, and that transformers runs."""
    saved = Encoder.load(path)
    described = saved_by_us(saved.spec, wish.source)
    settings = at_own_size(wish.settings, described, wish.sized)
    encoder = _kept(saved.backbone.model, described, settings, wish)
    return encoder, described, f"{len(encoder.weights())} tensors (run by transformers)"


def _describe(loaded: Loaded) -> Description:
    config, preprocessing = loaded.model.config, loaded.preprocessing
    described = Description(config.model_type.removesuffix("_vision_model"))
    described.sources = {"heads": "from config.json", "pooling": f"as transformers pools {described.name}"}
    side = getattr(config, "image_size", None)
    if isinstance(side, list | tuple) and side[0] != side[1]:
        raise UserError(
            f"This model is for images of {side[0]} x {side[1]}, and udg-bench gives squares. {AS_A_MODULE}"
        )
    if preprocessing:
        described.mean, described.std = preprocessing.mean, preprocessing.std
        described.sources["normalization"] = "from its image processor"
    else:
        described.unknown.add("normalization")
    if preprocessing and preprocessing.image_size:
        described.image_size, described.sources["image_size"] = preprocessing.image_size, "from its image processor"
    elif side:
        described.image_size = side[0] if isinstance(side, list | tuple) else side
        described.sources["image_size"] = "from config.json"
    else:
        described.unknown.add("image_size")
    return described


def _trial(model: Any, size: int, source: str) -> tuple[torch.Tensor, torch.Tensor]:
    """A few normalised images, and transformers' features of them."""
    coarse = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, size=size, mode="bilinear")
    try:
        with torch.no_grad():
            return images, features_of(model, images)
    except Exception as error:  # it is no model for images, has no pooled output, or takes one size only
        raise UserError(
            f"transformers' {type(model).__name__} in {source} gives no feature vector for an image of {size} pixels "
            f"({describe(error)}). {AS_A_MODULE}"
        ) from None


def _kept(model: Any, described: Description, settings: Backbone, wish: Wish) -> Encoder:
    _, features = _trial(model, settings.image_size, wish.source)
    width, pooling = features.shape[1], pooling_of(model)
    name = f"{model.config.model_type.removesuffix('_vision_model')}_w{width}"
    if wish.named and settings.name != name:
        raise UserError(f"{wish.source} holds {name}, not {settings.name}. Leave out --backbone.")
    changed = [key for key in ("heads", "norm_eps") if getattr(settings, key)]
    changed += [key for key in ("pooling", "scored_pooling") if getattr(settings, key) not in ("auto", "same", pooling)]
    if changed:
        raise UserError(f"transformers runs {wish.source} as it is configured. Leave out backbone.{changed[0]}.")
    mean, std = settings.statistics or (described.mean, described.std)
    arguments = {"config": plain(network_table(model.config.to_dict())), "width": width, "global_pool": pooling}
    with torch.random.fork_rng(devices=[]):
        encoder = Encoder(
            EncoderSpec(name, transformers_backbone.ARCHITECTURE, arguments, settings.image_size, mean, std)
        )
    encoder.backbone.model.load_state_dict(model.state_dict())
    return encoder


def _converted(model: Any, described: Description, settings: Backbone, wish: Wish) -> Encoder | None:
    """None unless timm has a network that gives the same features."""
    twin = _timm_twin(model.config.to_dict(), described)
    if twin is None:
        return None
    if wish.named and settings.name != twin.name:
        if not is_known(settings.name) and not is_sized(settings.name):
            return None
        twin = renamed(twin, settings.name, wish.source)
    unchanged = replace(wish.plain_settings, image_size=settings.image_size)
    part = parts_of(model.state_dict(), twin, unchanged)[0][0]
    if not part.fits:
        return None
    encoder = filled(part, twin, unchanged)
    images, expected = _trial(model, settings.image_size, wish.source)
    with torch.no_grad():
        found = encoder.eval().backbone(images)
    if (found - expected).norm() > _TOLERANCE * expected.norm():
        return None
    return encoder.train() if settings == unchanged else filled(part, twin, settings)


def _timm_twin(config: dict[str, Any], described: Description) -> Description | None:
    kind = config["model_type"]
    if kind == "resnet":
        name = RESNETS.get((tuple(config["depths"]), config["layer_type"]))
        return replace(described, name=name) if name else None
    if kind not in _VITS or config["hidden_act"] not in ("gelu", "quick_gelu"):
        return None
    width, heads = config["hidden_size"], config["num_attention_heads"]
    arguments = {"num_heads": heads, "qkv_bias": config.get("qkv_bias", True), "global_pool": "token"}
    if kind.startswith("dinov2"):
        arguments |= {"mlp_ratio": config["mlp_ratio"], "init_values": 1.0}
    else:
        arguments["mlp_ratio"] = config["intermediate_size"] / width
    if kind == "dinov2_with_registers":
        arguments |= {"reg_tokens": config["num_register_tokens"], "no_embed_class": True}
    if kind == "clip_vision_model":
        arguments["pre_norm"] = True
    if config["hidden_act"] == "quick_gelu":
        arguments["act_layer"] = "quick_gelu"
    eps = config["layer_norm_eps"]
    return replace(
        described,
        name=sized_vit(width, config["num_hidden_layers"], heads, config["patch_size"]),
        arguments=arguments,
        norm_eps=None if eps == 1e-6 else float(eps),  # timm's own
    )
