"""A user's module is tried on a few images before it is scored, and is never changed."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn
from torchvision.transforms import Normalize

import udg_bench
from udg_bench import UserError
from udg_bench.weights.module import GivenModule

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
IMAGENET = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def net(**batch_norm):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 5, 2), nn.BatchNorm2d(8, **batch_norm), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, images):
        return self.function(images, **self.parts)


def patched():
    model = net()
    model.forward = lambda images: nn.Sequential.forward(model, images)
    return model


def masking():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    mae = transformers.ViTMAEModel(transformers.ViTMAEConfig(**sizes))
    return Calling(lambda images, mae: mae(2 * images - 1).last_hidden_state[:, 0], mae=mae)


def attending_across_the_batch():
    attention = nn.TransformerEncoderLayer(8, 2, 8)
    return Calling(lambda x, net, attention: attention(net(x)[:, None])[:, 0], net=net(), attention=attention)


def outside():
    hidden = net()
    return Calling(lambda images, head: head(hidden.eval()(images)), head=nn.Linear(8, 8))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (patched, "still runs the original"),
        (masking, "Two passes"),
        (lambda: Calling(lambda x, net: nn.functional.dropout(net(x)), net=net()), "Two passes"),
        (lambda: net(track_running_stats=False), "other images of its batch"),
        (lambda: Calling(lambda x, net: net((x - x.mean()) / x.std()), net=net()), "other images of its batch"),
        (attending_across_the_batch, "other images of its batch"),
        (lambda: Calling(lambda x, net: net(0 * x), net=net()), "same features for different images"),
        (lambda: Calling(torch.no_grad()(lambda x, net: net(x)), net=net()), "cannot reach the model's weights"),
        (lambda: Calling(lambda x, net, fc: fc(net(x).detach()), net=net(), fc=nn.Linear(8, 8)), "4 of the model's 6"),
        (outside, "not among its parameters"),
        (nn.Flatten, "it has none"),
        (lambda: torchvision.models.squeezenet1_1(num_classes=8), r"Give evaluate mean="),
    ],
)
def test_a_module_that_would_give_a_wrong_score_is_refused_and_unchanged(on_tiny, make, words):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=words):
        udg_bench.evaluate(model, name="x", image_size=32, fractions=100, **on_tiny)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(part.training and not part._forward_pre_hooks for part in model.modules())


@pytest.mark.parametrize(
    ("make", "evaluator"),
    [
        (lambda: Calling(torch.no_grad()(lambda x, net: net(x)), net=net()), "linear"),
        (lambda: Calling(lambda x, net, unused: net(x).squeeze(), net=net(), unused=nn.Linear(8, 3)), "finetune"),
        (lambda: net().requires_grad_(False), "finetune"),
    ],
)
def test_an_unusual_but_sound_module_is_scored(on_tiny, make, evaluator):
    table = udg_bench.evaluate(make(), name="x", image_size=32, fractions=100, evaluator=evaluator, **on_tiny)
    assert list(table["evaluator"]) == [evaluator]


def test_a_timm_model_gets_the_normalisation_that_it_declares_and_gets_it_once():
    model = timm.create_model("resnet10t", num_classes=0).eval()

    def features(module, **given):
        return GivenModule(module, 32, **given).encoder(0).embed(IMAGES)

    for module in (model, nn.Sequential(model, nn.Flatten()), nn.Sequential(IMAGENET, model)):
        torch.testing.assert_close(features(module), model(IMAGENET(IMAGES)))
    torch.testing.assert_close(features(model, mean=0, std=1), model(IMAGES))
    assert GivenModule(model, 32).label != GivenModule(model, 32, 0, 1).label
    plain = torchvision.models.squeezenet1_1(num_classes=8).eval()
    torch.testing.assert_close(features(plain, mean=IMAGENET.mean, std=IMAGENET.std), plain(IMAGENET(IMAGES)))
    with pytest.raises(UserError, match="both mean and std"):
        features(model, mean=0.5)
