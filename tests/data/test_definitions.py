"""The registry of data sets."""

import io
import json
import pickle
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from helpers import png_bytes, refused, write
from PIL import Image, ImageFile

from udg_bench.data.catalog import Catalog
from udg_bench.data.datasets import DATASETS
from udg_bench.data.images import decode_sample
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache


def test_an_unknown_data_set_is_an_error_that_lists_the_known_ones(cli, tiny):
    with pytest.raises(UserError, match="Did you mean 'pacs'") as error:
        Catalog(tiny, Cache(), Progress()).load("pacz")
    assert all(name in str(error.value) for name in DATASETS)
    refused(cli("data", "get", "pacz"), "Unknown dataset", "domainnet")


def test_list_shows_each_definition(cli):
    items = {item["name"]: item for item in json.loads(cli("list", "datasets", "--json").stdout)}
    assert [name for name in DATASETS if items[name]["synthetic"]] == ["demo", "spectra"]
    assert items["pacs"]["domains"] == ["photo", "art_painting", "cartoon", "sketch"]
    assert sum(items["pacs"]["counts"].values()) == 9991


def test_a_data_set_survives_pickling(tiny):
    dataset = Catalog(tiny, Cache(), Progress()).load("folder")
    sent = pickle.loads(pickle.dumps(dataset))
    assert (sent.sha256, sent.shard("art", "val").samples) == (dataset.sha256, dataset.shard("art", "val").samples)


def test_pruning_knows_the_caches_data_sets_from_the_users(cli):
    mine = ["datasets/pacs/photo/1.png", "downloads/pacs-notes/a.txt"]
    write(dict.fromkeys([*mine, "downloads/pacs/0/data/photo/dog/1.png"], b"x"), "cache")
    ours = Cache().fetch(Address("datasets", "any", "1"), lambda folder: {}).folder
    assert "1 of downloads" in cli("cache", "prune", "--kind=datasets,downloads").stdout
    assert all(Path("cache", name).exists() for name in mine)
    assert not Path("cache/downloads/pacs").exists()
    assert not ours.exists()


def generated(name, form, spelt=None):
    """Four images of three classes in each domain."""
    definition, spelt = DATASETS[name], spelt or {}
    keys = product(definition.domains, definition.classes[:3], range(4))
    return {
        form.format(spelt.get(d, d), spelt.get(c, c), i, split=("val", "train")[i > 0]): png_bytes(seed, 8)
        for seed, (d, c, i) in enumerate(keys)
    }


def camera_traps():
    files, images, marks = {}, [], []
    labels = [*DATASETS["terra-incognita"].classes, "deer"]
    for number, (name, data) in enumerate(
        [*generated("terra-incognita", "{}/{}/{}").items(), ("location_7/cat/0", b"x")]
    ):
        domain, label, _ = name.split("/")
        files[f"cct/eccv_18_all_images_sm/{number}.jpg"] = data
        images.append({"id": str(number), "file_name": f"{number}.jpg", "location": int(domain.partition("_")[2])})
        marks += [{"image_id": str(number), "category_id": labels.index(seen)} for seen in (label, label, "deer")]
    categories = [{"id": i, "name": label} for i, label in enumerate(labels)]
    coco = {"images": images, "annotations": marks, "categories": categories}
    return files | {"cct/eccv_18_annotation_files/train_annotations.json": json.dumps(coco).encode()}


def slides(patients=3):
    """Each patient has two slides, and the later ones have fewer patches."""
    files, rows = {}, [",patient,node,x_coord,y_coord,tumor,slide,center,split"]
    for center, number, node in product(range(5), range(patients), range(2)):
        patient = 20 * center + number
        for x in range(2 * (patients - number)):
            slide = f"patient_{patient:03}_node_{node}"
            files[f"camelyon17_v1.0/patches/{slide}/patch_{slide}_x_{96 * x}_y_32.png"] = png_bytes(len(files), 8)
            rows.append(f"{len(rows) - 1},{patient:03},{node},{96 * x},32,{x % 2},{2 * patient + node},{center},0")
    return files | {"camelyon17_v1.0/metadata.csv": "\n".join(rows).encode()}


