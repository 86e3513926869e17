"""Different code is different rows, and the same code is never trained again."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refused, write
from PIL import Image
from torch import nn

import udg_bench
from udg_bench.config import loaded
from udg_bench.errors import UserError
from udg_bench.evaluation.evaluators.knn import KNN
from udg_bench.hashing import PACKAGE
from udg_bench.methods.dimae import DiMAE
from udg_bench.runner import identity as code
from udg_bench.runner.identity import files_of

METHOD = """
import sys, udg_bench
{outside}

@udg_bench.register_method("mine")
class Mine(udg_bench.LoopMethod):
    def loss(self, batch):
        {inside}
        return lossy.loss(self.encoder(batch.views[0]))
"""
IN_A_SIBLING = {
    "at the top": ("sys.path.insert(0, 'lib'); import lossy", ""),
    "in a function": ("sys.path.insert(0, 'lib')", "import lossy"),
    "by a computed name": ("sys.path.insert(0, 'lib'); lossy = __import__('los' + 'sy')", ""),
    "by its path": (
        "import importlib.util as u; s = u.spec_from_file_location('x', 'lib/lossy.py')\n"
        "lossy = u.module_from_spec(s); s.loader.exec_module(lossy)",
        "",
    ),
}
LOSS_A, LOSS_B = (f"def loss(features): return features[:, {column}].square().mean()\n" for column in (0, 1))
CENTROID = """
import torch, udg_bench

@udg_bench.register_evaluator("centroid")
def centroid(train_features, train_labels, test_features):
    means = torch.stack([train_features[train_labels == c].mean(0) for c in train_labels.unique()])
    return torch.cdist(test_features, means).argmin(1)
"""


@pytest.fixture(autouse=True)
def fresh_imports():
    yield
    sys.modules.pop("lossy", None)


@pytest.fixture
def run_loss(run_tiny):
    def run(loss, way="at the top", **options):
        outside, inside = IN_A_SIBLING[way]
        write(
            {"lib/lossy.py": loss.encode(), "own/mine.py": METHOD.format(outside=outside, inside=inside).encode()}, "."
        )
        importlib.invalidate_caches()
        return run_tiny("mine", plugins="own/mine.py", **options)[0]

    return run


@pytest.fixture
def rows(cli):
    """The mean and the seeds of each row on the target."""

    def read():
        (table,) = json.loads(cli("leaderboard", "--results=r", "--format=json").stdout)["tables"]
        found = [row for panel in table["panels"] for group in panel["groups"] for row in group["rows"]]
        return [(row["name"], row["cells"]) for row in found]

    return read


@pytest.mark.parametrize("way", IN_A_SIBLING)
def test_editing_a_loss_in_another_folder_trains_again_and_undoing_it_does_not(run_loss, run_tiny, way):
    first, second = run_loss(LOSS_A, way), run_loss(LOSS_B, way)
    assert first["encoder_sha256"] != second["encoder_sha256"]
    assert run_loss(LOSS_A + "# a comment", way)["id"] == first["id"]
    assert "nothing to compute" in run_tiny.stderr


def test_two_losses_are_two_rows_and_pruning_keeps_the_one_that_ran_last(run_loss, run_tiny, rows, cli):
    first = run_loss(LOSS_A, results="r")
    second = run_loss(LOSS_B, results="r", seeds=[0, 1])
    run_loss(LOSS_A, results="r")
    run_tiny(results="r")
    names = [f"mine (method.code_id={record['code']['method'][:8]})" for record in (first, second)]
    assert {name: cells["photo"]["n"] for name, cells in rows()} == {names[0]: 1, names[1]: 2, "no-pretrain": 1}
    refused(cli("compare", "mine", "no-pretrain", "--results=r"), *names)
    assert cli("compare", *names, "--results=r").exit_code == 0

    assert "1 of encoders" in cli("cache", "prune", "--old-code").stdout
    run_loss(LOSS_A)
    assert "nothing to compute" in run_tiny.stderr
    run_loss(LOSS_A, results="r", seeds=1, missing=True)
    assert "pretrain  1 to run" in run_tiny.stderr


def test_another_score_from_the_same_inputs_replaces_no_record(records, monkeypatch):
    """Another kind of CPU can give one, and the earlier record may be a reference."""
    cell = ("--method=no-pretrain", "--targets=poster", "--evaluator=knn", "--fractions=100", "--results=results")
    (first,) = records(*cell)
    monkeypatch.setattr(KNN, "predict", lambda self, inputs: np.zeros(len(inputs), dtype=np.int64))
    (second,) = records(*cell, "--cache=another")
    assert first["evaluation"]["key"] == second["evaluation"]["key"]
    assert first["accuracy"] != second["accuracy"]
    kept = [json.loads(path.read_text())["accuracy"] for path in Path("results").rglob("*.json")]
    assert sorted(kept) == sorted([first["accuracy"], second["accuracy"]])


def test_the_run_that_was_made_last_counts_even_from_the_cache(run_tiny, cli):
    for precision in ("float32", "bf16", "float32", "bf16"):
        (record,) = run_tiny("mae", precision=precision, results="r")
        board = cli("leaderboard", "--results=r", "--format=json").stdout
        assert record["id"] in board
        assert run_tiny("mae", precision=precision, results="r") == [record]
    assert len(list(Path("r").rglob("*.json"))) == 2


def test_two_modules_with_equal_tensors_are_not_seeds_of_one_row(on_tiny, rows):
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 4, 8, 8)
    for seed, activation in ((0, nn.ReLU()), (1, nn.Tanh()), (2, nn.ReLU())):
        model = nn.Sequential(stem, activation, nn.Flatten())
        udg_bench.evaluate(model, name="mine", image_size=32, shots=2, seeds=seed, results="r", **on_tiny)
    assert sorted(cells["photo"]["n"] for _, cells in rows()) == [1, 2]


def test_a_notebooks_class_is_one_row_until_its_code_or_a_value_that_it_uses_changes(run_tiny, rows):
    cell = METHOD.format(outside="", inside="").replace("lossy.loss(", "SCALE * loss(")
    for seed, (loss, scale) in enumerate([(LOSS_A, 1), (LOSS_A, 1), (LOSS_B, 1), (LOSS_A, 2)]):
        exec(cell + loss, {"__name__": "notebook", "SCALE": scale})
        run_tiny("mine", seeds=seed, results="r")
    assert sorted(cells["photo"]["n"] for _, cells in rows()) == [1, 1, 2]


def test_scores_of_an_evaluator_that_was_edited_in_between_are_never_subtracted(run_tiny, rows, cli):
    options = {"plugins": "centroid.py", "evaluator": "centroid", "results": "r"}
    Path("centroid.py").write_text(CENTROID.replace("argmin", "argmax"))
    run_tiny(**options)
    Path("centroid.py").write_text(CENTROID)
    run_tiny("mae", **options)
    refused(cli("compare", "mae", "no-pretrain", "--results=r"), "whose code was edited")
    assert not any("gain" in column.lower() for _, cells in rows() for column in cells)
    run_tiny(**options, missing=True)
    assert cli("compare", "mae", "no-pretrain", "--results=r").exit_code == 0


def test_a_built_in_method_is_made_of_its_own_parts_and_no_shared_machinery():
    files = {file.relative_to(PACKAGE).as_posix() for file in files_of(DiMAE)[0]}
    assert {name.partition("/")[0] for name in files} == {"methods", "nn"}
    assert {"methods/mae.py", "nn/stylemix.py"} <= files
    assert not {"methods/moco_v3.py", "nn/contrastive.py"} & files


@pytest.fixture
def edit(monkeypatch):
    """As if one of udg-bench's files had been changed before Python started."""

    def change(name, rewrite):
        monkeypatch.setitem(loaded.SOURCES, PACKAGE / name, [rewrite((PACKAGE / name).read_bytes())])
        monkeypatch.setattr(code, "_is_stale", lambda file: False)

    return change


