"""The time that pending work needs, from warmed-up steps on noise."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from udg_bench.data.images.pixels import ImageRows
from udg_bench.engine.device import Device
from udg_bench.engine.memory import release
from udg_bench.errors import JobError
from udg_bench.evaluation.base import FineTuning
from udg_bench.evaluation.features import extract
from udg_bench.plugins import located
from udg_bench.progress import Stretch
from udg_bench.runner.method.build import pretrain, uses_shared_loop
from udg_bench.runner.method.equivalence import noise
from udg_bench.runner.method.fitting import Saving, TooLargeError
from udg_bench.runner.method.initialization import Initialization
from udg_bench.runner.method.trial import ENDLESS, FEW_PIXELS, Stopwatch, on_noise
from udg_bench.runner.planning.pending import Pending
from udg_bench.runner.steps.checkpointer import steps_kept
from udg_bench.runner.steps.evaluate import Evaluate
from udg_bench.runner.steps.pretrain import Pretrain
from udg_bench.runner.workspace import Workspace

_TRIAL_SECONDS = 0.3
_SMALLEST_BATCH = 2
_EMBED_BATCH = 128
_DECODE_SECONDS = 0.001  # for one image of PACS's size
_PROBE_SECONDS = 1e-6  # for each number in the labelled features
_LITTLE_WORK = 4e13  # pixels times weights, in a whole run: some seconds on one core
_FEW_WEIGHTS = 2_000_000  # a smaller network is hardly quicker, since other work takes over


@dataclass(frozen=True)
class TimeEstimate:
    other: float  # seconds of all but the trainings
    trainings: list[Stretch] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return self.other + sum(training.steps * training.step_seconds for training in self.trainings)


@dataclass(frozen=True)
class _Load:
    """Some steps through a network."""

    steps: int
    batch: int
    init: Initialization

    @property
    def step_pixels(self) -> int:
        return self.batch * self.init.spec.image_size**2


def _loads(pending: Pending) -> list[_Load]:
    loads = [_Load(job.steps, job.batch_size, job.init) for job in pending.pretrainings]
    for fit in pending.fits.values():
        loads.append(_Load(fit.steps, getattr(fit.evaluator.config, "batch", 1), fit.pretrain.init))
    if pending.evaluations:
        loads.append(_Load(pending.feature_images, 1, pending.evaluations[0].pretrain.init))
    return [load for load in loads if load.steps]


def has_small_steps(pending: Pending) -> bool:
    return all(load.step_pixels < FEW_PIXELS for load in _loads(pending))


def is_short(pending: Pending) -> bool:
    """Whether timing it would take a good part of the time that it takes to do it."""
    work = sum(load.steps * load.step_pixels * max(load.init.n_weights, _FEW_WEIGHTS) for load in _loads(pending))
    return work < _LITTLE_WORK and has_small_steps(pending)


def estimate(pending: Pending, workspace: Workspace) -> TimeEstimate:
    per_step, trainings = {}, []
    for job in pending.pretrainings:
        row = job.row.untried or job.row
        if row not in per_step:  # one trial of a search is timed for all
            per_step[row] = 0.0
            try:
                per_step[row] = _pretraining_step(job, workspace)
            except TooLargeError:
                workspace.progress.warn(f"The time leaves out {row.name}, which does not fit.")
            except Exception as error:  # it may only need more images than a trial has; the real job will tell
                workspace.progress.warn(
                    f"The time leaves out {row.name}, which fails on a trial step: {located(error)}."
                )
        trainings.append(
            Stretch(job.task, row, job.steps - steps_kept(workspace.cache, job.address(workspace)), per_step[row])
        )
    scored, decoded = scoring(pending, workspace), sum(map(len, workspace.pixels.missing(pending.pixels)))
    release(workspace.device.where)
    return TimeEstimate(_DECODE_SECONDS * decoded + scored.other, trainings + scored.trainings)


def scoring(pending: Pending, workspace: Workspace) -> TimeEstimate:
    if not pending.evaluations:
        return TimeEstimate(0.0)
    init, tuned = pending.evaluations[0].pretrain.init, [job for job in pending.fits.values() if job.trains]
    probed = sum(len(job.split.labelled) * (1 + len(job.redrawn)) for job in pending.fits.values() if not job.trains)
    seconds = _PROBE_SECONDS * probed * init.width
    if not init.has_weights:
        return TimeEstimate(seconds)
    encoder, images = init.encoder(0).to(workspace.device.where), noise(_EMBED_BATCH, init.spec.image_size)

    def embed(batch: int, watch: Stopwatch) -> None:
        for step in range(1, ENDLESS):
            extract(encoder, images[:batch])
            if watch.is_over(step):
                return

    embedded = pending.feature_images + sum(len(job.train_sample) + len(job.split.validation) for job in tuned)
    embedded += sum(len(job.split.test) for job in pending.evaluations if job.trains)
    seconds += embedded * _step_seconds(embed, _EMBED_BATCH, init.spec.image_size**2, workspace.device) / _EMBED_BATCH
    per_step, processes = _finetuning_step(tuned[0], workspace) if tuned else 0, workspace.processes.size
    if processes > 1:  # they share the classifiers, and the first sees the progress only of its own
        return TimeEstimate((seconds + per_step * sum(job.steps for job in tuned)) / min(processes, len(pending.fits)))
    return TimeEstimate(seconds, [Stretch(job.task, "fine-tune", job.steps, per_step) for job in tuned])


def _step_seconds(run: Callable[[int, Stopwatch], object], batch: int, pixels: int, device: Device) -> float:
    """Of one step at `batch`, each unit of which has so many `pixels`.

    Much of a small step's time does not grow with its batch, above all on a GPU or a busy CPU. So only a large step
    on a CPU is scaled up, from the largest batch that is quick to try.
    """

    def timed(size: int) -> float:
        watch = Stopwatch(
            device, _TRIAL_SECONDS if size == batch else 0, warm_up=1 if device.where.type == "cpu" else 3
        )
        return watch.time(lambda: run(size, watch))

    size = batch if device.where.type != "cpu" or batch * pixels < FEW_PIXELS else min(_SMALLEST_BATCH, batch)
    seconds = timed(size)
    while seconds < _TRIAL_SECONDS and size < batch:
        size = min(4 * size, batch)
        seconds = timed(size)
    return seconds * batch / size


def time_steps(job: Pretrain, workspace: Workspace, per_domain: int, saving: Saving, watch: Stopwatch) -> None:
    """Train on noise, as the job would, until `watch` has seen enough."""
    steps = ENDLESS if uses_shared_loop(job.row.cls) else 1
    run = replace(saving.of(job.training(workspace)), batch_per_domain=per_domain, steps=steps, is_over=watch.is_over)
    method, sources = on_noise(job.row, job.init, run)
    job.place(sources, workspace)
    pretrain(method, sources)


def _pretraining_step(job: Pretrain, workspace: Workspace) -> float:
    share, saving = max(1, job.batch_per_domain // workspace.processes.size), job.saving(workspace)
    uncompiled = replace(workspace, execution=replace(workspace.execution, compile=False))
    at_once = -(-share // saving.accumulate)

    def run(per_domain: int, watch: Stopwatch) -> None:
        time_steps(job, uncompiled, per_domain, replace(saving, accumulate=1), watch)

    pixels = len(job.sources) * job.init.spec.image_size**2
    return _step_seconds(run, at_once, pixels, workspace.device) * share / at_once


def _finetuning_step(job: Evaluate, workspace: Workspace) -> float:
    init, config = job.pretrain.init, job.evaluator.config

    def run(batch: int, watch: Stopwatch) -> None:
        training = FineTuning(init.encoder(0), init.imported, workspace.device, is_over=watch.is_over)
        images = ImageRows([(noise(batch, job.pretrain.row.settings.backbone.decoded_size), range(batch))])
        endless = replace(config, batch=batch, min_steps=ENDLESS)  # its warm-up keeps the learning rate near 0
        with suppress(JobError):  # the real job's to report
            job.evaluator.cls(endless, len(job.split.classes), 0, training).fit(images, np.zeros(batch, np.int64))

    return _step_seconds(run, config.batch, init.spec.image_size**2, workspace.device)
