"""Loading a model's folder with transformers: its shards, its adapter and its preprocessing."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from udg_bench.errors import UserError, describe
from udg_bench.nn.transformers_backbone import LOADING, quietly, require, without_unused_pooler
from udg_bench.weights.beside import beside_names
from udg_bench.weights.files import ADAPTER_CONFIG, has_weights, on_hub, read_checkpoint, read_json
from udg_bench.weights.metadata import AS_A_MODULE

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PEFT_PREFIX = "base_model.model."
_TRIAL_COLOUR = (200, 120, 40)


@dataclass(frozen=True)
class Preprocessing:
    mean: tuple[float, ...]  # of images in [0, 1], so any rescaling is part of these two
    std: tuple[float, ...]
    image_size: int | None


@dataclass(frozen=True)
class Loaded:
    model: Any  # the network for images, without heads
    unused: list[str]  # the names of the folder's other tensors
    preprocessing: Preprocessing | None
    has_adapter: bool
    decoder: Any = None  # of an MAE


def load_folder(folder: Path, source: str) -> Loaded:
    """`source` is the user's name for it. No code from the folder is run."""
    require("transformers")
    has_adapter = (folder / ADAPTER_CONFIG).is_file()
    base = _base_of(folder, source) if has_adapter and not has_weights(folder) else folder
    try:
        with quietly(), warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            torch.default_generator.manual_seed(0)  # for an unused tensor that the folder lacks, such as a mask token
            model, unused = _load_model(base, source)
            if has_adapter:
                model, heads = _with_adapter(model, folder, source)
                unused += heads
            tower = getattr(model, "vision_model", model)
            if tower is not model:
                unused += [name for name, child in model.named_children() if child is not tower]
            decoder = None if has_adapter else _load_decoder(folder, model.config, unused)
            preprocessing = _preprocessing(folder, tower, source) or _preprocessing(base, tower, source)
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a folder that it cannot load
        raise UserError(f"transformers cannot load {source} ({describe(error)}). {AS_A_MODULE}") from None
    return Loaded(tower.eval(), unused, preprocessing, has_adapter, decoder)


def _load_model(folder: Path, source: str) -> tuple[Any, list[str]]:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0  # its features are those of whole images
    options = {"config": config, "trust_remote_code": False, "weights_only": True, "output_loading_info": True}
    with _without_adapter(folder) as plain:
        model, report = AutoModel.from_pretrained(plain, **options, **LOADING)
        prefixes = _prefixes(report)
        if len(prefixes) == 1:  # a module of the user's held the model
            mapping = {f"^{re.escape(prefixes.pop())}": ""}
            model, report = AutoModel.from_pretrained(plain, key_mapping=mapping, **options, **LOADING)
    tower = without_unused_pooler(getattr(model, "vision_model", model))
    channels = getattr(tower.config, "num_channels", 3)
    if channels != 3:
        count = "one channel" if channels == 1 else f"{channels} channels"
        raise UserError(f"{source} takes images of {count}, and udg-bench gives RGB. {AS_A_MODULE}")
    prefix = "" if tower is model else "vision_model."
    needed = {prefix + name for name in tower.state_dict() if not name.endswith(("mask_token", "num_batches_tracked"))}
    missing = sorted(needed & report["missing_keys"])
    if missing:
        raise UserError(
            f"{source} lacks {len(missing)} of the {len(needed)} tensors that its config.json calls for "
            f"(first: {missing[0]}). {AS_A_MODULE}"
        )
    return model, sorted(report["unexpected_keys"])


def _load_decoder(folder: Path, config: Any, unused: list[str]) -> Any:
    """The decoder of an MAE that was saved whole, or None."""
    if config.model_type != "vit_mae" or not any(name.startswith("decoder.") for name in unused):
        return None
    from transformers import ViTMAEForPreTraining

    loaded: Any = ViTMAEForPreTraining.from_pretrained(
        folder, weights_only=True, output_loading_info=True, ignore_mismatched_sizes=True, **LOADING
    )
    model, report = loaded
    is_whole = not (report["missing_keys"] or report["mismatched_keys"])
    has_more = any(name.startswith("decoder.") for name in report["unexpected_keys"])
    return model.decoder.eval() if is_whole and not has_more else None


