import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
from boards import flat, record, save
from helpers import refused

from udg_bench.config import lookup
from udg_bench.data.datasets import DATASETS
from udg_bench.report.published import all_published, read_published
from udg_bench.report.tabulate import axis_headings

# DomainNet's clipart, infograph and quickdraw, before it was cleaned.
ALL_IMAGES, TEST_SPLIT = (3904, 5348, 10000), (1180, 1611, 3000)


def test_published_averages_follow_from_their_cells_but_for_those_that_are_footnoted():
    off, checked = {}, 0
    for path in lookup.shipped("results/published"):
        paper = read_published(path)
        rows = [(block, *row) for block in paper.blocks for row in block.rows.items()]
        for block, name, values in rows:
            printed = dict(zip(paper.columns, values, strict=True))
            cells = [float(value) for column, value in printed.items() if not column.startswith(("Avg.", "Overall"))]
            for column in (column for column in printed if column.startswith(("Avg.", "Overall"))):
                sizes = None if column != "Overall" else TEST_SPLIT if name in ("MAE", "DiMAE") else ALL_IMAGES
                expected, checked = np.average(cells, weights=sizes), checked + 1
                # Half of the last digit for the cells' rounding, and half for its own.
                if abs(expected - float(printed[column])) > 10 ** -len(printed[column].partition(".")[2]) + 1e-9:
                    off[path.stem, name, block.percent, column] = round(expected, 2)
                    assert printed[column] in str(paper.notes)
                    assert f"{expected:.2f}" in str(paper.notes)
    assert checked == 5 + 64 + 28 + 8 + 8
    assert off == {
        ("dimae-table-3", "AdCo", 1, "Overall"): 9.62,
        ("dimae-table-3", "DIUL", 1, "Overall"): 13.28,
        ("dimae-table-3", "DiMAE", 5, "Overall"): 21.64,
        ("dimae-table-4", "DiMAE", 1, "Avg."): 34.73,
        ("domclp-pacs", "BSS", 5, "Avg."): 51.9,
    }


def test_published_ablations_have_the_grids_of_their_protocols():
    grids = [
        (paper, lookup.protocol(paper.protocols[0])) for paper in all_published([]) if "ablation" in paper.protocols[0]
    ]
    assert len(grids) == 4
    for paper, protocol in grids:
        axes = asdict(protocol.ablation)
        assert list(axis_headings(axes["rows"]).values()) == list(paper.blocks[0].rows)
        assert tuple(axis_headings(axes["columns"]).values()) == paper.columns


def test_published_rows_stand_beside_measured_ones_and_change_nothing(cli):
    domains, where = DATASETS["pacs"].domains, {"protocol": "pacs-cross", "dataset": "pacs"}
    save([record(m, t, score, domains=domains, **where) for m, score in (("dimae", 20), ("mae", 10)) for t in domains])
    alone, beside = (
        json.loads(cli("leaderboard", "--format=json", "--protocol=pacs-cross", "--fractions=5", flag).stdout)[
            "tables"
        ][0]
        for flag in ("--no-published", "--published")
    )
    measured, published = beside["panels"][0]["groups"]
    assert [measured] == alone["panels"][0]["groups"]
    assert measured["rows"][0]["rank"] == 1
    assert {(row["origin"], row["rank"]) for row in published["rows"]} == {("published", None)}
    assert published["rows"][-1]["cells"]["photo"]["printed"] == "50.00"
    assert "DN²A" in cli("leaderboard", "--published").stdout
    for form in ("table", "md", "latex", "html"):
        text = flat(cli("leaderboard", "--published", f"--format={form}"))
        assert "Published, not measured here: Yang et al., ECCV 2022, Table 4" in text
        assert "34.23 is printed" in text
        assert "48.86" in text
        without = ["--no-published"] if form == "html" else []
        assert "48.86" not in cli("leaderboard", f"--format={form}", *without).stdout


def test_a_users_own_published_table(cli):
    path = Path("results/published/mine.toml")
    path.parent.mkdir(parents=True)
    text = 'source = "Our preprint"\nprotocols = ["pacs-cross"]\ncolumns = ["photo", "Avg."]\n[[blocks]]\npercent = 7\n'
    path.write_text(text + 'rows.Ours = ["12.30", 45.6]')
    assert "12.30" in cli("leaderboard", "--published", "--fractions=7").stdout
    for rows, cause in (('["12.30"]', "1 numbers for 2 columns"), ('["12,3", 4]', "not a percentage")):
        path.write_text(f"{text}rows.Ours = {rows}")
        refused(cli("leaderboard", "--published"), "mine.toml", cause)
    path.write_text(text.replace("Our preprint", "") + "rows.Ours = [1, 2]")
    refused(cli("leaderboard", "--published"), "source is empty")
