"""No file is dropped, and no class merged, in silence."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
from helpers import Told, png_bytes, write

from udg_bench.data.catalog import Catalog
from udg_bench.data.io import index
from udg_bench.data.io.folders import list_images
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

KEYS = [(domain, label, i) for domain in ("one", "two") for label in ("cat", "dog") for i in range(6)]
IMAGES = {key: png_bytes(seed, 4) for seed, key in enumerate(KEYS)}
SUFFIXES = (".png", ".jfif", ".JPE", "", ".2024-01-05", ".dat")


def tree(form="{}/{}/{}.png", folder="data"):
    return write({form.format(*key): data for key, data in IMAGES.items()}, folder)


def load(data="data", progress=None, **options):
    return Catalog(data, Cache(), progress or Progress()).load("folder", **options)


def table(rows, header="path,domain,label,note"):
    Path("data/set.csv").write_text("\n".join([header, *rows]) + "\n", encoding="utf-8")
    return "data/set.csv"


def rows_of(domains=None):
    return [f"{d}/{c}/{i}.png,{(domains or {}).get(d, d)},{c}," for d, c, i in KEYS]


def test_an_image_is_known_by_its_content_whatever_its_name():
    write({f"{d}/{c}/{i}{SUFFIXES[i]}": data for (d, c, i), data in IMAGES.items()}, "odd")
    write({"one/cat/notes": b"BMW and P1 are no images", "logo.svg": b"<svg/>"}, "odd")
    run, embed = Told(), Told()
    assert load("odd", run).sha256 == load(tree()).sha256
    assert len(list_images(Path("odd"), embed)) == 24
    assert run.lines == embed.lines
    assert run.lines[0].startswith("Left out 2 files:")


def test_an_image_in_a_format_that_cannot_be_read_is_not_left_out_unasked():
    write({"one/cat/7.heic": b"\0\0\0\x18ftypheic"}, tree())
    with pytest.raises(UserError, match=r"(?s)--skip-unreadable.*7\.heic: unsupported image format"):
        load("data")
    skipping = Catalog("data", Cache(), Told()).load("folder", skip_unreadable=True)
    assert (len(skipping.samples), len(skipping.unreadable)) == (24, 1)


@pytest.mark.parametrize(
    "form",
    ["{}/images/{}/{}.png", "set/{}/raw/JPEGImages/{}/{}.png", "{}/images/train/{}/{}.png", "{}/{}/images/{}.png"],
)
def test_a_level_that_is_neither_domain_nor_class_is_passed_through(form):
    assert load(tree(form)).sha256 == load(tree(folder="plain")).sha256


def test_a_domains_only_class_is_not_taken_for_such_a_level():
    write({"three/cat/monday/0.png": png_bytes(50), "three/cat/tuesday/0.png": png_bytes(51)}, tree())
    with pytest.raises(UserError, match="cat should be a class folder"):
        load()


@pytest.mark.parametrize("on_disk", ["{}/images/{}/{}.png", "{}/{}/{}.png"])
@pytest.mark.parametrize("listed", ["/mnt/sets/{}/images/{}/{}.png", "{}/{}/{}.png"])
def test_split_lists_fit_a_copy_with_or_without_that_level(on_disk, listed):
    for domain, label, i in KEYS:
        with (tree(on_disk) / f"{domain}_{'train' if i < 4 else 'test'}.txt").open("a") as file:
            file.write(f"{listed.format(domain, label, i)} {int(label == 'dog')}\n")
    found = {(s.domain, s.label, int(s.path.stem)): s.split for s in load().samples}
    assert found == {key: "train" if key[2] < 4 else "val" for key in KEYS}


@pytest.mark.parametrize("how", ["tree", "domains", "lists", "csv"])
def test_two_folders_are_never_read_as_one(how):
    names = {"cat": "x-ray", "dog": "X_ray"} if how != "domains" else {"one": "x-ray", "two": "X_ray"}
    paths = {key: "/".join(names.get(part, part) for part in key[:2]) + f"/{key[2]}.png" for key in KEYS}
    data = write({paths[key]: image for key, image in IMAGES.items()}, "data")
    if how == "lists":
        for domain in ("one", "two"):
            lines = (f"{path} {int(c == 'dog')}\n" for (d, c, _), path in paths.items() if d == domain)
            (data / f"{domain}_train.txt").write_text("".join(lines))
    if how == "csv":
        data = table(f"{path},{d},{names[c]}" for (d, c, _), path in paths.items())
    with pytest.raises(UserError, match=r"(as one|one name).*--literal-names") as error:
        load(data)
    assert "x-ray" in str(error.value)
    assert "X_ray" in str(error.value)
    literal = Catalog(data, Cache(), Progress(), literal_names=True).load("folder")
    assert (literal.domains if how == "domains" else literal.classes) == ("X_ray", "x-ray")


def test_a_domain_may_be_called_na():
    tree()
    told = Told()
    assert load(table(rows_of({"one": "NA"})), told).domains == ("na", "two")
    assert "'na' is read as the name of a domain" in told.lines[0]


@pytest.mark.parametrize("later", ["", '"sharp"', 'a print of 5"'])
def test_a_stray_quote_is_named_and_a_note_of_several_lines_is_not_one(later):
    tree()
    rows = rows_of()
    rows[3] += '"first, second,\nthird, fourth, ""fifth"", sixth"'
    rows[20] += later
    assert len(load(table(rows)).samples) == 24
    rows[13] += '"blurry, maybe'
    with pytest.raises(UserError, match="line 16: a quote opens here"):
        load(table(rows))


def test_a_csv_past_the_limit_is_refused_before_any_file_is_looked_for(monkeypatch):
    tree()
    monkeypatch.setattr(index, "MAX_IMAGES", 24)
    assert len(load(table([*rows_of(), "", "# again", "path,domain,label,note", *rows_of()])).samples) == 24
    monkeypatch.setattr("udg_bench.data.io.manifest.resolve", None)
    with pytest.raises(UserError, match="limit of 24 images"):
        load(table([*rows_of(), "one/cat/6.png,one,cat"]))


def test_data_check_and_the_run_say_how_many_files_and_why(cli):
    write({"cover.png": png_bytes(70), "one/.DS_Store": b"x", "one/a.png": png_bytes(71), "README": b"x"}, tree())
    found = json.loads(cli("data", "check", "data", "--json").stdout)
    assert {files["reason"]: files["paths"] for files in found["left_out"] + found["unlabelled"]} == {
        "outside the domain folders": [str(Path("data/cover.png"))],
        "hidden or system file": [str(Path("data/one/.DS_Store"))],
        "not an image": [str(Path("data/README"))],
        "in no class folder": [str(Path("data/one/a.png"))],
    }
    printed = cli("data", "check", "data").stdout
    assert "3 files left out" in printed
    assert "1 unlabeled image" in printed
    run = cli("run", "--method=no-pretrain", "--protocol=folder-cross", "--preset=smoke", "--data=data", "--dry-run")
    assert "Left out 3 files" in run.stderr
    assert "1 unlabeled image" in run.stderr


@pytest.mark.parametrize("seed", range(24))
def test_files_scored_plus_files_reported_are_the_files_on_disk(seed):
    rng, kind = random.Random(seed), ("tree", "splits", "lists", "csv")[seed % 4]
    level = rng.choice(["", "images/"])
    places = {
        (d, c, i): f"{d}/{level}{('train/', 'val/', 'full/')[i % 3] * (kind == 'splits')}{c}/{i}{rng.choice(SUFFIXES)}"
        for d, c, i in KEYS
    }
    files = {places[key]: image for key, image in IMAGES.items()}
    folders = sorted({parent for name in files for parent in Path(name).parents})
    for i in range(12):
        name, content = rng.choice(
            [
                (".{}.png", png_bytes(100 + i, 4)),
                ("{}.txt", b"x"),
                ("{}", b""),
                ("__MACOSX/{}.png", b"x"),
                ("{}.svg", b"x"),
            ]
        )
        files[rng.choice(folders) / name.format(f"extra{i}")] = content
    for i, folder in enumerate([Path(), Path("one"), *(Path(places[key]).parent for key in rng.sample(KEYS, 3))]):
        files[folder / f"stray{i}.png"] = rng.choice([png_bytes(200 + i, 4), b"damaged"])
    data, listed = write(files, "data"), rng.sample(KEYS, 21)
    for d, c, i in listed if kind == "lists" else ():
        with (data / f"{d}_{'train' if i % 3 else 'val'}.txt").open("a") as file:
            file.write(f"{places[d, c, i]} {int(c == 'dog')}\n")
    if kind == "csv":
        rows = [f"{places[k]},{k[0]},{k[1] * (k[2] > 0)},{rng.choice(['train', 'test'])}" for k in listed]
        data = table([*rows, "stray0.png,one,,"], "path,domain,label,split")
    dataset = load(data, classes=rng.choice([(), ("cat",)]), skip_unreadable=True)
    reported = [Path(path) for files in dataset.left_out for path in files.paths]
    assert len(reported) == sum(files.count for files in dataset.left_out)
    reported += [Path(problem.partition(": ")[0]) for problem in dataset.unreadable]
    on_disk = Counter(path for path in Path("data").rglob("*") if path.is_file())
    assert Counter([sample.path for sample in dataset.samples] + reported) == on_disk
