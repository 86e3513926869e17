"""Split lists, such as `photo_train.txt`, with a path and a class number on each line."""

import os
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path, PurePosixPath

from udg_bench.config.schema import read_text
from udg_bench.data.dataset import OTHER_CLASS
from udg_bench.data.io.class_folders import Listed, check_numbering
from udg_bench.data.io.folders import resolve, same_name, subfolders
from udg_bench.data.io.index import SPLIT_NAMES, Entry
from udg_bench.data.io.survey import Survey
from udg_bench.data.names import canonical
from udg_bench.errors import UserError, listing

MAX_LIST_BYTES = 256 << 20
_LIST_FOLDERS = ("splits", "image_list", "txt")
_LIST_NAME = re.compile(rf"(?P<domain>.+)_(?P<split>{'|'.join(SPLIT_NAMES)})(_kfold)?\.txt")
_LINE = re.compile(r"(?P<path>.+?)[\s,;]+(?P<label>\d+)")
Lists = dict[str, Path]  # by the split's name as the file spells it


def find_lists(root: Path) -> dict[str, Lists]:
    """Each domain's lists: beside the domain folders, or in a folder of lists beside or above them."""
    places = [root, *(child for child in subfolders(root) if canonical(child.name) in _LIST_FOLDERS)]
    beside = (root.absolute().parent / name for name in _LIST_FOLDERS)
    places += [folder for folder in beside if folder.is_dir()]
    found: dict[str, Lists] = {}
    for file in (file for place in places for file in sorted(place.glob("[!.]*"))):
        match = _LIST_NAME.fullmatch(canonical(file.name))
        if match:
            found.setdefault(match["domain"], {}).setdefault(match["split"], file)
    return found


def read_lists(folder: Path, domain: str, lists: Lists, classes: Collection[str], survey: Survey) -> list[Entry]:
    """The images that a domain's lists name, under the domain's folder. A class is its folder's name."""
    class_folder = cache(partial(_class_folder, folder))
    survey.reasons[folder] = "not named in the split lists"
    listed = {name: _read(path, classes, class_folder, survey) for name, path in lists.items()}
    train = {key for name, keys in listed.items() if SPLIT_NAMES[name] == "train" for key in keys}
    held_out = {name: keys for name, keys in listed.items() if SPLIT_NAMES[name] == "val"}
    if len(held_out) > 1 and "test" in held_out and train <= held_out["test"]:
        del held_out["test"]  # PACS's test list is the whole domain
    val = {key for keys in held_out.values() for key in keys}
    both = sorted(f"{place.name}/{file}" for place, file in train & val)
    if both:
        raise UserError(f"The lists of {domain} put these images in two splits:{listing(both)}")
    splits = ("train", "val") if train and val else ("", "")
    return [
        Entry(resolve(place, file), domain, canonical(place.name), split)
        for split, keys in zip(splits, (train, val), strict=True)
        for place, file in sorted(keys)
    ]


def _class_folder(domain: Path, listed: tuple[str, ...]) -> Path:
    """Where a listed folder is in this copy, whose root may be another, with or without a level such as `images`."""
    names = [canonical(part) for part in listed[:-1]]
    below = len(names) - names[::-1].index(canonical(domain.name)) if canonical(domain.name) in names else 0
    places = [resolve(domain, "/".join(listed[start:])) for start in range(below, len(listed))]
    if not any(map(os.path.isdir, places)):
        inner = list(filter(os.path.isdir, (resolve(child, listed[-1]) for child in subfolders(domain))))
        return inner[0] if len(inner) == 1 else places[-1]
    return next(filter(os.path.isdir, places))


def _read(
    path: Path, classes: Collection[str], class_folder: Callable[[tuple[str, ...]], Path], survey: Survey
) -> set[tuple[Path, str]]:
    """Each image's class folder and file name."""
    keys, rows, places = set(), [], {}
    for number, line in enumerate(map(str.strip, read_text(path, MAX_LIST_BYTES).split("\n")), 1):
        if not line:
            continue
        match = _LINE.fullmatch(line)
        parts = PurePosixPath(match["path"].replace("\\", "/")).parts if match else ()
        if not match or len(parts) < 2 or {"..", "/"} & set(parts[-2:]):
            raise UserError(f"{path}, line {number}: expected <domain>/<class>/<file> and a number, not {line[:80]!r}.")
        place = class_folder(tuple(part for part in parts[:-1] if part not in ("..", "/")))
        label = canonical(parts[-2])
        if classes and label not in classes:
            survey.reasons[place] = OTHER_CLASS
            continue
        keys.add((place, parts[-1]))
        rows.append(Listed(f"line {number}", (label,), "", str(int(match["label"]))))
        places[place] = label, rows[-1].label
    if len(set(places.values())) > len({label for label, _ in places.values()}):  # `A` and `a`, with two numbers
        same_name(places)
    check_numbering(rows, path)
    return keys
