"""Expanding a request into jobs. Everything that can be refused is refused here, before any training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from udg_bench import registry
from udg_bench.data.catalog import load_dataset
from udg_bench.engine.device import Device
from udg_bench.errors import UserError, unknown
from udg_bench.progress import Progress
from udg_bench.protocols.cells import Cell, plan_cells
from udg_bench.recipes import Preset, Protocol
from udg_bench.runner.pretraining import Pretraining
from udg_bench.runner.recording import Entry
from udg_bench.runner.request import Request
from udg_bench.runner.resolve import Row, method_class, qualified, resolve_backbone, resolve_row
from udg_bench.runner.scoring import Scoring
from udg_bench.runner.start import Start
from udg_bench.runner.workspace import Workspace
from udg_bench.settings import Evaluator
from udg_bench.store.cache import Cache
from udg_bench.store.records import Record, Results


@dataclass
class Plan:
    space: Workspace
    protocol: Protocol
    preset: Preset
    preset_reason: str  # empty if the user chose it
    entries: list[Entry]
    results: Results | None
    recorded: list[Record] = field(default_factory=list)  # the cells that `--missing` skips

    def by_pretraining(self) -> Iterator[tuple[Pretraining, list[Entry]]]:
        groups: dict[Pretraining, list[Entry]] = {}
        for entry in self.entries:
            groups.setdefault(entry.pretraining, []).append(entry)
        return iter(groups.items())


def default_preset(protocol: Protocol, device: Device) -> tuple[str, str]:
    if protocol.preset:
        return protocol.preset, "this protocol's own"
    return ("paper", "the default on CUDA") if device.is_cuda else ("cpu", "the default without CUDA")


def make_plan(request: Request, progress: Progress) -> Plan:
    protocol = registry.lookup("protocol", request.protocol, registry.protocols())
    if request.evaluator not in (None, *get_args(Evaluator)):
        raise unknown("evaluator", str(request.evaluator), get_args(Evaluator))
    cells = plan_cells(protocol, request.targets, request.percents, request.evaluator)
    device = Device.choose(request.device)
    preset_name, reason = (request.preset, "") if request.preset else default_preset(protocol, device)
    presets = registry.preset_chain(preset_name)
    start, rows = resolve_rows(request, presets, progress)
    if rows[0].settings.labels.split == "val" and protocol.kind != "cross-domain":
        raise UserError(f"labels.split=val is for cross-domain protocols; {protocol.name} must not fit on that split.")
    cache = Cache(request.cache)
    dataset = load_dataset(protocol.dataset, request.data, cache, progress, download=not request.dry_run)
    if dataset.departure:
        progress.warn(f"This copy of {dataset.name} is not the official one: {dataset.departure}.")
    space = Workspace(dataset, start, device, cache, progress, request.accept_old_code)
    entries = [
        e for row in rows for seed in request.seeds for e in _entries(space, protocol, preset_name, row, cells, seed)
    ]
    kept = presets[-1].keep_records and not dataset.synthetic
    results = Results(Path(request.results or "results").expanduser()) if request.results or kept else None
    plan = Plan(space, protocol, presets[-1], reason, entries, results)
    if request.missing:
        _skip_recorded(plan)
    return plan


def resolve_rows(request: Request, presets: Sequence[Preset], progress: Progress) -> tuple[Start, list[Row]]:
    recipes = registry.Methods(request.plugins).choose(request.methods, progress.warn)
    classes = {}
    for recipe in recipes:
        try:
            classes[recipe.name] = method_class(recipe)
        except UserError as error:
            if recipe.name in request.methods:
                raise
            progress.warn(f"Skipped {recipe.name}. {error}")
    overrides = _with_flags(qualified(request.overrides, classes.values()), request)
    backbone = resolve_backbone(presets, overrides)
    start = Start(backbone, named="backbone.name" in overrides)
    rows = []
    for recipe in (recipe for recipe in recipes if recipe.name in classes):
        if recipe.table.needs_vit and start.family != "vit":
            problem = f"{recipe.name} needs a ViT, and {start.spec.name} is a ResNet."
            if recipe.name in request.methods:
                raise UserError(f"{problem} Choose a ViT with --backbone, such as vit_tiny_patch16_224.")
            progress.warn(f"{problem} It is left out.")
            continue
        rows.append(resolve_row(recipe, classes[recipe.name], presets, start.family, overrides))
        if request.evaluator and recipe.table.evaluator not in (None, request.evaluator):
            progress.warn(f"{recipe.name} is defined by its evaluator, {recipe.table.evaluator}, and keeps it.")
    applied = {key for row in rows for key in row.variant} | {"backbone.name", "backbone.init"}
    if idle := sorted(set(overrides) - applied):
        raise UserError(f"{idle[0]} has no effect on {', '.join(row.recipe.name for row in rows)}.")
    return start, rows


def _with_flags(overrides: dict[str, Any], request: Request) -> dict[str, Any]:
    for key, flag, value in (
        ("backbone.name", "--backbone", request.backbone),
        ("backbone.init", "--init", request.init),
    ):
        if value is not None and overrides.setdefault(key, value) != value:
            raise UserError(f"{flag} and --set {key} disagree.")
    return overrides


def _entries(
    space: Workspace, protocol: Protocol, preset: str, row: Row, cells: list[Cell], seed: int
) -> Iterator[Entry]:
    pretrainings = {cell.sources: Pretraining(space, row, cell.sources, seed) for cell in cells}
    for cell in cells:
        cell = replace(cell, evaluator=row.recipe.table.evaluator or cell.evaluator)
        yield Entry(protocol.name, preset, pretrainings[cell.sources], Scoring(space, row.settings, cell, seed))


def _skip_recorded(plan: Plan) -> None:
    if plan.results is None:
        raise UserError("--missing looks for records in --results, and this run keeps none unless that is given.")
    problems: list[str] = []
    records = sorted(plan.results.read(problems), key=lambda record: str(record["created"]))
    newest = {(record["cell_id"], record["seed"]): record for record in records}
    for problem in problems:
        plan.space.progress.warn(problem)
    found = [newest.get((entry.cell_id, entry.scoring.seed)) for entry in plan.entries]
    plan.recorded = [record for record in found if record]
    plan.entries = [entry for entry, record in zip(plan.entries, found, strict=True) if not record]
