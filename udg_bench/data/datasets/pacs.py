"""PACS (Li et al., ICCV 2017), with its official split."""

import hashlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from udg_bench.data.dataset import Dataset, Sample
from udg_bench.data.definition import Definition
from udg_bench.data.io.download import (
    DownloadError,
    HubFile,
    Remote,
    RemoteFile,
    Source,
    destination,
    parquet_rows,
    unpack_zip,
)
from udg_bench.data.io.folders import Survey, image_files, named_subfolders
from udg_bench.data.io.index import Entry, build_dataset
from udg_bench.errors import UserError, listing

LAYOUT = "<domain>/<class>/<image>"
OTHER_NAMES = "its file names are not PACS's, so the split may not be the official one"

# The official split, which most copies lack. Each class folder has its number of images, and the zero-based positions
# of its validation images among the files sorted by name.
SPLIT: dict[str, dict[str, tuple[int, str]]] = {
    "photo": {
        "dog": (189, "0-18"),
        "elephant": (202, "0-20"),
        "giraffe": (182, "0-18"),
        "guitar": (186, "0-18"),
        "horse": (199, "0-7 9-20"),
        "house": (280, "8-27 29 231-234 236-239"),
        "person": (432, "0-43"),
    },
    "art_painting": {
        "dog": (
            379,
            "195 201 212 217-218 223-226 228 231 233 236 255 264 269 271 273-274 277-278 280-289 294-295 301-302 "
            "311 333 339",
        ),
        "elephant": (255, "75-79 90 151 153-159 163-170 172-173 235 239"),
        "giraffe": (
            285,
            "121 123 125 128 138-139 143 147 149 151 160 173 182 191 202 208 218 250 260 262-263 269-270 274-276 "
            "282-284",
        ),
        "guitar": (184, "115-117 128 136-137 140 149-150 152 158 160 162 165-166 168-171"),
        "horse": (201, "0-3 15-16 18-19 21-22 25-26 29-37"),
        "house": (295, "0-11 13 28 150-153 155-156 159 267 269 271-272 274 278-280 286"),
        "person": (449, "0-4 46-47 49-51 57 107-109 111 142 146 220 223-233 241-244 252 270-271 333 335-342"),
    },
    "cartoon": {
        "dog": (389, "0-4 22 28 39 133 199-205 217-219 222 224 227 238 246-247 330-334 337-340 349-350 355-357"),
        "elephant": (457, "147-151 154-164 201 215-217 226 229-232 235-240 245-246 378-383 388 390-392 395-397"),
        "giraffe": (346, "4-20 22-23 78-80 83-88 91-93 95-96 98 100"),
        "guitar": (135, "2-13 16 67"),
        "horse": (324, "122-123 127 129 134-136 139-140 143 145-146 281-282 287 290 292-304 306-309"),
        "house": (288, "57 62 71 73-75 77-79 81-86 88-89 91 248-251 256-262"),
        "person": (405, "54 65-68 70 72-73 127 130-132 135-141 143 150-152 154 159 268-270 272 275-282 289-292"),
    },
    "sketch": {
        "dog": (772, "80-97 209-224 232-242 352-358 457-482"),
        "elephant": (740, "172-190 213-221 227-232 317-322 435-439 584-597 606-615 654-659"),
        "giraffe": (753, "328-332 502-510 571-590 596-600 629-643 649-661 744-752"),
        "guitar": (608, "0-60"),
        "horse": (816, "491-496 502-508 519-530 545-554 592-600 617-626 642-648 655-660 667-681"),
        "house": (80, "0-8"),
        "person": (160, "0-16"),
    },
}

# SHA-256 of the sorted lines "<domain>/<class>/<lower-case name without suffix>\n".
NAMES_SHA256 = "74597542d6f8d6d41ea70becceb99aceb380c8d99ffb8a699a4afd50b5666992"
# SHA-256 of the lines "<sha256>  <domain>/<class>/<file>\n", sorted by path.
CONTENT_SHA256 = "d328addd8e1835ed868bc8d981c52b5770cd6ecba23a7ddb57d27f074029a86d"


def _validation_positions(domain: str, label: str) -> set[int]:
    runs = (run.split("-") for run in SPLIT[domain][label][1].split())
    return {position for run in runs for position in range(int(run[0]), int(run[-1]) + 1)}


