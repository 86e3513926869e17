"""Whether the data can support a run's cells, and what a user should know about it."""

from collections.abc import Sequence

from udg_bench.data.dataset import Dataset
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.runner.recording import Entry


def review(dataset: Dataset, entries: Sequence[Entry], progress: Progress) -> None:
    warnings = [f"This copy of {dataset.name} is not the official one: {dataset.departure}."] * bool(dataset.departure)
    warnings += [f"{domain} has no images of {_some(labels)}." for domain, labels in dataset.gaps().items()]
    for entry in entries:
        recipe, cell = entry.pretraining.row.recipe, entry.scoring.cell
        if recipe.table.uses_domains and len(cell.sources) < 2:
            raise UserError(
                f"{recipe.name} needs at least two source domains; {cell.target} leaves {len(cell.sources)}."
            )
    for scoring in {
        (entry.scoring.cell.target, entry.scoring.settings.labels): entry.scoring for entry in entries
    }.values():
        cell = scoring.cell
        if empty := [domain for domain in cell.sources if not dataset.pretraining_shards(domain)]:
            raise UserError(f"The source domain {empty[0]} has no readable train images.")
        taught, tested = ({sample.label for sample in subset} for subset in (scoring.labelled, scoring.test))
        if not tested:
            raise UserError(f"{cell.target} has no images to score: a class needs two to hold one out.")
        if len(taught) < 2:
            raise UserError(f"Scoring {cell.target} needs labels of two classes or more, and there are {len(taught)}.")
        if not taught & tested:
            raise UserError(
                f"{cell.target} shares no class with its sources: it has {_some(tested)}; they have {_some(taught)}."
            )
        if untaught := tested - taught:
            warnings.append(f"No label teaches {_some(untaught)}, so those images of {cell.target} count as errors.")
        if scoring.n_seen:
            warnings.append(
                f"{scoring.n_seen:,} of the scored images of {cell.target} are also source images. "
                "`udg-bench data check` lists them."
            )
    for warning in dict.fromkeys(warnings):
        progress.warn(warning)


def _some(labels: set[str] | list[str]) -> str:
    return ", ".join(sorted(labels)[:8]) + (f" and {len(labels) - 8} more" if len(labels) > 8 else "")
