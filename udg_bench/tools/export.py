"""Taking an encoder out of the cache."""

import json
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from udg_bench.errors import UserError, listing
from udg_bench.nn.encoder import Encoder, ProjectedSpec
from udg_bench.protocols.tuning import ORACLE
from udg_bench.runner.pretrain import ENCODER_FILE
from udg_bench.store.cache import Cache
from udg_bench.store.results import read_record
from udg_bench.weights.seen import Seen

_EXPORTED = "model.safetensors"


def find_encoder(source: str | Path, cache: Cache) -> Encoder:
    """From an exported folder, a record's file, or the start of a record's `encoder_id` or `encoder_sha256`."""
    path, wanted = Path(source).expanduser(), str(source).lower()
    if path.is_dir():
        return Encoder.load(path / _EXPORTED)
    if path.is_file() and path.suffix.lower() != ".json":
        return Encoder.load(path)
    record = read_record(path) if path.is_file() else None
    if record:
        wanted = record.encoder_id
    elif not re.fullmatch(r"[0-9a-f]{6,64}", wanted):
        raise UserError(
            f"{str(source)!r} is neither a record, an exported encoder nor 6 or more digits of an encoder_id."
        )
    found = {
        info["encoder_id"]: folder
        for folder, info in sorted(cache.survey("encoders"), key=lambda entry: bool(entry[1]["steps"]))
        if (info["encoder_id"].startswith(wanted) or info["encoder_sha256"].startswith(wanted))
        and (folder / ENCODER_FILE).exists()  # a user's own module or features leave no weights here
        and cache.open(folder)
    }
    if len(found) > 1:
        raise UserError(f"{wanted} fits several encoders. Give one's encoder_id:{listing(list(found))}")
    if not found:
        raise UserError(
            f"The cache {cache.root} holds no encoder {wanted[:12]}. Give the run's --cache, or repeat the run."
        )
    encoder = Encoder.load(next(iter(found.values())) / ENCODER_FILE)
    if record and record.tuning and record.tuning.rule == ORACLE:  # its settings were chosen on the target
        chosen_on = Seen(domains=frozenset([f"{record.dataset}/{record.target}"]))
        encoder.seen = (Seen.parse(encoder.seen) | chosen_on).text()
    return encoder


def write_export(encoder: Encoder, folder: Path) -> None:
    """A folder that `timm.create_model("local-dir:...", pretrained=True)` loads, if timm has the architecture."""
    spec = encoder.spec
    if isinstance(spec, ProjectedSpec):
        raise UserError(
            "This encoder ends in a projection head, which timm cannot load. `udg-bench embed` and "
            "udg_bench.load_encoder take it; to export the backbone, run without method.scored=projection."
        )
    preprocessing = {
        "input_size": [3, spec.image_size, spec.image_size],
        "mean": spec.mean,
        "std": spec.std,
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "squash",
        "num_classes": 0,
    }
    config = {
        "architecture": spec.architecture,
        "num_classes": 0,
        "num_features": encoder.width,
        "model_args": spec.arguments,
        "pretrained_cfg": preprocessing,
    }
    taken = [name for name in (_EXPORTED, "config.json") if (folder / name).exists()]
    if taken:
        raise UserError(f"{folder / taken[0]} already exists. Choose another --out.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder) as partial:
            encoder.save(Path(partial, _EXPORTED))
            Path(partial, "config.json").write_text(json.dumps(config, indent=1) + "\n", encoding="utf-8")
            for file in list(Path(partial).iterdir()):
                shutil.move(file, folder)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
