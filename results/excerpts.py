"""Make the records in results/runs the reference, and write the pages' tables and the picture from them.

    python results/excerpts.py [--check]

A table stands between `<!-- table NAME -->` and `<!-- end -->`, so that no figure is copied by hand.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

import picture
from queries import (
    FRACTIONS,
    HERE,
    LAPTOP,
    RECORDS,
    averages,
    best_first,
    figure,
    gains,
    gap,
    label,
    linear_cells,
    measured,
    published,
    seeds,
    with_interval,
)
from scipy.stats import spearmanr

from udg_bench.report.reference import FILE, reference_text

PAGES = (HERE.parent / "README.md", HERE / "findings.md", HERE / "outside-numbers.md")
PICTURE = HERE / "pacs-cross.png"
PANELS = [(fraction, "finetune" if fraction >= 0.1 else "linear") for fraction in FRACTIONS]  # as pacs-cross scores
PERCENTS = [f"{100 * fraction:g}%" for fraction in FRACTIONS]
CONTROLLED = ("no-pretrain", "dimae", "mae", "moco-v3")
FROZEN = {
    "DeiT-S": "deit_small_patch16_224.fb_in1k",
    "DeiT-Ti": "deit_tiny_patch16_224.fb_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "DINOv2-S": "vit_w384_d12_h6_p14",
}
IDEAS = ("augmentation", "decoders")
WITHOUT_SKETCH = {"protocol": "pacs-cross", "preset": "dinov2", "sources": ["photo", "art_painting", "cartoon"]}
TABLE_4 = {"dimae": "DiMAE", "diul": "DIUL", "simclr-v2": "SimCLR V2", "moco-v2": "MoCo V2", "adco": "AdCo"}
TABLE_4 |= {"mae": "MAE", "byol": "BYOL"}
Lines = Iterator[Sequence[str]]


def by_fraction(method: str, preset: str) -> list[str]:
    """Its scores, and then its number of seeds. Fine-tuned, `no-pretrain` is called `erm`."""
    names = {"linear": method, "finetune": "erm" if method == "no-pretrain" else method}
    where = {"protocol": "pacs-cross", "preset": preset}
    places = [{**where, "name": names[e], "label_fraction": f, "evaluator": e} for f, e in PANELS]
    return [*(figure(**place) for place in places), seeds(*places)]


def probed(**where: str) -> list[str]:
    """The linear probe's scores, and then their number of seeds."""
    row = {"protocol": "pacs-cross", "name": "no-pretrain", "evaluator": "linear", **where}
    return [*(figure(**row, label_fraction=fraction) for fraction in FRACTIONS), seeds(row)]


def headline() -> Lines:
    yield "Encoder", *PERCENTS, "Seeds"
    for method in ("dimae", "mae", "simclr-v2"):
        yield f"{label(method)} at `small`", *by_fraction(method, "small")
    yield "their initial weights, scored the same way", *by_fraction("no-pretrain", "small")
    yield "their initial weights, frozen", *probed(preset="small")
    printed = (published(protocol="pacs-cross", name="DiMAE", label_fraction=f) for f in FRACTIONS)
    yield "DiMAE as published, not measured here", *printed, ""
    yield "its likely initial weights, frozen", *probed(preset="paper", backbone=FROZEN["DeiT-S"])


def leads() -> Lines:
    """Each method of Table 4 over no pretraining, and DiMAE over each of the others."""
    table, methods = measured(**LAPTOP), [method for method in best_first() if method in TABLE_4]
    pairs = [(method, "no-pretrain") for method in methods]
    pairs += [("dimae", other) for other in methods if other != "dimae"]
    yield "Difference", *PERCENTS
    for a, b in pairs:
        yield f"{label(a)} over {label(b)}", *(gap(table, (fraction, "linear"), a, b) for fraction in FRACTIONS)


def table_4(preset: str) -> Lines:
    yield "Method", *PERCENTS, *(f"Published, {percent}" for percent in PERCENTS)
    theirs = [
        {method: published(protocol="pacs-cross", name=name, label_fraction=f) for method, name in TABLE_4.items()}
        for f in FRACTIONS
    ]
    for method in TABLE_4:
        yield label(method), *by_fraction(method, preset)[:-1], *(panel[method] for panel in theirs)
    yield "no pretraining", *by_fraction("no-pretrain", preset)[:-1], *[""] * 4
    agreement = (
        spearmanr([ours[method]["mean"] for method in TABLE_4], [float(panel[method]) for method in TABLE_4])
        for ours, panel in zip((averages(*panel, preset) for panel in PANELS), theirs, strict=True)
    )
    yield "Spearman's correlation of the orders", *(f"{found.statistic:.2f}" for found in agreement), *[""] * 4


def table_4_at_small() -> Lines:
    return table_4("small")


def table_4_at_laptop() -> Lines:
    return table_4("laptop")


def frozen() -> Lines:
    yield "Weights", *PERCENTS, "Seeds"
    for name, backbone in FROZEN.items():
        yield name, *probed(preset="paper", backbone=backbone)
    few = probed(preset="paper", backbone=FROZEN["DeiT-S"], name="no-pretrain [labels.split=val]")
    yield "DeiT-S, with labels from the validation split", *few


def ideas() -> Lines:
    """DiMAE as the paper has it, against itself with one idea changed."""
    ((mixes,), (decoders,)) = (measured(f"pacs-ablation-{kind}", "laptop").panels[0].groups for kind in IDEAS)
    (by_mix,), by_decoder = mixes.rows, {row.name: row.cells for row in decoders.rows}
    cells = by_mix.cells | {f"{mix}, single decoder": own["Single decoder"] for mix, own in by_decoder.items()}
    whole = cells["CP-StyleMix"]
    yield "Setting", "Accuracy on sketch", "Seeds", "Against CP-StyleMix with a decoder for each domain"
    for name, cell in (*cells.items(), ("no pretraining", mixes.control)):
        found = cell.minus(whole)
        against = "" if cell is whole else with_interval(found.seeds.mean, found.interval())
        yield name, cell.summary.text(), str(cell.summary.n), against


def chosen(method: str) -> str:
    """The row at `dinov2` whose first seed is best on the sources' validation images, over all fractions."""

    def on_sources(name: str) -> float:
        cells = linear_cells(name, "sketch", WITHOUT_SKETCH)
        return fmean(record.source_val_accuracy for cell in cells for record in cell.records if record.seed == 0)

    return max(sorted({row.name for row in measured(**WITHOUT_SKETCH).rows if row.method == method}), key=on_sources)


def gains_on_sketch() -> Lines:
    yield "Method", *PERCENTS, "Seeds"
    table = measured(**WITHOUT_SKETCH)
    for method in CONTROLLED:
        cells = linear_cells(chosen(method), "sketch", WITHOUT_SKETCH)
        yield label(method), *(cell.summary.text() for cell in cells), str(cells[0].summary.n)
    for method in CONTROLLED[1:]:
        found = (gap(table, (fraction, "linear"), chosen(method), "no-pretrain") for fraction in FRACTIONS)
        yield f"{label(method)} over `no-pretrain`", *found, ""


def supervised() -> Lines:
    columns = {"Art": "art_painting", "Cartoon": "cartoon", "Photo": "photo", "Sketch": "sketch", "Avg.": "Avg."}
    yield "Measured", *columns
    yield "`erm`", *(figure(column, protocol="pacs-supervised", name="erm") for column in columns.values())


TABLES = {
    table.__name__: table
    for table in (headline, frozen, table_4_at_small, gains_on_sketch, table_4_at_laptop, leads, ideas, supervised)
}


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
