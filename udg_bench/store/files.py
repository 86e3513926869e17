"""Writing a file whole or not at all, and never over a user's own; and locks that end with their process."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from udg_bench.config.schema import read_bytes
from udg_bench.errors import UserError

_LARGEST_OWN_FILE = 1 << 30  # bytes


def check_replaceable(path: Path, signature: bytes) -> None:
    """Refuses a file that lacks the pattern that udg-bench leaves in its own."""
    if not os.path.lexists(path):
        return
    is_plain = path.is_file() and path.stat().st_size <= _LARGEST_OWN_FILE
    if not (is_plain and re.search(signature, read_bytes(path, _LARGEST_OWN_FILE))):
        raise UserError(f"{path} already exists, and udg-bench did not write it. Move it, or choose another --out.")


def write_whole(path: Path, *pieces: bytes, durable: bool = False) -> None:
    """`durable` waits for the disk, so that the file also outlives a loss of power."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(pieces)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def claimed(path: Path) -> Iterator[bool]:
    """Take a lock unless another process holds it, and tell which happened."""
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
        with claimed(path) as free:
            return not free
    except OSError:  # a cache that we may only read
        return False
