"""A content-addressed cache of folders.

An artifact is stored in `<kind>/<key>/<code>/`. `key` is a digest of its inputs and settings, and `code` of the code
that computed it. Keeping the two apart lets a run report that only the code has changed.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import platformdirs
from filelock import FileLock

from udg_bench.errors import UserError
from udg_bench.hashing import digest, file_digest
from udg_bench.store import migrations
from udg_bench.store.files import check_can_grow, is_held, try_lock

MANIFEST = "artifact.json"
ARTIFACT_VERSION = 1


@dataclass(frozen=True)
class Address:
    kind: str
    key: str
    code: str
    former_keys: Callable[[], Iterable[str]] = field(default=tuple, compare=False)  # its keys under older code
    aliases: frozenset[str] = field(default=frozenset(), compare=False)  # other folder names for the same code

    @staticmethod
    def of_code(kind: str, key: str, identity: str, former_keys: Callable[[], Iterable[str]] = tuple) -> "Address":
        """Build an address from a code identity, which is empty for built-in code at version 1."""
        return Address(kind, key, digest(identity), former_keys, migrations.code_aliases(identity))

    def matches_code(self, code: str) -> bool:
        return code[:16] == self.code[:16] or code[:16] in self.aliases


@dataclass(frozen=True)
class Artifact:
    folder: Path
    info: dict[str, Any]
    code: str
    created: str


class Cache:
    def __init__(self, root: str | Path | None = None) -> None:
        chosen = root or os.environ.get("UDG_BENCH_CACHE") or platformdirs.user_cache_dir("udg-bench")
        self.root = Path(chosen).expanduser()
        self._verified: dict[Path, Artifact] = {}

    def find(self, address: Address) -> Artifact | None:
        """Return the artifact, or None if it is missing or damaged."""
        found = self.open(self.folder(address))
        if found or not address.aliases:
            return found
        return next(filter(None, map(self.open, self._alias_folders(address))), None)

    def folders(self, address: Address) -> list[Path]:
        """Return an entry's folder, and any that an earlier release used for it."""
        return [self.folder(address), *self._alias_folders(address)]

    def _alias_folders(self, address: Address) -> list[Path]:
        """Return the other folders that hold the same computation."""
        return [folder for folder in self.other_code_folders(address) if address.matches_code(folder.name)]

    def touch(self, artifact: Artifact) -> None:
        """Mark an artifact as recently used, for `cache prune`."""
        with suppress(OSError):  # a read-only cache
            (artifact.folder / MANIFEST).touch()

    def find_outdated(self, address: Address) -> Artifact | None:
        """Return the newest artifact with the same inputs and settings but different code."""
        others = map(self.open, self.other_code_folders(address))
        return max(filter(None, others), key=lambda artifact: artifact.created, default=None)

    def other_code_folders(self, address: Address) -> list[Path]:
        own, keys = self.folder(address), (address.key, *address.former_keys())
        parents = (self.folder(replace(address, key=key)).parent for key in keys)
        return [other for parent in parents for other in parent.glob("*") if other != own and not other.suffix]

    def fetch(self, address: Address, build: Callable[[Path], dict[str, Any]]) -> Artifact:
        """Return the artifact, building it if needed. `build` fills a folder and returns the artifact's `info`."""
        found = self.find(address)
        if found:
            return found
        folder = self.folder(address)
        with self.writing():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                return self.find(address) or self._build(address, folder, build)

    @contextmanager
    def in_use(self) -> Iterator[Path]:
        """Hold a lock that blocks `cache prune`, and yield its path."""
        path = self.root / "running" / f"{uuid.uuid4().hex}.lock"
        try:
            with ExitStack() as stack:
                with suppress(OSError):  # a run that needs nothing new works on a read-only cache
                    stack.enter_context(try_lock(path))
                yield path
        finally:
            with suppress(OSError):
                path.unlink()

    def is_in_use(self) -> bool:
        """Return whether any command is running jobs or building an artifact."""
        partials = self.root.glob("*/*/*.partial")
        return any(map(is_held, [*self.root.glob("running/*.lock"), *(p.with_suffix(".lock") for p in partials)]))

    @contextmanager
    def scratch_file(self) -> Iterator[IO[bytes]]:
        """Open a temporary file on the cache's disk, which usually has more room than the system's."""
        with self.writing(), TemporaryFile(dir=self.root) as file:
            yield file

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn a full or read-only disk into a `UserError`."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            root, place = self.root.absolute(), Path(str(error.filename or self.root)).absolute()
            if error.errno is None or not (place.is_relative_to(root) or root.is_relative_to(place)):
                raise  # not a cache file: a method may have opened its own
            raise UserError(
                f"Cannot write to the cache {self.root}: {error.strerror or error}. "
                "Free some space, or choose a writable folder with --cache."
            ) from error

    def survey(self, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Yield each artifact's folder and `info`, without verifying its files."""
        for path in sorted(self.root.glob(f"{kind}/*/*/{MANIFEST}")):
            manifest = None if path.parent.suffix else _read_manifest(path.parent)
            if manifest:
                yield path.parent, manifest["info"]

    def open(self, folder: Path) -> Artifact | None:
        """Return the artifact in a folder, or None unless all its files are intact."""
        if folder not in self._verified:
            manifest = _read_manifest(folder)
            try:
                if not manifest or not all(_is_intact(folder / name, sha) for name, sha in manifest["files"].items()):
                    return None
            except OSError:
                return None
            self._verified[folder] = Artifact(folder, manifest["info"], manifest["code"], manifest["created"])
        return self._verified[folder]

    def folder(self, address: Address) -> Path:
        return self.root / address.kind / address.key[:32] / address.code[:16]

    def _build(self, address: Address, folder: Path, build: Callable[[Path], dict[str, Any]]) -> Artifact:
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        try:
            try:
                info = json.loads(json.dumps(build(partial)))
            except Exception:
                _complete_files(partial)  # libraries report a full disk in many ways, so let the system name it
                raise
            files = {path.relative_to(partial).as_posix(): file_digest(path) for path in _complete_files(partial)}
            created = datetime.now(UTC).isoformat(timespec="milliseconds")
            body = {"code": address.code, "created": created, "info": info, "files": files}
            manifest = {"schema_version": ARTIFACT_VERSION, "sha256": digest(body), **body}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
            shutil.rmtree(folder, ignore_errors=True)  # a damaged copy
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self._verified[folder] = Artifact(folder, info, address.code, created)
        return self._verified[folder]


def _complete_files(folder: Path) -> list[Path]:
    """List the files that a build wrote, and raise if one was cut short. Some libraries ignore a failed write."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        check_can_grow(path)
    return files


def _is_intact(path: Path, sha256: str) -> bool:
    return file_digest(path) == sha256 and not migrations.is_truncated(path)


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest: dict[str, Any] = dict(json.loads((folder / MANIFEST).read_bytes()))
        known = manifest.pop("schema_version") == ARTIFACT_VERSION
        return manifest if known and manifest.pop("sha256") == digest(manifest) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None
