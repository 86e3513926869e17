"""Recompute a record from the settings that it holds."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from udg_bench.config.parse import MAX_SEED
from udg_bench.config.recipes import Protocol
from udg_bench.config.schema import build, dotted
from udg_bench.engine.group import launched_size
from udg_bench.errors import UserError
from udg_bench.hashing import digest
from udg_bench.nn.architectures import is_plain_vit
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.progress import Progress, tuned
from udg_bench.report.commands import weights_file
from udg_bench.runner.graph import Graph
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.run import run_plan
from udg_bench.runner.spec import RunSpec
from udg_bench.store.cache import Cache
from udg_bench.store.migrations import recorded_options
from udg_bench.store.records import Named, Planned, Record, Work
from udg_bench.weights.files import HUB_PREFIX

_MOST_THREADS = 256
# The inputs that must match the record before any training, each with the message for a mismatch.
_INPUTS = {
    "data_sha256": "This copy of the data is not the record's. Name the right one with --data.",
    "init_sha256": "These initial weights are not the record's. Name the right ones with --init.",
    "pretrain_data": "This is not the data that the record was pretrained on. Name that with --pretrain-data.",
    "label_list": "This list names other images than the record's. Name the right one with --labels.",
    "labels_sha256": "This udg-bench draws other labels than the record's.",
}


@dataclass(frozen=True)
class Verdict:
    agrees: bool
    same_weights: bool
    tolerance: float
    changes: list[str]  # to code, libraries and hardware since the record was made
    recorded: Record
    repeated: Record

    def dump(self) -> dict[str, Any]:
        return vars(self) | {"recorded": self.recorded.dump(), "repeated": self.repeated.dump()}

    def lines(self) -> Iterator[str]:
        for name, record in (("recorded", self.recorded), ("repeated", self.repeated)):
            score = f"{record.correct:,} of {record.total:,} ({record.accuracy:.2f}%)"
            if len(record.draws) > 1:
                score = f"{record.accuracy:.2f}% over {len(record.draws)} draws of labels"
            yield f"{name}  {score}, weights {record.encoder_sha256[:12]}"
        gap = self.repeated.accuracy - self.recorded.accuracy
        weights = "the same weights, bit for bit" if self.same_weights else "other weights"
        if abs(gap) < 1e-9:
            yield f"It agrees: the same score, from {weights}."
        elif self.agrees:
            yield f"It agrees within {self.tolerance:g} points: {gap:+.2f}, from {weights}."
        else:
            yield f"It does NOT agree: {gap:+.2f} points, from {weights}."
        tuning = self.recorded.tuning
        if tuning:
            yield f"The record is {tuned(tuning.rule, tuning.trials)}. This repeated its winner, and not the search."
        if not (self.agrees and self.same_weights):
            yield f"Changed since the record: {'; '.join(self.changes) or 'nothing that it names'}."


def repeat(record: Record, tolerance: float, progress: Progress, init: str | None, **chosen: Any) -> Verdict:
    """Repeat a record in an empty cache inside the user's, which is kept only while the work is unfinished."""
    if launched_size() > 1:
        raise UserError("rerun uses one process: leave out torchrun.")
    cache = Cache(chosen["cache"])
    scratch = cache.root / "reruns" / digest(record.id)[:32]
    spec = replace(_spec(record, init, chosen), scratch=scratch)
    plan = make_plan(spec, open_workspace(spec, progress))
    (cell,) = (cell for cell in plan.graph.cells if cell.planned.progress == record.progress)
    plan, planned = replace(plan, graph=Graph((cell,))), cell.planned
    for key, problem in _INPUTS.items():
        if _digest(planned, key) != _digest(record, key):
            raise UserError(problem)
    threads = torch.get_num_threads()
    # The last bits of a sum depend on the number of threads.
    torch.set_num_threads(max(1, min(_trained(record).hardware.threads, _MOST_THREADS)))
    try:
        with cache.in_use():
            outcome = run_plan(plan)
    finally:
        torch.set_num_threads(threads)
    shutil.rmtree(scratch, ignore_errors=True)
    outcome.raise_failures()
    new = outcome.records[0].changed(variant=record.variant)
    agrees, same = abs(new.accuracy - record.accuracy) <= tolerance + 1e-9, new.encoder_sha256 == record.encoder_sha256
    return Verdict(agrees, same, tolerance, list(dict.fromkeys(_changes(record, new))), record, new)


def _trained(record: Record) -> Work:
    """Return the first training that a record depends on."""
    return record.pretraining if record.pretraining.steps else record.evaluation


