"""Loss scaling, snapshots and the time between checkpoints."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, make_method
from safetensors.torch import load

from udg_bench.config.settings import Optimizer
from udg_bench.engine import snapshot
from udg_bench.engine.loop import LOSS, Checkpointer, Logger, Task, train
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.runner import checkpoint as checkpointer
from udg_bench.runner.spec import Execution
from udg_bench.store.cache import Address, Cache

FP16 = replace(CPU, precision="fp16")


class Kept(Checkpointer):
    def __init__(self, at):
        self.at, self.snapshot = at, b""

    def load(self):
        return self.snapshot

    def is_due(self, step):
        return step == self.at

    def save(self, step, capture):
        self.snapshot = capture()


def descend(factor, steps, checkpoint=None):
    """The weight after plain gradient descent from 0 in fp16, on a loss whose gradient is `factor`."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    settings = Optimizer("sgd", lr=1.0, weight_decay=0.0, momentum=0.0, warmup=0.0, schedule="constant")

    def loss():
        with FP16.autocast():
            return {LOSS: factor * model(torch.ones(1)).float().sum()}

    task = Task(
        model, [ScheduledOptimizer(model.named_parameters(), settings, 1, steps)], steps, 0, FP16, lambda _: [loss]
    )
    train(task, lambda done, remark: None, checkpoint or Checkpointer(), Logger())
    return model.weight.item()


def test_a_gradient_below_fp16s_range_still_counts():
    assert torch.tensor(1e-8).half() == 0
    assert descend(1e-8, 3) == pytest.approx(-3e-8, rel=1e-3)


def test_a_step_that_overflows_is_skipped_and_the_scale_is_resumed():
    kept = Kept(at=3)  # 4 times the scale overflows at 2**16, 2**15 and 2**14
    assert descend(4.0, 5, kept) == -8
    assert descend(4.0, 5, kept) == -8


@pytest.mark.parametrize(("name", "overrides"), [("adco", {}), ("mae", {"optimizer.heads_first": 0.5})])
def test_fp16_follows_float32_with_several_optimizers(name, overrides):
    found = []
    for device in (CPU, FP16):
        method, sources = make_method(name, steps=4, device=device, overrides=overrides)
        method.pretrain(sources)
        found.append(method.losses)
    assert found[0] != found[1]
    assert found[1][0] == pytest.approx(found[0][0], rel=0.01)


def test_safetensors_reads_a_snapshot_of_any_tensors():
    types = (torch.bool, torch.float64, torch.bfloat16, torch.uint8, torch.int64, torch.float32)
    tensors = {f'"é{dtype}': torch.arange(15).view(3, 5).to(dtype).T for dtype in types}
    tensors |= {"scalar": torch.tensor(2.0), "empty": torch.zeros(0, 3), "column": torch.rand(1, 4)[:, 1]}
    torch.testing.assert_close(load(snapshot._serialize(tensors)), tensors, rtol=0, atol=0)


@pytest.mark.parametrize(("cost", "asked", "interval"), [(0.1, None, 120), (9, None, 600), (9, 30, 30)])
def test_slow_checkpoints_come_less_often_unless_the_user_says_when(cost, asked, interval, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(checkpointer, "time", clock)
    workspace = SimpleNamespace(execution=Execution(checkpoint_every=asked), cache=Cache())
    writer, saved = checkpointer.CacheCheckpointer(workspace, Address("encoders", "a", "b"), 10**6, None), []

    def capture():
        clock.now += cost
        return b""

    for step in range(1, 1500):
        clock.now += 1
        if writer.is_due(step):
            writer.save(step, capture)
            saved.append(step)
    assert saved[2] - saved[1] == pytest.approx(interval, abs=1)
    assert asked or cost / interval < 0.02
