"""Getting a copy of PACS. Whichever source gives it, its content is verified."""

import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from udg_bench.data import pacs, pacs_split
from udg_bench.data.download import DownloadError, download
from udg_bench.data.folders import SUFFIXES
from udg_bench.errors import UserError, describe, listing
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache

Entry = tuple[str, str, str, bytes]  # domain, class, file name, content
_MAX_UNPACKED_BYTES = 1 << 30


def _parquet_entries(path: Path) -> Iterator[Entry]:
    import pyarrow.parquet

    classes = sorted(pacs_split.SPLIT["photo"])
    with pyarrow.parquet.ParquetFile(path) as file:
        for rows in file.iter_batches(256):
            for row in rows.to_pylist():
                yield (
                    row["domain"],
                    classes[row["label"]],
                    PurePosixPath(row["image"]["path"]).name,
                    row["image"]["bytes"],
                )


def _zip_entries(path: Path) -> Iterator[Entry]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
            raise DownloadError("it unpacks to more than 1 GiB")
        for member in archive.infolist():
            parts = PurePosixPath(member.filename).parts
            if not member.is_dir() and len(parts) >= 4 and parts[-4] == "PACS":
                yield parts[-3], parts[-2], parts[-1], archive.read(member)


@dataclass(frozen=True)
class Source:
    url: str
    max_bytes: int
    sha256: str | None  # of the file; GitHub does not promise that an archive's bytes stay the same
    entries: Callable[[Path], Iterator[Entry]]


SOURCES = (
    Source(
        "https://huggingface.co/datasets/flwrlabs/pacs/resolve/394113073258ead631f617d2e13bb377c0715c4b"
        "/data/train-00000-of-00001.parquet",
        191_395_900,
        "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
        _parquet_entries,
    ),
    Source(
        "https://github.com/MachineLearning2020/Homework3-PACS/archive/d586a6cf3db84896fb6cc465c7bf51bdaf6d65d8.zip",
        400_000_000,
        None,
        _zip_entries,
    ),
)
_ADDRESS = Address("datasets", "pacs", "1")


def downloaded(cache: Cache) -> Path | None:
    artifact = cache.find(_ADDRESS)
    return artifact.folder / "images" if artifact else None


def fetch(cache: Cache, progress: Progress) -> Path:
    """The folder of domains, downloaded into the cache on first use."""
    return cache.fetch(_ADDRESS, lambda folder: _fill(folder, progress)).folder / "images"


def _fill(folder: Path, progress: Progress) -> dict[str, Any]:
    remedy = f"Give a copy with --data DIR or UDG_BENCH_DATA: a folder that holds {pacs.LAYOUT}."
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise UserError(f"PACS is not here, and HF_HUB_OFFLINE forbids downloading it. {remedy}")
    progress.note("PACS is not here yet: downloading it (about 190 MB, for research use).")
    failures = []
    archive, images = folder / "download", folder / "images"
    for source in SOURCES:
        try:
            download(source.url, archive, source.max_bytes, source.sha256, progress)
            _unpack(source, archive, images)
            return {"url": source.url}
        except DownloadError as error:
            failures.append(f"{source.url}: {error}")
            shutil.rmtree(images, ignore_errors=True)
        finally:
            archive.unlink(missing_ok=True)
    raise UserError(f"Cannot download PACS. {remedy} Tried:{listing(failures)}")


def _unpack(source: Source, archive: Path, images: Path) -> None:
    images.mkdir()
    try:
        for domain, label, name, content in source.entries(archive):
            # Only known folders and plain names are written, so nothing can land outside.
            plain = Path(name).name == name and "\\" not in name and not name.startswith(".")
            if label in pacs_split.SPLIT.get(domain, ()) and plain and Path(name).suffix.lower() in SUFFIXES:
                (images / domain / label).mkdir(parents=True, exist_ok=True)
                (images / domain / label / name).write_bytes(content)
        departure = pacs.load(images).departure
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError) as error:
        raise DownloadError(f"it is not the expected archive ({describe(error)})") from None
    except UserError:
        raise DownloadError("it does not hold all of PACS") from None
    # A file that matched its own checksum is the published one, even if its images were saved anew.
    if departure == pacs.OTHER_NAMES or (departure and not source.sha256):
        raise DownloadError(departure)
