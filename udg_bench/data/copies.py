"""Finding copies: the same image saved again, recompressed or resized.

A nearest-neighbor search over thumbnails proposes one candidate for each image, and the full images then confirm it.
Fingerprints are coarser thumbnails that an encoder's file stores, so that its training images can be recognized later.
"""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin
from scipy.ndimage import gaussian_filter, gaussian_gradient_magnitude, maximum_filter

from udg_bench.config.versions import machinery_digest
from udg_bench.data.dataset import Sample, Shard
from udg_bench.data.images import DecodedImage, UnreadableImageError, decode_sample, map_decoded
from udg_bench.hashing import digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Address, Cache

VERSION = 2  # in the cache keys of thumbnails and of found copies; raise it when a change moves either
Vectors = NDArray[np.uint8]  # (N, length): thumbnails or fingerprints
Rows = NDArray[np.int64]
Plane = NDArray[np.float32]

# Distances and differences are in gray levels, of 255.
_GRAY_SIDE, _COLOR_SIDE = 16, 4  # of a thumbnail; JPEG keeps color more coarsely than brightness
_GRAY_LENGTH = _GRAY_SIDE**2
_THUMBNAIL_LENGTH = _GRAY_LENGTH + 3 * _COLOR_SIDE**2
_MAX_THUMBNAIL_DISTANCE = 12
_MAX_EDGE_DIFFERENCE = 0.6  # between two thumbnails, relative to the edges themselves

_N_TREES, _LEAF_SIZE = 8, 2048
_CHUNK = 16384  # points that are projected at once

_DETAIL_SIDE = 64  # the largest size at which detail is correlated
_MAX_COLOR_DIFFERENCE = 5  # in any channel of any sixteenth of the image
_MAX_REGION_DIFFERENCE = 0.4  # relative to a region's detail plus `_BASE_DETAIL`
_BASE_DETAIL, _MIN_DETAIL = 4, 0.5  # rounding alone leaves a detail of 0.3
_MIN_CORRELATION = 0.975
# These formats smooth faint detail away, and unlike JPEG their files do not say how much.
_SMOOTHING_FORMATS, _MIN_SMOOTHED_CORRELATION = ("WEBP", "AVIF", "JPEG2000"), 0.94
_MAX_UNRELATED = 0.25  # share of the regions that have detail in both images

_LOCAL_SIDE = 1024  # the largest size at which local differences are looked for
_MAX_LOCAL_CHROMA = 30

_FINGERPRINT_SIDE = 8  # with one mean color, this is too little to show what an image was of
FINGERPRINT_LENGTH = _FINGERPRINT_SIDE**2 + 3
_MAX_FINGERPRINTS, _MAX_QUERIES = 100_000, 1000  # stored for a pretraining; tried of a target
_MAX_FINGERPRINT_DISTANCE = 3.0
_MAX_DISTANCE_RATIO = 0.4  # of the nearest fingerprint to the second nearest; look-alikes have no clear winner
_MIN_MATCHES, _MIN_MATCH_SHARE = 5, 0.1  # of the queries, since one match proves little


def find_copies(
    shards: Sequence[Shard], originals: Sequence[Shard], cache: Cache, progress: Progress
) -> dict[Sample, Sample]:
    """Map each image of `shards` that is a copy of one in `originals` to that original."""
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
        candidates = [(row, other) for row, other in _candidates(ours, theirs) if row not in pairs]
        with progress.task("compare look-alike images", len(candidates), quiet=True) as advance:
            for done, (row, other) in enumerate(candidates, 1):
                with suppress(UnreadableImageError):
                    if is_copy(decode_sample(images[row]), decode_sample(references[other])):
                        pairs[row] = other
                advance(done, "")
        return {"pairs": sorted(pairs.items())}

    key = digest(["copies", VERSION, [shard.sha256 for shard in shards], [shard.sha256 for shard in originals]])
    found = cache.fetch(Address("scans", key, machinery_digest("decoding")), search)
    return {images[row]: references[other] for row, other in found.info["pairs"]}


