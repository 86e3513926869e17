"""Turn a `RunSpec` into a graph of jobs. Planning trains nothing and writes no result, and no job reads the spec."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import Facts, Preset, Protocol
from udg_bench.config.resolve import with_protocol
from udg_bench.config.schema import defaults, field_names
from udg_bench.config.settings import COLUMN_KEYS
from udg_bench.data.catalog import Catalog
from udg_bench.data.dataset import Dataset, Shard
from udg_bench.data.datasets import DATASETS
from udg_bench.engine.device import Device
from udg_bench.errors import UserError
from udg_bench.hashing import plain
from udg_bench.progress import Progress
from udg_bench.protocols.ablation import points
from udg_bench.protocols.kinds import Cell, LabelBudget, kind_of, plan_cells, with_sources
from udg_bench.report.commands import weights_file
from udg_bench.runner import checks
from udg_bench.runner.evaluate import Evaluate, PlannedCell, Split
from udg_bench.runner.graph import Graph
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.rows import CONTROL, ResolvedMethod, Rows
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.splits import RunImages, file_name, run_images
from udg_bench.runner.workspace import ProcessGroup, Workspace, choose_devices
from udg_bench.store.cache import Cache
from udg_bench.store.records import RECORD_VERSION, Planned, Record, with_defaults
from udg_bench.store.results import Results
from udg_bench.weights.initialization import Initialization


@dataclass(frozen=True)
class Plan:
    graph: Graph
    workspace: Workspace
    protocol: Protocol
    dataset: Dataset
    preset: str
    preset_reason: str  # empty if the user chose the preset
    planner: "CellPlanner"
    evaluator_names: tuple[str, ...]  # of all available evaluators, used or not
    planned: list[Planned]  # one for every cell, in table order
    recorded: Sequence[Record] = ()  # the records of the cells that `--missing` skips

    @property
    def title(self) -> str:
        methods = ", ".join(dict.fromkeys(planned.name or planned.method for planned in self.planned))
        return f"{methods} on {self.protocol.name} at {self.preset}"


def open_workspace(spec: RunSpec, progress: Progress, processes: int = 1) -> Workspace:
    device, *others = choose_devices(spec.execution)
    if device.caveat:
        progress.warn(device.caveat)
    cache = Cache(spec.scratch or spec.cache)
    return Workspace(device, cache, progress, ProcessGroup(device, processes), spec.execution, workers=tuple(others))


def make_plan(spec: RunSpec, workspace: Workspace) -> Plan:
    # 1. Resolve the rows. Mistakes that show without the data are reported first, since a download takes a while.
    protocol, progress = lookup.protocol(spec.protocol), workspace.progress
    spec = replace(spec, methods=spec.methods or _default_methods(spec, protocol))
    domains = DATASETS[protocol.dataset].domains
    if domains:
        _cells(spec, with_sources(protocol, spec.sources, domains), domains, domains, [])
    preset, reason = _choose_preset(spec, protocol, workspace.device)
    is_retired = spec.verbatim and preset not in lookup.presets()  # an old record's preset may no longer exist
    chain = [Preset(name=preset)] if is_retired else lookup.preset_chain(preset)
    presets = with_protocol(chain, protocol.presets.get(preset))
    rows = Rows(spec, presets, progress, protocol)
    grid = [rows.resolve(point, init) for init in spec.init or [""] for point in points(protocol)]
    all_rows = [row for _, init_rows in grid for row in init_rows]
    checks.check_request(spec, protocol, all_rows, progress)

    # 2. Load the dataset, and choose the cells of the table and their images.
    data = spec.data or protocol.data
    catalog = Catalog(data, Cache(spec.cache), progress, unlabeled=spec.unlabeled, literal_names=spec.literal_names)
    dataset = catalog.load(protocol.dataset, protocol.classes, spec.skip_unreadable, spec.dry_run)
    protocol = with_sources(protocol, spec.sources, dataset.domains)
    cells = _cells(spec, protocol, dataset.domains, dataset.labeled_domains, presets)
    whole_table = plan_cells(protocol, dataset.domains, dataset.labeled_domains)
    images = run_images(spec, dataset, cells, whole_table, workspace)
    shards = _checked_shards(dataset, images, cells, all_rows, spec.seeds[0], progress)

    # 3. Plan a pretraining for each row, seed and set of sources, and an evaluation for each of its cells.
    targets = list(dict.fromkeys(cell.target for cell in whole_table))
    leaks = checks.LeakFinder(dataset, images.elsewhere, spec.allow_seen_target, workspace)
    planner = CellPlanner(spec, protocol, preset, dataset, targets, images, leaks)
    unique: dict[tuple[str, int], PlannedCell] = {}  # the points of an ablation may share their control
    for init, init_rows in grid:
        init.attach(dataset, shards)
        checks.recall_seen_images(init, workspace.cache)
        for row in init_rows:
            try:
                if row.pretrains and row.name not in spec.methods:  # it came from `all`
                    checks.check_builds([planner.pretraining(row, init, cell) for cell in cells], workspace)
            except UserError as error:
                rows.leave_out(row.name, str(error))
                continue
            for cell in planner.cells(row, init, cells):
                unique.setdefault((cell.planned.cell, cell.planned.seed), cell)
    graph = Graph(tuple(unique.values()))
    with images.explain_copies():
        checks.check_graph(graph, progress)

    # 4. Decide where the records go.
    keeps_records = kind_of(protocol.kind).keeps_records and presets[-1].keep_records
    if spec.results or (keeps_records and not dataset.synthetic and not spec.scratch):
        workspace = replace(workspace, results=Results(Path(spec.results or "results").expanduser()))
    planned = [cell.planned for cell in graph.cells]
    return Plan(graph, workspace, protocol, dataset, preset, reason, planner, rows.evaluator_names, planned)


def without_recorded(plan: Plan) -> Plan:
    """Drop the cells that already have a record, for `--missing`."""
    results = plan.workspace.results
    if results is None:
        raise UserError("--missing looks for records in --results, and this run keeps none unless that is given.")
    problems: dict[Path, str] = {}
    records = sorted(with_defaults(results.read(problems), plan.planned), key=lambda record: record.created)
    newest = {(record.task, record.cell, record.seed): record for record in records}
    for problem in problems.values():
        plan.workspace.progress.warn(problem)
    found = {cell: newest.get((cell.planned.task, cell.planned.cell, cell.planned.seed)) for cell in plan.graph.cells}
    remaining = Graph(tuple(cell for cell, record in found.items() if not record))
    return replace(plan, graph=remaining, recorded=[record for record in found.values() if record])


def _default_methods(spec: RunSpec, protocol: Protocol) -> tuple[str, ...]:
    if not protocol.method and len(spec.init) < 2:
        raise UserError("Give --method; `udg-bench list methods` shows the choices.")
    return (protocol.method or CONTROL,)


def _choose_preset(spec: RunSpec, protocol: Protocol, device: Device) -> tuple[str, str]:
    """Return the preset's name, and the reason for it if the user named none."""
    if spec.preset:
        return spec.preset, ""
    if protocol.preset:
        return protocol.preset, "this protocol's own"
    return ("paper", "the default on CUDA") if device.is_cuda else ("small", "the default without CUDA")


