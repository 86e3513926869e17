"""The versions of the shared code, which stand for its source in cache keys.

Raise a version when a change alters the numbers that its code computes; the golden tests fail until you do.
Any other change leaves all cache entries and checkpoints valid.
"""

from functools import cache

from udg_bench.hashing import PACKAGE, digest, file_digest

MACHINERY = {
    "decoding": 1,  # data/images.py
    "sampling": 1,  # data/sampler.py, data/subsets.py, and how a seed reaches a method
    "augmentation": 1,  # data/augment.py, data/transforms.py
    "loop": 1,  # engine/
    "optimizers": 1,  # engine/optim.py
    "features": 1,  # evaluation/features.py, evaluation/diagnostics.py
}
TRAINING = ("decoding", "sampling", "augmentation", "loop", "optimizers")
EMBEDDING = ("decoding", "features")


def identity(own: list[str], version: int, *parts: str) -> str:
    """Combine source digests, a method's or evaluator's version, and the versions of the shared `parts`.

    The result is empty for shipped code with every version at 1.
    """
    raised = {part: MACHINERY[part] for part in parts if MACHINERY[part] > 1}
    return digest([own, version, raised])[:16] if any(own) or version > 1 or raised else ""


def machinery_digest(*parts: str) -> str:
    """Return the code digest of a cache entry that only shared code computes."""
    return digest({part: MACHINERY[part] for part in parts})


@cache
def machinery_source() -> str:
    """Hash the shared source files. This is in no cache key, and only lets a run report that they changed."""
    files = sorted(file for folder in ("data", "engine") for file in (PACKAGE / folder).rglob("*.py"))
    return digest([file_digest(file) for file in files])[:16]