def _prefixes(report: dict[str, Any]) -> set[str]:
    """Under which the file holds the embeddings that the model did not find."""
    missing = [name for name in report["missing_keys"] if name.startswith(("embeddings.", "embedder."))]
    return {found.removesuffix(name) for name in missing for found in report["unexpected_keys"] if found.endswith(name)}


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would load an adapter by itself, and pass over those of its tensors that find no place."""
    if not (folder / ADAPTER_CONFIG).is_file():
        yield folder
        return
    with TemporaryDirectory() as links:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                Path(links, file.name).symlink_to(file.absolute())
        yield Path(links)


def _base_of(adapter: Path, source: str) -> Path:
    name = str(read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    for folder in (Path(name), adapter / name, adapter.parent / name):
        if name and has_weights(folder):
            return folder
    if name.count("/") != 1 or name.startswith((".", "/")):
        raise UserError(
            f"{source} is an adapter for the model {name!r}, which is not here. "
            f"Name its folder as base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    revision = read_json(adapter / ADAPTER_CONFIG).get("revision")
    return on_hub(f"{name}@{revision}" if revision else name).weights


def _with_adapter(model: Any, folder: Path, source: str) -> tuple[Any, list[str]]:
    """The model with the adapter merged into its weights, and the names of the adapter's heads."""
    require("peft")
    from peft import PeftConfig, get_peft_model, set_peft_model_state_dict

    file = next((folder / name for name in _ADAPTER_FILES if (folder / name).is_file()), folder / _ADAPTER_FILES[0])
    # The adapter may have been trained under a classifier, which keeps the network under a prefix.
    stored = {name.removeprefix(_PEFT_PREFIX): value for name, value in read_checkpoint(file).items()}
    if model.base_model is model:
        stored = {name.removeprefix(f"{model.base_model_prefix}."): value for name, value in stored.items()}
    heads = [name for name in stored if name.partition(".")[0] not in dict(model.named_children())]
    heads = [name for name in heads if beside_names([name.partition(".")[0]]).left]
    own = {_PEFT_PREFIX + name: value for name, value in stored.items() if name not in heads}

    config = PeftConfig.from_pretrained(str(folder))
    config.task_type = None
    adapted = get_peft_model(model, config)
    set_peft_model_state_dict(adapted, dict(own))
    held = list(adapted.state_dict().values())
    for name, value in own.items():
        if not any(other.shape == value.shape and torch.equal(other, value.to(other)) for other in held):
            raise UserError(
                f"The adapter {source} has tensors that its base model has no place for (first: {name}). "
                "Merge it with merge_and_unload where it was trained, and give the folder that save_pretrained writes."
            )
    return adapted.merge_and_unload(), [name.partition(".")[0] for name in heads]


def _preprocessing(folder: Path, model: Any, source: str) -> Preprocessing | None:
    """As the folder's own processor does it, measured on plain images."""
    from transformers import AutoImageProcessor

    if not any((folder / name).is_file() for name in _PROCESSOR_FILES):
        return None
    processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    side = getattr(model.config, "image_size", None)
    given = side if isinstance(side, int) else 99  # no model's size, so it shows a processor that does not resize
    images = [Image.new("RGB", (given, given), colour) for colour in ("black", "white", _TRIAL_COLOUR)]
    pixels: Tensor = processor(images=images, return_tensors="pt")["pixel_values"].double()
    height, width = pixels.shape[2:]
    black, white, coloured = pixels[:, :, height // 2, width // 2]
    std = 1 / (white - black)
    mean = -black * std
    if not torch.allclose(coloured * std + mean, torch.tensor(_TRIAL_COLOUR).double() / 255, atol=1e-4):
        raise UserError(f"The processor of {source} does more to colours than shift and scale them. {AS_A_MODULE}")
    is_sized = height == width and (height != given or given == side)
    return Preprocessing(_rounded(mean), _rounded(std), height if is_sized else None)


def _rounded(values: Tensor) -> tuple[float, ...]:
    """Without float32's noise, so that ImageNet's numbers come out as they are written."""
    return tuple(float(f"{value:.6g}") + 0.0 for value in values.tolist())
