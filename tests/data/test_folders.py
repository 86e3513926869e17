"""Users' own data: trees, split lists, CSV files, `data check` and protocol files."""

import json
import random
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import png_bytes, refused, write
from PIL import ExifTags, Image

from udg_bench.data.catalog import Catalog
from udg_bench.data.io import index
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

DOMAINS, CLASSES = ("art", "café", "real_world"), ("cat", "dog", "train")
KEYS = [(domain, label, f"{i}.png") for domain in DOMAINS for label in CLASSES for i in range(20)]
IMAGES = {key: png_bytes(seed) for seed, key in enumerate(KEYS)}
CROSS = ("--protocol=folder-cross", "--targets=art", "--fractions=5")
RUN = ("run", "--method=dimae", "--preset=smoke", *CROSS)


def tree(folder="data", place=lambda *key: "/".join(key), keep=lambda *key: True):
    return write({place(*key): data for key, data in IMAGES.items() if keep(*key)}, folder)


def load(data, **options):
    return Catalog(data, Cache(), Progress()).load("folder", **options)


def is_held_out(name):
    return int(name.partition(".")[0]) < 5


def test_the_split_is_a_tenth_of_each_class_whatever_the_paths_and_their_order():
    clean = load(tree())
    assert (clean.domains, clean.classes) == (DOMAINS, CLASSES)
    assert Counter((s.domain, s.label) for s in clean.samples if s.split == "val") == {k[:2]: 2 for k in KEYS}
    renamed = tree("other place", lambda d, c, name: f"{d}/{c}/{random.Random(d + c + name).random()}.png")
    assert load(renamed).sha256 == clean.sha256


def respelt(domain, label, name):
    domain = {"real_world": "Real World", "café": unicodedata.normalize("NFD", "Café")}.get(domain, domain)
    return f"OfficeHome/images/{domain}/{label.title() if domain == 'art' else label}/my {name.upper()}"


def test_wrappers_spelling_and_litter_change_nothing():
    litter = (
        ".DS_Store",
        "README.md",
        "art/Dog/._1.png",
        "art/.ipynb_checkpoints/1.png",
        "__MACOSX/art/Dog/1.png",
        "art/empty/a.txt",
    )
    write(dict.fromkeys(litter, b"x"), "messy/OfficeHome/images")
    assert load(tree("messy", respelt)).sha256 == load(tree()).sha256


def given_split():
    return load(tree("given", lambda d, c, n: f"{d}/{'val' if is_held_out(n) else 'train'}/{c}/{n}"))


def test_split_folders_are_respected_and_full_is_not_read_twice():
    given = given_split()
    assert given.classes == CLASSES
    assert all((s.split == "val") == is_held_out(s.path.name) for s in given.samples)
    tree("vlcs", lambda d, c, n: f"{d.upper()}/full/{c}/{n}")
    vlcs = tree(
        "vlcs",
        lambda d, c, n: f"{d.upper()}/{'test' if n == '0.png' else 'crossval' if is_held_out(n) else 'train'}/{c}/{n}",
    )
    split_first = tree("first", lambda d, c, n: f"{'test' if is_held_out(n) else 'train'}/{d}/{c}/{n}")
    assert load(vlcs).sha256 == load(split_first).sha256 == given.sha256


def lists(folder, first_label, newline="\n"):
    files = {}
    for domain in DOMAINS:
        lines = {
            n: [f"{d}/{c}/{n} {CLASSES.index(c) + first_label}" for d, c, m in KEYS if (d, m) == (domain, n)]
            for *_, n in KEYS
        }
        for split, keep in (("train", {False}), ("crossval", {True}), ("test", {True, False})):
            chosen = [line for name, group in lines.items() if is_held_out(name) in keep for line in group]
            files[f"{domain}_{split}_kfold.txt"] = newline.join([*chosen, ""]).encode()
    return write(files, folder)


@pytest.mark.parametrize(
    ("place", "first_label", "newline"), [("data/splits", 1, "\n"), ("data/images/image_list", 0, "\r\n")]
)
def test_lists_give_the_split_whether_they_count_from_zero_or_one(place, first_label, newline):
    tree("data/images")
    lists(place, first_label, newline)
    assert load("data").sha256 == given_split().sha256