def test_an_edit_in_the_clone_trains_that_method_again_in_a_row_that_says_so(run_tiny, edit, rows):
    run_tiny("dimae,moco-v3", results="r")
    edit("nn/stylemix.py", lambda source: source + b"\nCONSTANT = 2\n")
    run_tiny("dimae,moco-v3", results="r")
    assert "pretrain  1 to run, 1 cached" in run_tiny.stderr
    assert sorted(name for name, _ in rows()) == ["dimae", "dimae, edited", "moco-v3"]


def test_a_clean_up_discards_nothing(run_tiny, edit, monkeypatch):
    first = run_tiny("mae")
    edit(
        "methods/base.py", lambda source: source.replace(b"import itertools\n", b"import math\n") + b"import itertools"
    )
    assert run_tiny("mae") == first

    renamed = (PACKAGE / "methods/base.py").read_bytes().replace(b"_IMAGES_AT_ONCE", b"_CHUNK")
    edit("methods/base.py", lambda source: renamed)
    assert code.code_of(DiMAE).is_edited
    monkeypatch.setitem(code._pins(), "methods/base.py", code._own_digest(renamed))
    assert run_tiny("mae") == first


def test_an_edit_that_python_has_not_loaded_stops_the_run(run_tiny, monkeypatch):
    file = PACKAGE / "nn" / "stylemix.py"
    monkeypatch.setitem(loaded.SOURCES, file, [file.read_bytes() + b"\nCONSTANT = 2\n"])
    with pytest.raises(UserError, match=r"stylemix\.py was edited after Python loaded it.*Restart"):
        run_tiny("dimae")


def test_a_module_that_was_reloaded_after_an_edit_reuses_nothing(monkeypatch):
    folder = str(write({"edited_live.py": b"class A:\n    x = 1\n"}, "live").resolve())
    monkeypatch.syspath_prepend(folder)
    loaded.remember_sources([folder])
    module = importlib.import_module("edited_live")
    before = code.code_of(module.A)
    Path("live/edited_live.py").write_text("class A:\n    x = 2\n")
    assert code.code_of(module.A) == before
    importlib.reload(module)  # other modules may still hold the old class
    one, other = code.code_of(module.A), code.code_of(module.A)
    assert before.identity != one.identity == other.identity
    assert one.cache_key != other.cache_key


def test_what_the_last_release_cached_is_not_computed_again(run_tiny):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "v1" / "cache-of-the-second-release", "cache")
    (record,) = run_tiny("mae", fractions=5)
    assert "nothing to compute" in run_tiny.stderr
    assert record["older_code"] == []


@pytest.mark.parametrize(("n_classes", "is_as_first_shipped"), [(31, True), (32, False)])
def test_only_probes_of_many_classes_are_kept_apart_from_the_first_solvers(records, n_classes, is_as_first_shipped):
    for domain, name in enumerate(("art", "ink")):
        for label in range(n_classes):
            Path("many", name, f"class{label}").mkdir(parents=True)
            for number in range(3):
                pixels = np.random.default_rng([domain, label, number]).integers(256, size=(32, 32, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(Path("many", name, f"class{label}", f"{number}.png"))
    cell = ("--protocol=folder-cross", "--data=many", "--targets=ink", "--fractions=100", "--evaluator=linear")
    (record,) = records("--method=no-pretrain", *cell)
    assert (record["code"]["evaluator"] == "") == is_as_first_shipped
