"""Listing image folders, without the litter that operating systems and editors leave in them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from udg_bench.data.images import is_image
from udg_bench.data.names import canonical
from udg_bench.errors import UserError, listing

LITTER = (".", "__MACOSX", "@eaDir")  # how the names of hidden and system files begin
DECOYS = ("dct2_images",)  # Kaggle's PACS holds frequency images in a tree of the same shape
_DEPTH = 4


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith(LITTER)]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: (entry.name.casefold(), entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def image_files(folder: Path) -> list[Path]:
    """Sorted by name, whatever its case."""
    return [Path(entry.path) for entry in _entries(folder) if not entry.is_dir() and is_image(entry.path)]


def walk_images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth. Links are followed, but not in circles."""
    real = folder.resolve()
    if real not in above:
        yield from image_files(folder)
        for child in subfolders(folder):
            yield from walk_images(child, above | {real})


def resolve(folder: Path, relative: str) -> Path:
    """A listed path, whichever slashes, case and Unicode form the list and the disk use."""
    path = folder / relative.replace("\\", "/")
    if os.path.lexists(path):
        return path
    found = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        spellings = [part] if os.path.lexists(found / part) else _spellings(found, _stamp(found)).get(_folded(part), [])
        if len(spellings) != 1:
            return path
        found /= spellings[0]
    return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _stamp(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.stat()
        return status.st_ino, status.st_mtime_ns
    except (OSError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _spellings(folder: Path, stamp: tuple[int, int] | None) -> dict[str, list[str]]:
    names = defaultdict(list)
    for entry in _entries(folder) if stamp and folder.is_dir() else []:
        names[_folded(entry.name)].append(entry.name)
    return names


def same_name(folders: Iterable[Path]) -> None:
    """Refuses two folders side by side that would be read as one class or domain, such as `A` and `a`."""
    first: dict[tuple[Path, str], Path] = {}
    for folder in folders:
        other = first.setdefault((folder.parent, canonical(folder.name)), folder)
        if other != folder:
            raise UserError(
                f"{other} and {folder} would be read as one, since names ignore case, and treat spaces, hyphens and "
                "underscores alike. Rename one of them, or join them."
            )


def named_subfolders(folder: Path) -> dict[str, Path]:
    return {canonical(child.name): child for child in subfolders(folder)}


def locate(folder: Path, name: str, is_copy: Callable[[Path], bool]) -> Path | None:
    """The folder that holds a data set: `folder` itself or one a few levels below it."""
    level = [(folder, named_subfolders(folder))]
    for depth in range(_DEPTH + 1):
        found = list({path.resolve(): path for path, _ in level if is_copy(path)}.values())
        if len(found) > 1:
            raise UserError(
                f"{folder} holds several copies of {name}. Give one as --data:{listing([*map(str, found)])}"
            )
        if found:
            return found[0]
        below = [(child, path) for _, children in level for child, path in children.items() if child not in DECOYS]
        # Other data sets may lie beside this one and be huge: look inside them only where the way is narrow.
        likely = [path for child, path in below if name.replace("-", "") in child.replace("_", "")]
        level = []
        for path in likely or ([path for _, path in below] if len(below) <= 64 and depth < _DEPTH else []):
            with suppress(UserError):  # somebody else's folder
                level.append((path, named_subfolders(path)))
    return None
