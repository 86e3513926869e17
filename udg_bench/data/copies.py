"""What an encoder's file keeps of its training images, so that copies of them are known without the originals.

A fingerprint is 8 x 8 shades of grey and one mean colour, which is too little to show what the image was of.

Which of some images are copies of others. Thumbnails name a suspect, and the images themselves decide.

Whether two images are one picture.

One is resized and compressed as the other may have been, and the two must then agree in colour, in every region and
in their fine detail. Detail is what tells a copy from a look-alike, such as another patch of the same tissue.

Each point's nearest reference point, in a time that grows as N log N.

Random hyperplanes halve the points until few are left together, and only those are compared. A hyperplane seldom
passes between a picture and its copy, and several trees make up for those that do.

A few hundred numbers for each image, which hardly change when it is recompressed or resized.

Finding the images that are one picture, although it was saved again, recompressed or resized.
"""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin
from scipy.ndimage import gaussian_filter

from udg_bench.config.versions import machinery_digest
from udg_bench.data.dataset import Sample, Shard
from udg_bench.data.images import Picture, UnreadableImageError, read_each, read_picture
from udg_bench.hashing import digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache

VERSION = 1  # in the cache keys of thumbnails and of found copies; raise it when a change moves either


GREY_SIDE = 16
COLOUR_SIDE = 4  # JPEG keeps colour more coarsely than brightness
GREY_LENGTH = GREY_SIDE**2
LENGTH = GREY_LENGTH + 3 * COLOUR_SIDE**2
Thumbnails = NDArray[np.uint8]  # (N, LENGTH): the grey pixels, and then the coloured ones


