"""Reading and writing a results folder.

A run writes one JSON file per record. Reference records are packed, with one JSONL file per table row: the first
line holds the fields that the row's records share, and each further line holds the rest of one record.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from pydantic import ValidationError

from udg_bench.config.schema import read_bytes
from udg_bench.errors import UserError, listing
from udg_bench.store import migrations
from udg_bench.store.files import write_atomic
from udg_bench.store.records import RECORD_VERSION, CodeIdentity, Record

PACKED_VERSION = 1
PACKED_SUFFIX = ".jsonl"
MAX_FILE_BYTES = 64 << 20  # far above what a run writes, but older records had no limit on a method's details
_NESTED = ("pretraining", "evaluation")  # packed field by field, as their versions and hardware are usually shared


class RecordNotFoundError(UserError):
    """The text names neither a file nor the id of a record."""


class Results:
    """A results folder. A record's file name includes its id, so different results never overwrite each other."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def check_writable(self) -> None:
        try:
            (self.root / "runs").mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.root / "runs").close()
        except OSError as error:
            raise self._write_error(error) from None

    def path(self, record: Record) -> Path:
        labels = f"{record.shots}shot" if record.shots else "list"
        labels = f"{100 * record.label_fraction:g}" if record.label_fraction else labels
        name = f"{record.target}-{labels}-{record.evaluator}-s{record.seed}-{record.id[:12]}.json"
        return self.root.joinpath("runs", *map(safe_name, (record.protocol, record.name or record.method, name)))

    def write(self, record: Record) -> Record:
        """Write a record and return it as written, which may be with a later date."""
        path = self.path(record)
        record = _dated_as_latest(record, path)
        try:
            write_atomic(path, (json.dumps(record.dump(), indent=1, allow_nan=False) + "\n").encode(), durable=True)
        except OSError as error:
            raise self._write_error(error) from None
        return record

    def read(self, problems: dict[Path, str]) -> Iterator[Record]:
        """Yield every record in the folder, and add the message for each unreadable file to `problems`."""
        reference_ids = migrations.listed_reference_ids(self.root)
        for path in self.files(problems):
            try:
                records = read_packed(path) if path.suffix.lower() == PACKED_SUFFIX else [read_record(path)]
            except UserError as error:
                problems[path] = str(error)
                continue
            yield from (r.changed(reference=True) if r.id[:12] in reference_ids else r for r in records)

    def files(self, problems: dict[Path, str]) -> Iterator[Path]:
        """Yield the record files at any depth, so that results folders can be merged by copying.

        Inside a `runs` folder, every JSON and JSONL file counts. Elsewhere, only those that start like ours do.
        """
        visited: set[str] = set()

        def report(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                problems[Path(error.filename)] = f"Cannot read {error.filename}: {error.strerror}."

        for name, folders, files in os.walk(self.root, onerror=report, followlinks=True):
            if os.path.realpath(name) in visited:  # reached again through a symbolic link
                folders.clear()
                continue
            visited.add(os.path.realpath(name))
            folders[:] = sorted(folder for folder in folders if folder[0] != "." and folder != "__MACOSX")
            in_runs = "runs" in (self.root.name, *Path(name).relative_to(self.root).parts)
            for file in sorted(files):
                is_json = file[0] != "." and file.lower().endswith((".json", PACKED_SUFFIX))
                if is_json and (in_runs or _starts_like_ours(Path(name, file))):
                    yield Path(name, file)

    def _write_error(self, error: OSError) -> UserError:
        return UserError(
            f"Cannot write records to {self.root}: {error.strerror}. Choose another folder with --results."
        )


def safe_name(text: str) -> str:
    """Turn a user's text, such as a domain's name, into a file name that cannot act as a path."""
    return re.sub(r"^\W|[^\w.+-]", "_", text[-100:], flags=re.ASCII)


def find_record(source: str | Path, results: str | Path | None = None) -> Record:
    """Read a record from its file, or look up its id, or a unique prefix of it, in a results folder."""
    path, prefix = Path(source).expanduser(), str(source).lower()
    if os.path.lexists(path) and not path.is_dir():
        if path.suffix.lower() == PACKED_SUFFIX:
            raise UserError(f"{path} holds a whole row of records. Give the id of one, and its folder as --results.")
        return read_record(path)
    if not re.fullmatch(r"[0-9a-f]{4,64}", prefix):
        raise RecordNotFoundError(f"{source} is neither a record file nor 4 or more digits of a record's id.")

    folder, problems = Path(results or "results").expanduser(), dict[Path, str]()
    matches = [record for record in Results(folder).read(problems) if record.id.startswith(prefix)]
    by_id = {record.id: record for record in sorted(matches, key=lambda record: record.created)}
    if len(by_id) > 1:
        raise UserError(f"{prefix} matches several records. Give more digits:{listing(sorted(by_id), most=10)}")
    if not by_id:
        message = f"No record in {folder} has the id {prefix}. Name the folder that holds it with --results."
        if problems:
            message += f" These files could not be searched:{listing(list(problems.values()), most=10)}"
        raise RecordNotFoundError(message)
    return by_id.popitem()[1]


def read_record(path: Path) -> Record:
    return _validate(_parse(read_bytes(path, MAX_FILE_BYTES), str(path)), str(path), reference=False)


def read_packed(path: Path) -> list[Record]:
    """Read a packed file, whose records are reference records. Any damage rejects the whole file."""
    raw = read_bytes(path, MAX_FILE_BYTES)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeError:
        raise UserError(f"{path} is not a text file.") from None
    numbered = enumerate(text.splitlines(), 1)
    lines = {f"Line {number} of {path}": line for number, line in numbered if line.strip()}
    objects = [(where, _parse(line, where)) for where, line in lines.items()]

    header = objects.pop(0)[1] if objects else {}
    if header.get("schema_version", PACKED_VERSION) != PACKED_VERSION:
        raise UserError(f"{path} has format version {header['schema_version']!r}. Upgrade udg-bench to read it.")
    if not ({"schema_version", "count"} <= header.keys() and isinstance(header.get("shared"), dict)):
        raise UserError(f"{path} is not a packed file of udg-bench records: its header line is missing.")
    if len(objects) != header["count"]:
        raise UserError(f"{path} is damaged: it should hold {header['count']!r} records, but has {len(objects)}.")
    records = [_validate(_merge(header["shared"], fields), where, reference=True) for where, fields in objects]
    if len({record.id for record in records}) < len(records):
        raise UserError(f"{path} is damaged: it holds a record twice.")
    return records


def write_packed(path: Path, records: Sequence[Record]) -> None:
    dumps = [record.dump() for record in records]
    shared = _shared_fields(dumps) | {key: _shared_fields([fields[key] for fields in dumps]) for key in _NESTED}
    lines = [{"schema_version": PACKED_VERSION, "count": len(records), "shared": shared}]
    for fields in dumps:
        nested = {key: _without(fields[key], shared[key]) for key in _NESTED}
        lines.append(_without(fields, shared) | nested)
    text = "".join(json.dumps(line, separators=(",", ":"), allow_nan=False) + "\n" for line in lines)
    if len(text) > MAX_FILE_BYTES:
        raise UserError(f"{path} would be larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    write_atomic(path, text.encode(), durable=True)


def _shared_fields(objects: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the fields that are identical in all objects. Comparing reprs tells 1 from 1.0, and keeps key order."""
    return {
        key: value
        for key, value in objects[0].items()
        if all(key in other and repr(other[key]) == repr(value) for other in objects)
    }


def _without(fields: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in shared}


def _merge(shared: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    merged = shared | fields
    for key in _NESTED:
        if isinstance(shared.get(key), dict) and isinstance(fields.get(key), dict):
            merged[key] = shared[key] | fields[key]
    return merged


def _parse(text: str | bytes, where: str) -> dict[str, Any]:
    def reject_constant(name: str) -> None:
        raise ValueError(f"it holds {name}")

    try:
        fields = json.loads(text, parse_constant=reject_constant)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not a whole JSON object: {error}.") from None
    if not isinstance(fields, dict):
        raise UserError(f"{where} is not a udg-bench record.")
    return fields


def _validate(fields: dict[str, Any], where: str, reference: bool) -> Record:
    if "schema_version" not in fields:
        raise UserError(f"{where} is not a udg-bench record.")
    if fields["schema_version"] != RECORD_VERSION:
        raise UserError(f"{where} is a record of version {fields['schema_version']!r}. Upgrade udg-bench to read it.")
    try:
        return Record.model_validate(fields | {"reference": reference})
    except ValidationError as error:
        faults = error.errors()
    first, keys = faults[0], [".".join(map(str, fault["loc"])) for fault in faults]
    if first["type"] == "value_error":
        raise UserError(f"{where} contradicts itself: {first['ctx']['error']}.")
    if first["type"].startswith(("greater_than", "less_than")):
        raise UserError(f"{where} has an impossible {keys[0]}: {first['input']}.")
    names = ", ".join(keys[:8]) + (" and more" if len(keys) > 8 else "")
    raise UserError(f"{where} is not a valid record: it lacks {names}, or has the wrong type there.")


def _starts_like_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(1 << 14).replace(b"\0", b"")  # also matches UTF-16
    except OSError:
        return False
    return b'"schema_version"' in start and (b'"variant"' in start or b'"shared"' in start)


def _dated_as_latest(record: Record, path: Path) -> Record:
    """Date a record now if another record of the same measurement is newer.

    Tables use the newest record. A cached score keeps its original date, so the last run could otherwise lose.
    """
    dates = {record.id: record.created}
    for file in path.parent.glob(f"{path.stem.rpartition('-')[0]}-*.json"):
        with suppress(UserError):  # tables report damaged records
            other = read_record(file)
            if _measurement_key(other) == _measurement_key(record):
                dates[other.id] = max(other.created, dates.get(other.id, ""))
    created = dates.pop(record.id)
    if any(date >= created for date in dates.values()):
        created = max(datetime.now(UTC).isoformat(timespec="milliseconds"), created)
    return record if created == record.created else record.changed(created=created)


def _measurement_key(record: Record) -> object:
    """Return what two records of one cell and seed must share for the newer to replace the older."""
    tuning = record.tuning and (record.tuning.rule, record.tuning.trials)
    code = record.code or CodeIdentity()
    settings = tuning or record.settings
    return record.task, record.preset, code.method, code.evaluator, record.pretrain_data, record.progress, settings
