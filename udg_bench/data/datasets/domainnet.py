"""The 20 classes of DomainNet (Peng et al., ICCV 2019) that unsupervised domain generalization uses."""

import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from udg_bench.data.dataset import Dataset
from udg_bench.data.definition import Definition, ReadRequest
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
from udg_bench.data.io.folders import Survey, named_subfolders
from udg_bench.data.io.index import ReadOptions, build_dataset
from udg_bench.data.io.tree import SplitLists, TreeReader, find_lists
from udg_bench.data.names import canonical
from udg_bench.errors import UserError

DOMAINS = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
_CLASS_NAMES = """the_eiffel_tower bee bird blueberry broccoli fish flower giraffe grass hamburger hexagon horse sun
tiger toaster tornado train violin watermelon zigzag"""
CLASSES = frozenset(_CLASS_NAMES.split())
# Train and test images in the cleaned lists. We know real's train count only roughly.
COUNTS = {
    "clipart": (2689, 1166),
    "infograph": (3617, 1559),
    "painting": (3917, 1669),
    "quickdraw": (7000, 3000),
    "real": (None, 3239),
    "sketch": (3000, 1301),
}

# Where the files are, each with its size and SHA-256.
_AUTHORS = "http://csr.bu.edu/ftp/visda/2019/multi-source/"
# The same lists, in the repository of CDTrans (Xu et al., ICLR 2022).
_LISTS_MIRROR = (
    "https://raw.githubusercontent.com/CDTrans/CDTrans/392c3db8cac51f53100b55f7575a4d70204c878f/data/domainnet/"
)
_HUB = ("wltjr1007/DomainNet", "ee20570ae7a29c51571e55a9a17983f7625295d6")
_ARCHIVES = {
    "groundtruth/clipart.zip": (1_270_909_081, "f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d"),
    "infograph.zip": (4_338_659_804, "891e14f476317e97b6f06d6498c11d0a5b8d0c8b57210765ed9beb072da611fa"),
    "groundtruth/painting.zip": (3_679_366_174, "fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015"),
    "quickdraw.zip": (459_920_701, "9f37df2a8c3733703dbb35ad9964202a65f675ca30137756457537536b485d84"),
    "real.zip": (6_062_039_589, "d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63"),
    "sketch.zip": (2_633_992_926, "23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc"),
}
_LIST_CHECKSUMS = {
    "clipart_test.txt": (628_917, "62c8e36aaba1c41ad9e249099739707220a44c08f167b37ef420f34a31628a6b"),
    "clipart_train.txt": (1_443_819, "affdadf5f95a7583e6b98030a3d35007e2613ee4dd942393c5a705ec2b429312"),
    "infograph_test.txt": (728_028, "413cfa54ac92e7e6b242f4f09fbd9c8ace85c4deaf3cb6c81ff6b68264460136"),
    "infograph_train.txt": (1_683_098, "36b44cbd41a2915e0dc73b4f4be8862a6f3c220f93c8d63fb2439beeae3aefda"),
    "painting_test.txt": (971_888, "11472b13b5188e09f06918b12eebb660588c97a20e43e268d9b02e3e37eb8f97"),
    "painting_train.txt": (2_241_901, "f1da38d50a702fddf1329f85bc607d7a2abcae7e6aec75e1fd49cc1bd340d47b"),
    "quickdraw_test.txt": (2_213_400, "2a00a60650a453c65c356da748fec54084a197272137c440e7d52d08947357bf"),
    "real_test.txt": (1_911_327, "2b3f75bcde309aeb5931292084b2162e936b5f189e3bb1ad716f0f74c460864c"),
    "sketch_test.txt": (850_581, "3fb48fca18c507c4321f007c3f62b308ec232ff6928cbfe2af64e76ec366e840"),
    "sketch_train.txt": (1_960_222, "72f4bc6afa5702a1ccba800d0053c1427de87439dfaf246dbc9a2e71abfec54f"),
    "quickdraw_train.txt": (5_164_600, "3a5edd3bc215772010eebc87f158707703dd7e48091d13b816af81326a9d1c0f"),
    "real_train.txt": (4_440_944, "19d483256d24aef19e581b65eda8333fd918aef3eb733fe499ff384120e3a289"),
}
_PARQUETS = {
    "test-00000-of-00001.parquet": (5_597_563_518, "7eb34c7c9c020f265db6c4b2405c873f4bda0259cd06b43aa31df45a17a55409"),
    "train-00000-of-00003.parquet": (758_577_202, "37dfda4256254a53d58352ba6f3ea8a1ae24d13f3d39eb27a143b859f73b3e5a"),
    "train-00001-of-00003.parquet": (7_205_696_451, "c5d86606a2fa7b1418895717803cfa7c3e7adad37454ee7b1ad44f1ec0eb3e15"),
    "train-00002-of-00003.parquet": (4_959_599_036, "bb3dd680e02ac1cf539fb6d32959b096a06535892aa8c494e31378762f02613c"),
}


