"""The checks of a plan, in their order, and the last steps before its first job.

Refusing a method that cannot be built or does not fit, or whose step would change if split as asked.

Telling a user what a plan will do.

The time that pending work needs, from warmed-up steps on noise.

Correcting a run's estimate of its time from the steps that it really takes.
"""

import shutil
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from udg_bench.config.plugins import located
from udg_bench.data.pixels import ImageRows
from udg_bench.engine.device import Device
from udg_bench.engine.memory import release
from udg_bench.errors import JobError, UserError
from udg_bench.evaluation.base import FineTuning
from udg_bench.evaluation.features import extract
from udg_bench.progress import RESUMED, Advance, Progress, Stretch, duration, enumerated, plural, row_name, tuned
from udg_bench.protocols.tuning import ORACLE
from udg_bench.report.notes import copies_text
from udg_bench.runner.checkpoint import steps_kept
from udg_bench.runner.checks import check_builds
from udg_bench.runner.evaluate import Evaluate
from udg_bench.runner.graph import Graph, Pending, find_pending
from udg_bench.runner.memory import Saving, TooLargeError
from udg_bench.runner.plan import Plan
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.trial import (
    ENDLESS,
    FEW_PIXELS,
    Equivalence,
    Stopwatch,
    noise,
    on_noise,
    pretrain,
    uses_shared_loop,
)
from udg_bench.runner.workspace import Workspace
from udg_bench.store.records import Planned, Record
from udg_bench.weights.initialization import Initialization

_SETTLED = 20.0  # seconds of steps, before their speed is believed
_OFF_BY, _AT_LEAST = 0.2, 60.0  # of the time left, and in seconds, before the user hears of it


