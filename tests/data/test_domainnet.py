"""DomainNet, on generated stand-ins for its images."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import as_parquet, as_zip, logistic_regression, png_bytes, refused, served, write
from PIL import Image
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import udg_bench
from udg_bench.data.catalog import Catalog
from udg_bench.data.datasets import domainnet
from udg_bench.data.datasets.domainnet import DOMAINS, LISTS, REMOTE
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

SOURCES, TARGETS = ("painting", "real", "sketch"), ("clipart", "infograph", "quickdraw")
NUMBERS = {"axe": 9, "bee": 26, "The_Eiffel_Tower": 308, "train": 321}  # axe is not one of the 20
SPLITS = {"train": range(3), "test": range(3, 5)}
IMAGES = {
    f"{d}/{c}/{i}.png": png_bytes([DOMAINS.index(d), n, i])
    for d in DOMAINS
    for c, n in NUMBERS.items()
    for i in range(6)
}
LIST_FILES = {
    f"{d}_{split}.txt": "".join(f"{d}/{c}/{i}.png {n}\n" for c, n in NUMBERS.items() for i in rows).encode()
    for d in DOMAINS
    for split, rows in SPLITS.items()
}


def load(data=None):
    return Catalog(data, Cache(), Progress()).load("domainnet")


def own_copy():
    return load(write(IMAGES | LIST_FILES, "own"))


@pytest.mark.parametrize("place", ["", "splits/", "image_list/"])
def test_the_lists_decide_wherever_they_lie(place):
    write(IMAGES | {place + name: text for name, text in LIST_FILES.items()}, "data/domain_net")
    dataset = load("data")
    assert dataset.classes == ("bee", "the_eiffel_tower", "train")
    assert dataset.sha256 == own_copy().sha256
    assert {(len(dataset.shard(d, "train")), len(dataset.shard(d, "val"))) for d in DOMAINS} == {(9, 6)}
    assert "cleaned release's counts" in dataset.departure


@pytest.fixture
def offered(server, monkeypatch, redefine):
    def body(name):
        if name.endswith(".zip"):
            return as_zip({path: data for path, data in IMAGES.items() if path.startswith(name[:-4])})
        if name.endswith(".txt"):
            return LIST_FILES[name]
        split, part = name.split("-")[:2]
        chosen = [path for path in IMAGES if int(Path(path).stem) in SPLITS[split]]
        chosen = chosen[int(part) :: 3] if split == "train" else chosen
        return as_parquet(
            [{"image": {"bytes": IMAGES[p]}, "label": NUMBERS[p.split("/")[1]], "image_path": p} for p in chosen]
        )

    for attribute, remote in (("REMOTE", REMOTE), ("LISTS", LISTS)):
        sources = [
            [served(f, server, name := str(f.url).rpartition("/")[2], body(name)) for f in source]
            for source in remote.sources
        ]
        monkeypatch.setattr(domainnet, attribute, replace(remote, sources=sources, unpacked_bytes=0))
    redefine("domainnet", download=domainnet.REMOTE)
    return server


@pytest.mark.parametrize("lost", [None, "quickdraw.zip"])
def test_either_source_gives_the_20_classes_alone(cli, offered, lost):
    refused(cli("run", "--method=dimae", "--protocol=domainnet-cross", "--preset=smoke"), "data get domainnet")
    assert offered.asked == []
    offered.pages.pop(lost, None)
    assert cli("data", "get", "domainnet").exit_code == 0
    assert any(name.endswith(".parquet") for name, _ in offered.asked) == bool(lost)
    assert not list(Path("cache").rglob("axe"))
    assert load().sha256 == own_copy().sha256


def test_finished_archives_are_not_fetched_again(cli, offered):
    away = {name: offered.pages.pop(name) for name in ("real.zip", "test-00000-of-00001.parquet")}
    refused(cli("data", "get", "domainnet"), "real.zip")
    offered.pages |= away
    offered.asked.clear()
    assert cli("data", "get", "domainnet").exit_code == 0
    assert offered.asked == [("real.zip", 0), ("sketch.zip", 0)]


@pytest.mark.parametrize("refusals", [0, 1])
def test_a_copy_without_lists_fetches_only_those_from_either_source(offered, refusals):
    offered.statuses = [404] * refusals
    assert load(write(IMAGES, "domain_net")).sha256 == own_copy().sha256
    assert sorted(name for name, _ in offered.asked[refusals:]) == sorted(LIST_FILES)


@pytest.mark.parametrize(("protocol", "targets"), [("domainnet-cross", TARGETS), ("domainnet-cross-reverse", SOURCES)])
def test_one_pretraining_and_one_classifier_serve_three_targets(records, protocol, targets):
    options = ("--protocol", protocol, "--data", write(IMAGES | LIST_FILES, "own"), "--fractions=100")
    done = records(*options)
    assert tuple(record["target"] for record in done) == targets
    assert not set(done[0]["sources"]) & set(targets)
    assert re.findall(r"^(pretrain|fine-tune) dimae.* done", records.stderr, re.M) == ["pretrain", "fine-tune"]
    if targets == TARGETS:  # the other way round takes the same path
        (alone,) = records(*options, "--targets", targets[2], "--cache=other")
        assert (alone["correct"], alone["id"]) == (done[2]["correct"], done[2]["id"])


def test_the_real_lists_counts_and_overall_and_avg_computed_apart(cli, records, domainnet_lists):
    root = Path(shutil.copytree(domainnet_lists, "domainnet", copy_function=shutil.copyfile))
    root.chmod(0o755)
    labels = dict(
        sorted({(line.split("/")[1], line.split()[1]) for line in (root / "real_test.txt").read_text().splitlines()})
    )
    for domain, count in (("real", 376), ("quickdraw", 350)):  # these two lists are stand-ins too
        lines = (f"{domain}/{c}/stand-in-{i}.png {n}\n" for c, n in labels.items() for i in range(count))
        (root / f"{domain}_train.txt").write_text("".join(lines))
    for domain, counts in domainnet.COUNTS.items():
        lines = {split: (root / f"{domain}_{split}.txt").read_text().splitlines() for split in ("train", "test")}
        assert (len(lines["train"]), len(lines["test"])) == (counts[0] or 7520, counts[1])
        for split, own in lines.items():  # a tenth of them is enough for the scores
            (root / f"{domain}_{split}.txt").write_text("\n".join(own[::10]))
    rng, pixels, classes = np.random.default_rng(0), {}, {}
    colours = dict(zip(labels, rng.uniform(60, 200, (20, 3)), strict=True))
    for noise, domain in enumerate(DOMAINS, 1):
        for label in labels:
            (root / domain / label).mkdir(parents=True)
        for split in ("train", "test"):
            paths = [line.split()[0] for line in (root / f"{domain}_{split}.txt").read_text().splitlines()]
            names = classes[domain, split] = [path.split("/")[1] for path in paths]
            centres = np.array([colours[name] for name in names]) + rng.normal(0, 4 * noise, (len(paths), 3))
            pixels[domain, split] = (
                (centres[:, None, None] + rng.normal(0, 5, (len(paths), 8, 8, 3))).clip(0, 255).astype(np.uint8)
            )
            for path, image in zip(paths, pixels[domain, split], strict=True):
                Image.fromarray(image).save(root / path, "BMP")
    options = (
        "--protocol=domainnet-cross",
        "--data=.",
        "--fractions=100",
        "--evaluator=linear",
        "--set=backbone.image_size=8",
    )
    options += ("--backbone=vit_w16_d1_h2_p4",)
    done = records(*options)
    assert [(r["total"], r["held_out_total"]) for r in done] == [(269 + 117, 117), (362 + 156, 156), (1000, 300)]
    assert (done[0]["n_labeled"], done[0]["n_classes"]) == (392 + 752 + 300, 20)
    encoder = udg_bench.load_encoder(done[0]["encoder_id"])
    features = {
        key: encoder.embed(torch.tensor(images).permute(0, 3, 1, 2)).double().numpy() for key, images in pixels.items()
    }
    probe = make_pipeline(StandardScaler(), logistic_regression(0.1, solver="newton-cholesky", tol=1e-8))
    probe.fit(np.vstack([features[d, "train"] for d in SOURCES]), np.hstack([classes[d, "train"] for d in SOURCES]))
    expected = []
    for splits in (("train", "test"), ("test",)):
        hits = [np.hstack([probe.predict(features[d, s]) == classes[d, s] for s in splits]) for d in TARGETS]
        expected += [100 * np.hstack(hits).mean(), 100 * np.mean([part.mean() for part in hits])]
    table = cli("run", "--method=dimae", "--preset=smoke", "--device=cpu", *options).stdout
    printed = [float(cell) for cell in re.search(r"^  DiMAE (.*)", table, re.M)[1].split()]
    assert printed[3:7] == pytest.approx(expected, abs=0.3)
    assert abs(expected[0] - expected[1]) > 1
