"""The images of a run: for each choice of sources, and from `--labels` and `--pretrain-data`.

Which images each cell pretrains on, learns labels from and scores.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from udg_bench.config.settings import Labels
from udg_bench.data.catalog import Catalog
from udg_bench.data.dataset import UNLABELLED, Dataset, Sample, Shard
from udg_bench.data.io.label_lists import read_label_list
from udg_bench.data.separation import Separated, separate
from udg_bench.data.subsets import Subset
from udg_bench.errors import UserError, listing
from udg_bench.hashing import digest
from udg_bench.protocols.cells import Amount, Cell
from udg_bench.protocols.tuning import HELD_OUT_SHARE, TRIAL_SEED, Fold
from udg_bench.runner.evaluate import Split
from udg_bench.runner.pretrain import Images
from udg_bench.runner.spec import RunSpec
from udg_bench.runner.workspace import Workspace
from udg_bench.store.cache import Cache
from udg_bench.store.records import Named


def images_of(dataset: Dataset, domains: Sequence[str]) -> Images:
    return Images({domain: dataset.pretraining_shards(domain) for domain in domains}, dataset.name)


class Splits:
    """For one choice of sources. Methods share each split, so it is drawn once. `listed` is from `--labels`."""

    def __init__(self, separated: Separated, listed: Sequence[Sample] = ()) -> None:
        self._dataset, self.copies = separated.dataset, separated.copies
        paths = {sample.path for sample in listed}
        self._listed = {sample for sample in self._dataset.samples if sample.path in paths} if paths else set()
        self.images = cache(lambda sources: images_of(self._dataset, sources))
        self.test, self.paths = cache(self._test), cache(self._paths)
        self._split, self._trial = cache(self._new_split), cache(self._new_trial)

    def split(self, cell: Cell, seed: int | str, pool: str) -> Split:
        """`pool` is the split that labels are drawn from."""
        return self._split(cell.sources, cell.labelled, cell.target, cell.test_splits, cell.amount, seed, pool)

    def redrawn(self, cell: Cell, seed: int, labels: Labels) -> tuple[Split, ...]:
        """The splits of a seed's draws after its first. All of the labels, or a list, can be drawn in only one way."""
        if cell.amount.fraction == 1 or cell.amount == Amount():
            return ()
        return tuple(self.split(cell, f"{seed}/{draw}", labels.split) for draw in range(1, labels.draws))

    def of_trial(self, fold: Fold, pool: str, is_scored: bool) -> Split:
        """`is_scored` says that the fold is a cell of the run itself. Targets that share their sources share others."""
        cell = fold.cell
        if is_scored:
            return self.split(cell, TRIAL_SEED, pool)
        if fold.holds_out and cell.test_splits:
            cell = replace(cell, target="", test_splits=("val",))
        return self._trial(replace(cell, evaluator=""), fold.holds_out, pool)

    def _new_trial(self, cell: Cell, holds_out: bool, pool: str) -> Split:
        """It reads no image that the run scores, and none of the sources' val splits unless they are the `pool`."""
        scored = self._of(()) if cell.test_splits else self.test(cell.labelled, cell.target, ())
        listed = self._of(cell.labelled, "train", "val").only(self._listed)
        if holds_out:
            test = self._of(cell.labelled, "train").without(scored).without(listed).draw(HELD_OUT_SHARE, "selection")
        else:
            test = self._of((cell.target,), *cell.test_splits)
        labels = self._draw(self._of(cell.labelled, pool).without(scored).without(test), cell.amount, TRIAL_SEED)
        labels = listed if labels is None else labels
        fitted = {sample.sha256 for sample in labels}
        test = test.only({sample for sample in test if sample.sha256 not in fitted})  # copies of a file, too
        if not test or len({sample.label for sample in labels}) < 2:
            raise UserError(
                f"{', '.join(cell.labelled)} cannot spare labels for a search at {cell.amount}: "
                f"a trial would learn from {len(labels):,} and be scored on {len(test):,}, "
                "and it needs two classes to learn and an image to score."
            )
        return Split(self._dataset.classes, self.images(cell.sources), labels, test, self._of(()))

    @staticmethod
    def _draw(pool: Subset, amount: Amount, seed: int | str) -> Subset | None:
        """None where the labels are listed."""
        if amount.fraction:
            return pool.draw(amount.fraction, seed)
        return pool.shots(amount.shots, seed) if amount.shots else None

    def _of(self, domains: Sequence[str], *splits: str) -> Subset:
        return Subset.of(self._dataset.shard(domain, split) for domain in domains for split in splits)

    def _test(self, labelled: tuple[str, ...], target: str, splits: tuple[str, ...]) -> Subset:
        return self._of((target,), *splits) if splits else self._of(labelled, "train").development_slice()

    def _paths(self, test: Subset) -> list[str]:
        """From the folder that holds the whole data set."""
        root = Path(
            os.path.commonpath([folder.absolute() for folder in {s.path.parent for s in self._dataset.samples}])
        )
        inside = {folder: folder.absolute().relative_to(root) for folder in {sample.path.parent for sample in test}}
        return [(inside[sample.path.parent] / sample.path.name).as_posix() for sample in test]

    def _new_split(
        self,
        sources: tuple[str, ...],
        labelled: tuple[str, ...],
        target: str,
        test_splits: tuple[str, ...],
        amount: Amount,
        seed: int | str,
        pool: str,
    ) -> Split:
        test = self.test(labelled, target, test_splits)
        labels = self._draw(self._of(labelled, pool).without(test), amount, seed)
        if labels is None:
            labels = self._of(labelled, "train", "val").without(test).only(self._listed)
            strays = self._listed.difference(labels)
            if strays:
                raise self._unusable(strays, test, labelled, target)
        validation = self._of(labelled if test_splits else (), "val").without(labels)  # development uses none
        return Split(self._dataset.classes, self.images(sources), labels, test, validation)

    def _unusable(self, strays: set[Sample], test: Subset, labelled: Sequence[str], target: str) -> UserError:
        scored = strays.intersection(test)
        files = listing(sorted(str(sample.path) for sample in scored or strays), 5)
        if not scored:
            return UserError(f"--labels may name only images of {', '.join(labelled)} for {target}, and not:{files}")
        unnamed = [d for d in self._dataset.labelled_domains if all(sample.domain != d for sample in self._listed)]
        advice = f" It suits --targets {','.join(unnamed)}." if unnamed and target not in labelled else ""
        return UserError(f"--labels names {len(scored):,} images of the target {target}.{advice} Among them:{files}")


