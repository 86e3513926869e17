"""Atomic file writes, and locks that are released when their process ends."""

import io
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from udg_bench.config.schema import read_bytes
from udg_bench.errors import UserError

_LARGEST_OWN_FILE = 1 << 30  # bytes


def check_replaceable(path: Path, signature: bytes) -> None:
    """Refuse to overwrite a file unless it matches `signature`, a pattern found in udg-bench's own output."""
    if not os.path.lexists(path):
        return
    is_plain = path.is_file() and path.stat().st_size <= _LARGEST_OWN_FILE
    if not (is_plain and re.search(signature, read_bytes(path, _LARGEST_OWN_FILE))):
        raise UserError(f"{path} already exists, and udg-bench did not write it. Move it, or choose another --out.")


@contextmanager
def open_atomic(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` when the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open(mode, **options) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, *pieces: bytes, durable: bool = False) -> None:
    """Write a file atomically. `durable` also syncs it to disk, so that it survives a power loss."""
    with open_atomic(path, "wb") as file:
        file.writelines(pieces)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def write_array(path: Path, array: Any) -> None:
    """Write a `.npy` file. Given a path, `np.save` can miss that the disk is full."""
    import numpy as np  # too slow to import for commands that write no array

    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    path.write_bytes(buffer.getbuffer())


def check_can_grow(path: Path) -> None:
    """Raise the system's error if a file ends where a full disk or a size limit stopped its writer."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        file.write(b"\0")
        file.truncate(size)


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Try to take a lock without waiting, and yield whether it was acquired."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    try:
        if not path.exists():
            return False
        with try_lock(path) as acquired:
            return not acquired
    except OSError:  # a read-only cache
        return False