HOME = {"art": "Art", "alarm_clock": "Alarm_Clock"}
VLCS = {"caltech": "CALTECH", "bird": "0", "car": "1", "chair": "2"}
COPIES = {
    "office-home": [
        lambda: generated(
            "office-home", "OfficeHomeDataset_10072016/{}/{}/{}.jpg", HOME | {"real_world": "Real World"}
        ),
        lambda: generated("office-home", "office-home/{}/{}/{}.jpg", HOME | {"real_world": "Real_World"}),
        lambda: generated("office-home", "office_home_dg/{}/{split}/{}/{}.jpg"),
    ],
    "office-31": [
        lambda: generated("office-31", "domain_adaptation_images/{}/images/{}/frame_{}.jpg"),
        lambda: generated("office-31", "office31/{}/{}/frame_{}.jpg"),
    ],
    "vlcs": [
        lambda: generated("vlcs", "VLCS/{}/{}/{}.jpg", {"caltech": "Caltech101", "sun": "SUN09", "pascal": "VOC2007"}),
        lambda: (
            generated("vlcs", "VLCS/{}/{split}/{}/{}.jpg", VLCS) | generated("vlcs", "VLCS/{}/full/{}/{}.jpg", VLCS)
        ),
    ],
    "terra-incognita": [lambda: generated("terra-incognita", "terra_incognita/{}/{}/{}.jpg"), camera_traps],
    "camelyon17": [slides],
}


@pytest.mark.parametrize("name", COPIES)
def test_every_layout_of_a_data_set_gives_the_same_split_and_a_small_copy_is_marked(name, redefine):
    copies = [Catalog(write(make(), str(i)), Cache(), Progress()).load(name) for i, make in enumerate(COPIES[name])]
    first, definition = copies[0], DATASETS[name]
    assert len({copy.sha256 for copy in copies}) == 1
    assert (first.domains, first.classes) == (definition.domains, definition.classes[:3])
    counts = Counter(sample.domain for sample in first.samples)
    domain = definition.domains[0]
    assert f"{domain} has {counts[domain]} images, not {definition.counts[domain]:,}" in first.departure
    assert f"{sum(definition.counts.values()):,}" in definition.description
    redefine(name, counts=counts)
    assert Catalog("0", Cache(), Progress()).load(name).departure == ""


def test_a_data_set_without_a_download_says_where_to_get_it(cli):
    refused(cli("data", "get", "office-31"), "berkeley.edu", "--data")
    refused(cli("data", "check", "vlcs"), "VLCS is not here", "DomainBed")
    refused(cli("data", "check", "office-home", "--data", write(COPIES["office-31"][0](), "data")), "No Office-Home")


def test_camelyon17_holds_out_whole_patients_nearest_to_a_tenth():
    dataset = Catalog(write(slides(4), "data"), Cache(), Progress()).load("camelyon17")
    sides = {(int(s.path.name.split("_")[2]), s.split) for s in dataset.samples}
    assert sides == {(20 * center + n, "val" if n == 3 else "train") for center in range(5) for n in range(4)}
    assert all((s.label == "tumor") == bool(int(s.path.name.split("_")[6]) // 96 % 2) for s in dataset.samples)


@pytest.mark.parametrize(("name", "copy"), [(name, copy) for name in COPIES for copy in COPIES[name]])
def test_each_layout_runs_to_a_marked_record(name, copy, run_tiny):
    target, data = DATASETS[name].domains[-1], write(copy(), "data")
    (record,) = run_tiny(protocol=f"{name}-cross", data=data, targets=target)
    (inside,) = run_tiny(protocol=f"{name}-in-domain", data=data, targets=target, fractions=100)
    assert (record["dataset"], record["target"]) == (name, target)
    assert 0 < inside["total"] < record["total"]
    assert f"{target} has {record['total']} images, not" in record["data_departure"]


def test_a_jpeg_that_ends_early_is_read_in_vlcs_as_its_loaders_do_and_nowhere_else(monkeypatch):
    Image.open(io.BytesIO(png_bytes(0, 64))).save(whole := io.BytesIO(), "JPEG")
    files = {
        f"{domain}/dog/{i}.png": png_bytes([len(domain), i]) for domain in ("caltech", "sun", "voc") for i in (0, 1)
    }
    write(files | {"sun/dog/cut.jpg": whole.getvalue()[:-300]}, "data")
    catalog = Catalog("data", Cache(), Progress())
    assert len(catalog.load("folder", skip_unreadable=True).unreadable) == 1
    vlcs = catalog.load("vlcs", skip_unreadable=True)
    assert not vlcs.unreadable
    (sample,) = [sample for sample in vlcs.samples if sample.path.name == "cut.jpg"]
    ours = decode_sample(sample).rgb()
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert ours.tobytes() == Image.open(sample.path).tobytes()
