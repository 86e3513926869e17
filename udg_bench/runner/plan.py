"""From a `RunSpec` to jobs. It takes no training step and writes no result, and no job reads the spec.

The part of a record that is known before anything runs.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import Facts, Preset, Protocol
from udg_bench.config.resolve import with_protocol
from udg_bench.config.schema import defaults, field_names
from udg_bench.data.catalog import Catalog
from udg_bench.data.dataset import Dataset, Shard
from udg_bench.data.datasets import DATASETS
from udg_bench.engine.device import Device
from udg_bench.errors import UserError
from udg_bench.hashing import plain
from udg_bench.progress import Progress
from udg_bench.protocols.ablation import Point, points
from udg_bench.protocols.cells import Amount, Cell
from udg_bench.protocols.kinds import kind_of, plan_cells, with_sources
from udg_bench.runner import checks as validate
from udg_bench.runner.checks import Leaks, recognise
from udg_bench.runner.evaluate import Evaluate, PlannedCell, Split
from udg_bench.runner.graph import Graph
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.rows import ResolvedMethod, Rows
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.splits import RunImages, file_name, run_images
from udg_bench.runner.workspace import ProcessGroup, Workspace, choose_devices
from udg_bench.store.cache import Cache
from udg_bench.store.records import RECORD_VERSION, Named, Planned, Record, with_defaults
from udg_bench.store.results import Results
from udg_bench.weights.initialization import Initialization


@lru_cache(maxsize=256)
def _counts(split: Split, tests_sources: bool) -> dict[str, Any]:
    # Pretraining sees the scored images of a development protocol by design.
    seen = set() if tests_sources else {s.sha256 for subset in (split.sources.all, split.labelled) for s in subset}
    commonest = max(Counter(sample.label for sample in split.test).values(), default=0)
    return {
        "n_labeled": len(split.labelled),
        "total": len(split.test),
        "n_seen": sum(sample.sha256 in seen for sample in split.test),
        "chance": 100 * commonest / max(1, len(split.test)),
        "labels_sha256": split.labelled.sha256,
        "test_sha256": split.test.sha256,
    }


@dataclass(frozen=True)
class Describer:
    """What all records of a run share."""

    protocol: Protocol
    preset: str
    dataset: Dataset
    protocol_targets: list[str]  # what a full row of their table holds
    name: str | None
    data_name: str | None
    sources_chosen: bool
    label_list: Named | None
    pretrain_data: Named | None

    def name_of(self, row: ResolvedMethod) -> str | None:
        """The user's name is for the row that they asked for."""
        return None if row.is_control else self.name

    def planned(
        self, job: Evaluate, cell: Cell, place: dict[str, Any] | None, n_copies: int, target_seen: bool | None
    ) -> Planned:
        row, init, dataset = job.pretrain.row, job.pretrain.init, self.dataset
        settings = row.stated()
        settings["backbone"] |= {"name": init.spec.name, "init": init.label}  # never a path
        fields = {
            "schema_version": RECORD_VERSION,
            "method": row.name,
            "name": self.name_of(row),
            "code": {"method": job.pretrain.identity, "evaluator": job.identity, "edited": job.is_edited},
            "variant": row.variant,
            "protocol": self.protocol.name,
            "kind": self.protocol.kind,
            "ablation": place,
            "dataset": dataset.name,
            "data_name": self.data_name,
            "synthetic": dataset.synthetic,
            "data_sha256": dataset.sha256,
            "data_departure": dataset.departure,
            "n_skipped": len(dataset.unreadable),
            "n_classes": len(dataset.classes),
            "pretrain_data": self.pretrain_data if row.pretrains else None,
            "preset": self.preset,
            "backbone": init.spec.name,
            "init": init.label,
            "init_sha256": init.weights_sha256,
            "at_own_size": init.at_own_size,
            "pooling": init.pooling,
            "seed": job.pretrain.seed,
            "progress": job.pretrain.progress,
            "sources": list(cell.sources),
            "sources_chosen": self.sources_chosen,
            "target": cell.target,
            "protocol_targets": self.protocol_targets,
            "target_seen": target_seen,
            "n_copies": n_copies,
            "label_fraction": cell.amount.fraction,
            "shots": cell.amount.shots,
            "label_list": self.label_list,
            "evaluator": job.evaluator.name,
            **_counts(job.split, not cell.is_held_out),
            "facts": {name: getattr(row.table, name) for name in field_names(Facts)},
            "settings": settings,
            "method_defaults": plain(defaults(row.cls.Config)),
            "encoder": plain(init.scored_spec),
            "protocol_definition": {**plain(self.protocol), "data": None},  # never a path
            "tuning": None,
        }
        return Planned.model_validate(fields)


