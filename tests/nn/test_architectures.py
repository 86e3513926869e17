"""Backbones that are neither a plain ViT nor a ResNet."""

from pathlib import Path

import pytest
import timm
import torch
from checkpoints import IMAGES, NORMALIZED, assert_features, imported, load, perturbed, saved, under
from safetensors.torch import save_file

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError
from udg_bench.nn.architectures import family, specify
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.scratch import random_encoder

SWIN = "swin_tiny_patch4_window7_224"


def scratch(name, size=32, **settings):
    return random_encoder(specify(name, Backbone(name, "scratch", size, **settings)), 0)


@pytest.fixture
def small_swin(monkeypatch):
    create, sizes = timm.create_model, {"embed_dim": 8, "depths": (2, 1), "num_heads": (1, 2)}
    monkeypatch.setattr(timm, "create_model", lambda name, **given: create(name, **sizes | given))


@pytest.mark.parametrize(
    ("name", "width", "pooling", "layer"),
    [
        ("test_convnext", 64, "mean", "vit"),
        ("test_efficientnet", 256, "mean", "resnet"),
        ("mobilenetv3_small_050", 1024, "mean", "resnet"),  # its head widens 288 channels
        ("convit_tiny", 192, "token", "vit"),
    ],
)
def test_a_timm_model_keeps_its_features_through_import_and_saving(name, width, pooling, layer):
    model = perturbed(timm.create_model(name, num_classes=3, **{"img_size": 32} if "convit" in name else {}))
    timm.models._hub.save_for_hf(model, "model", safe_serialization=True)
    config = model.pretrained_cfg
    pixels = (IMAGES - torch.tensor(config["mean"]).view(3, 1, 1)) / torch.tensor(config["std"]).view(3, 1, 1)
    encoder = load("model", named=False)
    assert_features(encoder.embed(IMAGES), model.forward_head(model.forward_features(pixels), pre_logits=True))
    assert (encoder.width, encoder.spec.pooling, family(name), encoder.is_vit) == (width, pooling, layer, False)
    encoder.save(Path("saved"))
    assert load("saved", named=False).identity() == encoder.identity()


@pytest.mark.filterwarnings("ignore::UserWarning:timm.layers.interpolate")
def test_a_swins_tables_are_resized_as_timm_resizes_them(small_swin):
    save_file(perturbed(timm.create_model(SWIN)).state_dict(), "swin.safetensors")
    theirs = timm.create_model(
        SWIN, pretrained=True, pretrained_cfg_overlay={"file": "swin.safetensors"}, img_size=32, num_classes=0
    )
    found = imported("swin.safetensors", SWIN, normalization="imagenet")
    assert_features(found.encoder.embed(IMAGES), theirs.eval()(NORMALIZED))
    with pytest.raises(UserError, match="built for one image size, 32"):
        found.encoder(IMAGES[..., :16, :16])
    with pytest.raises(UserError, match=r"patch_embed\.proj\.weight is \(8, 3, 2, 2\)"):
        saved(timm.create_model(SWIN, patch_size=2).state_dict(), SWIN)


def test_another_librarys_names_are_converted_by_timm():
    from torchvision.models import regnet_x_400mf

    model = perturbed(regnet_x_400mf())
    found = saved({"state_dict": under("net.", model.state_dict())}, "regnetx_004_tv")
    model.fc = torch.nn.Identity()
    assert_features(found.encoder.embed(IMAGES), model(NORMALIZED))


def test_a_model_with_shared_layers_is_saved_and_loaded():
    encoder = scratch("test_convnext")
    encoder.backbone.head.norm.bias = encoder.backbone.head.norm.weight
    encoder.save(Path("saved"))
    assert torch.equal(Encoder.load(Path("saved")).embed(IMAGES), encoder.embed(IMAGES))


def test_a_model_that_caches_in_evaluation_mode_follows_its_weights():
    encoder = scratch("test_convnext")
    levit = timm.create_model("levit_128s", img_size=32, num_classes=0, depth=(1, 1, 1))
    encoder.backbone = perturbed(levit)
    encoder.embed(IMAGES)
    for name, value in levit.state_dict().items():
        if "attention_biases" in name:
            value.normal_(std=10)
    assert_features(encoder.embed(IMAGES), levit.train().eval()(NORMALIZED), 1e-5)


@pytest.mark.parametrize(
    ("name", "size", "settings", "words"),
    [
        ("test_convnext", 8, {}, "cannot take images of 8 pixels.*backbone.image_size=160"),
        ("test_convnext", 32, {"pooling": "token"}, "offers no class token"),
        ("test_convnext", 32, {"heads": 4}, "test_convnext is not one"),
        ("convnxt_tiny", 32, {}, "Did you mean 'convnext_tiny'"),
    ],
)
def test_what_a_model_cannot_do_is_refused(name, size, settings, words):
    with pytest.raises(UserError, match=words):
        scratch(name, size, **settings)
