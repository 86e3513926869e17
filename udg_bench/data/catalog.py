"""From a data set's name and the user's `--data` to its index."""

import os
from collections.abc import Collection
from pathlib import Path

from udg_bench.data.dataset import Dataset
from udg_bench.data.datasets import DATASETS
from udg_bench.data.definition import Copy, Definition
from udg_bench.data.inspection import without_unreadable
from udg_bench.data.io.folders import locate
from udg_bench.data.io.survey import tell
from udg_bench.data.names import canonical
from udg_bench.data.pixels import unreadable
from udg_bench.data.spelling import check_spelling
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


def _remedy(definition: Definition) -> str:
    start = f"Get it from {definition.origin}, and give" if definition.origin else "Give"
    return f"{start} --data: {', or '.join(definition.layouts)}."


class Catalog:
    """`data` is the user's `--data`. Without it, UDG_BENCH_DATA counts, and then the cache's downloads."""

    def __init__(
        self,
        data: str | Path | None,
        cache: Cache,
        progress: Progress,
        flag: str = "--data",
        unlabeled: Collection[str] = (),
        literal_names: bool = False,
    ) -> None:
        self._unlabeled, self._literal_names = unlabeled, literal_names
        given = data or os.environ.get("UDG_BENCH_DATA")
        self._given = Path(given).expanduser() if given else None
        self._origin = flag if data else "UDG_BENCH_DATA"
        self._cache, self._progress = cache, progress

    def load(
        self, name: str, classes: Collection[str] = (), skip_unreadable: bool = False, dry: bool = False
    ) -> Dataset:
        """For a run. If `dry`, a data set that the run would download gives an outline: counts and no images."""
        definition = DATASETS[name]
        remote = definition.download
        if dry and definition.outline and remote and not self._given and not remote.installed(self._cache):
            self._progress.note(
                f"{definition.title} is not here yet: the run would download it ({remote.size}), unless given --data."
            )
            return definition.outline({canonical(label) for label in classes})
        dataset = self.index(name, classes, download=True)
        tell(dataset.left_out, dataset.unlabelled, self._progress)
        if dataset.unreadable or skip_unreadable:
            dataset = without_unreadable(dataset, self._cache, self._progress)
        if dataset.unreadable and not skip_unreadable:
            raise unreadable(dataset.unreadable)
        for problem in dataset.unreadable:
            self._progress.warn(f"Skipped {problem}")
        return dataset

    def index(self, name: str, classes: Collection[str] = (), download: bool = False) -> Dataset:
        """The data set as it is, with its absent files in `unreadable`."""
        definition, classes = DATASETS[name], {canonical(label) for label in classes}
        dataset = definition.read(
            Copy(name, definition, self._root(name, download), classes, self._cache, self._progress)
        )
        check_spelling(dataset, definition.classes)
        return dataset.changed(synthetic=True) if definition.synthetic else dataset

    def get(self, name: str) -> Path:
        """The folder of a copy in the cache, which is drawn or downloaded if need be."""
        definition = DATASETS[name]
        if definition.generate:
            return definition.generate(self._cache)
        if definition.download:
            return definition.download.install(self._cache, self._progress)
        raise UserError(f"udg-bench cannot download {name}. {_remedy(definition)}")

    def _root(self, name: str, download: bool) -> Path:
        definition = DATASETS[name]
        remote, domains = definition.download, definition.domains
        if definition.generate:
            return self.get(name)
        if self._given and not self._given.exists():
            raise UserError(f"{self._given} (from {self._origin}) does not exist.")
        if not domains:
            if not self._given:
                raise UserError(_remedy(definition))
            return self._given
        if self._given and not self._given.is_dir():
            raise UserError(f"{self._given} (from {self._origin}) is not a folder.")
        root = locate(self._given, name, definition.is_copy) if self._given else None
        if root:
            return root
        # UDG_BENCH_DATA may hold only some data sets; --data is meant for this one.
        is_named = self._given and self._origin == "--data"
        root = remote.installed(self._cache) if remote and not is_named else None
        if root:
            return root
        if self._given:
            advice = f"`udg-bench data get {name}` downloads a copy." if remote else f"Get it from {definition.origin}."
            raise UserError(
                f"No {definition.title} in {self._given} (from {self._origin}): expected {definition.layouts[0]} in it "
                f"or a few levels below, with the domains {', '.join(domains)}. {advice}"
            )
        if not remote:
            raise UserError(f"{definition.title} is not here. {_remedy(definition)}")
        if not (remote.automatic and download):
            raise UserError(f"{definition.title} is not here. Run `udg-bench data get {name}`. Or: {remote.remedy}")
        self._progress.note(f"{definition.title} is not here yet: downloading it ({remote.size}, {definition.terms}).")
        return self.get(name)
