"""Different code is different rows, and the same code is never trained again."""

import importlib
import json
import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ALL_METHODS, refused, write
from PIL import Image
from torch import nn

import udg_bench
from udg_bench.errors import UserError
from udg_bench.evaluation.evaluators.knn import KNN
from udg_bench.hashing import PACKAGE, digest, source_digest
from udg_bench.methods.dimae import DiMAE
from udg_bench.runner import identity
from udg_bench.runner.identity import Code, code_of, source_files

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
    monkeypatch.setattr(Code, "check_unpatched", lambda self: None)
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
        udg_bench.evaluate(
            model, name="mine", image_size=32, mean=0, std=1, shots=2, seeds=seed, results="r", **on_tiny
        )
    assert sorted(cells["photo"]["n"] for _, cells in rows()) == [1, 2]


def test_a_notebooks_class_has_a_new_row_in_each_run_whose_seeds_stay_together(run_tiny, rows):
    namespace = {"__name__": "notebook"}
    exec(METHOD.format(outside="", inside="").replace("lossy.loss(", "SCALE * loss(") + LOSS_A, namespace)
    for scale, seeds in ((1, [0, 1]), (2, [2])):
        namespace["SCALE"] = scale
        run_tiny("mine", seeds=seeds, results="r")
        assert "nothing is reused" in run_tiny.stderr
    assert sorted(cells["photo"]["n"] for _, cells in rows()) == [1, 2]


def test_a_closure_is_one_evaluator_within_a_run_and_another_in_the_next(run_tiny):
    def register(label):
        udg_bench.register_evaluator("constant")(lambda train, labels, test: torch.full((len(test),), label))

    runs = []
    for label in (0, 1):
        register(label)
        runs.append({record["code"]["evaluator"] for record in run_tiny("mae,no-pretrain", evaluator="constant")})
    assert list(map(len, runs)) == [1, 1]
    assert runs[0] != runs[1]


def test_swapping_two_helper_files_trains_again(run_tiny):
    plugin = METHOD.format(outside="import lossy, spare", inside="").encode()
    records = []
    for used, spare in ((LOSS_A, LOSS_B), (LOSS_B, LOSS_A), (LOSS_A, LOSS_B)):
        write({"mine.py": plugin, "lossy.py": used.encode(), "spare.py": spare.encode()}, "own")
        records += run_tiny("mine", plugins="own/mine.py")
    assert records[0]["encoder_sha256"] != records[1]["encoder_sha256"]
    assert records[0]["id"] == records[2]["id"]


def test_a_one_file_plugin_is_identified_by_its_source_alone(run_tiny):
    """Earlier releases cached it under this identity."""
    source = METHOD.format(outside="", inside="").replace("lossy.", "") + LOSS_A
    Path("mine.py").write_text(source)
    (record,) = run_tiny("mine", plugins="mine.py")
    assert record["code"]["method"] == digest([[digest([source_digest(source)])[:16]], 1, {}])[:16]


def test_plugins_in_two_folders_each_get_their_own_helper(run_tiny):
    for name, loss in (("one", LOSS_A), ("two", LOSS_B)):
        plugin = METHOD.format(outside="import lossy", inside="").replace('"mine"', f'"{name}"')
        write({"mine.py": plugin.encode(), "lossy.py": loss.encode()}, name)
    both = {"method": "one,two", "plugins": ["one/mine.py", "two/mine.py"]}
    one, two = run_tiny(**both)
    assert one["encoder_sha256"] != two["encoder_sha256"]
    Path("one/lossy.py").write_text(LOSS_B)
    assert run_tiny(**both)[0]["encoder_sha256"] == two["encoder_sha256"]


PATCHES = {
    "methods.dimae.DiMAE.prepare": lambda self, batch: None,
    "methods.dimae.DiMAE.after_step": lambda self, progress: None,  # inherited until now
    "methods.mae.MAE.takes_stored_decoder": False,
    "methods.base.LoopMethod.setup": lambda self, sources: None,
    "methods.dimae.mix": lambda kind, images, *arguments: images,
    "nn.stylemix._TINY": 1.0,
    "data.augment.View.recolour": lambda self, images, draws: images,
    "evaluation.evaluators.linear.LinearProbe.predict": lambda self, inputs: np.zeros(len(inputs), dtype=np.int64),
    "evaluation.evaluators.knn._PAIRS_AT_ONCE": 1,
}


