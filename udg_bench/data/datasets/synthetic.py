"""Two synthetic datasets of five shapes, drawn into the cache on first use.

The demo draws each shape in four styles. Spectra passes it through filters that change only its Fourier amplitudes,
which is the domain shift that DiMAE assumes: a positive control that says nothing about real domains.
"""

import colorsys
import math
import random
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from udg_bench.data.dataset import Dataset
from udg_bench.data.definition import Definition, ReadRequest
from udg_bench.data.io.folders import Survey, walk_images
from udg_bench.data.io.index import Entry, build_dataset
from udg_bench.hashing import digest
from udg_bench.store.cache import Address, Cache

VERSION = 1  # part of the cache key: raise it when the drawing changes
SIZE = 64
PER_SPLIT = {"train": 60, "val": 15}  # images of each class in each domain
_CANVAS = 2 * SIZE  # drawn large and shrunk, for smooth edges
Points = list[tuple[float, float]]
Color = tuple[int, int, int]


def _star(points: int, inner: float) -> Points:
    angles = [math.pi * i / points for i in range(2 * points)]
    return [
        ((inner if i % 2 else 1) * math.sin(a), -(inner if i % 2 else 1) * math.cos(a)) for i, a in enumerate(angles)
    ]


_ARM = [(-0.3, -0.3), (-0.3, -1.0), (0.3, -1.0)]
SHAPES: dict[str, Points] = {
    "circle": [(0.9 * x, 0.9 * y) for x, y in _star(16, 1)],
    "cross": [p for turn in range(4) for z in (complex(*q) * 1j**turn for q in _ARM) for p in [(z.real, z.imag)]],
    "hourglass": [(-0.8, -0.9), (0.8, -0.9), (0.15, 0), (0.8, 0.9), (-0.8, 0.9), (-0.15, 0)],
    "star": _star(5, 0.45),
    "triangle": [(0, -1), (1, 0.8), (-1, 0.8)],
}


def _color(rng: random.Random, saturation: float, value: float) -> Color:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(rng.random(), saturation, value))
    return red, green, blue


def _canvas(color: Color) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (_CANVAS, _CANVAS), color)
    return image, ImageDraw.Draw(image)


def _mask(outline: Points) -> Image.Image:
    mask, pen = _canvas((0, 0, 0))
    pen.polygon(outline, fill="white")
    return mask.convert("L")


def _poster(outline: Points, rng: random.Random) -> Image.Image:
    image, pen = _canvas(_color(rng, 0.25, 1.0))
    pen.polygon(outline, fill=_color(rng, 0.9, 0.8), outline="black", width=3)
    return image


def _pencil(outline: Points, rng: random.Random) -> Image.Image:
    image, pen = _canvas((255, 255, 255))
    for x in range(-_CANVAS, _CANVAS, 6):  # hatching
        pen.line([(x, _CANVAS), (x + _CANVAS, rng.uniform(-4, 4))], fill=(rng.randrange(60, 140),) * 3, width=2)
    image = Image.composite(image, _canvas((255, 255, 255))[0], _mask(outline))
    pen = ImageDraw.Draw(image)
    for _ in range(3):
        shaky = [(x + rng.uniform(-3, 3), y + rng.uniform(-3, 3)) for x, y in outline]
        pen.line([*shaky, shaky[0]], fill=(rng.randrange(110),) * 3, width=2)
    return image


def _neon(outline: Points, rng: random.Random) -> Image.Image:
    image, pen = _canvas((4, 4, 16))
    pen.line([*outline, outline[0]], fill=_color(rng, 0.8, 1.0), width=6, joint="curve")
    return ImageChops.add(image, image.filter(ImageFilter.GaussianBlur(7)))


def _mosaic(outline: Points, rng: random.Random) -> Image.Image:
    def tiles(saturation: float, low: float, high: float) -> Image.Image:
        colors = bytes(part for _ in range(16 * 16) for part in _color(rng, saturation, rng.uniform(low, high)))
        return Image.frombytes("RGB", (16, 16), colors).resize((_CANVAS, _CANVAS), Image.Resampling.NEAREST)

    return Image.composite(tiles(0.6, 0.15, 0.45), tiles(0.25, 0.6, 0.9), _mask(outline))


STYLES: dict[str, Callable[[Points, random.Random], Image.Image]] = {
    "poster": _poster,
    "pencil": _pencil,
    "neon": _neon,
    "mosaic": _mosaic,
}


def _posed(
    shape: str, rng: random.Random, centers: tuple[float, float], tilt: float, sizes: tuple[float, float]
) -> Points:
    """Return a shape's outline on the canvas, at a random position, angle and size."""
    center = _CANVAS * complex(rng.uniform(*centers), rng.uniform(*centers))
    angle = rng.uniform(-tilt, tilt)
    turn = _CANVAS * rng.uniform(*sizes) * complex(math.cos(angle), math.sin(angle))
    return [(z.real, z.imag) for z in (center + turn * complex(*point) for point in SHAPES[shape])]


