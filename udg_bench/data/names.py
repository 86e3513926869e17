"""Normalization of domain, class and column names, and the check for mistyped CSV values."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from itertools import combinations

# A hyphen separates words, unless it is a sign: before a number (rot_-15) or at the end (A-).
_SEPARATORS = re.compile(r"(?:[\s_]|(?<=[^\W_])-(?!$)|-(?!\d|$))+")
_NUMBERS_AND_SIGNS = re.compile(r"[-+#]|\d+")
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")  # siteA has two
_MIN_SIMILARITY = 0.8
_MIN_LETTERS = 4  # shorter words, such as II and III, are too often alike by design


def canonical(name: str) -> str:
    """Normalize case and separators: `Art Painting`, `art-painting` and `art_painting` are one name."""
    return _SEPARATORS.sub("_", unicodedata.normalize("NFKC", name).strip().casefold())


def canonical_value(cell: str) -> str:
    """Normalize a CSV value like a name. Spreadsheets also write the class 3 as 3.0, 3,0 or 03."""
    number = re.fullmatch(r"(-?)0*(\d+)(?:[.,]0{1,2})?", cell)
    return number[1] + number[2] if number else canonical(cell)


def collisions(spellings: Iterable[str], normalize: Callable[[str], str] = canonical) -> Iterator[tuple[str, str]]:
    """Yield the pairs of distinct spellings, such as `A` and `a`, that normalization would merge."""
    first: dict[str, str] = {}
    for spelling in spellings:
        other = first.setdefault(normalize(spelling), spelling)
        if other != spelling:
            yield other, spelling


def look_alikes(spellings: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of spellings of which one could be a typo of the other.

    Names with different numbers or signs are distinct. So are those with different initials, such as male and female.
    """
    groups: dict[tuple[str, ...], dict[str, list[str]]] = defaultdict(dict)
    for spelling in spellings:
        unaccented = "".join(c for c in unicodedata.normalize("NFKD", spelling) if not unicodedata.combining(c))
        words = [word.casefold() for word in _WORDS.findall(unaccented)]
        groups["".join(words)[:1], *_NUMBERS_AND_SIGNS.findall(canonical_value(spelling))][spelling] = words
    for group in groups.values():
        yield from ((one, other) for one, other in combinations(group, 2) if _are_similar(group[one], group[other]))


def _are_similar(words: list[str], other_words: list[str]) -> bool:
    """Compare only the words that differ, so that a shared prefix does not make camera_a and camera_b alike."""
    one = "".join(word for word in words if word not in other_words)
    other = "".join(word for word in other_words if word not in words)
    if one == other:
        return True
    if max(len(one), len(other)) < _MIN_LETTERS or abs(len(one) - len(other)) > 2:
        return False
    return SequenceMatcher(None, one, other).ratio() >= _MIN_SIMILARITY
