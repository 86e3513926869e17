"""What `data check` found, for the terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from udg_bench.errors import listing
from udg_bench.progress import plural


def new_table() -> Table:
    return Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False)


def _total(groups: Sequence[Mapping[str, Any]]) -> int:
    return sum(files["count"] for files in groups)


def _reasons(groups: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = []
    for files in groups:
        more = ", ..." if files["count"] > 3 else ""
        lines.append(f"{files['reason']} ({files['count']:,}): {', '.join(files['paths'][:3])}{more}")
    return lines


def report(found: Mapping[str, Any]) -> Iterator[str | Table]:
    counts, splits = found["counts"], found["splits"]
    total = sum(sum(by_split.values()) for by_split in splits.values())
    images = "SYNTHETIC images" if found["synthetic"] else "images"
    yield f"{found['name']}: {total:,} {images}, digest {found['data_sha256'][:16]}"
    table = new_table()
    table.add_column("")
    for domain in counts:
        table.add_column(Text(domain), justify="right")
    for section in (counts, splits):
        for name in next(iter(section.values())):
            if any(by_name[name] for by_name in section.values()):
                table.add_row(Text(name), *(f"{by_name[name]:,}" for by_name in section.values()))
        table.add_section()
    yield table
    if found["departure"]:
        yield f"Not the official {found['name']}: {found['departure']}."
    gaps = [f"{domain} lacks {', '.join(labels)}" for domain, labels in found["gaps"].items()]
    repeated = [f"across {', '.join(group['across'])}: {' = '.join(group['paths'])}" for group in found["identical"]]
    sections = (
        (_reasons(found["left_out"]), "No file is left out.", f"{plural(_total(found['left_out']), 'file')} left out"),
        (
            _reasons(found["unlabelled"]),
            "Every image has a label.",
            plural(_total(found["unlabelled"]), "unlabelled image"),
        ),
        (gaps, "No domain lacks a class.", "Gaps"),
        (found["unreadable"], "Every image can be read.", plural(len(found["unreadable"]), "unreadable image")),
        (
            repeated,
            "No image is in two domains, splits or classes.",
            f"{plural(len(repeated), 'group')} of identical images",
        ),
        (
            [" = ".join(pair) for pair in found["copies"]],
            "No source image is a copy of a scored one.",
            f"{plural(len(found['copies']), 'pair')} of copies, of which a run leaves out the one in its sources",
        ),
    )
    yield "\n".join(f"{heading}:{listing(lines)}" if lines else clean for lines, clean, heading in sections)
    if any(len(lines) > 50 for lines, _, _ in sections):
        yield "--json gives the whole lists."