def _thumbnail(picture: Picture, sample: Sample) -> Thumbnails:
    small = picture.rgb_alone().resize((GREY_SIDE, GREY_SIDE), Image.Resampling.BICUBIC)
    grey = np.asarray(small.convert("L"))
    colour = np.asarray(small.reduce(GREY_SIDE // COLOUR_SIDE))
    return np.concatenate([grey.ravel(), colour.ravel()])


def thumbnails(shard: Shard, cache: Cache, progress: Progress) -> Thumbnails:
    """An unreadable image gets zeros. A run that needs it refuses it when it decodes its pixels."""

    def build(folder: Path) -> dict[str, Any]:
        rows = np.zeros((len(shard), LENGTH), np.uint8)
        with progress.task(f"look for copies in {shard.domain} ({shard.split})", len(shard), quiet=True) as advance:
            for row, thumbnail in enumerate(read_each(shard.samples, _thumbnail)):
                if not isinstance(thumbnail, UnreadableImageError):
                    rows[row] = thumbnail
                advance(row + 1, "")
        np.save(folder / "thumbnails.npy", rows)
        return {}

    address = Address("scans", digest(["thumbnails", VERSION, shard.sha256]), machinery_digest("decoding"))
    found: Thumbnails = np.load(cache.fetch(address, build).folder / "thumbnails.npy", allow_pickle=False)
    return found


_TREES = 8
_LEAF = 2048  # points
_CHUNK = 16384  # points that are made floats at once
Points = NDArray[np.uint8]
Rows = NDArray[np.int64]


def distances(first: Points, second: Points) -> NDArray[np.float32]:
    """(len(first), len(second)): the root mean square of each difference."""
    a = first.astype(np.float32) - 128  # so that the sums stay whole numbers, alike on every machine
    b = second.astype(np.float32) - 128
    squares = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * (a @ b.T)
    found: NDArray[np.float32] = np.sqrt(np.maximum(squares, 0) / a.shape[1])
    return found


def _leaves(points: Points, rows: Rows, random: np.random.Generator) -> Iterator[Rows]:
    if len(rows) <= _LEAF:
        yield rows
        return
    one, other = points[random.choice(rows, 2, replace=False)].astype(np.int32)
    normal = one - other  # it follows the directions in which these points differ
    heights = np.concatenate([points[rows[start : start + _CHUNK]] @ normal for start in range(0, len(rows), _CHUNK)])
    for half in np.array_split(rows[np.argsort(heights, kind="stable")], 2):
        yield from _leaves(points, half, random)


def nearest(queries: Points, references: Points) -> tuple[Rows, NDArray[np.float32]]:
    """For each query, the row of the nearest reference that was found, and its distance: infinite if none was."""
    points = np.concatenate([queries, references])
    best_row = np.zeros(len(queries), np.int64)
    best_distance = np.full(len(queries), np.inf, np.float32)
    random = np.random.default_rng(0)
    for _ in range(_TREES if len(points) > _LEAF else 1):
        for leaf in _leaves(points, np.arange(len(points)), random):
            asking, answering = leaf[leaf < len(queries)], leaf[leaf >= len(queries)]
            if not len(asking) or not len(answering):
                continue
            gaps = distances(points[asking], points[answering])
            closest, gap = answering[gaps.argmin(axis=1)], gaps.min(axis=1)
            better = gap < best_distance[asking]
            best_row[asking[better]] = closest[better] - len(queries)
            best_distance[asking[better]] = gap[better]
    return best_row, best_distance


_LARGEST_SIDE = 64  # at which detail is compared
_COLOUR_GAP = 5  # shades, in any channel of any sixteenth of the image
_REGION_GAP = 0.4  # of a region's detail, with `_FLAT_DETAIL` added
_FLAT_DETAIL = 4  # shades
_FAINTEST_DETAIL = 0.5  # shades; rounding alone leaves 0.3
_CORRELATION = 0.975  # of the detail of the whole images
# These formats smooth faint detail away, and unlike JPEG their files do not tell how much.
_SMOOTHING_FORMATS, _SMOOTHED_CORRELATION = ("WEBP", "AVIF", "JPEG2000"), 0.94
_UNRELATED_REGIONS = 0.25  # of those that have detail in both images
Plane = NDArray[np.float32]


def is_copy(first: Picture, second: Picture) -> bool:
    one, other = first.rgb_alone(), second.rgb_alone()
    if one.size == other.size and one.tobytes() == other.tobytes():
        return True
    return _could_give(one, other, second.image) or _could_give(other, one, first.image)


def _could_give(original: Image.Image, copy: Image.Image, file: Image.Image) -> bool:
    """`file` is the copy as it was opened, which tells how it was compressed."""
    least_correlation = _SMOOTHED_CORRELATION if file.format in _SMOOTHING_FORMATS else _CORRELATION
    for resized in _resizings(original, copy.size):
        if _agree(resized, copy, least_correlation):
            return True
        if isinstance(file, JpegImagePlugin.JpegImageFile) and _agree(_compressed_like(resized, file), copy):
            return True
    return False


def _resizings(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """As Pillow resizes, and as OpenCV and torch do, which skip pixels instead of averaging them."""
    yield image.resize(size, Image.Resampling.BICUBIC)
    if image.width <= size[0] and image.height <= size[1]:
        return
    yield image.resize(size, Image.Resampling.NEAREST)
    across, down = image.width / size[0], image.height / size[1]
    yield image.transform(size, Image.Transform.AFFINE, (across, 0, 0, 0, down, 0), Image.Resampling.BILINEAR)
    from_corners = (across, 0, 0.001 - across / 2, 0, down, 0.001 - down / 2)
    yield image.transform(size, Image.Transform.AFFINE, from_corners, Image.Resampling.NEAREST)


def _compressed_like(image: Image.Image, file: JpegImagePlugin.JpegImageFile) -> Image.Image:
    buffer = io.BytesIO()
    tables = list(file.quantization.values())
    image.save(buffer, "JPEG", qtables=tables, subsampling=JpegImagePlugin.get_sampling(file))
    return Image.open(buffer)


def _agree(one: Image.Image, other: Image.Image, least_correlation: float = _CORRELATION) -> bool:
    """Of two images of one size."""
    colours = [np.asarray(image.resize((4, 4), Image.Resampling.BOX), np.float32) for image in (one, other)]
    if np.abs(colours[0] - colours[1]).max() > _COLOUR_GAP:
        return False

    # At half the size or less, little is left of compression's noise.
    side = int(np.clip(min(one.size) // 16 * 8, 16, _LARGEST_SIDE))
    grey, other_grey = _grey(one, side), _grey(other, side)
    detail, other_detail = grey - gaussian_filter(grey, 1.5), other_grey - gaussian_filter(other_grey, 1.5)
    energy, other_energy = _by_region(detail**2), _by_region(other_detail**2)
    shared = _by_region(detail * other_detail)

    gaps = np.sqrt(_by_region((grey - other_grey) ** 2))
    allowed = _REGION_GAP * (_FLAT_DETAIL + np.sqrt(np.maximum(energy, other_energy)))
    detailed = np.minimum(energy, other_energy) > _FAINTEST_DETAIL**2
    if (gaps > allowed).any() or not detailed.any():
        return False
    # One strong edge can outweigh the rest of an image, so regions are counted too.
    unrelated = shared < 0.5 * np.sqrt(energy * other_energy)
    correlation = shared.sum() / np.sqrt(energy.sum() * other_energy.sum())
    return bool(correlation >= least_correlation and unrelated[detailed].mean() <= _UNRELATED_REGIONS)


def _grey(image: Image.Image, side: int) -> Plane:
    return np.asarray(image.convert("F").resize((side, side), Image.Resampling.BICUBIC))


def _by_region(plane: Plane) -> Plane:
    """The means of a grid of up to 8 x 8 regions."""
    count = 8 if len(plane) >= 32 else 4
    means: Plane = plane.reshape(count, len(plane) // count, count, -1).mean(axis=(1, 3))
    return means


_FARTHEST = 12  # shades, between the thumbnails of a picture and its copy
_EDGE_GAP = 0.6  # the most that their edges differ by, as a share of the edges themselves


def find_copies(
    shards: Sequence[Shard], originals: Sequence[Shard], cache: Cache, progress: Progress
) -> dict[Sample, Sample]:
    """Each image of `shards` that is a copy of one in `originals`, with that original."""
    shards = [shard for shard in shards if len(shard)]
    originals = [shard for shard in originals if len(shard)]
    if not shards or not originals:
        return {}
    images = [sample for shard in shards for sample in shard.samples]
    references = [sample for shard in originals for sample in shard.samples]

    def search(folder: Path) -> dict[str, Any]:
        ours = np.concatenate([thumbnails(shard, cache, progress) for shard in shards])
        theirs = np.concatenate([thumbnails(shard, cache, progress) for shard in originals])
        same_file = {sample.sha256: row for row, sample in enumerate(references)}
        pairs = {row: same_file[sample.sha256] for row, sample in enumerate(images) if sample.sha256 in same_file}
        suspects = [(row, other) for row, other in _suspects(ours, theirs) if row not in pairs]
        with progress.task("compare look-alike images", len(suspects), quiet=True) as advance:
            for done, (row, other) in enumerate(suspects, 1):
                if _is_copy(images[row], references[other]):
                    pairs[row] = other
                advance(done, "")
        return {"pairs": sorted(pairs.items())}

    key = digest(["copies", VERSION, [shard.sha256 for shard in shards], [shard.sha256 for shard in originals]])
    found = cache.fetch(Address("scans", key, machinery_digest("decoding")), search)
    return {images[row]: references[other] for row, other in found.info["pairs"]}


def _suspects(ours: Thumbnails, theirs: Thumbnails) -> list[tuple[int, int]]:
    """Pairs of rows, at most one for each of `ours`."""
    others, distances = nearest(ours, theirs)
    near = np.flatnonzero(distances <= _FARTHEST)
    return [(int(row), int(others[row])) for row in near if _have_same_edges(ours[row], theirs[others[row]])]


def _have_same_edges(one: Thumbnails, other: Thumbnails) -> bool:
    """Most look-alikes fail this, which spares decoding them."""
    grey = np.stack([one, other])[:, :GREY_LENGTH].reshape(2, GREY_SIDE, GREY_SIDE).astype(np.float32)
    edges = np.concatenate([np.diff(grey, axis=axis).reshape(2, -1) for axis in (1, 2)], axis=1)
    return bool(np.linalg.norm(edges[0] - edges[1]) <= _EDGE_GAP * np.linalg.norm(edges, axis=1).max())


def _is_copy(one: Sample, other: Sample) -> bool:
    try:
        return is_copy(read_picture(one), read_picture(other))
    except UnreadableImageError:  # a run that needs the image refuses it when it decodes its pixels
        return False


_SIDE = 8
FINGERPRINT_LENGTH = _SIDE**2 + 3
_MOST_KEPT = 100_000  # of one pretraining's images
_MOST_TRIED = 1000  # of a target's images
_MAX_FINGERPRINT_DISTANCE = 3.0  # shades, between the fingerprints of a picture and its copy
_LEAD = 0.4  # an original is at most this share as far as the next nearest fingerprint, unlike a look-alike
_FEWEST_COPIES, _LEAST_SHARE = 5, 0.1  # of the images that are tried, since one match proves little
Fingerprints = NDArray[np.uint8]  # (N, FINGERPRINT_LENGTH)


def fingerprints(shards: Sequence[Shard], cache: Cache, progress: Progress) -> Fingerprints:
    small = np.concatenate([thumbnails(shard, cache, progress) for shard in shards])
    small = _at_most(small, _MOST_KEPT)
    block = GREY_SIDE // _SIDE
    grey = small[:, :GREY_LENGTH].reshape(-1, _SIDE, block, _SIDE, block).mean(axis=(2, 4)).reshape(len(small), -1)
    colour = small[:, GREY_LENGTH:].reshape(len(small), -1, 3).mean(axis=1)
    return np.concatenate([grey, colour], axis=1).round().astype(np.uint8)


def are_among(images: Fingerprints, known: Fingerprints) -> bool:
    """Whether a good part of the images are copies of known ones."""
    images, known = _at_most(np.unique(images, axis=0), _MOST_TRIED), np.unique(known, axis=0)
    if len(known) < 2:
        return False
    copies = 0
    for start in range(0, len(images), 100):
        first, second = np.partition(distances(images[start : start + 100], known), 1, axis=1)[:, :2].T
        copies += int(((first <= _MAX_FINGERPRINT_DISTANCE) & (first <= _LEAD * second)).sum())
    return copies >= max(_FEWEST_COPIES, _LEAST_SHARE * len(images))


def _at_most(rows: NDArray[np.uint8], count: int) -> NDArray[np.uint8]:
    """Evenly spaced ones."""
    return rows[:: -(-len(rows) // count)]
