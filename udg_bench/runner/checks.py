"""Checks that run before any training: of the request, the data, the jobs, and leaks of the target."""

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from udg_bench.config.plugins import located
from udg_bench.config.recipes import Protocol
from udg_bench.data.copies import find_copies
from udg_bench.data.dataset import Dataset, Shard
from udg_bench.engine.device import CPU
from udg_bench.errors import InvalidWeightsError, UserError
from udg_bench.nn.encoder import saved_seen
from udg_bench.progress import Progress, join_names
from udg_bench.protocols.kinds import Cell, LabelBudget, kind_of
from udg_bench.runner.cost import MemoryStrategy, TooLargeError
from udg_bench.runner.evaluate import Split
from udg_bench.runner.graph import Graph
from udg_bench.runner.pretrain import ENCODER_FILE, Images, Pretrain
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.trial import Equivalence, build_method, scored_encoder, uses_shared_loop
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Cache
from udg_bench.weights.initialization import Initialization
from udg_bench.weights.seen import UNKNOWN, Seen


def check_request(spec: RunSpec, protocol: Protocol, rows: Sequence[ResolvedMethod], progress: Progress) -> None:
    """Check what needs no data."""
    kind, warnings = kind_of(protocol.kind), []
    if spec.results and not kind.keeps_records:
        raise UserError(f"The scores of {protocol.name} are only for choosing settings, so it takes no --results.")
    if spec.score_at and not any(row.pretrains for row in rows):
        raise UserError("--score-at scores a pretraining while it runs, and this run has none.")
    for row in rows:
        if row.settings.labels.split == "val" and not kind.is_target_unseen:
            raise UserError(
                f"labels.split=val is for cross-domain protocols; {protocol.name} must not fit on that split."
            )
        if spec.score_at and row.pretrains and not uses_shared_loop(row.cls):
            raise UserError(f"--score-at cannot follow {row.name}, which has its own training loop.")
        if row.table.evaluator and set(spec.evaluator) - {row.table.evaluator}:
            warnings.append(f"{row.name} is defined by its evaluator, {row.table.evaluator}, and keeps it.")
    for code, name in {part.code: part.name for row in rows for part in (row, *row.evaluators.values())}.items():
        code.check_unpatched()
        if not code.is_known:
            warnings.append(
                f"No file shows the code that {name} runs, so nothing is reused and its rows are new. "
                "To cache it, put it in a file and pass that as a plugin."
            )
    for warning in dict.fromkeys(warnings):
        progress.warn(warning)


def check_data(dataset: Dataset, splits: Sequence[tuple[Cell, Split]], progress: Progress) -> None:
    """Check that every cell has images to pretrain on, labels to learn from and images to score."""
    warnings = []
    if dataset.departure:
        warnings.append(f"This copy of {dataset.name} is not the official one: {dataset.departure}.")
    warnings += [f"{domain} has no images of {_abridged(labels)}." for domain, labels in dataset.gaps().items()]
    for cell, split in splits:
        for domain, shards in split.sources.shards.items():
            if not shards:
                raise UserError(f"The source domain {domain} has no readable train images.")
        train, test = ({sample.label for sample in subset} for subset in (split.labeled, split.test))
        if not test:
            raise UserError(f"{cell.target} has no images to score: a class needs two to hold one out.")
        if len(train) < 2:
            raise UserError(f"Scoring {cell.target} needs labels of two classes or more, and there are {len(train)}.")
        if test - train:
            fix = (
                "Add an image of each to --labels"
                if cell.amount == LabelBudget()
                else "Give a class one name in every domain"
            )
            raise UserError(
                f"{cell.target} has images of {_abridged(test - train)}, which no label of {', '.join(cell.labeled)} "
                f"teaches, so they could only count as errors. The labels are of {_abridged(train)}. {fix}, or list "
                "the classes to score as `classes` in a protocol file."
            )
        counts = Counter(f"{sample.domain}/{sample.label}" for sample in split.labeled if cell.amount.shots)
        short = [name for name, count in counts.items() if count < (cell.amount.shots or 0)]
        if short:
            warnings.append(f"There are too few images for {cell.amount} in {_abridged(short)}; all are labeled.")
    for warning in dict.fromkeys(warnings):
        progress.warn(warning)


