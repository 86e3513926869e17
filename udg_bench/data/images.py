"""Decoding image files to 8-bit RGB, whatever their format, bit depth and metadata."""

import hashlib
import io
import math
import os
import stat
import struct
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from udg_bench.data.dataset import Sample, ValueRange, image_digest
from udg_bench.errors import UserError

MAX_PIXELS = 250_000_000
_MAX_PARALLEL_PIXELS = 64_000_000  # larger images take gigabytes, so they are decoded one at a time
MAX_FILE_BYTES = 256 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# A file with one of these suffixes must be an image. Other files are recognized by their content.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"

# Pillow's own limit is below MAX_PIXELS, and its warnings about metadata do not concern the pixels.
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg|Png)ImagePlugin")


class UnreadableImageError(Exception):
    """The message is the reason, without the path."""


def read_file(path: Path) -> bytes:
    try:
        status = path.stat()
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableImageError(f"larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableImageError("not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableImageError(getattr(error, "strerror", error)) from None


@cache
def _formats() -> list[str]:
    """Return the supported formats that the installed Pillow can open."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def open_image(data: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(data), formats=_formats())


def is_image(path: str | Path) -> bool:
    if os.path.splitext(path)[1].lower() in SUFFIXES:  # noqa: PTH122 (a Path for each of a million files is slow)
        return True
    if not Path(path).is_file():  # reading a pipe would block
        return False
    try:
        with Path(path).open("rb") as file:
            if file.read(len(PNG)).startswith((JPEG, PNG)):
                return True
            Image.open(file, formats=_formats())
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
    return True


def _raw_mode(tile: ImageFile._Tile) -> str:
    """Return Pillow's raw mode for a tile, such as `RGB;16B`."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _depth(image: Image.Image) -> str:
    """Name an image's value type, or return an empty string if it has at most 8 bits per channel."""
    if image.mode in ("RGB", "RGBA"):
        modes = {f"{bands};16{order}" for bands in ("RGB", "RGBA", "RGBX") for order in "LBN"}
        tiles = getattr(image, "tile", [])  # only a file that is not yet decoded has any
        return "16-bit color" if tiles and all(_raw_mode(tile) in modes for tile in tiles) else ""
    return {"I": "integer", "I;16": "16-bit", "F": "float"}.get(image.mode[:4], "")


def is_high_depth(data: bytes) -> bool:
    """Whether a file has more than 8 bits per channel. For JPEG and PNG, the first bytes usually tell."""
    if data.startswith(JPEG) or (data.startswith(PNG) and data[24:25] != b"\x10"):
        return False
    try:
        return bool(_depth(open_image(_strip_metadata(data)[0])))
    except (Image.DecompressionBombError, OSError, ValueError):  # decoding will say why
        return False


def _strip_metadata(data: bytes) -> tuple[bytes, bytes]:
    """Strip the metadata from a JPEG or PNG, and return the result and its EXIF block. Other files are unchanged."""
    kept, exif = [], b""
    if data.startswith(PNG):
        start = len(PNG)
        while start + 8 <= len(data):
            size, kind = struct.unpack_from(">I4s", data, start)
            if kind[:1].isupper() or kind == b"tRNS":
                kept.append(data[start : start + size + 12])
            elif kind == b"eXIf":
                exif = data[start + 8 : start + 8 + size]
            start += size + 12
        return b"".join([PNG, *kept]), exif
    if data.startswith(JPEG):
        start = 2
        while start + 4 <= len(data) and data[start] == 0xFF and data[start + 1] not in (0xDA, 0xFF):  # up to the scan
            marker, size = struct.unpack_from(">xBH", data, start)
            segment = data[start : start + size + 2]
            # The JFIF and Adobe segments define the color space, so they stay.
            if marker < 0xE0 or segment[4:9] in (b"JFIF\0", b"Adobe"):
                kept.append(segment)
            elif segment[4:10] == b"Exif\0\0":
                exif = exif or segment[4:]
            start += size + 2
        return b"".join([data[:2], *kept, data[start:]]), exif
    return data, exif


# The transpose that undoes each EXIF orientation.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # floats up to 1, and 8 to 16 bits
_OVERSHOOT = 0.02  # beyond a conventional range, as resampling can cause
_MIN_SPAN = 1 / 8  # a conventional range is assumed only if the values span this share of it
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels"


@dataclass(frozen=True)
class DecodedImage:
    """A decoded file, before its values become 8-bit RGB."""

    image: Image.Image
    data: bytes
    depth: str  # empty for 8 bits or fewer
    transpose: Image.Transpose | None

    def values(self) -> NDArray[Any]:
        """Return a high-depth image's values at full precision."""
        values = np.asarray(self.image)
        if values.ndim == 2:
            return values
        # Pillow keeps the upper byte of 16-bit color. Decoding with the opposite byte order gives the lower one.
        lower, opposite = open_image(self.data), {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}
        for i, tile in enumerate(lower.tile):
            mode = _raw_mode(tile)[:-1] + opposite[_raw_mode(tile)[-1]]
            lower.tile[i] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        return np.asarray(values[..., :3].astype(np.uint16) << 8 | np.asarray(lower)[..., :3])

    def rgb(self, value_range: ValueRange | None = None) -> Image.Image:
        image = self.image
        # Pillow would clip grayscale values instead of scaling them.
        if self.depth and (value_range or image.mode not in ("RGB", "RGBA")):
            image = Image.fromarray(_to_uint8(self.values(), value_range))
            if self.image.mode == "RGBA":
                image.putalpha(self.image.getchannel("A"))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return image if self.transpose is None else image.transpose(self.transpose)

    def standalone_rgb(self, ranges: Mapping[str, ValueRange] | None = None) -> Image.Image:
        """Convert outside a dataset. A high-depth image takes the range of its depth, or one fitted to its values."""
        if not self.depth:
            return self.rgb()
        if ranges and self.depth in ranges:
            return self.rgb(ranges[self.depth])
        values = self.values()
        finite = values[np.isfinite(values)]
        return self.rgb(fit_range(float(finite.min()), float(finite.max())) if finite.size else None)


def default_white(is_float: bool, largest: float) -> int:
    """Return the value that maps to white in a high-depth image without a given range."""
    return 65535 if not is_float else 1 if largest <= 1 else 255


def fit_range(low: float, high: float) -> ValueRange:
    """Return the conventional range that the values use, such as 0 to 4095, or else their own extremes."""
    white = next((white for white in _WHITES if high <= white * (1 + _OVERSHOOT)), 0)
    if white and low >= -white * _OVERSHOOT and (high - low >= white * _MIN_SPAN or low == high):
        return 0.0, float(white)
    return low, high if high > low else low + max(abs(low), 1)


def _to_uint8(values: NDArray[Any], value_range: ValueRange | None) -> NDArray[np.uint8]:
    scaled: NDArray[Any]
    if value_range:
        scaled = (values.astype(np.float64) - value_range[0]) * (255 / (value_range[1] - value_range[0]))
    else:
        scaled = values.astype(np.float32) * (255 / default_white(values.dtype.kind == "f", values.max()))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)


