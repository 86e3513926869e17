"""Hyperparameter search (`--tune`), as two graphs: the trials, and then each cell's winner with every seed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property
from typing import Any

from udg_bench.config.plugins import located
from udg_bench.config.resolve import sections_of
from udg_bench.config.schema import TomlTable
from udg_bench.errors import UserError, unknown
from udg_bench.hashing import plain
from udg_bench.protocols import tuning
from udg_bench.protocols.kinds import Cell
from udg_bench.runner.checks import check_model_selection
from udg_bench.runner.evaluate import Evaluate, PlannedCell, Split
from udg_bench.runner.graph import Graph, Pending, find_pending
from udg_bench.runner.launch import launch
from udg_bench.runner.plan import Plan
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.rows import Configured, ResolvedMethod
from udg_bench.runner.workspace import Workspace
from udg_bench.store.records import Planned, Trial, Tuning

Scores = Mapping[PlannedCell, float | None]  # the accuracy of each finished fold; None if it diverged


@dataclass(frozen=True, eq=False)
class Candidate:
    """The hyperparameters of one trial. Its `row` is shared between evaluators, so that they share the pretraining."""

    settings: TomlTable
    row: ResolvedMethod
    evaluator: Configured


@dataclass(frozen=True, eq=False)
class Search:
    """The search for one row, target and label fraction. All seeds share its winner."""

    title: str
    rule: str
    space: tuning.Space
    trials: Mapping[Candidate, tuple[PlannedCell, ...]]  # the folds of each

    @cached_property
    def undecided(self) -> Tuning:
        """The record's `tuning` field before any trial has run."""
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
        """Pick the winner. Return None if a trial is unfinished, or if all diverged."""
        if not self.has_ended(scores):
            return None
        means = [tuning.score([scores[fold] for fold in folds]) for folds in self.trials.values()]
        best = tuning.winner(means)
        if best is None:
            return None
        history = [Trial(settings=trial.settings, score=mean) for trial, mean in zip(self.trials, means, strict=True)]
        chosen = history[best].settings
        at_edge = [key for key, value in chosen.items() if self.space[key].is_edge(value)]
        return self.undecided.model_copy(
            update={"chosen": chosen, "winner": best + 1, "at_edge": at_edge, "history": history}
        )


Searches = Mapping[PlannedCell, Search]


@dataclass(frozen=True)
class TunedPlan(Plan):
    """A plan whose cells have the default hyperparameters until the winners of their searches replace them."""

    searches: Searches = field(default_factory=dict)

    @property
    def open_searches(self) -> Searches:
        """The searches of the cells that `--missing` has not removed."""
        return {cell: self.searches[cell] for cell in self.graph.cells}


def with_searches(plan: Plan, rule: str, trials: int) -> TunedPlan:
    planner, searches = _SearchPlanner(plan, rule, trials), {}
    for cell in plan.graph.cells:
        search = planner.search(cell.evaluate, cell.cell)
        searches[replace(cell, planned=cell.planned.changed(tuning=search.undecided.dump()))] = search

    empty = [f"{cell.planned.method} with {cell.planned.evaluator}" for cell, s in searches.items() if not s.space]
    cause = "its search space is empty, or --set fixes all of it"
    if empty and len(empty) == len(searches):
        raise UserError(f"--tune has nothing to vary for {empty[0]}: {cause}.")
    for row in dict.fromkeys(empty):
        plan.workspace.progress.warn(f"Every trial of {row} is the default: {cause}.")
    check_model_selection(trial_graph(searches, plan.workspace))
    plan = replace(plan, graph=Graph(tuple(searches)), planned=[cell.planned for cell in searches])
    return TunedPlan(**vars(plan), searches=searches)


