"""One cell and seed of a run, and the record that it leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from udg_bench.config import field_names
from udg_bench.hashing import digest, plain
from udg_bench.recipes import Facts, Protocol
from udg_bench.runner.pretraining import Pretraining
from udg_bench.runner.scoring import Scoring
from udg_bench.store.cache import Artifact
from udg_bench.store.records import RECORD_VERSION, Record

_RESUMED_OLDER = "resumed_older_code"
_CELL = (
    *("method", "variant", "protocol", "kind", "data_sha256", "preset", "settings", "encoder", "init_sha256"),
    *("sources", "target", "label_fraction", "evaluator"),
)


@dataclass(frozen=True, eq=False)
class Entry:
    protocol: Protocol
    preset: str
    pretraining: Pretraining
    scoring: Scoring
    place: dict[str, Any] | None  # in an ablation's table
    protocol_targets: tuple[str, ...]  # what a full row of its table holds

    @property
    def title(self) -> str:
        method, cell = self.pretraining.row.recipe.name, self.scoring.cell
        return f"{method} for {cell.target} at {100 * cell.fraction:g}%, seed {self.scoring.seed}"

    @cached_property
    def description(self) -> Record:
        """The part of the record that is known before anything runs."""
        row, scoring, space = self.pretraining.row, self.scoring, self.scoring.space
        dataset, start, cell = space.dataset, space.start, scoring.cell
        settings = plain({"method": row.config, **row.settings.stated()})
        settings["backbone"] |= {"name": start.spec.name, "init": start.init}  # never a path
        return {
            "schema_version": RECORD_VERSION,
            "method": row.recipe.name,
            "variant": row.variant,
            "protocol": self.protocol.name,
            "kind": self.protocol.kind,
            "ablation": self.place,
            "dataset": dataset.name,
            "synthetic": dataset.synthetic,
            "data_sha256": dataset.sha256,
            "data_departure": dataset.departure,
            "n_skipped": len(dataset.unreadable),
            "n_classes": len(dataset.classes),
            "preset": self.preset,
            "backbone": start.spec.name,
            "init": start.init,
            "init_sha256": start.weights_sha256,
            "pooling": start.scored_spec.pooling,
            "seed": scoring.seed,
            "sources": list(cell.sources),
            "target": cell.target,
            "protocol_targets": list(self.protocol_targets),
            "label_fraction": cell.fraction,
            "evaluator": cell.evaluator,
            "n_labeled": len(scoring.labelled),
            "total": len(scoring.test),
            "n_seen": scoring.n_seen,
            "labels_sha256": scoring.labelled.sha256,
            "facts": {name: getattr(row.recipe.table, name) for name in field_names(Facts)},
            "settings": settings,
            "encoder": plain(start.scored_spec),
            "protocol_definition": {**plain(self.protocol), "data": None},  # never a path
        }

    @cached_property
    def cell_id(self) -> str:
        """The same for every seed of a cell."""
        identity = {key: self.description[key] for key in _CELL}
        return digest([identity, {key: value for key, value in (self.place or {}).items() if key in ("row", "column")}])

    def record(self, encoder: Artifact, score: Artifact) -> Record:
        score_address = self.scoring.address(encoder.info["encoder_id"])
        made = {"encoder": (encoder, self.pretraining.address), "score": (score, score_address)}
        older = [name for name, (used, now) in made.items() if used.code != now.code or used.info.get(_RESUMED_OLDER)]
        return {
            **self.description,
            **score.info["measures"],
            "encoder_sha256": encoder.info["encoder_sha256"],
            "encoder_id": encoder.info["encoder_id"],
            "pretraining": _job(encoder, ("encoder_id", "encoder_sha256")),
            "evaluation": _job(score, ("measures",)),
            "older_code": older,
            "created": max(encoder.created, score.created),
            "cell_id": self.cell_id,
            "id": digest([self.cell_id, self.scoring.seed, score_address.key, encoder.code, score.code, older]),
        }


def _job(artifact: Artifact, lifted: tuple[str, ...]) -> dict[str, Any]:
    return {**{key: value for key, value in artifact.info.items() if key not in lifted}, "code_sha256": artifact.code}
