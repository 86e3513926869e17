"""Listing image folders, without the litter that operating systems and editors leave in them."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from udg_bench.data.pixels import unreadable
from udg_bench.errors import UserError
from udg_bench.hashing import file_digest

SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"})
MAX_FILE_BYTES = 256 << 20


def canonical(name: str) -> str:
    """`Art Painting`, `art-painting` and `art_painting` are one name."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise UserError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return sorted(kept, key=lambda entry: (entry.name.casefold(), entry.name))


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def image_files(folder: Path) -> list[Path]:
    """Sorted by name, whatever its case."""
    files = (Path(entry.path) for entry in _entries(folder) if not entry.is_dir())
    return [file for file in files if file.suffix.lower() in SUFFIXES]


def walk_images(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every image at any depth. Links are followed, but not in circles."""
    if (real := folder.resolve()) not in above:
        yield from image_files(folder)
        for child in subfolders(folder):
            yield from walk_images(child, above | {real})


def content_digests(files: Sequence[Path]) -> list[str]:
    """Read afresh on every run: a modification time does not prove that a file is unchanged."""
    digests, problems = [], []
    for file in files:
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                problems.append(f"{file}: larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
            else:
                digests.append(file_digest(file))
        except OSError as error:
            problems.append(f"{file}: {error.strerror}")
    if problems:
        raise unreadable(problems)
    return digests
