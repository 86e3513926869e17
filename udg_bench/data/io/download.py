"""Downloading a dataset into the cache: resumable, verified, and from the first mirror that works.

huggingface_hub's HTTP client handles proxies, redirects and retries for every server. `hf_hub_download` is not used,
because it discards what an interrupted command had fetched.
"""

import os
import shutil
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from udg_bench.data.images import SUFFIXES
from udg_bench.errors import UserError, describe, listing
from udg_bench.hashing import digest, file_digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache

RETRIES = 5  # consecutive attempts without progress
FIRST_WAIT = 1.0  # seconds, doubled each time
_TIMEOUT = 30  # seconds of silence, unless HF_HUB_DOWNLOAD_TIMEOUT allows more
_MAX_UNPACKED_BYTES = 8 << 30
Wanted = Callable[[str, str], bool]  # whether to unpack a domain's class


@dataclass(frozen=True)
class HubFile:
    """A dataset file on the Hugging Face hub, or on the mirror that HF_ENDPOINT names."""

    repository: str
    revision: str
    name: str

    def __str__(self) -> str:
        return f"https://huggingface.co/datasets/{self.repository}/resolve/{self.revision}/{self.name}"


class DownloadError(Exception):
    """A download from one source failed. Another source may work."""


class _InterruptedError(DownloadError):
    """The partial file is kept, so the download can resume."""


def url_of(source: str | HubFile) -> str:
    from huggingface_hub import hf_hub_url

    if isinstance(source, str):
        return source
    return hf_hub_url(source.repository, source.name, repo_type="dataset", revision=source.revision)


def download(source: str | HubFile, path: Path, size: int, sha256: str | None, progress: Progress) -> None:
    """Download a file. With a digest, `size` is exact and a partial file is resumed; without, it is an upper limit."""
    furthest = stalled = 0
    while True:
        received = path.stat().st_size if sha256 and path.exists() else 0
        if received >= size:
            break
        try:
            _transfer(source, path, received, size, bool(sha256), progress)
            break
        except _InterruptedError:
            reached = path.stat().st_size
            stalled, furthest = 0 if reached > furthest else stalled + 1, max(furthest, reached)
            if stalled > RETRIES:
                raise
            time.sleep(FIRST_WAIT * (2**stalled - 1))
    if sha256 and file_digest(path) != sha256:
        path.unlink()
        raise DownloadError("its checksum is wrong")


def _request(source: str | HubFile, received: int, stack: ExitStack) -> Any:
    from huggingface_hub import constants
    from huggingface_hub.utils import build_hf_headers, http_stream_backoff

    # The user's token goes to the hub alone.
    headers = build_hf_headers(library_name="udg-bench") if isinstance(source, HubFile) else {"User-Agent": "udg-bench"}
    headers |= {"Accept-Encoding": "identity", **({"Range": f"bytes={received}-"} if received else {})}
    options: dict[str, Any] = {"headers": headers, "timeout": max(_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT)}
    try:
        response = stack.enter_context(
            http_stream_backoff("GET", url_of(source), max_retries=RETRIES, base_wait_time=FIRST_WAIT, **options)
        )
    except Exception as error:  # its type depends on the HTTP library that this huggingface_hub uses
        raise DownloadError(describe(error)) from None
    if not response.is_success:
        raise DownloadError(f"{response.status_code} {response.reason_phrase}")
    return response


def _chunks(response: Any, received: int) -> Iterator[bytes]:
    try:
        for chunk in response.iter_bytes():
            received += len(chunk)
            yield chunk
    except Exception as error:
        raise _InterruptedError(f"the transfer broke off after {received:,} bytes ({describe(error)})") from None


def _transfer(source: str | HubFile, path: Path, received: int, size: int, exact: bool, progress: Progress) -> None:
    with ExitStack() as stack:
        response = _request(source, received, stack)
        received = received if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0  # a server may ignore Range
        length = response.headers.get("Content-Length")
        total = received + int(length) if length and "Content-Encoding" not in response.headers else None
        # An error page is rejected here, before it can overwrite a partial download.
        if response.headers.get("Content-Type", "").startswith("text/html"):
            raise DownloadError("it sent a web page instead")
        if total is not None and (total != size if exact else total > size):
            raise DownloadError(f"it has {total:,} bytes, where {size:,} are expected")
        title = f"download {str(source).rpartition('/')[2][-40:]} (MiB)"
        with path.open("ab" if received else "wb") as file, progress.task(title, (total or size) >> 20) as advance:
            for chunk in _chunks(response, received):
                received += file.write(chunk)
                advance(received >> 20, "")
                if received > size:
                    break
            if exact and received < size:
                raise _InterruptedError(f"the transfer broke off after {received:,} bytes")
    if received > size:
        path.unlink()
        raise DownloadError(f"it is larger than the {size:,} bytes expected")


