"""Pack the records that runs wrote into results/runs, which makes them reference records.

    python results/reference.py [RESULTS_FOLDER]

Each row gets one file. A new record replaces the row's packed record for the same cell and seed, if there is one.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Hashable
from pathlib import Path

from udg_bench.errors import UserError
from udg_bench.store.records import Record
from udg_bench.store.results import PACKED_SUFFIX, Results, read_packed, read_record, safe_name, write_packed


def row_file(runs: Path, record: Record) -> Path:
    """Return the file for a record's row. An ablation's whole grid shares one."""
    varied = record.ablation.keys if record.ablation else []
    parts = [record.preset, record.name or record.method, record.backbone]
    for key, value in record.variant.items():
        if key not in varied and key.removeprefix("method.") not in varied:
            parts.append(f"{key}-{value}")
    if record.tuning:
        parts.append(f"tuned-{record.tuning.rule}-{record.tuning.trials}")
    if record.progress < 100:
        parts.append(f"at-{record.progress}")
    return runs / safe_name(record.protocol) / ("-".join(map(safe_name, parts)) + PACKED_SUFFIX)


def cell_and_seed(record: Record) -> Hashable:
    """Return a key that is unique within a row's file. It ignores code versions and resolved settings."""
    place = record.ablation and (record.ablation.row, record.ablation.column)
    inputs = record.task, record.init, record.pretrain_data and record.pretrain_data.sha256, json.dumps(record.variant)
    return inputs, place, record.evaluator, record.target, record.label_fraction, record.shots, record.seed


def reading_order(record: Record) -> tuple[str, str, float, int, str]:
    return record.evaluator, record.target, record.label_fraction or record.shots or 0, record.seed, record.id


def pack(runs: Path) -> None:
    problems: dict[Path, str] = {}
    rows: dict[Path, dict[Path, Record]] = defaultdict(dict)
    for path in Results(runs).files(problems):
        if path.suffix.lower() != PACKED_SUFFIX:
            record = read_record(path)
            rows[row_file(runs, record)][path] = record
    if problems:
        raise UserError("\n".join(problems.values()))

    for file, new in rows.items():
        old = read_packed(file) if file.exists() else []
        oldest_first = [*old, *sorted(new.values(), key=lambda record: record.created)]
        kept = {cell_and_seed(record): record for record in oldest_first}
        write_packed(file, sorted(kept.values(), key=reading_order))
        for path in new:
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
        print(f"{file.relative_to(runs)}: {len(new)} packed, {len(oldest_first) - len(kept)} replaced")


if __name__ == "__main__":
    try:
        pack(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent, "runs"))
    except UserError as error:
        sys.exit(str(error))
