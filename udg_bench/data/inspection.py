"""Scanning a whole dataset for unreadable images, duplicates and copies."""

import hashlib
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from udg_bench.config.versions import machinery_digest
from udg_bench.data.copies import find_copies, thumbnails
from udg_bench.data.dataset import SPLITS, Dataset, Sample
from udg_bench.data.images import DecodedImage, map_decoded
from udg_bench.hashing import digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache


def _pixel_digest(image: DecodedImage, sample: Sample) -> str:
    """Hash an image as a run sees it, and its values at full precision if it has more than 8 bits."""
    seen = image.rgb(sample.value_range)
    values = image.values().tobytes() if image.depth else b""
    return hashlib.sha256(repr(seen.size).encode() + seen.tobytes() + values).hexdigest()


def _scan(dataset: Dataset, progress: Progress) -> tuple[dict[str, str], dict[str, list[Sample]]]:
    """Return the error of each unreadable file by its digest, and the other samples grouped by their pixels."""
    reasons, by_pixels = {}, defaultdict(list)
    results = map_decoded(dataset.samples, _pixel_digest)
    with progress.task("check images", len(dataset.samples)) as advance:
        for done, (sample, result) in enumerate(zip(dataset.samples, results, strict=True), 1):
            if isinstance(result, str):
                by_pixels[result].append(sample)
            else:
                reasons[sample.sha256] = str(result)
            advance(done, "")
    return reasons, by_pixels


def _problems(dataset: Dataset, reasons: dict[str, str]) -> list[str]:
    return sorted(
        [*dataset.unreadable, *(f"{s.path}: {reasons[s.sha256]}" for s in dataset.samples if s.sha256 in reasons)]
    )


def without_unreadable(dataset: Dataset, cache: Cache, progress: Progress) -> Dataset:
    """Move the samples that cannot be decoded to `unreadable`. The others keep their splits."""

    def build(folder: Path) -> dict[str, Any]:
        return _scan(dataset, progress)[0]

    key = digest([sample.sha256 for sample in dataset.samples])
    kept = cache.fetch(Address("scans", key, machinery_digest("decoding")), build).info
    # Cached failures are retried, since this release may read what an earlier one could not.
    failed = [sample for sample in dataset.samples if sample.sha256 in kept]
    reasons = _scan(replace(dataset, samples=failed), Progress())[0]
    return replace(
        dataset, samples=[s for s in dataset.samples if s.sha256 not in reasons], unreadable=_problems(dataset, reasons)
    )


def _copies(dataset: Dataset, cache: Cache, progress: Progress) -> list[tuple[str, ...]]:
    """Return the pairs of files of which a cross-domain or in-domain run would drop one."""
    shards = dataset.shards
    targets = [[shard for shard in shards if shard.domain == domain] for domain in dataset.domains]
    pairs = set()
    for scored in [*targets, [shard for shard in shards if shard.split == "val"]]:
        others = [shard for shard in shards if shard not in scored]
        for copy, original in find_copies(others, scored, cache, progress).items():
            pairs.add(tuple(sorted([str(copy.path), str(original.path)])))
    return sorted(pairs)


def _suspects(dataset: Dataset, cache: Cache, progress: Progress) -> Dataset:
    """Keep the images that may be identical or unreadable: those with a shared thumbnail, or with an empty one."""
    groups: dict[bytes, list[Sample]] = defaultdict(list)
    for shard in dataset.shards:
        for sample, thumbnail in zip(shard.samples, thumbnails(shard, cache, progress), strict=True):
            groups[thumbnail.tobytes()].append(sample)
    suspects = [group for thumbnail, group in groups.items() if len(group) > 1 or not any(thumbnail)]
    return replace(dataset, samples=[sample for group in suspects for sample in group])


def findings(dataset: Dataset, cache: Cache, progress: Progress) -> dict[str, Any]:
    """Return the report of `data check`, as `--json` prints it."""
    reasons, by_pixels = _scan(_suspects(dataset, cache, progress), progress)
    counts = Counter((sample.domain, sample.label) for sample in dataset.samples)
    repeated = []
    for group in by_pixels.values():
        across = [key for key in ("domain", "split", "label") if len({getattr(sample, key) for sample in group}) > 1]
        if across:
            repeated.append({"across": across, "paths": sorted(str(sample.path) for sample in group)})
    return {
        "name": dataset.name,
        "synthetic": dataset.synthetic,
        "data_sha256": dataset.sha256,
        "departure": dataset.departure,
        "counts": {domain: {label: counts[domain, label] for label in dataset.classes} for domain in dataset.domains},
        "splits": {
            domain: {split: len(dataset.shard(domain, split)) for split in SPLITS} for domain in dataset.domains
        },
        "gaps": dataset.gaps(),
        "unreadable": _problems(dataset, reasons),
        "left_out": [asdict(files) for files in dataset.left_out],
        "unlabelled": [asdict(files) for files in dataset.unlabeled],
        "identical": sorted(repeated, key=lambda group: group["paths"]),
        "copies": _copies(dataset, cache, progress),
    }
