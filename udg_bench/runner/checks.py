"""Refusing, before any training, what cannot run or would come out differently as asked; and warning of the rest.

Whether an encoder has seen a target: through its initial weights, or through `--pretrain-data`.

A protocol's own sources cannot hold the target, since `data.separation` takes its copies out of them.
"""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from udg_bench.config.plugins import located
from udg_bench.config.recipes import Protocol
from udg_bench.data.copies import find_copies
from udg_bench.data.dataset import Dataset, Shard
from udg_bench.data.names import is_slip
from udg_bench.engine.device import Device
from udg_bench.errors import UnsoundError, UserError
from udg_bench.nn.encoder import saved_seen
from udg_bench.progress import Progress
from udg_bench.protocols.cells import Amount, Cell
from udg_bench.protocols.kinds import kind_of
from udg_bench.runner.evaluate import Split
from udg_bench.runner.graph import Graph
from udg_bench.runner.pretrain import ENCODER_FILE, Images, Pretrain
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import build_method, scored_encoder, uses_shared_loop
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Cache
from udg_bench.store.records import Planned
from udg_bench.weights.initialization import Initialization
from udg_bench.weights.seen import UNKNOWN, Seen


def recognise(init: Initialization, cache: Cache) -> None:
    """Weights that were pretrained here and saved again by another program are still known to the cache."""
    if init.seen != UNKNOWN:
        return
    for folder, info in cache.survey("encoders"):
        if info["steps"] and info["encoder_sha256"] == init.weights_sha256 and cache.open(folder):
            init.seen = Seen.parse(saved_seen(folder / ENCODER_FILE))


class Leaks:
    """`elsewhere` holds the images of `--pretrain-data`."""

    def __init__(self, dataset: Dataset, elsewhere: Images | None, allowed: bool, workspace: Workspace) -> None:
        self._dataset = dataset
        self._elsewhere = elsewhere
        self._allowed = allowed
        self._workspace = workspace
        self._in_weights = functools.cache(self._find_in_weights)
        self._in_data = functools.cache(self._find_in_data)

    def target_seen(self, job: Pretrain, cell: Cell) -> bool | None:
        """For the record. None if it is unknown, or if the target is a source by design and nothing leaks."""
        if not cell.is_held_out:
            return None
        is_unseen_domain = cell.target not in cell.sources
        shards = (self._dataset.shard(cell.target, split) for split in cell.test_splits)
        scored = tuple(shard for shard in shards if len(shard))
        leak = self._in_weights(job.init, scored, is_unseen_domain)
        if not leak and job.images is self._elsewhere:
            leak = self._in_data(job.images, scored, is_unseen_domain)
        if leak and not self._allowed:
            raise UserError(
                f"{leak}, so its score on {cell.target} would not be one on unseen images. Choose other --targets; or, "
                "to score it all the same in a row that is marked, add --allow-seen-target"
            )
        if leak:
            return True
        return False if is_unseen_domain and job.init.seen.complete else None

    def _find_in_weights(self, init: Initialization, scored: tuple[Shard, ...], by_name: bool) -> str:
        target = scored[0].domain
        domain = init.seen.domain_like(target)
        if by_name and domain:
            return f"The encoder {init.label} was pretrained on a domain named {domain}"
        if self._dataset.is_outline:
            return ""
        if init.seen.has_images_of(scored, self._workspace.cache, self._workspace.progress):
            return f"The encoder {init.label} was pretrained on scored images of {target}, or on copies of them"
        return ""

    def _find_in_data(self, images: Images, scored: tuple[Shard, ...], by_name: bool) -> str:
        opening = "The encoder would be pretrained on --pretrain-data, which has"
        for domain in images.shards:
            if by_name and is_slip(domain, scored[0].domain):
                return f"{opening} a domain named {domain}"
        if self._dataset.is_outline:
            return ""
        copies = find_copies(images.every_shard, scored, self._workspace.cache, self._workspace.progress)
        for copy, original in copies.items():
            return f"{opening} copies of scored images ({len(copies):,}, such as {copy.path} of {original.path})"
        return ""


def check_spec(spec: RunSpec, protocol: Protocol) -> None:
    if not (spec.methods or protocol.method):
        raise UserError("Give --method; `udg-bench list methods` shows the choices.")
    if spec.results and not kind_of(protocol.kind).KEEPS_RECORDS:
        raise UserError(f"The scores of {protocol.name} are only for choosing settings, so it takes no --results.")


def check_settings(protocol: Protocol, rows: Sequence[ResolvedMethod]) -> None:
    if not kind_of(protocol.kind).IS_TARGET_UNSEEN and any(row.settings.labels.split == "val" for row in rows):
        raise UserError(f"labels.split=val is for cross-domain protocols; {protocol.name} must not fit on that split.")
    edited = [file for row in rows for part in (row, *row.evaluators.values()) for file in part.code.stale]
    if edited:
        raise UserError(f"{edited[0]} was edited after Python loaded it, so the old code would run. Restart Python.")


