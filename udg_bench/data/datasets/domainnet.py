"""The 20 classes of DomainNet (Peng et al., ICCV 2019) that unsupervised domain generalization uses."""

import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path, PurePosixPath

from udg_bench.data.dataset import Dataset
from udg_bench.data.datasets import _domainnet_files as files
from udg_bench.data.definition import Copy, Definition
from udg_bench.data.io.archives import destination, parquet_rows, unpack_zip
from udg_bench.data.io.download import DownloadError, HubFile
from udg_bench.data.io.folders import named_subfolders
from udg_bench.data.io.index import index
from udg_bench.data.io.mirrors import Remote, RemoteFile, Source
from udg_bench.data.io.split_lists import Lists, find_lists, read_lists
from udg_bench.data.io.survey import OUTSIDE, Survey
from udg_bench.data.names import canonical
from udg_bench.errors import UserError

DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
CLASSES = frozenset(
    map(
        canonical,
        (
            *("The_Eiffel_Tower", "bee", "bird", "blueberry", "broccoli", "fish", "flower", "giraffe", "grass"),
            *("hamburger", "hexagon", "horse", "sun", "tiger", "toaster", "tornado", "train", "violin", "watermelon"),
            "zigzag",
        ),
    )
)
# Of the cleaned lists: train and test. We know real's train count only roughly.
COUNTS = {
    "clipart": (2689, 1166),
    "infograph": (3617, 1559),
    "painting": (3917, 1669),
    "quickdraw": (7000, 3000),
    "real": (None, 3239),
    "sketch": (3000, 1301),
}


def lacking_lists(lists: Mapping[str, Lists]) -> list[str]:
    return [f"{d}_{split}.txt" for d in DOMAINS for split in ("train", "test") if split not in lists.get(d, {})]


def load(root: Path, lists: Mapping[str, Lists], classes: Collection[str] = ()) -> Dataset:
    """The lists decide, not the folders: the archives hold further images, which are duplicates.

    DomainNet's test split is our `val`.
    """
    folders = named_subfolders(root)
    absent = [domain for domain in DOMAINS if domain not in folders]
    if absent:
        raise UserError(f"{root} is not a complete copy of DomainNet: it lacks {', '.join(absent)}.")
    survey = Survey.of_parts(root, [folders[domain] for domain in DOMAINS], OUTSIDE)
    entries = [entry for d in DOMAINS for entry in read_lists(folders[d], d, lists[d], CLASSES, survey)]
    found = Counter((entry.domain, entry.split) for entry in entries)
    odd = [
        domain
        for domain, counts in COUNTS.items()
        if any(count not in (None, found[domain, split]) for split, count in zip(("train", "val"), counts, strict=True))
    ]
    departure = f"the lists of {', '.join(odd)} do not have the cleaned release's counts" if odd else ""
    return index("domainnet", entries, survey, DOMAINS, classes).changed(departure=departure)


def read(copy: Copy) -> Dataset:
    lists = find_lists(copy.root)
    if lacking_lists(lists):
        official = find_lists(LISTS.install(copy.cache, copy.progress))
        lists = {domain: official[domain] | lists.get(domain, {}) for domain in official}
    return load(copy.root, lists, copy.classes)


def _wanted(domain: str, label: str) -> bool:
    return domain in DOMAINS and canonical(label) in CLASSES


def keep_list(name: str, path: Path, root: Path) -> None:
    shutil.copyfile(path, root / name)


def unpack_archive(path: Path, root: Path) -> None:
    unpack_zip(path, root, _wanted)


def unpack_parquet(split: str, path: Path, root: Path) -> None:
    """The mirror has no lists: a row's split is its file's."""
    lines: dict[str, set[str]] = {}
    for row in parquet_rows(path):
        parts = PurePosixPath(row["image_path"]).parts
        target = destination(root, parts, _wanted)
        if target:
            target.write_bytes(row["image"]["bytes"])
            lines.setdefault(parts[-3], set()).add(f"{'/'.join(parts[-3:])} {row['label']}")
    for domain, new in lines.items():
        file, draft = root / f"{domain}_{split}.txt", root / ".draft"
        earlier = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        draft.write_text("".join(f"{line}\n" for line in sorted(new.union(earlier))), encoding="utf-8")
        draft.replace(file)


def _verify(root: Path, source: Source) -> None:
    lists = find_lists(root)
    lacking = lacking_lists(lists)
    if lacking:
        raise DownloadError(f"it gave nothing for {lacking[0]}")
    absent = load(root, lists).unreadable
    if absent:
        raise DownloadError(f"it lacks {len(absent)} images that the lists name")


_LIST_FILES, _MIRRORED_LISTS = (
    [RemoteFile(folder + name, *facts, partial(keep_list, name)) for name, facts in files.LISTS.items()]
    for folder in (f"{files.AUTHORS}domainnet/txt/", files.LISTS_MIRROR)
)
REMOTE = Remote(
    "domainnet",
    "DomainNet",
    (
        [
            *_LIST_FILES,
            *(RemoteFile(files.AUTHORS + name, *facts, unpack_archive) for name, facts in files.ARCHIVES.items()),
        ],
        [
            RemoteFile(HubFile(*files.HUB, f"data/{name}"), *facts, partial(unpack_parquet, name.partition("-")[0]))
            for name, facts in files.PARQUETS.items()
        ],
    ),
    2_500_000_000,
    _verify,
    "Give a copy with --data DIR: a folder that holds <domain>/<class>/<image> and the lists <domain>_train.txt "
    "and <domain>_test.txt.",
)
LISTS = Remote(
    "domainnet-lists",
    "DomainNet's split lists, which this copy lacks",
    (_LIST_FILES, _MIRRORED_LISTS),
    30_000_000,
    lambda root, source: None,  # each has a checksum
    "Put <domain>_train.txt and <domain>_test.txt beside the domain folders.",
)
DATASET = Definition(
    title="DomainNet",
    description="DomainNet (Peng et al., ICCV 2019): 20 classes of the cleaned release, in 6 domains.",
    domains=DOMAINS,
    classes=tuple(sorted(CLASSES)),
    counts={domain: train + test for domain, (train, test) in COUNTS.items() if train},
    layouts=("<domain>/<class>/<image>",),
    citation="Peng et al., Moment Matching for Multi-Source Domain Adaptation, ICCV 2019",
    terms="for research use",
    read=read,
    download=REMOTE,
)