@dataclass(frozen=True)
class RunImages:
    splits: dict[tuple[str, ...], Splits]  # by their sources
    label_list: Named | None
    elsewhere: Images | None  # what every pretraining sees in place of the sources
    pretrain_data: Named | None


def file_name(path: str | Path) -> str:
    """What a record calls a file or a folder. It never holds a path."""
    return Path(path).expanduser().resolve().name


def run_images(
    spec: RunSpec, dataset: Dataset, cells: Sequence[Cell], whole_table: Sequence[Cell], workspace: Workspace
) -> RunImages:
    """A pretraining is kept from every target of the `whole_table`, so it is the same whichever `cells` are asked."""
    listed, label_list = [], None
    if spec.labels:
        listed = read_label_list(Path(spec.labels), dataset)
        label_list = Named(name=file_name(spec.labels), sha256=digest(sorted((s.sha256, s.domain) for s in listed)))

    splits = {}
    for sources in dict.fromkeys(cell.sources for cell in cells):
        scored = _scored_shards(dataset, [cell for cell in (*whole_table, *cells) if cell.sources == sources])
        splits[sources] = Splits(separate(dataset, sources, scored, workspace.cache, workspace.progress), listed)

    if not spec.pretrain_data:
        return RunImages(splits, label_list, None, None)
    catalog = Catalog(spec.pretrain_data, Cache(spec.cache), workspace.progress, "--pretrain-data")
    other = catalog.load("folder", (), spec.skip_unreadable)
    domains = [domain for domain in other.domains if other.pretraining_shards(domain)]
    elsewhere = images_of(separate(other, domains, (), workspace.cache, workspace.progress).dataset, domains)
    return RunImages(splits, label_list, elsewhere, Named(name=file_name(spec.pretrain_data), sha256=other.sha256))


def _scored_shards(dataset: Dataset, cells: Sequence[Cell]) -> list[Shard]:
    held_out = [cell for cell in cells if cell.is_held_out]
    scored = {(cell.target, split) for cell in held_out for split in cell.test_splits}
    scored |= {(cell.target, UNLABELLED) for cell in held_out if cell.target not in cell.sources}
    return [dataset.shard(domain, split) for domain, split in sorted(scored)]