def test_a_listed_label_that_contradicts_its_folder_is_an_error():
    train = lists(tree(), 0) / "art_train_kfold.txt"
    train.write_text(train.read_text().replace("art/dog/7.png 1", "art/dog/7.png 0"))
    with pytest.raises(UserError, match=r"(?s)art_train_kfold.txt.*line 8: label 0 in dog/"):
        load("data")


def test_absent_and_damaged_files_are_all_named_and_skipping_is_opt_in_and_recorded(cli, records):
    lists(tree(), 0)
    Path("data/art/dog/7.png").unlink()
    Path("data/café/cat/8.png").write_bytes(b"")
    Image.effect_noise((64, 64), 60).save("whole.jpg")
    Path("data/real_world/cat/9.png").write_bytes(Path("whole.jpg").read_bytes()[:1500])
    refused(cli(*RUN, "--data=data"), "Cannot read 3 images", "7.png", "8.png", "9.png", "--skip-unreadable")
    (record,) = records(*CROSS, "--method=no-pretrain", "--data=data", "--skip-unreadable")
    assert (record["n_skipped"], record["total"]) == (3, 59)
    assert "Unreadable images left out: 3" in cli(*RUN, "--data=data", "--skip-unreadable").stdout


def test_a_class_missing_from_one_domain_is_reported_and_a_perfect_classifier_scores_100(records):
    for i, (domain, label, name) in enumerate(key for key in KEYS if key[:2] != ("art", "cat")):
        Path("data", domain, label).mkdir(parents=True, exist_ok=True)
        colour = tuple(200 * (label == other) + (i >> 3 * j) % 8 for j, other in enumerate(CLASSES))
        Image.new("RGB", (8, 8), colour).save(Path("data", domain, label, name))
    (record,) = records(*CROSS, "--data=data", "--method=no-pretrain")
    assert (record["correct"], record["total"]) == (40, 40)
    assert "art has no images of cat" in records.stderr


def test_images_without_a_class_level_join_pretraining_and_nothing_else(records):
    (plain,) = records(*CROSS, "--data", tree())
    write({"art/loose.png": png_bytes(900)}, "data")
    assert records(*CROSS, "--data=data")[0]["encoder_sha256"] == plain["encoder_sha256"]  # the target's stay unseen
    write({"café/unlabeled/a.png": png_bytes(901)}, "data")
    assert records(*CROSS, "--data=data")[0]["encoder_sha256"] != plain["encoder_sha256"]
    write({f"web/{i}.png": png_bytes(910 + i) for i in range(6)}, "data")
    done = records("--method=no-pretrain", "--protocol=folder-cross", "--fractions=5", "--data=data")
    assert [record["target"] for record in done] == list(DOMAINS)
    assert done[0]["sources"] == [
        "café",
        "real_world",
        "web",
    ]
    assert all(done[0][key] == plain[key] for key in ("n_classes", "labels_sha256", "total"))


def test_folders_of_the_wrong_shape_are_refused(cli, monkeypatch):
    refused(cli(*RUN), "Give --data")
    refused(cli(*RUN, "--data", tree("flat", lambda d, c, n: f"{c}/{d}{n}")), "No labeled images")
    refused(
        cli(*RUN, "--data", tree("deep", lambda d, c, n: f"set{n[0] == '1'}/{d}/{c}/{n}")), "should be a class folder"
    )
    refused(
        cli(*RUN, "--data", tree("two", keep=lambda d, c, n: d != "café")), "dimae needs at least two source domains"
    )
    refused(
        cli(*RUN, "--data", tree("apart", lambda d, c, n: f"{d}/{c}{d == 'art'}/{n}")),
        "no label of café, real_world teaches",
    )
    monkeypatch.setattr(index, "MAX_IMAGES", 100)
    refused(cli(*RUN, "--data", tree()), "limit of 100 images")