def test_patched_built_in_code_is_refused_and_never_reaches_the_cache(run_tiny, monkeypatch):
    first = run_tiny("dimae")
    for target, value in PATCHES.items():
        with monkeypatch.context() as patch:
            patch.setattr(f"udg_bench.{target}", value)
            with pytest.raises(UserError, match=r"was patched.*subclass"):
                run_tiny("dimae", seeds=[0, 1])
    assert len(list(Path("cache").glob("encoders/*/*/artifact.json"))) == 1
    assert run_tiny("dimae") == first


def test_a_plugin_that_patches_its_parent_is_refused(run_tiny, monkeypatch):
    monkeypatch.setattr(DiMAE, "loss", DiMAE.loss)  # undoes the plugin's patch afterwards
    Path("mine.py").write_text(
        "import functools, udg_bench\nParent = udg_bench.method_class('dimae')\nloss = Parent.loss\n"
        "Parent.loss = functools.wraps(loss)(lambda self, batch: 2 * loss(self, batch))\n"
        "@udg_bench.register_method('mine')\nclass Mine(Parent): pass\n"
    )
    for method in ("mine", "dimae"):
        with pytest.raises(UserError, match=r"dimae\.DiMAE was patched"):
            run_tiny(method, plugins="mine.py")


def test_no_shipped_method_counts_as_patched_or_edited():
    for name in ALL_METHODS:
        code = code_of(udg_bench.method_class(name))
        code.check_unpatched()
        assert code.identity == ""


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
    files = {file.relative_to(PACKAGE).as_posix() for file in source_files(DiMAE)}
    assert not {name.partition("/")[0] for name in files} & {"engine", "runner"}
    assert {"methods/mae.py", "nn/stylemix.py"} <= files
    assert not {"methods/moco_v3.py", "nn/contrastive.py"} & files


@pytest.fixture
def edit(monkeypatch):
    """Make one of udg-bench's files read as if it had been edited."""
    read_bytes = Path.read_bytes

    def append(name, text):
        monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + text * (path == PACKAGE / name))

    return append


def test_an_edit_in_the_clone_trains_that_method_again_in_a_row_that_says_so(run_tiny, edit, rows, monkeypatch):
    run_tiny("dimae,moco-v3", results="r")
    edit("nn/stylemix.py", b"\nCONSTANT = 2\n")
    with pytest.raises(UserError, match=r"stylemix\.CONSTANT .* edited after Python loaded it.*restart"):
        run_tiny("dimae")
    monkeypatch.setattr("udg_bench.nn.stylemix.CONSTANT", 2, raising=False)  # as after a restart
    run_tiny("dimae,moco-v3", results="r")
    assert "pretrain  1 to run, 1 cached" in run_tiny.stderr
    assert sorted(name for name, _ in rows()) == ["dimae", "dimae, edited", "moco-v3"]


def test_a_comment_or_a_newly_pinned_edit_keeps_the_shipped_identity(edit, monkeypatch):
    edit("methods/base.py", b"\n# A remark.\n")
    assert code_of(DiMAE).identity == ""
    edit("methods/base.py", b"\nCONSTANT = 2\n")
    assert code_of(DiMAE).is_edited
    monkeypatch.setattr(identity, "_pins", identity.present_pins)
    assert code_of(DiMAE).identity == ""


def test_an_imported_module_that_changed_since_python_started_reuses_nothing(monkeypatch):
    monkeypatch.syspath_prepend(write({"edited_live.py": b"class A:\n    x = 1\n"}, "live").resolve())
    cls = importlib.import_module("edited_live").A
    assert code_of(cls).identity != code_of(cls).identity
    monkeypatch.setattr(identity, "IMPORTED_AT", math.inf)
    assert code_of(cls).identity == code_of(cls).identity


def test_what_the_last_release_cached_is_not_computed_again(run_tiny):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "v1" / "cache-of-the-second-release", "cache")
    (record,) = run_tiny("mae", fractions=5)
    assert "pretrain  0 to run, 1 cached" in run_tiny.stderr  # the probe has so few labels that it is fitted again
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
