"""Downloading one file, checked against its size and digest."""

import http.client
import urllib.request
from pathlib import Path

from udg_bench.hashing import file_digest
from udg_bench.progress import Progress

_TIMEOUT = 30  # seconds of silence
_CHUNK = 1 << 20


class DownloadError(Exception):
    """One source failed; another may work."""


def download(url: str, path: Path, max_bytes: int, sha256: str | None, progress: Progress) -> None:
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, headers={"User-Agent": "udg-bench"}), timeout=_TIMEOUT
        )
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(str(getattr(error, "reason", "") or error)) from None
    announced = response.length or 0
    too_large = DownloadError(f"it is larger than the {max_bytes:,} bytes expected")
    with response, path.open("wb") as file, progress.task("download (MiB)", (announced or max_bytes) >> 20) as advance:
        if announced > max_bytes:
            raise too_large
        while True:
            try:
                chunk = response.read(_CHUNK)
            except (OSError, http.client.HTTPException) as error:
                raise DownloadError(f"the transfer broke off ({error})") from None
            if not chunk:
                break
            file.write(chunk)
            if file.tell() > max_bytes:
                raise too_large
            advance(file.tell() >> 20, "")
        if file.tell() < announced:
            raise DownloadError(f"the transfer broke off after {file.tell():,} of {announced:,} bytes")
    if sha256 and file_digest(path) != sha256:
        raise DownloadError("its checksum is wrong")
