"""Shared machinery is versioned, and a new setting leaves old keys and rows as they were."""

import csv
import pickle
from dataclasses import field, make_dataclass
from pathlib import Path

import pytest

from udg_bench.config.schema import defaults
from udg_bench.config.settings import Backbone, Labels, Optimizer, Settings
from udg_bench.config.versions import MACHINERY
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.hashing import digest, source_digest
from udg_bench.methods.mae import MAE
from udg_bench.progress import Progress
from udg_bench.runner import rows as resolve
from udg_bench.runner.identity import Code
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.spec import RunSpec

PLUGIN = """
from dataclasses import dataclass
from udg_bench import LoopMethod, register_method

@register_method("mine")
class Mine(LoopMethod):
    @dataclass(frozen=True)
    class Config:
        scale: float = 1.0
        power: int = 2

    def loss(self, batch):
        return self.config.scale * self.encoder(batch.views[0])[:, 0].pow(self.config.power).mean()
"""
EVERY_SYNTAX = """
@decorated(1, *a, b=-2.5, **c)
async def f(x: int, /, y=None, *, z=..., **more) -> "T":
    async with a as b, c:
        yield [i async for i in x if i] or {k: v for k, v in y} or (lambda: (w := b"\\0"))
    match x:
        case [1, *rest] | {"k": _, **rest} if rest:
            return f"{x!r:>{y}} \\N{SNOWMAN} {z:.2f}{{}}" "and" f"{x=}"
class C(B, metaclass=M):
    try:
        a[1:2, ::3] @= 1j
    except* (E, F) as error:
        raise G(error) from None
"""


def test_the_digest_of_code_is_the_same_on_every_python_version():
    assert source_digest(EVERY_SYNTAX)[:16] == "fa14c5becc5d7f0e"


def test_the_digest_of_code_ignores_comments_docstrings_layout_and_messages_only():
    plain = source_digest("def f(x):\n    if x: raise E('no')\n    return x + 1, 'a'\n")
    same = '"""Doc."""\n\ndef f( x ):  # why\n  """Doc."""\n  if x:\n    raise E(f"not {x}")\n  return (x+1, "a")\n'
    assert source_digest(same) == plain
    for old, new in (("+1", "+1.0"), ("+1", "+True"), ('"a"', '"b"'), ("E(", "F("), ("if x", "if not x")):
        assert source_digest(same.replace(old, new)) != plain


def test_shared_code_counts_by_its_declared_version(run_tiny, monkeypatch):
    first = run_tiny("mae")
    assert run_tiny("mae") == first
    assert "shared code" not in run_tiny.stderr
    monkeypatch.setattr("udg_bench.runner.graph.machinery_source", lambda: "reworded")
    assert run_tiny("mae") == first
    assert "versions have not, so the run reuses 2 cached results" in " ".join(run_tiny.stderr.split())
    monkeypatch.setitem(MACHINERY, "optimizers", MACHINERY["optimizers"] + 1)
    run_tiny("mae")
    assert "pretrain  1 to run" in run_tiny.stderr


@pytest.mark.parametrize("part", ["decoding", "features"])
def test_features_follow_the_code_that_decodes_and_extracts(run_tiny, monkeypatch, part):
    run_tiny()
    before = len(list(Path("cache").rglob("features.npy")))
    monkeypatch.setitem(MACHINERY, part, MACHINERY[part] + 1)
    run_tiny()
    assert len(list(Path("cache").rglob("features.npy"))) == 2 * before > 0


def test_a_new_field_and_a_new_section_leave_old_encoders_in_use_and_old_records_in_their_rows(
    run_tiny, cli, monkeypatch
):
    (old,) = run_tiny("mae", results="results")
    config = make_dataclass("Config", [("shift", float, 0.0)], bases=(MAE.Config,), frozen=True)
    section = make_dataclass("Section", [("strength", float, 0.5)], frozen=True)
    grown = make_dataclass("Grown", [("new", section, field(default_factory=section))], bases=(Settings,), frozen=True)
    monkeypatch.setattr(MAE, "Config", config)  # as a later release might
    monkeypatch.setattr(Code, "check_unpatched", lambda self: None)
    monkeypatch.setattr(resolve, "Settings", grown)

    assert run_tiny("mae", missing=True, results="results")[0]["id"] == old["id"]
    (reused,) = run_tiny("mae")
    assert "0 to run, 1 cached" in run_tiny.stderr
    assert (reused["older_code"], reused["encoder_id"]) == ([], old["encoder_id"])
    (new,) = run_tiny("mae", seeds=1, results="results")
    assert "shift" in new["settings"]["method"]
    assert "new" not in new["settings"]
    run_tiny("mae", overrides={"new.strength": 0.7, "shift": 1}, results="results")
    lines = csv.DictReader(cli("leaderboard", "--format=csv").stdout.splitlines())
    assert sorted(line["n"] for line in lines if line["column"] == "photo") == ["1", "2"]


def test_the_defaults_that_records_leave_unstated_never_change():
    sections = {"backbone": Backbone, "optimizer": Optimizer, "labels": Labels}
    sections |= {name: cls.Config for name, cls in EVALUATORS.items()}
    found = {f"{name}.{key}": value for name, cls in sections.items() for key, value in defaults(cls).items()}
    released = {"backbone.scored_pooling": "same", "optimizer.heads_first": 0.0, "optimizer.encoder_rate": 1.0}
    released |= {"knn.k": 1, "knn.temperature": 0.07, "knn.metric": "cosine", "retrieval.metric": "cosine"}
    assert found.items() >= released.items()


def test_a_graph_travels_without_classes_or_weights_and_keeps_its_keys(tiny):
    Path("mine.py").write_text(PLUGIN)
    request = RunSpec(("mine", "mae"), "folder-cross", preset="smoke", data=tiny, plugins=("mine.py",), device="cpu")
    plan = make_plan(request, open_workspace(request, Progress()))

    def keys(graph):
        return [
            (c.evaluate.pretrain.address(plan.workspace), c.evaluate.address(plan.workspace, "")) for c in graph.cells
        ]

    before, message = keys(plan.graph), pickle.dumps(plan.graph)
    assert b"udg_bench_plugin_" not in message
    assert b"torch" not in message
    assert keys(pickle.loads(message)) == before
    assert len(before) == 2 * 4 * 4


@pytest.mark.parametrize(
    ("backbone", "fractions", "is_reused"),
    [("vit_w32_d1_h2_p8", 100, True), ("vit_w32_d1_h2_p8", 9, False), ("test_resnet", 100, False)],
)
def test_probes_that_the_floor_can_move_do_not_share_a_key_with_those_from_before_it(
    run_tiny, backbone, fractions, is_reused
):
    (record,) = run_tiny(backbone=backbone, fractions=fractions, evaluator="linear")
    assert (record["evaluation"]["code_sha256"] == digest("")) == is_reused