@dataclass(frozen=True)
class Plan:
    graph: Graph
    workspace: Workspace
    protocol: Protocol
    dataset: Dataset
    preset: str
    preset_reason: str  # empty if the user chose it
    images: RunImages
    describer: Describer
    evaluator_names: tuple[str, ...]  # of all that are known, whether or not a cell uses them
    planned: list[Planned]  # of every cell, in order
    recorded: Sequence[Record] = ()  # of the cells that `--missing` leaves out of the graph


def open_workspace(spec: RunSpec, progress: Progress, processes: int = 1) -> Workspace:
    device, *others = choose_devices(spec.execution)
    if device.caveat:
        progress.warn(device.caveat)
    cache = Cache(spec.scratch or spec.cache)
    return Workspace(device, cache, progress, ProcessGroup(device, processes), spec.execution, helpers=tuple(others))


def make_plan(spec: RunSpec, workspace: Workspace) -> Plan:
    # 1. The settings of every row. What needs no data is refused first, since a download takes a while.
    protocol = lookup.protocol(spec.protocol)
    validate.check_spec(spec, protocol)
    spec = replace(spec, methods=spec.methods or (str(protocol.method),))
    known = DATASETS[protocol.dataset].domains
    if known:
        _cells(spec, with_sources(protocol, spec.sources, known), known, known, [])
    preset, reason = _preset(spec, protocol, workspace.device)
    presets = with_protocol(lookup.preset_chain(preset), protocol.presets.get(preset))
    rows = Rows(spec, presets, workspace.progress, protocol)
    grid = [(point, *rows.resolve(point.overrides)) for point in points(protocol)]
    every_row = [row for _, _, at_point in grid for row in at_point]
    validate.check_settings(protocol, every_row)
    validate.check_score_at(spec, every_row)

    # 2. The data, the cells of the table, and the images of each cell.
    data = spec.data or protocol.data
    catalog = Catalog(data, Cache(spec.cache), workspace.progress)
    dataset = catalog.load(protocol.dataset, protocol.classes, spec.skip_unreadable, spec.dry_run)
    protocol = with_sources(protocol, spec.sources, dataset.domains)
    cells = _cells(spec, protocol, dataset.domains, dataset.labelled_domains, presets)
    whole_table = plan_cells(protocol, dataset.domains, dataset.labelled_domains)
    images = run_images(spec, dataset, cells, whole_table, workspace)
    shards = _checked_shards(dataset, images, cells, every_row, spec.seeds[0], workspace.progress)

    # 3. A pretraining for each row, seed and choice of sources, and an evaluation for each of its cells.
    describer = Describer(
        protocol=protocol,
        preset=preset,
        dataset=dataset,
        protocol_targets=list(dict.fromkeys(cell.target for cell in whole_table)),
        name=spec.name,
        data_name=file_name(data) if data and not known else None,
        sources_chosen=bool(spec.sources),
        label_list=images.label_list,
        pretrain_data=images.pretrain_data,
    )
    leaks = Leaks(dataset, images.elsewhere, spec.allow_seen_target, workspace)
    planned_cells: list[PlannedCell] = []
    for point, init, at_point in grid:
        init.attach(dataset, shards)
        recognise(init, workspace.cache)
        for row in at_point:
            if not _is_usable(row, init, images, spec, rows, workspace):
                continue
            own_cells = list(dict.fromkeys(replace(c, evaluator=_evaluator(spec, row, init, c)) for c in cells))
            for seed in spec.seeds:
                marks = spec.score_at if row.pretrains else ()
                for progress in (100, *marks):
                    pretrainings = _pretrainings(row, init, images, seed, marks, progress)
                    planned_cells += _planned_cells(pretrainings, own_cells, point, images, describer, leaks)
    graph = Graph(tuple(planned_cells))
    validate.check_use(graph, workspace.progress)

    # 4. Where the records go.
    is_kept = kind_of(protocol.kind).KEEPS_RECORDS and presets[-1].keep_records
    if spec.results or (is_kept and not dataset.synthetic and not spec.scratch):
        workspace = replace(workspace, results=Results(Path(spec.results or "results").expanduser()))
    planned = [cell.planned for cell in graph.cells]
    return Plan(graph, workspace, protocol, dataset, preset, reason, images, describer, rows.evaluator_names, planned)


def _preset(spec: RunSpec, protocol: Protocol, device: Device) -> tuple[str, str]:
    """Its name, and why it was chosen."""
    if spec.preset:
        return spec.preset, ""
    if protocol.preset:
        return protocol.preset, "this protocol's own"
    return ("paper", "the default on CUDA") if device.is_cuda else ("small", "the default without CUDA")


