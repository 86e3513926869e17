"""The jobs of a run: each pretraining, the classifiers on its encoder, and the cells that each classifier fills."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from udg_bench.hashing import digest
from udg_bench.runner.method.resolve import Configured
from udg_bench.runner.steps.evaluate import Evaluate
from udg_bench.runner.steps.pretrain import Pretrain
from udg_bench.runner.steps.record import PlannedCell


@dataclass(frozen=True, eq=False)
class Scoring:
    """The cells that one classifier fills."""

    cells: tuple[PlannedCell, ...]

    @property
    def first(self) -> Evaluate:
        return self.cells[0].evaluate

    @cached_property
    def id(self) -> str:
        """The same on every machine, whatever its device."""
        return digest([(cell.planned.cell, cell.planned.seed) for cell in self.cells])[:16]

    @property
    def title(self) -> str:
        others = len(self.cells) - 1
        title = f"scoring {self.first.title}"
        return f"{title}, and for {others} more" if others else title

    @property
    def part(self) -> float:
        """Which part of a table it fills: the amount of labels that it fine-tunes on. Frozen encoders are one part."""
        planned = self.cells[0].planned
        return (planned.label_fraction or planned.shots or 1) if self.first.trains else math.inf


@dataclass(frozen=True, eq=False)
class Job:
    """A pretraining with all that is scored on it. Jobs do not wait for each other."""

    id: str
    pretrain: Pretrain
    scorings: tuple[Scoring, ...]

    @property
    def title(self) -> str:
        title = f"pretraining {self.pretrain.title}"
        return title if self.pretrain.progress == 100 else f"{title}, up to {self.pretrain.progress}%"

    @property
    def cells(self) -> list[PlannedCell]:
        return [cell for scoring in self.scorings for cell in scoring.cells]

    @property
    def tasks(self) -> "list[Task]":
        if self.pretrain.row.pretrains:
            return [self, *self.scorings]
        return list(self.scorings)

    def finetuning_steps(self) -> int:
        return sum(scoring.first.steps for scoring in self.scorings)


# What has a lock, may fail, and is listed by `status`: a job's pretraining, or one of its classifiers.
Task = Job | Scoring


@dataclass(frozen=True)
class Graph:
    cells: tuple[PlannedCell, ...]  # in the order of the run's table

    @staticmethod
    def of(jobs: Iterable[Job]) -> "Graph":
        return Graph(tuple(cell for job in jobs for cell in job.cells))

    @cached_property
    def jobs(self) -> list[Job]:
        grouped: dict[Pretrain, dict[tuple[Configured, str], list[PlannedCell]]] = {}
        for cell in self.cells:
            evaluate = cell.evaluate
            classifier = evaluate.evaluator, evaluate.split.labelled.sha256
            grouped.setdefault(evaluate.pretrain, {}).setdefault(classifier, []).append(cell)
        jobs = []
        for pretrain, by_classifier in grouped.items():
            scorings = tuple(Scoring(tuple(cells)) for cells in by_classifier.values())
            jobs.append(Job(digest([scoring.id for scoring in scorings])[:16], pretrain, scorings))
        return jobs

    def tasks(self) -> Iterator[Task]:
        return (task for job in self.jobs for task in job.tasks)

    def by_training(self) -> list["Graph"]:
        """A graph for each job, but one for all the jobs that score a pretraining along its way."""
        groups: dict[object, list[Job]] = {}
        for job in self.jobs:
            own = job.pretrain
            groups.setdefault((own.row, own.init, own.images, own.seed), []).append(job)
        return [Graph.of(jobs) for jobs in groups.values()]

    def parts(self) -> list[list[Job]]:
        """The jobs cut along the parts of the table, so that one part is ready long before the last.

        The frozen encoders come first. Then the longest work comes first, so that no core waits long at the end.
        """
        parts = []
        for part in sorted({scoring.part for job in self.jobs for scoring in job.scorings}, reverse=True):
            cut = [replace(job, scorings=tuple(one for one in job.scorings if one.part == part)) for job in self.jobs]
            parts.append(sorted((job for job in cut if job.scorings), key=Job.finetuning_steps, reverse=True))
        return parts
