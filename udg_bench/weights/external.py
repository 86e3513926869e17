"""Encoders that a user passes to `evaluate`: a torch module, or a file of features.

Both are checked first for mistakes that would give a plausible but wrong score.
"""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.plugins import located
from udg_bench.config.settings import MAX_IMAGE_SIZE, NORMALIZATIONS, Statistics, check_statistics
from udg_bench.engine.device import seeded
from udg_bench.errors import UserError
from udg_bench.nn.encoder import Encoder
from udg_bench.weights.checkpoint import classifier_prefixes
from udg_bench.weights.initialization import ExternalEncoder
from udg_bench.weights.metadata import describe_normalization, per_channel
from udg_bench.weights.seen import Seen

_TOLERANCE = 1e-3  # relative to the norm of the features, and far above float32 rounding
_USE_LINEAR = 'To score it frozen, pass evaluator="linear".'


class _ModuleEncoder(Encoder):
    def __init__(self, module: nn.Module, image_size: int, statistics: Statistics) -> None:
        nn.Module.__init__(self)
        self.backbone, self.image_size = module, image_size
        self.register_buffer("mean", torch.tensor(statistics[0]).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(statistics[1]).view(1, 3, 1, 1), persistent=False)

    @property
    def is_vit(self) -> bool:
        return True  # keeps the input contiguous rather than channels-last, which `Tensor.view` needs

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(self.normalize(images))
        return features


class ExternalModule(ExternalEncoder):
    """A float32 copy of a user's module.

    Its weights and its output on fixed images identify its row. They cannot capture its code, so nothing is cached.
    """

    is_cached = False

    def __init__(self, module: nn.Module, image_size: int, mean: Any = None, std: Any = None) -> None:
        if not isinstance(module, nn.Module):
            raise UserError(f"evaluate takes a torch.nn.Module, not {type(module).__name__}.")
        if type(image_size) is not int or not 8 <= image_size <= MAX_IMAGE_SIZE:
            raise UserError(f"image_size must be an integer from 8 to {MAX_IMAGE_SIZE}, not {image_size!r}.")
        _check_no_classifier(module)
        statistics = _normalization(module, mean, std)
        with _running_user_code(f"The model cannot be copied and run on images (B, 3, {image_size}, {image_size})"):
            self._encoder = _ModuleEncoder(_copy(module).to("cpu", torch.float32), image_size, statistics)
            with _forbid_calls(module):
                self._encoder.width = _check_features(self._encoder)
                fingerprint = _output_fingerprint(self._encoder)

        name = type(module).__name__
        hasher = hashlib.sha256(name.encode())
        for tensor in self._encoder.state_dict().values():
            if isinstance(tensor, Tensor):
                hasher.update(tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        hasher.update(repr([statistics, fingerprint]).encode())
        super().__init__(name, image_size, self._encoder.width, f"module:{name}", hasher.hexdigest(), statistics)
        if not isinstance(module, Encoder):
            source = "from the timm model" if mean is None else "as given"
            self.notes = [f"normalization: {describe_normalization(*statistics)} ({source})"]
        for submodule in module.modules():
            if isinstance(submodule, Encoder):
                self.seen = Seen.parse(submodule.seen) | (Seen() if submodule is module else self.seen)
        self._is_trainable = False

    def check_trainable(self) -> None:
        if not self._is_trainable:
            with _running_user_code("The model cannot be fine-tuned"):
                _check_gradients(copy.deepcopy(self._encoder))
        self._is_trainable = True


def _check_no_classifier(module: nn.Module) -> None:
    prefixes = classifier_prefixes(getattr(module, "pretrained_cfg", {}))
    layers = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    if any(name.startswith(prefixes) for name, _ in layers.named_parameters()):
        raise UserError(
            "This timm model still has its classifier, so it returns logits rather than features. Create it with "
            "num_classes=0. To score that layer's output, pass nn.Sequential(model) with mean and std."
        )


def _normalization(module: nn.Module, mean: Any, std: Any) -> Statistics:
    """Return the user's mean and std, or else those of a timm model. An `Encoder` normalizes its own input."""
    if mean is None and std is None:
        if isinstance(module, Encoder):
            return NORMALIZATIONS["none"]
        config = getattr(module, "pretrained_cfg", {})
        if "mean" in config and "std" in config:
            return per_channel(config["mean"]), per_channel(config["std"])
        raise UserError(
            "evaluate needs the mean and std that the model was trained with. For ImageNet's, pass "
            "mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225). If the model takes raw pixels in [0, 1] or "
            "normalizes them itself, pass mean=0, std=1."
        )
    try:
        means, stds = (torch.as_tensor(values, dtype=torch.float64).flatten().tolist() for values in (mean, std))
        statistics = per_channel(means), per_channel(stds)
    except (TypeError, ValueError, RuntimeError):
        raise UserError("Pass both mean and std, as one number or three each.") from None
    check_statistics(*statistics, "mean and std")
    if isinstance(module, Encoder) and statistics != NORMALIZATIONS["none"]:
        raise UserError("A udg_bench.Encoder normalizes its own input. Leave out mean and std.")
    return statistics


def _copy(module: nn.Module) -> nn.Module:
    """Deep-copy a module, including the computed weights of `weight_norm` and pruning, which torch refuses to copy."""
    attributes = [value for layer in module.modules() for value in vars(layer).values()]
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    return copy.deepcopy(module, memo)


@contextmanager
def _running_user_code(failure: str) -> Iterator[None]:
    try:
        with seeded(0):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{failure}: {located(error)}.") from error


@contextmanager
def _forbid_calls(original: nn.Module) -> Iterator[None]:
    """Raise if a layer of the original module is called, before the call can change it."""

    def refuse(layer: nn.Module, inputs: Any) -> None:
        raise UserError(
            "A copy of the model still runs the original, so scoring would change it. That happens when its forward "
            "is a lambda or a closure. Define forward in a subclass of nn.Module that holds the network."
        )

    with ExitStack() as stack:
        for layer in original.modules():
            if not isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks, and has no closures
                stack.callback(layer.register_forward_pre_hook(refuse).remove)
        yield


def _sample_images(size: int) -> Tensor:
    """Return four fixed images that differ in brightness and contrast, so that batch statistics would show."""
    coarse = torch.rand(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    coarse[0] = coarse[0].round()
    coarse[1] = 0.3 * coarse[1]
    coarse[2] = 1 - 0.3 * coarse[2]
    return F.interpolate(coarse, size=size, mode="bilinear")


def _check_features(encoder: Encoder) -> int:
    """Check that the features are a deterministic function of one image, and return their width."""
    images, size = _sample_images(encoder.image_size), encoder.image_size
    features = encoder.embed(images[:3])
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 3 or not features.shape[1]:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise UserError(
            f"The model must map images (B, 3, {size}, {size}) to features (B, D). For B = 3 it gave {found}."
        )
    features = features.clone()
    if not features.isfinite().all():
        raise UserError("The model's features are not finite.")
    if _differ(encoder.embed(images[:3]), features):
        raise UserError(
            "Two passes over the same images give different features, so the model is random or stateful in eval "
            "mode. Look for dropout, masking or augmentation that eval() does not turn off."
        )
    in_other_batch = encoder.embed(images.flip(0)).flip(0)[:3]
    if _differ(in_other_batch, features) or _differ(encoder.embed(images[:1]).view(1, -1), features[:1]):
        raise UserError(
            "An image's features depend on the other images of its batch. Look for a BatchNorm without running "
            "statistics or kept in training mode, a mean over the batch, or attention without batch_first=True."
        )
    if (features == features[0]).all():
        raise UserError("The model gives the same features for different images.")
    return features.shape[1]


def _output_fingerprint(encoder: Encoder) -> list[float]:
    """Summarize the features of fixed images, rounded so that other CPUs usually agree."""
    features = encoder.embed(_sample_images(encoder.image_size)).double()
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0)).double()
    norm = float(features.norm())
    return [float(f"{norm:.3g}"), *(round(value / norm, 3) + 0.0 for value in (features @ direction).tolist())]