def _cells(
    spec: RunSpec, protocol: Protocol, domains: Sequence[str], labelled: Sequence[str], presets: Sequence[Preset]
) -> list[Cell]:
    amounts = [Amount()] if spec.labels else [Amount(shots=shots) for shots in sorted(spec.shots)]
    cells = plan_cells(protocol, domains, labelled, spec.targets, spec.fractions, spec.evaluator, amounts)
    evaluators = next((preset.evaluators for preset in reversed(presets) if preset.evaluators), ())
    if evaluators and not (spec.evaluator or protocol.evaluator):
        return [replace(cell, evaluator=name) for cell in cells for name in evaluators]
    return cells


def _checked_shards(
    dataset: Dataset,
    images: RunImages,
    cells: Sequence[Cell],
    rows: Sequence[ResolvedMethod],
    seed: int,
    progress: Progress,
) -> list[Shard]:
    """The shards that the cells read, once it is clear that the data can support them."""
    pools = dict.fromkeys(row.settings.labels.split for row in rows)
    splits = [(cell, images.splits[cell.sources].split(cell, seed, pool)) for cell in cells for pool in pools]
    validate.check_data(dataset, splits, progress)
    subsets = (subset for _, s in splits for subset in (s.sources.all, s.labelled, s.test, s.validation))
    return list(dict.fromkeys(shard for subset in subsets for shard, _ in subset.parts if len(shard)))


def _is_usable(
    row: ResolvedMethod, init: Initialization, images: RunImages, spec: RunSpec, rows: Rows, workspace: Workspace
) -> bool:
    """A method that `all` brought in, and that cannot use this data or these settings, is left out."""
    if not row.pretrains or row.name in spec.methods:
        return True
    try:
        for pretraining in dict.fromkeys(_pretrainings(row, init, images, 0).values()):
            validate.check_builds(pretraining, workspace)
    except UserError as error:
        rows.leave_out(row.name, str(error))
        return False
    return True


def _evaluator(spec: RunSpec, row: ResolvedMethod, init: Initialization, cell: Cell) -> str:
    name = row.table.evaluator or cell.evaluator
    if not row.evaluators[name].cls.trains:
        return name
    if row.is_control:
        return "linear"
    if init.has_weights:
        init.check_trainable()
        return name
    if spec.evaluator:
        raise UserError(f"{name} trains the encoder, and a file of features holds none. Choose another --evaluator.")
    return "linear"


def _pretrainings(
    row: ResolvedMethod,
    init: Initialization,
    images: RunImages,
    seed: int,
    marks: tuple[int, ...] = (),
    progress: int = 100,
) -> dict[tuple[str, ...], Pretrain]:
    """A row's pretrainings at one seed, by the sources of the cells that each serves."""
    if images.elsewhere and row.pretrains:
        return dict.fromkeys(images.splits, Pretrain(row, init, images.elsewhere, seed, marks, progress))
    return {
        sources: Pretrain(row, init, splits.images(sources), seed, marks, progress)
        for sources, splits in images.splits.items()
    }


def _planned_cells(
    pretrainings: dict[tuple[str, ...], Pretrain],
    cells: Sequence[Cell],
    point: Point,
    images: RunImages,
    describer: Describer,
    leaks: Leaks,
) -> Iterator[PlannedCell]:
    for cell in cells:
        pretraining, splits = pretrainings[cell.sources], images.splits[cell.sources]
        row, seed = pretraining.row, pretraining.seed
        split = splits.split(cell, seed, row.settings.labels.split)
        title = f"{describer.name_of(row) or row.name} for {cell.target} at {cell.amount}, seed {seed}"
        if pretraining.progress < 100:
            title += f", after {pretraining.progress}% of its pretraining"
        evaluator = row.evaluators[cell.evaluator]
        redrawn = () if evaluator.cls.trains else splits.redrawn(cell, seed, row.settings.labels)
        evaluate = Evaluate(pretraining, evaluator, split, title, redrawn)
        target_seen = leaks.target_seen(pretraining, cell)
        planned = describer.planned(evaluate, cell, point.place, len(splits.copies), target_seen)
        yield PlannedCell(cell, planned, evaluate, splits.paths(split.test))


def without_recorded(plan: Plan) -> Plan:
    """`--missing`: the plan of the cells that have no record yet."""
    results = plan.workspace.results
    if results is None:
        raise UserError("--missing looks for records in --results, and this run keeps none unless that is given.")
    problems: dict[Path, str] = {}
    records = sorted(with_defaults(results.read(problems), plan.planned), key=lambda record: record.created)
    newest = {(record.task, record.cell, record.seed): record for record in records}
    for problem in problems.values():
        plan.workspace.progress.warn(problem)
    found = {cell: newest.get((cell.planned.task, cell.planned.cell, cell.planned.seed)) for cell in plan.graph.cells}
    left = Graph(tuple(cell for cell, record in found.items() if not record))
    return replace(plan, graph=left, recorded=[record for record in found.values() if record])