def tune(plan: TunedPlan) -> tuple[Plan, Pending, list[str]]:
    """Run the trials. Return the plan of the winners, its pending work, and why any search has no winner.

    A trial loses only by diverging. Any other failure, such as running out of memory, leaves its search open, so that
    the winner never depends on an accident.
    """
    workspace, searches = plan.workspace, plan.open_searches
    trials = trial_graph(searches, workspace)
    tracker = launch(trials, find_pending(trials, workspace), f"trials of {plan.title}", workspace)

    scores = _diverged(searches, workspace) | {fold: record.accuracy for fold, record in tracker.records.items()}
    unfinished = {task.id for task in trials.tasks() if not all(fold in scores for fold in task.cells)}
    failures = [message for task, message in tracker.failures.items() if task in unfinished]
    for search in dict.fromkeys(searches.values()):
        if search.has_ended(scores) and not search.decide(scores):
            failures.append(f"the search of {search.title}: every trial diverged")

    winners = Graph(tuple(_winners(searches, scores).values()))
    untuned = Plan(**{field.name: getattr(plan, field.name) for field in fields(Plan)})
    return replace(untuned, graph=winners), find_pending(winners, workspace), failures


def trial_graph(searches: Searches, workspace: Workspace) -> Graph:
    """Return the folds of all trials, except those that are known to diverge."""
    diverged = _diverged(searches, workspace)
    return Graph(tuple(fold for fold in _folds(searches) if fold not in diverged))


def expected_graph(plan: TunedPlan) -> Graph:
    """Return the trials and the winners, to estimate the cost. The costliest trial stands in for an unknown winner."""
    workspace, searches = plan.workspace, plan.open_searches
    trials = trial_graph(searches, workspace)
    winners = _winners(searches, _diverged(searches, workspace) | find_pending(trials, workspace).scores)
    in_trials = {job.address(workspace) for job in {fold.evaluate.pretrain for fold in _folds(searches)}}
    pretrain, uses = cache(Pretrain), Counter[Pretrain]()

    @cache
    def is_free(job: Pretrain) -> bool:
        return job.address(workspace) in in_trials or bool(workspace.find(job.address(workspace)))

    def costliest(cell: PlannedCell) -> PlannedCell:
        options = [_evaluation(cell, candidate, pretrain) for candidate in reversed(list(searches[cell].trials))]
        chosen = min(options, key=lambda option: is_free(option.pretrain) + uses[option.pretrain])
        uses[chosen.pretrain] += 1
        return replace(cell, evaluate=chosen)

    return Graph((*trials.cells, *(winners.get(cell) or costliest(cell) for cell in searches)))


def _folds(searches: Searches) -> list[PlannedCell]:
    trials = (folds for search in dict.fromkeys(searches.values()) for folds in search.trials.values())
    return list(dict.fromkeys(fold for folds in trials for fold in folds))


def _diverged(searches: Searches, workspace: Workspace) -> dict[PlannedCell, float | None]:
    return dict.fromkeys(fold for fold in _folds(searches) if workspace.find(fold.divergence_address(workspace)))


def _winners(searches: Searches, scores: Scores) -> dict[PlannedCell, PlannedCell]:
    """Map each cell whose search is decided to the same cell with the winning hyperparameters."""
    results = {search: search.decide(scores) for search in set(searches.values())}
    pretrain, winners = cache(Pretrain), {}
    for cell, search in searches.items():
        result = results[search]
        if result and result.winner:
            candidate = list(search.trials)[result.winner - 1]
            planned = _with_settings(cell.planned, candidate.settings, tuning=result.dump())
            winners[cell] = replace(cell, planned=planned, evaluate=_evaluation(cell, candidate, pretrain))
    return winners


def _evaluation(cell: PlannedCell, candidate: Candidate, pretrain: Any) -> Evaluate:
    """Return a cell's evaluation with a candidate's hyperparameters. `pretrain` is a memoized `Pretrain`."""
    default = cell.evaluate.pretrain
    job = pretrain(candidate.row, default.init, default.images, default.seed)
    return replace(cell.evaluate, pretrain=job, evaluator=candidate.evaluator)


def _with_settings(planned: Planned, settings: TomlTable, **fields: Any) -> Planned:
    changed = {name: planned.settings.get(name, {}) | values for name, values in sections_of(settings).items()}
    return planned.changed(settings=planned.settings | changed, **fields)


