"""A subclass of a method inherits that method's recipe."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import ALL_METHODS, make_method, refused

import udg_bench
from udg_bench.config import lookup
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.runner.identity import code_of
from udg_bench.runner.rows import Resolver
from udg_bench.runner.trial import pretrain

HEAD = "from dataclasses import dataclass\nfrom udg_bench import method_class, register_method\n"
EVALUATOR_CODE = {name: code_of(cls) for name, cls in EVALUATORS.items()}
DIMAE = "method_class('dimae')"


def subclass(parent, name="child", body=None, **recipe):
    return udg_bench.register_method(name, **recipe)(type(name, (parent,), {"__module__": __name__, **(body or {})}))


def settings(name, preset="laptop", family="vit", plugins=None):
    recipe = (plugins or lookup.Plugins()).methods[name]
    code = code_of(udg_bench.config.plugins.load_class(recipe))
    return Resolver(lookup.preset_chain(preset), EVALUATOR_CODE).row(recipe, code, family, {}, {}).all_settings()


def changes(name, parent, preset="laptop", family="vit"):
    own, inherited = settings(name, preset, family), settings(parent, preset, family)
    return {key: value for key, value in own.items() if value != inherited[key]}


@pytest.mark.parametrize("name", ALL_METHODS)
def test_an_empty_subclass_reaches_its_parents_weights_bit_for_bit(name):
    subclass(udg_bench.method_class(name))
    parent, child = (pretrain(*make_method(one, n_domains=2, steps=2, images=28)) for one in (name, "child"))
    assert child.sha256() == parent.sha256()


def test_an_empty_subclass_has_its_parents_settings_search_and_needs_at_every_preset():
    for name in ALL_METHODS:
        subclass(udg_bench.method_class(name), f"my-{name}")
    plugins = lookup.Plugins()
    for name in ALL_METHODS:
        parent, child = plugins.methods[name].table, plugins.methods[f"my-{name}"].table
        assert child.dimensions() == parent.dimensions()
        for key in ("needs_vit", "uses_domains", "reconstructed", "evaluator", "version"):
            assert getattr(child, key) == getattr(parent, key)
        assert (child.title, child.citation) == ("", "")
        for preset in ("paper", "small", "smoke"):
            for family in ("vit", "resnet"):
                assert settings(f"my-{name}", preset, family, plugins) == settings(name, preset, family, plugins)


def test_a_run_gives_a_subclass_in_a_file_its_parents_encoder_and_evaluator(run_tiny):
    classes = [f"@register_method('my-{n}')\nclass My{n}(method_class('{n}')): pass\n" for n in ("dimae", "erm")]
    Path("mine.py").write_text(HEAD + "".join(classes))
    dimae, mine = run_tiny("dimae,my-dimae", plugins="mine.py")
    assert mine["encoder_sha256"] == dimae["encoder_sha256"]
    assert [record["evaluator"] for record in run_tiny("my-erm", plugins="mine.py")] == ["finetune"]


@pytest.mark.parametrize("preset", ["smoke", "small", "paper"])
def test_what_a_subclass_states_wins_over_its_parents_presets(preset):
    subclass(udg_bench.method_class("dimae"), optimizer={"lr": 0.007}, method={"decoder_depth": 3})
    assert changes("child", "dimae", preset) == {"optimizer.lr": 0.007, "method.decoder_depth": 3}
    subclass(udg_bench.method_class("byol"), "on-vit", vit={"optimizer": {"lr": 0.007}})
    assert changes("on-vit", "byol", preset) == {"optimizer.lr": 0.007}
    assert changes("on-vit", "byol", preset, "resnet") == {}


def test_only_recipes_with_shared_defaults_take_the_presets_optimizer():
    published = {"name": "sgd", "lr": 0.3}
    subclass(udg_bench.LoopMethod, "own", optimizer=published)
    subclass(udg_bench.LoopMethod, "shared", optimizer=published, shared_defaults=True)
    assert changes("shared", "own", "paper") == {}
    assert changes("shared", "own", "small") == {
        "optimizer.name": "adamw",
        "optimizer.lr": 1e-3,
        "optimizer.warmup": 0.1,
    }


def test_a_subclass_of_a_users_method_inherits_through_it():
    middle = subclass(udg_bench.method_class("mae"), "middle", optimizer={"lr": 0.007}, version=2)
    subclass(middle, presets={"laptop": {"method": {"mask_ratio": 0.5}}}, version=3)
    assert changes("child", "mae") == {"optimizer.lr": 0.007, "method.mask_ratio": 0.5}
    assert changes("child", "mae", "paper") == {"optimizer.lr": 0.007}
    assert lookup.Plugins().methods["child"].table.version == 4


def test_a_subclasss_search_adds_to_its_parents():
    dimae = udg_bench.method_class("dimae")
    subclass(dimae, search={"mask_ratio": [0.5, 0.75], "optimizer.weight_decay": [0, 0.1]})
    subclass(dimae, "fixed", search={})
    methods = lookup.Plugins().methods
    space = methods["child"].table.dimensions()
    assert set(space) == {*methods["dimae"].table.dimensions(), "optimizer.weight_decay"}
    assert space["method.mask_ratio"].values == (0.5, 0.75)
    assert methods["fixed"].table.dimensions() == {}


def test_recipe_files_inherit_from_a_built_in_class_and_from_each_other(cli):
    Path("methods").mkdir()
    Path("methods/code.py").write_text(f"{HEAD}class Mine({DIMAE}): pass\nclass More(Mine): pass\n")
    Path("methods/mine.toml").write_text('class = "code.py:Mine"\n[optimizer]\nlr = 0.007\n')
    Path("methods/more.toml").write_text('class = "code.py:More"\n[method]\nmask_ratio = 0.5\n')
    Path("methods/same.toml").write_text('class = "udg_bench.methods.mae:MAE"\n[search]\nmask_ratio = [0.5, 0.6]\n')
    assert changes("more", "dimae") == {"optimizer.lr": 0.007, "method.mask_ratio": 0.5}
    assert changes("same", "mae") == {}
    assert list(lookup.Plugins().methods["same"].table.dimensions()) == ["method.mask_ratio"]

    Path("methods/other.toml").write_text('class = "code.py:Mine"\n')
    refused(cli("settings", "more"), "has several: mine, other")
    listed = cli("list", "methods", "--json")
    assert [item["name"] for item in json.loads(listed.stdout)][-3:] == ["mine", "other", "same"]
    assert "'more' would inherit" in listed.stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("@dataclass(frozen=True)\n    class Config(Parent.Config):\n        decoder_depth: int = 3", ""),
        ("@dataclass(frozen=True)\n    class Config:\n        weight: float = 1.0", "Derive it from the parent's"),
        ("@dataclass(frozen=True)\n    class Config(Parent.Config):\n        decoder_depth = 3", "would ignore"),
        ("class Config(Parent.Config):\n        decoder_depth: int = 3", "would ignore"),
    ],
)
def test_a_new_default_in_a_config_takes_effect_or_is_refused(cli, config, words):
    Path("mine.py").write_text(f"{HEAD}Parent = {DIMAE}\n@register_method('mine')\nclass Mine(Parent):\n    {config}\n")
    result = cli("settings", "mine", "--plugin=mine.py", "--json")
    if words:
        refused(result, words)
    else:
        assert json.loads(result.stdout)["method.decoder_depth"] == 3


def test_a_parents_named_terms_may_stand_under_one_name():
    parent = udg_bench.method_class("msn")
    subclass(parent, body={"loss": lambda self, batch: {"msn": parent.loss(self, batch), "mine": torch.tensor(2.0)}})
    (msn, sources), (child, _) = make_method("msn"), make_method("child")
    terms = child._terms_at(sources, 0)
    assert list(terms) == ["loss", "loss/msn/cross_entropy", "loss/msn/me_max", "loss/mine"]
    torch.testing.assert_close(terms["loss"], msn.loss_at(sources, 0) + 2)


def test_an_unknown_parent_gets_the_nearest_name():
    with pytest.raises(udg_bench.UserError, match="Did you mean 'dimae'"):
        udg_bench.method_class("dimea")


def test_all_that_the_manual_offers_for_reuse_exists():
    page = (Path(__file__).parents[2] / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?`) \| (.*) \|$", page.partition("| What you can reuse |")[2].partition("\n#")[0], re.M)
    assert len(rows) == 9
    for parents, offers in rows:
        methods = [make_method(name, images=28)[0] for name in re.findall(r"`(.*?)`", parents)]
        for member in re.findall(r"`self\.(\w+)", offers):
            assert any(hasattr(method, member) for method in methods), (parents, member)
