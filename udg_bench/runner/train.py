"""Carrying out a pretraining: training, checking what came of it, and putting that into the cache."""

import itertools
import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save

from udg_bench.data.sampler import Sources
from udg_bench.data.subsets import Subset
from udg_bench.engine.group import ALONE
from udg_bench.engine.snapshot import details_of, tensors_of
from udg_bench.errors import DivergedError
from udg_bench.methods.base import Method, Training
from udg_bench.nn.encoder import Encoder
from udg_bench.runner.checkpoint import (
    CacheCheckpointer,
    discard_checkpoints,
    discarding_if_unsound,
    find_checkpoint,
)
from udg_bench.runner.logger import logging
from udg_bench.runner.memory import Saving
from udg_bench.runner.pretrain import ENCODER_FILE, Pretrain, Snapshots
from udg_bench.runner.trial import Equivalence, build_method, pretrain, scored_encoder, uses_shared_loop
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Artifact
from udg_bench.store.checkpoints import Checkpoint

METHOD_FILE, LOSSES_FILE, DETAILS_FILE = "method.safetensors", "losses.json", "details.json"
MAX_DETAILS = 4096  # characters of JSON in a record


def make_encoder(job: Pretrain, workspace: Workspace) -> Artifact:
    """The job's encoder in the cache, which is trained unless it is there already."""
    address = job.address(workspace)
    found = workspace.find(address)
    if found:
        return found
    if not job.row.pretrains:
        initial = job.init.encoder(job.seed) if job.init.held is None else None
        facts = _first_facts(job, workspace)
        return workspace.cache.fetch(address, lambda folder: facts | _save_encoder(job, initial, folder, workspace))

    whole = job.whole
    with discarding_if_unsound(workspace.cache, whole.address(workspace)):
        method, how = _lead(whole, workspace)
        encoder = scored_encoder(method, whole.init.spec)
        _check(whole, encoder)
    facts = _first_facts(whole, workspace) | how

    def write(folder: Path) -> dict[str, Any]:
        return facts | _save_method(whole, method, folder, workspace) | _save_encoder(whole, encoder, folder, workspace)

    workspace.cache.fetch(whole.address(workspace), write)
    discard_checkpoints(workspace.cache, whole.address(workspace))
    found = workspace.find(address)
    assert found
    return found


def train(job: Pretrain, workspace: Workspace, run: Training) -> Method:
    """This process's part of the training, without the cache of encoders."""
    size = job.row.settings.backbone.decoded_size
    sources = Sources([workspace.pixels.rows(Subset.of(shards), size) for shards in job.images.shards.values()])
    job.place(sources, workspace)
    method = build_method(job.row, job.init.encoder(job.seed), run)
    pretrain(method, sources)
    return method


def _lead(job: Pretrain, workspace: Workspace) -> tuple[Method, dict[str, Any]]:
    """Train with a checkpoint, a log and any other processes. Returns the method, and how it was computed."""
    saving = job.saving(workspace)
    run = saving.of(job.training(workspace))
    is_shared = uses_shared_loop(job.row.cls)
    wanted = [snapshot for snapshot in job.snapshots if not workspace.find(snapshot.address(workspace))]
    start = _checkpoint(job, workspace)
    if start and any(snapshot.steps_done <= start.step for snapshot in wanted):
        workspace.progress.note(f"{job.title} starts over, since --score-at asks for a step before its checkpoint.")
        discard_checkpoints(workspace.cache, job.address(workspace))
        start = None
    checkpoint = CacheCheckpointer(workspace, job.address(workspace), run.steps, start)

    def how() -> dict[str, Any]:
        return {
            "seconds": round(checkpoint.seconds, 2),
            "processes": run.group.size,
            "accumulate": run.accumulate,
            "compiled": run.compile,
            **checkpoint.facts,
            "recompute": run.recompute,
        }

    def keep(snapshot: Pretrain, method: Method) -> None:
        facts = how()
        with checkpoint.untimed():
            _keep_snapshot(snapshot, method, facts, workspace)

    with (
        logging(checkpoint, job.task, job.row, job.batch_size, job.images.all) as logger,
        workspace.progress.task(job.task, run.steps) as advance,
        workspace.processes.working_on(partial(_assist, job, saving)) if is_shared else nullcontext(ALONE) as group,
    ):
        run = replace(run, advance=advance, group=group)
        if is_shared:
            run = replace(run, checkpoint=checkpoint, logger=Snapshots(logger, wanted, keep))
        method = train(job, workspace, run)
    return method, how()


