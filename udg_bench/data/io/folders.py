"""Listing image folders, finding a dataset on disk, and accounting for the files that a reader left out."""

import mimetypes
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from udg_bench.data.dataset import UNUSED_CLASS, FileGroup
from udg_bench.data.images import is_image
from udg_bench.data.names import canonical
from udg_bench.errors import UserError, listing
from udg_bench.progress import Progress, plural

HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir")
KAGGLE_DCT = "dct2_images"  # Kaggle's PACS comes with frequency images, in a tree of the same shape
_MAX_SEARCH_DEPTH, _MAX_SEARCH_WIDTH = 4, 64

# Reasons for leaving a file out.
OUTSIDE = "outside the domain folders"
_HIDDEN, _NOT_AN_IMAGE = "hidden or system file", "not an image"
_UNSUPPORTED, _NO_ACCESS = "unsupported image format", "folder cannot be opened"
UNREADABLE = (_UNSUPPORTED, _NO_ACCESS)  # these were meant to be in the dataset, so they stop a run
_HARMLESS = (_HIDDEN, _NOT_AN_IMAGE, UNUSED_CLASS)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(HIDDEN_PREFIXES)]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(visible, key=lambda entry: (entry.name.casefold(), entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def named_subfolders(folder: Path) -> dict[str, Path]:
    return {canonical(child.name): child for child in subfolders(folder)}


def image_files(folder: Path) -> list[Path]:
    """Return the images directly in a folder, sorted by name regardless of case."""
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir() and is_image(entry.path)]


def walk_images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the images at any depth. Symbolic links are followed, except in cycles."""
    real = folder.resolve()
    if real not in ancestors:
        yield from image_files(folder)
        for child in subfolders(folder):
            yield from walk_images(child, ancestors | {real})


def list_images(folder: Path, progress: Progress) -> list[Path]:
    """Return the images at any depth, and report all other files."""
    images = list(walk_images(folder))
    report_left_out(Survey([folder]).left_out(images), progress)
    return images


def resolve(folder: Path, relative: str) -> Path:
    """Find a listed path on disk, even if its slashes, case or Unicode form differ."""
    path = folder / relative.replace("\\", "/")
    if os.path.lexists(path):
        return path
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        names = [part] if os.path.lexists(found / part) else _names_on_disk(found, _stamp(found)).get(_fold(part), [])
        if len(names) != 1:
            return path
        found /= names[0]
    return found


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stamp(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.stat()
        return status.st_ino, status.st_mtime_ns
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _names_on_disk(folder: Path, stamp: tuple[int, int] | None) -> dict[str, list[str]]:
    """Group a folder's names by their folded form. `stamp` invalidates the cached listing."""
    names = defaultdict(list)
    for entry in _entries(folder) if stamp and folder.is_dir() else []:
        names[_fold(entry.name)].append(entry.name)
    return names


def locate(folder: Path, name: str, is_root: Callable[[Path], bool]) -> Path | None:
    """Find a dataset's root: `folder` itself, or a folder a few levels below it."""
    level = [(folder, named_subfolders(folder))]
    for depth in range(_MAX_SEARCH_DEPTH + 1):
        found = list({path.resolve(): path for path, _ in level if is_root(path)}.values())
        if len(found) > 1:
            raise UserError(
                f"{folder} holds several copies of {name}. Give one as --data:{listing([*map(str, found)])}"
            )
        if found:
            return found[0]
        below = [(child, path) for _, children in level for child, path in children.items() if child != KAGGLE_DCT]
        # Other datasets nearby may be huge, so folders named after this one go first and wide levels are skipped.
        candidates = [path for child, path in below if name.replace("-", "") in child.replace("_", "")]
        if not candidates and len(below) <= _MAX_SEARCH_WIDTH and depth < _MAX_SEARCH_DEPTH:
            candidates = [path for _, path in below]
        level = []
        for path in candidates:
            with suppress(UserError):  # no permission
                level.append((path, named_subfolders(path)))
    return None


@dataclass
class Survey:
    """Where a reader looked and why it skipped images there, so that every unused file can be reported."""

    trees: list[Path] = field(default_factory=list)  # searched recursively
    folders: list[Path] = field(default_factory=list)  # searched without their subfolders
    reasons: dict[Path, str] = field(default_factory=dict)  # for the images at or below a path
    default_reason: str = OUTSIDE
    unlabeled_reason: str = "in no class folder"

    @staticmethod
    def of_parts(root: Path, parts: Iterable[Path], default_reason: str = OUTSIDE) -> "Survey":
        """Survey only some subfolders of `root`, since other datasets may lie beside them."""
        return Survey([part for part in parts if part.is_dir()], [root], default_reason=default_reason)

    def left_out(self, used: Iterable[Path]) -> tuple[FileGroup, ...]:
        # abspath keeps symbolic links as they are named, unlike Path.resolve.
        used_paths = set(map(os.path.abspath, used))
        reasons = dict(zip(map(os.path.abspath, self.reasons), self.reasons.values(), strict=True))

        def unused(folder: str, inherited: str, ancestors: frozenset[str], recurse: bool) -> Iterator[tuple[str, str]]:
            real = os.path.realpath(folder)
            if real in ancestors:
                return
            try:
                with os.scandir(folder) as listed:
                    entries = sorted(listed, key=lambda entry: entry.name)
            except OSError:
                yield folder, _NO_ACCESS if inherited == OUTSIDE else inherited
                return
            for entry in entries:
                reason = reasons.get(entry.path, inherited)
                if inherited == _HIDDEN or entry.name.startswith(HIDDEN_PREFIXES):
                    reason = _HIDDEN
                elif entry.name.casefold() == KAGGLE_DCT:
                    reason = "frequency image of Kaggle's PACS"
                if entry.is_dir():
                    yield from unused(entry.path, reason, ancestors | {real}, recurse) if recurse else ()
                elif entry.path in used_paths:
                    continue
                elif reason == _HIDDEN or is_image(entry.path):
                    yield entry.path, reason
                elif mimetypes.types_map.get(Path(entry.name).suffix.lower(), "").startswith("image/"):
                    # At the top level, such as logo.svg, it is not meant as a sample.
                    yield entry.path, _UNSUPPORTED if reason == OUTSIDE and ancestors else reason
                else:
                    yield entry.path, _NOT_AN_IMAGE

        counts: Counter[str] = Counter()
        paths = defaultdict(list)
        for place in [*self.trees, *self.folders]:
            top = os.path.abspath(place)  # noqa: PTH100
            for path, reason in unused(top, reasons.get(top, self.default_reason), frozenset(), place in self.trees):
                counts[reason] += 1
                if counts[reason] <= FileGroup.MAX_PATHS or reason in UNREADABLE:
                    paths[reason].append(str(place / path.removeprefix(top).lstrip(os.sep)))
        return tuple(FileGroup(reason, count, tuple(paths[reason])) for reason, count in counts.most_common())


def report_left_out(groups: Sequence[FileGroup], progress: Progress) -> None:
    """Warn about images that are left out. Other files, such as a README, only get a note."""
    if groups:
        report = progress.note if all(group.reason in _HARMLESS for group in groups) else progress.warn
        report(f"Left out {summarize(groups, 'file')}.")


def summarize(groups: Sequence[FileGroup], noun: str) -> str:
    parts = []
    for group in groups:
        example = f"{group.count:,}, such as {group.paths[0]}" if group.count > 1 else group.paths[0]
        parts.append(f"{group.reason} ({example})")
    return f"{plural(sum(group.count for group in groups), noun)}: {'; '.join(parts)}"
