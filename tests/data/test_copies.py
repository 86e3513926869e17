"""Copies of scored images are found, however they were saved again, and look-alikes are not taken for them."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write
from PIL import Image, ImageDraw
from scipy.spatial.distance import cdist

from udg_bench.data import copies as neighbours
from udg_bench.data.catalog import Catalog
from udg_bench.data.copies import find_copies
from udg_bench.data.dataset import SPLITS
from udg_bench.data.pixels import PixelCache
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def scene(seed, side=96):
    """Shapes at several scales, as in a photo."""
    random = np.random.default_rng(seed)
    layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize((side, side)) for n in (3, 9, 27)]
    return Image.fromarray(np.average(layers, axis=0, weights=(3, 2, 1)).astype(np.uint8))


def by_torch(image, mode):
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float()
    return Image.fromarray(torch.nn.functional.interpolate(pixels, 40, mode=mode)[0].permute(1, 2, 0).byte().numpy())


AGAIN = {
    "the same file": saved,
    "as a BMP": lambda image: saved(image, "BMP"),
    "as a good JPEG": lambda image: saved(image, "JPEG", quality=95),
    "as a poor JPEG": lambda image: saved(image, "JPEG", quality=20),
    "as a JPEG and then a PNG": lambda image: saved(Image.open(io.BytesIO(saved(image, "JPEG")))),
    "as a WebP": lambda image: saved(image, "WEBP"),
    "smaller": lambda image: saved(image.resize((32, 32), Image.Resampling.BILINEAR), "JPEG"),
    "larger and stretched": lambda image: saved(image.resize((224, 160))),
    "by nearest pixels": lambda image: saved(by_torch(image, "nearest")),
    "without antialiasing": lambda image: saved(by_torch(image, "bilinear")),
}


def copies_of(target, dataset):
    shards = [dataset.shard(domain, split) for domain in dataset.domains for split in SPLITS]
    scored = [shard for shard in shards if target in (shard.domain, shard.split)]
    found = find_copies([shard for shard in shards if shard not in scored], scored, Cache(), Progress())
    return {copy.path: original.path for copy, original in found.items()}


def load(folder, name="folder"):
    return Catalog(folder, Cache(), Progress()).load(name)


@pytest.mark.parametrize("way", AGAIN)
def test_each_copy_is_found_with_its_original(way):
    write({f"target/a/{i}": saved(scene(i)) for i in range(12)}, "data")
    write({f"source/a/{i}": AGAIN[way](scene(i)) for i in range(6, 18)}, "data")
    assert copies_of("target", load("data")) == {
        Path(f"data/source/a/{i}"): Path(f"data/target/a/{i}") for i in range(6, 12)
    }


def noisy(random, base, deviation):
    return np.asarray(base) + random.normal(0, deviation, (64, 64, 3))


def with_spot(random):
    pixels, (y, x) = np.array(scene(0, 64)), 4 * random.permutation(14)[:2]
    pixels[y : y + 6, x : x + 6] = random.integers(0, 256, (6, 6, 3))
    return pixels


HALVES = np.repeat([60, 160], 32)[:, None, None]
LOOK_ALIKES = {
    "nearly blank": lambda random: noisy(random, (240, 238, 241), 1),
    "pink tissue": lambda random: noisy(random, (220, 170, 200), 12),
    "one edge under other grain": lambda random: noisy(random, HALVES, 6),
    "smooth stains": lambda random: np.array((210, 160, 190)) + np.asarray(scene(random.integers(1e9), 64)) / 12,
    "one background with another spot": with_spot,
}


@pytest.mark.parametrize("kind", ["PNG", "JPEG"])
@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_no_copies(name, kind):
    random = np.random.default_rng(0)
    for path in (f"{domain}/a/{i}" for domain in ("source", "target") for i in range(25)):
        image = Image.fromarray(LOOK_ALIKES[name](random).clip(0, 255).astype(np.uint8))
        write({path: saved(image, kind, quality=95)}, "data")
    assert copies_of("target", load("data")) == {}


def frame(random, color):
    """A fixed camera's frame, with an animal of 6 x 6 pixels somewhere in it."""
    pixels, (y, x) = np.asarray(scene(0, 256)) + random.normal(0, 2, (256, 256, 3)), random.integers(0, 250, 2)
    pixels[y : y + 6, x : x + 6] = color
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def digit(number):
    """A seven of 28 pixels. Each number ends the stroke in another place."""
    image = Image.new("L", (280, 280))
    ImageDraw.Draw(image).line([(60, 60), (210, 60), (120, 190), (116 - 2 * number, 200 + 5 * number)], 255, 26)
    return image.resize((28, 28))


