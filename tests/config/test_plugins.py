import json
import re
import sys
import textwrap
from pathlib import Path

import pytest
from helpers import ONE_CELL, refused

SKELETON = """
import os
import torch
from udg_bench import LoopMethod, register_method

@register_method("mine")
class Mine(LoopMethod):
    def plain(self, batch):
        return (self.encoder(batch.views[0])[:, 0] - batch.domains).square().mean()

    def loss(self, batch):
        return self.plain(batch)

"""
SMOKE = ("run", "--protocol=demo-cross", "--preset=smoke", "--device=cpu", *ONE_CELL)


def plugin(body="", path="mine.py", head=""):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(head + SKELETON + textwrap.indent(textwrap.dedent(body), "    "))
    return f"--plugin={path}"


def test_from_new_method_to_a_row_beside_dimaes(cli):
    assert "check-method my-idea --plugin my_idea.py" in cli("new-method", "my-idea").stdout
    source = Path("my_idea.py").read_text()
    assert len(source.splitlines()) <= 40
    assert cli("check-method", "my-idea", "--plugin=my_idea.py").exit_code == 0
    table = cli(*SMOKE, "--method=my-idea,dimae", "--plugin=my_idea.py").stdout
    assert {"my-idea", "DiMAE"} <= set(re.findall(r"^  (\S+) +\d+\.\d", table, re.M))
    refused(cli("new-method", "my-idea"), "my_idea.py", "exists")
    assert Path("my_idea.py").read_text() == source


@pytest.mark.parametrize("name", ["dimae", "all", "../x", 'a"b', "My Method", ""])
def test_new_method_refuses_a_taken_or_unsafe_name(cli, name):
    refused(cli("new-method", name), repr(name))
    assert not list(Path().glob("*.py"))


HOOK = "def build(self):\n    self.encoder.register_forward_hook(lambda module, inputs, z: {})"
BROKEN = {
    "nan": ("the loss is finite", "def loss(self, batch):\n    return self.plain(batch) * float('nan')"),
    "flat images": (
        "the loss is finite",
        "def loss(self, batch):\n    return self.plain(batch) / (batch.views[0].std() > 1e-3)",
    ),
    "detached": (
        "the loss reaches the encoder",
        """
        def build(self):
            self.head = torch.nn.Linear(self.encoder.width, 1)
        def loss(self, batch):
            return self.head(self.encoder(batch.views[0]).detach()).square().mean()
        """,
    ),
    "zero": ("the loss reaches the encoder", "def loss(self, batch):\n    return 0 * self.plain(batch)"),
    "dropout": ("embed is deterministic", HOOK.format("torch.nn.functional.dropout(z)")),
    "centred": ("embed is independent of the batch", HOOK.format("z - z.mean(dim=0)")),
    "unseeded": (
        "a seed repeats",
        "def loss(self, batch):\n    return self.plain(batch) * (1 + int.from_bytes(os.urandom(2)))",
    ),
    "loose state": (
        "saved state restores",
        """
        calls = 0
        def loss(self, batch):
            self.calls += 1
            return self.plain(batch) * self.calls
        """,
    ),
    "hooked": ("the saved encoder is the one that embeds", HOOK.format("2 * z")),
}


def test_the_unbroken_skeleton_passes(cli):
    assert cli("check-method", "mine", plugin()).stdout.count("  pass  ") == 7


@pytest.mark.parametrize("fault", BROKEN)
def test_each_check_fails_on_a_method_broken_that_way(cli, fault):
    check, body = BROKEN[fault]
    result = cli("check-method", "mine", plugin(body))
    assert result.exit_code == 1
    assert re.findall(r"FAIL  ([^:]+)", result.stdout)[0] == check


def test_editing_code_or_a_local_import_is_a_miss_and_a_comment_is_not(records):
    Path("my_helper.py").write_text("COLUMN = 1\n")
    body = "def loss(self, batch):\n    return self.encoder(batch.views[0])[:, COLUMN].square().mean()"
    options = (*ONE_CELL, "--method=mine", plugin(body, head="from my_helper import COLUMN\n"))
    weights = [records(*options)[0]["encoder_sha256"]]
    plugin(body + "  # a remark", head="from my_helper import COLUMN\n")
    assert records(*options)[0]["encoder_sha256"] == weights[0]
    assert "nothing to compute" in records.stderr
    Path("my_helper.py").write_text("COLUMN = 2\n")
    weights.append(records(*options)[0]["encoder_sha256"])
    assert "only because source code changed" in records.stderr
    plugin(body.replace("square", "abs"), head="from my_helper import COLUMN\n")
    assert len({*weights, records(*options)[0]["encoder_sha256"]}) == 3


def test_a_class_without_a_file_is_never_taken_from_the_cache(records):
    exec(SKELETON, {"__name__": "notebook"})
    for _ in range(2):
        records(*ONE_CELL, "--method=mine")
        assert "pretrain  1 to run" in records.stderr


