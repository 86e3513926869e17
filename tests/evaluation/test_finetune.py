"""Fine-tuning's optimisers, schedules and choice of a step, against torch and timm."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, make_method, refused
from timm.optim import param_groups_layer_decay
from torch.nn import functional as F

from udg_bench.data.pixels import ImageRows
from udg_bench.engine.loop import Checkpointer
from udg_bench.evaluation.base import FineTuning, Validation
from udg_bench.evaluation.evaluators import finetune
from udg_bench.evaluation.evaluators.finetune import Classifier, Finetune, FinetuneConfig
from udg_bench.runner.trial import noise

LABELS = np.arange(12) % 3
IMAGES = ImageRows([(noise(12, 32) // 2 + (127 * np.eye(3, dtype=np.uint8)[LABELS])[:, :, None, None], range(12))])
USUAL = FinetuneConfig(epochs=1, min_steps=10, batch=6, lr_scratch=0.05, lr_imported=0.05)


def fitted(config, backbone=None, **training):
    encoder = make_method("no-pretrain", backbone=backbone)[0].encoder
    evaluator = Finetune(config, 3, 0, FineTuning(encoder, False, CPU, **training))
    evaluator.fit(IMAGES, LABELS)
    return evaluator


@pytest.mark.parametrize(("flip", "learns"), [(0.5, False), (0.0, True)])
def test_left_and_right_can_be_learned_only_without_flips(flip, learns):
    labels, pixels = np.arange(16) % 2, np.zeros((16, 3, 32, 32), np.uint8)
    pixels[labels == 0, :, :, :12] = pixels[labels == 1, :, :, -12:] = 255
    config = replace(USUAL, min_steps=40, batch=16, lr_scratch=3e-3, min_crop=0.99, flip=flip)
    evaluator = Finetune(config, 2, 0, FineTuning(make_method("no-pretrain")[0].encoder, False, CPU))
    evaluator.fit(ImageRows([(pixels, range(16))]), labels)
    assert (np.mean(evaluator.losses[-5:]) < 0.5) == learns


def test_sgd_with_the_step_schedule_is_torchs():
    config = replace(USUAL, optimizer="sgd", schedule="step", warmup=0.0, weight_decay=0.0, momentum=0.8)
    ours = fitted(config)
    plain = copy.copy(ours)
    plain.model = Classifier(ours.training.encoder, 3).train()
    optimizer = torch.optim.SGD(plain.model.parameters(), 0.05, momentum=0.8)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7, 9])
    for step in range(10):
        optimizer.zero_grad()
        plain.loss_at(IMAGES, LABELS, CPU, step)["loss"].backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(ours.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("backbone", ["vit_w16_d3_h2_p8", "resnet10t"])
def test_layer_decay_gives_each_weight_the_rate_that_timm_gives_it(backbone):
    evaluator = fitted(replace(USUAL, layer_decay=0.5, min_steps=1), backbone)
    ours = {}
    for scheduled in evaluator.optimizers(1.0, 1):
        for group in scheduled.optimizer.param_groups:
            ours |= dict.fromkeys(group["params"], group["lr"])
    theirs = dict.fromkeys(evaluator.model.head.parameters(), 1.0)
    for group in param_groups_layer_decay(evaluator.model.encoder.backbone, layer_decay=0.5):
        theirs |= dict.fromkeys(group["params"], group["lr_scale"])
    assert {id(key): value for key, value in ours.items()} == {id(key): value for key, value in theirs.items()}
    assert len(set(ours.values())) > 3


def test_one_traced_graph_serves_every_step_of_every_fine_tuning(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    traced = torch.compile(Classifier.forward, backend=backend, fullgraph=True)
    monkeypatch.setattr(finetune, "compiled", lambda forward, mode: traced)
    for config in (USUAL, replace(USUAL, lr_scratch=0.01)):
        assert fitted(config, compile=True).losses == fitted(config).losses
    assert len(graphs) == 1


def test_grey_and_jitter_reach_the_images():
    def seen(**changes):
        evaluator, inputs = fitted(replace(USUAL, min_steps=1, **changes)), []
        evaluator.model.encoder.register_forward_pre_hook(lambda module, given: inputs.append(given[0]))
        evaluator.loss_at(IMAGES, LABELS, CPU, 0)
        return inputs[0]

    plain, grey, jittered = seen(), seen(grey=1.0), seen(jitter=0.3)
    assert torch.equal(grey[:, 0], grey[:, 1])
    assert not torch.equal(plain[:, 0], plain[:, 1])
    assert F.l1_loss(jittered, plain, reduction="none").mean(dim=(1, 2, 3)).min() > 0.005


class KeptAtStep7(Checkpointer):
    snapshot = b""

    def load(self):
        return self.snapshot

    def is_due(self, step):
        return step == 7

    def save(self, step, capture):
        self.snapshot = capture()


def test_source_validation_keeps_the_best_step_also_over_a_checkpoint():
    config = replace(USUAL, lr_scratch=1e-3, warmup=0.0, schedule="constant", select="source-val", checks=5)
    early = fitted(replace(config, min_steps=2))
    validation = Validation(ImageRows([(noise(200, 32), range(200))]), None)
    validation = replace(validation, labels=early.predict(validation.images))  # so step 2 cannot be beaten
    assert (fitted(config).predict(validation.images) != validation.labels).any()
    checkpoint = KeptAtStep7()
    for _ in range(2):  # the second one resumes
        chosen = fitted(config, validation=validation, checkpoint=checkpoint)
        assert chosen.metrics(IMAGES, LABELS) == {"chosen_step": 2}
        assert chosen.model.encoder.sha256() == early.model.encoder.sha256()


def test_source_validation_chooses_only_where_it_neither_leaks_nor_adds_labels(cli, run_tiny, tiny):
    (record,) = run_tiny("erm", fractions=100, overrides={"finetune.select": "source-val"})
    assert 1 <= record["metrics"]["chosen_step"] <= record["evaluation"]["steps"]
    run = ["run", "--method=erm", f"--data={tiny}", "--preset=smoke", "--set=finetune.select=source-val"]
    refused(cli(*run, "--protocol=folder-in-domain"), "cross-domain")
    refused(cli(*run, "--protocol=folder-cross", "--fractions=10"), "--fractions 100")
    refused(cli(*run, "--protocol=folder-cross", "--fractions=100", "--set=labels.split=val"), "leaves it none")
