"""The examples in the manual work."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from helpers import png_bytes, write

import udg_bench
from udg_bench.cli import main

ROOT = Path(__file__).parents[2]


def blocks(page, language, heading=""):
    """Its examples in that language; with a heading, only those of that section."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


@pytest.fixture
def typed(cli):
    """What a block of commands prints, at the smallest preset."""

    def run(line):
        words = [found for word in shlex.split(line)[1:] for found in ("*" in word and Path().glob(word)) or [word]]
        result = cli(*words, *["--preset=smoke"] * (words[0] in ("run", "plot", "fit")))
        assert result.exit_code == 0, (line, result.stderr)
        return result.stdout

    return lambda block: "".join(map(run, block.splitlines()))


def test_the_python_api(quick_demo):
    names = {}
    exec(blocks("tutorial.md", "python", "The same from Python")[0], names)
    assert list(names["table"]["label_fraction"]) == [0.01, 0.05] * 2
    assert names["features"].shape == (8, 32)


def test_a_method_from_a_notebook(quick_demo):
    exec(blocks("tutorial.md", "python")[0], {"__name__": "notebook"})
    mine = udg_bench.run("edges", "demo-in-domain", preset="smoke", overrides={"budget.steps": 10})
    assert list(mine["variant"]) == [{"budget.steps": 10}] * 4


def test_the_tutorial(typed):
    Path("edges.py").write_text(blocks("tutorial.md", "python")[0])
    Path("trial.toml").write_text(blocks("tutorial.md", "toml")[0])
    check, run, compare, table, _ = blocks("tutorial.md", "sh")
    assert re.search(r"yes +it runs on several processes", typed(check))
    assert "edges, tuned (source, 2 trials)" in typed(run.replace("--tune 4 --seeds 0,1,2", "--tune 2 --seeds 0,1"))
    compared = typed(compare)
    assert "corrected for the 1 comparison" in compared
    assert "A: edges, tuned (source, 2 trials)\nB: mae, tuned (source, 2 trials)" in compared
    typed(table)
    latex = Path("tables/leaderboard.tex").read_text()
    assert latex.count("Linear probes on the unseen domain.") == 1
    assert len(re.findall(r"^.* & 2 &", latex, re.M)) == 3
    assert "tuned (source, 2 trials)" in latex


def test_the_commands_that_add_a_method(typed):
    assert {"my-method", "DiMAE"} <= set(
        re.findall(r"^  (\S+) +\d", typed(blocks("adding-a-method.md", "sh")[0]), re.M)
    )


def test_the_section_on_your_own_encoder(typed, tiny, capsys):
    names = {}
    exec(blocks("weights.md", "python", "Score your own encoder")[0], names)
    assert list(names["table"]["name"]) == ["mine"] * 8
    assert "mosaic" in capsys.readouterr().out
    shutil.copytree(tiny, "my-images")
    paths = [str(path) for path in Path("my-images").rglob("*.ppm")]
    np.savez("features.npz", features=[[path.count(f"class{c}") for c in range(3)] for path in paths], paths=paths)
    (command,) = blocks("weights.md", "sh", "Score your own encoder")
    assert re.search(r"^  mine +(100\.0 +){5}", typed(command), re.M)


def test_the_section_on_labels(typed, tiny):
    shots, sources, elsewhere = blocks("protocols.md", "sh", "Labels and sources")[0].splitlines()
    shutil.copytree(tiny, "my-images", ignore=shutil.ignore_patterns("neon"))
    assert "3 shots" in typed(shots)
    assert "source poster" in typed(sources)
    assert "pretrained on my-images" in typed(elsewhere)


def test_the_section_on_evaluators(typed):
    built_in, own = blocks("protocols.md", "sh", "Evaluators")
    assert "knn.k=20" in typed(built_in)
    typed(blocks("protocols.md", "sh", "Figures")[0])
    assert Path("confusion.png").exists()
    assert len(Path("predictions.csv").read_text().splitlines()) == 1 + 375
    Path("centroid.py").write_text(blocks("protocols.md", "python", "Evaluators")[0])
    assert "centroid.p=1" in typed(own)


