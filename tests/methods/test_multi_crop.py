"""SwAV, DINO and MSN: each loss against lightly's, and the state that each carries from step to step."""

import re
from pathlib import Path

import pytest
import torch
from helpers import make_method
from lightly.loss import DINOLoss, MSNLoss, SwaVLoss
from lightly.loss.swav_loss import sinkhorn as lightly_sinkhorn
from test_losses import close, trained
from torch.nn.functional import normalize

from udg_bench.errors import UserError
from udg_bench.nn.contrastive import sinkhorn


def tensors_from(module):
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(output))
    return seen


def same_with_gradients(ours, theirs, method):
    close(ours, theirs.item())
    parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
    found, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss.sum(), parameters, retain_graph=True)])
        for loss in (ours, theirs)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize(("queue_from", "queue", "queued"), [(0, 256, 12), (0, 8, 8), (1, 256, 0)])
def test_swav_is_lightlys(queue_from, queue, queued):
    method, sources = make_method("swav", overrides={"queue_from": queue_from, "queue": queue})
    projected = tensors_from(method.projector)
    for step in range(3):
        method.after_step(0) if step else None
        loss = method.loss(method.batch(sources, step))
    *earlier, scores = (normalize(z) @ normalize(method.prototypes.weight).T for z in projected)
    queues = [torch.cat([step.split(6)[crop] for step in earlier])[12 - queued :] for crop in range(2)]
    views = list(scores.split(6))
    assert len(views) == 4
    same_with_gradients(loss, SwaVLoss()(views[:2], views[2:], queues), method)


def test_sinkhorn_balances_the_prototypes_where_plain_exponentials_overflow():
    scores = normalize(torch.randn(40, 5, generator=torch.Generator().manual_seed(0)) + torch.arange(5))
    torch.testing.assert_close(sinkhorn(scores / 0.05, 3), lightly_sinkhorn(scores))
    codes = sinkhorn(scores / 0.005, 300)
    assert not lightly_sinkhorn(scores, epsilon=0.005).isfinite().all()
    assert codes.sum(dim=0).tolist() == pytest.approx([8] * 5, abs=0.2)


def test_dino_is_lightlys_and_so_is_its_centre():
    method, batch = trained("dino", overrides={"scored": "student"})
    theirs, projected = DINOLoss(len(method.centre)), tensors_from(method.projector)
    theirs.center[:] = method.centre
    loss = method.loss(batch)
    student = (normalize(projected[0]) @ normalize(method.prototypes.weight).T).split(6)
    assert len(student) == 4
    assert method.centre.any()
    same_with_gradients(loss, theirs(method.teacher(torch.cat(batch.views[:2])).split(6), student), method)
    method.after_step(0.5)
    torch.testing.assert_close(method.centre, theirs.center.flatten())


@pytest.mark.parametrize(("small_crops", "iterations"), [(2, 3), (0, 0)])
def test_msn_is_lightlys(small_crops, iterations):
    settings = {"small_crops": small_crops, "sinkhorn_iterations": iterations, "me_max_weight": 0.7}
    method, batch = trained("msn", overrides=settings | {"scored": "student"})
    anchors, blocks = tensors_from(method.projector), tensors_from(method.encoder.backbone.blocks)
    terms = method.loss(batch)
    expected = MSNLoss(0.1, iterations, 0.7)(anchors[0], method.teacher(batch.views[0]), method.prototypes.weight)
    same_with_gradients(terms["cross_entropy"] + terms["me_max"], expected, method)
    # A class token, and 85% of 16 patches or of 4.
    assert [tuple(tokens.shape[:2]) for tokens in blocks] == [(6, 14), (12, 4)][: 1 + bool(small_crops)]


@pytest.mark.parametrize("pooling", ["mean", "token"])
def test_msn_without_a_mask_sees_the_encoders_features(pooling):
    method, sources = make_method("msn", overrides={"mask_ratio": 0, "backbone.pooling": pooling})
    batch = method.batch(sources, 0)
    for view in batch.views[1:3]:
        torch.testing.assert_close(method.masked_features([view], batch), method.encoder(view))


@pytest.mark.parametrize(("name", "second"), [("dino", 0.7), ("msn", 0.6 + 0.4 / 3)])
def test_the_teacher_is_a_moving_average_and_is_what_gets_scored(name, second):
    (student, sources), (scored, _) = (
        make_method(name, overrides={"momentum": 0.6, "scored": which}) for which in ("student", "teacher")
    )
    weight, after_step = student.encoder.backbone.norm.weight, student.after_step
    weights = [weight.clone()]
    student.after_step = lambda progress: (weights.append(weight.clone()), after_step(progress))
    student.pretrain(sources)
    expected = weights[0]
    for momentum, online in zip([0.6, second, 1.6 - second], weights[1:], strict=True):
        expected = momentum * expected + (1 - momentum) * online
    torch.testing.assert_close(scored.pretrain(sources).backbone.norm.weight, expected, atol=1e-6, rtol=0)
    assert scored.losses == student.losses
    assert (weight - expected).abs().max() > 5e-4


@pytest.mark.parametrize("name", ["swav", "dino"])
def test_the_prototypes_wait(name):
    method, sources = make_method(name, steps=4, overrides={"prototypes_from": 0.5})
    moved = []
    method.prototypes.weight.register_hook(lambda gradient: moved.append(bool(gradient.any())))
    method.pretrain(sources)
    assert moved == [False, False, True, True]


def test_small_crops_are_whole_patches_of_a_small_part():
    method, _ = make_method("dino", overrides={"backbone.image_size": 48, "small_crops": 3})
    assert [(view.size, view.max_crop) for view in method.views()] == [(None, 1)] * 2 + [(24, 0.4)] * 3
    with pytest.raises(UserError, match=r"method\.small_min_crop"):
        make_method("dino", overrides={"small_min_crop": 0.5})


def test_the_manuals_example_passes_check_method(cli):
    page = (Path(__file__).parents[2] / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    Path("example.py").write_text(re.search(r"four small ones.*?```python\n(.*?)```", page, re.S)[1])
    result = cli("check-method", "multi-crop", "--plugin=example.py", "--set=budget.batch_per_domain=2")
    assert result.exit_code == 0, result.output
    assert "yes   it runs on several processes" in result.stdout, result.output
