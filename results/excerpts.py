"""Make the records in results/runs the reference, and write the pages' tables and the picture from them.

    python results/excerpts.py [--check]

A table stands between `<!-- table NAME -->` and `<!-- end -->`, so that no figure is copied by hand.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import picture
from page_tables import TABLES
from queries import HERE, RECORDS, best_first, gains, label

from udg_bench.report.reference import FILE, reference_text

PAGES = (HERE.parent / "README.md", HERE / "findings.md", HERE / "outside-numbers.md")
PICTURE = HERE / "pacs-cross.png"


def pictured(fraction: float) -> dict[str, list[float]]:
    own = gains(fraction)
    return {label(method).replace("`", ""): own[method] for method in best_first() if method != "no-pretrain"}


def markdown(lines: Iterable[Sequence[str]]) -> str:
    headings, *rows = lines
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))


def refreshed(page: Path) -> str:
    pattern = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.S)
    return pattern.sub(lambda found: found[1] + markdown(TABLES[found[2]]()) + found[3], page.read_text("utf-8"))


def main(check: bool) -> None:
    texts = {HERE / FILE: reference_text(record.id for record in RECORDS), **{page: refreshed(page) for page in PAGES}}
    for path, text in texts.items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            if check:
                sys.exit(f"{path.name} is stale. Run: python results/excerpts.py")
            path.write_text(text, encoding="utf-8")
    shown = {f"Linear probe, {100 * fraction:g}% of labels": pictured(fraction) for fraction in (0.01, 1.0)}
    if not picture.is_current(shown, PICTURE):
        if check:
            sys.exit(f"{PICTURE.name} is stale. Run: python results/excerpts.py")
        picture.draw(shown, PICTURE)


if __name__ == "__main__":
    main("--check" in sys.argv[1:])