def test_the_page_on_using_a_model(typed, tiny, capsys):
    shutil.copytree(tiny, "my-images")
    write({"new-images/image.png": png_bytes(0), "image.png": png_bytes(0)}, ".")
    typed(blocks("models.md", "sh")[0])
    label = Path("labels.csv").read_text().splitlines()[1].split(",")[1]
    with_timm, with_ours = blocks("models.md", "python")
    exec(with_timm, {})
    assert capsys.readouterr().out == f"{label}\n"
    exec(with_ours.replace("quickstart", "smoke"), {})
    assert capsys.readouterr().out.startswith(f"['{label}']")


def test_the_figures_from_records(cli):
    for line in blocks("tables.md", "sh", "Figures for a paper")[0].splitlines():
        assert cli(*shlex.split(line)[1:], f"--results={ROOT / 'results'}").exit_code == 0, line
    assert len(list(Path().glob("*.pdf"))) == 3


def test_the_section_on_watching(typed):
    run, watch = blocks("gpus.md", "sh", "Watching a run")[0].splitlines()
    typed(run)
    assert list(Path(watch.split()[-1]).glob("dino/pretrain dino on poster, pencil, mosaic, seed 0 (*)/events.*"))


def test_the_protocol_files(records):
    folders = [f"{domain}/{label}" for domain in ("art", "photo", "sketch") for label in ("cat", "dog", "owl")]
    write({f"{folder}/{i}.png": png_bytes([n, i]) for n, folder in enumerate(folders) for i in range(3)}, "images")
    own, ablation = blocks("protocols.md", "toml", "Your own protocol")
    Path("own.toml").write_text(own)
    Path("ablation.toml").write_text(ablation)
    assert [record["total"] for record in records("--protocol=own.toml")] == [6, 6]
    assert len(records("--protocol=ablation.toml", "--method=moco-v3", "--dry-run")) == 6


def test_the_commands_for_tables_and_housekeeping(cli):
    shutil.copytree(ROOT / "results", "results")
    for line in (
        blocks("tables.md", "sh")[0] + blocks("gpus.md", "sh", "Resuming")[0] + blocks("cache.md", "sh")[0]
    ).splitlines():
        result = cli(*shlex.split(line.partition(">")[0], comments=True)[1:])
        assert result.exit_code == 0, (line, result.stderr)
        assert result.stdout, line
        assert len(result.stdout_bytes) < 1_000_000, line  # the page, above all
    layout, published = blocks("tables.md", "toml")
    Path("paper.toml").write_text(layout)
    assert "| No pretraining |" in cli("leaderboard", "--layout=paper.toml", "--format=md").stdout
    Path("results/published/ours.toml").write_text(published)
    assert "Our preprint, Table 2" in cli("leaderboard", "--published").stdout


def test_every_public_name_exists_and_every_record_field_is_documented(records):
    manual = {page.name: page.read_text(encoding="utf-8") for page in ROOT.glob("docs/*.md")}
    api, results = "".join(manual.values()), manual["records.md"]
    assert all(getattr(udg_bench, name).__name__ == name and name in api for name in udg_bench.__all__)
    assert [key for key in records("--targets=neon", "--fractions=1")[0] if f"`{key}`" not in results] == []


def test_the_reference_of_commands_is_current_and_has_every_option():
    text = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    assert runpy.run_path(str(ROOT / "docs" / "commands.py"))["page"]() == text, "Run python docs/commands.py."
    inner = [command for group in main.commands.values() for command in getattr(group, "commands", {}).values()]
    options = [
        p for command in (*main.commands.values(), *inner) for p in command.params if isinstance(p, click.Option)
    ]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    assert set(re.findall(r"--[a-z][a-z-]*", text)) == flags


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (page for folder in (".", "docs", "results", "benchmarks") for page in (ROOT / folder).glob("*.md")):
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link))
    assert broken == []
