"""Write the tables of the README and of the pages in results/ from the records in results/runs.

    python results/excerpts.py [--check]

A table stands between `<!-- table NAME -->` and `<!-- end -->`, so that no number is copied by hand.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from page_tables import TABLES
from queries import HERE

PAGES = (HERE.parent / "README.md", HERE / "findings.md", HERE / "outside-numbers.md")


def markdown(lines: Iterable[Sequence[str]]) -> str:
    headings, *rows = lines
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))


def refreshed(page: Path) -> str:
    pattern = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.S)
    return pattern.sub(lambda found: found[1] + markdown(TABLES[found[2]]()) + found[3], page.read_text("utf-8"))


def main(check: bool) -> None:
    for page in PAGES:
        text = refreshed(page)
        if text != page.read_text(encoding="utf-8"):
            if check:
                sys.exit(f"{page.name} is stale. Run: python results/excerpts.py")
            page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main("--check" in sys.argv[1:])
