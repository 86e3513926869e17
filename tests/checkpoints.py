"""Small models, and saving and importing them."""

import pytest
import timm
import torch
from huggingface_hub import snapshot_download

from udg_bench.config.settings import Backbone
from udg_bench.weights.loading import load_pretrained
from udg_bench.weights.metadata import WeightsRequest

TINY = "vit_w32_d2_h2_p8"
BARE_SETTINGS = {"pooling": "token", "normalization": "imagenet"}  # needed to load a bare checkpoint of `tiny_vit`
BARE_FLAGS = ("--set=backbone.pooling=token", "--set=backbone.normalization=imagenet")
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
NORMALIZED = (IMAGES - torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)) / torch.tensor([0.229, 0.224, 0.225]).view(
    3, 1, 1
)


def perturbed(model):
    """Add noise to every tensor, so that one that is not loaded changes the features."""
    torch.manual_seed(0)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.add_(0.05 * torch.randn_like(value))
    return model.eval()


def tiny_vit(**changes):
    arguments = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 8, "img_size": 32, "num_classes": 0}
    return perturbed(timm.create_model("vit_tiny_patch16_224", **arguments | changes))


def under(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def zeros(state):
    return {name: torch.zeros_like(value) for name, value in state.items()}


def imported(source, name=TINY, named=True, size=32, **settings):
    """Load weights as a user's --init does. With `size=None` they run at their native size."""
    backbone = Backbone(name, str(source), size or 48, **settings)
    return load_pretrained(WeightsRequest(backbone, named, sized=size is not None, antialias=True))


def load(*arguments, **settings):
    return imported(*arguments, **settings).encoder


def saved(content, name=TINY, part="", **settings):
    """Save a bare checkpoint and load it, by default with the settings of `tiny_vit`."""
    torch.save(content, "weights.pth")
    usual = BARE_SETTINGS if "vit" in name else {"normalization": "imagenet"}
    return imported(f"weights.pth{part}", name, **usual | settings)


def assert_features(ours, theirs, tolerance=1e-5):
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def from_hub(repository):
    try:
        return snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot get {repository} from the Hugging Face hub: {type(error).__name__}")
