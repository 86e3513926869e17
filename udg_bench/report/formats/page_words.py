"""What the HTML page tells a reader who knows neither the benchmark nor its ids."""

from udg_bench.config import lookup
from udg_bench.data.datasets import DATASETS
from udg_bench.progress import enumerated, one_line
from udg_bench.report.notes import is_only_controls
from udg_bench.report.row_identity import CONTROLS
from udg_bench.report.table import AVERAGE, COMPUTE, GAIN, MEAN, MEAN_RANK, OVERALL, RANK, SEEDS, SOURCE_VAL, Table
from udg_bench.store.records import Record

OTHER_SETUPS = (
    "Papers use other models and budgets, so compare the order of their methods with ours, and not the levels."
)
_MEANINGS = {
    AVERAGE: "The mean accuracy over the targets",
    OVERALL: "The accuracy over all the targets' images together",
    f"{AVERAGE}, test split": "The mean accuracy over the targets' test splits",
    f"{OVERALL}, test split": "The accuracy over all the images of the targets' test splits",
    SOURCE_VAL: "The accuracy on the sources' validation images",
    GAIN: "Points above no pretraining from the same initialisation",
    SEEDS: "The number of seeds",
    RANK: "The place within the group",
    MEAN_RANK: "The mean place over the data sets",
    COMPUTE: "The counted work of one pretraining",
}
# For each kind of protocol: what follows the name of its data set, and what a method has to do.
_TASKS = {
    "cross-domain": (
        "across domains",
        "A method pretrains an image encoder without labels on the source domains. A classifier then learns from a "
        "share of their labels, and is scored on a target domain that neither has seen.",
    ),
    "in-domain": (
        "within domains",
        "A method pretrains an image encoder without labels on all domains. For each domain, a classifier then learns "
        "from its labels, and is scored on its held-out images.",
    ),
    "development": (
        "for choosing settings",
        "A method pretrains an image encoder without labels on all domains. A classifier is then scored on training "
        "images that it was not shown. These scores serve to choose settings, and are not results.",
    ),
}
_BUDGETS = {"epochs": "epochs", "steps": "steps", "tflop": "TFLOP"}


def _first_record(table: Table) -> Record | None:
    return next((row.results[0].record for row in table.rows if row.results), None)


def kind(table: Table) -> str:
    """The heading under which the menu offers it."""
    if not table.preset:
        return "Published only"
    return "Ablations" if table.is_ablation else "Comparisons"


def task_title(table: Table) -> str:
    """Such as "PACS across domains". A user's own protocol keeps its name."""
    if table.mean_over or table.protocol not in lookup.protocols():
        return one_line(table.task)
    protocol = lookup.protocol(table.protocol)
    data_set, own = DATASETS[protocol.dataset].title, table.protocol.removeprefix(f"{protocol.dataset}-")
    if protocol.dataset == "folder" or own == table.protocol:
        return one_line(table.task)
    title = f"{data_set} {_TASKS[protocol.kind][0]}"
    if protocol.ablation:
        title = f"{data_set}, ablation: {own.removeprefix('ablation-')}"
    elif own.startswith("cross-"):
        title += f", {own.removeprefix('cross-')}"
    return one_line(title + table.task.removeprefix(table.protocol))


def preset_title(table: Table) -> str:
    if not table.preset:
        return "as published"
    return one_line(f"{table.preset}, nothing pretrained" if is_only_controls(table) else table.preset)


def about(table: Table) -> str:
    """The task and the budget, from the records. A preset's description need not fit what was run under it."""
    first = _first_record(table)
    if not first:
        return "These numbers are copied from the papers that their headings name."
    sentences = [_TASKS[first.kind][1]] if first.kind in _TASKS else []
    if table.is_ablation:
        sentences.append("This ablation changes one method's settings, and keeps all else.")
    elif not table.mean_over and first.kind != "development":
        sentences.append(f"There are {first.n_classes} classes, and the targets are {enumerated(table.targets, 8)}.")
    if table.protocol not in lookup.protocols() and not table.mean_over:
        sentences.append(str(first.protocol_definition.dump().get("description") or ""))
    budgets = [
        row.results[0].record.settings["budget"] for row in table.rows if row.results and row.method not in CONTROLS
    ]
    lengths = {f"{own[key]:,g} {unit}" for own in budgets for key, unit in _BUDGETS.items() if own.get(key)}
    if lengths:
        sentences.append(
            f"A preset fixes the model and the budget: here, {' or '.join(sorted(lengths))} of pretraining."
        )
    elif not budgets:
        sentences.append("Nothing was pretrained under this preset: its rows score weights as they came.")
    return one_line(" ".join(filter(None, sentences)))


def meaning(table: Table, column: str) -> str:
    if table.mean_over and column == MEAN:
        return f"The mean over the {table.mean_over}"
    if table.mean_over and column in table.targets:
        return one_line(f"The mean accuracy over the targets, for {column}")
    if column in table.targets:
        return "The accuracy on the target" if table.is_ablation else one_line(f"The accuracy on {column}")
    if column in table.metrics:
        return "The evaluator's own measure, as the mean over the targets"
    return _MEANINGS.get(column, "")
