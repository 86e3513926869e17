"""What became of each job: its records, or why it failed. Other processes learn of it through the sweep."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from udg_bench.config.plugins import located
from udg_bench.engine.memory import is_out_of_memory, release
from udg_bench.errors import DivergedError, JobError, UserError
from udg_bench.runner.evaluate import PlannedCell
from udg_bench.runner.graph import Graph, Job, Scoring, Task
from udg_bench.runner.logger import log_file
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address
from udg_bench.store.files import claimed
from udg_bench.store.records import Record
from udg_bench.store.sweeps import Sweep


class Ledger:
    def __init__(self, workspace: Workspace, sweep: Sweep) -> None:
        self._workspace = workspace
        self._sweep = sweep
        self.records: dict[PlannedCell, Record] = {}
        self.failures: dict[str, str] = {}  # by the id of their task

    def is_settled(self, task: Task) -> bool:
        """Whether a task has failed or has its records. A job is settled once all its classifiers are."""
        if task.id in self.failures:
            return True
        if isinstance(task, Scoring):
            return task.cells[0] in self.records
        return all(map(self.is_settled, task.scorings))

    @contextmanager
    def attempt(self, task: Task, address: Address, steps: int) -> Iterator[bool]:
        """Tell whether the task is this process's to do. A failure inside is noted, and the other jobs go on."""
        cache = self._workspace.cache
        lock = cache.folder(replace(address, kind="logs")).with_suffix(".lock")
        with ExitStack() as stack:
            with cache.writing():
                is_free = stack.enter_context(claimed(lock))
            if not is_free or self._has_failed_elsewhere(task):
                yield False
                return
            if self.failures:
                gc.collect()  # so that a failed job's tensors leave room for this one
                release(self._workspace.device.where)
            facts = {"steps": steps, "log": self._log(address)}
            self._sweep.mark(task.id, "running", lock=lock.relative_to(cache.root).as_posix(), **facts)
            try:
                yield True
            except Exception as error:
                message = _cause(error, task)
                if isinstance(error, DivergedError):
                    for cell in task.cells:
                        cell.note_divergence(self._workspace, message)
                self._sweep.mark(task.id, "failed", message=message, **facts)
                if isinstance(error, UserError) and not isinstance(error, JobError):
                    raise  # a full disk, say, would stop the other jobs too
                self.failures[task.id] = f"{task.title}: {message}"
                self._workspace.progress.warn(self.failures[task.id])

    def note_pretrained(self, job: Job, address: Address) -> None:
        if self._sweep.facts(job.id).get("state") != "done":
            self._sweep.mark(job.id, "done", log=self._log(address))

    def note_scored(self, scoring: Scoring, address: Address, records: dict[PlannedCell, Record]) -> None:
        self.records |= records
        self._sweep.mark(
            scoring.id, "done", records=[record.dump() for record in records.values()], log=self._log(address)
        )

    def collect(self, graph: Graph, cause: str) -> None:
        """Take in what workers have made of a graph. `cause` stands for a job that left no word."""
        for job in graph.jobs:
            for task in job.tasks:
                facts = self._sweep.facts(task.id)
                if isinstance(task, Scoring) and "records" in facts:
                    self.records |= zip(task.cells, map(Record.model_validate, facts["records"]), strict=True)
                elif task is not job or facts.get("state") != "done":
                    self.failures[task.id] = f"{task.title}: {facts.get('message') or cause}"
                    if task is job:
                        break

    def _has_failed_elsewhere(self, task: Task) -> bool:
        """In another process, since this sweep began. Its failure is then this process's too."""
        facts = self._sweep.facts(task.id)
        if facts.get("state") == "failed":
            self.failures[task.id] = f"{task.title}: {facts['message']}"
        return task.id in self.failures

    def _log(self, address: Address) -> str:
        cache = self._workspace.cache
        return log_file(cache, address).relative_to(cache.root).as_posix()


def _cause(error: Exception, task: Task) -> str:
    if isinstance(error, UserError):
        return str(error)
    if not is_out_of_memory(error):
        return located(error)
    if isinstance(task, Job):
        return f"out of memory ({located(error)}); leave more free with --memory GIB"
    if task.first.trains:
        return f"out of memory ({located(error)}); lower the evaluator's batch with --set"
    return f"out of memory ({located(error)})"
