"""Loading a dataset by name: finding it on disk or downloading it, and indexing it."""

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from udg_bench.data.dataset import Dataset
from udg_bench.data.datasets import DATASETS
from udg_bench.data.definition import Definition, ReadRequest
from udg_bench.data.inspection import without_unreadable
from udg_bench.data.io.folders import locate, report_left_out, summarize
from udg_bench.data.io.index import ReadOptions
from udg_bench.data.pixels import unreadable
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


class Catalog:
    """Looks for datasets in `data`, or else in UDG_BENCH_DATA and then among the cache's downloads.

    `flag` is the option that gave `data`. `unlabeled` and `literal_names` are the options of the same names.
    """

    def __init__(
        self,
        data: str | Path | None,
        cache: Cache,
        progress: Progress,
        flag: str = "--data",
        unlabeled: Collection[str] = (),
        literal_names: bool = False,
    ) -> None:
        given = data or os.environ.get("UDG_BENCH_DATA")
        self._given = Path(given).expanduser() if given else None
        self._origin = flag if data else "UDG_BENCH_DATA"
        self._options = ReadOptions(unlabeled, literal_names)
        self._cache, self._progress = cache, progress

    def load(
        self,
        name: str,
        classes: Collection[str] = (),
        skip_unreadable: bool = False,
        dry: bool = False,
        needs_labels: bool = True,
    ) -> Dataset:
        """Load a dataset for a run. If `dry`, one that would be downloaded gives its counts without images."""
        definition = DATASETS[name]
        remote = definition.download
        if dry and definition.outline and remote and not self._given and not remote.installed(self._cache):
            self._progress.note(
                f"{definition.title} is not here yet: the run would download it ({remote.size}), unless given --data."
            )
            return definition.outline(classes)
        dataset = self.index(name, classes, download=True, needs_labels=needs_labels)
        report_left_out(dataset.left_out, self._progress)
        if dataset.unlabeled and needs_labels:
            self._progress.note(f"Only pretraining uses {summarize(dataset.unlabeled, 'unlabeled image')}.")
        if dataset.unreadable or skip_unreadable:
            dataset = without_unreadable(dataset, self._cache, self._progress)
        if dataset.unreadable and not skip_unreadable:
            raise unreadable(dataset.unreadable)
        for problem in dataset.unreadable:
            self._progress.warn(f"Skipped {problem}")
        return dataset

    def index(
        self, name: str, classes: Collection[str] = (), download: bool = False, needs_labels: bool = True
    ) -> Dataset:
        """Index a dataset without decoding its images. Missing files are listed in `unreadable`."""
        definition, root = DATASETS[name], self._root(name, download)
        options = replace(self._options, needs_labels=needs_labels)
        dataset = definition.read(ReadRequest(name, definition, root, classes, options, self._cache, self._progress))
        return replace(dataset, synthetic=True) if definition.synthetic else dataset

    def get(self, name: str) -> Path:
        """Return the dataset's folder in the cache, after generating or downloading it if necessary."""
        definition = DATASETS[name]
        if definition.generate:
            return definition.generate(self._cache)
        if definition.download:
            return definition.download.install(self._cache, self._progress)
        raise UserError(f"udg-bench cannot download {name}. {_how_to_provide(definition)}")

    def _root(self, name: str, download: bool) -> Path:
        definition = DATASETS[name]
        remote, domains = definition.download, definition.domains
        if definition.generate:
            return self.get(name)
        if self._given and not self._given.exists():
            raise UserError(f"{self._given} (from {self._origin}) does not exist.")
        if not domains:
            if not self._given:
                raise UserError(_how_to_provide(definition))
            return self._given
        if self._given and not self._given.is_dir():
            raise UserError(f"{self._given} (from {self._origin}) is not a folder.")
        root = locate(self._given, name, definition.is_copy) if self._given else None
        # UDG_BENCH_DATA may hold only some datasets, but --data must hold this one.
        if not root and remote and self._origin != "--data":
            root = remote.installed(self._cache)
        if root:
            return root
        if self._given:
            advice = f"`udg-bench data get {name}` downloads a copy." if remote else f"Get it from {definition.origin}."
            raise UserError(
                f"No {definition.title} in {self._given} (from {self._origin}): expected {definition.layouts[0]} in it "
                f"or a few levels below, with the domains {', '.join(domains)}. {advice}"
            )
        if not remote:
            raise UserError(f"{definition.title} is not here. {_how_to_provide(definition)}")
        if not (remote.automatic and download):
            raise UserError(f"{definition.title} is not here. Run `udg-bench data get {name}`. Or: {remote.remedy}")
        self._progress.note(f"{definition.title} is not here yet: downloading it ({remote.size}, {definition.terms}).")
        return self.get(name)


def _how_to_provide(definition: Definition) -> str:
    start = f"Get it from {definition.origin}, and give" if definition.origin else "Give"
    return f"{start} --data: {', or '.join(definition.layouts)}."