def draw_demo(style: str, shape: str, name: str) -> Image.Image:
    rng = random.Random(f"{style}/{shape}/{name}")
    outline = _posed(shape, rng, centers=(0.48, 0.52), tilt=0.12, sizes=(0.38, 0.44))
    return STYLES[style](outline, rng).resize((SIZE, SIZE), Image.Resampling.BICUBIC)


def _soft(cycles: float, angle: float) -> float:
    return math.exp(-cycles / 3)


def _sharp(cycles: float, angle: float) -> float:
    return math.pow(min(cycles, 10), 1.2)


def _ringing(cycles: float, angle: float) -> float:
    return math.exp(2.5 * math.exp(-((cycles - 5) ** 2) / 3))


def _blend(cycles: float, angle: float) -> float:
    """Mix the three filters above at about equal strength, as DiMAE's style mix would."""
    return _soft(cycles, angle) / 0.25 + _sharp(cycles, angle) / 10 + _ringing(cycles, angle) / 5


def _streaked(cycles: float, angle: float) -> float:
    """A directional filter, which no mix of the isotropic ones gives."""
    return math.exp(1.5 * math.cos(2 * angle))


# Each domain's gain, by the frequency in cycles per image and its direction.
FILTERS = {"soft": _soft, "sharp": _sharp, "ringing": _ringing, "blend": _blend, "streaked": _streaked}


@cache
def _gain(domain: str) -> NDArray[np.float64]:
    """Evaluate a domain's filter at the frequencies of `numpy.fft.rfft2`."""
    down, across = np.meshgrid(np.fft.fftfreq(SIZE, 1 / SIZE), np.fft.rfftfreq(SIZE, 1 / SIZE), indexing="ij")
    cycles = np.hypot(down, across).clip(min=1)
    gain: NDArray[np.float64] = np.vectorize(FILTERS[domain])(cycles, np.arctan2(down, across))
    gain[0, 0] = 0  # so that every image has the same mean
    return gain


def draw_spectra(domain: str, shape: str, name: str) -> Image.Image:
    rng = random.Random(f"{domain}/{shape}/{name}")
    outline = _posed(shape, rng, centers=(0.46, 0.54), tilt=0.2, sizes=(0.34, 0.44))
    silhouette = _mask(outline).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
    filtered = np.fft.irfft2(np.fft.rfft2(np.asarray(silhouette)) * _gain(domain))
    pixels = (0.5 + 0.15 * filtered / filtered.std()).clip(0, 1)
    return Image.fromarray((255 * pixels).round().astype(np.uint8)).convert("RGB")


def _generate(dataset: str, domains: Iterable[str], draw: Callable[[str, str, str], Image.Image], cache: Cache) -> Path:
    def write(root: Path) -> dict[str, Any]:
        for domain in domains:
            for shape in SHAPES:
                (root / domain / shape).mkdir(parents=True)
                for name in (f"{split}-{i:03}" for split, count in PER_SPLIT.items() for i in range(count)):
                    draw(domain, shape, name).save(root / domain / shape / f"{name}.png")
        return {}

    return cache.fetch(Address("datasets", dataset, digest(VERSION)), write).folder


def _read(request: ReadRequest) -> Dataset:
    files = walk_images(request.root)
    entries = [Entry(file, file.parts[-3], file.parts[-2], file.name.partition("-")[0]) for file in files]
    return build_dataset(request.name, entries, Survey(), request.definition.domains, request.classes)


DEMO = Definition(
    title="The demo",
    description="Synthetic: 5 shapes in 4 styles, drawn on first use.",
    domains=tuple(STYLES),
    classes=tuple(SHAPES),
    counts=dict.fromkeys(STYLES, len(SHAPES) * sum(PER_SPLIT.values())),
    synthetic=True,
    read=_read,
    generate=partial(_generate, "demo", STYLES, draw_demo),
)
SPECTRA = Definition(
    title="Spectra",
    description="Synthetic: 5 shapes in 5 domains that differ only in Fourier amplitude, drawn on first use.",
    domains=tuple(FILTERS),
    classes=tuple(SHAPES),
    counts=dict.fromkeys(FILTERS, len(SHAPES) * sum(PER_SPLIT.values())),
    synthetic=True,
    remark=(
        "This positive control is built to suit DiMAE, which should beat MAE on blend: its Fourier amplitudes mix "
        "those of the sources. Streaked's do not. Even a random network nearly solves blend."
    ),
    read=_read,
    generate=partial(_generate, "spectra", FILTERS, draw_spectra),
)
