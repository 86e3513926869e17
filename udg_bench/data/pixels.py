"""Decoded images, cached on disk and read through a memory map.

Which values are black and white in images of more than 8 bits.

All images of one depth share a range, so that one that is brighter than another stays so. The sources set it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from udg_bench.config.versions import machinery_digest
from udg_bench.data.dataset import Sample, Shades, Shard, picture_digest
from udg_bench.data.images import CHUNK as CHUNK
from udg_bench.data.images import Picture, UnreadableImageError, fitted_shades, read_each, resize, usual_white
from udg_bench.data.io.index import Entry, sample_of
from udg_bench.data.subsets import Subset
from udg_bench.errors import UserError, listing
from udg_bench.hashing import digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache

_STRAY_PERCENT = 0.1  # of an image's pixels at either end, such as a sensor's hot ones
_FEWEST_SHADES = 4  # with fewer, an image is flat
_MOST_SPOILT = 0.1  # of a domain's images, for a range to serve it
_ADVICE = "Convert the images to 8 bits, each domain with the range that suits it."


class Spread(NamedTuple):
    """Of one image's finite values."""

    depth: str
    least: float
    low: float  # without the stray pixels
    high: float
    most: float
    finite: bool

    def is_spoilt(self, shades: Shades) -> bool:
        """Whether the range leaves the image flat, or cuts off most of its values' own range."""
        low, high = (min(max(value, shades[0]), shades[1]) for value in (self.low, self.high))
        is_flat = 255 * (high - low) < _FEWEST_SHADES * (shades[1] - shades[0])
        return self.low < self.high and (is_flat or high - low < (self.high - self.low) / 2)


def _spread(picture: Picture, sample: Sample) -> Spread:
    values = picture.values()
    finite = values[np.isfinite(values)]
    cuts = (0, _STRAY_PERCENT, 100 - _STRAY_PERCENT, 100)
    # Rounded inwards, so that even a small image may have a stray pixel.
    least, low = map(float, np.percentile(finite, cuts[:2], method="higher")) if finite.size else (0.0, 0.0)
    high, most = map(float, np.percentile(finite, cuts[2:], method="lower")) if finite.size else (0.0, 0.0)
    low, high = (low, high) if low < high else (least, most)
    return Spread(picture.depth, least, low, high, most, finite.size == values.size)


def _shared(spreads: Sequence[Spread]) -> Shades:
    every = fitted_shades(min(s.least for s in spreads), max(s.most for s in spreads))
    if sum(spread.is_spoilt(every) for spread in spreads) <= _MOST_SPOILT * len(spreads):
        return every
    return fitted_shades(min(s.low for s in spreads), max(s.high for s in spreads))


def _measure(deep: Sequence[Sample], cache: Cache | None, progress: Progress) -> dict[str, Spread]:
    found: dict[str, Any] = {}

    def measure() -> dict[str, Any]:
        with progress.task("measure shades", len(deep), quiet=True) as advance:
            for done, (sample, spread) in enumerate(zip(deep, read_each(deep, _spread), strict=True), 1):
                if not isinstance(spread, UnreadableImageError):
                    found[sample.sha256] = spread
                advance(done, "")
        return found

    if cache:
        key = digest(["shades", _STRAY_PERCENT, [sample.sha256 for sample in deep]])
        with suppress(UserError):  # a read-only cache only costs time
            kept = cache.fetch(Address("scans", key, machinery_digest("decoding")), lambda folder: measure()).info
            return {sha256: Spread(*spread) for sha256, spread in kept.items()}
    return measure()


def with_shades(
    samples: Sequence[Sample], sources: Sequence[Sample], cache: Cache | None, progress: Progress
) -> list[Sample]:
    """The samples, in order. Where a deep one's range is not the usual one, it is part of its digest.

    `sources` are those of them that set the range. A depth that none of those has takes it from the others.
    """
    deep = [sample for sample in samples if sample.deep]
    measured = _measure(deep, cache, progress) if deep else {}
    changed = {}
    for depth in dict.fromkeys(spread.depth for spread in measured.values()):
        spreads = {s: measured[s.sha256] for s in deep if s.sha256 in measured and measured[s.sha256].depth == depth}
        of_sources = [spreads[sample] for sample in sources if sample in spreads]
        shades = _shared(of_sources or list(spreads.values()))
        _check_range(depth, spreads, shades)
        progress.note(f"In the {depth} images ({len(spreads):,}), {shades[0]:g} is black and {shades[1]:g} is white.")
        for sample, spread in spreads.items():
            if shades != (0, usual_white(depth == "float", spread.most)) or not spread.finite:
                changed[sample] = replace(sample, sha256=picture_digest(sample.sha256, shades), shades=shades)
    return [changed.get(sample, sample) for sample in samples]


