"""Datasets in `<domain>/<class>/` folder trees, with optional split folders or split lists."""

import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path, PurePosixPath

from udg_bench.data.dataset import UNUSED_CLASS
from udg_bench.data.io.folders import KAGGLE_DCT, Survey, image_files, resolve, subfolders, walk_images
from udg_bench.data.io.index import HELD_OUT, SPLIT_NAMES, Entry, ReadOptions, collect
from udg_bench.data.io.tables import TextFile, pair_classes
from udg_bench.data.names import canonical, collisions
from udg_bench.errors import UserError, listing
from udg_bench.progress import Progress

MAX_SPLIT_LIST_BYTES = 256 << 20
_MAX_WRAPPERS = 3  # folders above the domains that hold nothing else
_ALL_SPLITS = ("full", "all")  # beside split folders, these repeat their images
_LIST_FOLDERS = ("splits", "image_list", "txt")
_LIST_NAME = re.compile(rf"(?P<domain>.+)_(?P<split>{'|'.join(SPLIT_NAMES)})(_kfold)?\.txt")
_LIST_LINE = re.compile(r"(?P<path>.+?)[\s,;]+(?P<label>\d+)")
SplitLists = dict[str, Path]  # by the split's name in the file name


def read_tree(
    folder: Path, classes: Collection[str], options: ReadOptions, progress: Progress
) -> tuple[list[Entry], Survey]:
    """Read a user's own tree, in which every top folder is a domain."""
    root, reader = folder, TreeReader(Survey([folder]), options)
    for _ in range(_MAX_WRAPPERS):
        children = reader.children(root)
        if len(children) == 1:
            root = children[0]
    entries = reader.finish(reader.read_root(root, classes, progress), folder)
    if any(entry.label for entry in entries):
        return entries, reader.survey
    if options.needs_labels:
        raise UserError(
            f"No labeled images{' of those classes' if classes else ''} in {folder}: "
            "expected <domain>/<class>/<image>, with at least two domains."
        )
    if entries and not image_files(folder):
        return entries, reader.survey
    # Without domain folders, all the images are one domain.
    domain = canonical((folder if image_files(folder) else root).resolve().name)
    entries = collect((Entry(file, domain) for file in walk_images(folder)), folder)
    if not entries:
        raise UserError(f"There are no images in {folder}.")
    return entries, Survey([folder])


def read_domains(
    root: Path, domains: Collection[str], aliases: Mapping[str, str], options: ReadOptions
) -> tuple[list[Entry], Survey]:
    """Read a built-in dataset's domain folders. Split folders are ignored, so every layout gets the same split."""
    folders: dict[str, Path] = {}
    for child in subfolders(root):
        name = canonical(child.name)
        domain = aliases.get(name, name)
        if domain in domains and folders.setdefault(domain, child) != child:
            raise UserError(f"{folders[domain]} and {child} are both the domain {domain}. Move one of them away.")
    reader = TreeReader(Survey.of_parts(root, folders.values()), options)
    entries = reader.finish((e for domain, folder in folders.items() for e in reader.read_domain(folder, domain)), root)
    return [Entry(e.path, e.domain, aliases.get(e.label, e.label)) for e in entries], reader.survey


def find_lists(root: Path) -> dict[str, SplitLists]:
    """Find each domain's split lists, such as `photo_train.txt`: in the root, or in a list folder in or beside it."""
    places = [root, *(child for child in subfolders(root) if canonical(child.name) in _LIST_FOLDERS)]
    beside = (root.absolute().parent / name for name in _LIST_FOLDERS)
    places += [folder for folder in beside if folder.is_dir()]
    found: dict[str, SplitLists] = {}
    for file in (file for place in places for file in sorted(place.glob("[!.]*"))):
        match = _LIST_NAME.fullmatch(canonical(file.name))
        if match:
            found.setdefault(match["domain"], {}).setdefault(match["split"], file)
    return found