ROWS = [["path", "domain", "label"], *([f"{d}/{c}/{n}", d, c] for d, c, n in KEYS)]


def joined(rows=ROWS, delimiter=",", newline="\n"):
    return "".join(delimiter.join(row) + newline for row in rows)


CSVS = {
    "clean": joined().encode(),
    "semicolons": joined(delimiter=";", newline="\r\n").encode("cp1252"),
    "tabs in UTF-16": joined(delimiter="\t").encode("utf-16"),
    "byte-order mark": joined().encode("utf-8-sig"),
    "header case": joined([["File Name", "DOMAIN", " Label "], *ROWS[1:]]).encode(),
    "blank rows": joined(newline="\n,,\n\n").encode(),
    "title": ("sep=;\nMy images, 2026\n\n" + joined(delimiter=";")).encode(),
    "backslashes": joined().replace("/", "\\").encode(),
    "quoted, reordered, extra": joined([["7", *(f'"{cell}"' for cell in row[::-1])] for row in ROWS], ", ").encode(),
    "other case": joined([[cell.upper() for cell in row] for row in ROWS]).encode(),
    "twice": (joined() + joined()).encode(),
}


@pytest.mark.parametrize("kind", CSVS)
def test_a_csv_reads_like_the_tree_however_it_was_saved(kind):
    (tree() / "list.csv").write_bytes(CSVS[kind])
    assert load("data/list.csv").sha256 == load("data").sha256