def _cells(
    spec: RunSpec, protocol: Protocol, domains: Sequence[str], labeled: Sequence[str], presets: Sequence[Preset]
) -> list[Cell]:
    amounts = [LabelBudget()] if spec.labels else [LabelBudget(shots=shots) for shots in sorted(spec.shots)]
    cells = plan_cells(protocol, domains, labeled, spec.targets, spec.fractions, amounts=amounts)
    from_preset = next((preset.evaluators for preset in reversed(presets) if preset.evaluators), ())
    evaluators = spec.evaluator or (() if protocol.evaluator else from_preset)
    return [replace(cell, evaluator=name) for cell in cells for name in evaluators or [cell.evaluator]]


def _checked_shards(
    dataset: Dataset,
    images: RunImages,
    cells: Sequence[Cell],
    rows: Sequence[ResolvedMethod],
    seed: int,
    progress: Progress,
) -> list[Shard]:
    """Check that the data supports the cells, and return the shards that they read."""
    pools = dict.fromkeys(row.settings.labels.split for row in rows)
    splits = [(cell, images.splits[cell.sources].split(cell, seed, pool)) for cell in cells for pool in pools]
    with images.explain_copies():
        checks.check_data(dataset, splits, progress)
    subsets = (subset for _, s in splits for subset in (s.sources.all, s.labeled, s.test, s.validation))
    return list(dict.fromkeys(shard for subset in subsets for shard, _ in subset.parts if len(shard)))


