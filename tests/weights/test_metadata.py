"""Heads, pooling, normalization and image size come from the file or the user, and are never assumed."""

import argparse
import json
import re
import shlex
from pathlib import Path

import pytest
import timm
import torch
from checkpoints import (
    BARE_SETTINGS,
    IMAGES,
    NORMALIZED,
    TINY,
    assert_features,
    imported,
    load,
    perturbed,
    saved,
    tiny_vit,
    under,
    zeros,
)
from torchvision.transforms import Normalize

from udg_bench.config import lookup
from udg_bench.errors import UserError
from udg_bench.report.commands import row_command
from udg_bench.report.row_identity import Result
from udg_bench.runner.rows import weights_request
from udg_bench.store.results import read_record

SMALL = "vit_small_patch16_224"


@pytest.fixture(autouse=True)
def one_block(monkeypatch):
    """A ViT-S of one block behaves as one of twelve, in a twelfth of the time."""
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **given: create(name, **({"depth": 1} if "small" in name else {}) | given)
    )


def small(name=SMALL, size=32, **changes):
    return perturbed(timm.create_model(name, img_size=size, num_classes=0, **changes))


def asked_for(error):
    """Return the first flags of each group in an error message."""
    return [word for line in re.findall(r":\n +(--.*)", error) for word in shlex.split(line)]


def test_no_layout_tells_the_heads_pooling_or_normalization_of_a_vit_small():
    model = small(num_heads=12)
    state = model.state_dict()
    for content in (
        {"state_dict": under("module.base_encoder.", state)},
        {"state_dict": state, "arch": "vit_small"},
        {"state_dict": state, "arch": SMALL},
        {"state_dict": under("backbone.", state) | under("momentum_backbone.", zeros(state))},
        {"teacher": under("backbone.", state), "args": argparse.Namespace(arch="vit_small")},
    ):
        torch.save(content, "weights.pth")
        with pytest.raises(UserError, match=r"(?s)heads=6.*heads=12.*pooling=token.*normalization=imagenet"):
            imported("weights.pth", SMALL)
        assert_features(load("weights.pth", SMALL, heads=12, **BARE_SETTINGS).embed(IMAGES), model(NORMALIZED))


@pytest.mark.parametrize("name", [SMALL, "resnet18"])
def test_one_message_lists_every_flag_and_the_run_with_them_can_be_repeated(cli, tiny, name):
    model = small(size=48) if name == SMALL else timm.create_model(name)
    torch.save({"model": model.state_dict(), "adapter": torch.ones(3)}, "weights.pth")
    run = ["run", "--method=no-pretrain", "--protocol=folder-cross", "--preset=smoke", f"--data={tiny}"]
    run += [f"--backbone={name}", "--targets=art", "--shots=1", "--results=r"]
    flags = [flag.replace("=224", "=48") for flag in asked_for(cli(*run, "--init=weights.pth").stderr)]
    assert flags[:2] == ["--init", "weights.pth#model"]
    assert ", 48 px," in cli.verbatim(*run, *flags).stderr

    # Older releases assumed these settings and did not record them. Such a record must still rerun.
    (path,) = Path("r").rglob("*.json")
    record = json.loads(path.read_text())
    record["settings"]["backbone"] |= {"heads": 0, "pooling": "auto", "normalization": "auto"}
    path.write_text(json.dumps(record))
    assert "It agrees: the same score" in cli("rerun", path, f"--data={tiny}", "--init=weights.pth#model").stdout


def test_any_mean_and_std_can_be_given():
    model, mean, std = tiny_vit(), (0.7, 0.5, 0.6), (0.1, 0.2, 0.3)
    found = saved(model.state_dict(), normalization="auto", mean=mean, std=std)
    assert_features(found.encoder.embed(IMAGES), model(Normalize(mean, std)(IMAGES)))
    assert_features(saved(model.state_dict(), normalization="none").encoder.embed(IMAGES), model(IMAGES))
    for settings, words in (
        ({"mean": 0.5}, "both"),
        ({"mean": (124, 116, 104), "std": (58, 57, 57)}, "by 255"),
        ({"mean": 0.5, "std": 0.0}, "above 0"),
        ({"mean": (0.5, 0.5), "std": 0.5}, "one number or three"),
        ({"mean": 0.5, "std": 0.5, "normalization": "half"}, "either"),
    ):
        with pytest.raises(UserError, match=words):
            imported("weights.pth", **settings)