def _check_range(depth: str, spreads: Mapping[Sample, Spread], shades: Shades) -> None:
    for domain, count in Counter(sample.domain for sample in spreads).items():
        spoilt = [s for s, spread in spreads.items() if s.domain == domain and spread.is_spoilt(shades)]
        if len(spoilt) > _MOST_SPOILT * count:
            example = spreads[spoilt[0]]
            raise UserError(
                f"No one range of values suits the {depth} images. With {shades[0]:g} as black and {shades[1]:g} as "
                f"white, {len(spoilt):,} would lose their contrast, such as {spoilt[0].path}, whose values go from "
                f"{example.low:g} to {example.high:g}. {_ADVICE}"
            )


Pixels = NDArray[np.uint8]  # (N, 3, size, size)


def _decode(samples: Sequence[Sample], sizes: Sequence[int], problems: list[str]) -> Iterator[list[Pixels]]:
    def resized(picture: Picture, sample: Sample) -> list[Pixels]:
        image = picture.rgb(sample.shades)
        return [resize(image, size) for size in sizes]

    for sample, result in zip(samples, read_each(samples, resized), strict=True):
        if isinstance(result, UnreadableImageError):
            problems.append(f"{sample.path}: {result}")
        else:
            yield result


def decode_files(
    paths: Sequence[Path], sizes: Sequence[int], problems: list[str], progress: Progress | None = None
) -> Iterator[list[Pixels]]:
    """Each readable file at each size, in order. The others are described in `problems`.

    The pixels are those of a data set of these files, so give them all at once: deep images share their shades.
    """
    samples = []
    for path in paths:
        try:
            samples.append(sample_of(Entry(path, "")))
        except UnreadableImageError as error:
            problems.append(f"{path}: {error}")
    return _decode(with_shades(samples, samples, None, progress or Progress()), sizes, problems)


def unreadable(problems: Sequence[str]) -> UserError:
    count = "1 image" if len(problems) == 1 else f"{len(problems)} images"
    return UserError(
        f"Cannot read {count}. Restore or remove them, or give `run` --skip-unreadable:{listing(problems, 1000)}"
    )


class PixelCache:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def missing(self, needs: Iterable[tuple[Shard, int]]) -> dict[Shard, list[int]]:
        sizes: dict[Shard, list[int]] = {}
        for shard, size in dict.fromkeys(needs):
            if len(shard) and not self._cache.find(_address(shard, size)):
                sizes.setdefault(shard, []).append(size)
        return sizes

    def fill(self, needs: Iterable[tuple[Shard, int]], progress: Progress) -> None:
        """Decode each file once for all its sizes. One error names every unreadable file."""
        missing = self.missing(needs)
        if not missing:
            return
        problems: list[str] = []
        done = 0
        with progress.task("decode images", sum(map(len, missing))) as advance:
            for shard, sizes in missing.items():
                with ExitStack() as stack:
                    before = len(problems)
                    spools = [stack.enter_context(self._cache.scratch_file()) for _ in sizes]
                    for images in _decode(shard.samples, sizes, problems):
                        for spool, image in zip(spools, images, strict=True):
                            spool.write(image.tobytes())
                        done += 1
                        advance(done, "")
                    if len(problems) == before:
                        for spool, size in zip(spools, sizes, strict=True):
                            self._cache.fetch(_address(shard, size), partial(_keep, spool))
            if problems:
                raise unreadable(sorted(problems))

    def rows(self, subset: Subset, size: int) -> "ImageRows":
        return ImageRows([(self.open(shard, size), rows) for shard, rows in subset.parts])

    def open(self, shard: Shard, size: int) -> Pixels:
        if not len(shard):
            return np.empty((0, 3, size, size), np.uint8)
        self.fill([(shard, size)], Progress())
        artifact = self._cache.find(_address(shard, size))
        assert artifact
        return np.memmap(artifact.folder / "pixels.u8", np.uint8, "r", shape=(len(shard), 3, size, size))


def _address(shard: Shard, size: int) -> Address:
    return Address("pixels", digest([shard.sha256, size]), machinery_digest("decoding"))


def _keep(spool: IO[bytes], folder: Path) -> dict[str, Any]:
    spool.seek(0)
    with (folder / "pixels.u8").open("wb") as file:
        copyfileobj(spool, file)
    return {}


class ImageRows:
    """Chosen rows of several pixel arrays, indexed as one, without copying them."""

    def __init__(self, parts: Sequence[tuple[Pixels, Sequence[int]]]) -> None:
        self._arrays = [pixels for pixels, _ in parts]
        self._array = np.concatenate([np.full(len(rows), i) for i, (_, rows) in enumerate(parts)])
        self._row = np.concatenate([np.asarray(rows, dtype=np.int64) for _, rows in parts])

    def __len__(self) -> int:
        return len(self._row)

    def __getitem__(self, index: NDArray[np.int64] | slice) -> Pixels:
        array, row = self._array[index], self._row[index]
        out = np.empty((len(row), *self._arrays[0].shape[1:]), np.uint8)
        for i in np.unique(array):
            out[array == i] = self._arrays[i][row[array == i]]
        return out
