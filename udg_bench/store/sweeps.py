"""The state of each run's jobs, kept in the cache for `status` and for processes that work together.

No result depends on this bookkeeping, so a failure to write it stops nothing.
"""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from udg_bench.store.files import is_held, write_atomic

SWEEP_VERSION = 1
State = Literal["done", "running", "interrupted", "failed", "waiting"]
_MANIFEST = "sweep.json"
_TAIL = 4096  # bytes of a log, which hold its last line


@dataclass(frozen=True)
class JobStatus:
    title: str
    state: State
    message: str = ""  # why it failed
    step: int | None = None
    steps: int | None = None
    log: str | None = None


def _read(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        found = json.loads(path.read_bytes())
        if isinstance(found, dict) and found.get("schema_version") == SWEEP_VERSION:
            return found
    return {}


def _last_step(log: Path) -> int | None:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL))
        for line in reversed(file.read().splitlines()):
            with suppress(ValueError, KeyError, TypeError):
                return int(json.loads(line)["step"])
    return None


class Sweep:
    def __init__(self, cache_root: Path, name: str) -> None:
        self._root, self.name, self.folder = cache_root, name, cache_root / "sweeps" / name

    @staticmethod
    def newest_first(cache_root: Path) -> list["Sweep"]:
        sweeps = [Sweep(cache_root, path.parent.name) for path in cache_root.glob(f"sweeps/*/{_MANIFEST}")]
        return sorted((s for s in sweeps if s.manifest), key=lambda sweep: sweep.manifest["began"], reverse=True)

    @property
    def manifest(self) -> dict[str, Any]:
        found = _read(self.folder / _MANIFEST)
        return found if {"title", "began", "jobs"} <= set(found) else {}

    def begin(self, title: str, jobs: Mapping[str, str], done: set[str]) -> None:
        """List the jobs, as titles by id. Jobs that failed before are tried again."""
        self._write(_MANIFEST, {"title": title, "began": time.time(), "jobs": dict(jobs)})
        for job in jobs:
            state = self.facts(job).get("state")
            if job in done and state != "done":
                self.mark(job, "done")
            elif job not in done and state in ("done", "failed"):
                self.mark(job, "waiting")

    def mark(self, job: str, state: State, **facts: Any) -> None:
        """Set a job's state. A running job gives its `lock`, `log` and `steps`, and a failed one a `message`."""
        self._write(f"{job}.json", {"state": state, **facts})

    def facts(self, job: str) -> dict[str, Any]:
        return _read(self.folder / f"{job}.json")

    def jobs(self) -> Iterator[JobStatus]:
        for job, title in self.manifest.get("jobs", {}).items():
            facts = self.facts(job)
            state = facts.get("state", "waiting")
            if state == "running" and not is_held(self._root / facts.get("lock", "")):
                state = "interrupted"
            log = self._root / facts["log"] if "log" in facts else None
            step = _last_step(log) if log else None
            shown = str(log) if log and log.exists() else None
            yield JobStatus(title, state, facts.get("message", ""), step, facts.get("steps") or None, shown)

    def _write(self, name: str, facts: Mapping[str, Any]) -> None:
        with suppress(OSError):
            write_atomic(self.folder / name, json.dumps({"schema_version": SWEEP_VERSION, **facts}).encode())