def check_score_at(spec: RunSpec, rows: Sequence[ResolvedMethod]) -> None:
    if not spec.score_at:
        return
    if not any(row.pretrains for row in rows):
        raise UserError("--score-at scores a pretraining along its way, and this run has none.")
    for row in rows:
        if row.pretrains and not uses_shared_loop(row.cls):
            raise UserError(f"--score-at cannot follow {row.name}, which has a training loop of its own.")


def check_builds(job: Pretrain, workspace: Workspace) -> None:
    run = replace(job.training(workspace), device=Device.choose("cpu"))  # a cluster's login node has no GPU
    try:
        scored_encoder(build_method(job.row, job.init.encoder(0), run), job.init.spec)
    except UnsoundError as error:
        raise UserError(f"{job.row.title}: {error}.") from None
    except UserError as error:
        raise UserError(f"{job.row.title}: {error}") from None
    except Exception as error:
        raise UserError(f"{job.row.title} cannot be built: {located(error)}.") from error


def check_data(dataset: Dataset, splits: Sequence[tuple[Cell, Split]], progress: Progress) -> None:
    warnings = []
    if dataset.departure:
        warnings.append(f"This copy of {dataset.name} is not the official one: {dataset.departure}.")
    warnings += [f"{domain} has no images of {_some(labels)}." for domain, labels in dataset.gaps().items()]
    for cell, split in splits:
        empty = [domain for domain, shards in split.sources.shards.items() if not shards]
        if empty:
            raise UserError(f"The source domain {empty[0]} has no readable train images.")
        taught, tested = ({sample.label for sample in subset} for subset in (split.labelled, split.test))
        if not tested:
            raise UserError(f"{cell.target} has no images to score: a class needs two to hold one out.")
        if len(taught) < 2:
            raise UserError(f"Scoring {cell.target} needs labels of two classes or more, and there are {len(taught)}.")
        if tested - taught:
            raise _untaught(cell, tested - taught, taught)
        counts = Counter(f"{sample.domain}/{sample.label}" for sample in split.labelled if cell.amount.shots)
        short = [name for name, count in counts.items() if count < (cell.amount.shots or 0)]
        if short:
            warnings.append(
                f"There are too few images for {cell.amount} in {_some(short)}; all of theirs are labelled."
            )
    for warning in dict.fromkeys(warnings):
        progress.warn(warning)


def _untaught(cell: Cell, classes: Collection[str], taught: Collection[str]) -> UserError:
    is_listed = cell.amount == Amount()
    remedy = "Add an image of each to --labels" if is_listed else "Give a class one name in every domain"
    return UserError(
        f"{cell.target} has images of {_some(classes)}, which no label of {', '.join(cell.labelled)} teaches, so they "
        f"could only count as errors. The labels are of {_some(taught)}. {remedy}, or list the classes to score as "
        "`classes` in a protocol file."
    )


def check_use(graph: Graph, progress: Progress) -> None:
    for cell in graph.cells:
        job = cell.evaluate.pretrain
        if job.row.table.uses_domains and len(job.sources) < 2:
            cause = "--pretrain-data has" if cell.planned.pretrain_data else f"{cell.planned.target} leaves"
            raise UserError(f"{job.row.name} needs at least two source domains; {cause} {len(job.sources)}.")
    check_selections(graph)
    for warning in dict.fromkeys(_cautions(graph)):
        progress.warn(warning)


def check_selections(graph: Graph) -> None:
    for cell in graph.cells:
        if cell.evaluate.needs_validation:
            _check_selection(cell.planned, cell.evaluate.split)


def _check_selection(planned: Planned, split: Split) -> None:
    setting = f"{planned.evaluator}.select=source-val"
    if not kind_of(planned.kind).IS_TARGET_UNSEEN:
        raise UserError(f"{setting} is for cross-domain protocols, in which the scored images are no source's.")
    if planned.label_fraction != 1:
        raise UserError(f"{setting} would use labels beyond the cell's own amount. Give --fractions 100.")
    if not split.validation:
        raise UserError(f"{setting} needs the sources' validation images, and this run leaves it none.")


def _cautions(graph: Graph) -> Iterator[str]:
    used = {cell.planned.evaluator for cell in graph.cells}
    for cell in graph.cells:
        row = cell.evaluate.pretrain.row
        for key in (key for key in row.overridden if key.partition(".")[0] in row.evaluators.keys() - used):
            yield f"{key} changes no score, since this run does not use that evaluator. See --evaluator."


def _some(labels: Collection[str]) -> str:
    return ", ".join(sorted(labels)[:8]) + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")
