"""Fine-tuning: the encoder and a linear head, scored at the last step or by source validation."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from timm.models import group_parameters
from torch import Tensor, nn
from torch.nn import functional as F

from udg_bench.config.schema import Count, NonNegative, OpenUnitInterval, Positive, UnitInterval
from udg_bench.config.settings import Beta, Optimizer, Schedule
from udg_bench.data.augment import View
from udg_bench.data.pixels import ImageRows
from udg_bench.data.sampler import Draws, send, shuffled_rows
from udg_bench.engine.device import Device
from udg_bench.engine.loop import LOSS, Task, Terms, compiled, train
from udg_bench.engine.optim import Parameters, ScheduledOptimizer
from udg_bench.errors import UserError
from udg_bench.evaluation.base import Classes, Evaluator, Validation
from udg_bench.evaluation.features import extract
from udg_bench.nn.classifier import Classifier
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.last_block import class_token_only


@dataclass(frozen=True)
class FinetuneConfig:
    epochs: Count
    min_steps: Count  # with few labels, the epochs alone would be almost no steps
    batch: Annotated[int, Field(ge=2, le=65536)]
    lr_scratch: Positive  # for random initial weights
    lr_imported: Positive  # for pretrained initial weights
    weight_decay: NonNegative = 0.05
    warmup: UnitInterval = 0.1
    min_crop: OpenUnitInterval = 0.7
    optimizer: Literal["adamw", "sgd"] = "adamw"
    momentum: Beta = 0.9  # of SGD
    schedule: Schedule = "cosine"
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0  # ratio of a layer's learning rate to the next's
    jitter: Annotated[float, Field(ge=0, le=0.5)] = 0.0  # brightness, contrast, saturation and hue
    grey: UnitInterval = 0.0  # probability of conversion to grayscale
    select: Literal["last", "source-val"] = "last"  # which step is scored
    checks: Count = 10  # number of evenly spaced validation checks
    flip: UnitInterval = 0.5  # probability of a horizontal flip; use 0 for classes such as left and right


@torch.no_grad()
def _predict(model: Classifier, images: ImageRows) -> Classes:
    features = torch.from_numpy(extract(model.encoder, images)).to(model.head.weight.device)
    return np.asarray(model.head(features).argmax(dim=1).cpu())


def parameters_by_layer(model: Classifier) -> list[Parameters]:
    """Group the parameters by layer as timm does, last layer (with the head) first."""
    backbone = model.encoder.backbone
    if not hasattr(backbone, "group_matcher"):
        raise UserError(f"finetune.layer_decay needs a timm model, which {model.encoder.spec.name} is not.")
    depths = group_parameters(backbone, backbone.group_matcher(coarse=False), reverse=True)
    last = max(depths.values())
    layers = defaultdict(list)
    for name, parameter in model.named_parameters():
        layers[depths.get(name.removeprefix("encoder.backbone."), last)].append((name, parameter))
    return [layers[depth] for depth in range(last, -1, -1)]


class BestCheckpoint(nn.Module):
    """The classifier in training and its best state so far, in one module so that a checkpoint saves both."""

    correct: Tensor
    step: Tensor

    def __init__(self, trained: Classifier, validation: Validation, steps: int, checks: int) -> None:
        super().__init__()
        self.trained = trained
        self.best = copy.deepcopy(trained).requires_grad_(False)
        self._validation = validation
        self._checked = {math.ceil(steps * (check + 1) / checks) for check in range(checks)}
        self.register_buffer("correct", torch.tensor(-1))
        self.register_buffer("step", torch.tensor(0))

    def after_step(self, step: int) -> None:
        """Validate if a check is due, and keep the weights if they are strictly better."""
        if step + 1 not in self._checked:
            return
        correct = int((_predict(self.trained, self._validation.images) == self._validation.labels).sum())
        if correct > self.correct:
            self.best.load_state_dict(self.trained.state_dict())
            self.correct.fill_(correct)
            self.step.fill_(step + 1)


class Finetune(Evaluator):
    Config = FinetuneConfig
    config: FinetuneConfig
    trains = seeded = True
    chosen_step: int | None = None

    @staticmethod
    def steps(config: FinetuneConfig, n_labels: int) -> int:
        return max(config.min_steps, math.ceil(config.epochs * n_labels / config.batch))

    @staticmethod
    def needs_validation(config: FinetuneConfig) -> bool:
        return config.select == "source-val"

    def view(self) -> View:
        config = self.config
        strength = (config.jitter, config.jitter, config.jitter, config.jitter)
        jitter = 1.0 if config.jitter else 0.0
        return View(config.min_crop, flip=config.flip, jitter=jitter, jitter_strength=strength, grey=config.grey)

    def loss_at(self, images: ImageRows, labels: Classes, device: Device, step: int) -> Terms:
        """Compute one step's loss. Batches continue across epochs, so all are full and labels are used equally."""
        model = self.model
        rows = shuffled_rows(len(labels), self.config.batch, step, self.seed)
        pixels = device.pixels(torch.from_numpy(images[rows]))
        pixels = self.view()(pixels, model.encoder.image_size, Draws(self.seed, step, len(rows)))
        with device.autocast(), class_token_only(model.encoder):
            if self.training and self.training.compile:
                # CUDA graphs, since a GPU finishes a small batch's kernels faster than Python launches them.
                logits = compiled(Classifier.forward, "reduce-overhead")(model, pixels)
            else:
                logits = model(pixels)
        return {LOSS: F.cross_entropy(logits.float(), send(torch.from_numpy(labels[rows]), device.where))}

    def optimizers(self, lr: float, steps: int) -> list[ScheduledOptimizer]:
        config = self.config
        settings = Optimizer(
            name=config.optimizer,
            weight_decay=config.weight_decay,
            momentum=config.momentum,
            warmup=config.warmup,
            schedule=config.schedule,
        )
        layers = parameters_by_layer(self.model) if config.layer_decay < 1 else [self.model.named_parameters()]
        return [
            ScheduledOptimizer(parameters, replace(settings, lr=lr * config.layer_decay**below), config.batch, steps)
            for below, parameters in enumerate(layers)
        ]

    def fit(self, inputs: ImageRows, labels: Classes) -> None:
        run, config = self.training, self.config
        assert run
        steps = self.steps(config, len(labels))
        self.model = Classifier(run.encoder, self.n_classes).to(run.device.where).train()
        optimizers = self.optimizers(config.lr_imported if run.imported else config.lr_scratch, steps)
        loss = partial(self.loss_at, inputs, labels, run.device)
        task = Task(self.model, optimizers, steps, self.seed, run.device, lambda step: [partial(loss, step)])
        selection = None
        if run.validation:
            selection = BestCheckpoint(self.model, run.validation, steps, config.checks)
            task = replace(task, model=selection, after_step=selection.after_step)
        self.losses = train(task, run.advance, run.checkpoint, run.logger)
        if selection:
            self.model, self.chosen_step = selection.best, int(selection.step)

    def predict(self, inputs: ImageRows) -> Classes:
        return _predict(self.model, inputs)

    def classifier(self, encoder: Encoder, class_names: Sequence[str]) -> Classifier:
        self.model.classes = list(class_names)
        return self.model

    def metrics(self, inputs: ImageRows, labels: Classes) -> dict[str, float]:
        return {} if self.chosen_step is None else {"chosen_step": self.chosen_step}


EVALUATOR = Finetune
