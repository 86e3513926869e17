"""One encoder's job, from top to bottom: pretrain, embed, score and record.

Each step takes what the cache has. Work that another process holds is left to it, and work that fails posts no score.
"""

from udg_bench.errors import JobError
from udg_bench.runner.checkpoint import discard_checkpoints, discarding_if_unsound
from udg_bench.runner.evaluate import Evaluate, FrozenEncoder
from udg_bench.runner.graph import Job, Scoring
from udg_bench.runner.ledger import Ledger
from udg_bench.runner.train import make_encoder
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Artifact


def run_job(job: Job, workspace: Workspace, ledger: Ledger) -> None:
    encoder = pretrain(job, workspace, ledger)
    if encoder:
        score(job, encoder, workspace, ledger)


def pretrain(job: Job, workspace: Workspace, ledger: Ledger) -> Artifact | None:
    """The job's encoder in the cache. None if the pretraining failed, or if another process is still at it."""
    address = job.pretrain.address(workspace)
    if not workspace.find(address) and not ledger.is_settled(job):
        with ledger.attempt(job, job.pretrain.whole.address(workspace), job.pretrain.steps) as is_ours:
            if is_ours:
                make_encoder(job.pretrain, workspace)
    encoder = workspace.find(address)
    if encoder and job.pretrain.row.pretrains:
        ledger.note_pretrained(job, job.pretrain.whole.address(workspace))
    return encoder


def score(job: Job, encoder: Artifact, workspace: Workspace, ledger: Ledger) -> None:
    frozen = FrozenEncoder(job.pretrain, workspace, encoder)
    for scoring in job.scorings:
        if ledger.is_settled(scoring):
            continue
        if not _unscored(scoring, frozen, workspace):
            _record(scoring, frozen, workspace, ledger)
            continue
        with ledger.attempt(scoring, scoring.first.fit_address(workspace, frozen.id), scoring.first.steps) as is_ours:
            if is_ours:
                _embed_fit_and_predict(scoring, frozen, workspace)
                _record(scoring, frozen, workspace, ledger)


def _unscored(scoring: Scoring, frozen: FrozenEncoder, workspace: Workspace) -> list[Evaluate]:
    evaluations = (cell.evaluate for cell in scoring.cells)
    return [one for one in evaluations if not workspace.find(one.address(workspace, frozen.id))]


def _embed_fit_and_predict(scoring: Scoring, frozen: FrozenEncoder, workspace: Workspace) -> None:
    """One classifier predicts every target that shares its labels."""
    unscored = _unscored(scoring, frozen, workspace)
    if not unscored:  # another process finished them just before the lock was ours
        return
    address = scoring.first.fit_address(workspace, frozen.id)
    with discarding_if_unsound(workspace.cache, address):
        for evaluation in unscored:
            frozen.fill(evaluation.feature_needs())  # cells share features, so none is timed with them
        classifier = scoring.first.fit(workspace, frozen)
        for evaluation in unscored:
            evaluation.score(workspace, frozen, classifier)
    discard_checkpoints(workspace.cache, address)


def _record(scoring: Scoring, frozen: FrozenEncoder, workspace: Workspace, ledger: Ledger) -> None:
    records = {}
    for cell in scoring.cells:
        scored = workspace.find(cell.evaluate.address(workspace, frozen.id))
        if not scored:
            raise JobError(f"The score of {cell.evaluate.title} was removed from the cache during the run.")
        records[cell] = cell.record(workspace, frozen.artifact, scored)
    ledger.note_scored(scoring, scoring.first.fit_address(workspace, frozen.id), records)
