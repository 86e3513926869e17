"""udg-bench's side of `speed.py`: its rates on one thread, and what the lightly baseline needs to do the same work.

Each function imports udg-bench for itself, so that the baseline's processes never load it or tune their allocator.
"""

import statistics
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path


@dataclass
class EncoderWork:
    """One encoder of the title command. A file is a path and a class."""

    pretraining: tuple | None  # files, batch and steps
    probes: list = field(default_factory=list)  # of each cell, its draws of labeled files and its target's files
    finetunings: list = field(default_factory=list)  # labeled files, steps and the target's files


def plan_for(method, preset, data, cache, **more):
    import torch

    from udg_bench.engine.allocator import keep_freed_memory
    from udg_bench.progress import Progress
    from udg_bench.runner.plan import make_plan, open_workspace
    from udg_bench.runner.spec import RunSpec

    keep_freed_memory()  # as the command does
    torch.set_num_threads(1)
    spec = RunSpec((method,), "pacs-cross", preset=preset, data=data, cache=cache, device="cpu", **more)
    return make_plan(spec, open_workspace(spec, Progress()))


def default_precision():
    from udg_bench.engine.device import Device

    return Device.choose("cpu").precision


def one_cell(method, preset, data, cache):
    """Return a cell's evaluation and workspace. Like the baseline, it trains the encoder in float32 at every step."""
    whole_steps = {"optimizer.heads_first": 0}
    plan = plan_for(
        method, preset, data, cache, targets=("sketch",), fractions=(100,), overrides=whole_steps, precision="float32"
    )
    return plan.graph.cells[0].evaluate, plan.workspace


def pretraining_rate(method, preset, data, cache, seconds):
    """Images a second in the product's own loop, on the real images."""
    from udg_bench.runner.train import train
    from udg_bench.tools.speed import Stopwatch

    evaluation, workspace = one_cell(method, preset, data, cache)
    job, watch = evaluation.pretrain, Stopwatch(workspace.device, seconds)
    workspace.pixels.fill(job.pixel_needs(), workspace.progress)
    run = replace(job.training(workspace), is_over=watch.is_over)
    train(job, workspace, run)
    return job.batch_size / watch.step_seconds()


def finetuning(data, cache):
    """A function that fine-tunes until `is_over`, its batch, and the workspace."""
    from udg_bench.engine.loop import Logger
    from udg_bench.evaluation.base import FineTuning

    evaluation, workspace = one_cell("dimae", "small", data, cache)
    job, split, evaluator = evaluation.pretrain, evaluation.split, evaluation.evaluator
    workspace.pixels.fill(job.pixel_needs(), workspace.progress)
    images = workspace.pixels.rows(split.labeled, job.row.settings.backbone.decoded_size)

    def fit(is_over):
        class Stopper(Logger):
            def watch(self, step, model):
                if is_over(step):
                    raise InterruptedError

        training = FineTuning(job.init.encoder(0), True, workspace.device, logger=Stopper())
        with suppress(InterruptedError):
            evaluator.cls(evaluator.config, len(split.classes), 0, training).fit(images, split.labels(split.labeled))

    return fit, evaluator.config.batch, workspace


def finetuning_rate(data, cache, seconds):
    from udg_bench.tools.speed import Stopwatch

    fit, batch, workspace = finetuning(data, cache)
    watch = Stopwatch(workspace.device, seconds)
    fit(watch.is_over)
    return batch / watch.step_seconds()


def gflop_per_image(data, cache):
    """Of the matrix products that DiMAE's step and a fine-tuning step really do, attention included."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    job = one_cell("dimae", "small", data, cache)[0].pretrain
    fit, batch, _ = finetuning(data, cache)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        fit(lambda step: True)
    return job.step_cost.flops / job.batch_size / 1e9, counter.get_total_flops() / batch / 1e9


def matrix_rate():
    """GFLOP/s on one thread, at the best of three sizes."""
    import torch

    torch.set_num_threads(1)
    rates = []
    for side in (1024, 1536, 2048):
        matrix, out, count = torch.rand(side, side), torch.empty(side, side), 4 * 2048**3 // side**3
        torch.mm(matrix, matrix, out=out)
        began = time.perf_counter()
        for _ in range(count):
            torch.mm(matrix, matrix, out=out)
        rates.append(2 * count * side**3 / (time.perf_counter() - began) / 1e9)
    return max(rates)


def settings_of(plan):
    return {**plan.planned[0].settings, "encoder": plan.planned[0].encoder}


def describe_pretraining(method, preset, data, cache):
    plan = plan_for(method, preset, data, cache, targets=("sketch",), fractions=(1,))
    job = plan.graph.jobs[0].pretrain
    folders = [str(shards[0].samples[0].path.parents[1]) for shards in job.images.shards.values()]
    return method, settings_of(plan), folders, job.batch_size


def describe_table(data, cache, targets):
    """The settings, and the work on each encoder. The frozen control is one encoder for all targets."""
    plan = plan_for("mae", "small", data, cache, with_control=True, targets=tuple(targets))

    def files(subset):
        labels = plan.graph.cells[0].evaluate.split.labels(subset).tolist()
        return [(str(sample.path), label) for sample, label in zip(subset, labels, strict=True)]

    encoders = defaultdict(lambda: EncoderWork(None))
    for cell in plan.graph.cells:
        evaluation, job = cell.evaluate, cell.evaluate.pretrain
        work, split = encoders[job if job.row.pretrains else "control"], evaluation.split
        if job.row.pretrains:
            work.pretraining = files(job.images.all), job.batch_size, job.steps
        if evaluation.trains:
            work.finetunings.insert(0, (files(split.labeled), evaluation.steps, files(split.test)))  # longest first
        else:
            work.probes.append(([files(draw.labeled) for draw in (split, *evaluation.redrawn)], files(split.test)))
    return settings_of(plan), list(encoders.values())


def mean_accuracy(results):
    from udg_bench.store.results import Results

    return statistics.mean(record.accuracy for record in Results(Path(results)).read({}))
