"""Telling a user what a plan will do."""

from collections import Counter

import torch

from udg_bench.report.words import plural, row_name
from udg_bench.runner.journal import steps_kept
from udg_bench.runner.pending import Pending
from udg_bench.runner.plan import Plan
from udg_bench.runner.workspace import Workspace


def describe_device(space: Workspace) -> str:
    if space.device.is_cuda:
        where = torch.cuda.get_device_name(space.device.where) if torch.cuda.is_available() else "GPU"
    else:
        where = f"CPU, {plural(torch.get_num_threads(), 'thread')}"
    spread = [f"{space.crew.size} processes"] * (space.crew.size > 1)
    spread += [f"each batch in {space.execution.accumulate} parts"] * (space.execution.accumulate > 1)
    return ", ".join([where, space.device.precision, *spread])


def describe_plan(plan: Plan, pending: Pending, time: str) -> list[str]:
    space = plan.space
    starts = dict.fromkeys(entry.scoring.space.start for entry in plan.entries) or [space.start]
    dataset = space.dataset
    data = f"{len(dataset.samples):,} {'SYNTHETIC ' * dataset.synthetic}images of {len(dataset.classes)} classes"
    names = (entry.description["method"] if entry.place else row_name(entry.description) for entry in plan.entries)
    varied = next((f", varying {' and '.join(entry.place['keys'])}" for entry in plan.entries if entry.place), "")
    lines = {
        "protocol": f"{plan.protocol.name}, {data}",
        "methods": ("; ".join(dict.fromkeys(names)) or "none") + varied,
        "preset": plan.preset + (f" ({plan.preset_reason})" if plan.preset_reason else ""),
        "backbone": "; ".join(
            f"{s.spec.name}, {s.spec.image_size} px, {s.scored_spec.pooling} pooling, init {s.init}" for s in starts
        ),
        "device": describe_device(space),
        "pretrain": f"{len(pending.pretrainings)} to run, {pending.cached_pretrainings} cached",
        "score": f"{plural(len(plan.entries), 'cell')}: {len(pending.scorings)} to run, {len(pending.cached)} cached",
        "time": time if pending.pretrainings or pending.scorings else "nothing to compute",
        "records": str(plan.results.root / "runs") if plan.results else "not kept (give --results DIR to keep them)",
    }
    if pending.pretrainings:
        steps = sorted({job.training.steps for job in pending.pretrainings})
        span = f"{steps[0]:,}" + (f" to {steps[-1]:,}" if len(steps) > 1 else "")
        lines["pretrain"] += f"; {span} steps of {pending.pretrainings[0].training.batch_size} images each"
    if resumed := sum(steps_kept(space.cache, job.address) > 0 for job in pending.pretrainings):
        lines["pretrain"] += f"; {resumed} from a checkpoint"
    if evaluators := Counter(scoring.cell.evaluator for scoring in pending.scorings):
        lines["score"] += "; " + ", ".join(f"{count} {name}" for name, count in evaluators.items())
    if plan.recorded:
        lines["score"] += f"; {len(plan.recorded)} more already have a record"
    if pending.outdated:
        lines["note"] = (
            f"{plural(pending.outdated, 'job')} must run again only because source code changed; "
            "--accept-old-code reuses the earlier results"
        )
    return [f"{name:<9} {text}" for name, text in lines.items()]
