"""Train a classifier on every domain of a dataset, as one cell of a run, and write its model folder."""

import re
from dataclasses import replace
from pathlib import Path

from udg_bench.config import lookup
from udg_bench.config.recipes import Protocol
from udg_bench.data.pixels import fit_value_ranges
from udg_bench.engine.group import launched_size
from udg_bench.errors import UserError
from udg_bench.nn.classifier import WEIGHTS_FILE, Classifier
from udg_bench.progress import Progress, join_names, one_line, plural
from udg_bench.report.commands import format_command, row_options
from udg_bench.report.row_identity import Result
from udg_bench.runner.graph import Graph
from udg_bench.runner.launch.worker import follow
from udg_bench.runner.plan import Plan, make_plan, open_workspace
from udg_bench.runner.run import Outcome, run_plan
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.workspace import is_follower
from udg_bench.store.cache import Address
from udg_bench.store.records import Record
from udg_bench.tools.export import check_free, loading_code, write_model

NOT_A_NEW_DOMAIN = "This is not accuracy on a new domain, which is usually lower. `udg-bench run` measures that."
_FOR_BENCHMARKS = ("targets", "tune", "score_at", "name", "results", "missing")


def fit(spec: RunSpec, out: Path, progress: Progress) -> tuple[Classifier | None, Outcome]:
    """Return the classifier that was written to `out`, and its run. A dry run writes none."""
    check_free(out)
    spec = _fit_spec(spec)
    workspace = open_workspace(spec, progress, launched_size())
    if is_follower():
        follow(workspace)
        return None, Outcome()
    with workspace.processes.leading():
        plan = _keeping_the_classifier(make_plan(spec, workspace))
        outcome = run_plan(plan, spec.dry_run)
    outcome.raise_failures()
    if spec.dry_run:
        return None, outcome

    (record,), (cell,) = outcome.records, plan.graph.cells
    scored = workspace.cache.find(Address("scores", record.evaluation.key or "", record.evaluation.code_sha256))
    assert scored
    model = Classifier.load(scored.folder / WEIGHTS_FILE)
    model.validation_accuracy = record.accuracy
    training = {sample.path for sample in cell.evaluate.split.sources.all}
    samples = [sample for sample in plan.dataset.samples if sample.domain in record.sources]
    model.value_ranges = fit_value_ranges(samples, [s for s in samples if s.path in training], workspace.cache)
    write_model(model, out, _model_card(model, record))
    return model, outcome


def _fit_spec(spec: RunSpec) -> RunSpec:
    """Turn a request into a run with one cell. A protocol gives only its dataset, classes and presets."""
    for name in _FOR_BENCHMARKS:
        if getattr(spec, name):
            raise UserError(f"fit trains one model and keeps no record, so it takes no {name}. Use `run` for that.")
    if not (spec.data or spec.protocol):
        raise UserError("Give --data, the folder or CSV file of your labeled images.")
    for name in ("methods", "seeds", "init", "evaluator", "fractions", "shots"):
        if len(getattr(spec, name)) > 1 or getattr(spec, name) == ("all",):
            raise UserError(f"fit trains one model, so give one value for {name}. `udg-bench run` compares several.")
    protocol = lookup.protocol(spec.protocol) if spec.protocol else Protocol("fit")
    protocol = replace(protocol, kind="fit", targets=(), fractions=(), finetune_from=None, ablation=None)
    overrides = {**spec.overrides, "labels.draws": 1}
    return replace(spec, protocol=protocol, evaluator=spec.evaluator or ("linear",), overrides=overrides)


def _keeping_the_classifier(plan: Plan) -> Plan:
    (cell,) = plan.graph.cells
    if not hasattr(cell.evaluate.evaluator.cls, "classifier"):
        raise UserError(f"The evaluator {cell.planned.evaluator} gives no model to save. Choose linear or finetune.")
    return replace(plan, graph=Graph((replace(cell, evaluate=replace(cell.evaluate, keeps_classifier=True)),)))


def validation_text(record: Record) -> str:
    images = plural(record.total, "held-out image")
    return f"Validation accuracy: {record.accuracy:.1f}% on {images} of the training domains."


def _model_card(model: Classifier, record: Record) -> str:
    def code(text: str) -> str:
        """Format a user's text so that Markdown and HTML in it stay text."""
        fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
        return f"{fence} {one_line(text)} {fence}" if "`" in text else f"`{one_line(text)}`"

    options = row_options(Result(record))
    options |= {"protocol": record.protocol != "fit" and options["protocol"], "data": record.data_name}
    options |= {"set": [text for text in options["set"] if text != "labels.draws=1"], "seeds": record.seed}
    size, work = model.encoder.image_size, record.pretraining
    pretraining = f"{code(record.method)}, {work.steps:,} steps, without labels" if work.steps else "none"
    versions = ", ".join(f"{name} {work.versions[name]}" for name in ("udg-bench", "torch", "timm"))
    facts = {
        "Classes": ", ".join(map(code, model.classes)),
        "Domains": join_names(list(map(code, record.sources)), len(record.sources)),
        "Backbone": f"{code(record.backbone)}, with initial weights {code(record.init)}",
        "Pretraining": pretraining,
        "Classifier": f"{'fine-tuned' if record.evaluation.steps else 'linear probe'}, {record.n_labeled:,} labels",
        "Input": f"RGB, resized to {size} x {size} (bicubic, no crop), and normalized as in `config.json`",
        **{
            f"{depth} images": f"{low:g} is black and {high:g} is white"
            for depth, (low, high) in model.value_ranges.items()
        },
        "Command": code(format_command("fit", options)),
        "Versions": versions,
    }
    blocks = [
        "---\npipeline_tag: image-classification\n---",
        "# Image classifier",
        f"{validation_text(record)} {NOT_A_NEW_DOMAIN}",
        "\n".join(f"- **{name}:** {text}" for name, text in facts.items()),
        f"```python\nmodel = {loading_code(model, Path())}\n```",
        "The licenses of the initial weights and of the training images may apply to this model.",
    ]
    return "\n\n".join(blocks) + "\n"
