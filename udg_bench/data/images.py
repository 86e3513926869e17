"""Decoding many images at once, from exactly the bytes that their digests stand for.

One image file to RGB pixels, however it was saved.

Which files are images, and opening one whatever its metadata holds.
"""

import hashlib
import io
import os
import stat
import struct
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from udg_bench.data.dataset import Sample, Shades, picture_digest
from udg_bench.errors import UserError

MAX_PIXELS = 64_000_000
MAX_FILE_BYTES = 256 << 20
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
# A file with one of these is meant to be an image, so it is an error if it is none. Other files go by their content.
SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
)
JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"

# Our own limit is lower than Pillow's, and gives one message. Odd metadata is of no concern.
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
    """Those that this Pillow has."""
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def open_image(data: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(data), formats=_formats())


def is_image(path: str | Path) -> bool:
    if os.path.splitext(path)[1].lower() in SUFFIXES:  # noqa: PTH122 (a Path for each of a million files is slow)
        return True
    if not Path(path).is_file():  # a pipe would never answer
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


def raw_mode(tile: ImageFile._Tile) -> str:
    """How a part of the file stores its pixels, in Pillow's words."""
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def depth_of(image: Image.Image) -> str:
    """The kind of an image's values if they have more than 8 bits, and otherwise nothing."""
    if image.mode in ("RGB", "RGBA"):
        modes = {f"{bands};16{order}" for bands in ("RGB", "RGBA", "RGBX") for order in "LBN"}
        tiles = getattr(image, "tile", [])  # only a file that is not yet decoded has any
        return "16-bit colour" if tiles and all(raw_mode(tile) in modes for tile in tiles) else ""
    return {"I": "integer", "I;16": "16-bit", "F": "float"}.get(image.mode[:4], "")


def is_deep(data: bytes) -> bool:
    """Whether a file has more than 8 bits a value. The usual files tell without being opened."""
    if data.startswith(JPEG) or (data.startswith(PNG) and data[24:25] != b"\x10"):
        return False
    try:
        return bool(depth_of(open_image(without_metadata(data)[0])))
    except (Image.DecompressionBombError, OSError, ValueError):  # decoding will say why
        return False


def without_metadata(data: bytes) -> tuple[bytes, bytes]:
    """A JPEG or PNG with only what determines its pixels, and its EXIF block. Other files are left as they are."""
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
            # Of the applications' segments, JFIF's and Adobe's name the colour space.
            if marker < 0xE0 or segment[4:9] in (b"JFIF\0", b"Adobe"):
                kept.append(segment)
            elif segment[4:10] == b"Exif\0\0":
                exif = exif or segment[4:]
            start += size + 2
        return b"".join([data[:2], *kept, data[start:]]), exif
    return data, exif


# What undoes each EXIF orientation.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITES = (1, 255, 1023, 4095, 16383, 65535)  # floats up to 1, and 8 to 16 bits
_OVERSHOOT = 0.02  # as resampling leaves it
_LEAST_FILLED = 1 / 8  # of a conventional range, for the values to be taken to use it
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels"


@dataclass(frozen=True)
class Picture:
    """A decoded file, before its values become 8-bit RGB."""

    image: Image.Image
    data: bytes
    depth: str  # empty for 8 bits or fewer
    turn: Image.Transpose | None

    def values(self) -> NDArray[Any]:
        """Of a deep image, at their full precision."""
        values = np.asarray(self.image)
        if values.ndim == 2:
            return values
        # Pillow keeps the upper byte of 16-bit colour. Told the opposite byte order, it gives the lower one.
        lower, opposite = open_image(self.data), {"L": "B", "B": "L", "N": "B" if sys.byteorder == "little" else "L"}
        for i, tile in enumerate(lower.tile):
            mode = raw_mode(tile)[:-1] + opposite[raw_mode(tile)[-1]]
            lower.tile[i] = tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
        return np.asarray(values[..., :3].astype(np.uint16) << 8 | np.asarray(lower)[..., :3])

    def rgb(self, shades: Shades | None = None) -> Image.Image:
        image = self.image
        if self.depth and (
            shades or image.mode not in ("RGB", "RGBA")
        ):  # Pillow would clip grey values, not scale them
            image = Image.fromarray(_eight_bits(self.values(), shades))
            if self.image.mode == "RGBA":
                image.putalpha(self.image.getchannel("A"))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return image if self.turn is None else image.transpose(self.turn)

    def rgb_alone(self) -> Image.Image:
        """Outside a data set, a deep image's shades are fitted to its own values."""
        if not self.depth:
            return self.rgb()
        values = self.values()
        finite = values[np.isfinite(values)]
        return self.rgb(fitted_shades(float(finite.min()), float(finite.max())) if finite.size else None)


