import hashlib
import io
import zipfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from udg_bench.config import lookup
from udg_bench.data.sampler import Sources
from udg_bench.engine.device import Device
from udg_bench.methods.base import Training
from udg_bench.progress import Progress
from udg_bench.runner.checkpoint import CacheCheckpointer
from udg_bench.runner.rows import Rows
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import build_method

ALL_METHODS = [name for name, recipe in lookup.Plugins().methods.items() if recipe.origin == "built-in"]
PRETRAINING = [name for name in ALL_METHODS if name not in ("erm", "no-pretrain")]
AUTOENCODERS = [name for name in ALL_METHODS if lookup.Plugins().methods[name].table.needs_vit]
ACCUMULATING = ["brad", "cyclemae", "dimae", "diul", "mae", "moco-v2"]  # on a ViT, at `paper`
ONE_CELL = ("--targets=neon", "--fractions=5")
_REPLACED = ("--method", "--protocol", "--preset", "--device", "--targets", "--fractions", "--seeds", "--evaluator")
CPU = Device(torch.device("cpu"))


def make_method(
    name, n_domains=3, per_domain=2, steps=3, seed=0, device=CPU, preset="smoke", overrides=None, images=5, **request
):
    """A method as a run would build it, and sources of smooth noise for it."""
    asked = RunSpec.of(methods=name, overrides=overrides, **request)
    init, (row,) = Rows(asked, lookup.preset_chain(preset), Progress()).resolve()
    size, generator = row.settings.backbone.decoded_size, torch.Generator().manual_seed(1)
    coarse = [torch.rand(images + domain, 3, 6, 6, generator=generator) for domain in range(n_domains)]
    sources = Sources(
        [(255 * torch.nn.functional.interpolate(x, size, mode="bilinear")).byte().numpy() for x in coarse]
    )
    run = Training(sources.sizes, steps, per_domain, seed, row.settings.optimizer, device)
    return build_method(row, init.encoder(seed), run), sources


def overriding(arguments):
    """A command line in which a later option has replaced an earlier one, so that a test can vary a usual one."""
    words, options = list(map(str, arguments)), []
    while words:
        word = words.pop(0)
        options.append([word, words.pop(0)] if word in _REPLACED else [word])
    last = {option[0].partition("=")[0]: option for option in options}
    kept = (o for o in options if (flag := o[0].partition("=")[0]) not in _REPLACED or last[flag] is o)
    return [word for option in kept for word in option]


class Told(Progress):
    """Keeps the notes and warnings."""

    def __init__(self):
        self.lines = []
        self.note = self.warn = self.lines.append


def outputs_of(module):
    """A list that collects what a module returns, as float64 arrays."""
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(output.detach().double().numpy()))
    return seen


def logistic_regression(c, **options):
    """scikit-learn's classifier, whose parameter `C` became `alpha` in version 1.10."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(**options)
    return model.set_params(**{"alpha": 1 / c} if "alpha" in model.get_params() else {"C": c})


def png_bytes(seed, size=12):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size, size, 3), dtype=np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()


def refused(result, *words):
    """One message that names the cause, a non-zero exit, and no training."""
    assert result.exit_code != 0
    assert result.stdout == ""
    assert result.stderr.count("Error:") >= 1
    assert "Traceback" not in result.stderr
    assert "loss" not in result.stderr.partition("Error:")[0]
    for word in words:
        assert word in result.stderr, result.stderr


def write(files, folder):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)
    return Path(folder)


def as_zip(files, prefix=""):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, data in files.items():
            archive.writestr(zipfile.ZipInfo(prefix + path), data)
    return buffer.getvalue()


def as_parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def served(file, server, name, body):
    """A remote file, moved to the test server, where it is expected to hold `body`."""
    server.pages[name] = body
    facts = {"size": len(body), "sha256": hashlib.sha256(body).hexdigest()} if file.sha256 else {}
    return replace(file, url=server.url + name, **facts)


@contextmanager
def interrupted_after_step(last):
    """Write a checkpoint at this step, press Ctrl-C in the next, and expect the interrupt."""

    def is_due(checkpointer, step):
        if step == last + 1:
            raise KeyboardInterrupt
        return step == last

    with pytest.MonkeyPatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(CacheCheckpointer, "is_due", is_due)
        yield
