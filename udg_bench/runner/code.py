"""Which source code each kind of artifact depends on."""

import sys
import sysconfig
import uuid
from functools import cache
from pathlib import Path

from udg_bench.hashing import PACKAGE, code_digest, digest, package_digest, with_local_imports

_SHARED = ("data", "nn", "engine", "settings.py")
_LIBRARIES = ("udg_bench", "torch", "abc", "builtins", "typing")


def scoring_code() -> str:
    return package_digest(*_SHARED, "evaluation", "runner/scoring.py")


def features_code() -> str:
    return package_digest("data/decode.py", "nn/encoder.py", "evaluation/features.py")


@cache
def method_code(cls: type) -> str:
    """The method with its local imports, and the shared code that trains it."""
    built_in = PACKAGE / "methods"
    files, loose = with_local_imports(built_in / "base.py", [PACKAGE.parent], [built_in]), []
    for base in cls.__mro__:
        top = base.__module__.partition(".")[0]
        file = Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        if top in _LIBRARIES and not file.is_relative_to(built_in):
            continue
        if file.suffix != ".py" or not file.is_file():
            # A class typed into a notebook may use any global there, so its results last only as long as it does.
            loose.append(uuid.uuid4().hex)
            continue
        file = file.resolve()
        root = file.parents[base.__module__.count(".") + (file.name == "__init__.py")]
        # Beside an installed package lie all the other libraries, which are not its local imports.
        installed = root in {Path(folder).resolve() for folder in sysconfig.get_paths().values()}
        own = built_in if top == "udg_bench" else (root / top if file.parent != root else file) if installed else root
        files |= with_local_imports(file, [root, PACKAGE.parent], [built_in, own])
    return digest([code_digest(files), loose, package_digest(*_SHARED, "runner/pretraining.py")])
