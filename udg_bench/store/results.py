"""A folder of results: one small JSON file for each record."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile

from pydantic import ValidationError

from udg_bench.config.schema import read_bytes
from udg_bench.errors import UserError
from udg_bench.store.files import write_whole
from udg_bench.store.records import RECORD_VERSION, CodeIdentity, Record

MAX_RECORD_BYTES = 64 << 20  # far above what a run writes, but a method's details once had no limit


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it holds {name}")


def read_record(path: Path) -> Record:
    try:
        fields = json.loads(read_bytes(path, MAX_RECORD_BYTES), parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a whole JSON file: {error}.") from None
    if not isinstance(fields, dict) or "schema_version" not in fields:
        raise UserError(f"{path} is not a udg-bench record.")
    if fields["schema_version"] != RECORD_VERSION:
        raise UserError(f"{path} is a record of version {fields['schema_version']!r}. Upgrade udg-bench to read it.")
    try:
        return Record.model_validate(fields)
    except ValidationError as error:
        faults = error.errors()
    first, keys = faults[0], [".".join(map(str, fault["loc"])) for fault in faults]
    if first["type"] == "value_error":
        raise UserError(f"{path} contradicts itself: {first['ctx']['error']}.")
    if first["type"].startswith(("greater_than", "less_than")):
        raise UserError(f"{path} has an impossible {keys[0]}: {first['input']}.")
    some = ", ".join(keys[:8])
    if len(keys) > 8:
        some += " and more"
    raise UserError(f"{path} is not a whole record: it lacks {some}, or has them in another form.")


def _begins_as_record(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            opening = file.read(1 << 14).replace(b"\0", b"")  # also in UTF-16
    except OSError:
        return False
    return b'"schema_version"' in opening and b'"variant"' in opening


def _as_the_latest(record: Record, path: Path) -> Record:
    """A cached result keeps the date on which it was computed, and yet the run that was made last must count."""
    dates = {record.id: record.created}
    for file in path.parent.glob(f"{path.stem.rpartition('-')[0]}-*.json"):
        with suppress(UserError):  # tables name a damaged record
            other = read_record(file)
            if _measurement(other) == _measurement(record):
                dates[other.id] = max(other.created, dates.get(other.id, ""))
    own = dates.pop(record.id)
    if any(date >= own for date in dates.values()):
        own = max(datetime.now(UTC).isoformat(timespec="milliseconds"), own)
    return record if own == record.created else record.changed(created=own)


def _measurement(record: Record) -> object:
    """What two records of one cell and seed share if one is to replace the other."""
    tuning = record.tuning and (record.tuning.rule, record.tuning.trials)
    code = record.code or CodeIdentity()
    settings = tuning or record.settings
    return record.task, record.preset, code.method, code.evaluator, record.pretrain_data, record.progress, settings


class Results:
    """A results folder. A record's name holds a digest of its inputs and its accuracy, so none replaces another."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def check_writable(self) -> None:
        try:
            (self.root / "runs").mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.root / "runs").close()
        except OSError as error:
            raise self._unwritable(error) from None

    def path(self, record: Record) -> Path:
        labels = f"{record.shots}shot" if record.shots else "list"
        labels = f"{100 * record.label_fraction:g}" if record.label_fraction else labels
        name = f"{record.target}-{labels}-{record.evaluator}-s{record.seed}-{record.id[:12]}.json"
        parts = (record.protocol, record.name or record.method, name)
        # Users name domains and protocols, and a name must not act as a path.
        return self.root.joinpath(
            "runs", *(re.sub(r"^\W|[^\w.+-]", "_", part[-100:], flags=re.ASCII) for part in parts)
        )

    def write(self, record: Record) -> Record:
        """Returns it as it was written: dated now, if it would otherwise lose to one that an earlier run left."""
        path = self.path(record)
        record = _as_the_latest(record, path)
        try:
            write_whole(path, (json.dumps(record.dump(), indent=1, allow_nan=False) + "\n").encode(), durable=True)
        except OSError as error:
            raise self._unwritable(error) from None
        return record

    def read(self, problems: dict[Path, str]) -> Iterator[Record]:
        """Every record at any depth, so that folders merge by copying. What cannot be read goes into `problems`.

        Outside a `runs` folder, a file that does not begin as a record does is someone else's.
        """
        seen: set[str] = set()

        def unlisted(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                problems[Path(error.filename)] = f"Cannot read {error.filename}: {error.strerror}."

        for name, folders, files in os.walk(self.root, onerror=unlisted, followlinks=True):
            real, folder = os.path.realpath(name), Path(name)
            folders[:] = [] if real in seen else sorted(f for f in folders if f[0] != "." and f != "__MACOSX")
            ours = "runs" in (self.root.name, *folder.relative_to(self.root).parts)
            for file in [] if real in seen else sorted(files):
                if file[0] != "." and file.lower().endswith(".json") and (ours or _begins_as_record(folder / file)):
                    try:
                        yield read_record(folder / file)
                    except UserError as error:
                        problems[folder / file] = str(error)
            seen.add(real)

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(
            f"Cannot write records to {self.root}: {error.strerror}. Choose another folder with --results."
        )
