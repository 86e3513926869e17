"""Finding weight files on disk or on the Hugging Face Hub, and reading them without running code."""

import argparse
import json
import pickle
import re
import warnings
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.utils import tqdm
from safetensors.torch import load_file

from udg_bench.config.schema import read_text
from udg_bench.errors import UserError, describe

HUB_PREFIX = "hf-hub:"
MAX_WEIGHT_BYTES = 8 << 30
MAX_ENTRIES, MAX_DEPTH = 1_000_000, 32  # limits on a checkpoint's nested containers
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")
# Weight files in a model folder, including transformers' shards and PEFT's adapter.
MODEL_FILES = re.compile(r"(model|pytorch_model|adapter_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
_SAFE_PATTERNS = ["*config.json", "model.safetensors*", "model-*.safetensors", "adapter_model.safetensors"]
_PICKLE_PATTERNS = ["pytorch_model*.bin*", "adapter_model.bin"]


@dataclass(frozen=True)
class WeightFiles:
    weights: Path  # a file, or the folder of a transformers model
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def is_transformers(self) -> bool:
        return self.weights.is_dir()


class _DelayedBar(tqdm):
    """A progress bar that stays hidden when the files are already cached."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2})  # type: ignore[no-untyped-call]


def has_weights(folder: Path) -> bool:
    return any((folder / (name + ending)).is_file() for name in _WEIGHT_NAMES for ending in ("", ".index.json"))


def find_local(path: Path) -> WeightFiles:
    """Find the weights in a file, or in a folder written by timm, transformers, PEFT or `udg-bench export`."""
    if not path.exists():
        raise UserError(f"No weights at {str(path)!r}. --init takes scratch, imagenet, a file, a folder or hf-hub:ID.")
    if not path.is_dir() and not MODEL_FILES.fullmatch(path.name):
        return WeightFiles(path)
    folder = path if path.is_dir() else path.parent
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if (folder / ADAPTER_CONFIG).is_file() or ("model_type" in config and "architecture" not in config):
        files = [file for file in folder.iterdir() if MODEL_FILES.fullmatch(file.name) and file.is_file()]
        loaded = [file for file in files if file.suffix == ".safetensors"] or files
        if path.suffix == ".bin" and path not in loaded:
            raise UserError(
                f"transformers would load {loaded[0]} in place of {path.name}. Give the folder, or move that file."
            )
        if sum(file.stat().st_size for file in loaded) > MAX_WEIGHT_BYTES:
            raise UserError(f"{folder} holds more than the limit of {MAX_WEIGHT_BYTES >> 30} GiB of weights.")
        return WeightFiles(folder)
    if path.is_dir():
        found = [path / name for name in _WEIGHT_NAMES if (path / name).is_file()]
        if not found:
            raise UserError(
                f"The folder {path} holds neither {' nor '.join(_WEIGHT_NAMES)}, nor a transformers config.json. "
                "Name the weight file, or the model's own folder."
            )
        path = found[0]
    return WeightFiles(path, config)


def find_on_hub(address: str) -> WeightFiles:
    """Download `owner/model` or `owner/model/path/to/file`, with an optional `@revision`."""
    location, _, revision = address.partition("@")
    parts = location.split("/")
    repository, filename = "/".join(parts[:2]), "/".join(parts[2:])
    try:
        if filename and filename not in _WEIGHT_NAMES:
            return WeightFiles(Path(hf_hub_download(repository, filename, revision=revision or None)))
        if parts[0] == "timm" and not filename:  # every timm model has these two files, so skip the listing
            hf_hub_download(repository, "config.json", revision=revision or None)
            return find_local(Path(hf_hub_download(repository, _WEIGHT_NAMES[0], revision=revision or None)))
        download = partial(snapshot_download, repository, revision=revision or None, tqdm_class=_DelayedBar)
        folder = Path(download(allow_patterns=_SAFE_PATTERNS))
        if filename == _WEIGHT_NAMES[1] or not any(folder.glob("*.safetensors")):
            download(allow_patterns=_PICKLE_PATTERNS)
    except UserError:
        raise
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise UserError(
            f"Cannot get the weights {address!r} from the Hugging Face hub ({describe(error)}). "
            "Give a local copy with --init FILE, or start from scratch, as --preset laptop does."
        ) from None
    return find_local(folder / filename)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path)))
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}") from None


def is_safetensors(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(9)[8:] == b"{"
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def _safe_globals() -> list[Any]:
    """List the harmless types that training scripts save with their tensors: arguments, paths and NumPy scalars."""
    scalar = np.float64(0).__reduce__()[0]
    paths = [(PurePosixPath, "PosixPath"), (PureWindowsPath, "WindowsPath")]
    return [
        argparse.Namespace,
        *((kind, f"{module}.{name}") for kind, name in paths for module in ("pathlib", "pathlib._local")),
        *((scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
        np.dtype,
        *(type(np.dtype(name)) for name in ("float16", "float32", "float64", "int32", "int64", "bool")),
    ]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Flatten a checkpoint's nested containers into keys such as `teacher/backbone.cls_token`."""
    entries: dict[str, Any] = {}
    content = _load(path)
    queue, count = deque([("", content, 0)]), 0
    while queue:
        name, value, depth = queue.popleft()
        value = vars(value) if isinstance(value, argparse.Namespace) else value
        if isinstance(value, list | tuple) and not all(isinstance(item, int | float | str) for item in value):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            entries[name] = value
        elif depth < MAX_DEPTH:  # a container may hold itself
            count += len(value)
            if count > MAX_ENTRIES:
                raise UserError(f"{path} has more than the limit of {MAX_ENTRIES:,} entries. Save only its state dict.")
            queue.extend((f"{name}/{key}" if depth else str(key), item, depth + 1) for key, item in value.items())
    if not any(name and isinstance(value, torch.Tensor) for name, value in entries.items()):
        raise UserError(f"{path} holds a {type(content).__name__} without named tensors, not a state dict.")
    return entries


def _load(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    if path.stat().st_size > MAX_WEIGHT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_WEIGHT_BYTES >> 30} GiB for a weight file.")
    try:
        if is_safetensors(path):
            return load_file(path)
        with torch.serialization.safe_globals(_safe_globals()), warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged files fail in many ways
        found = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and found:
            raise UserError(
                f"{path} is refused: loading it would run {found[1]}, and a pickle can run any code. "
                "Save only its state dict, best as safetensors."
            ) from None
        raise UserError(
            f"{path} is damaged, or is not a PyTorch or safetensors file ({type(error).__name__})."
        ) from None
