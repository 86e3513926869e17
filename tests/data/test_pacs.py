"""Finding, splitting and downloading PACS. Most tests use a miniature with a split table of its own."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import as_parquet, as_zip, png_bytes, refused, served, write

from udg_bench.data.datasets import pacs
from udg_bench.data.datasets.pacs import REMOTE
from udg_bench.data.io.folders import locate

DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
COUNTS = {
    "photo": (1670, 85, 385, 759, 7478),
    "art_painting": (2048, 80, 368, 725, 7137),
    "cartoon": (2344, 77, 355, 697, 6870),
    "sketch": (3929, 64, 284, 555, 5446),
}
ZIP_ROOT = "Homework3-PACS-d586a6c/PACS/"
PACS_RUN = ("run", "--method=no-pretrain", "--protocol=pacs-cross", "--preset=smoke")


def test_label_and_image_counts_are_the_published_ones_and_need_no_download(records):
    planned = records("--method=no-pretrain", "--protocol=pacs-cross", "--dry-run")
    for target, (images, *labels) in COUNTS.items():
        cells = [record for record in planned if record["target"] == target]
        assert [(cell["total"], cell["n_labeled"]) for cell in cells] == [(images, count) for count in labels]
        assert [cell["evaluator"] for cell in cells] == ["linear", "linear", "finetune", "finetune"]
        assert all(sorted([*cell["sources"], target]) == sorted(DOMAINS) for cell in cells)
    in_domain = records("--method=no-pretrain", "--protocol=pacs-in-domain", "--dry-run")
    assert [(cell["n_labeled"], cell["total"]) for cell in in_domain] == [
        (1499, 171),
        (1840, 208),
        (2107, 237),
        (3531, 398),
    ]


def test_the_built_in_split_equals_the_official_lists(real_pacs):
    lists = real_pacs.parent / "splits"
    if not lists.is_dir():
        pytest.skip("this copy of PACS has no split lists")
    dataset = pacs.load(real_pacs)
    assert dataset.departure == ""
    for domain in DOMAINS:
        for split, name in (("train", "train"), ("val", "crossval")):
            official = {tuple(line.split()) for line in (lists / f"{domain}_{name}_kfold.txt").read_text().splitlines()}
            samples = dataset.shard(domain, split).samples
            assert {
                (s.path.relative_to(real_pacs).as_posix(), str(CLASSES.index(s.label) + 1)) for s in samples
            } == official


def test_a_smoke_run_on_real_pacs_scores_every_target_image(records, real_pacs):
    done = records("--protocol=pacs-cross", "--data", real_pacs, "--targets=sketch", "--fractions=1,10")
    assert [(record["total"], record["n_labeled"]) for record in done] == [(3929, 64), (3929, 555)]


@pytest.fixture
def mini(monkeypatch):
    """The files of a PACS with four images in each class folder."""
    paths = sorted(f"{domain}/{label}/pic_{i}.png" for domain in DOMAINS for label in CLASSES for i in range(4))
    files = {path: png_bytes(seed) for seed, path in enumerate(paths)}
    names = "".join(path.removesuffix(".png") + "\n" for path in paths)
    content = "".join(f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in files.items())
    monkeypatch.setattr(pacs, "SPLIT", {domain: dict.fromkeys(CLASSES, (4, "1")) for domain in DOMAINS})
    monkeypatch.setattr(pacs, "NAMES_SHA256", hashlib.sha256(names.encode()).hexdigest())
    monkeypatch.setattr(pacs, "CONTENT_SHA256", hashlib.sha256(content.encode()).hexdigest())
    return files


@pytest.mark.parametrize("layout", ["", "PACS", "pacs/images", "PACS/kfold", "archive/pacs_data/pacs_data"])
def test_every_layout_with_its_litter_reads_like_the_clean_copy(mini, layout):
    clean = pacs.load(write(mini, "clean"))
    respelt = {
        n.replace("art_painting", "Art Painting").replace("dog", "Dog").replace("_2.png", "_2.PNG"): d
        for n, d in mini.items()
    }
    litter = ["photo/Dog/._pic_0.png", "photo/Dog/.DS_Store", "photo/Dog/README.md", "photo/.ipynb_checkpoints/a.png"]
    write(respelt | dict.fromkeys(litter, b"x"), Path("my données", layout))
    for decoy in ("__MACOSX/PACS", "archive/dct2_images/dct2_images"):
        write(dict.fromkeys(mini, png_bytes(0)), Path("my données", decoy))
    found = pacs.load(locate(Path("my données"), "pacs", pacs.PACS.is_copy))
    assert (found.sha256, found.departure) == (clean.sha256, "")


def test_a_copy_that_differs_is_marked_in_the_table(cli, mini):
    write(mini | {"photo/dog/pic_0.png": png_bytes(999)}, "data")
    result = cli(*PACS_RUN, "--data=data", "--targets=photo", "--fractions=5")
    assert "Not the official pacs: some of its images differ" in result.stdout
    Path("data/photo/dog/pic_0.png").rename("data/photo/dog/z.png")
    assert pacs.load(Path("data")).departure == pacs.OTHER_NAMES


def test_missing_incomplete_and_ambiguous_folders_are_refused(cli, mini):
    refused(cli(*PACS_RUN, "--data=nowhere"), "nowhere", "does not exist")
    Path("data").mkdir()
    refused(cli(*PACS_RUN, "--data=data"), "No PACS in data")
    write(mini, "data/a")
    Path("data/a/photo/dog/pic_3.png").unlink()
    shutil.rmtree("data/a/cartoon")
    refused(cli(*PACS_RUN, "--data=data"), "photo/dog: 3 images, where PACS has 4", "cartoon: the folder is missing")
    write(mini, "data/b")
    refused(cli(*PACS_RUN, "--data=data"), "several copies")


def test_every_unreadable_image_is_named_before_training(cli, mini):
    broken = {
        "photo/dog/pic_0.png": b"",
        "sketch/horse/pic_1.png": png_bytes(1)[:90],
        "cartoon/house/pic_2.png": b"<html>",
    }
    write(mini | broken, "data")
    result = cli("run", "--method=dimae", "--protocol=pacs-cross", "--preset=smoke", "--data=data", "--targets=photo")
    refused(result, "Cannot read 3 images", "empty file", *map(str, map(Path, broken)))
    assert not Path("cache/encoders").exists()


@pytest.fixture
def offered(mini, server, redefine):
    """Both sources of the miniature, intact, on the test server."""
    rows = [
        {"image": {"bytes": data, "path": name}, "domain": domain, "label": CLASSES.index(label)}
        for path, data in mini.items()
        for domain, label, name in [path.split("/")]
    ]
    archive = as_zip(mini | {"../../escape.png": b"x", "photo/dog/../../../escape.png": b"x"}, ZIP_ROOT)
    sources = (
        [served(REMOTE.sources[0][0], server, "first", as_parquet(rows))],
        [served(REMOTE.sources[1][0], server, "second", archive)],
    )
    redefine("pacs", download=replace(REMOTE, sources=sources))
    return server


def assert_got(result, mini):
    assert result.exit_code == 0, result.stderr
    assert pacs.load(Path(result.stdout.strip())).sha256 == pacs.load(write(mini, "own")).sha256
    assert not list(Path().rglob("escape.png"))
    assert not list(Path().rglob("*.part"))


def test_a_run_without_a_copy_downloads_one_once(records, mini, offered):
    options = ("--method=no-pretrain", "--protocol=pacs-cross", "--targets=photo", "--fractions=5")
    assert records(*options) == records(*options) == records(*options, "--data", write(mini, "own"))
    assert offered.asked == [("first", 0)]


@pytest.mark.parametrize("fault", ["404", "html", "half", "altered", "too long"])
def test_a_failed_source_gives_way_to_the_next(cli, mini, offered, fault):
    whole = offered.pages.pop("first")
    bodies = {"html": b"<html>", "half": whole[:999], "altered": whole[::-1], "too long": whole + b"x"}
    offered.pages |= {"first": bodies[fault]} if fault in bodies else {}
    assert_got(cli("data", "get", "pacs"), mini)
    assert offered.asked == [("first", 0), ("second", 0)]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(cli, mini, offered, ranges):
    offered.cuts["first"], offered.ranges = 5000, ranges
    del offered.pages["second"]
    refused(cli("data", "get", "pacs"), "broke off after 5,000 bytes")
    offered.cuts.clear()
    assert_got(cli("data", "get", "pacs"), mini)
    assert offered.asked[-1] == ("first", 5000 * ranges)


@pytest.mark.parametrize("fault", ["no archive", "altered", "incomplete"])
def test_when_every_source_fails_nothing_looks_complete(cli, mini, offered, fault):
    offered.pages["first"] = offered.pages["first"][::-1]
    offered.pages["second"] = {
        "no archive": b"sorry",
        "altered": as_zip(mini | {"photo/dog/pic_0.png": png_bytes(999)}, ZIP_ROOT),
        "incomplete": as_zip(dict(list(mini.items())[1:]), ZIP_ROOT),
    }[fault]
    refused(cli(*PACS_RUN), "Cannot download PACS", "--data DIR", "/first: its checksum is wrong", "/second")
    assert [path for path in Path("cache").rglob("*") if path.is_file() and path.suffix != ".lock"] == []


def test_being_offline_or_out_of_space_stops_before_any_request(cli, offered, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**8))
    refused(cli("data", "get", "pacs"), "needs 0.3 GB", "has 0.1 GB")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    refused(cli("data", "get", "pacs"), "HF_HUB_OFFLINE", "--data DIR")
    assert offered.asked == []
