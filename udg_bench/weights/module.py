"""Any torch module that a user hands over to be scored. A float32 copy of it runs, after a trial on a few images.

Trying a user's module on a few images, for the faults that would give a plausible but wrong score.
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
from udg_bench.weights import module as module_trial
from udg_bench.weights.initialization import Given
from udg_bench.weights.metadata import triple
from udg_bench.weights.notes import statistics_text
from udg_bench.weights.seen import Seen

_TOLERANCE = 1e-3  # of the length of an image's features; float32's rounding is far below it
_FROZEN = 'To score it frozen, give evaluator="linear".'


def trial_images(size: int) -> Tensor:
    """Four that differ in brightness and contrast, so that statistics of a batch depend on which are in it."""
    coarse = torch.rand(4, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    coarse[0] = coarse[0].round()
    coarse[1] = 0.3 * coarse[1]
    coarse[2] = 1 - 0.3 * coarse[2]
    return F.interpolate(coarse, size=size, mode="bilinear")


@contextmanager
def untouched(original: nn.Module) -> Iterator[None]:
    """Stops a copy as soon as it calls a layer of the original, before that can change."""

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


def check_features(encoder: Encoder) -> int:
    """Returns their width."""
    images, size = trial_images(encoder.image_size), encoder.image_size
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
            "Two passes over the same images give different features, so the model is random or keeps a state even "
            "in evaluation mode. Look for dropout, masking or augmentation that eval() does not turn off."
        )
    among_others = encoder.embed(images.flip(0)).flip(0)[:3]
    if _differ(among_others, features) or _differ(encoder.embed(images[:1]).view(1, -1), features[:1]):
        raise UserError(
            "An image's features depend on the other images of its batch. Look for a BatchNorm without running "
            "statistics or kept in training mode, a mean over the batch, or attention without batch_first=True."
        )
    if (features == features[0]).all():
        raise UserError("The model gives the same features for different images.")
    return features.shape[1]


def behaviour(encoder: Encoder) -> list[float]:
    """A few numbers that sum up the features of fixed images, rounded so that another CPU mostly gives the same."""
    features = encoder.embed(trial_images(encoder.image_size)).double()
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0)).double()
    length = float(features.norm())
    return [float(f"{length:.3g}"), *(round(value / length, 3) + 0.0 for value in (features @ direction).tolist())]


def check_gradients(encoder: Encoder) -> None:
    """Fine-tuning must reach every weight that the features depend on. It changes `encoder`."""
    images = trial_images(encoder.image_size)
    parameters = {name.removeprefix("backbone."): p for name, p in encoder.requires_grad_(True).named_parameters()}
    with torch.enable_grad():
        # Layers may be skipped at random in training mode, and a forward may also detach in that mode alone.
        reached = _leaves(encoder.eval()(images))
        reaches_any = bool(_leaves(encoder.train()(images)))
    if reached - set(map(id, parameters.values())):
        raise UserError(f"The model uses weights that are not among its parameters, so none can tune them. {_FROZEN}")
    if not reaches_any:
        raise UserError(
            "Fine-tuning cannot reach the model's weights: it has none, or its forward runs under no_grad or "
            f"detaches its output. {_FROZEN}"
        )
    # An unused classifier is out of reach too, and does no harm.
    unreached = {name: parameter for name, parameter in parameters.items() if id(parameter) not in reached}
    before = encoder.embed(images)
    for parameter in unreached.values():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    if _differ(encoder.embed(images), before):
        raise UserError(
            f"Fine-tuning cannot reach {len(unreached)} of the model's {len(parameters)} weight tensors, such as "
            f"{next(iter(unreached))}: its forward runs them under no_grad or detaches their output. {_FROZEN}"
        )


def _leaves(output: Tensor) -> set[int]:
    """The ids of the tensors that a gradient of `output` would reach."""
    leaves, visited = set(), set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        if hasattr(node, "variable"):
            leaves.add(id(node.variable))
        waiting += [earlier for earlier, _ in node.next_functions]
    return leaves


def _differ(found: Tensor, expected: Tensor) -> bool:
    gaps = (found.float() - expected.float()).norm(dim=1)
    return not (gaps <= _TOLERANCE * expected.float().norm(dim=1).max()).all()


_UNDECLARING = ("torchvision.models.", "transformers.models.")  # their weights want a normalisation that they omit


class _ModuleEncoder(Encoder):
    def __init__(self, module: nn.Module, image_size: int, statistics: Statistics) -> None:
        nn.Module.__init__(self)
        self.backbone, self.image_size = module, image_size
        self.register_buffer("mean", torch.tensor(statistics[0]).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(statistics[1]).view(1, 3, 1, 1), persistent=False)

    @property
    def is_vit(self) -> bool:
        return True  # so that its input keeps the plain memory layout, which `Tensor.view` needs

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.backbone(self.normalize(images))
        return features


class GivenModule(Given):
    """It is known by its weights and its output on fixed images. That tells rows apart, but nothing is reused."""

    is_cached = False

    def __init__(self, module: nn.Module, image_size: int, mean: Any = None, std: Any = None) -> None:
        if not isinstance(module, nn.Module):
            raise UserError(f"evaluate takes a torch.nn.Module, not {type(module).__name__}.")
        if type(image_size) is not int or not 8 <= image_size <= MAX_IMAGE_SIZE:
            raise UserError(f"image_size is a whole number from 8 to {MAX_IMAGE_SIZE}, not {image_size!r}.")
        stated = _stated_statistics(mean, std)
        with _trying(f"The model cannot be copied and run on images (B, 3, {image_size}, {image_size})"):
            own = copy.deepcopy(module).to("cpu", torch.float32)
            with module_trial.untouched(module):
                declared = _declared_statistics(own, image_size, is_stated=stated is not None)
                statistics = stated or declared or NORMALIZATIONS["none"]
                self._first = _ModuleEncoder(own, image_size, statistics)
                self._first.width = module_trial.check_features(self._first)
                behaviour = module_trial.behaviour(self._first)

        name = type(module).__name__
        hasher = hashlib.sha256(name.encode())
        for tensor in self._first.state_dict().values():
            if isinstance(tensor, Tensor):
                hasher.update(tensor.flatten().contiguous().view(torch.uint8).numpy().tobytes())
        hasher.update(repr([statistics, behaviour]).encode())
        super().__init__(name, image_size, self._first.width, f"module:{name}", hasher.hexdigest(), statistics)
        if stated or declared:
            source = "as given" if stated else "as the timm model declares"
            self.notes = [f"normalisation: {statistics_text(*statistics)} ({source})"]
        for part in module.modules():
            if isinstance(part, Encoder):
                self.seen = Seen.parse(part.seen) | (Seen() if part is module else self.seen)
        self._is_known_to_train = False

    def check_trainable(self) -> None:
        if not self._is_known_to_train:
            with _trying("The model cannot be fine-tuned"):
                module_trial.check_gradients(copy.deepcopy(self._first))
        self._is_known_to_train = True


@contextmanager
def _trying(failure: str) -> Iterator[None]:
    try:
        with seeded(0):
            yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{failure}: {located(error)}.") from error


def _stated_statistics(mean: Any, std: Any) -> Statistics | None:
    if mean is None and std is None:
        return None
    try:
        means, stds = (torch.as_tensor(values, dtype=torch.float64).flatten().tolist() for values in (mean, std))
        statistics = triple(means), triple(stds)
    except (TypeError, ValueError, RuntimeError):
        raise UserError("Give both mean and std, as one number or three each.") from None
    check_statistics(*statistics, "mean and std")
    return statistics


def _declared_statistics(module: nn.Module, image_size: int, is_stated: bool) -> Statistics | None:
    """Of a timm model whose first layer would otherwise get the pixels as they are."""
    if any(isinstance(part, Encoder) for part in module.modules()):
        return None
    first_layer = _layer_that_gets_plain_pixels(module, image_size)
    owners = [part for part in module.modules() if any(layer is first_layer for layer in part.modules())]
    for owner in owners:
        config = getattr(owner, "pretrained_cfg", None)
        if isinstance(config, dict) and "mean" in config and "std" in config:
            return triple(config["mean"]), triple(config["std"])
    for owner in owners:
        if type(owner).__module__.startswith(_UNDECLARING) and not is_stated:
            raise UserError(
                f"The model's {type(owner).__name__} would get images in [0, 1], and does not say how it was trained "
                "to have them normalised. Give evaluate mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225) for "
                "ImageNet's, or other numbers, or mean=0, std=1 for none."
            )
    return None


def _layer_that_gets_plain_pixels(module: nn.Module, image_size: int) -> nn.Module | None:
    """The first convolution or linear layer to run, unless something has normalised the images before it."""
    calls: list[tuple[nn.Module, Tensor]] = []
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hook = layer.register_forward_pre_hook(lambda layer, inputs: calls.append((layer, inputs[0])))
                stack.callback(hook.remove)
        _ModuleEncoder(module, image_size, NORMALIZATIONS["none"]).embed(module_trial.trial_images(image_size))
    if not calls:
        return None
    layer, inputs = calls[0]
    return layer if inputs.min() > -0.25 and inputs.max() < 1.25 else None  # bicubic resizing overshoots a little
