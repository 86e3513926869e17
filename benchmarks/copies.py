"""How many copies of real images the search finds, and how its time grows on images that all look alike.

python benchmarks/copies.py --data DIR
"""

import argparse
import random
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from udg_bench.data.catalog import Catalog
from udg_bench.data.copies import find_copies
from udg_bench.data.dataset import SPLITS, Dataset, Sample, Shard
from udg_bench.data.images import read_image
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

COPIES = 400  # of each kind
# The side, the filter, the format and the quality of each kind of copy.
KINDS = {
    "JPEG at quality 95": (None, None, "JPEG", 95),
    "JPEG at quality 30": (None, None, "JPEG", 30),
    "WebP at 160 px and quality 60": (160, Image.Resampling.LANCZOS, "WEBP", 60),
    "JPEG at 64 px": (64, Image.Resampling.BILINEAR, "JPEG", 75),
    "JPEG at 32 px": (32, Image.Resampling.BICUBIC, "JPEG", 75),
    "PNG at 96 px, by nearest pixels": (96, Image.Resampling.NEAREST, "PNG", None),
    "PNG at 448 px": (448, Image.Resampling.BICUBIC, "PNG", None),
}


def shards_of(dataset: Dataset, domains: list[str]) -> list[Shard]:
    return [dataset.shard(domain, split) for domain in domains for split in SPLITS]


def recall(data: str, folder: Path) -> None:
    cache = Cache(folder / "cache")
    pacs = Catalog(data, cache, Progress()).load("pacs")
    chosen: list[Sample] = random.Random(0).sample(pacs.samples, COPIES)
    for number, (kind, (side, resampling, form, quality)) in enumerate(KINDS.items()):
        for place, sample in enumerate(chosen):
            image = read_image(sample.path)
            path = folder / str(number) / f"half{place % 2}" / "any" / str(place)
            path.parent.mkdir(parents=True, exist_ok=True)
            (image.resize((side, side), resampling) if side else image).save(path, form, quality=quality)
        again = Catalog(folder / str(number), cache, Progress()).load("folder")
        originals = shards_of(pacs, list(pacs.domains))
        found = find_copies(shards_of(again, list(again.domains)), originals, cache, Progress())
        print(f"{kind}: {len(found)} of {COPIES} found")


def growth(sizes: list[int], folder: Path) -> None:
    """Patches of one pink with their own grain, half of them the target's."""
    draws = np.random.default_rng(0)
    for size in sizes:
        for number in range(size):
            path = folder / f"patches{size}" / ("source", "target")[number % 2] / "any" / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(draws.normal((220, 170, 200), 10, (32, 32, 3)).clip(0, 255).astype(np.uint8)).save(path)
        cache = Cache(folder / "cache")
        patches = Catalog(folder / f"patches{size}", cache, Progress()).load("folder")
        began = time.perf_counter()
        found = find_copies(shards_of(patches, ["source"]), shards_of(patches, ["target"]), cache, Progress())
        print(f"{size:,} look-alike patches: {time.perf_counter() - began:.1f} s, {len(found)} taken for copies")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        recall(options.data, Path(scratch))
        growth(options.sizes, Path(scratch))