class _SearchPlanner:
    """Plans the searches of a run, so that work which several of them share is one job."""

    def __init__(self, plan: Plan, rule: str, n_trials: int) -> None:
        self._planner, self._evaluator_names = plan.planner, set(plan.evaluator_names)
        self._rule, self._n_trials = rule, n_trials
        self._pretrain, self._candidates = cache(Pretrain), cache(self._draw_candidates)
        self._rows: dict[tuple[ResolvedMethod, int], ResolvedMethod] = {}
        self._folds: dict[tuple[Candidate, Split], PlannedCell] = {}
        self._searches: dict[tuple[ResolvedMethod, Cell], Search] = {}

    def search(self, job: Evaluate, cell: Cell) -> Search:
        row = job.pretrain.row
        if (row, cell) not in self._searches:
            space, candidates = self._candidates(row, job.evaluator.name, job.pretrain.init.imported)
            folds = tuning.folds(self._rule, cell)
            trials = {trial: tuple(self._fold(job, cell, trial, fold) for fold in folds) for trial in candidates}
            title = f"{self._planner.title(row)} for {cell.target} at {cell.amount}"
            self._searches[row, cell] = Search(title, self._rule, space, trials)
        return self._searches[row, cell]

    def _draw_candidates(
        self, row: ResolvedMethod, evaluator: str, imported: bool
    ) -> tuple[tuning.Space, Sequence[Candidate]]:
        declared, defaults = row.table.dimensions(), row.all_settings()
        sections = (evaluator, "method", "optimizer") if row.pretrains else (evaluator,)
        try:
            for key in declared or ():  # a space may also name an evaluator that this run does not use
                if key not in defaults and key.partition(".")[0] not in self._evaluator_names - set(row.evaluators):
                    raise UserError(str(unknown("setting", key, defaults)).partition(" Choose from")[0])
            dimensions = tuning.dimensions(declared, sections, imported, row.overridden)
            # Validation turns a float field's default of 1 into 1.0, so that it is not searched as an integer.
            integers = {key: defaults[key] for key in dimensions if type(defaults[key]) is int}
            space = tuning.resolve(dimensions, row.tried(0, integers).all_settings())
            for key, values in space.items():  # reject an invalid space even if these trials would not reach its ends
                for value in values.extremes():
                    row.tried(0, {key: value})
            drawn = [tuning.trial_settings(space, defaults, index) for index in range(self._n_trials)]
            return space, [self._candidate(row, evaluator, k, settings) for k, settings in enumerate(drawn, 1)]
        except UserError as error:
            raise UserError(f"The search space of {row.name} cannot be used: {error}") from None
        except Exception as error:  # raised by the method's Config
            raise UserError(f"The search space of {row.name} cannot be used: {located(error)}.") from error

    def _candidate(self, row: ResolvedMethod, evaluator: str, number: int, settings: TomlTable) -> Candidate:
        tried = row.tried(number, settings if number > 1 else {})
        values = tried.all_settings()
        shared = self._rows.setdefault((row, number), tried)
        return Candidate({key: values[key] for key in settings}, shared, tried.evaluators[evaluator])

    def _fold(self, job: Evaluate, searched: Cell, candidate: Candidate, fold: tuning.Fold) -> PlannedCell:
        default, row, cell = job.pretrain, candidate.row, fold.cell
        splits = self._planner.images.splits[searched.sources]
        split = splits.of_trial(fold, row.settings.labels.split, self._rule == tuning.ORACLE)
        if (candidate, split) not in self._folds:
            images = split.sources if default.images is job.split.sources else default.images  # or --pretrain-data
            if row.table.uses_domains and len(images.shards) < 2 <= len(default.sources):
                raise UserError(f"{row.name} needs two source domains, and --select {self._rule} leaves it one.")
            test = f"held-out labels of {', '.join(cell.labeled)}" if fold.holds_out else cell.target
            title = f"{self._planner.title(row)} on {test} at {cell.amount}"
            trial = Evaluate(
                self._pretrain(row, default.init, images, tuning.TRIAL_SEED), candidate.evaluator, split, title
            )
            planned = self._planner.planned(trial, cell, len(splits.copies), target_seen=None)
            # The name keeps the trial's jobs apart from those of a run without a search.
            name = f"{planned.name or row.name}, trial {row.trial} by {self._rule}"
            planned = _with_settings(planned, candidate.settings, name=name)
            self._folds[candidate, split] = PlannedCell(cell, planned, trial, [], is_trial=True)
        return self._folds[candidate, split]