def test_weights_run_at_their_own_size_unless_the_user_sets_one(run_tiny, tiny, cli):
    torch.save(tiny_vit(img_size=48).state_dict(), "weights.pth")
    options = {"init": "weights.pth", "backbone": TINY, "results": "r"}
    facts = {f"backbone.{key}": value for key, value in BARE_SETTINGS.items()}
    Path("sized.toml").write_text("presets.smoke.backbone.image_size = 24")
    records = [
        *run_tiny(**options, overrides=facts),
        *run_tiny(**options, overrides=facts | {"backbone.image_size": 32}),
        *run_tiny(**options, overrides=facts | {"backbone.image_size": 40}),
        *run_tiny(**options, overrides=facts, protocol="sized.toml"),
    ]
    assert [record["encoder"]["image_size"] for record in records] == [48, 32, 40, 24]
    assert [record["settings"]["backbone"]["image_size"] for record in records] == [48, 32, 40, 24]
    for record in map(read_record, Path("r/runs/folder-cross").rglob("*.json")):
        again = cli(*shlex.split(row_command(Result(record)))[1:], f"--data={tiny}", "--targets=photo", "--json")
        assert json.loads(again.stdout)[0]["id"] == record.id


def test_a_presets_size_is_for_its_own_weights():
    def is_sized(preset, **overrides):
        return weights_request(lookup.preset_chain(preset), {f"backbone.{k}": v for k, v in overrides.items()}).sized

    assert is_sized("small")
    assert is_sized("small", init="imagenet")
    assert is_sized("small", init="scratch")
    assert not is_sized("laptop", init="hf-hub:facebook/dinov2-small")
    assert not is_sized("paper", name="vit_base_patch16_384")


@pytest.mark.parametrize(
    ("arguments", "pixels", "built"),
    [
        ({"model": f"{SMALL}.dino"}, NORMALIZED, {}),
        ({"model": f"hf-hub:timm/{SMALL}.dino"}, NORMALIZED, {}),
        ({"model": SMALL}, 2 * IMAGES - 1, {}),
        ({"model": f"{SMALL}.dino", "mean": [0.25], "std": (0.5, 0.5, 0.5)}, 2 * IMAGES - 0.5, {}),
        ({"model": SMALL, "model_kwargs": {"num_heads": 3}}, 2 * IMAGES - 1, {"num_heads": 3}),
    ],
)
def test_a_timm_training_checkpoint_is_run_as_it_was_trained(arguments, pixels, built):
    model = small(**built)
    namespace = argparse.Namespace(**{"mean": None, "std": None} | arguments)
    torch.save({"arch": namespace.model, "state_dict": model.state_dict(), "args": namespace}, "weights.pth")
    assert_features(load("weights.pth", named=False, size=None).embed(IMAGES), model(pixels))


def test_a_timm_training_checkpoint_names_its_architecture_unless_the_user_does():
    content = {"arch": f"{SMALL}.dino", "state_dict": small().state_dict()}
    assert saved(content, named=False).encoder.spec.name == f"{SMALL}.dino"
    with pytest.raises(UserError, match=r"backbone\.normalization"):
        imported("weights.pth", "deit_small_patch16_224")
    with pytest.raises(UserError, match=r"do not fit.*--backbone"):
        imported("weights.pth")


def test_dinov2_with_registers_as_its_authors_save_it():
    name, images = "vit_small_patch14_reg4_dinov2", IMAGES[..., :28, :28]
    model, position = small(name, 28), torch.randn(1, 1, 384)
    state = dict(model.state_dict())
    state["register_tokens"], state["mask_token"] = state.pop("reg_token"), position[0]
    state |= {"cls_token": state["cls_token"] - position, "pos_embed": torch.cat([position, state["pos_embed"]], 1)}
    assert_features(saved(state, name, size=28).encoder.embed(images), model(NORMALIZED[..., :28, :28]))
    with pytest.raises(UserError, match=r"first: register_tokens.*--backbone"):
        imported("weights.pth", "vit_small_patch14_dinov2", size=28)