def _digest(record: Planned, key: str) -> str | None:
    value = getattr(record, key)
    return value.sha256 if isinstance(value, Named) else cast("str | None", value)


def _spec(record: Record, init: str | None, chosen: dict[str, Any]) -> RunSpec:
    """Build a request with every setting explicit, so that today's presets and recipes have no effect."""
    if record.init.startswith(("module:", "features:")):
        raise UserError("This record scored a module or a file of features. Repeat it with `evaluate`.")
    name = weights_file(record.init)
    if name and not (init or Path(name).exists()):
        raise UserError(f"This record began from the weights in {name}. Say where that is with --init.")
    options = recorded_options(record)
    inputs = {
        "labels": options.get("labels", []),
        "pretrain_data": record.pretrain_data and [record.pretrain_data.name],
    }
    for key, names in inputs.items():
        flag = "--" + key.replace("_", "-")
        if names and not (chosen[key] or all(Path(name).exists() for name in names)):
            raise UserError(f"This record was made with {flag} {', '.join(names)}. Say where that is with {flag}.")
    labels = (chosen["labels"] or inputs["labels"]) if record.label_list else ()
    pretrain_data = record.pretrain_data and (chosen["pretrain_data"] or record.pretrain_data.name)
    chosen = chosen | {"labels": tuple(labels), "pretrain_data": pretrain_data, "device": chosen["device"] or "auto"}
    if not 0 <= record.seed <= MAX_SEED:
        raise UserError(f"A seed is a whole number from 0 to {MAX_SEED}, not {record.seed}.")
    settings = dotted(record.settings) | {"backbone.init": init or name or record.init}
    if name or record.init.startswith(HUB_PREFIX):
        settings |= _facts_of_weights(record)
    definition = record.protocol_definition.dump()
    definition |= {"ablation": None, "presets": {}, "data": None, "evaluator": None}
    return RunSpec(
        methods=(record.method,),
        protocol=build(Protocol, definition),
        name=record.name,
        preset=record.preset,
        seeds=(record.seed,),
        targets=(record.target,),
        fractions=(float(f"{100 * record.label_fraction:.12g}"),) if record.label_fraction else (),
        shots=(record.shots,) if record.shots else (),
        evaluator=(record.evaluator,),
        score_at=(record.progress,) if record.progress < 100 else (),
        overrides={k: v for k, v in settings.items() if record.pretraining.steps or not k.startswith("optimizer.")},
        verbatim=True,
        allow_seen_target=bool(options.get("allow-seen-target"))
        or record.n_copies is None,  # the latter kept any copies
        unlabeled=tuple(options.get("unlabeled", ())),
        literal_names=bool(options.get("literal-names")),
        skip_unreadable=bool(record.n_skipped),
        accumulate=record.pretraining.accumulate,
        precision=_trained(record).precision if _trained(record).hardware.device == "cpu" else "auto",
        **chosen,
    )


def _facts_of_weights(record: Record) -> dict[str, Any]:
    """Return the settings with which the record ran its weights, since a bare checkpoint does not hold them."""
    spec, stated = EncoderSpec.from_json(record.encoder), record.settings["backbone"]
    facts: dict[str, Any] = {}
    if stated["normalization"] == "auto":
        facts |= {"backbone.mean": spec.mean, "backbone.std": spec.std}
    if spec.is_transformers or not is_plain_vit(spec.name):
        return facts
    with torch.device("meta"):
        facts |= {"backbone.heads": Encoder(spec).heads, "backbone.norm_eps": spec.norm_eps}
    if stated["pooling"] == "auto" and "scored_pooling" not in stated and spec.pooling in ("mean", "token"):
        facts["backbone.pooling"] = spec.pooling
    return facts


def _changes(old: Record, new: Record) -> Iterator[str]:
    if old.facts.version != new.facts.version:
        yield f"{old.method} version {old.facts.version} is now {new.facts.version}"
    for part in ("pretraining", "evaluation"):
        before, now = getattr(old, part), getattr(new, part)
        if before.code_sha256 != now.code_sha256:
            yield f"the code of its {part}"
        facts = [
            job.versions
            | {"device": job.hardware.device, "processor": job.hardware.name, "threads": job.hardware.threads}
            | {"precision": job.precision, "processes": getattr(job, "processes", 1)}
            for job in (before, now)
        ]
        yield from (f"{k} {facts[0].get(k)} is now {v}" for k, v in facts[1].items() if facts[0].get(k) != v)