class Forecast(Progress):
    """Passes everything on, and says how long the whole run has left whenever that is far from what it last said."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.expect((), 0.0)

    def expect(self, trainings: Sequence[Stretch], other: float, jobs: int = 1) -> None:
        self._trainings, self._other, self._jobs = trainings, other, jobs
        self._left = [training.steps for training in trainings]
        self._waiting = set(range(len(trainings)))
        self._measured: dict[Hashable, float] = {}  # seconds of a step
        self._slowness = 1.0  # of the latest training against its estimate; it stands in for kinds not yet seen
        self._steps = max(1, sum(self._left))
        self._end = time.monotonic() + self.seconds_left()

    def note(self, message: str) -> None:
        self._progress.note(message)

    def warn(self, message: str) -> None:
        self._progress.warn(message)

    def scored(self, records: Sequence[Record], planned: Sequence[Planned]) -> None:
        self._progress.scored(records, planned)

    def seconds_left(self) -> float:
        """The other work is spread among the trainings."""
        paces = (self._measured.get(one.kind, self._slowness * one.step_seconds) for one in self._trainings)
        trained = sum(steps * pace for steps, pace in zip(self._left, paces, strict=True))
        return (trained + self._other * sum(self._left) / self._steps) / self._jobs

    @contextmanager
    def task(self, title: str, total: int, quiet: bool = False) -> Iterator[Advance]:
        index = min((i for i in self._waiting.copy() if self._trainings[i].task == title), default=None)
        with self._progress.task(title, total, quiet) as advance:
            if index is None:
                yield advance
                return
            self._waiting.discard(index)
            warm: list[tuple[float, int]] = []  # when the first steps were done, and how many

            def watch(done: int, remark: str) -> None:
                advance(done, remark)
                self._left[index], now = max(0, total - done), time.monotonic()
                if remark != RESUMED:
                    warm[:] = warm or [(now, done)]
                    began, first = warm[0]
                    if now - began >= _SETTLED and done > first:
                        self._correct(self._trainings[index], (now - began) / (done - first), now)

            try:
                yield watch
            finally:
                self._left[index] = 0

    def _correct(self, training: Stretch, step_seconds: float, now: float) -> None:
        self._measured[training.kind] = step_seconds
        self._slowness = step_seconds / training.step_seconds if training.step_seconds else self._slowness
        left = self.seconds_left()
        if abs(now + left - self._end) > max(_OFF_BY * left, _AT_LEAST):
            self._end = now + left
            self.note(f"At the speed so far, the whole run has about {duration(left)} left.")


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


def describe_device(workspace: Workspace) -> str:
    if workspace.device.is_cuda:
        where = torch.cuda.get_device_name(workspace.device.where) if torch.cuda.is_available() else "GPU"
    elif workspace.device.where.type == "mps":
        where = "Apple GPU"
    else:
        where = f"CPU, {plural(torch.get_num_threads(), 'thread')}"
        if workspace.jobs > 1:
            where += f" for each of {workspace.jobs} jobs at once"
    spread = [f"{workspace.processes.size} processes"] if workspace.processes.size > 1 else []
    if workspace.execution.is_local:
        spread.append(f"workers on {', '.join(str(one.where) for one in (workspace.device, *workspace.helpers))}")
    if workspace.execution.accumulate > 1:
        spread.append(f"each batch in {workspace.execution.accumulate} parts")
    return ", ".join([where, workspace.device.precision, *spread])


def _savings(savings: Mapping[Pretrain, Saving], workspace: Workspace) -> list[str]:
    names: dict[str, dict[str, None]] = {}
    for job, saving in savings.items():
        if saving != Saving(workspace.execution.accumulate):
            names.setdefault(str(saving), {})[job.row.name] = None
    return [f"{', '.join(rows)}: {way}, with the same batch and gradient" for way, rows in names.items()]


def name_of(planned: Planned) -> str:
    name, tuning = row_name(planned.name or planned.method, planned.variant), planned.tuning
    return f"{name}, {tuned(tuning.rule, tuning.trials)}" if tuning else name


def _backbone(init: Initialization) -> str:
    if not init.has_weights:
        return f"{init.label}, {init.width:,} wide; they cannot be fine-tuned, so a linear probe stands in for that"
    return f"{init.spec.name}, {init.spec.image_size} px, {init.pooling} pooling, init {init.label}"


def _search(plan: Plan) -> list[tuple[str, str]]:
    tunings = [cell.planned.tuning for cell in plan.graph.cells if cell.planned.tuning]
    if not tunings:
        return []
    first, labels = tunings[0], plural(max(tuning.n_labels for tuning in tunings), "label")
    trials = f"{plural(first.trials, 'trial')} of each method for each target and amount of labels"
    scored = "the target, so the result is an upper bound" if first.rule == ORACLE else f"up to {labels} of the sources"
    keys = dict.fromkeys(key for tuning in tunings for key in tuning.chosen)
    return [("search", f"{trials}; the {first.rule} rule scores them on {scored}"), ("varying", enumerated([*keys], 9))]


def _copies(planned: list[Planned]) -> list[tuple[str, str]]:
    counts = copies_text(planned)
    if not counts:
        return []
    return [("copies", f"of scored images are left out of the sources: {counts}. `udg-bench data check` lists them")]


def summary(plan: Plan, graph: Graph, pending: Pending, savings: Mapping[Pretrain, Saving], time: str) -> list[str]:
    """`graph` holds any trials too. Until they have run, it stands the costliest of them in for the winner."""
    workspace, dataset, cells = plan.workspace, plan.dataset, plan.graph.cells
    inits, planned = dict.fromkeys(cell.evaluate.pretrain.init for cell in cells), [cell.planned for cell in cells]
    trials = [cell for cell in graph.cells if cell.is_trial]
    n_cells = len(graph.cells) - len(trials)
    about = "up to " if n_cells and not pending.cached.issuperset(trials) else ""
    images = "SYNTHETIC images" if dataset.synthetic else "images"
    data = f"{len(dataset.samples):,} {images} of {len(dataset.classes)} classes"
    names = (one.method if one.ablation else row_name(one.name or one.method, one.variant) for one in planned)
    varied = next((f", varying {' and '.join(one.ablation.keys)}" for one in planned if one.ablation), "")
    pretrain = about if pending.pretrainings else ""
    pretrain += f"{len(pending.pretrainings)} to run, {pending.cached_pretrainings} cached"
    if pending.pretrainings:
        steps = sorted({job.steps for job in pending.pretrainings})
        span = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
        pretrain += f"; {span} steps of {pending.pretrainings[0].batch_size} images each"
    elsewhere = next((one.pretrain_data for one in planned if one.pretrain_data), None)
    if elsewhere:
        pretrain += f"; on {elsewhere.name}"
    resumed = sum(steps_kept(workspace.cache, job.address(workspace)) > 0 for job in pending.pretrainings)
    if resumed:
        pretrain += f"; {resumed} from a checkpoint"
    score = plural(n_cells, "cell")
    if trials:
        score += f" and {plural(len(trials), 'trial score')}"
    score += f": {about}{len(pending.evaluations)} to run, {len(pending.cached)} cached"
    evaluators = Counter(job.evaluator.name for job in pending.evaluations)
    if evaluators:
        score += "; " + ", ".join(f"{count} {name}" for name, count in evaluators.items())
    if plan.recorded:
        score += f"; {len(plan.recorded)} more already have a record"
    lines = [
        ("protocol", f"{plan.protocol.name}, {data}"),
        *_copies(planned),
        ("methods", ("; ".join(dict.fromkeys(names)) or "none") + varied),
        ("preset", plan.preset + (f" ({plan.preset_reason})" if plan.preset_reason else "")),
        ("backbone", "; ".join(map(_backbone, inits)) or plan.planned[0].backbone),
        *(("weights", note) for note in dict.fromkeys(note for init in inits for note in init.notes)),
        ("device", describe_device(workspace)),
        *_search(plan),
        *(("memory", text) for text in _savings(savings, workspace)),
        ("pretrain", pretrain),
        ("score", score),
        ("time", time if pending.pretrainings or pending.evaluations else "nothing to compute"),
        (
            "records",
            str(workspace.results.root / "runs") if workspace.results else "not kept (give --results DIR to keep them)",
        ),
    ]
    if pending.outdated:
        again = f"{plural(pending.outdated, 'job')} must run again only because source code changed"
        lines.append(("note", f"{again}; --accept-old-code reuses the earlier results"))
    if pending.kept_by_version:
        kept = plural(pending.kept_by_version, "cached result")
        lines.append(("note", f"shared code has changed but its versions have not, so the run reuses {kept}"))
    return [f"{name:<9} {text}" for name, text in lines]


def check_trainable(jobs: Sequence[Pretrain], workspace: Workspace, processes: int) -> None:
    for job in {(job.row, job.images): job for job in jobs}.values():
        check_builds(job, workspace)
    for job in {job.row: job for job in jobs}.values():
        _check_split(job, workspace, processes)


def check_fits(jobs: Sequence[Pretrain], workspace: Workspace, dry: bool = False) -> dict[Pretrain, Saving]:
    """How each job's step fits into the memory of this process's device.

    The largest sources come first, since a bank of negatives grows with them.
    """
    savings, problems = {}, {}
    for job in sorted(jobs, key=lambda job: -len(job.images.all)):
        try:
            if job.row.name not in problems:
                savings[job] = job.saving(workspace)
        except TooLargeError as error:
            problems[job.row.name] = str(error)
    if problems and not dry:
        raise UserError("\n".join(problems.values()))
    for problem in problems.values():
        workspace.progress.warn(problem)
    return savings


def _check_users_method(row: ResolvedMethod, equivalence: Equivalence, per_domain: int, processes: int) -> None:
    problem = "" if row.table.data_parallel else equivalence.data_parallel()
    if problem:
        raise UserError(f"{row.name} cannot run on several processes: {problem}.")
    if per_domain % processes and equivalence.data_parallel(unequal=True):
        raise UserError(
            f"{row.name} needs equal shares of a batch, and {processes} processes cannot share {per_domain} "
            "images of each domain equally. Use a number of processes that divides that."
        )


def _check_split(job: Pretrain, workspace: Workspace, processes: int) -> None:
    row, run = job.row, job.training(workspace)
    if processes > 1 and not uses_shared_loop(row.cls):
        workspace.progress.warn(f"{row.name} has a training loop of its own, so the first process runs it alone.")
    elif run.batch_per_domain < processes:
        raise UserError(
            f"{processes} processes cannot share {run.batch_per_domain} images of each domain. "
            f"Use at most {run.batch_per_domain} processes."
        )
    elif processes > 1 and not row.is_built_in:
        _check_users_method(row, Equivalence(row, job.init, run), run.batch_per_domain, processes)
    if run.accumulate > max(1, run.batch_per_domain // processes):
        raise UserError(
            f"--accumulate can be at most {run.batch_per_domain // processes}: "
            "each part of a batch holds an image of every domain."
        )
    problem = Equivalence(row, job.init, run).accumulating() if run.accumulate > 1 else ""
    if problem:
        raise UserError(
            f"--accumulate would change {row.name}: {problem}. Leave it out: a step that is too large is "
            "fitted into memory in a way that keeps its whole batch, and --memory GIB sets a lower limit."
        )


@dataclass(frozen=True)
class Preflight:
    pending: Pending
    summary: list[str]


def check_plan(plan: Plan, graph: Graph, dry: bool = False) -> Preflight:
    """Refuse what cannot run, and say what the rest will take. `graph` is all the work that the plan may lead to."""
    workspace = plan.workspace
    pending = find_pending(graph, workspace)
    if workspace.execution.is_on_slurm:  # its workers have other devices, so nothing is measured here
        if not dry and not shutil.which("sbatch"):
            raise UserError(
                "--launcher slurm needs sbatch, which is not on the PATH. Run it on the cluster's login node."
            )
        check_trainable(pending.pretrainings, workspace, workspace.execution.slurm_processes)
        savings = {}
        time = _time_on_slurm(graph, pending)
    else:
        check_trainable(pending.pretrainings, workspace, workspace.processes.size)
        savings = check_fits(pending.pretrainings, workspace, dry)
        time = _time_here(pending, workspace, dry)
    return Preflight(pending, summary(plan, graph, pending, savings, time))


def begin(preflight: Preflight, workspace: Workspace) -> None:
    """Print the summary and decode the images. An unreadable image is the last thing that can refuse a run."""
    for line in preflight.summary:
        workspace.progress.note(line)
    workspace.pixels.fill(preflight.pending.pixels, workspace.progress)
    if workspace.results:
        workspace.results.check_writable()


def begin_pretrainings(jobs: Sequence[Pretrain], workspace: Workspace) -> None:
    """The same checks and steps, for pretrainings that nothing will score."""
    waiting = [job for job in jobs if job.row.pretrains and not workspace.find(job.address(workspace))]
    if not waiting:
        return
    pending = Pending(waiting, pixels=[need for job in waiting for need in job.pixel_needs()])
    check_trainable(waiting, workspace, 1)
    check_fits(waiting, workspace)
    time = _time_here(pending, workspace, dry=False)
    workspace.progress.note(f"{plural(len(waiting), 'pretraining')} to run first: {time}.")
    workspace.pixels.fill(pending.pixels, workspace.progress)


def _time_here(pending: Pending, workspace: Workspace, dry: bool) -> str:
    if not dry and is_short(pending):
        return "too short to be worth estimating"
    found = estimate(pending, workspace)
    at_once = pending.at_once(workspace.jobs)
    workspace.progress.expect(found.trainings, found.other, at_once)
    return f"about {duration(found.seconds / at_once)}"


def _time_on_slurm(graph: Graph, pending: Pending) -> str:
    unfinished = Graph.of(job for job in graph.jobs if not pending.is_done(job)).by_training()
    trials = [part for part in unfinished if part.cells[0].is_trial]
    text = f"not estimated for an array of {plural(len(trials or unfinished), 'SLURM job')}"
    return f"{text}; when the trials have ended, this command starts the winners" if trials else text
