"""What the figures show, computed from a plan's data and encoders."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.manifold import TSNE
from sklearn.metrics import confusion_matrix
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from udg_bench.data.sampler import Draws
from udg_bench.data.subsets import Subset
from udg_bench.engine.device import Device
from udg_bench.errors import UserError
from udg_bench.methods.base import Batch
from udg_bench.methods.mae import MAE
from udg_bench.nn.decoder import Decoder
from udg_bench.nn.patches import patchify, unpatchify
from udg_bench.nn.stylemix import other_domain_weights, style_mix
from udg_bench.progress import enumerated, plural, row_name, tuned
from udg_bench.protocols.cells import Amount
from udg_bench.report import figures
from udg_bench.report.row_identity import grouped
from udg_bench.report.stats import Summary
from udg_bench.runner.evaluate import FrozenEncoder
from udg_bench.runner.graph import Graph
from udg_bench.runner.plan import Plan
from udg_bench.runner.preflight import begin_pretrainings, name_of
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.run import run_plan, run_searches
from udg_bench.runner.train import LOSSES_FILE, METHOD_FILE, make_encoder
from udg_bench.runner.trial import build_method
from udg_bench.runner.tune import TunedPlan
from udg_bench.store.predictions import read_predictions
from udg_bench.store.records import Planned, Record, Tuning

_TSNE_POINTS = 1800
_STYLEMIX_SIZE = 128
_MAX_DOMAINS = 12  # in a grid of images
_MAX_CLASSES, _MAX_PANELS = 100, 36  # of confusion matrices


def _title(plan: Plan, subject: str, trained: bool = True) -> str:
    data = f"{plan.protocol.name}, SYNTHETIC data" if plan.dataset.synthetic else plan.protocol.name
    return f"{subject}\n{data}" + (f", preset {plan.preset}, init {plan.planned[0].init}" if trained else "")


def _first_jobs(plan: Plan) -> dict[str, Pretrain]:
    """Each row's pretraining for the first target and seed."""
    first = plan.graph.jobs[0].pretrain
    return {
        name_of(job.cells[0].planned): job.pretrain
        for job in plan.graph.jobs
        if (job.pretrain.sources, job.pretrain.seed) == (first.sources, first.seed)
    }


def _group(plan: Plan, job: Pretrain, size: int) -> Tensor:
    """One image of each source domain, held out where the domain has any, and of different classes."""
    if len(job.sources) > _MAX_DOMAINS:
        raise UserError(f"A figure has room for {_MAX_DOMAINS} source domains, not {len(job.sources)}.")
    images, used = [], set()
    for domain in job.sources:
        shard = plan.dataset.shard(domain, "val") or job.images.shards[domain][0]
        order = np.random.default_rng(job.seed).permutation(len(shard))
        row = next((row for row in order if shard.samples[row].label not in used), order[0])
        used.add(shard.samples[row].label)
        images.append(plan.workspace.pixels.open(shard, size)[row])
    return torch.from_numpy(np.stack(images)) / 255


def stylemix(plan: Plan, out: Path) -> None:
    """The paper's Fig. 2."""
    job = plan.graph.jobs[0].pretrain
    images, n = _group(plan, job, _STYLEMIX_SIZE), len(job.sources)
    draws = Draws(job.seed, 0, n)
    lam, mu = draws.uniform(n), other_domain_weights(draws.uniform(n))
    columns = [("image x", images.numpy())]
    for i, domain in enumerate(job.sources):
        view = style_mix(images, lam, torch.eye(n)[i].expand(n, n))
        view[i] = torch.nan
        columns.append((f"Eq. 1, style of\n{domain}", view.numpy()))
    columns.append(("Eq. 2,\nmixed view v", style_mix(images, lam, mu).numpy()))
    figures.image_grid(job.sources, columns, _title(plan, "Content-preserved style mix", trained=False), out)


