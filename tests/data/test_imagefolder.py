"""Hugging Face's imagefolder layout, and unlabeled pretraining data."""

import json
from collections import Counter
from pathlib import Path

import pytest
from helpers import Told, png_bytes, write

from udg_bench.data.catalog import Catalog
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

KEYS = [(domain, label, i) for domain in ("field", "lab") for label in ("cat", "dog", "owl") for i in range(4)]
IMAGES = {key: png_bytes(seed, 4) for seed, key in enumerate(KEYS)}


def images(form, folder="data"):
    """Write the images, and return a metadata row for each."""
    paths = {
        (d, c, i): form.format(d=d, c=c, n=n, half=i % 2, split="train" if i else "test")
        for n, (d, c, i) in enumerate(KEYS)
    }
    write({paths[key]: IMAGES[key] for key in KEYS}, folder)
    return [{"file_name": path, "domain": key[0], "label": key[1]} for key, path in paths.items()]


def save(path, rows, columns=("file_name", "domain", "label"), encoding="utf-8"):
    if str(path).endswith(".jsonl"):
        lines = [json.dumps({column: row[column] for column in columns}) for row in rows]
    else:
        lines = [",".join(columns), *(",".join(row[column] for column in columns) for row in rows)]
    Path(path).write_text("\n".join(lines) + "\n", encoding=encoding)


def load(data="data", progress=None, needs_labels=True, **options):
    return Catalog(data, Cache(), progress or Progress(), **options).load("folder", needs_labels=needs_labels)


def plain(form="{d}/{c}/{n}.png"):
    images(form, "plain")
    return load("plain").sha256


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
@pytest.mark.parametrize("form", ["{d}/batch{half}/{n}.png", "images/{n}.png", "{n}.png", "train/{n}.png"])
def test_metadata_gives_the_domains_and_classes(name, form):
    save(f"data/set/{name}", images(form, "data/set"))
    assert load("data/set").sha256 == load("data").sha256 == load(f"data/set/{name}").sha256 == plain()


@pytest.mark.parametrize(
    ("form", "columns", "tree"),
    [
        ("{split}/{n}.png", ("file_name", "domain", "label"), "{d}/{split}/{c}/{n}.png"),
        ("{d}/batch{half}/{n}.png", ("file_name", "label"), "{d}/{c}/{n}.png"),
    ],
)
def test_each_split_or_domain_may_have_its_own_metadata(form, columns, tree):
    by_folder = {}
    for row in images(form):
        folder, _, name = row["file_name"].partition("/")
        by_folder.setdefault(folder, []).append(row | {"file_name": name})
    for folder, rows in by_folder.items():
        save(f"data/{folder}/metadata.csv", rows, columns)
    assert load().sha256 == plain(tree)


def test_json_labels_may_be_numbers_or_null():
    rows = [row | {"label": {"cat": 0, "dog": 1, "owl": None}[row["label"]]} for row in images("{n}.png")]
    save("data/metadata.jsonl", rows)
    assert Counter(sample.label for sample in load().samples) == {"0": 8, "1": 8, "": 8}
    save("data/metadata.jsonl", [*rows[:2], rows[2] | {"label": [0, 1]}])
    with pytest.raises(UserError, match="line 3: label must be one string or number"):
        load()


@pytest.mark.parametrize(
    ("columns", "missing"), [(("file_name", "label"), "domain"), (("file_name", "domain"), "label")]
)
def test_upload_folders_never_stand_in_for_a_missing_column_unasked(columns, missing):
    save("data/metadata.csv", images("{d}/batch{half}/{n}.png"), columns)
    with pytest.raises(UserError, match=f"metadata.csv has no {missing} column.*--literal-names"):
        load()
    assert load(literal_names=True).classes == ("batch0", "batch1")


@pytest.mark.parametrize("columns", [("file_name", "text"), ("file_name", "label"), ("text",)])
def test_metadata_that_adds_no_labels_leaves_them_to_the_folders(columns):
    save("data/metadata.csv", [row | {"text": "a pet"} for row in images("{d}/{c}/{n}.png")], columns)
    told = Told()
    assert load(progress=told).sha256 == plain()
    assert "the folders' names are the domains and classes" in told.lines[0]


def test_files_that_cannot_be_read_as_a_table_say_why():
    rows = images("{d}/{c}/{n}.png")
    Path("data/list.json").write_text(json.dumps(rows, indent=1))
    with pytest.raises(UserError, match=r"list\.json is JSON\. Expected a CSV"):
        load("data/list.json")
    save("data/list.csv", [*rows, rows[0] | {"file_name": "狗狗/1.png"}], encoding="gbk")
    with pytest.raises(UserError, match=r"list\.csv is not UTF-8\..*Save it as UTF-8"):
        load("data/list.csv")
    save("data/metadata.csv", rows)
    save("data/metadata.jsonl", rows)
    with pytest.raises(UserError, match="both describe the images"):
        load()


@pytest.mark.parametrize(
    ("form", "columns", "domains"),
    [
        ("{n}.png", (), ("data",)),
        ("images/{n}.png", (), ("images",)),
        ("{d}/{n}.png", (), ("field", "lab")),
        ("{d}/{c}/day{half}/{n}.png", (), ("field", "lab")),
        ("{n}.png", ("file_name",), ("list",)),
        ("{n}.png", ("file_name", "domain"), ("field", "lab")),
        ("{n}.png", ("file_name", "domain", "label"), ("field", "lab")),
    ],
)
def test_pretraining_uses_every_unlabeled_image(form, columns, domains):
    rows = [row | {"label": "-1" if row["label"] == "cat" else ""} for row in images(form)]
    if columns:
        save("data/list.csv", rows, columns)
    dataset = load("data/list.csv" if columns else "data", needs_labels=False)
    assert dataset.domains == domains
    assert sum(len(shard) for domain in domains for shard in dataset.pretraining_shards(domain)) == len(KEYS)
