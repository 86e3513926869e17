"""The reference records of a results folder. Other records stand beside them, and never replace them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from textwrap import fill

from udg_bench.config.schema import RECIPE_VERSION, build, read_recipe
from udg_bench.errors import UserError
from udg_bench.store.results import Results

FILE = "reference.toml"
ID_LENGTH = 12  # as in a record's file name
REFERENCE = " (reference)"  # after the name of a row, where the user has one of that name


@dataclass(frozen=True)
class Reference:
    ids: tuple[str, ...]


def reference_text(ids: Iterable[str]) -> str:
    quoted = " ".join(f'"{own}",' for own in sorted({own[:ID_LENGTH] for own in ids}))
    lines = fill(quoted, 120, initial_indent="    ", subsequent_indent="    ")
    opening = "# The ids of this folder's reference records. Tables show any other record beside them."
    return f"{opening}\nschema_version = {RECIPE_VERSION}\nids = [\n{lines}\n]\n"


def reference_ids(folders: Iterable[Path]) -> set[str]:
    """Each folder is a results folder, or lies in the `runs` of one."""
    ids: set[str] = set()
    for folder in folders:
        ids.update(record.id[:ID_LENGTH] for record in Results(folder).read({}) if record.reference)
        roots = (part.parent for part in (folder.absolute(), *folder.absolute().parents) if part.name == "runs")
        for path in filter(Path.is_file, (root / FILE for root in (folder, *roots))):
            table = read_recipe(path)
            try:
                ids.update(own[:ID_LENGTH] for own in build(Reference, table).ids)
            except UserError as error:
                raise UserError(f"{path}: {error}") from None
    return ids