@torch.enable_grad()
def _check_gradients(encoder: Encoder) -> None:
    """Check that gradients reach every weight that affects the features. This changes `encoder`."""
    images = _sample_images(encoder.image_size)
    if encoder.requires_grad_(False).eval()(images).requires_grad:
        raise UserError(f"The model uses weights that are not among its parameters. {_USE_LINEAR}")
    parameters = dict(encoder.backbone.requires_grad_(True).named_parameters())
    # Training mode may skip layers at random, so eval mode shows which are reached. Either mode may detach.
    if not (encoder.train()(images).requires_grad and (output := encoder.eval()(images)).requires_grad):
        raise UserError(
            "Fine-tuning cannot reach the model's weights: it has none, or its forward runs under no_grad or "
            f"detaches its output. {_USE_LINEAR}"
        )
    encoder.zero_grad()
    output.sum().backward()
    unreached = {name: parameter for name, parameter in parameters.items() if parameter.grad is None}
    # An unused layer gets no gradient either, but is harmless: perturbing it leaves the features unchanged.
    before = encoder.embed(images)
    for parameter in unreached.values():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    if _differ(encoder.embed(images), before):
        raise UserError(
            f"Fine-tuning cannot reach {len(unreached)} of the model's {len(parameters)} weight tensors, such as "
            f"{next(iter(unreached))}: its forward runs them under no_grad or detaches their output. {_USE_LINEAR}"
        )


def _differ(actual: Tensor, expected: Tensor) -> bool:
    errors = (actual.float() - expected.float()).norm(dim=1)
    return not (errors <= _TOLERANCE * expected.float().norm(dim=1).max()).all()
