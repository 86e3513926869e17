"""An encoder with imported weights. Each fact about them comes from their files or from the user, or the run stops."""

import re
from dataclasses import dataclass
from pathlib import Path

from udg_bench.errors import UserError
from udg_bench.nn.architectures import check_name, is_sized, tags, timm_config, untagged
from udg_bench.nn.encoder import Encoder, saved_seen, saved_spec
from udg_bench.weights.checkpoints import from_checkpoint
from udg_bench.weights.files import HUB_PREFIX, WeightFiles, is_safetensors, on_disk, on_hub
from udg_bench.weights.from_transformers import from_saved_encoder, from_transformers
from udg_bench.weights.metadata import Wish, stated_facts
from udg_bench.weights.notes import decoder_note, fact_notes

_IMAGENET_TAG = re.compile(r"in\d+k")


@dataclass(frozen=True)
class Imported:
    encoder: Encoder
    init: str  # a name for the weights that holds no path
    notes: list[str]  # for the plan: what was taken; heads, pooling, normalisation and size, with their sources


def import_encoder(wish: Wish) -> Imported:
    source = wish.source
    files = _locate(source, wish.settings.name)
    ours = saved_spec(files.weights) if files.weights.is_file() and is_safetensors(files.weights) else None
    if files.is_transformers:
        encoder, described, taken = from_transformers(files.weights, wish)
    elif ours and ours.is_transformers:
        encoder, described, taken = from_saved_encoder(files.weights, wish)
    else:
        encoder, described, taken = from_checkpoint(files, wish)
    broken = [name for name, value in encoder.weights().items() if not value.float().isfinite().all()]
    if broken:
        raise UserError(f"The weights {source} are not finite in {len(broken)} tensors (first: {broken[0]}).")
    encoder.seen = saved_seen(files.weights) if ours else None
    init = wish.settings.init
    if source != "imagenet" and not source.startswith(HUB_PREFIX):
        init = f"file:{Path(source).resolve().name}{init.removeprefix(source)}@{encoder.sha256()[:8]}"
    notes = [taken, *fact_notes(encoder, described, stated_facts(wish.settings, wish.sized))]
    if encoder.stored_decoder:
        notes.append(decoder_note(encoder.stored_decoder))
    return Imported(encoder, init, notes)


def _locate(source: str, backbone: str) -> WeightFiles:
    if source == "imagenet":
        return _imagenet(backbone)
    if source.startswith(HUB_PREFIX):
        return on_hub(source.removeprefix(HUB_PREFIX))
    return on_disk(Path(source).expanduser())


def _imagenet(name: str) -> WeightFiles:
    check_name(name)
    config = None if is_sized(name) else timm_config(name)
    if config and config.hf_hub_id and _IMAGENET_TAG.search(config.tag or ""):
        return on_hub(config.hf_hub_id)
    others = [n for n in tags(untagged(name)) if _IMAGENET_TAG.search(n) and timm_config(n).hf_hub_id]
    if config is None or not config.hf_hub_id:
        example = others[0] if others else "resnet18.a1_in1k"
        raise UserError(
            f"The backbone {name} has no ImageNet weights. Choose one that has, such as --backbone {example}."
        )
    raise UserError(
        f"{name}'s weights are not ImageNet's. To use them, give --init {HUB_PREFIX}{config.hf_hub_id}."
        + (f" For ImageNet's, give --backbone {others[0]}." if others else "")
    )