class TreeReader:
    """Reads domain folders, and records in `survey` why it skips any image.

    Entries carry their folders' own spellings until `finish` normalizes them.
    """

    def __init__(self, survey: Survey, options: ReadOptions) -> None:
        self.survey, self._options = survey, options
        self._unlabeled = {"unlabeled", "unlabelled", *map(canonical, options.unlabeled)}
        self._wrappers: list[Path] = []
        self._kept_apart: set[str] = set()  # normalized names that stand for several folders

    def finish(self, entries: Iterable[Entry], where: Path) -> list[Entry]:
        found = collect(entries, where)
        name = cache(self._name)
        found = [Entry(entry.path, name(entry.domain), name(entry.label), entry.split) for entry in found]
        labels = {entry.label for entry in found}
        for wrapper in self._wrappers:
            if name(wrapper.name) in labels:  # it was a class after all, the only one of its domain
                self._refuse_as_class_folder(wrapper)
        return found

    def children(self, folder: Path) -> list[Path]:
        """Return the subfolders that hold images."""
        found = [
            child for child in subfolders(folder) if canonical(child.name) != KAGGLE_DCT and any(walk_images(child))
        ]
        self._check_collisions(found)
        return found

    def read_root(self, root: Path, classes: Collection[str], progress: Progress) -> Iterator[Entry]:
        children = self.children(root)
        if self._are_splits(children):  # <split>/<domain>/<class>
            for folder, split in self._splits(children):
                for child in self.children(folder):
                    yield from self.read_domain(child, child.name, split)
            return
        lists = find_lists(root)
        listed = [canonical(child.name) for child in children if canonical(child.name) in lists]
        if listed:
            progress.note(f"Reading the split lists of {', '.join(listed)}.")
        for child in children:
            if canonical(child.name) in lists:
                yield from self.read_lists(child, lists[canonical(child.name)], {*map(canonical, classes)})
            else:
                yield from self.read_domain(child, child.name)

    def read_domain(self, folder: Path, domain: str, split: str = "") -> Iterator[Entry]:
        if split == "val":
            self.survey.reasons[folder] = HELD_OUT
        else:
            yield from (Entry(file, domain) for file in image_files(folder))
        children = self.children(folder)
        named = [child for child in children if canonical(child.name) not in self._unlabeled]
        if not split and self._are_splits(children):
            yield from (Entry(file, domain) for child in children if child not in named for file in walk_images(child))
            for child, child_split in self._splits(named):
                yield from self.read_domain(child, domain, child_split)
            return
        for child in children:
            label = child.name if child in named else ""
            if [child] == named and self._is_wrapper(child):
                self._wrappers.append(child)
                yield from self.read_domain(child, domain, split)
                continue
            if label and not image_files(child) and [canonical(f.name) for f in self.children(child)] != ["images"]:
                self._refuse_as_class_folder(child)
                label = ""
            yield from (Entry(file, domain, label, split) for file in walk_images(child))

    def _name(self, spelling: str) -> str:
        name = canonical(spelling)
        return unicodedata.normalize("NFC", spelling) if name in self._kept_apart else name

    def _refuse_as_class_folder(self, class_folder: Path) -> None:
        """Refuse a class folder without images of its own, unless the labels are not needed."""
        if self._options.needs_labels:
            raise UserError(
                f"{class_folder} should be a class folder, but holds only further folders. "
                "Give --data the folder whose children are the domains."
            )

    def _check_collisions(self, folders: Iterable[Path]) -> None:
        by_name = {folder.name: folder for folder in folders}
        for one, other in collisions(by_name):
            if not self._options.literal_names:
                raise UserError(
                    f"{by_name[one]} and {by_name[other]} would be read as one, since names ignore case and treat "
                    "spaces, hyphens and underscores alike. Merge them, or add --literal-names if they are different."
                )
            self._kept_apart.add(canonical(one))

    def _are_splits(self, folders: list[Path]) -> bool:
        """A class may be called `train` too. It then has other classes beside it, or images directly in it."""
        names = {canonical(folder.name) for folder in folders} - self._unlabeled
        if not names or not names <= {*SPLIT_NAMES, *_ALL_SPLITS}:
            return False
        return len(names) > 1 or not any(image_files(f) for f in folders if canonical(f.name) in names)

    def _splits(self, folders: list[Path]) -> Iterator[tuple[Path, str]]:
        """Yield the folders to read, each with its split. Unless both splits exist, the default split applies."""
        splits = {SPLIT_NAMES.get(canonical(folder.name)) for folder in folders} - {None}
        for folder in folders:
            name = canonical(folder.name)
            if name in _ALL_SPLITS and "train" in splits:
                self.survey.reasons[folder] = f"in {name}/, which repeats the split folders"
            else:
                yield folder, SPLIT_NAMES.get(name, "") if len(splits) == 2 else ""

    def _is_wrapper(self, folder: Path) -> bool:
        """Whether a domain's only subfolder holds the classes, like Office-31's `images`, rather than being one."""
        n_images = len(image_files(folder))
        return not n_images or (canonical(folder.name) == "images" and n_images < len(self.children(folder)))

    def read_lists(self, folder: Path, lists: SplitLists, classes: Collection[str]) -> list[Entry]:
        """Read the images that a domain's split lists name. The class is the name of an image's folder."""
        find_folder = cache(partial(_find_class_folder, folder))
        self.survey.reasons[folder] = "not named in the split lists"
        listed = {name: self._read_list(path, classes, find_folder) for name, path in lists.items()}
        train = {key for name, keys in listed.items() if SPLIT_NAMES[name] == "train" for key in keys}
        held_out = {name: keys for name, keys in listed.items() if SPLIT_NAMES[name] == "val"}
        if len(held_out) > 1 and "test" in held_out and train <= held_out["test"]:
            del held_out["test"]  # PACS's test list is the whole domain
        val = {key for keys in held_out.values() for key in keys}
        both = sorted(f"{place.name}/{file}" for place, file in train & val)
        if both:
            raise UserError(f"The lists of {folder.name} put these images in two splits:{listing(both)}")
        splits = ("train", "val") if train and val else ("", "")
        return [
            Entry(resolve(place, file), folder.name, place.name, split)
            for split, keys in zip(splits, (train, val), strict=True)
            for place, file in sorted(keys)
        ]

    def _read_list(
        self, path: Path, classes: Collection[str], find_folder: Callable[[tuple[str, ...]], Path]
    ) -> set[tuple[Path, str]]:
        """Return each listed image's class folder and file name. A line has a path and a class number."""
        file = TextFile.read(path, MAX_SPLIT_LIST_BYTES)
        file.refuse_json("a path and a class number on each line")
        rows = []
        for number, line in enumerate(map(str.strip, file.lines()), 1):
            if not line:
                continue
            match = _LIST_LINE.fullmatch(line)
            parts = PurePosixPath(match["path"].replace("\\", "/")).parts if match else ()
            if not match or len(parts) < 2 or {"..", "/"} & set(parts[-2:]):
                raise UserError(
                    f"{path}, line {number}: expected <domain>/<class>/<file> and a number, not {line[:80]!r}."
                )
            folder = find_folder(tuple(part for part in parts[:-1] if part not in ("..", "/")))
            if classes and canonical(folder.name) not in classes:
                self.survey.reasons[folder] = UNUSED_CLASS
            else:
                rows.append((number, folder, parts[-1], str(int(match["label"]))))
        file.check_encoding(f"{f.name}/{name}" for _, f, name, _ in rows if not os.path.lexists(resolve(f, name)))

        self._check_collisions({label: folder for _, folder, _, label in rows}.values())
        classes_and_labels = {number: (self._name(folder.name), label) for number, folder, _, label in rows}
        label_of = pair_classes(classes_and_labels.values())
        wrong = [
            f"line {number}: label {label} in {name}/"
            for number, (name, label) in classes_and_labels.items()
            if label_of.get(name) != label
        ]
        if wrong:
            raise UserError(
                f"In {path}, these labels contradict those of the other images in their folder:{listing(wrong)}"
            )
        return {(folder, name) for _, folder, name, _ in rows}


def _find_class_folder(domain: Path, listed: tuple[str, ...]) -> Path:
    """Find a listed folder in this copy, which may have another root, or differ by a level such as `images`."""
    names = [canonical(part) for part in listed[:-1]]
    below = len(names) - names[::-1].index(canonical(domain.name)) if canonical(domain.name) in names else 0
    places = [resolve(domain, "/".join(listed[start:])) for start in range(below, len(listed))]
    if not any(map(os.path.isdir, places)):
        inner = list(filter(os.path.isdir, (resolve(child, listed[-1]) for child in subfolders(domain))))
        return inner[0] if len(inner) == 1 else places[-1]
    return next(filter(os.path.isdir, places))
