"""Running a plan. A job that fails posts no score, and the others finish."""

from dataclasses import dataclass, field

from udg_bench.errors import JobError, UserError, listing
from udg_bench.plugins import located
from udg_bench.progress import Progress
from udg_bench.report.words import duration, plural
from udg_bench.runner.frozen import Frozen
from udg_bench.runner.overview import describe_plan
from udg_bench.runner.pending import Pending, find_pending
from udg_bench.runner.plan import Plan, make_plan
from udg_bench.runner.pretraining import Pretraining
from udg_bench.runner.rehearsal import rehearse
from udg_bench.runner.request import Request
from udg_bench.runner.scoring import Fitted
from udg_bench.store.records import Record


@dataclass
class Outcome:
    records: list[Record] = field(default_factory=list)  # of a dry run: what is known of them, and `cached`
    planned: list[Record] = field(default_factory=list)  # what was known of every cell beforehand
    failures: list[str] = field(default_factory=list)
    overview: list[str] = field(default_factory=list)

    def raise_failures(self) -> None:
        if self.failures:
            count = f"{len(self.failures)} job{'s' * (len(self.failures) > 1)}"
            raise JobError(f"{count} failed and gave no score; all finished work is kept:{listing(self.failures)}")


def run_request(request: Request, progress: Progress) -> Outcome:
    plan = make_plan(request, progress)
    pending = find_pending(plan)
    estimate = rehearse(plan.space, pending)
    overview = describe_plan(plan, pending, estimate.seconds)
    if request.dry_run:
        if estimate.too_large:
            progress.warn(estimate.too_large)
        planned = [{**entry.description, "cached": entry in pending.cached} for entry in plan.entries]
        return Outcome(planned, overview=overview)
    if estimate.too_large:
        raise UserError(estimate.too_large)
    for line in overview:
        progress.note(line)
    plan.space.pixels.fill(pending.pixels, progress)
    if plan.results:
        plan.results.check_writable()
    return execute(plan)


def prepare(plan: Plan, jobs: list[Pretraining]) -> None:
    """Get ready to run some of a plan's pretrainings alone, and say how long they will take."""
    waiting = [job for job in jobs if job.row.pretrains and not plan.space.find(job.address)]
    if waiting:
        pending = Pending(waiting, pixels=[need for job in waiting for need in job.pixel_needs()])
        estimate = rehearse(plan.space, pending)
        if estimate.too_large:
            raise UserError(estimate.too_large)
        plan.space.progress.note(
            f"{plural(len(waiting), 'pretraining')} to run first: about {duration(estimate.seconds)}."
        )
        plan.space.pixels.fill(pending.pixels, plan.space.progress)


def execute(plan: Plan) -> Outcome:
    outcome = Outcome(list(plan.recorded), plan.planned)

    def fail(title: str, error: Exception) -> None:
        if isinstance(error, UserError) and not isinstance(error, JobError):
            raise error  # a full disk, say, would stop the other jobs too
        outcome.failures.append(f"{title}: {error if isinstance(error, JobError) else located(error)}")
        plan.space.progress.warn(outcome.failures[-1])

    for job, entries in plan.by_pretraining():
        try:
            encoder = job.run()
        except Exception as error:
            fail(f"pretraining {job.title}", error)
            continue
        frozen = Frozen(job.space, encoder, job.sources)
        fitted: Fitted = {}
        for entry in entries:
            try:
                record = entry.record(encoder, entry.scoring.run(frozen, fitted, entry.title))
            except Exception as error:
                fail(f"scoring {entry.title}", error)
                continue
            outcome.records.append(record)
            if plan.results:
                plan.results.write(record)
    return outcome
