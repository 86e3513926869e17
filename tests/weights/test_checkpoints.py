"""Finding a backbone in other projects' checkpoints."""

import argparse
import json
import random
import re
import shlex
from pathlib import Path, PosixPath

import numpy as np
import pytest
import timm
import torch
from checkpoints import (
    BARE_FLAGS,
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
from helpers import ONE_CELL, make_method, refused
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import save_file

from udg_bench.errors import UserError
from udg_bench.weights import files

ARGUMENTS = argparse.Namespace(lr=0.1, output=PosixPath("out"))
SMOKE = ("run", "--method=no-pretrain", "--protocol=demo-cross", "--preset=smoke", *ONE_CELL)


X = torch.zeros(3)
LAYOUTS = {
    "mae": lambda s: {
        "model": s | {"mask_token": X, "decoder_pos_embed": X, "decoder_blocks.0.norm1.weight": X},
        "args": ARGUMENTS,
    },
    "moco-v2": lambda s: {
        "state_dict": under("module.encoder_k.", zeros(s))
        | under("module.encoder_q.", s | {"fc.0.weight": X})
        | {"module.queue": X}
    },
    "moco-v3": lambda s: {
        "state_dict": under("module.base_encoder.", s | {"head.0.weight": X})
        | under("module.momentum_encoder.", zeros(s))
    },
    "dino": lambda s: s,
    "dino, full": lambda s: {
        "student": under("module.backbone.", zeros(s)),
        "teacher": under("backbone.", s) | {"head.mlp.0.weight": X},
        "args": ARGUMENTS,
        "loss": np.float64(1),
    },
    "solo-learn": lambda s: {
        "state_dict": under("backbone.", s) | under("momentum_backbone.", zeros(s)) | {"classifier.weight": X}
    },
    "solo-learn, old": lambda s: {"state_dict": under("encoder.", s) | {"projector.0.weight": X}},
    "lightly": lambda s: {"state_dict": under("backbone.vit.", s) | {"backbone.mask_token": X}},
    "lightly, moco": lambda s: {"state_dict": under("backbone.", s) | under("backbone_momentum.", zeros(s))},
    "lightning": lambda s: {"state_dict": under("backbone.", s)},
    "swav": lambda s: under("module.", s | {"projection_head.0.weight": X, "prototypes.weight": X}),
    "domainbed": lambda s: {
        "model_dict": under("featurizer.network.", s)
        | under("network.0.network.", s)
        | {"classifier.weight": X + 1, "network.1.weight": X + 1}
    },
    "lightning, compiled": lambda s: {"state_dict": under("backbone._orig_mod.", s)},
    "lightning, dino": lambda s: {"state_dict": under("student_backbone.", zeros(s)) | under("teacher_backbone.", s)},
    "byol-pytorch": lambda s: (
        under("net.", s) | under("online_encoder.net.", s) | under("target_encoder.net.", zeros(s))
    ),
    "blocks compiled one by one": lambda s: {re.sub(r"^blocks.\d.", r"\g<0>_orig_mod.", k): v for k, v in s.items()},
    "dinov2, training": lambda s: {
        "model": under("student.backbone.", zeros(s))
        | under("teacher.backbone.", {re.sub(r"^blocks.(\d)", r"blocks.\1.\1", k): v for k, v in s.items()})
    },
    "timm": lambda s: {
        "state_dict": zeros(s),
        "state_dict_ema": under("_orig_mod.", s | {"head.weight": X}),
        "args": ARGUMENTS,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_saved_models_features(layout):
    model = tiny_vit()
    found = saved(LAYOUTS[layout](model.state_dict()))
    assert_features(found.encoder.embed(IMAGES), model(NORMALIZED))


@pytest.mark.parametrize("name", [TINY, "test_resnet", "test_convnext"])
def test_any_containers_prefixes_and_heads_give_the_same_features(name):
    model = tiny_vit() if name == TINY else perturbed(timm.create_model(name, num_classes=0))
    expected, draw = model(NORMALIZED), random.Random(0)

    def word():
        made_up = "".join(draw.choices("xyzé -", k=4))
        return draw.choice([made_up, made_up, "module", "_orig_mod", "0", "model", "blocks", "layer1", "net"])

    def heads():
        names = [
            f"{draw.choice(['head', 'proj', 'decoder'])}.{word()}.{draw.choice(['weight', 'bias', 'conv1.weight'])}"
            for _ in range(draw.randrange(3))
        ]
        return {name: torch.ones(draw.choice([(32,), (8, 32), (8, 3, 3, 3)])) for name in names}

    for _ in range(12 if name == TINY else 4):
        content = dict(model.state_dict())
        for _ in range(draw.randrange(4)):
            content = under(word() + draw.choice("..._/"), content | heads())
        for _ in range(draw.randrange(4)):
            content = draw.choice(
                [{word(): content, "epoch": 3, "optimizer": heads()}, {7: content}, [{"epoch": 3}, content]]
            )
        assert_features(saved(content, name).encoder.embed(IMAGES), expected)


def test_two_networks_that_no_layout_ranks_are_both_named_and_either_can_be_chosen():
    first = tiny_vit().state_dict()
    second = first | {"cls_token": first["cls_token"] + 1}
    content = {"nets": under("left.", first) | under("right side.", second)}
    with pytest.raises(UserError, match="2 different networks") as error:
        saved(content)
    options = [shlex.split(line)[1] for line in str(error.value).splitlines()[2:]]
    assert options == ["weights.pth#nets/left", "weights.pth#nets/right side"]
    for option, state in zip([*options, "weights.pth#left"], (first, second, first), strict=True):
        found = imported(option, **BARE_SETTINGS)
        assert torch.equal(found.encoder.backbone.cls_token, state["cls_token"])
        assert found.label.startswith(f"file:{option}@")
    with pytest.raises(UserError, match=r"(?s)No part 'middle'.*#nets/left"):
        imported("weights.pth#middle")
    torch.save(first, "run#1.pth")
    assert imported("run#1.pth", **BARE_SETTINGS).label.startswith("file:run#1.pth@")


def test_the_notes_say_which_part_was_taken_and_why():
    state = tiny_vit().state_dict()
    content = LAYOUTS["dino, full"](state)
    assert "from teacher/backbone (not student/module.backbone, following DINO" in saved(content).notes[0]
    assert not saved(content, part="#student").encoder.backbone.cls_token.any()
    assert "ignored: projection_head, prototypes" in saved(LAYOUTS["swav"](state)).notes[0]


UNKNOWN_TENSORS = {
    "lora": lambda s: under("backbone.", s) | {"lora.0.qkv.proj.weight": X},
    "LoRA_proj": lambda s: under("backbone.", s) | {"LoRA_proj.weight": X},
    "adapter": lambda s: s | {"adapter.fc.weight": X},
    "prompts": lambda s: {"state_dict": under("backbone.", s), "prompts": torch.ones(1, 4, 32)},
    "normalize": lambda s: under("model.", s) | {"normalize.mean": X},
    "pixel_mean": lambda s: under("model.", s) | {"pixel_mean": torch.ones(1)},
    "input_proj": lambda s: under("model.", s) | {"input_proj.weight": X},
    "neck": lambda s: under("net.backbone.", s) | {"net.neck.weight": X, "net.head.weight": X + 1},
    "ema": lambda s: {"model": s, "ema": {"shadow_params": list(zeros(s).values())}},
    "optimizer_states": lambda s: {"state_dict": s, "optimizer_states": [{"ema": list(zeros(s).values())}]},
    "teacher": lambda s: {"teacher": tiny_vit(depth=1).state_dict(), "student": s},
}


@pytest.mark.parametrize("name", UNKNOWN_TENSORS)
def test_any_other_tensor_stops_the_run_until_the_part_is_named(name):
    model = tiny_vit()
    with pytest.raises(UserError, match=f"tensors under {name}\\.") as error:
        saved(UNKNOWN_TENSORS[name](model.state_dict()))
    _, init = shlex.split(str(error.value).splitlines()[-1])
    assert_features(load(init, **BARE_SETTINGS).embed(IMAGES), model(NORMALIZED))


@pytest.mark.parametrize("names", [("model", "model_ema"), ("model", "swa"), ("student", "ema"), ("a", "b")])
def test_a_second_network_that_no_layout_decides_is_never_passed_over(names):
    state = tiny_vit().state_dict()
    with pytest.raises(
        UserError, match=r"(?s)2 different networks" + "".join(f".*#{n}'" for n in sorted(names, key=len))
    ):
        saved(dict(zip(names, (state, zeros(state)), strict=True)))


def test_the_training_state_is_named_and_ignored():
    model = tiny_vit(num_classes=3)
    optimizer = torch.optim.AdamW(model.parameters())
    model(IMAGES).sum().backward()
    optimizer.step()
    rest = {"optimizer": optimizer.state_dict(), "rng_state": torch.get_rng_state(), "best_acc1": torch.tensor(0.5)}
    assert saved({"model": model.state_dict(), **rest}).notes[0].endswith("best_acc1, head, optimizer, rng_state")


def test_a_resnet_with_another_stem_is_sent_to_evaluate():
    state = timm.create_model("resnet18").state_dict() | {"conv1.weight": torch.ones(64, 3, 3, 3)}
    with pytest.raises(UserError, match=r"udg_bench\.evaluate") as error:
        saved(state, "resnet18")
    assert "--backbone" not in str(error.value)


def test_a_container_that_holds_itself_is_refused(monkeypatch):
    monkeypatch.setattr(files, "MAX_ENTRIES", 1000)
    content = {"x": X}
    content["a"] = content["b"] = content
    with pytest.raises(UserError, match="limit of 1,000 entries"):
        saved(content)


@pytest.mark.parametrize("layout", ["moco-v2", "numbered"])
def test_resnets_from_torchvision(layout):
    from torchvision.models import resnet18

    model = perturbed(resnet18())
    model.fc = torch.nn.Identity()
    numbered = {"state_dict": under("backbone.", torch.nn.Sequential(*list(model.children())[:-1]).state_dict())}
    torch.save(numbered if layout == "numbered" else LAYOUTS[layout](model.state_dict()), "weights.ckpt")
    assert_features(load("weights.ckpt", "resnet18", normalization="imagenet").embed(IMAGES), model(NORMALIZED))
    with pytest.raises(UserError, match="Name their architecture with --backbone"):
        load("weights.ckpt")


def test_a_fine_tuned_mae_keeps_its_pooling_and_norm():
    model = tiny_vit(global_pool="avg")
    torch.save({"model": model.state_dict()}, "weights.pth")
    assert_features(load("weights.pth", normalization="imagenet").embed(IMAGES), model(NORMALIZED))


def test_mean_pooling_uses_the_pretrained_final_norm():
    model = tiny_vit()
    save_file(model.state_dict(), "weights.safetensors")
    assert_features(
        load("weights.safetensors", pooling="mean", normalization="imagenet").embed(IMAGES),
        model.forward_features(NORMALIZED)[:, 1:].mean(1),
    )


def test_a_bare_checkpoint_at_another_size_has_timms_position_embeddings():
    model = tiny_vit(img_size=64)
    expected = timm.layers.resample_abs_pos_embed(model.pos_embed, [4, 4])
    assert torch.equal(saved(model.state_dict()).encoder.backbone.pos_embed, expected)


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (lambda: {"my_net.weight": X}, "0 of 30 tensors match"),
        (lambda: {"a": under("net.", tiny_vit(depth=1).state_dict())}, "in a/net, 18 of 30 tensors match"),
        (lambda: tiny_vit().state_dict() | {"storage_tokens": torch.ones(1, 4, 32)}, "1 unexpected"),
        (lambda: tiny_vit(pre_norm=True).state_dict() | {"patch_embed.proj.bias": torch.ones(32)}, "2 unexpected"),
        (lambda: tiny_vit(depth=1).state_dict(), "18 of 30 tensors match, 12 missing"),
        (lambda: tiny_vit(depth=3).state_dict(), "12 unexpected"),
        (lambda: tiny_vit(init_values=1.0).state_dict(), "4 unexpected"),
        (lambda: tiny_vit(patch_size=16).state_dict(), "patch_embed.proj.weight is (32, 3, 16, 16)"),
        (lambda: tiny_vit().state_dict() | {"cls_token": torch.full((1, 1, 32), torch.nan)}, "not finite"),
        (lambda: [1, 2], "not a state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused_with_counts(state, words):
    with pytest.raises(UserError, match=re.escape(words)):
        saved(state())


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_a_pickle_that_would_run_code_and_damaged_files_are_refused(cli):
    torch.save({"model": tiny_vit().state_dict(), "extra": LeavesAMark()}, "weights.pth")
    refused(cli(*SMOKE, "--backbone", TINY, "--init=weights.pth"), "a pickle can run any code")
    assert not Path("mark").exists()
    save_file(tiny_vit().state_dict(), "whole")
    for content in (b"", b"<html>", Path("weights.pth").read_bytes()[:5000], Path("whole").read_bytes()[:5000]):
        Path("bad.pth").write_bytes(content)
        refused(cli(*SMOKE, "--init=bad.pth"), "bad.pth", "damaged")


def test_weights_that_cannot_be_had_are_an_error_not_a_random_start(cli, monkeypatch):
    def offline(*args, **kwargs):
        raise LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(files, "hf_hub_download", offline)
    refused(cli(*SMOKE, "--preset=paper"), "timm/deit_small_patch16_224.fb_in1k", "--init FILE", "--preset laptop")


@pytest.mark.parametrize("name", ["dimae", "moco-v3", "diul"])
def test_imported_weights_survive_a_methods_construction(name):
    model = tiny_vit()
    torch.save(model.state_dict(), "weights.pth")
    method, _ = make_method(
        name, backbone=TINY, init="weights.pth", overrides={f"backbone.{k}": BARE_SETTINGS[k] for k in BARE_SETTINGS}
    )
    assert_features(method.embed(IMAGES), model(NORMALIZED))


def test_a_changed_weight_file_is_a_miss_and_its_path_is_not_recorded(records, tiny, tmp_path):
    done, cell = [], ("--method=no-pretrain", "--protocol=folder-cross", "--data", tiny, *ONE_CELL)
    for shift in (0, 1):
        state = tiny_vit().state_dict()
        torch.save(state | {"cls_token": state["cls_token"] * shift}, "weights.pth")
        done += records(*cell, "--backbone", TINY, "--init", tmp_path / "weights.pth", *BARE_FLAGS)
    assert all(done[0][key] != done[1][key] for key in ("init", "cell_id", "encoder_sha256"))
    assert done[0]["init"].startswith("file:weights.pth@")
    assert "/" not in json.dumps(done)
