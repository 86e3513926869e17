"""Images in `<domain>/<class>/` trees."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from udg_bench.data.io.folders import DECOYS, image_files, same_name, subfolders, walk_images
from udg_bench.data.io.index import HELD_OUT, SPLIT_NAMES, Entry, limited
from udg_bench.data.io.split_lists import find_lists, read_lists
from udg_bench.data.io.survey import OUTSIDE, Survey
from udg_bench.data.names import canonical
from udg_bench.errors import UserError
from udg_bench.progress import Progress

_NO_CLASS = ("unlabeled", "unlabelled")
_WHOLE = ("full", "all")  # beside split folders, these repeat their images
_WRAPPERS = 3


def _holding_images(folder: Path) -> list[Path]:
    children = [
        child for child in subfolders(folder) if canonical(child.name) not in DECOYS and any(walk_images(child))
    ]
    same_name(children)
    return children


def _are_splits(folders: list[Path]) -> bool:
    """A class may be called `train`: then it has other classes beside it, or images directly in it."""
    names = {canonical(folder.name) for folder in folders} - set(_NO_CLASS)
    if not names or not names <= {*SPLIT_NAMES, *_WHOLE}:
        return False
    return len(names) > 1 or not any(image_files(f) for f in folders if canonical(f.name) in names)


def _is_wrapper(folder: Path) -> bool:
    """Of a domain's only folder: whether it holds the classes, as Office-31's `images` does, or is one."""
    loose = len(image_files(folder))
    return not loose or (canonical(folder.name) == "images" and loose < len(_holding_images(folder)))


def _no_class_folder(folder: Path) -> UserError:
    return UserError(
        f"{folder} should be a class folder, but holds only further folders. "
        "Give --data the folder whose children are the domains."
    )


class TreeReader:
    """Reads domain folders, and tells its survey why it passes over any image."""

    def __init__(self, top: Path, survey: Survey) -> None:
        self.top, self.survey = top, survey
        self._wrappers: list[Path] = []

    def splits(self, folders: list[Path]) -> Iterator[tuple[Path, str]]:
        """The folders to read, each with its split. Without both sides, the split is ours to choose."""
        sides = {SPLIT_NAMES.get(canonical(folder.name)) for folder in folders} - {None}
        for folder in folders:
            name = canonical(folder.name)
            if name in _WHOLE and "train" in sides:
                self.survey.reasons[folder] = f"in {name}/, which repeats the split folders"
            else:
                yield folder, SPLIT_NAMES.get(name, "") if len(sides) == 2 else ""

    def domain(self, folder: Path, domain: str, split: str = "") -> Iterator[Entry]:
        if split == "val":
            self.survey.reasons[folder] = HELD_OUT
        else:
            yield from (Entry(file, domain) for file in image_files(folder))
        children = _holding_images(folder)
        if not split and _are_splits(children):
            for child, side in self.splits(children):
                if canonical(child.name) in _NO_CLASS:
                    yield from (Entry(file, domain) for file in walk_images(child))
                else:
                    yield from self.domain(child, domain, side)
            return
        named = [child for child in children if canonical(child.name) not in _NO_CLASS]
        for child in children:
            label = canonical(child.name) if child in named else ""
            if [child] == named and _is_wrapper(child):
                self._wrappers.append(child)
                yield from self.domain(child, domain, split)
                continue
            if label and not image_files(child) and [canonical(f.name) for f in _holding_images(child)] != ["images"]:
                raise _no_class_folder(child)
            yield from (Entry(file, domain, label, split) for file in walk_images(child))

    def finish(self, entries: Iterator[Entry]) -> list[Entry]:
        found = limited(entries, self.top)
        labels = {entry.label for entry in found}
        for wrapper in self._wrappers:
            if canonical(wrapper.name) in labels:  # a class after all, in a domain that has no other
                raise _no_class_folder(wrapper)
        return found

    def own(self, root: Path, classes: Collection[str], progress: Progress) -> Iterator[Entry]:
        """Every folder is a domain, and split folders and lists are respected."""
        children = _holding_images(root)
        if _are_splits(children):  # <split>/<domain>/<class>
            for folder, split in self.splits(children):
                for child in _holding_images(folder):
                    yield from self.domain(child, canonical(child.name), split)
            return
        lists = find_lists(root)
        listed = [canonical(child.name) for child in children if canonical(child.name) in lists]
        if listed:
            progress.note(f"Reading the split lists of {', '.join(listed)}.")
        for child in children:
            domain = canonical(child.name)
            if domain in lists:
                yield from read_lists(child, domain, lists[domain], classes, self.survey)
            else:
                yield from self.domain(child, domain)


def read_tree(folder: Path, classes: Collection[str], progress: Progress) -> tuple[list[Entry], Survey]:
    """Users' own images."""
    root, reader = folder, TreeReader(folder, Survey([folder]))
    for _ in range(_WRAPPERS):
        children = _holding_images(root)
        if len(children) == 1:
            root = children[0]
    entries = reader.finish(reader.own(root, classes, progress))
    if not any(entry.label for entry in entries):
        raise UserError(
            f"No labelled images{' of those classes' if classes else ''} in {folder}: "
            "expected <domain>/<class>/<image>, with at least two domains."
        )
    return entries, reader.survey


def read_domains(root: Path, domains: Collection[str], aliases: Mapping[str, str]) -> tuple[list[Entry], Survey]:
    """A known data set's domain folders. The split is left open, so that it is the same in every layout."""
    folders: dict[str, Path] = {}
    for child in subfolders(root):
        name = canonical(child.name)
        domain = aliases.get(name, name)
        if domain in domains and folders.setdefault(domain, child) != child:
            raise UserError(f"{folders[domain]} and {child} are both the domain {domain}. Move one of them away.")
    reader = TreeReader(root, Survey.of_parts(root, folders.values(), OUTSIDE))
    entries = reader.finish(entry for domain, folder in folders.items() for entry in reader.domain(folder, domain))
    return [Entry(e.path, e.domain, aliases.get(e.label, e.label)) for e in entries], reader.survey