def _missing_lists(lists: Mapping[str, SplitLists]) -> list[str]:
    return [f"{d}_{split}.txt" for d in DOMAINS for split in ("train", "test") if split not in lists.get(d, {})]


def load(root: Path, lists: Mapping[str, SplitLists], classes: Collection[str] = ()) -> Dataset:
    """Read only the listed images, since the archives also hold duplicates. DomainNet's test split is our `val`."""
    folders = named_subfolders(root)
    absent = [domain for domain in DOMAINS if domain not in folders]
    if absent:
        raise UserError(f"{root} is not a complete copy of DomainNet: it lacks {', '.join(absent)}.")
    reader = TreeReader(Survey.of_parts(root, [folders[domain] for domain in DOMAINS]), ReadOptions())
    entries = reader.finish((e for d in DOMAINS for e in reader.read_lists(folders[d], lists[d], CLASSES)), root)
    found = Counter((entry.domain, entry.split) for entry in entries)
    differing = [
        domain
        for domain, counts in COUNTS.items()
        if any(count not in (None, found[domain, split]) for split, count in zip(("train", "val"), counts, strict=True))
    ]
    departure = f"the lists of {', '.join(differing)} do not have the cleaned release's counts" if differing else ""
    return replace(build_dataset("domainnet", entries, reader.survey, DOMAINS, classes), departure=departure)


def read(request: ReadRequest) -> Dataset:
    lists = find_lists(request.root)
    if _missing_lists(lists):
        official = find_lists(LISTS.install(request.cache, request.progress))
        lists = {domain: official[domain] | lists.get(domain, {}) for domain in official}
    return load(request.root, lists, request.classes)


def _wanted(domain: str, label: str) -> bool:
    return domain in DOMAINS and canonical(label) in CLASSES


def keep_list(name: str, path: Path, root: Path) -> None:
    shutil.copyfile(path, root / name)


def unpack_archive(path: Path, root: Path) -> None:
    unpack_zip(path, root, _wanted)


def unpack_parquet(split: str, path: Path, root: Path) -> None:
    """Unpack the images and write their split lists, which the Hugging Face mirror lacks."""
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
    missing = _missing_lists(lists)
    if missing:
        raise DownloadError(f"it gave nothing for {missing[0]}")
    absent = load(root, lists).unreadable
    if absent:
        raise DownloadError(f"it lacks {len(absent)} images that the lists name")


_LIST_FILES, _MIRRORED_LISTS = (
    [RemoteFile(folder + name, *checksum, partial(keep_list, name)) for name, checksum in _LIST_CHECKSUMS.items()]
    for folder in (f"{_AUTHORS}domainnet/txt/", _LISTS_MIRROR)
)
REMOTE = Remote(
    "domainnet",
    "DomainNet",
    (
        [
            *_LIST_FILES,
            *(RemoteFile(_AUTHORS + name, *checksum, unpack_archive) for name, checksum in _ARCHIVES.items()),
        ],
        [
            RemoteFile(HubFile(*_HUB, f"data/{name}"), *checksum, partial(unpack_parquet, name.partition("-")[0]))
            for name, checksum in _PARQUETS.items()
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
DOMAINNET = Definition(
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
