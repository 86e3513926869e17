"""Running jobs. One that fails posts no score, and the others finish. One that another command holds waits."""

import gc
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from udg_bench.errors import JobError, UserError, listing
from udg_bench.plugins import located
from udg_bench.report.words import plural
from udg_bench.runner.frozen import Frozen
from udg_bench.runner.jobs import Fit, Strand
from udg_bench.runner.journal import discard_checkpoints, log_file
from udg_bench.runner.plan import Plan
from udg_bench.runner.recording import Entry
from udg_bench.runner.repooling import as_scored
from udg_bench.runner.scoring import Fitted
from udg_bench.store.cache import Address, Artifact
from udg_bench.store.files import claimed
from udg_bench.store.records import Record
from udg_bench.store.sweeps import Sweep

_POLL = 0.5  # seconds


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)  # of a dry run: what is known of them, and `cached`
    planned: list[Record] = field(default_factory=list)  # what was known of every cell beforehand
    failures: list[str] = field(default_factory=list)
    overview: list[str] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failures:
            count = plural(len(self.failures), "job")
            raise JobError(f"{count} failed and gave no score; all finished work is kept:{listing(self.failures)}")


class Executor:
    def __init__(self, plan: Plan, sweep: Sweep) -> None:
        self._plan, self._sweep, self._space = plan, sweep, plan.space
        self.records: dict[str, list[Record]] = {}  # by the id of their fit
        self.failures: dict[str, str] = {}  # by the id of their job

    def run(self, strands: Iterable[Strand]) -> None:
        waiting, told = list(strands), False
        while waiting := [strand for strand in waiting if not self._advance(strand)]:
            if not told:
                self._space.progress.note("Another command is running the remaining jobs. Waiting for it.")
            told = True
            time.sleep(_POLL)

    def outcome(self, strands: Iterable[Strand]) -> Outcome:
        """With the records in the plan's order."""
        made: dict[Entry, Record] = {}
        for fit in (fit for strand in strands for fit in strand.fits if fit.id in self.records):
            made |= dict(zip(fit.entries, self.records[fit.id], strict=True))
        records = [*self._plan.recorded, *(made[entry] for entry in self._plan.entries if entry in made)]
        return Outcome(records, self._plan.planned, list(self.failures.values()))

    def _advance(self, strand: Strand) -> bool:
        """Do all of a strand that no other command holds. True if nothing of it is left."""
        job = strand.pretraining
        if not job.space.find(job.address):
            self._attempt(strand, job.address, job.training.steps, job.run)
        if not (encoder := job.space.find(job.address)):
            return strand.id in self.failures
        if job.row.pretrains and self._sweep.facts(strand.id).get("state") != "done":
            self._sweep.mark(strand.id, "done", **self._log(job.address))
        encoder = as_scored(job, encoder)
        frozen = Frozen(job.space, encoder, job.sources)
        for fit in strand.fits:
            if self._is_open(fit):
                scoring, score = fit.entries[0].scoring, partial(self._score, fit, encoder, frozen)
                if all(job.space.find(entry.scoring.address(frozen.id)) for entry in fit.entries):
                    score()
                else:
                    self._attempt(fit, scoring.fit_address(frozen.id), scoring.steps, score)
        return not any(map(self._is_open, strand.fits))

    def _is_open(self, fit: Fit) -> bool:
        return fit.id not in self.records and fit.id not in self.failures

    def _score(self, fit: Fit, encoder: Artifact, frozen: Frozen) -> None:
        fitted: Fitted = {}
        records = [entry.record(encoder, entry.scoring.run(frozen, fitted, entry.title)) for entry in fit.entries]
        address = fit.entries[0].scoring.fit_address(frozen.id)
        if fitted:
            discard_checkpoints(self._space.cache, address)
        if self._plan.results:
            for record in records:
                self._plan.results.write(record)
        self.records[fit.id] = records
        self._sweep.mark(fit.id, "done", records=records, **self._log(address))

    def _log(self, address: Address) -> dict[str, str]:
        return {"log": log_file(self._space.cache, address).relative_to(self._space.cache.root).as_posix()}

    def _attempt(self, job: Strand | Fit, address: Address, steps: int, work: Callable[[], object]) -> None:
        cache = self._space.cache
        lock = cache.folder(replace(address, kind="logs")).with_suffix(".lock")
        with ExitStack() as stack:
            with cache.writing():
                if not stack.enter_context(claimed(lock)):
                    return
            earlier = self._sweep.facts(job.id)
            if earlier.get("state") == "failed":  # in another process, since this sweep began
                self.failures[job.id] = f"{job.title}: {earlier['message']}"
                return
            facts = {"steps": steps, **self._log(address)}
            self._sweep.mark(job.id, "running", lock=lock.relative_to(cache.root).as_posix(), **facts)
            try:
                work()
                return
            except Exception as error:
                message = _cause(error)
                self._sweep.mark(job.id, "failed", message=message, **facts)
                if isinstance(error, UserError) and not isinstance(error, JobError):
                    raise  # a full disk, say, would stop the other jobs too
        self.failures[job.id] = f"{job.title}: {message}"
        self._space.progress.warn(self.failures[job.id])
        gc.collect()  # so that the failed job's tensors leave room for the next
        if self._space.device.is_cuda:
            torch.cuda.empty_cache()


def _cause(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return f"out of memory ({located(error)}); try --accumulate, or more GPUs"
    return str(error) if isinstance(error, UserError) else located(error)