@dataclass(frozen=True)
class CellPlanner:
    """Builds the jobs of a row's cells, and the part of each record that is known before the run."""

    spec: RunSpec
    protocol: Protocol
    preset: str
    dataset: Dataset
    protocol_targets: list[str]  # the columns of a complete row
    images: RunImages
    leaks: checks.LeakFinder

    def pretraining(self, row: ResolvedMethod, init: Initialization, cell: Cell) -> Pretrain:
        """Return the pretraining of a cell at seed 0."""
        images = self.images.splits[cell.sources].images(cell.sources)
        return Pretrain(row, init, (row.pretrains and self.images.elsewhere) or images, 0)

    def cells(self, row: ResolvedMethod, init: Initialization, cells: Sequence[Cell]) -> Iterator[PlannedCell]:
        marks = self.spec.score_at if row.pretrains else ()
        shared = cache(Pretrain)  # cells with the same pretraining images share one job
        for seed in self.spec.seeds:
            for progress in (100, *marks):
                for cell in cells:
                    pretraining = shared(row, init, self.pretraining(row, init, cell).images, seed, marks, progress)
                    yield self._cell(pretraining, replace(cell, evaluator=self._evaluator(row, init, cell)))

    def title(self, row: ResolvedMethod) -> str:
        return (self._name(row) or row.name) + row.title.removeprefix(row.name)

    def _name(self, row: ResolvedMethod) -> str | None:
        return None if row.is_control else self.spec.name

    def _evaluator(self, row: ResolvedMethod, init: Initialization, cell: Cell) -> str:
        name = row.table.evaluator or cell.evaluator
        if not row.evaluators[name].cls.trains:
            return name
        if row.is_control and not self.protocol.ablation:
            return "linear"
        if init.has_weights:
            init.check_trainable()
            return name
        if self.spec.evaluator:
            raise UserError(
                f"{name} trains the encoder, and a file of features holds none. Choose another --evaluator."
            )
        return "linear"

    def _cell(self, pretraining: Pretrain, cell: Cell) -> PlannedCell:
        row, seed, splits = pretraining.row, pretraining.seed, self.images.splits[cell.sources]
        split = splits.split(cell, seed, row.settings.labels.split)
        title = f"{self.title(row)} for {cell.target} at {cell.amount}, seed {seed}"
        if pretraining.progress < 100:
            title += f", after {pretraining.progress}% of its pretraining"
        evaluator = row.evaluators[cell.evaluator]
        redrawn = () if evaluator.cls.trains else splits.redrawn(cell, seed, row.settings.labels)
        job = Evaluate(pretraining, evaluator, split, title, redrawn)
        target_seen = True if splits.keeps_copies else self.leaks.target_seen(pretraining, cell)
        return PlannedCell(
            cell, self.planned(job, cell, len(splits.copies), target_seen), job, splits.paths(split.test)
        )

    def planned(self, job: Evaluate, cell: Cell, n_copies: int, target_seen: bool | None) -> Planned:
        """Describe an evaluation for its record, which never holds a path."""
        row, init, dataset = job.pretrain.row, job.pretrain.init, self.dataset
        data = self.spec.data or self.protocol.data
        settings = row.stated()
        settings["backbone"] |= {"name": init.spec.name, "init": init.label}
        fields = {
            "schema_version": RECORD_VERSION,
            "method": row.name,
            "name": self._name(row),
            "code": {"method": job.pretrain.identity, "evaluator": job.identity, "edited": job.is_edited},
            "variant": row.variant,
            "protocol": self.protocol.name,
            "kind": self.protocol.kind,
            "ablation": row.place,
            "dataset": dataset.name,
            "data_name": file_name(data) if data and not DATASETS[self.protocol.dataset].domains else None,
            "synthetic": dataset.synthetic,
            "data_sha256": dataset.sha256,
            "data_departure": dataset.departure,
            "n_skipped": len(dataset.unreadable),
            "n_classes": len(dataset.classes),
            "pretrain_data": self.images.pretrain_data if row.pretrains else None,
            "preset": self.preset,
            "backbone": init.spec.name,
            "n_parameters": init.n_weights if init.has_weights else None,
            "init": init.label,
            "init_sha256": init.weights_sha256,
            "at_own_size": init.at_own_size,
            "pooling": init.pooling,
            "seed": job.pretrain.seed,
            "progress": job.pretrain.progress,
            "sources": list(cell.sources),
            "sources_chosen": bool(self.spec.sources),
            "target": cell.target,
            "protocol_targets": self.protocol_targets,
            "target_seen": target_seen,
            "n_copies": n_copies,
            "label_fraction": cell.amount.fraction,
            "shots": cell.amount.shots,
            "label_list": self.images.label_list,
            "evaluator": job.evaluator.name,
            **_split_fields(job.split, cell.is_held_out),
            "facts": {name: getattr(row.table, name) for name in field_names(Facts)} | {"version": row.version},
            "settings": settings,
            "method_defaults": plain(defaults(row.cls.Config)),
            "encoder": plain(init.scored_spec),
            "protocol_definition": {**plain(self.protocol), "data": None},
            "tuning": None,
            "options": self._options(row, init),
        }
        return Planned.model_validate(fields)

    def _options(self, row: ResolvedMethod, init: Initialization) -> dict[str, Any]:
        """Return the user's options that affect the row and that no other field of its record gives, by flag."""
        spec, requested = self.spec, row.requested
        options = {
            "backbone": requested.get("backbone.name"),
            "init": "backbone.init" in requested and (weights_file(init.label) or requested["backbone.init"]),
            "set": {
                key: plain(value)
                for key, value in requested.items()
                if key not in COLUMN_KEYS and (key in row.overridden or key.startswith("backbone."))
            },
            "labels": [file_name(path) for path in spec.labels],
            "unlabeled": list(spec.unlabeled),
            "literal-names": spec.literal_names,
            "skip-unreadable": spec.skip_unreadable,
            "allow-seen-target": spec.allow_seen_target,
        }
        return {flag: value for flag, value in options.items() if value}


@lru_cache(maxsize=256)
def _split_fields(split: Split, is_held_out: bool) -> dict[str, Any]:
    # A development protocol pretrains on its test images by design, so they are not counted as seen.
    seen = {s.sha256 for subset in (split.sources.all, split.labeled) for s in subset} if is_held_out else set()
    majority = max(Counter(sample.label for sample in split.test).values(), default=0)
    return {
        "n_labeled": len(split.labeled),
        "total": len(split.test),
        "n_seen": sum(sample.sha256 in seen for sample in split.test),
        "chance": 100 * majority / max(1, len(split.test)),
        "labels_sha256": split.labeled.sha256,
        "test_sha256": split.test.sha256,
    }