def load(root: Path, classes: Collection[str] = ()) -> Dataset:
    """Read the domain folders in `root`. The split goes by position, so the copy must be complete."""
    entries, problems = [], []
    domains = named_subfolders(root)
    for domain, counts in SPLIT.items():
        if domain not in domains:
            problems.append(f"{domain}: the folder is missing")
            continue
        folders = named_subfolders(domains[domain])
        for label, (count, _) in counts.items():
            files = image_files(folders[label]) if label in folders else []
            if len(files) != count:
                problems.append(f"{domain}/{label}: {len(files)} images, where PACS has {count}")
            val = _validation_positions(domain, label)
            entries += [Entry(file, domain, label, "val" if i in val else "train") for i, file in enumerate(files)]
    if problems:
        raise UserError(
            f"{root} is not a complete copy of PACS, so the official split cannot apply:{listing(problems)}"
        )
    survey = Survey.of_parts(root, [domains[domain] for domain in SPLIT], "outside PACS's class folders")
    dataset = build_dataset("pacs", entries, survey, SPLIT)
    departure = "it lacks some images" if dataset.unreadable else _departure(dataset.samples)
    return replace(dataset, departure=departure).of_classes(classes)


def _departure(samples: Sequence[Sample]) -> str:
    names = sorted(f"{s.domain}/{s.label}/{s.path.stem.casefold()}\n" for s in samples)
    if hashlib.sha256("".join(names).encode(errors="replace")).hexdigest() != NAMES_SHA256:
        return OTHER_NAMES
    paths = sorted((f"{s.domain}/{s.label}/{s.path.name.lower()}", s.sha256) for s in samples)
    content = hashlib.sha256("".join(f"{sha}  {path}\n" for path, sha in paths).encode()).hexdigest()
    return "" if content == CONTENT_SHA256 else "some of its images differ from the official ones"


def outline(classes: Collection[str] = ()) -> Dataset:
    """Return PACS's counts without its images, so that a dry run needs no download."""
    samples = []
    for domain, counts in SPLIT.items():
        for label, (count, _) in counts.items():
            val = _validation_positions(domain, label)
            samples += [
                Sample(f"{domain}/{label}/{i}", label, domain, "val" if i in val else "train", Path())
                for i in range(count)
            ]
    return Dataset("pacs", tuple(SPLIT), samples, is_outline=True).of_classes(classes)


def _wanted(domain: str, label: str) -> bool:
    return label in SPLIT.get(domain, ())


def _unpack_parquet(path: Path, root: Path) -> None:
    classes = sorted(SPLIT["photo"])
    for row in parquet_rows(path):
        parts = (row["domain"], classes[row["label"]], PurePosixPath(row["image"]["path"]).name)
        target = destination(root, parts, _wanted)
        if target:
            target.write_bytes(row["image"]["bytes"])


def _verify(root: Path, source: Source) -> None:
    departure = load(root).departure
    # A file that matched its own checksum is the published one, even if its images were re-encoded.
    if departure == OTHER_NAMES or (departure and not source[0].sha256):
        raise DownloadError(departure)


_HUB = RemoteFile(
    HubFile("flwrlabs/pacs", "394113073258ead631f617d2e13bb377c0715c4b", "data/train-00000-of-00001.parquet"),
    191_395_900,
    "4fc041ee92eec6043fe6e2859e8bdd138e5f958bc621afd153879812cbe65ff5",
    _unpack_parquet,
)
_GITHUB = RemoteFile(
    "https://github.com/MachineLearning2020/Homework3-PACS/archive/d586a6cf3db84896fb6cc465c7bf51bdaf6d65d8.zip",
    400_000_000,
    None,  # GitHub does not promise that an archive's bytes stay the same, so its images are verified
    lambda path, root: unpack_zip(path, root, _wanted),
)
REMOTE = Remote(
    "pacs",
    "PACS",
    ([_HUB], [_GITHUB]),
    250_000_000,
    _verify,
    f"Give a copy with --data DIR or UDG_BENCH_DATA: a folder that holds {LAYOUT}.",
    automatic=True,
)
PACS = Definition(
    title="PACS",
    description="PACS (Li et al., ICCV 2017): 9,991 images of 7 classes in 4 domains, with the official split.",
    domains=tuple(SPLIT),
    classes=tuple(SPLIT["photo"]),
    counts={domain: sum(count for count, _ in classes.values()) for domain, classes in SPLIT.items()},
    layouts=(LAYOUT,),
    citation="Li, Yang, Song and Hospedales, Deeper, Broader and Artier Domain Generalization, ICCV 2017",
    terms="for research use",
    read=lambda request: load(request.root, request.classes),
    download=REMOTE,
    outline=outline,
)