def test_a_csv_may_give_splits_numbers_and_unlabelled_images():
    tree("data", lambda *key: "-".join(key))
    rows = [
        ["-".join(k), k[0], f"{CLASSES.index(k[1])}{'.0' * (k[0] == 'art')}", "test" if is_held_out(k[2]) else "train"]
        for k in KEYS
    ]
    rows[-1][2] = ""
    Path("data/list.csv").write_text(joined([[*ROWS[0], "split"], *rows]), encoding="utf-8")
    dataset = load("data/list.csv")
    assert dataset.classes == ("0", "1", "2")
    assert Counter(sample.split for sample in dataset.samples) == {"train": 134, "val": 45, "unlabelled": 1}


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (ROWS[1:], "no header"),
        ([["path", "domain", "class", "category"], *ROWS[1:]], "could each be the label"),
        ([*ROWS, ["art/cat/0.png", "art", "dog"]], "line 182 and line 2 disagree"),
        ([ROWS[0], ["art/cat/0.png", "art", "dog"], *ROWS[2:]], "line 2: label dog in cat/"),
        ([*ROWS, ["Total: 180"]], "line 182 has no domain"),
        ([*ROWS, ["a", "b.png", "art", "dog"]], "more cells than the header"),
        (ROWS[:1], "no labeled image"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_its_line(rows, words):
    (tree() / "list.csv").write_text(joined(rows), encoding="utf-8")
    with pytest.raises(UserError, match=words):
        load("data/list.csv")


def test_data_check_finds_gaps_unreadable_files_and_identical_images(cli, records):
    assert "No image is in two domains" in cli("data", "check", tree("clean")).stdout
    tree(keep=lambda d, c, n: (d, c) != ("art", "cat"))
    write({"café/dog/copy.png": IMAGES["art", "dog", "0.png"]}, "data")
    Image.open("data/art/dog/1.png").save("data/real_world/dog/saved again.bmp")
    assert records(*CROSS, "--method=no-pretrain", "--data=data")[0]["n_copies"] == 2
    write({"art/dog/empty.png": b""}, "data")
    result = cli("data", "check", "data", "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 1
    assert found["gaps"] == {"art": ["cat"]}
    assert len(found["unreadable"]) == 1
    assert found["counts"]["café"] == {"cat": 20, "dog": 21, "train": 20}
    assert [[Path(path).name for path in group["paths"]] for group in found["identical"]] == [
        ["0.png", "copy.png"],
        ["1.png", "saved again.bmp"],
    ]
    assert found["copies"] == [group["paths"] for group in found["identical"]]
    assert all(
        text in cli("data", "check", "data").stdout for text in ("art lacks cat", "empty.png: empty file", "2 groups")
    )


def test_data_check_agrees_with_comparing_every_images_pixels(cli):
    tree()
    black, gray = Image.new("RGB", (256, 256)), Image.new("RGB", (256, 256), "gray")
    for name, image in {"black": black, "gray": gray}.items():
        image.save(f"data/art/dog/{name}.png")
        image.save(f"data/café/dog/{name}.bmp")
        image.putpixel((9, 9), (1, 1, 1) if name == "black" else (129, 128, 128))  # too little for a thumbnail to show
        image.save(f"data/real_world/dog/{name}.png")
    by_pixels = {}
    for path in sorted(Path("data").glob("*/*/*.*")):
        by_pixels.setdefault(Image.open(path).convert("RGB").tobytes(), []).append(str(path))
    write({"art/dog/cut.png": png_bytes(5)[:60]}, "data")
    found = json.loads(cli("data", "check", "data", "--json").stdout)
    assert [group["paths"] for group in found["identical"]] == [group for group in by_pixels.values() if group[1:]]
    assert len(found["identical"]) == 2
    assert [problem.partition(":")[0] for problem in found["unreadable"]] == [str(Path("data/art/dog/cut.png"))]


def test_data_check_tells_16_bit_images_apart_by_orientation_and_by_their_lowest_bit(cli):
    tree()
    values = np.random.default_rng(0).integers(0, 256, (64, 64), dtype=np.uint16) * 257
    upside_down = Image.Exif()
    upside_down[ExifTags.Base.Orientation] = 3
    for domain in ("art", "café"):
        Image.fromarray(values).save(f"data/{domain}/dog/upright.png")
        Image.fromarray(values).save(f"data/{domain}/dog/turned.png", exif=upside_down)
    Image.fromarray(values ^ 1).save("data/real_world/dog/one level off.png")
    found = json.loads(cli("data", "check", "data", "--json").stdout)
    names = [[Path(path).stem for path in group["paths"]] for group in found["identical"]]
    assert names == [["turned", "turned"], ["upright", "upright"]]


def test_a_users_protocol_is_one_file(cli, records, tmp_path):
    tree("study/images")
    text = 'data = "images"\nsources = ["Real World", "café"]\n'
    text += 'targets = ["art"]\nclasses = ["Dog", "cat"]\nfractions = [25]\n'
    Path("study/pets.toml").write_text(text, encoding="utf-16")
    (record,) = records("--method=no-pretrain", "--protocol", tmp_path / "study/pets.toml")
    expected = {
        "protocol": "pets",
        "sources": ["café", "real_world"],
        "total": 40,
        "n_labeled": 20,
        "evaluator": "finetune",
    }
    assert record.items() >= expected.items()
    assert "/" not in json.dumps(record)
    for old, new, words in (
        ('["art"]', '["café"]', "cannot be an unseen target"),
        ('"Dog"', '"dgo"', "Did you mean 'dog'?"),
        ("fractions", "fraction", "Did you mean 'fractions'?"),
        ("[25]", "[250]", "at most 100"),
    ):
        Path("study/pets.toml").write_text(text.replace(old, new), encoding="utf-8")
        refused(cli("run", "--method=dimae", "--preset=smoke", "--protocol=study/pets.toml"), words)
    Path("pacs-cross.toml").write_text(text, encoding="utf-8")
    refused(cli("run", "--method=dimae", "--protocol=pacs-cross.toml"), "Rename the file")


def test_users_names_stay_text_and_never_act_as_paths(cli):
    names = {"art": "../../[bold]$x^$"}
    (tree() / "list.csv").write_text(joined([[p, names.get(d, d), c] for p, d, c in ROWS[::5]]), encoding="utf-8")
    options = ("--method=no-pretrain", "--preset=smoke", "--protocol=folder-in-domain", "--data=data/list.csv")
    assert names["art"] in cli("run", *options, "--results=out").stdout
    assert len(list(Path("out/runs/folder-in-domain/no-pretrain").glob("*.json"))) == 3
    assert cli("plot", "tsne", *options).exit_code == 0