@dataclass(frozen=True)
class RemoteFile:
    url: str | HubFile
    size: int  # bytes: exact with a digest, and an upper limit without
    sha256: str | None
    unpack: Callable[[Path, Path], None]  # called with the file and the dataset's folder


Source = Sequence[RemoteFile]


@dataclass(frozen=True)
class Remote:
    """A downloadable dataset, with its alternative sources in order of preference."""

    name: str
    title: str
    sources: Sequence[Source]
    unpacked_bytes: int  # an upper estimate
    verify: Callable[[Path, Source], None]  # raises DownloadError
    remedy: str
    automatic: bool = False  # small enough for `run` to download without asking

    @property
    def size(self) -> str:
        size = sum(file.size for source in self.sources[:1] for file in source)
        return f"about {size / 1e9:.0f} GB" if size > 1e9 else f"about {round(size / 1e6, -1):.0f} MB"

    @property
    def address(self) -> Address:
        return Address("datasets", self.name, "1")

    def installed(self, cache: Cache) -> Path | None:
        artifact = cache.find(self.address)
        return artifact.folder / "data" if artifact else None

    def install(self, cache: Cache, progress: Progress) -> Path:
        """Return the dataset's folder in the cache. Partial downloads stay in `downloads/`, and are resumed."""
        staging = cache.root / "downloads" / self.name
        return cache.fetch(self.address, lambda folder: self._build(folder, staging, progress)).folder / "data"

    def _build(self, folder: Path, staging: Path, progress: Progress) -> dict[str, Any]:
        if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
            raise UserError(f"Cannot download {self.title}: HF_HUB_OFFLINE is set. {self.remedy}")
        failures = []
        for number, source in enumerate(self.sources):
            try:
                self._stage(source, staging / str(number), progress)
            except DownloadError as error:
                failures.append(str(error))
                continue
            (staging / str(number) / "data").rename(folder / "data")
            shutil.rmtree(staging)
            return {"urls": [str(file.url) for file in source]}
        raise UserError(f"Cannot download {self.title}. {self.remedy} Tried:{listing(failures)}")

    def _stage(self, source: Source, stage: Path, progress: Progress) -> None:
        data = stage / "data"
        if not data.is_dir():
            shutil.rmtree(stage, ignore_errors=True)
            data.mkdir(parents=True)
        pending = [file for file in source if not _done_marker(stage, file).exists()]
        self._check_space(stage, pending)
        for file in pending:
            part = _done_marker(stage, file).with_suffix(".part")
            try:
                download(file.url, part, file.size, file.sha256, progress)
                try:
                    file.unpack(part, data)
                except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError) as error:
                    part.unlink()
                    raise DownloadError(f"it is not the expected archive ({describe(error)})") from None
            except DownloadError as error:
                raise DownloadError(f"{url_of(file.url)}: {error}") from None
            _done_marker(stage, file).touch()
            part.unlink()
        try:
            self.verify(data, source)
        except (DownloadError, UserError) as error:
            shutil.rmtree(stage)
            reason = error if isinstance(error, DownloadError) else f"it does not hold all of {self.title}"
            raise DownloadError(f"{url_of(source[0].url)}: {reason}") from None

    def _check_space(self, stage: Path, pending: Source) -> None:
        """Each archive is deleted once it is unpacked, so only the largest counts."""
        staged = sum(path.stat().st_size for path in stage.rglob("*") if path.is_file())
        needed = max((file.size for file in pending), default=0) + self.unpacked_bytes - staged
        free = shutil.disk_usage(stage).free
        if pending and free < needed:
            raise UserError(
                f"Downloading {self.title} needs {needed / 1e9:.1f} GB, and the cache's disk has {free / 1e9:.1f} GB "
                "free. Make room, or choose another folder with --cache."
            )


def _done_marker(stage: Path, file: RemoteFile) -> Path:
    return stage / f"{digest([str(file.url), file.sha256])[:16]}.done"


def destination(root: Path, parts: tuple[str, ...], wanted: Wanted) -> Path | None:
    """Return where to unpack `.../<domain>/<class>/<file>`, and create its folder. Return None to skip the file.

    Only plain names in wanted folders are accepted, so nothing is written outside `root`.
    """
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
                    raise DownloadError("it unpacks to far more than the dataset holds")
                target.write_bytes(archive.read(member))


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    # By default, Arrow reads a whole row group first, and one may be gigabytes.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        for rows in file.iter_batches(32, use_threads=False):
            yield from rows.to_pylist()
