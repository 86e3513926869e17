"""Taking images out of archives. Only plain names in wanted folders are written, so nothing lands outside."""

import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from udg_bench.data.images import SUFFIXES
from udg_bench.data.io.download import DownloadError

_MAX_UNPACKED_BYTES = 8 << 30
Wanted = Callable[[str, str], bool]  # of a domain and a class


def destination(root: Path, parts: tuple[str, ...], wanted: Wanted) -> Path | None:
    """Where `.../<domain>/<class>/<file>` goes, with its folder made; None if it is not wanted."""
    if len(parts) < 3 or any(part.startswith(".") or set(part) & set("/\\:\0") for part in parts[-3:]):
        return None
    domain, label, name = parts[-3:]
    if not wanted(domain, label) or Path(name).suffix.lower() not in SUFFIXES:
        return None
    (root / domain / label).mkdir(parents=True, exist_ok=True)
    return root / domain / label / name


def unpack_zip(path: Path, root: Path, wanted: Wanted) -> None:
    written = 0
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            target = None if member.is_dir() else destination(root, PurePosixPath(member.filename).parts, wanted)
            if target:
                written += member.file_size
                if written > _MAX_UNPACKED_BYTES or member.file_size > _MAX_UNPACKED_BYTES >> 5:
                    raise DownloadError("it unpacks to far more than the data set holds")
                target.write_bytes(archive.read(member))


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    # Unless told otherwise, Arrow reads a whole row group first, and one may be gigabytes.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for rows in file.iter_batches(32, use_threads=False):
            yield from rows.to_pylist()