def _abridged(names: Collection[str]) -> str:
    return join_names(sorted(names), 9)


def check_builds(jobs: Sequence[Pretrain], workspace: Workspace) -> None:
    """Check that each method can be built for each set of sources, and that its encoder can be scored."""
    scorable = set()
    for job in {(job.row, job.images): job for job in jobs}.values():
        training = replace(job.training(workspace), device=CPU)  # a cluster's login node has no GPU
        try:
            method = build_method(job.row, job.init.encoder(0), training)
            if job.row not in scorable:
                scored_encoder(method, job.init.spec)
                scorable.add(job.row)
        except InvalidWeightsError as error:
            raise UserError(f"{job.row.title}: {error}.") from None
        except UserError as error:
            raise UserError(f"{job.row.title}: {error}") from None
        except Exception as error:
            raise UserError(f"{job.row.title} cannot be built: {located(error)}.") from error


def check_trainable(jobs: Sequence[Pretrain], workspace: Workspace, processes: int) -> None:
    """Check that each method can be built, and that splitting its batch as requested leaves its gradient unchanged."""
    check_builds(jobs, workspace)
    for job in {job.row: job for job in jobs}.values():
        run = job.training(workspace)
        equivalence, most = Equivalence(job.row, job.init, run), max(1, run.batch_per_domain // processes)
        if processes > 1 and not uses_shared_loop(job.row.cls):
            workspace.progress.warn(f"{job.row.name} has its own training loop, so the first process runs it alone.")
        elif processes > 1:
            _check_data_parallel(job.row, equivalence, run.batch_per_domain, processes)
        if run.accumulate > most:
            raise UserError(f"--accumulate can be at most {most}: each part of a batch holds an image of every domain.")
        problem = equivalence.accumulating() if run.accumulate > 1 else ""
        if problem:
            raise UserError(
                f"--accumulate would change {job.row.name}: {problem}. Leave it out: a step that is too large is "
                "fitted into memory in a way that keeps its whole batch, and --memory GIB sets a lower limit."
            )


def _check_data_parallel(row: ResolvedMethod, equivalence: Equivalence, per_domain: int, processes: int) -> None:
    if per_domain < processes:
        raise UserError(
            f"{processes} processes cannot share {per_domain} images of each domain. "
            f"Use at most {per_domain} processes."
        )
    if row.is_built_in:  # the tests cover these
        return
    problem = "" if row.table.data_parallel else equivalence.data_parallel()
    if problem:
        raise UserError(f"{row.name} cannot run on several processes: {problem}.")
    if per_domain % processes and equivalence.data_parallel(unequal=True):
        raise UserError(
            f"{row.name} needs equal shares of a batch, and {processes} processes cannot share {per_domain} "
            "images of each domain equally. Use a number of processes that divides that."
        )


def check_memory(jobs: Sequence[Pretrain], workspace: Workspace, warn: bool = False) -> dict[Pretrain, MemoryStrategy]:
    """Return each job's memory strategy. If one has none, raise, or only `warn`."""
    strategies, problems = {}, {}
    for job in sorted(jobs, key=lambda job: -len(job.images.all)):  # a bank of negatives grows with the sources
        try:
            if job.row.name not in problems:
                strategies[job] = job.memory_strategy(workspace)
        except TooLargeError as error:
            problems[job.row.name] = str(error)
    if problems and not warn:
        raise UserError("\n".join(problems.values()))
    for problem in problems.values():
        workspace.progress.warn(problem)
    return strategies


def check_graph(graph: Graph, progress: Progress) -> None:
    """Check that methods have enough sources, and warn of settings for evaluators that no cell uses."""
    used, ignored = {cell.planned.evaluator for cell in graph.cells}, set[str]()
    for cell in graph.cells:
        job = cell.evaluate.pretrain
        if job.row.table.uses_domains and len(job.sources) < 2:
            cause = "--pretrain-data has" if cell.planned.pretrain_data else f"{cell.planned.target} leaves"
            raise UserError(f"{job.row.name} needs at least two source domains; {cause} {len(job.sources)}.")
        ignored |= {key for key in job.row.overridden if key.partition(".")[0] in job.row.evaluators.keys() - used}
    check_model_selection(graph)
    for key in sorted(ignored):
        progress.warn(f"{key} changes no score, since this run does not use that evaluator. See --evaluator.")


def check_model_selection(graph: Graph) -> None:
    """Check the cells whose evaluator picks its best step on the sources' validation splits."""
    for cell in (cell for cell in graph.cells if cell.evaluate.needs_validation):
        setting = f"{cell.planned.evaluator}.select=source-val"
        if not kind_of(cell.planned.kind).is_target_unseen:
            raise UserError(f"{setting} is for cross-domain protocols, whose test images are not from a source.")
        if cell.planned.label_fraction != 1:
            raise UserError(f"{setting} would use more labels than the cell allows. Give --fractions 100.")
        if not cell.evaluate.split.validation:
            raise UserError(f"{setting} needs the sources' validation images, and this run leaves it none.")


def recall_seen_images(init: Initialization, cache: Cache) -> None:
    """Look up the training images of weights that were pretrained here and then re-saved by another program."""
    if init.seen != UNKNOWN:
        return
    for folder, info in cache.survey("encoders"):
        if info["steps"] and info["encoder_sha256"] == init.weights_sha256 and cache.open(folder):
            init.seen = Seen.parse(saved_seen(folder / ENCODER_FILE))


class LeakFinder:
    """Finds out whether an encoder has seen a target, through its initial weights or through `--pretrain-data`.

    Copies of the target among a protocol's own sources are handled in `splits.py`.
    """

    def __init__(self, dataset: Dataset, pretrain_data: Images | None, allowed: bool, workspace: Workspace) -> None:
        self._dataset, self._pretrain_data = dataset, pretrain_data
        self._allowed, self._workspace = allowed, workspace
        self._in_weights = functools.cache(self._find_in_weights)
        self._in_data = functools.cache(self._find_in_data)

    def target_seen(self, job: Pretrain, cell: Cell) -> bool | None:
        """Return whether the target leaked. None if that is unknown, or if the target is a source by design."""
        if not cell.is_held_out or cell.is_pooled:
            return None
        is_unseen_domain = cell.target not in cell.sources
        shards = (self._dataset.shard(cell.target, split) for split in cell.test_splits)
        test = tuple(shard for shard in shards if len(shard))
        leak = self._in_weights(job.init, test, is_unseen_domain)
        if not leak and job.images is self._pretrain_data:
            leak = self._in_data(job.images, test, is_unseen_domain)
        if leak and not self._allowed:
            raise UserError(
                f"{leak}, so its score on {cell.target} would not be one on unseen images. Choose other --targets, or "
                "score it anyway in a marked row with --allow-seen-target"
            )
        if leak:
            return True
        return False if is_unseen_domain and job.init.seen.complete else None

    def _find_in_weights(self, init: Initialization, test: tuple[Shard, ...], by_name: bool) -> str:
        target = test[0].domain
        domain = init.seen.domain_like(target)
        if by_name and domain:
            return f"The encoder {init.label} was pretrained on a domain named {domain}"
        if not self._dataset.is_outline and init.seen.has_images_of(
            test, self._workspace.cache, self._workspace.progress
        ):
            return f"The encoder {init.label} was pretrained on scored images of {target}, or on copies of them"
        return ""

    def _find_in_data(self, images: Images, test: tuple[Shard, ...], by_name: bool) -> str:
        opening = "The encoder would be pretrained on --pretrain-data, which has"
        if by_name and test[0].domain in images.shards:
            return f"{opening} a domain named {test[0].domain}"
        if self._dataset.is_outline:
            return ""
        copies = find_copies(images.every_shard, test, self._workspace.cache, self._workspace.progress)
        for copy, original in copies.items():
            return f"{opening} copies of scored images ({len(copies):,}, such as {copy.path} of {original.path})"
        return ""
