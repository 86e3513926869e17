"""The encoder that evaluators see: the pretrained one, or a copy that pools by `backbone.scored_pooling`.

The copy is an encoder in the cache like any other, so a record's `encoder_id` exports what was scored.
"""

from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from udg_bench.engine.device import seeded
from udg_bench.hashing import digest
from udg_bench.nn.encoder import Encoder
from udg_bench.runner.pretraining import ENCODER_FILE, Pretraining
from udg_bench.store.cache import Address, Artifact


def _address(job: Pretraining, trained: Artifact) -> Address | None:
    start = job.space.start
    key = digest([job.address.key, trained.info["encoder_id"], start.scored_spec])
    return Address("encoders", key, trained.code) if start.repools else None


def scored_id(job: Pretraining, trained: Artifact | None) -> str:
    """Until the encoder exists, something that is as much its own stands in for its identity."""
    start = job.space.start
    if trained is None:
        unborn = job.address.key if job.row.pretrains else start.identity(job.seed)
        return digest([unborn, start.scored_spec]) if start.repools else unborn
    if (address := _address(job, trained)) is None:
        return str(trained.info["encoder_id"])
    return str(copy.info["encoder_id"]) if (copy := job.space.cache.find(address)) else address.key


def as_scored(job: Pretraining, trained: Artifact) -> Artifact:
    def make(folder: Path) -> dict[str, Any]:
        with seeded(0):
            encoder = Encoder(job.space.start.scored_spec)
        encoder.backbone.load_state_dict(load_file(trained.folder / ENCODER_FILE))
        encoder.save(folder / ENCODER_FILE)
        return {**trained.info, "encoder_id": encoder.identity()}

    return job.space.cache.fetch(address, make) if (address := _address(job, trained)) else trained
