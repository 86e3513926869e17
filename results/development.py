"""The trials on Photo-Art-50 that choose the settings of the `small` preset.

    python results/development.py --data DIR [--precision bf16] [METHOD or TRIAL ...]

It runs each trial that has no line in development.csv, or only those that are named. Then it
writes the tables of development.md. Without --data it writes only the tables.
"""

import argparse
import csv
import re
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import udg_bench
from udg_bench.config import lookup

HERE = Path(__file__).resolve().parent
SCORES, PAGE = HERE / "development.csv", HERE / "development.md"
RATES = (0.01, 0.1)
CONTROL = "no-pretrain"
FRACTIONS = {"linear": (2, 10, 100), "finetune": (100,)}


@dataclass(frozen=True)
class Trial:
    method: str
    settings: dict[str, object] = field(default_factory=dict)
    evaluator: str = "linear"

    @property
    def changes(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.settings.items())

    @property
    def name(self) -> str:
        return f"{self.method} {self.evaluator} {self.changes}".strip()


def at_rate(method: str, rate: float) -> Trial:
    return Trial(method, {"optimizer.encoder_rate": rate})


def tuned(method: str, lr: float, layer_decay: float) -> Trial:
    return Trial(method, {"finetune.lr_imported": lr, "finetune.layer_decay": layer_decay}, "finetune")


def floored(backbone: str | None, min_std: float) -> Trial:
    other = {"backbone.name": backbone, "backbone.image_size": 224} if backbone else {}
    return Trial(CONTROL, {**other, "linear.min_std": min_std})


METHODS = [name for name in lookup.built_in_methods() if name not in (CONTROL, "erm")]
MEAN_POOLING = {"backbone.scored_pooling": "mean"}
TABLES = {
    "backbone": [
        Trial(CONTROL, {"backbone.image_size": 96}),
        Trial(CONTROL),
        Trial(CONTROL, {"backbone.image_size": 160}),
        Trial(CONTROL, MEAN_POOLING),
    ],
    "fine-tuning": [tuned(CONTROL, 5e-5, 1.0), tuned(CONTROL, 1.5e-4, 1.0), tuned(CONTROL, 3e-4, 0.75)],
    "floor": [
        floored(backbone, min_std)
        for backbone in (None, "resnet18.a1_in1k", "resnet50.a1_in1k")
        for min_std in (0, 0.03, 0.1, 0.3)
    ],
    "masked": [
        Trial(CONTROL),
        at_rate("dimae", 0.1),
        Trial("dimae", {"optimizer.encoder_rate": 0.1, "budget.steps": 900, "optimizer.heads_first": 0.8333}),
        Trial(CONTROL, MEAN_POOLING),
        Trial("dimae", {"optimizer.encoder_rate": 0.1, **MEAN_POOLING}),
        Trial(CONTROL, evaluator="finetune"),
        Trial("dimae", {"optimizer.encoder_rate": 0.1}, "finetune"),
    ],
    "queue": [
        Trial(CONTROL),
        *(at_rate("swav", rate) for rate in RATES),
        *(Trial("swav", {"optimizer.encoder_rate": rate, "method.queue_from": 0.075}) for rate in RATES),
    ],
}
GRID = [at_rate(method, rate) for method in METHODS for rate in RATES]


def read_scores() -> dict[str, dict[int, float]]:
    """Return the accuracies by trial and label percentage."""
    scores: dict[str, dict[int, float]] = {}
    with SCORES.open(encoding="utf-8", newline="") as file:
        for line in csv.DictReader(file):
            scores.setdefault(line["trial"], {})[int(line["labels"])] = float(line["accuracy"])
    return scores


def measure(trial: Trial, data: str, precision: str) -> None:
    fractions = FRACTIONS[trial.evaluator]
    records = udg_bench.run(
        trial.method,
        "photo-art-50-dev",
        data=data,
        preset="small",
        precision=precision,
        evaluator=trial.evaluator,
        fractions=fractions,
        overrides=trial.settings,
    )
    with SCORES.open("a", encoding="utf-8", newline="") as file:
        for percent in fractions:
            accuracy = records["accuracy"][records["label_fraction"] == percent / 100].mean()
            csv.writer(file, lineterminator="\n").writerow([trial.name, percent, f"{accuracy:.2f}"])


def chosen_rates(scores: dict[str, dict[int, float]]) -> dict[str, float]:
    """Return the learning rate with the best mean over the label fractions, for each method that has tried them all."""
    chosen = {}
    for method in METHODS:
        if all(at_rate(method, rate).name in scores for rate in RATES):
            means = {rate: fmean(scores[at_rate(method, rate).name].values()) for rate in RATES}
            chosen[method] = max(RATES, key=means.__getitem__)
    return chosen


def table(trials: list[Trial], scores: dict[str, dict[int, float]], bold: list[Trial]) -> str:
    lines = ["| Method | Evaluator | `--set` | 2% | 10% | 100% | Mean |", "|---|---|---|---|---|---|---|"]
    for trial in trials:
        own = scores.get(trial.name)
        if not own:
            continue
        cells = [f"{own[percent]:.1f}" if percent in own else "" for percent in FRACTIONS["linear"]]
        mean = f"{fmean(own.values()):.1f}" if len(own) > 1 else ""
        if trial in bold:
            mean = f"**{mean}**"
        changes = f"`{trial.changes}`" if trial.changes else ""
        lines.append("| " + " | ".join([f"`{trial.method}`", trial.evaluator, changes, *cells, mean]) + " |")
    return "\n".join(lines)


def page() -> str:
    scores = read_scores()
    winners = [at_rate(method, rate) for method, rate in chosen_rates(scores).items()]
    tables = {name: table(trials, scores, []) for name, trials in TABLES.items()}
    tables["rates"] = table([Trial(CONTROL), *GRID], scores, winners)
    marked = re.compile(r"(<!-- table (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", PAGE.read_text(encoding="utf-8"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if options.data:
        for trial in [*(trial for trials in TABLES.values() for trial in trials), *GRID]:
            is_asked = not options.names or trial.method in options.names or trial.name in options.names
            if is_asked and trial.name not in read_scores():
                measure(trial, options.data, options.precision)
    PAGE.write_text(page(), encoding="utf-8")


if __name__ == "__main__":
    main()