def usual_white(is_float: bool, largest: float) -> int:
    """The value that is white in a deep image for which no shades are given."""
    return 65535 if not is_float else 1 if largest <= 1 else 255


def fitted_shades(least: float, most: float) -> Shades:
    """The conventional range that the values use, or else their own."""
    white = next((white for white in _WHITES if most <= white * (1 + _OVERSHOOT)), 0)
    if white and least >= -white * _OVERSHOOT and (most - least >= white * _LEAST_FILLED or least == most):
        return 0.0, float(white)
    return least, most if most > least else least + max(abs(least), 1)


def _eight_bits(values: NDArray[Any], shades: Shades | None) -> NDArray[np.uint8]:
    scaled: NDArray[Any]
    if shades:
        scaled = (values.astype(np.float64) - shades[0]) * (255 / (shades[1] - shades[0]))
    else:
        scaled = values.astype(np.float32) * (255 / usual_white(values.dtype.kind == "f", values.max()))
    return np.nan_to_num(scaled).round().clip(0, 255).astype(np.uint8)


def _turn(image: Image.Image, exif: bytes) -> Image.Transpose | None:
    try:
        tags = image.getexif()
        if exif:
            tags.load(exif)
        return _UPRIGHT.get(tags.get(ExifTags.Base.Orientation, 1))
    except Exception:  # metadata can be wrong in any way, and must not stop the picture
        return None


def _load(data: bytes, exif: bytes = b"") -> Picture:
    image = open_image(data)
    if image.width * image.height > MAX_PIXELS:
        raise UnreadableImageError(f"{image.width} x {image.height} is {_TOO_LARGE}")
    depth = depth_of(image)
    image.load()
    return Picture(image, data, depth, _turn(image, exif))


def decode(data: bytes) -> Picture:
    try:
        try:
            return _load(data)
        except Exception:
            bare, exif = without_metadata(data)
            if len(bare) == len(data):
                raise
            return _load(bare, exif)
    except Image.DecompressionBombError:
        raise UnreadableImageError(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise UnreadableImageError("not an image" if data else "empty file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds for a damaged file
        raise UnreadableImageError(str(error) or type(error).__name__) from None


def read_image(path: Path) -> Image.Image:
    return decode(read_file(path)).rgb_alone()


def as_rgb(image: Image.Image) -> Image.Image:
    """An open image as the harness sees its file: upright, in 8-bit RGB."""
    image.load()
    return Picture(image, b"", depth_of(image), _turn(image, b"")).rgb_alone()


def resize(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """The whole image as (3, size, size): bicubic and antialiased."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


CHUNK = 256
_END_OF_JPEG = b"\xff\xd9"  # the decoder then makes what is missing grey
T = TypeVar("T")


def _indexed_bytes(sample: Sample) -> bytes:
    """What is cached under a digest outlives the run, so it must not come from a file that has changed."""
    try:
        data = read_file(sample.path)
    except UnreadableImageError as error:
        problem = f"can no longer be read ({error})"
    else:
        if picture_digest(hashlib.sha256(data).hexdigest(), sample.shades) == sample.sha256:
            return data
        problem = "has changed since this run began"
    raise UserError(f"{sample.path} {problem}. Nothing was cached from it: run again once the files are at rest.")


def read_picture(sample: Sample) -> Picture:
    data = _indexed_bytes(sample)
    return decode(data + _END_OF_JPEG if sample.may_be_cut and data.startswith(JPEG) else data)


def read_each(samples: Sequence[Sample], use: Callable[[Picture, Sample], T]) -> Iterator[T | UnreadableImageError]:
    """What `use` makes of each picture, in order, on several threads."""

    def read(sample: Sample) -> T | UnreadableImageError:
        try:
            return use(read_picture(sample), sample)
        except UnreadableImageError as error:
            return error

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        for start in range(0, len(samples), CHUNK):
            yield from pool.map(read, samples[start : start + CHUNK])