@torch.no_grad()
def reconstruction(plan: Plan, out: Path) -> None:
    """The paper's Fig. 4. As in MAE's figures, the visible patches are the image's own."""
    (name, job), *others = _first_jobs(plan).items()
    if others or not issubclass(job.row.cls, MAE):
        raise UserError("A reconstruction shows one masked autoencoder: give --method dimae or --method mae.")
    images = _group(plan, job, job.init.spec.image_size)
    begin_pretrainings([job], plan.workspace)
    method = build_method(
        job.row, job.init.encoder(job.seed), replace(job.training(plan.workspace), device=Device.choose("cpu"))
    )
    method.load_state_dict(load_file(make_encoder(job, plan.workspace).folder / METHOD_FILE))
    assert isinstance(method, MAE)
    encoder, size = method.eval().encoder, method.encoder.patch_size
    batch = Batch([images], torch.arange(len(images)), Draws(job.seed, 0, len(images)))
    method.prepare(batch)
    visible, masked = method.mask(batch)
    tokens = method.encode(batch)

    def filled(view: Tensor, patches: Tensor) -> figures.Array:
        whole = patchify(encoder.normalize(view), size).scatter(1, masked[..., None].expand_as(patches), patches)
        return (unpatchify(whole, size) * encoder.std + encoder.mean).numpy()

    truth = encoder.patches(images, masked)
    columns = [("image", images.numpy()), ("encoder's input", filled(batch.views[-1], 0 * truth))]
    decoders = [module for module in method.modules() if isinstance(module, Decoder)]
    for domain, decoder in zip(job.sources, decoders, strict=False):
        patches = decoder(tokens, visible, masked)
        if method.config.normalize_patches:
            patches = patches * truth.std(dim=2, keepdim=True) + truth.mean(dim=2, keepdim=True)
        columns.append((f"decoder of\n{domain}" if len(decoders) > 1 else "decoder", filled(images, patches)))
    scale = "; each patch's mean and contrast are the image's" if method.config.normalize_patches else ""
    title = _title(plan, f"Masked patches filled in by {name}{scale}")
    if method.took_stored_decoder:
        title += " with its decoder"
    figures.image_grid(job.sources, columns, title, out)