def thumbnails(shard: Shard, cache: Cache, progress: Progress) -> Vectors:
    """Return a shard's thumbnails. An unreadable image gets zeros; a run that needs it stops when it decodes it."""

    def build(folder: Path) -> dict[str, Any]:
        rows = np.zeros((len(shard), _THUMBNAIL_LENGTH), np.uint8)
        with progress.task(f"look for copies in {shard.domain} ({shard.split})", len(shard), quiet=True) as advance:
            for row, thumbnail in enumerate(map_decoded(shard.samples, _thumbnail)):
                if not isinstance(thumbnail, UnreadableImageError):
                    rows[row] = thumbnail
                advance(row + 1, "")
        (folder / "thumbnails.u8").write_bytes(rows.tobytes())  # np.save can miss a write that a full disk cut short
        return {}

    address = Address("scans", digest(["thumbnails", VERSION, shard.sha256]), machinery_digest("decoding"))
    path = cache.fetch(address, build).folder / "thumbnails.u8"
    return np.fromfile(path, np.uint8).reshape(len(shard), _THUMBNAIL_LENGTH)


def _thumbnail(image: DecodedImage, sample: Sample) -> Vectors:
    small = image.standalone_rgb().resize((_GRAY_SIDE, _GRAY_SIDE), Image.Resampling.BICUBIC)
    gray, color = np.asarray(small.convert("L")), np.asarray(small.reduce(_GRAY_SIDE // _COLOR_SIDE))
    return np.concatenate([gray.ravel(), color.ravel()])


def _candidates(ours: Vectors, theirs: Vectors) -> Iterator[tuple[int, int]]:
    """Yield at most one row of `theirs` for each of `ours`. Comparing edges spares decoding most look-alikes."""
    others, distance = nearest(ours, theirs)
    for row in np.flatnonzero(distance <= _MAX_THUMBNAIL_DISTANCE):
        pair = np.stack([ours[row], theirs[others[row]]])
        gray = pair[:, :_GRAY_LENGTH].reshape(2, _GRAY_SIDE, _GRAY_SIDE).astype(np.float32)
        edges = np.concatenate([np.diff(gray, axis=axis).reshape(2, -1) for axis in (1, 2)], axis=1)
        if np.linalg.norm(edges[0] - edges[1]) <= _MAX_EDGE_DIFFERENCE * np.linalg.norm(edges, axis=1).max():
            yield int(row), int(others[row])


def distances(first: Vectors, second: Vectors) -> NDArray[np.float32]:
    """Return the root-mean-square difference of every pair, as (len(first), len(second))."""
    a = first.astype(np.float32) - 128  # centered, so that float32 sums are exact on every machine
    b = second.astype(np.float32) - 128
    squares = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1) - 2 * (a @ b.T)
    found: NDArray[np.float32] = np.sqrt(np.maximum(squares, 0) / a.shape[1])
    return found


def nearest(queries: Vectors, references: Vectors) -> tuple[Rows, NDArray[np.float32]]:
    """Return each query's approximate nearest reference and its distance, which is infinite if none was found.

    Random projection trees make this O(N log N). A hyperplane seldom separates an image from its copy, and several
    trees make up for those that do.
    """
    points = np.concatenate([queries, references])
    best_row = np.zeros(len(queries), np.int64)
    best_distance = np.full(len(queries), np.inf, np.float32)
    random = np.random.default_rng(0)
    for _ in range(_N_TREES if len(points) > _LEAF_SIZE else 1):
        for leaf in _leaves(points, np.arange(len(points)), random):
            query_rows, reference_rows = leaf[leaf < len(queries)], leaf[leaf >= len(queries)]
            if not len(query_rows) or not len(reference_rows):
                continue
            pairwise = distances(points[query_rows], points[reference_rows])
            closest, distance = reference_rows[pairwise.argmin(axis=1)], pairwise.min(axis=1)
            better = distance < best_distance[query_rows]
            best_row[query_rows[better]] = closest[better] - len(queries)
            best_distance[query_rows[better]] = distance[better]
    return best_row, best_distance


def _leaves(points: Vectors, rows: Rows, random: np.random.Generator) -> Iterator[Rows]:
    if len(rows) <= _LEAF_SIZE:
        yield rows
        return
    one, other = points[random.choice(rows, 2, replace=False)].astype(np.int32)
    normal = one - other  # a direction in which these points vary
    heights = np.concatenate([points[rows[start : start + _CHUNK]] @ normal for start in range(0, len(rows), _CHUNK)])
    for half in np.array_split(rows[np.argsort(heights, kind="stable")], 2):
        yield from _leaves(points, half, random)


def is_copy(first: DecodedImage, second: DecodedImage) -> bool:
    """Whether resizing and compressing one of two images can give the other."""
    one, other = first.standalone_rgb(), second.standalone_rgb()
    if one.size == other.size and one.tobytes() == other.tobytes():
        return True
    for original, copy, file in ((one, other, second.image), (other, one, first.image)):
        correlation = _MIN_SMOOTHED_CORRELATION if file.format in _SMOOTHING_FORMATS else _MIN_CORRELATION
        for version in _versions(original, copy.size, file):
            if _match_overall(version, copy, correlation) and _match_locally(version, copy):
                return True
    return False


def _versions(image: Image.Image, size: tuple[int, int], file: Image.Image) -> Iterator[Image.Image]:
    """Yield the image resized in each usual way, and then also compressed like `file` if that is a JPEG."""
    for resized in _resizings(image, size):
        yield resized
        if isinstance(file, JpegImagePlugin.JpegImageFile):
            buffer, tables = io.BytesIO(), list(file.quantization.values())
            resized.save(buffer, "JPEG", qtables=tables, subsampling=JpegImagePlugin.get_sampling(file))
            yield Image.open(buffer)


def _resizings(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    yield image.resize(size, Image.Resampling.BICUBIC)
    if image.width <= size[0] and image.height <= size[1]:
        return
    for method in (Image.Resampling.BILINEAR, Image.Resampling.BOX, Image.Resampling.NEAREST):
        yield image.resize(size, method)
    # OpenCV and torch do not antialias by default, and their nearest mode counts from the corner.
    across, down = image.width / size[0], image.height / size[1]
    yield image.transform(size, Image.Transform.AFFINE, (across, 0, 0, 0, down, 0), Image.Resampling.BILINEAR)
    from_corner = (across, 0, 0.001 - across / 2, 0, down, 0.001 - down / 2)
    yield image.transform(size, Image.Transform.AFFINE, from_corner, Image.Resampling.NEAREST)


def _match_overall(one: Image.Image, other: Image.Image, min_correlation: float) -> bool:
    """Compare color and fine detail. Detail tells a copy from a look-alike, such as another patch of one tissue."""
    colors = [np.asarray(image.resize((4, 4), Image.Resampling.BOX), np.float32) for image in (one, other)]
    if np.abs(colors[0] - colors[1]).max() > _MAX_COLOR_DIFFERENCE:
        return False

    side = int(np.clip(min(one.size) // 16 * 8, 16, _DETAIL_SIDE))  # at half the size, little compression noise is left
    gray, other_gray = (np.asarray(x.convert("F").resize((side, side), Image.Resampling.BICUBIC)) for x in (one, other))
    detail, other_detail = gray - gaussian_filter(gray, 1.5), other_gray - gaussian_filter(other_gray, 1.5)
    energy, other_energy = _region_means(detail**2), _region_means(other_detail**2)
    covariance = _region_means(detail * other_detail)

    difference = np.sqrt(_region_means((gray - other_gray) ** 2))
    allowed = _MAX_REGION_DIFFERENCE * (_BASE_DETAIL + np.sqrt(np.maximum(energy, other_energy)))
    has_detail = np.minimum(energy, other_energy) > _MIN_DETAIL**2
    if (difference > allowed).any() or not has_detail.any():
        return False
    # One strong edge can dominate the correlation, so unrelated regions are counted too.
    is_unrelated = covariance < 0.5 * np.sqrt(energy * other_energy)
    correlation = covariance.sum() / np.sqrt(energy.sum() * other_energy.sum())
    return bool(correlation >= min_correlation and is_unrelated[has_detail].mean() <= _MAX_UNRELATED)


def _region_means(plane: Plane) -> Plane:
    """Average over a grid of up to 8 x 8 regions."""
    count = 8 if len(plane) >= 32 else 4
    means: Plane = plane.reshape(count, len(plane) // count, count, -1).mean(axis=(1, 3))
    return means


def _match_locally(one: Image.Image, other: Image.Image) -> bool:
    """Look for one place that differs, such as a small animal before a fixed camera or another stroke in a digit.

    The limits were chosen on copies of Photo-Art-50's images and on MNIST's most similar digits.
    """
    factor = math.ceil(max(one.size) / _LOCAL_SIDE)
    first, second = (np.asarray(image.reduce(factor).convert("YCbCr"), np.float32) for image in (one, other))
    difference = first - second
    # In a tiny image every pixel matters. Larger ones get more smoothing, and more allowance for resampling.
    side = min(difference.shape[:2])
    sigma, shift = float(np.clip(side / 112, 0.7, 2)), min(side / 224, 1)  # in pixels
    limit = np.interp(side, (32, 224), (12, 20))

    # An edge that both images have may be off by `shift` pixels.
    slopes = [maximum_filter(gaussian_gradient_magnitude(image[..., 0], sigma), 3) for image in (first, second)]
    if (np.abs(gaussian_filter(difference[..., 0], sigma)) > limit + shift * np.minimum(*slopes)).any():
        return False
    return bool(np.abs(gaussian_filter(difference[..., 1:], (2.5, 2.5, 0))).max() <= _MAX_LOCAL_CHROMA)


def fingerprints(shards: Sequence[Shard], cache: Cache, progress: Progress) -> Vectors:
    """Return the fingerprints of the shards' images, or of an evenly spaced sample if there are very many."""
    small = _subsample(np.concatenate([thumbnails(shard, cache, progress) for shard in shards]), _MAX_FINGERPRINTS)
    side, block = _FINGERPRINT_SIDE, _GRAY_SIDE // _FINGERPRINT_SIDE
    gray = small[:, :_GRAY_LENGTH].reshape(-1, side, block, side, block).mean(axis=(2, 4)).reshape(len(small), -1)
    color = small[:, _GRAY_LENGTH:].reshape(len(small), -1, 3).mean(axis=1)
    return np.concatenate([gray, color], axis=1).round().astype(np.uint8)


def are_among(images: Vectors, known: Vectors) -> bool:
    """Whether a substantial share of the fingerprints in `images` match those in `known`."""
    images, known = _subsample(np.unique(images, axis=0), _MAX_QUERIES), np.unique(known, axis=0)
    if len(known) < 2:
        return False
    matches = 0
    for start in range(0, len(images), 100):
        first, second = np.partition(distances(images[start : start + 100], known), 1, axis=1)[:, :2].T
        matches += int(((first <= _MAX_FINGERPRINT_DISTANCE) & (first <= _MAX_DISTANCE_RATIO * second)).sum())
    return matches >= max(_MIN_MATCHES, _MIN_MATCH_SHARE * len(images))


def _subsample(rows: Vectors, limit: int) -> Vectors:
    return rows[:: math.ceil(len(rows) / limit)]
