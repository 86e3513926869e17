"""Run a pretraining: train the method, check the result, and put the encoder into the cache."""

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
    discard_on_invalid_weights,
    find_checkpoint,
    logging,
)
from udg_bench.runner.cost import MemoryStrategy
from udg_bench.runner.pretrain import ENCODER_FILE, Pretrain
from udg_bench.runner.trial import Equivalence, build_method, pretrain, scored_encoder, uses_shared_loop
from udg_bench.runner.workspace import Workspace
from udg_bench.store import migrations
from udg_bench.store.cache import Artifact
from udg_bench.store.checkpoints import Checkpoint

METHOD_FILE, LOSSES_FILE, DETAILS_FILE = "method.safetensors", "losses.json", "details.json"
MAX_DETAILS = 4096  # characters of JSON in a record


def make_encoder(job: Pretrain, workspace: Workspace) -> Artifact:
    """Return the job's encoder from the cache, training it first if needed."""
    address = job.address(workspace)
    found = workspace.find(address)
    if found:
        return found
    if not job.row.pretrains:
        initial = job.init.encoder(job.seed) if job.init.held is None else None
        facts = _initial_info(job, workspace)
        return workspace.cache.fetch(address, lambda folder: facts | _save_encoder(job, initial, folder, workspace))

    whole = job.whole
    with discard_on_invalid_weights(workspace.cache, whole.address(workspace)):
        method, training_info = _train_as_leader(whole, workspace)
        encoder = scored_encoder(method, whole.init.spec)
        _check_trained(whole, encoder)
    facts = _initial_info(whole, workspace) | training_info

    def write(folder: Path) -> dict[str, Any]:
        return facts | _save_method(whole, method, folder, workspace) | _save_encoder(whole, encoder, folder, workspace)

    workspace.cache.fetch(whole.address(workspace), write)
    discard_checkpoints(workspace.cache, whole.address(workspace))
    found = workspace.find(address)
    assert found
    return found


def train(job: Pretrain, workspace: Workspace, run: Training) -> Method:
    """Run this process's part of a training, without caching the encoder."""
    size = job.row.settings.backbone.decoded_size
    sources = Sources([workspace.pixels.rows(Subset.of(shards), size) for shards in job.images.shards.values()])
    job.place(sources, workspace)
    method = build_method(job.row, job.init.encoder(job.seed), run)
    pretrain(method, sources)
    return method


def _train_as_leader(job: Pretrain, workspace: Workspace) -> tuple[Method, dict[str, Any]]:
    """Train with checkpoints, logs and any followers. Return the method, and the record's facts about the training."""
    strategy = job.memory_strategy(workspace)
    run = strategy.apply(job.training(workspace))
    is_shared = uses_shared_loop(job.row.cls)
    wanted = [snapshot for snapshot in job.snapshots if not workspace.find(snapshot.address(workspace))]
    start = _resumable_checkpoint(job, workspace)
    if start and any(snapshot.steps_done <= start.step for snapshot in wanted):
        workspace.progress.note(f"{job.title} starts over, since --score-at asks for a step before its checkpoint.")
        discard_checkpoints(workspace.cache, job.address(workspace))
        start = None
    checkpoint = CacheCheckpointer(workspace, job.address(workspace), run.steps, start)

    def training_info() -> dict[str, Any]:
        return {
            "seconds": round(checkpoint.seconds, 2),
            "processes": run.group.size,
            "accumulate": run.accumulate,
            "compiled": run.compile,
            **checkpoint.facts,
            "recompute": run.recompute,
        }

    def keep_snapshots(step: int, method: Any) -> None:
        """Cache the encoder for `--score-at`. This runs before the step's checkpoint, so a kill loses none."""
        for snapshot in (snapshot for snapshot in wanted if snapshot.steps_done == step):
            info = training_info()
            with checkpoint.untimed():
                _keep_snapshot(snapshot, method, info, workspace)

    with (
        logging(checkpoint, job.task, job.row, job.batch_size, job.images.all) as logger,
        workspace.progress.task(job.task, run.steps) as advance,
        workspace.processes.working_on(partial(_train_as_follower, job, strategy))
        if is_shared
        else nullcontext(ALONE) as group,
    ):
        run = replace(run, advance=advance, group=group)
        if is_shared:
            logger.on_step = keep_snapshots
            run = replace(run, checkpoint=checkpoint, logger=logger)
        method = train(job, workspace, run)
    return method, training_info()


def _keep_snapshot(snapshot: Pretrain, method: Method, training_info: dict[str, Any], workspace: Workspace) -> None:
    encoder = scored_encoder(method, snapshot.init.spec)
    facts = _initial_info(snapshot, workspace) | training_info
    workspace.cache.fetch(
        snapshot.address(workspace), lambda folder: facts | _save_encoder(snapshot, encoder, folder, workspace)
    )


def _train_as_follower(job: Pretrain, strategy: MemoryStrategy, workspace: Workspace) -> None:
    """Join a training under torchrun, on any rank but 0."""
    train(job, workspace, replace(strategy.apply(job.training(workspace)), group=workspace.processes.group))


def _resumable_checkpoint(job: Pretrain, workspace: Workspace) -> Checkpoint | None:
    """Find a checkpoint. It holds only parameters and buffers, so a user's method must prove to need no more."""
    address = job.address(workspace)
    aliases = migrations.checkpoint_aliases(address.aliases, job.init.has_fused_batch_norm)
    found = find_checkpoint(workspace, replace(address, aliases=aliases))
    if not found or job.row.is_built_in:
        return found
    problem = Equivalence(job.row, job.init, job.training(workspace)).resuming()
    if problem:
        workspace.progress.warn(f"{job.title} starts over, although it has a checkpoint: {problem}.")
        return None
    return found


def _check_trained(job: Pretrain, encoder: Encoder) -> None:
    if not all(tensor.float().isfinite().all() for tensor in encoder.weights().values()):
        raise DivergedError(f"the weights are not finite after step {job.steps}; try a lower learning rate")
    if encoder.identity() == job.init.identity(job.seed):
        raise DivergedError("pretraining left the encoder unchanged; `udg-bench check-method` may tell why")


def _initial_info(job: Pretrain, workspace: Workspace) -> dict[str, Any]:
    """Return the cache's and the records' facts about an encoder, before training adds to them."""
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
    """Save an encoder. A user's own module or feature file has none to save."""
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
    """Keep as many of a method's details as fit into a record."""
    sizes = {key: len(json.dumps({key: value})) for key, value in details.items()}
    keys = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[key] for key in keys)
    return {key: details[key] for key, total in zip(keys, totals, strict=True) if total <= MAX_DETAILS}