def _keep_snapshot(snapshot: Pretrain, method: Method, how: dict[str, Any], workspace: Workspace) -> None:
    encoder = scored_encoder(method, snapshot.init.spec)
    facts = _first_facts(snapshot, workspace) | how
    workspace.cache.fetch(
        snapshot.address(workspace), lambda folder: facts | _save_encoder(snapshot, encoder, folder, workspace)
    )


def _assist(job: Pretrain, saving: Saving, workspace: Workspace) -> None:
    """Under torchrun, the part of every process but the first."""
    train(job, workspace, replace(saving.of(job.training(workspace)), group=workspace.processes.group))


def _checkpoint(job: Pretrain, workspace: Workspace) -> Checkpoint | None:
    """State outside parameters and buffers is in no checkpoint, so a user's method must show that it has none."""
    address = job.address(workspace)
    if job.init.has_fused_batch_norm:  # on several GPUs, releases trained such a backbone without its activations
        address = replace(address, aliases=frozenset())
    found = find_checkpoint(workspace, address)
    if not found or job.row.is_built_in:
        return found
    problem = Equivalence(job.row, job.init, job.training(workspace)).resuming()
    if problem:
        workspace.progress.warn(f"{job.title} starts over, although it has a checkpoint: {problem}.")
        return None
    return found


def _check(job: Pretrain, encoder: Encoder) -> None:
    if not all(tensor.float().isfinite().all() for tensor in encoder.weights().values()):
        raise DivergedError(f"the weights are not finite after step {job.steps}; try a lower learning rate")
    if encoder.identity() == job.init.identity(job.seed):
        raise DivergedError("pretraining left the encoder unchanged; `udg-bench check-method` may tell why")


def _first_facts(job: Pretrain, workspace: Workspace) -> dict[str, Any]:
    """What the cache and the records say of an encoder, before any training adds to it."""
    return {
        "encoder_id": job.init.identity(job.seed),
        "encoder_sha256": job.init.weights_sha256,
        "steps": job.steps_done,
        "batch_size": job.batch_size if job.steps else 0,
        "images_seen": job.steps_done * job.batch_size,
        "tflop": job.tflop,
        "seconds": 0.0,
        "details": {},
        **workspace.environment(),
        "precision": job.device(workspace).precision,
    }


def _save_encoder(job: Pretrain, encoder: Encoder | None, folder: Path, workspace: Workspace) -> dict[str, Any]:
    """A user's own module or file of features leaves no `encoder` here."""
    if encoder is None:
        return {}
    encoder.seen = job.seen(workspace).text()
    encoder.save(folder / ENCODER_FILE)
    return {"encoder_id": encoder.identity(), "encoder_sha256": encoder.sha256()}


def _save_method(job: Pretrain, method: Method, folder: Path, workspace: Workspace) -> dict[str, Any]:
    (folder / METHOD_FILE).write_bytes(save(tensors_of(method)))
    (folder / LOSSES_FILE).write_text(json.dumps([float(loss) for loss in method.losses]), encoding="utf-8")
    details = details_of(method)
    text = json.dumps(details)
    if len(text) > MAX_DETAILS:
        (folder / DETAILS_FILE).write_text(text, encoding="utf-8")
        kept = workspace.cache.folder(job.address(workspace)) / DETAILS_FILE
        workspace.progress.warn(f"The details of {job.title} are too large for a record. All of them are in {kept}.")
        details = _smallest(details) if isinstance(details, dict) else {}
    return {"details": details}


def _smallest(details: dict[str, Any]) -> dict[str, Any]:
    """As many of a method's details as fit into a record."""
    sizes = {key: len(json.dumps({key: value})) for key, value in details.items()}
    keys = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[key] for key in keys)
    return {key: details[key] for key, total in zip(keys, totals, strict=True) if total <= MAX_DETAILS}