def tsne(plan: Plan, out: Path) -> None:
    """The paper's Fig. 3: the same train images of the source domains for every method."""
    jobs, first = _first_jobs(plan), plan.graph.jobs[0].pretrain
    share = max(1, _TSNE_POINTS // len(first.sources))
    shards = (plan.dataset.pretraining_shards(domain)[0] for domain in first.sources)
    shown = Subset(tuple((shard, tuple(range(min(share, len(shard))))) for shard in shards))  # content order is random
    begin_pretrainings(list(jobs.values()), plan.workspace)
    order, points = np.random.default_rng(0).permutation(len(shown)), {}  # so that no domain is drawn on top
    for name, job in jobs.items():
        frozen = FrozenEncoder(job, plan.workspace, make_encoder(job, plan.workspace))
        features = StandardScaler().fit_transform(frozen.features(shown))
        embedding = TSNE(perplexity=min(30, (len(shown) - 1) / 3), init="random", random_state=job.seed)
        points[name] = embedding.fit_transform(features)[order]
    samples = list(shown)
    groupings = {"domain": [samples[i].domain for i in order], "class": [samples[i].label or "(none)" for i in order]}
    figures.scatter_grid(points, groupings, _title(plan, "t-SNE of the source images' standardised features"), out)


def curves(plan: Plan, out: Path) -> None:
    jobs = [(job.pretrain, job.cells[0].planned) for job in plan.graph.jobs if job.pretrain.row.pretrains]
    begin_pretrainings([job for job, _ in jobs], plan.workspace)
    losses: dict[str, dict[str, list[float]]] = {}
    for job, planned in jobs:
        unseen = [domain for domain in plan.dataset.domains if domain not in job.sources]
        line = (f"without {unseen[0]}, " if len(unseen) == 1 else "") + f"seed {job.seed}"
        values = json.loads((make_encoder(job, plan.workspace).folder / LOSSES_FILE).read_text(encoding="utf-8"))
        if values:
            losses.setdefault(name_of(planned), {})[line] = values
    if not losses:
        raise UserError("None of these methods has a pretraining loss to draw.")
    figures.curves(losses, _title(plan, "Pretraining loss"), out)


def progress(plan: Plan, out: Path) -> None:
    """For each amount of labels, each row's mean over the targets at every point of its pretraining."""
    outcome = run_plan(replace(plan, workspace=replace(plan.workspace, results=None)))
    outcome.raise_failures()
    sizes = {cell.planned.cell: len(cell.evaluate.pretrain.images.all) for cell in plan.graph.cells}

    def point(records: Sequence[Record]) -> figures.Point:
        by_seed = [fmean(record.accuracy for record in own) for own in grouped(records, lambda record: record.seed)]
        epochs = fmean(record.pretraining.images_seen / sizes[record.cell_id] for record in records)
        counts = [record.pretraining.tflop for record in records]
        tflop = fmean(math.nan if count is None else count for count in counts)
        return figures.Point(epochs, tflop, Summary.of(by_seed))

    lines: dict[str, dict[str, list[figures.Point]]] = {}
    in_order = sorted(outcome.records, key=lambda record: record.progress)
    for records in grouped(in_order, lambda record: (_scoring(record), _row_of(record), record.progress)):
        rows = lines.setdefault(_scoring(records[0]), {})
        rows.setdefault(_row_of(records[0]), []).append(point(records))
    targets = enumerated(list(dict.fromkeys(record.target for record in outcome.records)))
    seeds = plural(len({record.seed for record in outcome.records}), "seed")
    figures.progress(lines, _title(plan, f"Accuracy along the pretraining: the mean over {targets}, {seeds}"), out)


def _scoring(planned: Planned) -> str:
    return f"{Amount(planned.label_fraction, planned.shots)}, {planned.evaluator}"


def _row_of(planned: Planned) -> str:
    place = [planned.ablation.row, planned.ablation.column] if planned.ablation else []
    return ", ".join(filter(None, [row_name(planned.name or planned.method, planned.variant), *place]))


def confusion(plan: Plan, out: Path) -> None:
    """For each row and target, at the run's first amount of labels, over all seeds."""
    first = plan.planned[0]
    cells = [
        c
        for c in plan.graph.cells
        if (c.planned.label_fraction, c.planned.shots) == (first.label_fraction, first.shots)
    ]
    if (
        len(plan.dataset.classes) > _MAX_CLASSES
        or len({(name_of(c.planned), c.planned.target) for c in cells}) > _MAX_PANELS
    ):
        raise UserError(
            f"A figure has room for {_MAX_PANELS} matrices of {_MAX_CLASSES} classes. "
            "Choose fewer methods or targets, or take `udg-bench predictions`."
        )
    outcome = run_plan(replace(plan, graph=Graph(tuple(cells)), workspace=replace(plan.workspace, results=None)))
    outcome.raise_failures()
    counts: dict[str, dict[str, Any]] = {}
    for record in outcome.records:
        found, own = read_predictions(plan.workspace.cache, record), counts.setdefault(name_of(record), {})
        matrix = confusion_matrix(found.labels, found.predictions, labels=range(len(found.classes)))
        own[record.target] = own.get(record.target, 0) + matrix
    how = " or ".join(dict.fromkeys(record.evaluator for record in outcome.records))
    labels, seeds = Amount(first.label_fraction, first.shots), plural(len({c.planned.seed for c in cells}), "seed")
    title = _title(plan, f"Per cent of each true class, at {labels}, {how}, {seeds}")
    figures.confusion_grid(counts, plan.dataset.classes, title, out)


def tuning(plan: Plan, out: Path) -> None:
    """A row of panels for each method and amount of labels, and a colour for each target."""

    def row_of(planned: Planned) -> str:
        return f"{_row_of(planned)}\n{_scoring(planned)}"

    count = len(set(map(row_of, plan.planned)))
    if count > _MAX_PANELS:
        raise UserError(
            f"A figure has room for {_MAX_PANELS} rows, not {count}. Choose fewer methods or amounts of labels."
        )
    searches: dict[str, dict[str, Tuning]] = {}
    assert isinstance(plan, TunedPlan)
    for planned in (cell.planned for cell in run_searches(plan).graph.cells):
        found = planned.tuning
        if found and found.space:
            searches.setdefault(row_of(planned), {})[planned.target] = found
    some = next(found for own in searches.values() for found in own.values())
    title = _title(plan, f"Each trial's score against each setting: {tuned(some.rule, some.trials)}")
    figures.trials_grid(searches, title, out)


def _winners(plan: TunedPlan, every_target: bool) -> Plan:
    """At the first amount of labels, since each has a winner of its own."""

    def place(planned: Planned) -> object:
        return planned.label_fraction, planned.shots, every_target or planned.target

    wanted = tuple(cell for cell in plan.graph.cells if place(cell.planned) == place(plan.planned[0]))
    return run_searches(replace(plan, graph=Graph(wanted)))


def draw(kind: str, plan: Plan, out: Path) -> None:
    if isinstance(plan, TunedPlan) and kind not in ("stylemix", "tuning"):
        plan = _winners(plan, every_target=kind in ("curves", "confusion"))
    if kind != "progress":
        finished = tuple(cell for cell in plan.graph.cells if cell.planned.progress == 100)
        plan = replace(plan, graph=Graph(finished))
    KINDS[kind](plan, out)


KINDS: dict[str, Callable[[Plan, Path], None]] = {
    "stylemix": stylemix,
    "reconstruction": reconstruction,
    "tsne": tsne,
    "curves": curves,
    "progress": progress,
    "confusion": confusion,
    "tuning": tuning,
}
