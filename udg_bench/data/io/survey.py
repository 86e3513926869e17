"""Accounting for every file that lies among a data set's images and is not one of them."""

import mimetypes
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from udg_bench.data.dataset import OTHER_CLASS, Files
from udg_bench.data.images import is_image
from udg_bench.data.io.folders import DECOYS, LITTER, walk_images
from udg_bench.progress import Progress

HIDDEN, NO_IMAGE, CLOSED = "hidden or of the system", "not an image", "a folder that cannot be opened"
OUTSIDE = "outside the domain folders"
OTHER_FORMAT = "in an image format that udg-bench does not read"
_DECOY = "among the frequency images that Kaggle's PACS comes with"
UNREADABLE = (OTHER_FORMAT, CLOSED)  # images that the data set was meant to have
_HARMLESS = (HIDDEN, NO_IMAGE, OTHER_CLASS)


@dataclass
class Survey:
    """Where a reader looked, and why it passed over images there. Whatever it did not take is then reported."""

    trees: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)  # without what lies below them
    reasons: dict[Path, str] = field(default_factory=dict)  # for the images at or below a path
    otherwise: str = OUTSIDE
    unlabelled: str = "in no class folder"

    @staticmethod
    def of_parts(root: Path, parts: Iterable[Path], otherwise: str) -> "Survey":
        """For a known data set, whose folders may lie beside those of other, huge ones."""
        return Survey([part for part in parts if part.is_dir()], [root], otherwise=otherwise)

    def left_out(self, taken: Iterable[Path]) -> tuple[Files, ...]:
        used = {os.path.abspath(path) for path in taken}  # noqa: PTH100 (links stay as they are named)
        reasons = {os.path.abspath(path): reason for path, reason in self.reasons.items()}  # noqa: PTH100
        counts: Counter[str] = Counter()
        paths = defaultdict(list)

        def files(folder: str, reason: str, above: frozenset[str], deep: bool) -> Iterator[tuple[str, str]]:
            real = os.path.realpath(folder)
            if real in above:
                return
            try:
                with os.scandir(folder) as listed:
                    entries = sorted(listed, key=lambda entry: entry.name)
            except OSError:
                yield folder, CLOSED if reason == OUTSIDE else reason
                return
            for entry in entries:
                own = HIDDEN if reason == HIDDEN or entry.name.startswith(LITTER) else reasons.get(entry.path, reason)
                if entry.is_dir():
                    own = _DECOY if own != HIDDEN and entry.name.casefold() in DECOYS else own
                    yield from files(entry.path, own, above | {real}, deep) if deep else ()
                elif entry.path in used:
                    continue
                elif own == HIDDEN or is_image(entry.path):
                    yield entry.path, own
                elif _names_an_image(entry.name):  # a logo beside the domains, say, is none of the data set's
                    yield entry.path, OTHER_FORMAT if own == OUTSIDE and above else own
                else:
                    yield entry.path, NO_IMAGE

        for place in [*self.trees, *self.folders]:
            top = os.path.abspath(place)  # noqa: PTH100
            for path, reason in files(top, reasons.get(top, self.otherwise), frozenset(), place in self.trees):
                counts[reason] += 1
                if counts[reason] <= Files.MOST_NAMED or reason in UNREADABLE:
                    paths[reason].append(str(place / path.removeprefix(top).lstrip(os.sep)))
        return tuple(Files(reason, count, tuple(paths[reason])) for reason, count in counts.most_common())


def list_images(folder: Path, progress: Progress) -> list[Path]:
    """Every image at any depth. `progress` is told of every other file."""
    images = list(walk_images(folder))
    tell(Survey([folder]).left_out(images), (), progress)
    return images


def _names_an_image(name: str) -> bool:
    return mimetypes.types_map.get(Path(name).suffix.lower(), "").startswith("image/")


def tell(left_out: Sequence[Files], unlabelled: Sequence[Files], progress: Progress) -> None:
    """Images that are left out are worth a warning, and a README a note."""
    if left_out:
        say = progress.note if all(files.reason in _HARMLESS for files in left_out) else progress.warn
        say(f"Left out {_counted(left_out, 'file')}.")
    if unlabelled:
        progress.note(f"Only pretraining uses {_counted(unlabelled, 'unlabelled image')}.")


def _counted(groups: Sequence[Files], noun: str) -> str:
    total = sum(files.count for files in groups)
    parts = []
    for files in groups:
        which = f"{files.count:,}, such as {files.paths[0]}" if files.count > 1 else files.paths[0]
        parts.append(f"{files.reason} ({which})")
    return f"{total:,} {noun}{'s' if total > 1 else ''}: {'; '.join(parts)}"
