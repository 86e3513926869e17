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


# The code's part of the addresses under which releases cached the built-in methods, evaluators and features. It was a
# digest of their source. Those computations are version 1 of each, on version 1 of the machinery.
_RELEASED_CODE = """
05ed20ae5da96078 3f52c5192d0fdc17 4cf42fce73fb0487 5367fe184c61c14a 72d2f57283da3de2 aa97a8660cca9c14 ab94327aeac18c79
b721e2ffcbf3f930 b9c171a770cc1312 ba955cf8facb78b0 c56cafa83b2ced7d ca40f7d4ea72aa4b cdaea92820ad1c50 d31147e806840760
e83ad598b1130f58 f7e60fe4d1f0f7b0 0b7af93226b332a1 113730b6054e9ac2 1dbe07a9511584a3 1e0e19383883b16c 209edf523570be77
2858476bca2c4862 32eca16920f35b8a 46a5fa2e7f2f8a75 6b38eb40a3ddd434 7b309f73a7439fd8 7b73eb0ab90c74a7 84182c833ea6895e
8d60b80c0bac2733 92e15510ac5aeda5 9b50966da149751f a73a2929862e1bf3 ab00ede09cbfb9ef dcf14002e319a8f4 e95f87dad131a656
fc66c290e9932a39 9a60c2f612028115 aefcbc08ac5306a0 c3a4b541489969c8 e249495446408df2 ae6c548e0a18bf33
"""
RELEASED_CODE = frozenset(_RELEASED_CODE.split())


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
