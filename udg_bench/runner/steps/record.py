"""The record that one cell and seed leaves."""

from dataclasses import dataclass
from typing import Any

from udg_bench.hashing import digest
from udg_bench.protocols.cells import Cell
from udg_bench.runner.steps.evaluate import Evaluate
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Address, Artifact
from udg_bench.store.predictions import keep_paths
from udg_bench.store.records import Planned, Record

_RESUMED_OLDER = "resumed_older_code"
_UNMEASURED = {"balanced_accuracy": None, "per_class": None, "hits": None}  # by older code


@dataclass(frozen=True, eq=False)
class PlannedCell:
    """One cell of one row and seed: what is known of its record, and the evaluation that gives the rest."""

    cell: Cell
    planned: Planned
    evaluate: Evaluate
    paths: list[str]  # of the scored images, within the data set's folder
    is_trial: bool = False  # its record goes to the search, and is kept nowhere

    def divergence_address(self, workspace: Workspace) -> Address:
        encoder = self.evaluate.pretrain.address(workspace)
        fit = self.evaluate.fit_address(workspace, digest([encoder.key, self.planned.encoder]))
        return Address("diverged", fit.key, digest([encoder.code, fit.code]))

    def note_divergence(self, workspace: Workspace, message: str) -> None:
        """A trial has lost for good. Any other job is tried again by the next run."""
        if self.is_trial:
            workspace.cache.fetch(self.divergence_address(workspace), lambda folder: {"message": message})

    def record(self, workspace: Workspace, encoder: Artifact, score: Artifact) -> Record:
        planned, test = self.planned, self.evaluate.split.test
        score_address = self.evaluate.address(workspace, encoder.info["encoder_id"])
        made = {"encoder": (encoder, self.evaluate.pretrain.address(workspace)), "score": (score, score_address)}
        older = [
            name
            for name, (used, now) in made.items()
            if not now.is_its_code(used.code) or used.info.get(_RESUMED_OLDER)
        ]
        accuracy = score.info["measures"]["accuracy"]  # part of the id, since another kind of CPU can give another
        fields = {
            **planned.dump(),
            **_UNMEASURED,
            "draws": [accuracy],
            **score.info["measures"],
            "encoder_sha256": encoder.info["encoder_sha256"],
            "encoder_id": encoder.info["encoder_id"],
            "pretraining": _work(encoder, ("encoder_id", "encoder_sha256")),
            "evaluation": {**_work(score, ("measures",)), "key": score_address.key},
            "older_code": older,
            "created": max(encoder.created, score.created),
            "cell_id": planned.cell,
            "id": digest([planned.cell, planned.seed, score_address.key, encoder.code, score.code, older, accuracy]),
        }
        record = Record.model_validate(fields)
        if self.is_trial:
            return record
        keep_paths(workspace.cache, test.sha256, self.paths)
        workspace.cache.touch(encoder)
        workspace.cache.touch(score)
        return workspace.results.write(record) if workspace.results else record


def _work(artifact: Artifact, lifted: tuple[str, ...]) -> dict[str, Any]:
    return {**{key: value for key, value in artifact.info.items() if key not in lifted}, "code_sha256": artifact.code}
