"""What a dataset declares about itself, and the default reader for its folders."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from udg_bench.data.dataset import Dataset
from udg_bench.data.io.download import Remote
from udg_bench.data.io.folders import Survey, named_subfolders
from udg_bench.data.io.index import Entry, ReadOptions, build_dataset
from udg_bench.data.io.tree import read_domains
from udg_bench.errors import UserError
from udg_bench.progress import Progress, join_names
from udg_bench.store.cache import Cache


@dataclass(frozen=True)
class ReadRequest:
    """The argument of a dataset's reader."""

    name: str
    definition: "Definition"
    root: Path
    classes: Collection[str]  # empty for all
    options: ReadOptions
    cache: Cache
    progress: Progress

    def build(self, entries: Sequence[Entry], survey: Survey) -> Dataset:
        """Index the entries, and record how this copy differs from the official dataset."""
        official, found = self.definition, Counter(entry.domain for entry in entries if entry.label)
        if not found:
            raise UserError(f"No labeled images in {self.root}: expected {', or '.join(official.layouts)}.")
        differences = [
            f"{domain} has {found[domain]:,} images, not {count:,}"
            for domain, count in official.counts.items()
            if found[domain] != count
        ]
        others = sorted({entry.label for entry in entries} - {"", *official.classes})
        if others:
            differences.append(f"it has other classes ({join_names(others)})")
        if len(entries) > found.total():
            differences.append(f"it has unlabeled images ({len(entries) - found.total():,})")
        present = {entry.domain for entry in entries}
        dataset = build_dataset(self.name, entries, survey, [d for d in official.domains if d in present], self.classes)
        if dataset.unreadable:
            differences.append("it lacks some images")
        return replace(dataset, departure="; ".join(differences))


def read_folders(request: ReadRequest) -> Dataset:
    """Read `<domain>/<class>/<image>` or one of its usual variations, and hold out a tenth of each class."""
    definition = request.definition
    return request.build(*read_domains(request.root, definition.domains, definition.aliases, request.options))


@dataclass(frozen=True, kw_only=True)
class Definition:
    title: str
    description: str
    domains: tuple[str, ...] = ()  # empty if --data determines them
    classes: tuple[str, ...] = ()
    counts: Mapping[str, int] = field(default_factory=dict)  # images in each domain
    layouts: tuple[str, ...] = ()
    citation: str = ""
    terms: str = ""
    synthetic: bool = False
    remark: str = ""  # a note below every table of its scores
    origin: str = ""  # where to get it, if there is no download
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names of its domain and class folders
    markers: tuple[str, ...] = ()  # files or folders that identify its root, if it has no domain folders
    read: Callable[[ReadRequest], Dataset] = read_folders
    generate: Callable[[Cache], Path] | None = None  # draws a synthetic dataset into the cache
    download: Remote | None = None
    outline: Callable[[Collection[str]], Dataset] | None = None  # counts without images, for a dry run

    def is_copy(self, folder: Path) -> bool:
        """Whether a folder is this dataset's root. Most domains must match, since datasets share names."""
        names = {self.aliases.get(name, name) for name in named_subfolders(folder)}
        is_marked = bool(self.markers) and all((folder / marker).exists() for marker in self.markers)
        return is_marked or 2 * len(names & set(self.domains)) > len(self.domains)

    def facts(self) -> dict[str, Any]:
        """Return the fields that `list datasets --json` shows."""
        shown = ("description", "domains", "synthetic", "title", "classes", "counts", "layouts", "citation", "terms")
        return {key: getattr(self, key) for key in (*shown, "origin")}
