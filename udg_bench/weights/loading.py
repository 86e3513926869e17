"""Loading the pretrained weights that `--init` names."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from udg_bench.errors import UserError
from udg_bench.nn.architectures import check_name, is_sized_vit, native_size, strip_tag, tagged_names, timm_config
from udg_bench.nn.encoder import Encoder, EncoderSpec, saved_seen, saved_spec
from udg_bench.weights import metadata
from udg_bench.weights.checkpoint import Part, build_template, find_parts, match_part, select_part
from udg_bench.weights.files import HUB_PREFIX, WeightFiles, find_local, find_on_hub, is_safetensors, read_checkpoint
from udg_bench.weights.from_transformers import load_exported, load_transformers
from udg_bench.weights.metadata import USE_EVALUATE, ModelConfig, WeightsRequest

_IMAGENET_TAG = re.compile(r"in\d+k")
_VIT_SMALL_WIDTH = 384  # the only ViT that is in common use with two different numbers of heads


@dataclass(frozen=True)
class LoadedEncoder:
    encoder: Encoder
    label: str  # names the weights without a path
    notes: list[str]  # for the plan: which tensors were loaded, and where each property came from


def load_pretrained(request: WeightsRequest) -> LoadedEncoder:
    source = request.source
    files = _find_files(source, request.settings.name)
    spec = saved_spec(files.weights) if files.weights.is_file() and is_safetensors(files.weights) else None
    if files.is_transformers:
        encoder, config, notes = load_transformers(files.weights, request)
    elif spec and spec.is_transformers:
        encoder, config, notes = load_exported(files.weights, request)
    else:
        encoder, config, notes = _load_checkpoint(files, spec, request)
    broken = [key for key, value in encoder.weights().items() if not value.float().isfinite().all()]
    if broken:
        raise UserError(f"The weights {source} are not finite in {len(broken)} tensors (first: {broken[0]}).")
    encoder.seen = saved_seen(files.weights) if spec else None
    label = request.settings.init
    if source != "imagenet" and not source.startswith(HUB_PREFIX):
        label = f"file:{Path(source).resolve().name}{label.removeprefix(source)}@{encoder.sha256()[:8]}"
    return LoadedEncoder(encoder, label, [*notes, *metadata.config_notes(encoder, config, request)])


def _find_files(source: str, backbone: str) -> WeightFiles:
    if source == "imagenet":
        return find_on_hub(_imagenet_repository(backbone))
    if source.startswith(HUB_PREFIX):
        return find_on_hub(source.removeprefix(HUB_PREFIX))
    return find_local(Path(source).expanduser())


def _imagenet_repository(name: str) -> str:
    check_name(name)
    config = None if is_sized_vit(name) else timm_config(name)
    if config and config.hf_hub_id and _IMAGENET_TAG.search(config.tag or ""):
        return config.hf_hub_id
    others = [n for n in tagged_names(strip_tag(name)) if _IMAGENET_TAG.search(n) and timm_config(n).hf_hub_id]
    if config is None or not config.hf_hub_id:
        example = others[0] if others else "resnet18.a1_in1k"
        raise UserError(f"The backbone {name} has no ImageNet weights. Choose another, such as --backbone {example}.")
    raise UserError(
        f"{name}'s weights were not trained on ImageNet. To use them, give --init {HUB_PREFIX}{config.hf_hub_id}."
        + (f" For ImageNet weights, give --backbone {others[0]}." if others else "")
    )


def _load_checkpoint(
    files: WeightFiles, spec: EncoderSpec | None, request: WeightsRequest
) -> tuple[Encoder, ModelConfig, list[str]]:
    """Load one file of tensors into a timm model."""
    entries = read_checkpoint(files.weights)
    tensors = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    saved_config = _read_config(files, spec, entries, request)
    config = saved_config or ModelConfig(request.settings.name)
    template = build_template(config, request.settings_for(config))
    parts = find_parts(tensors, template, request.antialias)
    if not parts[0].fits:
        raise _mismatch_error(request.source, parts[0], template, has_config=saved_config is not None)

    selection = select_part(tensors, [part for part in parts if part.fits], request.source, request.part)
    part = selection.part
    config = saved_config or _bare_config(request, part, template)
    if part.has_fc_norm and "pooling" in config.unknown:
        config.unknown.remove("pooling")
        config.sources["pooling"] = "the weights have fc_norm, which follows mean pooling"
    if part.grid and part.grid * template.patch_size != config.image_size:
        config.unknown.discard("image_size")
        config.image_size = part.grid * template.patch_size
        config.sources["image_size"] = f"the position embeddings are {part.grid} x {part.grid}"
    metadata.check_complete(request, config, selection.choices)

    settings = request.settings_for(config)
    if settings.image_size != template.image_size:
        part = match_part(tensors, part.prefix, build_template(config, settings), request.antialias)
    note = f"{part.n_matched} tensors from {'the top level' if part.path == '.' else part.path}{selection.note}"
    return part.load(config, settings), config, [note]


def _read_config(
    files: WeightFiles, spec: EncoderSpec | None, entries: dict[str, Any], request: WeightsRequest
) -> ModelConfig | None:
    """Return the config saved with the weights, or None for a bare checkpoint."""
    backbone = request.settings.name
    try:
        if spec:
            config = metadata.from_spec(spec, request.source)
        elif "architecture" in files.config:
            config = metadata.from_timm_json(files.config)
        else:
            trained = metadata.from_timm_training(entries)
            is_overridden = trained and request.named and strip_tag(backbone) != strip_tag(trained.name)
            return None if is_overridden else trained
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise UserError(f"The config of {request.source} is incomplete or malformed: {error!r}.") from None
    return metadata.with_backbone(config, backbone, request.source) if request.named else config


def _bare_config(request: WeightsRequest, part: Part, template: Encoder) -> ModelConfig:
    """Describe a checkpoint without a config by `--backbone` alone, and mark the rest as unknown."""
    name = request.settings.name
    if request.named and name != strip_tag(name):
        config = metadata.from_pretrained_cfg(name, vars(timm_config(name)), {}, f"from the tag of {name}")
    else:
        config = ModelConfig(name, unknown={"normalization", "image_size"})
    if not template.is_vit:
        return config

    is_dinov2 = "blocks.0.ls1.gamma" in part.state_dict
    is_vit_small = template.width == _VIT_SMALL_WIDTH and not is_dinov2
    if request.named and (is_sized_vit(name) or not is_vit_small):
        config.sources["heads"] = f"from the backbone's name, {name}"
    else:
        config.unknown.add("heads")
        config.likely_heads = (6, 12) if is_vit_small else (template.heads,)
    has_two_poolings = template.backbone.cls_token is not None and template.spec.pooling in ("mean", "token")
    if has_two_poolings and "distilled" not in name:
        config.unknown.add("pooling")
    if part.is_transformers_vit and not is_dinov2:
        config.unknown.add("norm_eps")
    return config


def _mismatch_error(source: str, closest: Part, template: Encoder, has_config: bool) -> UserError:
    spec = template.spec
    has_same_layers = not (template.is_vit or closest.missing or closest.unexpected)
    is_resized = "img_size" in spec.arguments and spec.image_size != native_size(spec.name)
    if has_same_layers and is_resized and closest.n_matched > len(closest.mismatched):
        advice = f"Some shapes depend on the image size. Try --set backbone.image_size={native_size(spec.name)}."
    elif has_config or (has_same_layers and closest.n_matched > 10 * len(closest.mismatched)):  # such as a CIFAR stem
        advice = USE_EVALUATE
    else:
        advice = (
            "Name their architecture with --backbone: a timm model such as resnet50 or vit_small_patch16_224, or a "
            "plain ViT such as vit_w384_d12_h6_p14. For any other network, use udg_bench.evaluate."
        )
    return UserError(f"The weights {source} do not fit {spec.name}: {closest.describe_mismatch()}. {advice}")