def _orientation(image: Image.Image, exif: bytes) -> Image.Transpose | None:
    try:
        tags = image.getexif()
        if exif:
            tags.load(exif)
        return _TRANSPOSES.get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # damaged metadata must not make the image unreadable
        return None


def _load(data: bytes, exif: bytes = b"") -> DecodedImage:
    image = open_image(data)
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(f"{image.width} x {image.height} is {_TOO_LARGE}")
    depth = _depth(image)
    image.load()
    return DecodedImage(image, data, depth, _orientation(image, exif))


def decode(data: bytes) -> DecodedImage:
    try:
        try:
            return _load(data)
        except Exception:
            stripped, exif = _strip_metadata(data)
            if len(stripped) == len(data):
                raise
            return _load(stripped, exif)
    except Image.DecompressionBombError:
        raise UnreadableImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image" if data else "empty file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many exception types for a damaged file
        raise UnreadableImageError(str(error) or type(error).__name__) from None


def read_image(path: Path, ranges: Mapping[str, ValueRange] | None = None) -> Image.Image:
    return decode(read_file(path)).standalone_rgb(ranges)


def as_rgb(image: Image.Image, ranges: Mapping[str, ValueRange] | None = None) -> Image.Image:
    """Convert an open image as its file would be read: upright, in 8-bit RGB."""
    image.load()
    return DecodedImage(image, b"", _depth(image), _orientation(image, b"")).standalone_rgb(ranges)


def resize(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Resize the whole image to (3, size, size), with antialiased bicubic interpolation."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


CHUNK = 256
_BATCH = 8  # images that a thread takes at a time
_END_OF_JPEG = b"\xff\xd9"  # the decoder then fills the missing part with gray
S = TypeVar("S")
T = TypeVar("T")


def _verified_bytes(sample: Sample) -> bytes:
    """Read a sample's file and verify its digest, since results are cached under that digest."""
    try:
        data = read_file(sample.path)
    except UnreadableImageError as error:
        problem = f"can no longer be read ({error})"
    else:
        if image_digest(hashlib.sha256(data).hexdigest(), sample.value_range) == sample.sha256:
            return data + _END_OF_JPEG if sample.allow_truncated and data.startswith(JPEG) else data
        problem = "has changed since this run began"
    raise UserError(f"{sample.path} {problem}. Nothing was cached from it: run again when the files no longer change.")


def decode_sample(sample: Sample) -> DecodedImage:
    return decode(_verified_bytes(sample))


def _is_huge(data: bytes) -> bool:
    with suppress(Exception):  # `decode` reports what is wrong
        return math.prod(open_image(data).size) > _MAX_PARALLEL_PIXELS
    return False


def _map_threaded(
    items: Sequence[S], read: Callable[[S], bytes], use: Callable[[DecodedImage, S], T]
) -> Iterator[T | UnreadableImageError]:
    one_at_a_time = threading.Lock()

    def process(item: S) -> T | UnreadableImageError:
        try:
            data = read(item)
            with one_at_a_time if _is_huge(data) else nullcontext():
                return use(decode(data), item)
        except UnreadableImageError as error:
            return error

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(items), CHUNK):
            chunk = items[start : start + CHUNK]
            batches = [chunk[first : first + _BATCH] for first in range(0, len(chunk), _BATCH)]
            for results in pool.map(lambda batch: list(map(process, batch)), batches):
                yield from results


def map_decoded(
    samples: Sequence[Sample], use: Callable[[DecodedImage, Sample], T]
) -> Iterator[T | UnreadableImageError]:
    """Decode the samples on several threads, and yield `use(image, sample)` or the error for each, in order."""
    return _map_threaded(samples, _verified_bytes, use)


def read_resized(
    paths: Sequence[Path], size: int, ranges: Mapping[str, ValueRange]
) -> Iterator[NDArray[np.uint8] | UnreadableImageError]:
    """Decode files outside a dataset on several threads, and yield the pixels or the error for each, in order."""
    return _map_threaded(paths, read_file, lambda image, _: resize(image.standalone_rgb(ranges), size))
