"""`--tune`: plan the trials of a plan's cells, launch them, and put their winners in the place of the cells.

From a row and a cell to the jobs of every trial.

A search as two graphs: the trials, and then the winner of each cell with every seed.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

from udg_bench.config.plugins import located
from udg_bench.config.schema import TomlTable
from udg_bench.errors import UserError, unknown
from udg_bench.hashing import plain
from udg_bench.progress import Progress
from udg_bench.protocols import tuning as rules
from udg_bench.protocols import tuning as spaces
from udg_bench.protocols.cells import Cell
from udg_bench.protocols.tuning import TRIAL_SEED, Fold
from udg_bench.runner import checks as validate
from udg_bench.runner.evaluate import Evaluate, PlannedCell, Split
from udg_bench.runner.graph import Graph, Pending, find_pending
from udg_bench.runner.launch import launch, title_of
from udg_bench.runner.plan import Describer, Plan
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.rows import Configured, ResolvedMethod
from udg_bench.runner.splits import Splits
from udg_bench.runner.workspace import Workspace
from udg_bench.store.records import Planned, Trial, Tuning

Scores = Mapping[PlannedCell, float | None]  # of the folds that have ended; none for one that diverged


@dataclass(frozen=True, eq=False)
class Candidate:
    """The settings of one trial. Every evaluator has the same `row` to pretrain, and its own `evaluator`."""

    settings: TomlTable
    row: ResolvedMethod
    evaluator: Configured


@dataclass(frozen=True, eq=False)
class Search:
    """The choice for one row, target and amount of labels. Every seed takes it."""

    title: str
    rule: str
    space: spaces.Space
    trials: Mapping[Candidate, tuple[PlannedCell, ...]]  # each with its folds

    @cached_property
    def undecided(self) -> Tuning:
        """What a record says of it beforehand."""
        return Tuning(
            rule=self.rule,
            trials=len(self.trials),
            chosen=dict.fromkeys(self.space),
            space=plain(self.space),
            n_labels=sum(fold.planned.total for fold in next(iter(self.trials.values()))),
        )

    def has_ended(self, scores: Scores) -> bool:
        return all(fold in scores for folds in self.trials.values() for fold in folds)

    def decide(self, scores: Scores) -> Tuning | None:
        """None while a trial is unfinished, and if all diverged."""
        if not self.has_ended(scores):
            return None
        found = [rules.score([scores[fold] for fold in folds]) for folds in self.trials.values()]
        best = rules.winner(found)
        if best is None:
            return None
        history = [Trial(settings=one.settings, score=score) for one, score in zip(self.trials, found, strict=True)]
        chosen = history[best].settings
        edges = [key for key, value in chosen.items() if self.space[key].is_edge(value)]
        return self.undecided.model_copy(
            update={"chosen": chosen, "winner": best + 1, "at_edge": edges, "history": history}
        )


Searches = Mapping[PlannedCell, Search]  # by each record of the plan, which has the default settings


def check_searches(searches: Searches, progress: Progress) -> None:
    idle = [f"{cell.planned.method} with {cell.planned.evaluator}" for cell, s in searches.items() if not s.space]
    cause = "every setting of its search space is fixed, or it has none"
    if idle and len(idle) == len(searches):
        raise UserError(f"--tune has nothing to vary for {idle[0]}: {cause}.")
    for row in dict.fromkeys(idle):
        progress.warn(f"Every trial of {row} is the default: {cause}.")


def _folds(searches: Searches) -> dict[PlannedCell, None]:
    trials = (folds for search in dict.fromkeys(searches.values()) for folds in search.trials.values())
    return dict.fromkeys(fold for folds in trials for fold in folds)


def diverged(searches: Searches, workspace: Workspace) -> dict[PlannedCell, float | None]:
    """The scores of the folds that the cache knows to diverge."""
    return dict.fromkeys(fold for fold in _folds(searches) if workspace.find(fold.divergence_address(workspace)))


def trial_graph(searches: Searches, workspace: Workspace) -> Graph:
    lost = diverged(searches, workspace)
    return Graph(tuple(fold for fold in _folds(searches) if fold not in lost))


def winner_graph(searches: Searches, scores: Scores) -> Graph:
    """Of the searches that these scores decide."""
    tunings = {search: search.decide(scores) for search in set(searches.values())}
    pretrain = cache(Pretrain)
    cells = []
    for cell, search in searches.items():
        tuning = tunings[search]
        if tuning and tuning.winner:
            cells.append(_with(cell, list(search.trials)[tuning.winner - 1], pretrain, tuning))
    return Graph(tuple(cells))


def costliest_graph(searches: Searches, scores: Scores, workspace: Workspace) -> Graph:
    """For an estimate: the winners that are known, and for each open search the trial that leaves most to pretrain."""
    tried = {job.address(workspace) for job in {fold.evaluate.pretrain for fold in _folds(searches)}}
    known, pretrain, taken = iter(winner_graph(searches, scores).cells), cache(Pretrain), Counter[Pretrain]()
    decided = {search for search in set(searches.values()) if search.decide(scores)}

    @cache
    def is_free(job: Pretrain) -> bool:
        return job.address(workspace) in tried or bool(workspace.find(job.address(workspace)))

    def costliest(cell: PlannedCell, search: Search) -> PlannedCell:
        own = cell.evaluate.pretrain
        jobs = {one: pretrain(one.row, own.init, own.images, own.seed) for one in reversed(list(search.trials))}
        candidate = min(jobs, key=lambda one: is_free(jobs[one]) + taken[jobs[one]])
        taken[jobs[candidate]] += 1
        return replace(_with(cell, candidate, pretrain), planned=cell.planned)

    return Graph(tuple(next(known) if s in decided else costliest(cell, s) for cell, s in searches.items()))


def _with(cell: PlannedCell, candidate: Candidate, pretrain: Any, tuning: Tuning | None = None) -> PlannedCell:
    """`pretrain` makes each pretraining once."""
    own = cell.evaluate.pretrain
    job = pretrain(candidate.row, own.init, own.images, own.seed)
    evaluate = replace(cell.evaluate, pretrain=job, evaluator=candidate.evaluator)
    planned = stating(cell.planned, candidate.settings, tuning=tuning and tuning.dump())
    return replace(cell, planned=planned, evaluate=evaluate)


def stating(planned: Planned, settings: TomlTable, **fields: Any) -> Planned:
    sections = {name: dict(values) for name, values in planned.settings.items()}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return planned.changed(settings=sections, **fields)


class Searcher:
    """Plans the searches of a run. What several of them have in common is one job.

    `evaluators` are the names that a space may use, whether or not this run does.
    """

    def __init__(self, rule: str, trials: int, describer: Describer, evaluators: Collection[str]) -> None:
        self._rule, self._count, self._describer = rule, trials, describer
        self._evaluators = evaluators
        self._pretrain, self._candidates = cache(Pretrain), cache(self._new_candidates)
        self._rows: dict[tuple[ResolvedMethod, int], ResolvedMethod] = {}
        self._folds: dict[tuple[Candidate, Split], PlannedCell] = {}
        self._searches: dict[tuple[ResolvedMethod, Cell], Search] = {}

    def search(self, planned_cell: PlannedCell, splits: Splits) -> Search:
        """The search of a cell, which is the same at every seed."""
        job, cell, ablation = planned_cell.evaluate, planned_cell.cell, planned_cell.planned.ablation
        place = ablation.dump() if ablation else None
        row = job.pretrain.row
        name = self._describer.name_of(row) or row.name
        if (row, cell) not in self._searches:
            space, candidates = self._candidates(row, job.evaluator.name, job.pretrain.init.imported)
            folds = rules.folds(self._rule, cell)
            trials = {one: tuple(self._fold(job, one, fold, splits, place) for fold in folds) for one in candidates}
            where = "".join(f", {place[side]}" for side in ("row", "column") if place and place[side])
            title = f"{name}{where} for {cell.target} at {cell.amount}"
            self._searches[row, cell] = Search(title, self._rule, space, trials)
        return self._searches[row, cell]

    def _new_candidates(
        self, row: ResolvedMethod, evaluator: str, imported: bool
    ) -> tuple[spaces.Space, Sequence[Candidate]]:
        declared, usual = row.table.dimensions(), row.all_settings()
        sections = (evaluator, "method", "optimizer") if row.pretrains else (evaluator,)
        try:
            for key in declared or ():
                if key not in usual and key.partition(".")[0] not in set(self._evaluators) - set(row.evaluators):
                    raise UserError(str(unknown("setting", key, usual)).partition(" Choose from")[0])
            wanted = spaces.dimensions(declared, sections, imported, row.overridden)
            # Validation tells a whole number from a float that is written as one.
            numbers = {key: usual[key] for key in wanted if type(usual[key]) is int}
            space = spaces.resolve(wanted, row.tried(0, numbers).all_settings())
            for key, one in space.items():  # whether or not this many trials reach them
                for value in one.extremes():
                    row.tried(0, {key: value})
            drawn = [spaces.trial_settings(space, usual, index) for index in range(self._count)]
            return space, [self._candidate(row, evaluator, k, own) for k, own in enumerate(drawn, 1)]
        except UserError as error:
            raise UserError(f"The search space of {row.name} cannot be used: {error}") from None
        except Exception as error:  # a Config's own check
            raise UserError(f"The search space of {row.name} cannot be used: {located(error)}.") from error

    def _candidate(self, row: ResolvedMethod, evaluator: str, number: int, settings: TomlTable) -> Candidate:
        tried = row.tried(number, settings if number > 1 else {})
        values = tried.all_settings()
        shared = self._rows.setdefault((row, number), tried)
        return Candidate({key: values[key] for key in settings}, shared, tried.evaluators[evaluator])

    def _fold(
        self, job: Evaluate, candidate: Candidate, fold: Fold, splits: Splits, place: dict[str, Any] | None
    ) -> PlannedCell:
        own, row, cell = job.pretrain, candidate.row, fold.cell
        split = splits.of_trial(fold, row.settings.labels.split, self._rule == rules.ORACLE)
        if (candidate, split) not in self._folds:
            images = split.sources if own.images is job.split.sources else own.images  # or --pretrain-data
            if row.table.uses_domains and len(images.shards) < 2 <= len(own.sources):
                raise UserError(f"{row.name} needs two source domains, and --select {self._rule} leaves it one.")
            name = f"{self._describer.name_of(row) or row.name}, trial {row.trial}"
            scored = f"held-out labels of {', '.join(cell.labelled)}" if fold.holds_out else cell.target
            pretrain = self._pretrain(row, own.init, images, TRIAL_SEED)
            trial = Evaluate(pretrain, candidate.evaluator, split, f"{name}, on {scored} at {cell.amount}")
            planned = self._describer.planned(trial, cell, place, len(splits.copies), target_seen=None)
            # Its name keeps its jobs apart from those of any run without a search.
            planned = stating(planned, candidate.settings, name=f"{name} by {self._rule}")
            self._folds[candidate, split] = PlannedCell(cell, planned, trial, [], is_trial=True)
        return self._folds[candidate, split]


@dataclass(frozen=True)
class TunedPlan(Plan):
    """Its cells have the default settings, and each has a search whose winner will take its place."""

    searches: Searches = field(default_factory=dict)

    @property
    def open_searches(self) -> Searches:
        """The searches of the cells that are still in the graph."""
        return {cell: self.searches[cell] for cell in self.graph.cells}


def with_searches(plan: Plan, rule: str, trials: int) -> TunedPlan:
    searcher = Searcher(rule, trials, plan.describer, plan.evaluator_names)
    searches = {}
    for cell in plan.graph.cells:
        search = searcher.search(cell, plan.images.splits[cell.cell.sources])
        searches[replace(cell, planned=cell.planned.changed(tuning=search.undecided.dump()))] = search
    check_searches(searches, plan.workspace.progress)
    validate.check_selections(trial_graph(searches, plan.workspace))
    plan = replace(plan, graph=Graph(tuple(searches)), planned=[cell.planned for cell in searches])
    return TunedPlan(**vars(plan), searches=searches)


def expected_graph(plan: TunedPlan) -> Graph:
    """The trials, and then each winner, or the costliest trial in the place of a winner that is not known yet."""
    workspace, searches = plan.workspace, plan.open_searches
    trials = trial_graph(searches, workspace)
    known = diverged(searches, workspace) | find_pending(trials, workspace).scores
    return Graph(trials.cells + costliest_graph(searches, known, workspace).cells)


def tune(plan: TunedPlan) -> tuple[Plan, Pending, list[str]]:
    """The plan of the winners, what is left to do of it, and why any search has no winner.

    Only divergence makes a trial lose. After any other failure, such as a lack of memory, its search stays open, so
    that the winner never depends on an accident.
    """
    workspace, searches = plan.workspace, plan.open_searches
    trials = trial_graph(searches, workspace)
    ledger = launch(trials, find_pending(trials, workspace), f"trials of {title_of(plan)}", workspace)

    scores = diverged(searches, workspace) | {fold: record.accuracy for fold, record in ledger.records.items()}
    unfinished = {task.id for task in trials.tasks() if not all(fold in scores for fold in task.cells)}
    failures = [message for task, message in ledger.failures.items() if task in unfinished]
    for search in dict.fromkeys(searches.values()):
        if search.has_ended(scores) and not search.decide(scores):
            failures.append(f"the search of {search.title}: every trial diverged")

    winners = winner_graph(searches, scores)
    untuned = Plan(**{field.name: getattr(plan, field.name) for field in fields(Plan)})
    return replace(untuned, graph=winners), find_pending(winners, workspace), failures
