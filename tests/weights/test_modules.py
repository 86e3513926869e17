"""A user's module is checked on a few images before it is scored, and is never changed."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers
from checkpoints import saved, tiny_vit
from torch import nn
from torchvision.transforms import Normalize

import udg_bench
from udg_bench import UserError
from udg_bench.weights.external import ExternalModule

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
RAW = {"mean": 0, "std": 1}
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
    ],
)
def test_a_module_that_would_give_a_wrong_score_is_refused_and_unchanged(on_tiny, make, words):
    model = make()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=words):
        udg_bench.evaluate(model, name="x", image_size=32, **RAW, fractions=100, **on_tiny)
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
    table = udg_bench.evaluate(make(), name="x", image_size=32, **RAW, fractions=100, evaluator=evaluator, **on_tiny)
    assert list(table["evaluator"]) == [evaluator]


def features(module, **normalization):
    return ExternalModule(module, 32, **normalization).encoder(0).embed(IMAGES)


def test_a_timm_model_and_an_encoder_need_no_mean_and_std():
    model = timm.create_model("resnet10t", num_classes=0).eval()
    torch.testing.assert_close(features(model), model(IMAGENET(IMAGES)))
    torch.testing.assert_close(features(model, mean=0, std=1), model(IMAGES))
    assert ExternalModule(model, 32).label != ExternalModule(model, 32, 0, 1).label
    with pytest.raises(UserError, match="both mean and std"):
        features(model, mean=0.5)

    encoder = saved(tiny_vit().state_dict()).encoder
    torch.testing.assert_close(features(encoder), encoder.embed(IMAGES))
    with pytest.raises(UserError, match="normalizes its own input"):
        features(encoder, mean=0.5, std=0.5)


@pytest.mark.parametrize(
    "make",
    [
        net,
        lambda: nn.Sequential(*list(torchvision.models.resnet18().children())[:5], nn.Flatten()),
        lambda: nn.Sequential(timm.create_model("test_resnet", num_classes=0)),
        lambda: nn.Sequential(IMAGENET, net()),
    ],
)
def test_any_other_module_needs_mean_and_std(make):
    model = make().eval()
    with pytest.raises(UserError, match=r"mean=\(0.485.*mean=0, std=1"):
        features(model)
    torch.testing.assert_close(features(model, mean=IMAGENET.mean, std=IMAGENET.std), model(IMAGENET(IMAGES)))


@pytest.mark.parametrize(("name", "head"), [("test_resnet", "fc"), ("test_convnext", "head.fc")])
def test_a_timm_model_is_refused_until_its_classifier_is_removed(name, head):
    model = timm.create_model(name)
    for normalization in ({}, {"mean": 0, "std": 1}):
        with pytest.raises(UserError, match=r"still has its classifier.*num_classes=0"):
            features(model, **normalization)
    model.set_submodule(head, nn.Identity())
    assert features(model).shape == (2, model.num_features)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(("evaluator", "fractions"), [("linear", 9), ("finetune", 100)])
def test_both_kinds_of_weight_norm_give_the_same_score(on_tiny, evaluator, fractions):
    hits = []
    for weight_norm in (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm):
        model = net()
        weight_norm(model[0])
        torch.testing.assert_close(features(model, **RAW), net().eval()(IMAGES))
        options = {"name": "x", "image_size": 32, "evaluator": evaluator, "fractions": fractions}
        hits.append(udg_bench.evaluate(model, **options, **RAW, **on_tiny)["hits"][0])
        assert model[0].weight.grad_fn
    assert hits[0] == hits[1]
