"""Finding and indexing a copy of PACS, in any of the layouts that people have."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from udg_bench.data import pacs_split
from udg_bench.data.dataset import Dataset, Sample
from udg_bench.data.folders import canonical, content_digests, image_files, subfolders
from udg_bench.errors import UserError, listing

LAYOUT = "<domain>/<class>/<image>"
OTHER_NAMES = "its file names are not PACS's, so the split may not be the official one"
_DEPTH = 4
_DECOYS = ("dct2_images",)  # Kaggle's copy holds frequency images in a tree of the same shape


def _named(folder: Path) -> dict[str, Path]:
    return {canonical(child.name): child for child in subfolders(folder)}


def _is_pacs(children: Mapping[str, Path]) -> bool:
    """DomainNet has a `sketch` too, so one domain's name is not enough."""
    return sum(domain in children for domain in pacs_split.SPLIT) >= 2


def locate(folder: Path) -> Path | None:
    """The folder that holds the domain folders: `folder` itself or one a few levels below it."""
    level = [(folder, _named(folder))]
    for depth in range(_DEPTH + 1):
        found = list({path.resolve(): path for path, children in level if _is_pacs(children)}.values())
        if len(found) > 1:
            raise UserError(f"{folder} holds several copies of PACS. Give one as --data:{listing([*map(str, found)])}")
        if found:
            return found[0]
        below = [(name, path) for _, children in level for name, path in children.items() if name not in _DECOYS]
        # Other data sets may lie beside PACS and be huge: look inside them only where the way is narrow.
        likely = [path for name, path in below if "pacs" in name]
        level = []
        for path in likely or ([path for _, path in below] if len(below) <= 64 and depth < _DEPTH else []):
            try:
                level.append((path, _named(path)))
            except UserError:
                continue  # somebody else's folder
    return None


def load(root: Path) -> Dataset:
    """Index the folder that `locate` found. It must hold every image, or the split would be wrong."""
    entries: list[tuple[str, str, str, Path]] = []
    problems = []
    domains = _named(root)
    for domain, classes in pacs_split.SPLIT.items():
        if domain not in domains:
            problems.append(f"{domain}: the folder is missing")
            continue
        folders = _named(domains[domain])
        for label, (count, _) in classes.items():
            files = image_files(folders[label]) if label in folders else []
            if len(files) != count:
                problems.append(f"{domain}/{label}: {len(files)} images, where PACS has {count}")
            val = pacs_split.validation_positions(domain, label)
            entries += [(label, domain, "val" if i in val else "train", file) for i, file in enumerate(files)]
    if problems:
        raise UserError(
            f"{root} is not a complete copy of PACS, so the official split cannot apply:{listing(problems)}"
        )
    digests = content_digests([path for *_, path in entries])
    samples = [Sample(sha256, *entry) for sha256, entry in zip(digests, entries, strict=True)]
    return Dataset("pacs", pacs_split.SPLIT, samples, departure=_departure(samples))


def _departure(samples: list[Sample]) -> str:
    names = sorted(f"{s.domain}/{s.label}/{s.path.stem.casefold()}\n" for s in samples)
    if hashlib.sha256("".join(names).encode(errors="replace")).hexdigest() != pacs_split.NAMES_SHA256:
        return OTHER_NAMES
    paths = sorted((f"{s.domain}/{s.label}/{s.path.name.lower()}", s.sha256) for s in samples)
    if (
        hashlib.sha256("".join(f"{sha}  {path}\n" for path, sha in paths).encode()).hexdigest()
        != pacs_split.CONTENT_SHA256
    ):
        return "some of its images differ from the official ones"
    return ""


def outline() -> Dataset:
    """PACS's counts without its images, so that a dry run needs no download."""
    samples = []
    for domain, classes in pacs_split.SPLIT.items():
        for label, (count, _) in classes.items():
            val = pacs_split.validation_positions(domain, label)
            samples += [
                Sample(f"{domain}/{label}/{i}", label, domain, "val" if i in val else "train", Path())
                for i in range(count)
            ]
    return Dataset("pacs", pacs_split.SPLIT, samples)
