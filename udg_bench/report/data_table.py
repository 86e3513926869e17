"""The terminal report of `data check`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from udg_bench.errors import listing
from udg_bench.progress import plural


def new_table() -> Table:
    return Table(box=box.HORIZONTALS, pad_edge=False, show_edge=False)


def _file_groups(groups: Sequence[Mapping[str, Any]], noun: str, suffix: str = "") -> tuple[str, list[str]]:
    """Return a heading that counts the files, and a line for each reason."""
    lines = []
    for group in groups:
        more = ", ..." if group["count"] > 3 else ""
        lines.append(f"{group['reason']} ({group['count']:,}): {', '.join(group['paths'][:3])}{more}")
    return plural(sum(group["count"] for group in groups), noun) + suffix, lines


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
    unreadable, copies = found["unreadable"], [" = ".join(pair) for pair in found["copies"]]
    same = [f"across {', '.join(group['across'])}: {' = '.join(group['paths'])}" for group in found["identical"]]
    sections = {  # the sentence for an empty section -> its heading and lines
        "No file is left out.": _file_groups(found["left_out"], "file", " left out"),
        "Every image has a label.": _file_groups(found["unlabelled"], "unlabeled image"),
        "No domain lacks a class.": ("Missing classes", gaps),
        "Every image can be read.": (plural(len(unreadable), "unreadable image"), unreadable),
        "No image is in two domains, splits or classes.": (f"{plural(len(same), 'group')} of identical images", same),
        "No source image is a copy of a scored one.": (
            f"{plural(len(copies), 'pair')} of copies, of which a run leaves out the one in its sources",
            copies,
        ),
    }
    yield "\n".join(f"{heading}:{listing(lines)}" if lines else empty for empty, (heading, lines) in sections.items())
    if any(len(lines) > 50 for _, lines in sections.values()):
        yield "--json gives the complete lists."
