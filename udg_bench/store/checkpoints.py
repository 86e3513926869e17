"""The checkpoints of one training.

A checkpoint is one line of JSON and then a safetensors file. The line holds the format's version,
facts about the training, and a digest of those facts and the tensors.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from udg_bench.errors import JobError
from udg_bench.store.files import write_atomic

CHECKPOINT_VERSION = 1
_KEPT = 2


@dataclass(frozen=True)
class Checkpoint:
    step: int  # the number of steps done
    seconds: float  # their training time
    older_code: bool  # whether other code computed some of them
    tensors: bytes
    machinery_source: str = ""  # only for a note to the user

    def sha256(self) -> str:
        hasher = hashlib.sha256(json.dumps([self.step, self.seconds, self.older_code]).encode())
        hasher.update(self.tensors)
        return hasher.hexdigest()


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.checkpoint"), reverse=True)


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint, and keep the previous one in case this one is damaged later."""
    facts = {name: value for name, value in vars(checkpoint).items() if name != "tensors"}
    line = json.dumps({"schema_version": CHECKPOINT_VERSION, "sha256": checkpoint.sha256(), **facts})
    path = folder / f"{checkpoint.step:012}.checkpoint"
    write_atomic(path, line.encode() + b"\n", checkpoint.tensors, durable=True)
    earlier = [other for other in _newest_first(folder) if other < path]
    for other in [*earlier[_KEPT - 1 :], *folder.glob(".*.partial")]:
        other.unlink(missing_ok=True)


def read_checkpoint(path: Path) -> Checkpoint | None:
    """Read a checkpoint, or return None if it is damaged."""
    try:
        with path.open("rb") as file:
            facts = json.loads(file.readline(4096))
            if facts["schema_version"] > CHECKPOINT_VERSION:
                raise JobError(f"{path} is a checkpoint of version {facts['schema_version']}. Upgrade udg-bench")
            source = facts.get("machinery_source", "")
            checkpoint = Checkpoint(facts["step"], facts["seconds"], facts["older_code"], file.read(), source)
        return checkpoint if checkpoint.sha256() == facts["sha256"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def newest_checkpoint(folder: Path, warn: Callable[[str], None]) -> Checkpoint | None:
    for path in _newest_first(folder):
        checkpoint = read_checkpoint(path)
        if checkpoint:
            return checkpoint
        warn(f"The checkpoint {path} is damaged. Training resumes from the previous one, or from the start.")
    return None
