"""A cache of folders, each named by a digest of all that determines it.

An artifact is `<kind>/<key>/<code>/`: `key` covers its inputs and settings, and `code` the
code that computed it. Keeping the two apart lets a run say that only the code changed.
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

from udg_bench.config.versions import RELEASED_CODE
from udg_bench.errors import UserError
from udg_bench.hashing import digest, file_digest
from udg_bench.store.files import claimed, is_held

MANIFEST = "artifact.json"
ARTIFACT_VERSION = 1


@dataclass(frozen=True)
class Address:
    kind: str
    key: str
    code: str
    former_keys: Callable[[], Iterable[str]] = field(default=tuple, compare=False)  # that older code may have given it
    same_code: frozenset[str] = field(default=frozenset(), compare=False)  # other names of its code's folder

    @staticmethod
    def of_code(kind: str, key: str, code: str, former_keys: Callable[[], Iterable[str]] = tuple) -> "Address":
        """`code` is an identity. An empty one also finds what releases cached under a digest of the source."""
        return Address(kind, key, digest(code), former_keys, frozenset() if code else RELEASED_CODE)

    def is_its_code(self, code: str) -> bool:
        return code[:16] == self.code[:16] or code[:16] in self.same_code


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
        """The artifact, unless it is absent or damaged."""
        found = self.open(self.folder(address))
        if found or not address.same_code:
            return found
        return next(filter(None, map(self.open, self.equal_folders(address))), None)

    def equal_folders(self, address: Address) -> list[Path]:
        """Beside its own, those that hold the same computation."""
        return [folder for folder in self.older_folders(address) if address.is_its_code(folder.name)]

    def touch(self, artifact: Artifact) -> None:
        """Note that a run has used it, for `cache prune`."""
        with suppress(OSError):  # a read-only cache
            (artifact.folder / MANIFEST).touch()

    def find_older(self, address: Address) -> Artifact | None:
        """The newest artifact that differs from the address in its code alone."""
        others = map(self.open, self.older_folders(address))
        return max(filter(None, others), key=lambda artifact: artifact.created, default=None)

    def older_folders(self, address: Address) -> list[Path]:
        own, keys = self.folder(address), (address.key, *address.former_keys())
        parents = (self.folder(replace(address, key=key)).parent for key in keys)
        return [other for parent in parents for other in parent.glob("*") if other != own and not other.suffix]

    def fetch(self, address: Address, build: Callable[[Path], dict[str, Any]]) -> Artifact:
        """The artifact, built if need be: `build` fills a folder and returns facts to keep."""
        found = self.find(address)
        if found:
            return found
        folder = self.folder(address)
        with self.writing():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                return self.find(address) or self._build(address, folder, build)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps `cache prune` away."""
        path = self.root / "running" / f"{uuid.uuid4().hex}.lock"
        try:
            with ExitStack() as stack:
                with suppress(OSError):  # a run that needs nothing new works on a read-only cache
                    stack.enter_context(claimed(path))
                yield
        finally:
            with suppress(OSError):
                path.unlink()

    def is_in_use(self) -> bool:
        """Also by a command that is building an entry."""
        partials = self.root.glob("*/*/*.partial")
        return any(map(is_held, [*self.root.glob("running/*.lock"), *(p.with_suffix(".lock") for p in partials)]))

    @contextmanager
    def scratch_file(self) -> Iterator[IO[bytes]]:
        """A temporary file on the cache's disk, which is larger than most temporary folders."""
        with self.writing(), TemporaryFile(dir=self.root) as file:
            yield file

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a full or read-only disk into one message."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            root, place = self.root.absolute(), Path(str(error.filename or self.root)).absolute()
            if error.errno is None or not (place.is_relative_to(root) or root.is_relative_to(place)):
                raise  # a method's own file, say
            raise UserError(
                f"Cannot write to the cache {self.root}: {error.strerror or error}. "
                "Choose a writable folder with room, using --cache."
            ) from error

    def survey(self, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Each artifact's folder and facts, without checking its files."""
        for path in sorted(self.root.glob(f"{kind}/*/*/{MANIFEST}")):
            manifest = None if path.parent.suffix else _read_manifest(path.parent)
            if manifest:
                yield path.parent, manifest["info"]

    def open(self, folder: Path) -> Artifact | None:
        if folder not in self._verified:
            manifest = _read_manifest(folder)
            try:
                if not manifest or any(file_digest(folder / name) != sha for name, sha in manifest["files"].items()):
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
            info = json.loads(json.dumps(build(partial)))
            files = {p.relative_to(partial).as_posix(): file_digest(p) for p in partial.rglob("*") if p.is_file()}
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


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    try:
        manifest: dict[str, Any] = dict(json.loads((folder / MANIFEST).read_bytes()))
        known = manifest.pop("schema_version") == ARTIFACT_VERSION
        return manifest if known and manifest.pop("sha256") == digest(manifest) else None
    except (OSError, ValueError, TypeError, KeyError):
        return None
