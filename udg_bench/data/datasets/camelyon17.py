"""Camelyon17 as WILDS distributes it: patches of lymph node slides, whose hospital is the domain."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path

from udg_bench.config.schema import read_text
from udg_bench.data.dataset import Dataset
from udg_bench.data.definition import Copy, Definition
from udg_bench.data.io.index import VALIDATION_SHARE, Entry, limited
from udg_bench.data.io.survey import Survey
from udg_bench.data.io.tables import MAX_CSV_BYTES, CsvFile, plain_name
from udg_bench.errors import UserError

COUNTS = {"hospital_0": 59436, "hospital_1": 34904, "hospital_2": 85054, "hospital_3": 129838, "hospital_4": 146722}
CLASSES = ("normal", "tumor")
_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "center")


def _patches(table: CsvFile) -> Iterator[tuple[str, str, int, str]]:
    """Each patch's hospital, class, patient and file."""
    for line, cells in table.rows():
        try:
            patient, node, x, y, tumor, center = (int(plain_name(cells[column])) for column in _COLUMNS)
            hospital, label = tuple(COUNTS)[center], CLASSES[tumor]
        except (ValueError, IndexError):
            raise UserError(
                f"{table.path}, line {line}: expected whole numbers, with tumor 0 or 1 and center 0 to 4."
            ) from None
        slide = f"patient_{patient:03}_node_{node}"
        yield hospital, label, patient, f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png"


def held_out(patients: Mapping[int, Counter[str]]) -> tuple[int, ...]:
    """The one or two of a hospital's patients whose patches come nearest to a tenth of each class.

    Neighbouring patches look alike, so a slide is never divided. Nor is a patient, who may have several.
    """
    totals = sum(patients.values(), Counter())

    def distance(chosen: tuple[int, ...]) -> tuple[int, float]:
        shares = [sum(patients[patient][label] for patient in chosen) / total for label, total in totals.items()]
        return sum(share in (0, 1) for share in shares), sum(abs(share - VALIDATION_SHARE) for share in shares)

    choices = [chosen for size in (1, 2) if size < len(patients) for chosen in combinations(sorted(patients), size)]
    return min(choices, key=distance, default=())


def _entries(root: Path) -> list[Entry]:
    path = root / "metadata.csv"
    table = CsvFile.find(path, read_text(path, MAX_CSV_BYTES), _COLUMNS, {column: (column,) for column in _COLUMNS})
    if not table:
        raise UserError(f"{path} has no header with the columns {', '.join(_COLUMNS)}.")
    patches = dict.fromkeys(_patches(table))
    counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for hospital, label, patient, _ in patches:
        counts[hospital][patient][label] += 1
    val = {hospital: held_out(patients) for hospital, patients in counts.items()}
    entries = (
        Entry(root / file, hospital, label, "val" if patient in val[hospital] else "train")
        for hospital, label, patient, file in patches
    )
    return limited(entries, path)


def read(copy: Copy) -> Dataset:
    survey = Survey.of_parts(copy.root, [copy.root / "patches"], "not listed in metadata.csv")
    return copy.indexed(_entries(copy.root), survey)


DATASET = Definition(
    title="Camelyon17",
    description="Camelyon17 (WILDS): 455,954 tissue patches, with or without tumour, from 5 hospitals.",
    domains=tuple(COUNTS),
    classes=CLASSES,
    counts=COUNTS,
    layouts=("patches/ beside metadata.csv",),
    markers=("metadata.csv", "patches"),
    citation="Bandi et al., IEEE Transactions on Medical Imaging 38(2), 2018; Koh et al., WILDS, ICML 2021",
    terms="public domain (CC0)",
    origin="WILDS, https://github.com/p-lambda/wilds",
    read=read,
)
