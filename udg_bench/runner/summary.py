"""The summary that a run prints first: what it will do, and what that costs in compute, disk space and time."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from udg_bench.engine.memory import release
from udg_bench.progress import format_duration, format_size, format_tflop, join_names, plural, row_name
from udg_bench.protocols.tuning import ORACLE
from udg_bench.report.notes import copies_text
from udg_bench.runner.checkpoint import checkpointed_steps
from udg_bench.runner.cost import TERA, TRAINING_PASSES, MemoryStrategy, UncountableError, image_flops, measure_rate
from udg_bench.runner.graph import Graph, Pending
from udg_bench.runner.plan import Plan
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.workspace import Workspace
from udg_bench.weights.initialization import Initialization

_CLUSTER_RATE = 100 * TERA  # FLOPs per second, assumed for a GPU that a login node cannot time
_WORTH_TIMING = 0.1 * TERA
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class Cost:
    """The cost of a run's pending work."""

    training: Counter[Initialization]  # FLOPs of pretraining and fine-tuning, by encoder
    inference: Counter[Initialization]  # FLOPs of feature extraction
    disk_bytes: int
    uncounted: list[str]  # the methods whose FLOPs are unknown

    @property
    def flops(self) -> float:
        return self.training.total() + self.inference.total()

    def seconds(self, workspace: Workspace) -> float:
        """Estimate the time on one device, from the encoder's measured FLOPs per second."""
        seconds = 0.0
        for flops, is_training in ((self.training, True), (self.inference, False)):
            seconds += sum(n / measure_rate(init, workspace.device, is_training) for init, n in flops.items() if n)
        release(workspace.device.where)
        return seconds


def pending_cost(pending: Pending, workspace: Workspace) -> Cost:
    training, uncounted = Counter[Initialization](), []
    disk = sum(
        3 * len(shard) * n**2 for shard, sizes in workspace.pixels.missing(pending.pixels).items() for n in sizes
    )
    for job in pending.pretrainings:
        disk += _FLOAT_BYTES * job.init.n_weights * (1 + len(job.marks))
        try:
            cost, done = job.step_cost, checkpointed_steps(workspace.cache, job.address(workspace))
            training[job.init] += round(cost.until(job.steps, job.steps) - cost.until(done, job.steps))
            disk += cost.state_bytes
        except UncountableError:
            uncounted.append(job.row.name)

    disk += sum(_FLOAT_BYTES * init.width * n for init, n in pending.feature_images.items() if init.is_cached)
    trained, embedded = Counter[Initialization](), pending.feature_images.copy()
    for fit in (fit for fit in pending.fits.values() if fit.trains):
        trained[fit.pretrain.init] += fit.steps * fit.batch_size
        embedded[fit.pretrain.init] += len(fit.train_sample) + len(fit.split.validation)
    for evaluation in (evaluation for evaluation in pending.evaluations if evaluation.trains):
        embedded[evaluation.pretrain.init] += len(evaluation.split.test)
    inference = Counter[Initialization]()
    for init in embedded:
        flops = round(image_flops(init))
        training[init] += TRAINING_PASSES * flops * trained[init]
        inference[init] += flops * embedded[init]
    return Cost(training, inference, disk, list(dict.fromkeys(uncounted)))


def describe_device(workspace: Workspace) -> str:
    if workspace.device.is_cuda:
        where = torch.cuda.get_device_name(workspace.device.where) if torch.cuda.is_available() else "GPU"
    elif workspace.device.where.type == "mps":
        where = "Apple GPU"
    else:
        where = f"CPU, {plural(torch.get_num_threads(), 'thread')}"
        if workspace.jobs > 1:
            where += f" for each of {workspace.jobs} jobs at once"
    parts = [where, workspace.device.precision]
    if workspace.processes.size > 1:
        parts.append(f"{workspace.processes.size} processes")
    if workspace.execution.is_local:
        parts.append(f"workers on {', '.join(str(one.where) for one in (workspace.device, *workspace.workers))}")
    if workspace.execution.accumulate > 1:
        parts.append(f"each batch in {workspace.execution.accumulate} parts")
    return ", ".join(parts)


def summarize(
    plan: Plan, graph: Graph, pending: Pending, strategies: Mapping[Pretrain, MemoryStrategy], is_dry: bool
) -> list[str]:
    """Return the summary's lines. `graph` includes any tuning trials."""
    workspace, entries = plan.workspace, list(_setup(plan))
    rows_by_strategy: dict[MemoryStrategy, dict[str, None]] = {}
    for job, strategy in strategies.items():
        if strategy != MemoryStrategy(workspace.execution.accumulate):
            rows_by_strategy.setdefault(strategy, {})[job.row.name] = None
    for strategy, rows in rows_by_strategy.items():
        entries.append(("memory", f"{', '.join(rows)}: {strategy}, with the same batch and gradient"))
    entries += _jobs(plan, graph, pending)
    entries += _costs(graph, pending, workspace, is_dry)

    results = workspace.results
    entries.append(("records", str(results.root / "runs") if results else "not kept"))
    if pending.outdated:
        again = f"{plural(pending.outdated, 'job')} must run again only because source code changed"
        entries.append(("note", f"{again}; --accept-old-code reuses the earlier results"))
    if pending.kept_by_version:
        kept = plural(pending.kept_by_version, "cached result")
        entries.append(("note", f"shared code has changed but its versions have not, so the run reuses {kept}"))
    width = max(shutil.get_terminal_size().columns, 70)
    wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * 10, break_long_words=False, break_on_hyphens=False)
    return [line for name, text in entries for line in wrapper.wrap(f"{name:<9} {text}")]