def test_a_nan_stops_its_job_names_the_step_and_spares_the_others(cli):
    body = """
    calls = 0
    def loss(self, batch):
        self.calls += 1
        return self.plain(batch) * (float("nan") if self.calls == 3 else 1)
    """
    result = cli(*SMOKE, "--method=mine,mae", plugin(body), "--json", "--results=out")
    assert result.exit_code == 1
    assert "the loss is nan at step 3 of 5" in result.stderr
    assert [record["method"] for record in json.loads(result.stdout)] == ["mae"]
    assert [path.parent.name for path in Path("out").rglob("*.json")] == ["mae"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def loss(self, batch):\n    return batch.labels", "mine.py, line 15"),
        ("def pretrain(self, sources):\n    return self.encoder", "left the encoder unchanged"),
        ("def pretrain(self, sources):\n    super().pretrain(sources)", "must return self.encoder"),
        ("def setup(self, sources):\n    open('absent.txt')", "FileNotFoundError"),
        ("def embed(self, images):\n    return images", "overrides embed"),
        (HOOK.format("2 * z"), "only its weights are saved"),
    ],
)
def test_a_faulty_method_posts_no_score(cli, body, words):
    result = cli(*SMOKE, "--method=mine", plugin(body))
    assert result.exit_code == 1
    assert result.stdout == ""
    assert words in result.stderr


def test_odd_details_cost_no_finished_training(records):
    body = "def build(self):\n    self.details = {'size': torch.tensor(3), 'ratio': float('nan')}"
    (record,) = records(*ONE_CELL, "--method=mine", plugin(body), "--results=out")
    assert record["pretraining"]["details"] == {"size": "tensor(3)", "ratio": "NaN"}


def test_a_methods_prints_stay_out_of_the_json(records):
    assert (
        len(records(*ONE_CELL, "--method=mine", plugin("def build(self):\n    print('hello')", head="print('hi')\n")))
        == 1
    )


@pytest.mark.parametrize("head", ["def broken(:\n", "import not_installed_anywhere\n", "raise SystemExit(3)\n"])
def test_a_broken_plugin_is_reported_and_the_rest_works(cli, head):
    listed = cli("list", "methods", plugin(head=head))
    assert listed.exit_code == 0
    assert "dimae" in listed.stdout
    assert "mine.py, line 1" in listed.stderr
    assert cli(*SMOKE, "--method=no-pretrain", "--plugin=mine.py").exit_code == 0
    refused(cli(*SMOKE, "--method=mine", "--plugin=mine.py"), "mine.py, line 1")


def test_a_duplicate_name_is_reported_and_never_guessed(cli):
    Path("twin.py").write_text(SKELETON.replace('"mine"', '"mae"'))
    listed = cli("list", "methods", "--plugin=twin.py")
    assert listed.exit_code == 0
    assert "'mae' is defined twice" in listed.stderr
    refused(cli(*SMOKE, "--method=mae", "--plugin=twin.py"), "defined twice", "twin.py")
    assert cli(*SMOKE, "--method=no-pretrain", "--plugin=twin.py").exit_code == 0


def test_recipes_in_the_users_methods_folder(cli, records):
    Path("methods").mkdir()
    Path("methods/code.py").write_text(SKELETON.replace('@register_method("mine")', ""))
    Path("methods/own.toml").write_text('class = "code.py:Mine"\nreconstructed = true\n[optimizer]\nlr = 0.01\n')
    Path("methods/mae-half.toml").write_text(
        'class = "udg_bench.methods.mae:MAE"\n[method]\nmask_ratio = 0.5\ndecoder_depth = 1\n'
    )
    Path("methods/typo.toml").write_text('class = "a:B"\nneeds_vti = true\n')
    own, half = records(*ONE_CELL, "--method=own,mae-half")
    assert own["settings"]["optimizer"]["lr"] == 0.01
    assert half["settings"]["method"]["mask_ratio"] == 0.5
    assert "Did you mean 'needs_vit'?" in records.stderr
    assert "own †" in cli(*SMOKE, "--method=own").stdout


def test_an_installed_package_registers_through_its_entry_point(cli, records, monkeypatch):
    plugin(path="site/lab_methods.py")
    Path("site/lab-1.0.dist-info").mkdir()
    Path("site/lab-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
    Path("site/lab-1.0.dist-info/entry_points.txt").write_text(
        "[udg_bench.methods]\nmine = lab_methods\nlost = lab_lost\n"
    )
    monkeypatch.syspath_prepend(Path("site").resolve())
    try:
        listed = cli("list", "methods", "--json")
        assert json.loads(listed.stdout)[-1].items() >= {"name": "mine", "origin": "package"}.items()
        assert "'lost'" in listed.stderr
        assert records(*ONE_CELL, "--method=mine")[0]["method"] == "mine"
    finally:
        sys.modules.pop("lab_methods", None)


def test_no_built_in_name_can_be_taken_so_a_broken_plug_in_is_never_stood_in_for(cli):
    cli("new-method", "mine")
    Path("mine.py").write_text(Path("mine.py").read_text().replace('"mine"', '"dino"'))
    refused(cli("run", "--method=dino", "--protocol=demo-cross", "--preset=smoke", "--plugin=mine.py"), "defined twice")