@pytest.mark.parametrize("kind", ["dark animal", "red animal", "stroke"])
def test_a_small_object_or_another_stroke_makes_another_image(kind):
    random, color = np.random.default_rng(0), (10, 10, 10) if kind == "dark animal" else (230, 70, 20)
    images = [digit(i) if kind == "stroke" else frame(random, color) for i in range(8)]
    write({f"{('source', 'target')[i % 2]}/a/{i}": saved(x, "JPEG", quality=92) for i, x in enumerate(images)}, "data")
    original = Image.open("data/target/a/3")
    write({"source/a/recompressed": saved(original, "JPEG", quality=60)}, "data")
    write({"source/a/resized": saved(original.resize([side * 3 // 4 for side in original.size]))}, "data")
    assert copies_of("target", load("data")) == {
        Path("data/source/a", name): Path("data/target/a/3") for name in ("recompressed", "resized")
    }


def test_thumbnails_that_a_full_disk_cuts_short_are_not_kept():
    resource = pytest.importorskip("resource")
    write({f"{domain}/a/{i}": saved(scene(i)) for domain in ("source", "target") for i in range(10)}, "data")
    dataset, limits = load("data"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match="Cannot write to the cache"):
            copies_of("target", dataset)
        with pytest.raises(UserError, match="Cannot write to the cache"):
            PixelCache(Cache()).open(dataset.shard("source", "train"), 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(copies_of("target", dataset)) == 10
    assert PixelCache(Cache()).open(dataset.shard("source", "train"), 8).shape == (9, 3, 8, 8)


def test_the_demo_has_no_copies(demo_data):
    assert [copies_of(target, demo_data) for target in (*demo_data.domains, "val")] == [{}] * 5


def test_real_pacs_images_are_told_from_their_neighbours_and_found_when_saved_again(real_pacs):
    for domain in ("sketch", "photo"):
        files = sorted((real_pacs / domain / "guitar").iterdir())[:150]  # its sketches look most alike
        write({f"source/{domain}/{file.name}": file.read_bytes() for file in files[::2]}, "data")
        write({f"target/{domain}/{file.name}": file.read_bytes() for file in files[1::2]}, "data")
        for file in files[1:40:2]:
            small = Image.open(file).convert("RGB").resize((100, 100))
            write({f"source/{domain}/copy of {file.name}": saved(small, "JPEG", quality=60)}, "data")
    found = copies_of("target", load("data"))
    assert len(found) == 40
    assert all(copy.name == f"copy of {original.name}" for copy, original in found.items())


def test_the_search_finds_near_points_and_compares_a_bounded_number_for_each(monkeypatch):
    random, compared, distances = np.random.default_rng(0), [], neighbours.distances
    references = random.integers(100, 140, (3000, 304)).astype(np.uint8)  # all alike, as patches are
    queries = (references[:1000] + random.integers(0, 4, (1000, 304))).astype(np.uint8)
    np.testing.assert_allclose(distances(queries[:5], references), cdist(queries[:5], references) / 304**0.5, rtol=1e-5)
    monkeypatch.setattr(neighbours, "_LEAF_SIZE", 64)
    monkeypatch.setattr(neighbours, "distances", lambda a, b: compared.append(len(a) * len(b)) or distances(a, b))
    assert (neighbours.nearest(queries, references)[0] == np.arange(1000)).all()
    assert sum(compared) <= 8 * 64 * len(queries)


def scenes(folder, domains=("art", "ink", "photo")):
    """No two are alike, and their classes are arbitrary."""
    for number, path in enumerate(f"{d}/{c}/{i}.png" for d in domains for c in "ab" for i in range(10)):
        write({path: saved(scene(number))}, folder)
    return Path(folder)


def test_copies_of_the_target_reach_neither_pretraining_nor_the_labels_and_are_counted(run_tiny, cli):
    options = {"fractions": 100, "evaluator": "knn"}
    (clean,) = run_tiny("mae", data=scenes("clean"), **options)
    for file in scenes("leaky").glob("photo/*/*"):
        write({f"art/unlabelled/{file.parent.name}{file.stem}": AGAIN["smaller"](Image.open(file))}, "leaky")
        write({f"ink/{file.parent.name}/x{file.stem}": AGAIN["as a good JPEG"](Image.open(file))}, "leaky")
    (leaky,) = run_tiny("mae", data="leaky", results="r", **options)
    assert (clean["n_copies"], leaky["n_copies"], leaky["target_seen"]) == (0, 40, False)
    assert "left out of the sources: 40 for photo" in run_tiny.stderr
    assert "left out of the sources: 40 for photo" in cli("leaderboard", "--results=r").stdout
    assert leaky["n_labeled"] <= 40
    assert leaky["accuracy"] < 80

    # A record of a run that did not look for copies is marked, and does not count as done.
    (path,) = Path("r").rglob("*.json")
    path.write_text(path.read_text().replace('"n_copies"', '"unknown"'))
    assert "§" not in cli("leaderboard", "--results=r").stdout
    run_tiny("mae", data="leaky", results="r", seeds=1, **options)
    assert "MAE §" in cli("leaderboard", "--results=r").stdout
    assert run_tiny("mae", data="leaky", results="r", missing=True, **options)[0]["n_copies"] == 40


def test_in_domain_a_copy_of_a_held_out_image_leaves_the_train_split(run_tiny):
    for number, path in enumerate(
        f"{d}/{s}/{c}/{i}" for d in "xy" for s in ("train", "val") for c in "ab" for i in "012"
    ):
        write({path: saved(scene(number))}, "data")
    options = {"protocol": "folder-in-domain", "data": "data", "targets": "x", "fractions": 100}
    (clean,) = run_tiny("mae", **options)
    write({"x/train/a/again": AGAIN["as a WebP"](Image.open("data/x/val/a/0"))}, "data")
    write({"x/train/b/again": AGAIN["smaller"](Image.open("data/y/val/b/0"))}, "data")
    (leaky,) = run_tiny("mae", **options, cache="other")
    assert leaky["n_copies"] == 2
    assert (leaky["encoder_sha256"], leaky["labels_sha256"]) == (clean["encoder_sha256"], clean["labels_sha256"])


def test_a_source_of_nothing_but_copies_is_refused(run_tiny):
    for file in scenes("data", ("art", "photo")).glob("photo/*/*"):
        write({f"jpeg/{file.parent.name}/{file.stem}": AGAIN["as a poor JPEG"](Image.open(file))}, "data")
    with pytest.raises(UserError, match=r"(?s)Every train image of the source jpeg is a copy.*--allow-seen-target"):
        run_tiny(data="data")
    (kept,) = run_tiny(data="data", fractions=100, allow_seen_target=True)
    assert (kept["n_copies"], kept["n_labeled"], kept["target_seen"]) == (0, 36, True)


def test_an_error_that_follows_from_dropped_copies_says_so(run_tiny):
    for file in scenes("data", ("art", "photo")).glob("art/b/*"):
        file.write_bytes(AGAIN["as a good JPEG"](Image.open(f"data/photo/b/{file.name}")))
    with pytest.raises(UserError, match=r"(?s)two classes.*lost 10 images as copies.*--allow-seen-target"):
        run_tiny(data="data")