def _setup(plan: Plan) -> Iterator[tuple[str, str]]:
    dataset, planned = plan.dataset, [cell.planned for cell in plan.graph.cells]
    images = "SYNTHETIC images" if dataset.synthetic else "images"
    yield "protocol", f"{plan.protocol.name}, {len(dataset.samples):,} {images} of {len(dataset.classes)} classes"
    if copies_text(planned):
        yield "copies", f"of test images left out of the sources: {copies_text(planned)}; see `udg-bench data check`"
    names = (one.method if one.ablation else row_name(one.name or one.method, one.variant) for one in planned)
    varied = next((f", varying {' and '.join(one.ablation.keys)}" for one in planned if one.ablation), "")
    yield "methods", ("; ".join(dict.fromkeys(names)) or "none") + varied
    yield "preset", plan.preset + (f" ({plan.preset_reason})" if plan.preset_reason else "")
    for init in dict.fromkeys(cell.evaluate.pretrain.init for cell in plan.graph.cells):
        if init.has_weights:
            yield "backbone", f"{init.spec.name}, {init.spec.image_size} px, {init.pooling} pooling, init {init.label}"
        else:
            yield "features", f"{init.label}, {init.width:,} wide; a linear probe stands in for any fine-tuning"
        yield from (("weights", note) for note in dict.fromkeys(init.notes))
    yield "device", describe_device(plan.workspace)

    tunings = [one.tuning for one in planned if one.tuning]
    if tunings:
        first, labels = tunings[0], plural(max(tuning.n_labels for tuning in tunings), "source label")
        trials = f"{plural(first.trials, 'trial')} per method, target and label fraction"
        scored_on = "the target, so the result is an upper bound" if first.rule == ORACLE else f"up to {labels}"
        yield "search", f"{trials}; the {first.rule} rule scores them on {scored_on}"
        yield "varying", join_names(list(dict.fromkeys(key for tuning in tunings for key in tuning.chosen)), 9)


def _jobs(plan: Plan, graph: Graph, pending: Pending) -> Iterator[tuple[str, str]]:
    trials, jobs = [cell for cell in graph.cells if cell.is_trial], pending.pretrainings
    n_cells = len(graph.cells) - len(trials)
    up_to = "up to " if n_cells and not pending.cached.issuperset(trials) else ""  # the winners are not known yet

    parts = [f"{up_to if jobs else ''}{len(jobs)} to run, {pending.cached_pretrainings} cached"]
    if jobs:
        fewest, most = min(job.steps for job in jobs), max(job.steps for job in jobs)
        steps = f"{fewest:,} to {most:,}" if fewest < most else f"{most:,}"
        parts.append(f"{steps} steps of {jobs[0].batch_size} images each")
    parts += {f"on {cell.planned.pretrain_data.name}" for cell in graph.cells if cell.planned.pretrain_data}
    resumed = sum(checkpointed_steps(plan.workspace.cache, job.address(plan.workspace)) > 0 for job in jobs)
    if resumed:
        parts.append(f"{resumed} from a checkpoint")
    if any(job.device(plan.workspace) != plan.workspace.device for job in jobs):
        parts.append("some in float32")
    yield "pretrain", "; ".join(parts)

    evaluators = Counter(cell.planned.evaluator for cell in graph.cells if cell not in pending.cached)
    total = plural(n_cells, "cell") + (f" and {plural(len(trials), 'trial score')}" if trials else "")
    parts = [f"{total}: {up_to}{evaluators.total()} to run, {len(pending.cached)} cached"]
    if evaluators:
        parts.append(", ".join(f"{count} {name}" for name, count in evaluators.items()))
    if plan.recorded:
        parts.append(f"{len(plan.recorded)} more already recorded")
    yield "score", "; ".join(parts)


def _costs(graph: Graph, pending: Pending, workspace: Workspace, is_dry: bool) -> Iterator[tuple[str, str]]:
    if not (pending.pretrainings or pending.evaluations):
        yield "cost", "nothing to compute"
        return
    cost = pending_cost(pending, workspace)
    without = f", without {join_names(cost.uncounted)}, whose steps cannot be counted" if cost.uncounted else ""
    yield "cost", f"{format_tflop(cost.flops / TERA)}{without}; adds about {format_size(cost.disk_bytes)} to the cache"
    if workspace.execution.is_on_slurm:
        unfinished = Graph.of(job for job in graph.jobs if not pending.is_done(job)).by_training()
        trials = [part for part in unfinished if part.cells[0].is_trial]
        hours = f"{float(f'{cost.flops / _CLUSTER_RATE / 3600:.2g}'):,g} GPU-hours"
        yield "time", f"about {hours}, if a GPU sustains {format_tflop(_CLUSTER_RATE / TERA)}/s"
        then = "; when the trials have ended, this command starts the winners" if trials else ""
        yield "cluster", f"an array of {plural(len(trials or unfinished), 'SLURM job')}{then}"
    elif cost.flops > _WORTH_TIMING or (is_dry and cost.flops):
        at_once = pending.at_once(workspace.jobs) * workspace.processes.size
        yield "time", f"about {format_duration(cost.seconds(workspace) / at_once)}"
